"""Find out which changed functions and lines a passing test executes."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from patchloop.proof.evidence import Evidence, Phase, SuiteEvidence
from patchloop.proof.observations import FAILING, Report, Selection, Test
from patchloop.proof.patch.change import File, Side
from patchloop.proof.patch.source_changes import ChangedFunction
from patchloop.proof.queries.instrumentation import CoverageProbes, create_coverage_probes
from patchloop.proof.queries.proof_candidates import find_proving_tests
from patchloop.proof.queries.suite_runs import get_patched_report

MAX_TRAPS = 20


class Coverage(NamedTuple):
    uncovered_functions: list[ChangedFunction]
    uncovered_lines: dict[ChangedFunction, list[int]]  # in the functions that do run
    is_measured: bool  # false if the tests did not run with probes


@functools.lru_cache(maxsize=1)
def measure_coverage(evidence: Evidence) -> Coverage:
    probes = create_coverage_probes(evidence)
    counts, uncertain_counts, is_measured = _collect_counts(evidence, probes)
    if not is_measured:  # a statement is harder to instrument than a function
        probes = create_coverage_probes(evidence, with_lines=False)
        counts, uncertain_counts, is_measured = _collect_counts(evidence, probes)
    uncovered, undecided = set(), list[ChangedFunction]()
    for changed in evidence.patch.source.functions:
        identifier = probes.functions.get(changed)
        if identifier is None or (uncertain_counts[identifier] and not counts[identifier]):
            undecided.append(changed)
        elif not counts[identifier]:
            uncovered.add(changed)
    uncovered.update(undecided[MAX_TRAPS:])
    uncovered.update(
        changed
        for changed in undecided[:MAX_TRAPS]
        if not is_depended_on(evidence, create_trap(evidence, changed))
    )
    lines: dict[ChangedFunction, list[int]] = {}
    for identifier, (changed, line) in probes.lines.items():
        if not counts[identifier] + uncertain_counts[identifier] and changed not in uncovered:
            lines.setdefault(changed, []).append(line)
    functions = [each for each in evidence.patch.source.functions if each in uncovered]
    return Coverage(functions, lines, is_measured)


def _collect_counts(
    evidence: Evidence, probes: CoverageProbes
) -> tuple[Counter[int], Counter[int], bool]:
    """Return the counts from passing tests, and those from runs with a failing test too."""
    counts, uncertain_counts, is_measured = Counter[int](), Counter[int](), True
    identifiers = [*probes.functions.values(), *probes.lines]
    for suite, selection in _list_selections(evidence) if identifiers else ():
        report = suite.get_report(probes.side, selection, attempt=1)
        is_certain = _collect_excluded_tests(suite).isdisjoint(report.outcomes)
        (counts if is_certain else uncertain_counts).update(report.probe_counts)
        is_built = report.unbuilt.keys() <= get_patched_report(suite).unbuilt.keys()
        is_measured &= is_built and not report.timed_out
        if all(counts[identifier] for identifier in identifiers):
            break
    return counts, uncertain_counts, is_measured


def _list_selections(evidence: Evidence) -> Iterator[tuple[SuiteEvidence, Selection]]:
    """Yield the cheapest selections first."""
    paths = {changed.file.path for changed in evidence.patch.source.functions}
    suites = sorted(evidence.main_suites, key=lambda each: not any(map(each.suite.owns, paths)))
    proving = find_proving_tests(evidence).proving_tests
    for suite in suites:
        if selection := Selection.of(each.test for each in proving if each.suite == suite.suite):
            yield suite, selection
    for suite in suites:
        yield from ((suite, selection) for selection in _select_passing_tests(suite))


def _select_passing_tests(suite: SuiteEvidence) -> Iterator[Selection]:
    """Yield a selection of passing tests only, and the whole scope if that omits some of them."""
    passing, excluded = (
        get_patched_report(suite).list_tests("passed"),
        _collect_excluded_tests(suite),
    )
    if not passing:
        return
    selection = replace(suite.scope, skip=excluded)
    if excluded and not suite.suite.narrowed(selection).skip:  # it selects only whole groups
        groups = {test.group for test in passing} - {test.group for test in excluded}
        selection = Selection(groups=frozenset(groups))
    if selection:
        yield selection
    functions = Selection.of(excluded)  # a runner may be unable to skip a single case
    if excluded and any(test in functions or test not in selection for test in passing):
        yield suite.scope


@functools.lru_cache(maxsize=8)
def _collect_excluded_tests(suite: SuiteEvidence) -> frozenset[Test]:
    """Collect the tests that can execute code without passing."""
    patched = get_patched_report(suite)
    skipped, passing = patched.list_tests("skipped"), Selection.of(patched.list_tests("passed"))
    excluded = {*patched.list_tests(*FAILING)}
    excluded.update(test for test in skipped if patched.outcomes[test].is_expected_failure)
    # A test can skip itself after a call, but that is too rare to omit its whole group.
    with_skipped = frozenset(excluded.union(test for test in skipped if test not in passing))
    can_skip = suite.suite.narrowed(replace(suite.scope, skip=with_skipped)).skip
    return with_skipped if can_skip else frozenset(excluded)


def create_trap(evidence: Evidence, changed: ChangedFunction) -> Side:
    edits = {changed.file: changed.file.language.trap_function(changed.function)}
    return evidence.patch.change.create_side(
        new_tests=True, new_source=True, source_edits=edits, purpose="with a trap"
    )


def create_file_trap(evidence: Evidence, path: str) -> Side:
    """Replace a file by text that no language accepts."""
    file = evidence.patch.change.new[path] or File(b"")
    side = evidence.patch.change.patched.replace_files({path: file._replace(data=b")}]'\"\n")})
    return replace(side, label=f"{side.label}, with a trap")


def is_depended_on(evidence: Evidence, trap: Side) -> bool:
    return any(list_failing_tests(suite, trap) for suite in evidence.main_suites)


def list_failing_tests(suite: SuiteEvidence, side: Side, phase: Phase = "tests") -> list[Test]:
    """List the tests that pass with the patch and fail on `side`."""
    tests = get_patched_report(suite).list_tests("passed")
    report = suite.get_report(side, suite.scope, phase=phase, attempt=1) if tests else Report()
    return [test for test in tests if report.get_outcome(test).status in FAILING]
