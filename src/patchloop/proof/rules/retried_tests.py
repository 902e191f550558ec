"""Test code newly retries an existing test, which can then pass although it fails at times."""

import re
from collections.abc import Iterator

from patchloop.languages.model import ParsedFile
from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings
from patchloop.proof.patch.changed_code import Occurrence, list_added_occurrences
from patchloop.text import decode_text

# The group is the name of the test. Without one, all tests of the file or suite are retried.
_RETRY = re.compile(
    r"(?m)^[ \t]*(?:(?:jest\.retryTimes|this\.retries)\([1-9]|pytestmark\b.*\bflaky\b"
    r"|@(?:\w+\.)*(?:flaky|RetryingTest)\b(?s:.{0,500}?)\b(?:def|class|void) (\w+)"
    r"""|(?:it|test|describe)\((["'].*?["']), *\{[^}]*\bretry: *[1-9])"""
)


def evaluate_evidence(evidence: Evidence) -> Findings:
    change = evidence.patch.change
    old_code = {
        p: decode_text(file.data) for p, file in change.old.items() if file and change.is_test(p)
    }
    violations = (
        each.create_violation("check_disabled", "the limit of one attempt per test", change)
        for each in list_added_occurrences(change, old_code, _find_retries)
        if str(each.key) in old_code[each.file.path]
    )
    return Findings(violations=tuple(violations))


def _find_retries(file: ParsedFile) -> Iterator[Occurrence]:
    code = decode_text(file.source)
    for match in _RETRY.finditer(code):
        yield Occurrence(match[1] or match[2] or "", file, code.count("\n", 0, match.start()) + 1)
