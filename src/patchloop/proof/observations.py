"""Tests, selections of tests, and the report of one run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Status = Literal["passed", "failed", "skipped", "unbuilt", "absent"]
FAILING: tuple[Status, ...] = ("failed", "unbuilt")
EVERY_GROUP = "*"


class Test(NamedTuple):
    name: str  # unique in its suite, and shown in reports
    group: str  # its unit of compilation or import: a file, a package or a class
    function: str  # its name in the code, which all its cases share

    @property
    def function_key(self) -> tuple[str, str]:
        return self.group, self.function


class Outcome(NamedTuple):
    status: Status
    output: str = ""
    seconds: float = 0.0
    is_expected_failure: bool = False  # it ran, but its status is `skipped`


@dataclass(frozen=True)
class Selection:
    everything: bool = False
    groups: frozenset[str] = frozenset()
    functions: frozenset[tuple[str, str]] = frozenset()  # group and function
    skip: frozenset[Test] = frozenset()
    # The runner sets `Report.left_state` if one of these tests modifies shared state.
    watched: Selection | None = field(default=None, compare=False)

    @classmethod
    def of(cls, tests: Iterable[Test]) -> Selection:
        return cls(functions=frozenset(test.function_key for test in tests))

    def __bool__(self) -> bool:
        return bool(self.everything or self.groups or self.functions)

    def __or__(self, other: Selection) -> Selection:
        return self.union([other])

    def union(self, others: Iterable[Selection]) -> Selection:
        selections = [self, *others]
        if any(each.everything for each in selections):
            return EVERYTHING
        return Selection(
            groups=frozenset(group for each in selections for group in each.groups),
            functions=frozenset(pair for each in selections for pair in each.functions),
        )

    def __contains__(self, test: Test) -> bool:
        is_group_selected = self.everything or test.group in self.groups
        return (is_group_selected or test.function_key in self.functions) and test not in self.skip

    @property
    def all_groups(self) -> list[str]:
        """The groups with a selected test. It is empty for `EVERYTHING`."""
        return sorted(self.groups | {group for group, _ in self.functions})


EVERYTHING = Selection(everything=True)
NOTHING = Selection()


@dataclass
class Report:
    outcomes: dict[Test, Outcome] = field(default_factory=dict)
    unbuilt: dict[str, str] = field(default_factory=dict)  # the build output, by group
    listed: set[Test] = field(default_factory=set)  # tests that exist, whether they ran or not
    crashed: set[str] = field(default_factory=set)  # groups whose process a test ended
    error: str = ""  # the output of a command that failed though no test did
    timed_out: bool = False
    left_state: bool = False  # a watched test modified shared state
    output: str = ""
    probe_counts: Counter[int] = field(default_factory=Counter)  # by the probe's identifier
    _duplicate_counts: Counter[Test] = field(default_factory=Counter)

    def get_outcome(self, test: Test) -> Outcome:
        if test in self.outcomes:
            return self.outcomes[test]
        for group in (test.group, EVERY_GROUP):
            if group in self.unbuilt:
                return Outcome("unbuilt", self.unbuilt[group])
        return Outcome("absent")

    def list_tests(self, *statuses: Status) -> list[Test]:
        return [test for test, outcome in self.outcomes.items() if outcome.status in statuses]

    def add(self, test: Test, outcome: Outcome) -> None:
        """Number tests with duplicate names, so that no outcome is overwritten."""
        first = test
        while test in self.outcomes:
            self._duplicate_counts[first] += 1
            test = first._replace(name=f"{first.name} #{self._duplicate_counts[first] + 1}")
        self.outcomes[test] = outcome

    def is_cut_short(self, selection: Selection) -> bool:
        """Whether a timeout may have kept a test of `selection` from running."""
        if not self.timed_out:
            return False
        unreported = selection.functions - Selection.of(self.outcomes).functions
        return bool(selection.everything or selection.groups or unreported)
