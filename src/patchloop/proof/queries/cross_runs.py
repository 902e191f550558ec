"""Run tests on the source that they were not written for."""

import functools
from collections import defaultdict
from collections.abc import Collection, Container

from patchloop.proof.evidence import SuiteEvidence
from patchloop.proof.observations import FAILING, Outcome, Status, Test
from patchloop.proof.patch.change import BASE, Change, File, Side
from patchloop.proof.patch.outline import isolate_tests, parse_outline
from patchloop.proof.queries.suite_runs import REPEAT_COUNT
from patchloop.proof.toolchains.suite import Suite

_MAX_OPTIONAL_BUILDS = 6


class CrossRun:
    """One test that doesn't build hides its neighbours, so each is then built without the others.

    Of the `optional` tests, only the first few get a build of their own.
    """

    def __init__(
        self,
        suite: SuiteEvidence,
        side: Side,
        tests: Collection[Test],
        optional: Container[Test] = (),
    ) -> None:
        self._suite, self._side = suite, side
        self._isolated_sides: dict[Test, Side] = {}
        suite.require_runs(side, tests)
        batches: dict[str, list[Test]] = defaultdict(list)
        for test in tests:
            if suite.get_statuses(side, test) == {"unbuilt"}:
                is_changed = test.function in _list_changed_functions(
                    suite.patch.change, suite.suite, side
                )
                batches[test.function if is_changed else ""].append(test)
        dispensable = [name for name, batch in batches.items() if all(t in optional for t in batch)]
        for name in dispensable[_MAX_OPTIONAL_BUILDS:]:
            del batches[name]
        for name, batch in batches.items():
            isolated = _isolate_function(suite.patch.change, suite.suite, side, name)
            suite.require_runs(isolated, batch)
            built = (test for test in batch if suite.get_statuses(isolated, test) != {"absent"})
            self._isolated_sides |= dict.fromkeys(built, isolated)

    def get_outcome(self, test: Test) -> Outcome:
        change, runner = self._suite.patch.change, self._suite.suite
        is_in_source = test.group in change.new and not change.is_test(test.group)
        if is_in_source or runner.is_doctest(test):  # it never meets the other source
            return Outcome("absent")
        outcomes = self._suite.list_outcomes(self._get_side(test), test)
        if outcomes and outcomes[0].status != "absent":
            return outcomes[0]
        if not self._side.new_source and (test.group, test.function) in _list_new_inline_tests(
            change, runner
        ):
            return Outcome("unbuilt", "Its module is new.")
        return Outcome("absent")

    def get_statuses(self, test: Test) -> set[Status]:
        repetitions = self._suite.list_outcomes(self._get_side(test), test)[1:]
        return {outcome.status for outcome in (self.get_outcome(test), *repetitions)}

    def filter_tests(self, tests: Collection[Test], *statuses: Status) -> list[Test]:
        return [test for test in tests if self.get_outcome(test).status in statuses]

    def filter_always_failing(self, tests: Collection[Test]) -> list[Test]:
        """Repeat the tests that ran and failed. A failed build is not repeated."""
        by_side: dict[Side, list[Test]] = defaultdict(list)
        for test in self.filter_tests(tests, "failed"):
            by_side[self._get_side(test)].append(test)
        for side, failed in by_side.items():
            self._suite.require_runs(side, failed, REPEAT_COUNT)
        return [test for test in tests if self.get_statuses(test).issubset(FAILING)]

    def _get_side(self, test: Test) -> Side:
        return self._isolated_sides.get(test, self._side)


def _read_test_files(
    change: Change, runner: Suite, side: Side
) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Return the changed test files of `side`, and those that were written for its source."""
    paths = list(filter(runner.group_of, change.test_paths))
    own, native = (
        {path: file.data for path in paths if (file := files[path])}
        for each in (side, change.patched if side.new_source else BASE)
        for files in [{**change.old, **dict(each.files)}]
    )
    return own, native


@functools.lru_cache(maxsize=8)
def _list_changed_functions(change: Change, runner: Suite, side: Side) -> set[str]:
    own, native = (
        {part for path, text in files.items() for part in parse_outline(path, text)}
        for files in _read_test_files(change, runner, side)
    )
    return {part.name for part in own - native if part.kind == "test"}


@functools.lru_cache(maxsize=256)
def _isolate_function(change: Change, runner: Suite, side: Side, name: str) -> Side:
    own, native = _read_test_files(change, runner, side)
    texts = isolate_tests(own, native, {name})
    return side.replace_files(
        {path: File(text) for path, text in texts.items() if text != own[path]}
    )


@functools.lru_cache(maxsize=8)
def _list_new_inline_tests(change: Change, runner: Suite) -> set[tuple[str, str]]:
    """List the tests inside a new source file that use what it defines."""
    tests = set()
    for path, file in change.new.items():
        if (
            file
            and not (change.old[path] or change.is_test(path))
            and (group := runner.group_of(path))
        ):
            parts = parse_outline(path, file.data)
            defined = {part.name for part in parts if part.kind == "helper"}
            tests |= {(group, p.name) for p in parts if p.kind == "test" and p.words & defined}
    return tests
