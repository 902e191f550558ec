"""Map the tests that syntax shows to the tests that a runner reports."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from patchloop.proof.observations import Test
from patchloop.proof.patch.traces import TestTrace
from patchloop.proof.toolchains.suite import Suite


class TestIndex:
    __test__ = False

    def __init__(self, runner: Suite, tests: Iterable[Test], traces: Iterable[TestTrace]) -> None:
        self._runner = runner
        self._by_name: dict[tuple[str, str], list[Test]] = defaultdict(list)
        self._by_function: dict[str, list[Test]] = defaultdict(list)
        self._by_group: dict[str, list[Test]] = defaultdict(list)
        self._commands: list[Test] = []  # judged by their exit code
        for test in tests:
            self._by_group[test.group].append(test)
            self._by_function[test.function].append(test)
            self._commands += [] if test.function else [test]
            # A subtest or a case has the name of its function as one of its segments.
            segments = re.split(
                r"::| > |/", test.name.removeprefix(f"{test.group}::").partition("[")[0]
            )
            for name in {test.function, *segments}:
                self._by_name[test.group, name].append(test)
        self._claimed = {test for trace in traces if trace.name for test in self.find_tests(trace)}

    def find_tests(self, trace: TestTrace) -> list[Test]:
        """The result is empty for a helper, and for a test that does not run."""
        if trace.kind == "doctest":
            return self._find_doctests(trace)
        if self._commands and (self._runner.command or self._runner.owns(trace.path)):
            return self._commands
        group = self._runner.group_of(trace.path) or trace.path
        if trace.kind != "test":
            return []
        if trace.name is None:
            tests = [test for test in self._by_group.get(group, ()) if test not in self._claimed]
        else:
            tests = self._by_name.get((group, trace.name), [])
            if self._runner.command and group not in self._by_group:  # JUnit XML names no files
                tests = self._by_function.get(trace.name, [])
        for qualifier in (*trace.containers, PurePosixPath(trace.path).stem):
            pattern = rf"(?<!\w){re.escape(qualifier)}(?!\w)"
            qualified = [t for t in tests if qualifier in t.name and re.search(pattern, t.name)]
            # An inherited test runs once for each class, and for no class that lost it.
            is_required = (
                qualifier in trace.containers
                and trace.path.endswith(".py")
                and not self._runner.command
            )
            tests = qualified if qualified or is_required else tests
        return tests

    def _find_doctests(self, trace: TestTrace) -> list[Test]:
        name = trace.name or PurePosixPath(trace.path).stem
        if not trace.path.endswith(".rs"):
            tests = self._by_group.get(trace.path, ())
            return [
                t
                for t in tests
                if t.function.rpartition(".")[2] == name and not t.function.startswith("test")
            ]
        path = self._runner.inside(trace.path) or trace.path
        tests = self._by_group.get(self._runner.group_of(trace.path) or "", ())
        in_file = [t for t in tests if self._runner.is_doctest(t) and path in t.name]
        return [
            t for t in in_file if re.search(rf"\b{re.escape(name)}\b", t.name.partition(path)[2])
        ] or in_file
