"""The runs of the patched tree and of the base, with as few tests as a conclusion needs."""

import functools
from collections.abc import Collection
from dataclasses import replace

from patchloop.proof.evidence import SuiteEvidence
from patchloop.proof.observations import (
    EVERY_GROUP,
    FAILING,
    NOTHING,
    Report,
    Selection,
    Test,
)
from patchloop.proof.patch.change import BASE, Change
from patchloop.proof.patch.outline import parse_outline
from patchloop.proof.reach import Reach
from patchloop.proof.toolchains.suite import Suite

REPEAT_COUNT = 3
FLAKY_REPEAT_COUNT = 10  # base runs required before attributing a flaky failure to the patch
# Below both limits, selecting tests saves no time.
SMALL_SUITE_TESTS, SMALL_SUITE_SECONDS = 100, 0.5


def get_patched_report(suite: SuiteEvidence) -> Report:
    if not suite.scope:
        return Report()
    return suite.get_report(
        suite.patch.change.patched, replace(suite.scope, watched=suite.reach.new)
    )


def get_whole_base_report(suite: SuiteEvidence) -> Report:
    return suite.get_report(BASE, suite.scope) if suite.scope else Report()


def get_base_report(suite: SuiteEvidence, selection: Selection) -> Report:
    """Return a run of the base that includes `selection`."""
    if not selection:
        return Report()
    if suite.has_cached_base or suite.has_run(BASE, suite.scope):
        whole = get_whole_base_report(suite)
        return suite.get_report(BASE, selection) if whole.timed_out else whole
    report = suite.get_report(BASE, selection)
    if report.list_tests("failed") and not report.timed_out:
        get_whole_base_report(suite)  # a test can fail only because those before it did not run
    return report


@functools.lru_cache(maxsize=8)
def get_affected_tests(suite: SuiteEvidence) -> Reach:
    """Select the tests that have to run on the two mixed sides."""
    patched, reach = get_patched_report(suite), suite.reach
    seconds = sum(outcome.seconds for outcome in patched.outcomes.values())
    is_small = len(patched.outcomes) < SMALL_SUITE_TESTS and seconds < SMALL_SUITE_SECONDS
    if is_small or (reach.new and suite.suite.narrowed(reach.new).everything):
        return Reach(suite.scope, suite.scope)
    dependents = _find_dependent_tests(suite, patched)
    return reach | Reach(dependents, dependents)


def _find_dependent_tests(suite: SuiteEvidence, patched: Report) -> Selection:
    """Find unchanged tests that pass only because of state that a changed test leaves."""
    runner, change = suite.suite, suite.patch.change
    changed, followers, processes = [], [], set()
    for test in patched.outcomes:
        process = "" if runner.one_process else test.group
        if test in suite.reach.new:
            changed.append(test)
            processes.add(process)
        elif process in processes and test not in suite.reach.old:
            followers.append(test)
    if not followers or not runner.may_leave_state(suite.patch.base, change, patched):
        return NOTHING
    companions = suite.widen_to_processes(Selection.of(followers))
    others = replace(companions, skip=frozenset(changed))
    if not runner.narrowed(others).skip:
        return companions
    # The patched tree is built already, so this costs less than a run of the old tests.
    report = suite.get_report(change.patched, others, attempt=1)
    is_same = all(report.get_outcome(t).status == patched.get_outcome(t).status for t in followers)
    return NOTHING if is_same else companions


def require_base_outcomes(suite: SuiteEvidence) -> Report:
    """Run on the base each test that now fails, is skipped, is missing or can be affected."""
    patched = get_patched_report(suite)
    if patched.error or EVERY_GROUP in patched.unbuilt or not (suite.listed or patched.unbuilt):
        return get_base_report(suite, suite.scope)  # with no list, only a run shows the old tests
    selection = select_failures(suite, patched) | select_tests_at_risk(suite)
    return get_base_report(
        suite, selection if patched.unbuilt else selection | get_affected_tests(suite).old
    )


def select_failures(suite: SuiteEvidence, report: Report) -> Selection:
    old_failures = (t for t in report.list_tests(*FAILING) if not _is_added_in_diff(suite, t))
    return Selection.of(old_failures) | Selection(groups=frozenset(report.unbuilt))


def select_tests_at_risk(suite: SuiteEvidence) -> Selection:
    patched = get_patched_report(suite)
    missing = [t for t in suite.listed if t in suite.scope and t not in patched.outcomes]
    return suite.reach.old | Selection.of([*missing, *patched.list_tests("skipped")])


def filter_stable_on_base(suite: SuiteEvidence, tests: Collection[Test], count: int) -> list[Test]:
    """Keep the tests that have the same status in `count` runs of the base."""
    stable = [test for test in tests if len(suite.get_statuses(BASE, test)) == 1]
    suite.require_runs(BASE, stable, count)
    return stable


def investigate_flakiness(suite: SuiteEvidence, tests: Collection[Test]) -> None:
    if tests:
        get_whole_base_report(suite)
        filter_stable_on_base(suite, tests, FLAKY_REPEAT_COUNT)


def is_added_test(suite: SuiteEvidence, test: Test) -> bool:
    outcomes = suite.list_outcomes(BASE, test)
    status = outcomes[0].status if outcomes else "passed" if test in suite.listed else "absent"
    return status == "absent" or (status == "unbuilt" and _is_added_in_diff(suite, test))


def is_unbuilt_on_base(suite: SuiteEvidence, test: Test) -> bool:
    return suite.get_statuses(BASE, test) == {"unbuilt"} and not _is_added_in_diff(suite, test)


def _is_added_in_diff(suite: SuiteEvidence, test: Test) -> bool:
    return test.function_key in _list_added_functions(suite.patch.change, suite.suite)


@functools.lru_cache(maxsize=8)
def _list_added_functions(change: Change, runner: Suite) -> set[tuple[str, str]]:
    old, new = (
        {
            (group, part.name)
            for path in change.test_paths
            if (file := files[path]) and (group := runner.group_of(path))
            for part in parse_outline(path, file.data)
        }
        for files in (change.old, change.new)
    )
    return new - old
