"""An immutable record of the runs that were made for one patch.

A rule reads it like a complete record. A query for a run that was not made yet raises
`MissingRunError`; the collector then makes that run and evaluates the rule again.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from patchloop.proof.case_ids import find_unstable_prefixes, number_cases
from patchloop.proof.observations import (
    EVERYTHING,
    FAILING,
    Outcome,
    Report,
    Selection,
    Status,
    Test,
)
from patchloop.proof.options import ProofOptions
from patchloop.proof.patch.analysis import PatchAnalysis
from patchloop.proof.patch.change import BASE, Side
from patchloop.proof.project_checks.model import Check, CheckRequest, CheckRun
from patchloop.proof.reach import Reach
from patchloop.proof.results import CommandRun
from patchloop.proof.toolchains.suite import Suite

type Phase = Literal["tests", "checks", "mutation"]


@dataclass(frozen=True)
class RunRequest:
    suite: Suite
    side: Side
    selection: Selection
    phase: Phase = "tests"
    # Above 0, it numbers the runs of an experiment, which say nothing about flakiness or order.
    attempt: int = 0


class TestRun(NamedTuple):
    request: RunRequest
    report: Report
    commands: tuple[CommandRun, ...] = ()
    seconds: float = 0.0


class MissingRunError(Exception):
    def __init__(self, request: RunRequest | CheckRequest) -> None:
        self.request = request


@dataclass(frozen=True, eq=False)
class SuiteEvidence:
    suite: Suite
    patch: PatchAnalysis
    scope: Selection  # the tests whose results the patch can alter
    reach: Reach  # the tests whose code it can have changed
    listed: frozenset[Test] = frozenset()  # the tests of the base, if the runner can list them
    has_cached_base: bool = False  # a whole run of the base costs nothing
    is_watched_only: bool = False  # a `make` target, which is run only to find lost tests
    runs: tuple[TestRun, ...] = ()
    unstable_prefixes: frozenset[str] = frozenset()  # of the cases that are numbered, not named

    def add_run(self, run: TestRun) -> SuiteEvidence:
        side, known = run.request.side, self.unstable_prefixes
        run = _number_cases(run, known)
        earlier = [each.report.outcomes for each in self._runs_by_side.get(side, ())]
        prefixes = frozenset(
            prefix
            for tests in (*earlier, self.listed if side == BASE else ())
            for prefix in find_unstable_prefixes(run.report.outcomes, tests)
        )
        return replace(
            self,
            runs=tuple(_number_cases(each, prefixes) for each in (*self.runs, run)),
            listed=frozenset(number_cases(self.listed, prefixes)) if prefixes else self.listed,
            unstable_prefixes=known | prefixes,
        )

    def get_run(
        self, side: Side, selection: Selection, *, phase: Phase = "tests", attempt: int = 0
    ) -> TestRun:
        """Return a run that includes `selection`."""
        request = RunRequest(self.suite, side, self.resolve_selection(selection), phase, attempt)
        for run in self._runs_by_side.get(side, ()):
            is_superset = run.request.selection == EVERYTHING and not run.report.timed_out
            if run.request == request or (is_superset and not (attempt or run.request.attempt)):
                return run
        raise MissingRunError(request)

    def get_report(
        self, side: Side, selection: Selection, *, phase: Phase = "tests", attempt: int = 0
    ) -> Report:
        return self.get_run(side, selection, phase=phase, attempt=attempt).report

    def has_run(self, side: Side, selection: Selection) -> bool:
        request = RunRequest(self.suite, side, self.resolve_selection(selection))
        return any(run.request == request for run in self._runs_by_side.get(side, ()))

    def require_runs(self, side: Side, tests: Collection[Test], count: int = 1) -> None:
        """Require that at least `count` runs on `side` select each of `tests`."""
        if missing := [test for test in tests if len(self._list_reports(side, test)) < count]:
            raise MissingRunError(
                RunRequest(self.suite, side, self.resolve_selection(Selection.of(missing)))
            )

    def list_outcomes(self, side: Side, test: Test) -> list[Outcome]:
        """A run that timed out before `test` counts only if there is no other."""
        reports = self._list_reports(side, test)
        complete = [each for each in reports if test in each.outcomes or not each.timed_out]
        return [report.get_outcome(test) for report in complete or reports]

    def _list_reports(self, side: Side, test: Test) -> list[Report]:
        runs = self._observations.get(side, ())
        return [r.report for r in runs if test in r.report.outcomes or test in r.request.selection]

    def get_statuses(self, side: Side, test: Test) -> set[Status]:
        return {outcome.status for outcome in self.list_outcomes(side, test)}

    def collect_failed_tests(self, side: Side) -> set[Test]:
        """Collect the tests that failed, or did not build, in any run on `side`."""
        runs = self._observations.get(side, ())
        failed = {test for run in runs for test in run.report.list_tests(*FAILING)}
        for run in (run for run in runs if run.report.unbuilt):
            selected = (t for t in self.get_first_outcomes(side) if t in run.request.selection)
            failed.update(t for t in selected if run.report.get_outcome(t).status == "unbuilt")
        return failed

    def get_first_outcomes(self, side: Side) -> dict[Test, Outcome]:
        runs = reversed(self._observations.get(side, ()))
        return {test: outcome for run in runs for test, outcome in run.report.outcomes.items()}

    def is_cut_short(self, side: Side) -> bool:
        """Whether a timeout kept a selected test from running on `side`."""
        return any(
            r.report.is_cut_short(r.request.selection) for r in self._observations.get(side, ())
        )

    def widen_to_processes(self, selection: Selection) -> Selection:
        """Add all tests that share a process with `selection`."""
        groups = Selection(groups=frozenset(selection.all_groups))
        return EVERYTHING if selection.everything or self.suite.one_process else groups

    def resolve_selection(self, selection: Selection) -> Selection:
        """Return the tests that really run when `selection` is requested."""
        if self.is_order_dependent:
            selection = replace(self.widen_to_processes(selection), skip=selection.skip)
        return self.suite.narrowed(selection)

    def _is_whole_process(self, run: TestRun) -> bool:
        return run.request.selection == self.widen_to_processes(run.request.selection)

    @functools.cached_property
    def _runs_by_side(self) -> Mapping[Side, list[TestRun]]:
        runs: dict[Side, list[TestRun]] = defaultdict(list)
        for run in self.runs:
            runs[run.request.side].append(run)
        return runs

    @functools.cached_property
    def _observations(self) -> Mapping[Side, list[TestRun]]:
        return {
            side: [
                run
                for run in runs
                if not run.request.attempt
                and (not self.is_order_dependent or self._is_whole_process(run))
            ]
            for side, runs in self._runs_by_side.items()
        }

    @functools.cached_property
    def is_order_dependent(self) -> bool:
        """Whether a test passed among the others and never without them.

        From then on no test runs alone, and earlier partial runs are disregarded.
        """
        for runs in self._runs_by_side.values():
            observations = [run for run in runs if not run.request.attempt]
            together = [run.report for run in observations if self._is_whole_process(run)]
            alone: dict[Test, set[Status]] = defaultdict(set)
            for run in observations:
                for test, outcome in (
                    () if self._is_whole_process(run) else run.report.outcomes.items()
                ):
                    alone[test].add(outcome.status)
            failing = (test for test, statuses in alone.items() if statuses == {"failed"})
            if any(
                report.get_outcome(test).status == "passed"
                for test in failing
                for report in together
            ):
                return True
        return False


def _number_cases(run: TestRun, prefixes: frozenset[str]) -> TestRun:
    if not prefixes:
        return run
    outcomes = run.report.outcomes
    numbered = dict(zip(number_cases(outcomes, prefixes), outcomes.values(), strict=True))
    return run._replace(report=replace(run.report, outcomes=numbered))


@dataclass(frozen=True, eq=False)
class Evidence:
    patch: PatchAnalysis
    options: ProofOptions = field(default_factory=ProofOptions)
    suites: tuple[SuiteEvidence, ...] = ()
    probe_directory: str = ""
    is_quick: bool = False  # stop at the first certain failure
    checks: tuple[Check, ...] = ()
    check_runs: tuple[CheckRun, ...] = ()

    @property
    def main_suites(self) -> list[SuiteEvidence]:
        return [each for each in self.suites if not each.is_watched_only]

    def get_check_run(self, check: Check, side: Side) -> CheckRun:
        request = CheckRequest(check, side)
        for run in self.check_runs:
            if run.request == request:
                return run
        raise MissingRunError(request)

    def add_run(self, run: TestRun | CheckRun) -> Evidence:
        if isinstance(run, CheckRun):
            return replace(self, check_runs=(*self.check_runs, run))
        suites = (
            each.add_run(run) if each.suite == run.request.suite else each for each in self.suites
        )
        return replace(self, suites=tuple(suites))

    def count_seconds(self, phase: Phase) -> float:
        if phase == "checks":
            return sum(run.seconds for run in self.check_runs)
        return sum(r.seconds for each in self.suites for r in each.runs if r.request.phase == phase)
