"""Join each test of the base, as syntax shows it, with its results before and after the patch."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from patchloop.languages.terms import Term
from patchloop.proof.acceptance import matches_any_glob
from patchloop.proof.evidence import Evidence, SuiteEvidence
from patchloop.proof.observations import FAILING, Test
from patchloop.proof.patch.change import BASE
from patchloop.proof.patch.matching import AssertionMatch
from patchloop.proof.patch.test_changes import TestEdit
from patchloop.proof.patch.traces import TestTrace
from patchloop.proof.queries.cross_runs import CrossRun
from patchloop.proof.queries.suite_runs import (
    get_affected_tests,
    get_patched_report,
    is_unbuilt_on_base,
    require_base_outcomes,
)
from patchloop.proof.queries.test_index import TestIndex
from patchloop.proof.violations import Violation, ViolationKind


@dataclass(frozen=True, eq=False)
class EditedTest:
    edit: TestEdit
    suite: SuiteEvidence | None = None  # `None` if no runner reports it, before or after
    old_tests: tuple[Test, ...] = ()  # its cases that ran on the base
    new_tests: tuple[Test, ...] = ()  # the passing cases of its successors
    reported_names: tuple[str, ...] = ()
    failing_tests: tuple[Test, ...] = ()  # the failing cases of its successors
    has_running_successors: bool = False  # all tests that now hold its assertions run
    was_expected_to_fail: bool = False
    is_reported_now: bool = False  # a runner reports one of its successors, if only as skipped

    @functools.cached_property
    def name(self) -> str:
        """The name of the function, without that of a case."""
        shortest = min(self.reported_names, key=len, default=self.edit.old.display_name)
        return shortest.partition("[")[0] if ".py::" in shortest else shortest

    @functools.cached_property
    def is_unchanged(self) -> bool:
        return self.edit.is_unchanged

    @functools.cached_property
    def has_syntactic_loss(self) -> bool:
        return bool(self.edit.list_matches("removed", "weakened"))

    @functools.cached_property
    def is_restructured(self) -> bool:
        """Whether the edit does more than delete set-up, follow renames and change expectations."""
        edit, old = self.edit, self.edit.old
        if edit.list_matches("rewritten"):
            return True
        if not (edit.is_context_changed and self.suite):
            return False
        pairs = [(match.old, match.new) for match in edit.matches if match.new]
        if any(len(after.guards) > len(before.guards) for before, after in pairs):
            return True
        if any(len(new.exits) > len(old.exits) for new in edit.successors):
            return True
        if all(new.effects == old.effects for new in edit.successors):  # shared set-up can differ
            return any(before.history != after.history for before, after in pairs[:1])
        known_names = old.collect_names() | self.suite.patch.source.added_words
        return any(
            len(_list_setup(new)) > len(_list_setup(old))
            or any(effect.collect_names() - known_names for effect in _list_setup(new))
            for new in edit.successors
        )

    def create_violation(
        self, kind: ViolationKind, match: AssertionMatch | None = None, *, output: str = ""
    ) -> Violation:
        old, new = (match.old, match.new) if match else (None, None)
        successor = next(iter(self.edit.successors), self.edit.old)
        site = new.location if new else old.location if old else successor.site
        old_code, new_code = format_match(match) if match else ("", "")
        return Violation(
            kind=kind,
            subject=self.name,
            tests=(self.name,),
            file=site.file.path if site else successor.path,
            line=site.line if site else 0,
            old=old_code,
            new=new_code,
            output=output,
        )


def _list_setup(trace: TestTrace) -> list[Term]:
    """List the effects of `trace`, except for calls whose outcome it asserts."""
    asserted = {term for each in trace.assertions for term in each.condition.actual.walk()}
    return [effect for effect in trace.effects if effect not in asserted]


def create_test_violation(
    suite: SuiteEvidence, kind: ViolationKind, test: Test, output: str = ""
) -> Violation:
    """Create a violation for a test that is known only from the runner's report."""
    is_file = test.group in suite.patch.base or test.group in suite.patch.change.new
    file = test.group if is_file else ""
    return Violation(kind=kind, subject=test.name, tests=(test.name,), file=file, output=output)


def format_match(match: AssertionMatch) -> tuple[str, str]:
    """Format the table rows, the calls or the assertions: the first of these that differ."""
    old, new = match.old, match.new
    if not new:
        return old.location.format_code(), ""
    pairs = ((old.row, new.row), (old.call, new.call), (old.site, new.site))
    codes = [(a.format_code(), b.format_code()) for a, b in pairs if a and b]
    return next(((before, after) for before, after in codes if before != after), codes[-1])


@functools.lru_cache(maxsize=8)
def index_old_tests(suite: SuiteEvidence) -> TestIndex:
    require_base_outcomes(suite)
    tests = dict.fromkeys([*suite.get_first_outcomes(BASE), *sorted(suite.listed)])
    return TestIndex(suite.suite, tests, (edit.old for edit in suite.patch.tests.edits))


@functools.lru_cache(maxsize=8)
def index_new_tests(suite: SuiteEvidence) -> TestIndex:
    return TestIndex(suite.suite, get_patched_report(suite).outcomes, suite.patch.tests.new_traces)


def find_new_traces(suite: SuiteEvidence, test: Test) -> list[TestTrace]:
    return _map_new_traces(suite).get(test, [])


@functools.lru_cache(maxsize=8)
def _map_new_traces(suite: SuiteEvidence) -> dict[Test, list[TestTrace]]:
    traces: dict[Test, list[TestTrace]] = {}
    for trace in suite.patch.tests.new_traces:
        for test in index_new_tests(suite).find_tests(trace) if trace.kind != "helper" else ():
            traces.setdefault(test, []).append(trace)
    return traces


@functools.lru_cache(maxsize=1)
def list_edited_tests(evidence: Evidence) -> list[EditedTest]:
    edited = []
    for edit in evidence.patch.tests.edits:
        joined = next(
            filter(None, (join_edit(suite, edit) for suite in evidence.main_suites)), None
        )
        if joined or edit.old.kind != "doctest":  # an example that no runner collects is docs
            edited.append(joined or EditedTest(edit))
    return edited


def join_edit(suite: SuiteEvidence, edit: TestEdit) -> EditedTest | None:
    patched, new_index = get_patched_report(suite), index_new_tests(suite)
    old_tests = index_old_tests(suite).find_tests(edit.old)
    successors = [new_index.find_tests(trace) for trace in edit.successors]
    names = tuple(test.name for test in old_tests if test.function)
    if (
        edit.old.kind == "helper"
        and not edit.is_intact
        and not old_tests
        and suite.suite.owns(edit.old.path)
    ):
        affected = get_affected_tests(suite).old
        old_tests = [
            test
            for test in patched.outcomes
            if test in affected and suite.list_outcomes(BASE, test)
        ]
        successors = [old_tests]
    if not old_tests and not any(successors):
        return None
    if not edit.is_intact:
        suite.require_runs(BASE, old_tests)
    statuses = {test: patched.get_outcome(test).status for tests in successors for test in tests}
    running = {test for test, status in statuses.items() if status in ("passed", *FAILING)}
    return EditedTest(
        edit=edit,
        suite=suite,
        old_tests=tuple(
            t for t in old_tests if suite.get_statuses(BASE, t).intersection(("passed", *FAILING))
        ),
        new_tests=tuple(test for test, status in statuses.items() if status == "passed"),
        failing_tests=tuple(test for test, status in statuses.items() if status in FAILING),
        reported_names=names
        or tuple(test.name for test in old_tests[:1] if edit.old.kind != "helper"),
        is_reported_now=any(successors),
        has_running_successors=bool(successors) and not any(map(running.isdisjoint, successors)),
        was_expected_to_fail=any(
            outcome.is_expected_failure
            for t in old_tests
            for outcome in suite.list_outcomes(BASE, t)
        ),
    )


@functools.lru_cache(maxsize=8)
def run_old_forms(suite: SuiteEvidence) -> tuple[CrossRun, list[Test]]:
    """Run the affected tests of the base on the new source, whatever their status was."""
    require_base_outcomes(suite)
    patched, affected = get_patched_report(suite), get_affected_tests(suite).old
    tests = [
        test
        for test, outcome in suite.get_first_outcomes(BASE).items()
        if outcome.status in ("passed", "failed")
        and test in suite.scope
        and (test in affected or patched.get_outcome(test).status in ("absent", "skipped"))
        and patched.get_outcome(test).status not in FAILING
    ]
    # A file that does not build on the base can need the patch's source.
    unbuilt = [
        test
        for test in patched.list_tests("passed")
        if test in suite.reach.old and is_unbuilt_on_base(suite, test)
    ]
    side = suite.patch.change.old_tests_on_new_source
    old_forms = CrossRun(suite, side, [*tests, *unbuilt])
    return old_forms, [*tests, *old_forms.filter_tests(unbuilt, "failed")]


def list_unsettled_tests(evidence: Evidence, edited: Iterable[EditedTest]) -> list[EditedTest]:
    """Keep the tests that pass with the patch, and that no cheaper step has settled."""
    return [
        each
        for each in edited
        if each.new_tests
        and each.edit.old.kind != "doctest"
        and not each.has_syntactic_loss
        and not matches_any_glob([each.name], evidence.options.accept_test_changes)
    ]


def passes_in_old_form(edited: EditedTest) -> bool:
    """Whether the old form passes on the new source, as the base has its file."""
    if not (edited.old_tests and (suite := edited.suite)):
        return False
    side = suite.patch.change.old_tests_on_new_source
    return all(suite.get_statuses(side, test) == {"passed"} for test in edited.old_tests)
