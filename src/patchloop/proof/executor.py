"""Run a suite or a project check on one side of a patch in the sandbox."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from patchloop.proof.base_cache import BaseCache
from patchloop.proof.evidence import RunRequest, TestRun
from patchloop.proof.observations import EVERY_GROUP, FAILING, Report, Selection
from patchloop.proof.patch.change import BASE, Change
from patchloop.proof.project_checks.model import CheckRequest, CheckRun
from patchloop.proof.results import CommandRun
from patchloop.proof.stage import SetupBroken, Stage
from patchloop.workspace import snapshot
from patchloop.workspace.process import truncate_middle

_MAX_CRASH_RESTARTS = 25
_NO_TESTS_EXIT_CODE = 5  # pytest's


class Executor:
    def __init__(self, stage: Stage, change: Change, cache: BaseCache) -> None:
        self._stage, self._change, self._cache = stage, change, cache
        self._longest_seconds = 0.0

    async def execute_run(self, request: RunRequest | CheckRequest) -> TestRun | CheckRun:
        if isinstance(request, CheckRequest):
            return await self._run_check(request)
        return await self._run_tests(request)

    async def _run_check(self, request: CheckRequest) -> CheckRun:
        started, check = time.monotonic(), request.check
        try:
            slot = await self._stage.show(self._change, request.side)
        except SetupBroken as error:
            return CheckRun(request, 1, str(error))
        slot.clear()
        process = await slot.run(check.suite, check.script, slot.recipe.settings.test_timeout)
        seconds = time.monotonic() - started
        return CheckRun(request, process.exit_code, process.output, seconds, process.timed_out)

    async def _run_tests(self, request: RunRequest) -> TestRun:
        started, commands = time.monotonic(), list[CommandRun]()
        report = await self._load_cached_report(request, commands)
        if report is None:
            report = await self._run_to_completion(request, commands)
            self._cache.save_report(request, report)
        return TestRun(request, report, tuple(commands), time.monotonic() - started)

    async def _load_cached_report(
        self, request: RunRequest, commands: list[CommandRun]
    ) -> Report | None:
        if not (cached := self._cache.take_report(request)):
            return None
        # A cached failure is run again, because it could excuse one that the patch causes.
        failed = cached.list_tests(*FAILING)
        if doubtful := Selection.of(failed) | Selection(groups=frozenset(cached.unbuilt)):
            selection = request.suite.narrowed(doubtful)
            again = await self._run_to_completion(replace(request, selection=selection), commands)
            still_fail = all(again.get_outcome(test).status in FAILING for test in failed)
            if not (still_fail and cached.unbuilt.keys() <= again.unbuilt.keys()):
                return None
        return cached

    async def _run_to_completion(self, request: RunRequest, commands: list[CommandRun]) -> Report:
        """A test that ends its process hides the tests after it, so restart without it."""
        report = latest = await self._run_once(request, commands)
        for _ in range(_MAX_CRASH_RESTARTS):
            if not latest.crashed or latest.timed_out:
                break
            if not (remaining := _select_remaining(request, report, latest.crashed)):
                break
            latest = await self._run_once(replace(request, selection=remaining), commands)
            report.timed_out = latest.timed_out
            report.probe_counts += latest.probe_counts
            if not latest.outcomes.keys() - report.outcomes.keys():
                break
            report.outcomes = latest.outcomes | report.outcomes
        return report

    def _get_timeout(self, request: RunRequest) -> float:
        timeout = self._stage.base.recipe.settings.test_timeout
        if request.side in (BASE, self._change.patched):
            return timeout
        # A test can hang on the old source or on a mutant, which need not cost the whole timeout.
        if request.phase == "mutation":
            return min(timeout, 10 + 4 * self._longest_seconds)
        return min(timeout, 120 + 10 * self._longest_seconds)

    async def _run_once(self, request: RunRequest, commands: list[CommandRun]) -> Report:
        suite, selection = request.suite, request.selection
        try:
            slot = await self._stage.show(self._change, request.side)
        except SetupBroken as error:
            return Report(unbuilt={EVERY_GROUP: str(error)})
        snapshot.remove_path(slot.probe_directory)
        # Any other side is our own construction, in which a lint finding means nothing.
        place = replace(
            slot.clear(), skips_linters=request.side not in (BASE, self._change.patched)
        )
        process = await slot.run(suite, suite.script(place, selection), self._get_timeout(request))
        if not process.timed_out:
            self._longest_seconds = max(self._longest_seconds, process.seconds)
        report = suite.read(slot.place, process)
        report.timed_out = process.timed_out
        for file in slot.probe_directory.iterdir():
            with suppress(ValueError, OSError):
                report.probe_counts[int(file.name)] = file.lstat().st_size
        for test in report.list_tests(*FAILING):
            outcome = report.outcomes[test]
            report.outcomes[test] = outcome._replace(output=slot.tidy(outcome.output))
        report.unbuilt = {group: slot.tidy(text) for group, text in report.unbuilt.items()}
        report.output = process.output or _summarize_report(report)
        is_explained = (
            report.unbuilt
            or report.list_tests(*FAILING)
            or process.exit_code == _NO_TESTS_EXIT_CODE
        )
        if not (process.ok or process.timed_out or is_explained):
            if not report.outcomes:
                report.unbuilt[EVERY_GROUP] = process.output
            elif selection.everything:
                report.error = f"{report.output}\nExit code {process.exit_code}"
        commands.append(
            CommandRun(
                command=suite.shown([] if selection.everything else list(report.outcomes)[:20]),
                side=request.side.label,
                exit_code=process.exit_code,
                passed=process.ok and not report.list_tests(*FAILING),
                output=truncate_middle(report.output, 4000),
                duration_seconds=process.seconds,
            )
        )
        return report


def _select_remaining(request: RunRequest, report: Report, crashed_groups: set[str]) -> Selection:
    selection = request.selection
    remaining = replace(selection, skip=selection.skip.union(report.outcomes))
    if not request.suite.one_process:  # only the groups that crashed have tests left
        groups = crashed_groups if selection.everything else crashed_groups & selection.groups
        functions = selection.functions - Selection.of(report.outcomes).functions
        functions = frozenset(pair for pair in functions if pair[0] in crashed_groups)
        remaining = Selection(False, frozenset(groups), functions, remaining.skip)
    return request.suite.narrowed(remaining) if remaining else remaining


def _summarize_report(report: Report) -> str:
    """Stand in for the output of a runner that reported only to a file."""
    failures = [
        f"{test.name}:\n{report.outcomes[test].output}" for test in report.list_tests(*FAILING)
    ]
    counts = Counter(outcome.status for outcome in report.outcomes.values())
    total = ", ".join(f"{count} {status}" for status, count in counts.items())
    return "\n".join([*report.unbuilt.values(), *failures, total])
