"""Find the tests that fail on the old source and pass on the new because behaviour changed."""

import functools

from patchloop.proof.evidence import Evidence, SuiteEvidence
from patchloop.proof.findings import Findings, NonProofKind, ProvingTest, merge_findings
from patchloop.proof.observations import FAILING, Selection, Test
from patchloop.proof.patch.change import BASE
from patchloop.proof.patch.traces import TestTrace
from patchloop.proof.queries.cross_runs import CrossRun
from patchloop.proof.queries.edited_tests import find_new_traces, list_edited_tests
from patchloop.proof.queries.instrumentation import create_coverage_probes
from patchloop.proof.queries.suite_runs import (
    REPEAT_COUNT,
    get_affected_tests,
    get_patched_report,
    get_whole_base_report,
    investigate_flakiness,
    is_added_test,
    is_unbuilt_on_base,
    require_base_outcomes,
)
from patchloop.proof.queries.superficial_tests import list_superficial_tests


@functools.lru_cache(maxsize=1)
def find_proving_tests(evidence: Evidence) -> Findings:
    """Changed tests are tried first. Looking for a fixed old test takes a whole run of the base."""
    suites, source = evidence.main_suites, evidence.patch.source
    if not (source.changes_behaviour or source.changes_dependencies):
        return Findings()
    findings = merge_findings(
        _examine_tests(evidence, suite, _list_changed_tests(suite)) for suite in suites
    )
    for suite in suites:
        if not findings.proving_tests:
            findings = merge_findings(
                [findings, _examine_tests(evidence, suite, _list_fixed_tests(suite))]
            )
    return findings


def _list_changed_tests(suite: SuiteEvidence) -> list[Test]:
    require_base_outcomes(suite)
    affected = get_affected_tests(suite).new
    passed = get_patched_report(suite).list_tests("passed")
    return [
        test for test in passed if test in affected or (suite.listed and test not in suite.listed)
    ]


def _list_fixed_tests(suite: SuiteEvidence) -> list[Test]:
    base = get_whole_base_report(suite)
    passed = get_patched_report(suite).list_tests("passed")
    return [test for test in passed if base.get_outcome(test).status in (*FAILING, "absent")]


def _examine_tests(evidence: Evidence, suite: SuiteEvidence, tests: list[Test]) -> Findings:
    """`tests` pass with the patch."""
    added = {test for test in tests if is_added_test(suite, test)}
    side = evidence.patch.change.new_tests_on_old_source
    old_source = CrossRun(suite, side, tests, optional=added)
    failing, reasons = _screen_tests(evidence, suite, old_source, tests, added)
    candidates = [test for test in failing if test not in reasons]
    stable = _filter_stable_tests(suite, old_source, candidates, added)
    flaky = [test for test in candidates if old_source.get_statuses(test) >= {"passed", "failed"}]
    doctests = _list_changed_doctests(evidence, suite)
    proving = _filter_by_execution(evidence, suite, [*stable, *doctests])
    reasons |= dict.fromkeys(flaky, "flaky")
    reasons |= dict.fromkeys(set(stable).difference(proving), "superficial")
    outcomes = {test: old_source.get_outcome(test) for test in proving}
    return Findings(
        proving_tests=tuple(
            ProvingTest(suite.suite, test, outcome.output, outcome.status == "unbuilt")
            for test, outcome in outcomes.items()
        ),
        non_proofs=tuple((kind, test.name) for test, kind in reasons.items()),
        flaky=tuple(test.name for test in flaky),
    )


def _screen_tests(
    evidence: Evidence,
    suite: SuiteEvidence,
    old_source: CrossRun,
    tests: list[Test],
    added: set[Test],
) -> tuple[list[Test], dict[Test, NonProofKind]]:
    """Return the tests that fail on the old source, and the reasons for which some are no proof."""
    list_added_assertions = evidence.patch.tests.list_added_assertions
    extended = [
        test
        for test in tests
        if test in added or any(map(list_added_assertions, find_new_traces(suite, test)))
    ]
    failing = old_source.filter_tests(tests, "failed")
    if evidence.patch.source.changes_behaviour:  # a new dependency alone makes its import fail
        repaired = [t for t in tests if t not in suite.reach.new and is_unbuilt_on_base(suite, t)]
        failing += old_source.filter_tests(dict.fromkeys([*extended, *repaired]), "unbuilt")
    passing = [t for t in old_source.filter_tests(extended, "passed") if t in suite.reach.new]
    followers = _list_followers(evidence, suite) & {*old_source.filter_tests(tests, *FAILING)}
    superficial = list_superficial_tests(suite, [t for t in failing if t not in followers])
    reasons: dict[Test, NonProofKind] = dict.fromkeys(passing, "passes_on_old_source")
    reasons |= dict.fromkeys(followers, "follows_rename")
    reasons |= dict.fromkeys(superficial, "superficial")
    return failing, reasons


def _filter_stable_tests(
    suite: SuiteEvidence, old_source: CrossRun, tests: list[Test], added: set[Test]
) -> list[Test]:
    """Keep the tests that fail on the old source and pass on the new in every repetition."""
    patched = suite.patch.change.patched
    always_failing = old_source.filter_always_failing(tests)  # while that side is still built
    suite.require_runs(patched, tests, REPEAT_COUNT)
    unstable = {test for test in tests if suite.get_statuses(patched, test) != {"passed"}}
    investigate_flakiness(suite, unstable - added)
    return [test for test in always_failing if test not in unstable]


def _list_followers(evidence: Evidence, suite: SuiteEvidence) -> set[Test]:
    """List the tests that fail on the old source only because they use its new names."""
    return {
        test
        for each in list_edited_tests(evidence)
        if each.suite is suite and each.edit.follows_source
        if not each.edit.list_matches("changed_expectation", "stricter")
        if not any(map(evidence.patch.tests.list_added_assertions, each.edit.successors))
        if all("passed" in suite.get_statuses(BASE, old) for old in each.old_tests)
        if each.edit.list_matches("adapted")
        or each.edit.old.collect_names() & evidence.patch.source.removed_words
        for test in each.new_tests
    }


def _list_changed_doctests(evidence: Evidence, suite: SuiteEvidence) -> list[Test]:
    """A doctest is part of the source, so its old form on the base stands in for the red run."""
    tests: list[Test] = []
    for each in list_edited_tests(evidence):
        is_changed = each.edit.old.kind == "doctest" and each.edit.list_matches(
            "changed_expectation"
        )
        if each.suite is suite and is_changed and each.old_tests:
            suite.require_runs(BASE, each.old_tests, REPEAT_COUNT)
            if all(suite.get_statuses(BASE, test) == {"passed"} for test in each.old_tests):
                tests += each.new_tests
    patched = suite.patch.change.patched
    suite.require_runs(patched, tests, REPEAT_COUNT)
    return [test for test in tests if suite.get_statuses(patched, test) == {"passed"}]


def _filter_by_execution(evidence: Evidence, suite: SuiteEvidence, tests: list[Test]) -> list[Test]:
    """Require that the tests execute a changed function, unless other changes can explain them."""
    source, probes = evidence.patch.source, create_coverage_probes(evidence)
    if tests and probes.functions:
        report = suite.get_report(probes.side, Selection.of(tests), attempt=1)
        is_executed = any(
            report.probe_counts[identifier] for identifier in probes.functions.values()
        )
        if is_executed or not report.outcomes:  # the coverage rule reports a failed build
            return tests
        has_other_changes = (
            source.changes_declarations
            or source.changes_dependencies
            or source.changes_excluded_code
        )
        if not has_other_changes and len(probes.functions) == len(source.functions):
            return []

    def is_renamed(trace: TestTrace) -> bool:
        return not source.renamed_definitions.isdisjoint(
            {*trace.collect_names(), *trace.imports.values()}
        )

    return [test for test in tests if not any(map(is_renamed, find_new_traces(suite, test)))]
