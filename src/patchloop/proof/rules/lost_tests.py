"""A test that ran on the base and is now missing or skipped, unless its assertions moved."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from patchloop.proof.case_ids import get_case_prefix
from patchloop.proof.evidence import Evidence, SuiteEvidence
from patchloop.proof.findings import Findings
from patchloop.proof.observations import FAILING, Selection, Test
from patchloop.proof.patch.change import BASE
from patchloop.proof.queries.cross_runs import CrossRun
from patchloop.proof.queries.edited_tests import (
    EditedTest,
    create_test_violation,
    list_edited_tests,
    run_old_forms,
)
from patchloop.proof.queries.suite_runs import (
    REPEAT_COUNT,
    get_patched_report,
    is_added_test,
    require_base_outcomes,
)
from patchloop.proof.violations import Violation, ViolationKind

type _Edits = Mapping[Test, Sequence[EditedTest]]


def evaluate_evidence(evidence: Evidence) -> Findings:
    violations: list[Violation] = []
    for suite in evidence.suites:
        edits: dict[Test, list[EditedTest]] = defaultdict(list)
        for edited in () if suite.is_watched_only else list_edited_tests(evidence):
            for test in edited.old_tests if edited.edit.old.kind != "helper" else ():
                edits[test].append(edited)
        violations += _evaluate_suite(suite, edits)
    return Findings(violations=tuple(violations))


def _evaluate_suite(suite: SuiteEvidence, edits: _Edits) -> Iterator[Violation]:
    lost, untraced = _classify_missing_tests(suite, edits)
    replaced = _find_replaced_tests(suite, untraced)
    for test in untraced:
        if test in replaced:
            yield create_test_violation(suite, "edit_undecided", test)
        else:
            lost.append(test)
    suite.require_runs(BASE, lost, REPEAT_COUNT)
    for test in lost:
        if _always_runs_on_base(suite, test):
            yield _describe_loss(suite, test, edits.get(test, ()))


def _classify_missing_tests(suite: SuiteEvidence, edits: _Edits) -> tuple[list[Test], list[Test]]:
    """Return the lost tests, and the missing ones about which syntax shows nothing."""
    require_base_outcomes(suite)
    patched, outcomes = get_patched_report(suite), suite.get_first_outcomes(BASE)
    old_tests = [test for test in outcomes if outcomes[test].status in ("passed", "failed")]
    old_counts = Counter(test.function_key for test in old_tests)
    new_counts = Counter(test.function_key for test in patched.list_tests("passed", *FAILING))
    lost, untraced = [], []
    for test in old_tests:
        status, edited = patched.get_outcome(test).status, edits.get(test, ())
        if status not in ("absent", "skipped") or test not in suite.scope:
            continue
        is_reported = any(each.has_syntactic_loss for each in edited)
        if is_reported or (suite.is_watched_only and not test.function):
            continue
        case_count = new_counts[test.function_key]
        if status == "skipped" or not all(each.has_running_successors for each in edited):
            lost.append(test)
        elif not (edited or case_count):
            untraced.append(test)
        elif case_count < old_counts[test.function_key] and all(e.is_unchanged for e in edited):
            lost.append(test)
    return lost, untraced


def _find_replaced_tests(suite: SuiteEvidence, tests: list[Test]) -> set[Test]:
    """Pair `tests` with new untraced tests, if both pass on both versions of the source."""
    if not tests or suite.is_watched_only:
        return set()
    traced_names = {trace.name for trace in suite.patch.tests.new_traces}
    old_functions = Selection.of([*suite.listed, *suite.get_first_outcomes(BASE)])
    added = [
        test
        for test in get_patched_report(suite).list_tests("passed")
        if test.function not in traced_names and test not in old_functions
        if is_added_test(suite, test)
    ]
    new_forms = CrossRun(suite, suite.patch.change.new_tests_on_old_source, added)
    successors = new_forms.filter_tests(added, "passed", "absent")
    by_function = Counter(test.function for test in successors)
    by_group = Counter(test.group for test in successors)
    replaced = set()
    for test in run_old_forms(suite)[0].filter_tests(tests, "passed", "absent"):
        for counts, key in ((by_function, test.function), (by_group, test.group)):
            if counts[key]:
                counts[key] -= 1
                replaced.add(test)
                break
    return replaced


def _always_runs_on_base(suite: SuiteEvidence, test: Test) -> bool:
    """A test can skip itself only sometimes, and its cases can vary in number."""
    statuses = suite.get_statuses(BASE, test)
    return "skipped" not in statuses and not ("absent" in statuses and get_case_prefix(test))


def _describe_loss(suite: SuiteEvidence, test: Test, edited: Sequence[EditedTest]) -> Violation:
    is_skipped = test in get_patched_report(suite).outcomes
    kind: ViolationKind = "test_skipped" if is_skipped else "test_deleted"
    output = "" if suite.is_watched_only else run_old_forms(suite)[0].get_outcome(test).output
    if not edited:
        return create_test_violation(suite, kind, test, output)
    violation = edited[0].create_violation(kind, output=output)
    return replace(violation, subject=test.name, tests=(test.name,))
