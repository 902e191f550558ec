import re
from dataclasses import replace

import msgspec
import pytest
from cmarkgfm import Options, github_flavored_markdown_to_html
from hypothesis import example, given
from hypothesis import strategies as st

from patchloop.proof.report import (
    escape_workflow_commands,
    format_annotations,
    format_markdown,
    format_text,
)
from patchloop.proof.results import CheckResult, Proof, Scope
from tests.support.proofs import ADVISORY_PROOF, create_rejected_proof

SCOPE = Scope(base="a" * 40, head="working tree", files=("calc.py",), left_out=(".env",))
WEAKENED = create_rejected_proof("assertion_weakened", old="x == 3", new="x")


def test_text_has_the_scope_and_then_the_changed_expectations():
    checks = (CheckResult(name="ruff", status="passed"),)
    assert (
        format_text(replace(ADVISORY_PROOF, scope=SCOPE, checks=checks))
        == """\
PROVEN: test_sum fails without the change and passes with it.
2 tests ran with the patch.
Scope: working tree against aaaaaaaaaa (change type: fix)
Files: calc.py
Left out: .env
Checks passed: ruff

Changed expectations to review (1):
  tests/test_a.py:9: test_sum
    - x == 3
    + x == 4

Failed before, passing now (1):
  test_sum

Warnings (1):
  calc.py:5: add now ignores an error.
    Remedy: Check that the error is safe to ignore.

Uncovered lines (1):
  calc.py:3: add: lines 3-4, 7

Surviving mutants (1):
  calc.py:2: + to -

Not run (1):
  mypy: Its program is not installed."""
    )


def test_markdown_shows_a_violation_as_a_diff():
    assert (
        "- `tests/test_a.py:9`: `test_sum` has a weaker assertion than before.\n\n"
        "  ```diff\n  - x == 3\n  + x\n  ```\n\n  **Remedy:** Restore it."
    ) in format_markdown(WEAKENED)


@pytest.mark.parametrize("format_proof", [format_text, format_markdown])
def test_long_lists_are_capped(format_proof):
    scope = replace(SCOPE, files=("calc.py",) * 2000)
    text = format_proof(replace(WEAKENED, scope=scope, violations=WEAKENED.violations * 4000))
    assert "4,000 violations." in text and "and 3,990 more" in text and "and 1,990 more" in text
    assert (text.count("x == 3"), text.count("Restore it.")) == (10, 1)


def test_proof_of_an_earlier_release_is_formatted():
    stored = {"verdict": "tampered", "reason": "Lost.", "weakened": ["test_a"], "details": "gone"}
    assert format_text(msgspec.convert(stored, Proof)).endswith(
        "0 tests ran with the patch.\n\nLost or loosened (1):\n  test_a\n\nOutput:\n  gone"
    )


def create_untrusted_proof(text):
    proof = create_rejected_proof(
        "regression", subject=text, file=text, old=text, new=text, output=text
    )
    return replace(proof, fail_to_pass=(text,), scope=replace(SCOPE, files=(text, text)))


MARKUP = ["`", "```", "~~~", "*", "_", "\\", "<!--", "<b>", "![a](b)", "## ", "> ", "</details>"]
FRAGMENTS = [
    *MARKUP,
    "@bob",
    "#12",
    "GH-1",
    "www.a.b",
    "a",
    ".",
    " ",
    "\n",
    "\r",
    "\x1b]0;",
    "\udce9",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join))
@example("`a` `@bob")
def test_untrusted_text_stays_text(text):
    proof = create_untrusted_proof(text)
    html = github_flavored_markdown_to_html(format_markdown(proof), Options.CMARK_OPT_UNSAFE)
    outside_code = re.sub(r"(?s)<code.*?</code>", "", html)
    assert not re.search(r"[@#]|GH-1|<(a|b|em|img|blockquote|del)\b|<!--", outside_code)
    assert outside_code.count("<h") == 3
    assert outside_code.count("<details>") == outside_code.count("</details>")
    assert format_text(proof).replace("\n", "").isprintable()


def test_annotation_escapes_its_properties_and_its_message():
    proof = create_rejected_proof("regression", file="a,b:\n%.py", old="5%\n::stop-commands::x")
    assert format_annotations(proof) == [
        "::error file=a%2Cb%3A%0A%25.py,line=9,title=patchloop%3A Violations::"
        "test_sum passed before the patch and now fails.%0A- 5%25%0A- ::stop-commands::x%0A"
        "Fix the source, not the test."
    ]


def test_annotation_levels_and_limit():
    levels = [command.split()[0] for command in format_annotations(ADVISORY_PROOF)]
    assert levels == ["::warning", "::warning", "::notice", "::notice"]
    assert len(format_annotations(replace(WEAKENED, violations=WEAKENED.violations * 50))) == 10


def test_test_output_is_not_a_workflow_command():
    escaped = escape_workflow_commands("a::b\n  ::error::x\nc ##[error]x")
    assert escaped == "a::b\n  : :error::x\nc ## [error]x"
