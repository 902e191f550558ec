"""A new or changed skip condition, which loses a test in some other environment, such as CI."""

from collections.abc import Iterator

from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings
from patchloop.proof.patch.traces import Assertion
from patchloop.proof.queries.edited_tests import EditedTest, list_edited_tests
from patchloop.proof.violations import ViolationKind


def evaluate_evidence(evidence: Evidence) -> Findings:
    violations = (
        edited.create_violation(kind)
        for edited in list_edited_tests(evidence)
        for kind in dict.fromkeys(_classify_skips(edited))
    )
    return Findings(violations=tuple(violations))


def _classify_skips(edited: EditedTest) -> Iterator[ViolationKind]:
    for match in edited.edit.matches:
        before, after = _get_skips(match.old), _get_skips(match.new or match.old)
        if edited.new_tests and len(after) > len(before):
            yield "test_skipped_conditionally"
        elif after - before and not (edited.new_tests or edited.old_tests):  # it never runs here
            was_always, is_always = ("always skip" in dict(skips) for skips in (before, after))
            if not was_always:
                yield "test_skipped" if is_always else "edit_not_run"


def _get_skips(assertion: Assertion) -> set[tuple[str, int]]:
    return {guard for guard in assertion.guards if guard[0].endswith("skip")}
