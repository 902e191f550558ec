"""Attribute each failure on the patched tree to the patch, to the base or to flakiness."""

from collections import Counter
from collections.abc import Iterator

from patchloop.proof.case_ids import get_case_prefix
from patchloop.proof.evidence import Evidence, SuiteEvidence
from patchloop.proof.findings import Findings, merge_findings
from patchloop.proof.observations import EVERY_GROUP, FAILING, Report, Test
from patchloop.proof.patch.change import BASE
from patchloop.proof.queries.edited_tests import create_test_violation, find_new_traces, join_edit
from patchloop.proof.queries.suite_runs import (
    REPEAT_COUNT,
    filter_stable_on_base,
    get_base_report,
    get_patched_report,
    investigate_flakiness,
    is_added_test,
    require_base_outcomes,
    select_failures,
    select_tests_at_risk,
)
from patchloop.proof.results import NotRun
from patchloop.proof.violations import Violation, ViolationKind


def evaluate_evidence(evidence: Evidence) -> Findings:
    parts = []
    for suite in evidence.main_suites:
        for findings in _evaluate_suite(suite, is_quick=evidence.is_quick):
            if evidence.is_quick and any(v.severity == "broken" for v in findings.violations):
                return findings
        parts.append(findings)
    return merge_findings(parts)


def _evaluate_suite(suite: SuiteEvidence, *, is_quick: bool) -> Iterator[Findings]:
    """Yield the findings for the changed tests alone if `is_quick`, then for all tests."""
    changed = suite.reach.new
    if is_quick and changed and not changed.everything:
        report = suite.get_report(suite.patch.change.patched, changed)
        needed = suite.scope if EVERY_GROUP in report.unbuilt else select_failures(suite, report)
        yield _classify_report(
            suite, report, Report() if report.timed_out else get_base_report(suite, needed)
        )
    report = get_patched_report(suite)
    base = Report() if report.timed_out else require_base_outcomes(suite)
    findings = _classify_report(suite, report, base)
    if base.timed_out:
        at_risk = select_tests_at_risk(suite)
        if get_base_report(suite, at_risk).is_cut_short(at_risk):
            violation = Violation(kind="old_tests_timeout", subject="the base")
            findings = merge_findings([findings, Findings(violations=(violation,))])
    yield findings


def _classify_report(suite: SuiteEvidence, report: Report, base: Report) -> Findings:
    executed = tuple(report.list_tests("passed", *FAILING))
    if report.timed_out:
        names = tuple(test.name for test in report.list_tests(*FAILING))
        violation = Violation(
            kind="timeout",
            subject=names[-1] if names else suite.suite.shown(),
            tests=names,
            output=report.output[-1500:],
        )
        return Findings(violations=(violation,), executed_tests=executed)
    skipped = tuple(
        NotRun(name=test.name, reason=_get_skip_reason(report, test))
        for test in report.list_tests("skipped")
    )
    return merge_findings(
        [
            Findings(executed_tests=executed, not_run=skipped),
            *_classify_builds(suite, report, base),
            *_classify_tests(suite, report),
        ]
    )


def _get_skip_reason(report: Report, test: Test) -> str:
    outcome = report.outcomes[test]
    return (
        "expected to fail"
        if outcome.is_expected_failure
        else f"skipped {outcome.output[:200]}".strip()
    )


def _classify_builds(suite: SuiteEvidence, report: Report, base: Report) -> Iterator[Findings]:
    changed = suite.reach.new
    for group, output in report.unbuilt.items():
        name = (suite.suite.folder or "this repository") if group in (EVERY_GROUP, ".") else group
        was_unbuilt = bool(base.unbuilt.keys() & {group, EVERY_GROUP})
        is_changed = group in changed.all_groups or (group == EVERY_GROUP and changed)
        if was_unbuilt and not is_changed:
            reason = "does not build or load, with or without the patch"
            yield Findings(
                already_failing=((name, output),), not_run=(NotRun(name=name, reason=reason),)
            )
        else:
            kind: ViolationKind = "build_failure_on_both_sides" if was_unbuilt else "build_failure"
            yield Findings(violations=(Violation(kind=kind, subject=name, output=output),))
    if report.error and not base.error:
        command = suite.suite.shown()
        yield Findings(
            violations=(
                Violation(
                    kind="regression", subject=command, tests=(command,), output=report.error
                ),
            )
        )


def _classify_tests(suite: SuiteEvidence, report: Report) -> Iterator[Findings]:
    patched = suite.patch.change.patched
    # A test can also fail for the first time when it is repeated.
    failed_once = suite.collect_failed_tests(patched)
    failing = [test for test in report.outcomes if test in failed_once]
    old = [test for test in failing if not is_added_test(suite, test)]
    passing_on_base = [test for test in old if suite.get_statuses(BASE, test) == {"passed"}]
    suspects = filter_stable_on_base(suite, passing_on_base, REPEAT_COUNT)
    suite.require_runs(patched, old, 2)
    investigate_flakiness(
        suite, [t for t in suspects if "passed" in suite.get_statuses(patched, t)]
    )
    added = set(failing).difference(old)
    moved = _find_moved_failures(suite, added) | _find_failures_with_new_ids(suite, report, added)
    return (_classify_failure(suite, test, is_moved=test in moved) for test in failing)


def _find_moved_failures(suite: SuiteEvidence, added: set[Test]) -> set[Test]:
    """Find the failures of the base that the patch only moves or renames."""
    edits = suite.patch.tests.edits
    if not added or all(new.key == edit.old.key for edit in edits for new in edit.successors):
        return set()
    patched, list_added = get_patched_report(suite), suite.patch.tests.list_added_assertions
    moved, other = set[Test](), set[Test]()
    for edited in filter(None, (join_edit(suite, edit) for edit in edits)):
        vanished = [test for test in edited.old_tests if test not in patched.outcomes]
        failure_count = sum(suite.get_statuses(BASE, test) == {"failed"} for test in vanished)
        is_extended = any(map(list_added, edited.edit.successors))
        is_same = len(edited.failing_tests) <= failure_count and not is_extended
        (moved if is_same else other).update(edited.failing_tests)
    return (moved - other) & added


def _find_failures_with_new_ids(
    suite: SuiteEvidence, report: Report, added: set[Test]
) -> set[Test]:
    """Find the failing cases of the base whose id depends on the source or on the checkout."""
    base = suite.get_first_outcomes(BASE) if added else {}
    vanished = (t for t in base if base[t].status == "failed" and t not in report.outcomes)
    old_counts, new_counts = (Counter(map(get_case_prefix, each)) for each in (vanished, added))
    list_added = suite.patch.tests.list_added_assertions
    return {
        test
        for test in added
        if (prefix := get_case_prefix(test)) and new_counts[prefix] <= old_counts[prefix]
        if not any(map(list_added, find_new_traces(suite, test)))
    }


def _classify_failure(suite: SuiteEvidence, test: Test, *, is_moved: bool) -> Findings:
    patched, on_base = suite.patch.change.patched, suite.get_statuses(BASE, test)
    output = max(outcome.output for outcome in suite.list_outcomes(patched, test))
    is_flaky = "passed" in suite.get_statuses(patched, test) or on_base >= {"passed", "failed"}
    is_added, name = is_added_test(suite, test), test.name
    if not is_moved and (is_added or on_base.isdisjoint(FAILING)):
        kind: ViolationKind = "new_test_failure" if is_added else "regression"
        violation = create_test_violation(suite, "flaky_test" if is_flaky else kind, test, output)
        return Findings(violations=(violation,), flaky=(name,) if is_flaky else ())
    if is_flaky:
        return Findings(flaky=(name,), non_proofs=(("flaky", name),))
    return Findings(already_failing=((name, output),), non_proofs=(("still_fails", name),))
