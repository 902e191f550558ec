import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from cmarkgfm import Options, github_flavored_markdown_to_html
from hypothesis import example, given
from hypothesis import strategies as st

from patchloop.events import Usage
from patchloop.loop.answers import Plan, Review, Step
from patchloop.loop.description import format_title, render_description
from patchloop.loop.result import Result
from patchloop.loop.task import Task
from patchloop.proof.results import (
    ExpectationChange,
    Finding,
    Lint,
    NotRun,
    Proof,
    SurvivingMutant,
    UncoveredCode,
)
from patchloop.proof.violations import Violation
from tests.support.proofs import ADVISORY_PROOF

PROOF = Proof(
    verdict="proven",
    reason="One test fails without the change.",
    tests_run=1234,
    evidence="assertion",
    fail_to_pass=("tests/test_add.py::test_add",),
    repeat=("npx @scope/runner -t add",),
)
APPROVED = Result(
    task=Task("Bug: add() subtracts", "1 + 2 gives -1.", number=7),
    status="approved",
    reason="Proven and approved.",
    patch=b"diff",
    implementation="All 99 tests pass.",
    plan=Plan(summary="Make add() add.", steps=[Step(description="Change the operator")]),
    proof=PROOF,
    review=Review(decision="approve", comments=["Right."]),
    usage=Usage(input_tokens=1000, output_tokens=200, priced_usd=0.0123),
)


class RenderedPage(HTMLParser):
    """Markdown as GitHub's own parser renders it."""

    def __init__(self, markdown):
        super().__init__()
        self.open_tags, self.all_tags, self.headings = [], set(), []
        self.text = ""
        self.text_outside_code_blocks = ""
        self.feed(github_flavored_markdown_to_html(markdown, Options.CMARK_OPT_UNSAFE))

    def handle_starttag(self, tag, attrs):
        self.all_tags.add(tag)
        if tag not in ("hr", "br", "input", "img"):
            self.open_tags.append(tag)

    def handle_endtag(self, tag):
        if self.open_tags[-1:] == [tag]:
            self.open_tags.pop()
        if tag == "code":
            self.text += "`"

    def handle_data(self, data):
        self.text += data
        self.text_outside_code_blocks += " " if "pre" in self.open_tags else f" {data}"
        if self.open_tags in (["h1"], ["h2"], ["h3"]):
            self.headings.append(data)

    @property
    def closed_issues(self):
        issue = r"(?:[\w.-]+/[\w.-]+)?#\d+|GH-\d+|https?://\S+/issues/\d+"
        keyword = r"\b(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?)"
        return re.findall(rf"(?ai){keyword}:?\s*({issue})", self.text)

    @property
    def mentions(self):
        return re.findall(r"(?a)(?<!\w)@\w", self.text_outside_code_blocks)


def test_approved_run_has_all_sections_and_closes_the_issue():
    text = render_description(APPROVED)
    page = RenderedPage(text)
    assert page.headings == ["fix: Make add() add", "Problem", "Solution", "Test plan", "Review"]
    assert page.closed_issues == ["#7"]
    assert "Tests run: 1,234." in text
    assert "green after it (1):\n\n- `tests/test_add.py::test_add`" in text
    assert "\nnpx @scope/runner -t add\n" in text
    assert "Cost: $0.0123; tokens: 1,200" in text


def test_failed_run_reports_the_proof_and_omits_the_coders_claim():
    proof = Proof(verdict="broken", reason="A test broke.", tests_run=3, pass_to_fail=("test_old",))
    lint = Lint(findings=(Finding(file="a.py", line=2, message="Unused", command="ruff"),))
    text = render_description(replace(APPROVED, status="failed", proof=proof, lint=lint))
    assert text.startswith("# [failed] fix: Make add() add\n\n> [!WARNING]\n> **This run failed.**")
    assert "Failing because of the change (1):\n\n- `test_old`" in text
    assert "a.py:2: Unused (ruff)" in text
    assert "99" not in text


@pytest.mark.parametrize("status", ["unproven", "failed", "declined", "over_budget"])
def test_only_an_approved_run_closes_the_issue(status):
    assert RenderedPage(render_description(replace(APPROVED, status=status))).closed_issues == []


def test_declined_run_reports_no_change_and_no_tests():
    text = render_description(
        Result(task=Task("How do I add?"), status="declined", reason="A question.")
    )
    assert text.startswith("# [declined] How do I add?\n")
    assert "A question." in text and "No change was made." in text and "No test was run." in text
    assert RenderedPage(text).headings[1:] == ["Problem", "Solution", "Test plan"]


def test_findings_for_the_reviewer_are_listed():
    text = render_description(replace(APPROVED, proof=ADVISORY_PROOF))
    assert "- `tests/test_a.py:9`: `test_sum`\n  - Old: `x == 3`\n  - New: `x == 4`" in text
    assert "Warnings (1):\n\n- `calc.py:5`: add now ignores an error." in text
    assert "Uncovered lines (1):\n\n- `calc.py:3`: add: lines 3-4, 7" in text
    assert "Surviving mutants (1):\n\n- `calc.py:2`: `+ to -`" in text


def test_lone_surrogate_in_a_name_is_replaced():
    result = replace(APPROVED, proof=replace(PROOF, flaky=("caf\udce9",)))
    assert b"`caf?`" in render_description(result).encode()


def test_harmless_names_and_commands_are_not_escaped():
    proof = replace(PROOF, fail_to_pass=("TestFile/close",), repeat=("go test -run File/close",))
    assert "\u200b" not in render_description(replace(APPROVED, proof=proof))


@pytest.mark.parametrize("template", [None, "Thanks!\n\n## Summary\n"])
def test_changed_expectations_come_first(template):
    result = replace(APPROVED, proof=replace(PROOF, changed_expectations=("test_sum",)))
    paragraphs = render_description(result, template=template).split("\n\n")
    assert paragraphs[1] == "## Changed expectations"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"proof": replace(PROOF, evidence="build")}, "weaker evidence"),
        (
            {"proof": Proof(verdict="unproven", reason="", needs_no_test=True)},
            "needs no failing test",
        ),
        ({"usage": Usage(unpriced_steps=1)}, "Cost: unknown"),
    ],
)
def test_weak_or_missing_information_is_labelled(overrides, expected):
    assert expected in render_description(replace(APPROVED, **overrides))


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        ("x" * 73, "fix: add() subtracts"),
        ("feat(calc): add\nfloats", "feat(calc): add floats"),
        ("#12 is cured", "fix: #\u200b12 is cured"),
        ("https://a.b/c/d/issues/1", "f\u200bix: https://a.b/c/d/issues/1"),
    ],
)
def test_title_is_one_escaped_conventional_commit_line(summary, expected):
    assert format_title(replace(APPROVED, plan=Plan(summary=summary))) == expected


TEMPLATE = """\
<!-- Thank you! -->
## Type of change
- [ ] Bug fix

## Description
<!-- What does it do? -->

Fixes # (issue)

### How has this been tested?
```sh
# Summary of the run
```

## Checklist
- [x] Tests added

**Which issue does this solve?**

## AI disclosure

cc @acme/maintainers
"""


def test_repository_template_is_filled_in():
    text = render_description(APPROVED, template=TEMPLATE)
    page = RenderedPage(text)
    template_headings = ["Type of change", "Description", "How has this been tested?", "Checklist"]
    assert page.headings[1:] == [*template_headings, "AI disclosure", "Problem", "Review"]
    assert "## Description\n\nThe model's plan" in text
    assert "tested?\n\nVerdict: **proven**" in text
    assert "- [ ] Tests added" in text and "# Summary of the run\n```" in text
    assert "solve?**\n\nFixes #7\n\n## AI disclosure\n\nA language model" in text
    assert "<!--" not in text and "(issue)" not in text
    assert (page.closed_issues, page.mentions) == (["#7"], [])


def test_template_bom_and_crlf_are_ignored():
    windows_template = "\ufeff" + TEMPLATE.replace("\n", "\r\n")
    expected = render_description(APPROVED, template=TEMPLATE)
    assert render_description(APPROVED, template=windows_template) == expected


def build_untrusted_result(text, item_count=1):
    """Return a result with `text` in every untrusted field, `item_count` times in each list."""
    names = (text,) * item_count
    list_fields = ["fail_to_pass", "pass_to_fail", "weakened", "changed_expectations", "flaky"]
    fields = dict.fromkeys([*list_fields, "already_failing", "repeat"], names)
    violation = Violation(
        kind="test_deleted", subject=text, file=text, old=text, new=text, message=text
    )
    findings = {
        "violations": violation,
        "warnings": violation,
        "expectation_changes": ExpectationChange(test=text, file=text, old=text, new=text),
        "uncovered": UncoveredCode(file=text, function=text, lines=(1,), is_whole_function=False),
        "surviving_mutants": SurvivingMutant(file=text, line=1, description=text),
        "not_run": NotRun(name=text, reason=text),
    }
    fields |= {name: (finding,) * item_count for name, finding in findings.items()}
    return replace(
        APPROVED,
        task=Task(f"{text}.", text, number=7),
        status="failed",
        reason=text,
        plan=Plan(summary=text, steps=[Step(description=text)] * item_count),
        proof=Proof(verdict="broken", reason=text, details=text, **fields),
        lint=Lint(findings=(Finding(file=text, line=1, message=text, command="vet"),) * item_count),
        review=Review(decision="reject", comments=list(names)),
    )


MARKUP = ["`", "```", "````", "~~~", "*", "_", "\\", "<!--", "-->", "<b>", "![a](b)", "## ", "> "]
WORDS = ["@", "&#64;", "&commat;", "bob", "Fixes ", "closed: ", "#", "&num;", "12", "GH-", "a/b"]
FRAGMENTS = [*MARKUP, *WORDS, "@bob", "#12", " ", "\n", "\r", "\n\n", "https://x.y/a/b/issues/3"]


@pytest.mark.slow
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
@example("https://x.y/a/b/issues/3 then closed: ")
def test_untrusted_text_cannot_mention_users_close_issues_or_hide_text(text):
    page = RenderedPage(render_description(build_untrusted_result(text)))
    assert (page.mentions, page.closed_issues) == ([], [])
    assert (
        page.headings[-5:]
        == RenderedPage(render_description(build_untrusted_result("plain"))).headings[1:]
    )
    assert not page.all_tags & {"img", "b"}
    assert page.text.rstrip().endswith("fix rounds: 0.")


def test_rendered_page_detects_mentions_and_closed_issues():
    page = RenderedPage("&#64;bob fixes **#12**, and closes https://x.y/a/b/issues/3")
    assert (len(page.mentions), len(page.closed_issues)) == (1, 2)


@pytest.mark.parametrize("fragment", ["@a\n", "```", "#1`<a"])
def test_description_fits_githubs_length_limit(fragment):
    text = fragment * 3000
    description = render_description(build_untrusted_result(text, item_count=21), template=text)
    assert len(description) < 64_000
    assert "Red before the change, green after it (21)" in description
    assert "- and 1 more" in description
