"""Step 3 for an edited test: each assertion is still reached, and its failure still counts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from patchloop.languages.model import Edit, ParsedFile
from patchloop.proof.evidence import Evidence, SuiteEvidence
from patchloop.proof.findings import Findings
from patchloop.proof.observations import Report, Selection
from patchloop.proof.patch.matching import AssertionMatch
from patchloop.proof.queries.assertion_counts import AssertionCounter
from patchloop.proof.queries.edited_tests import (
    EditedTest,
    list_edited_tests,
    list_unsettled_tests,
    passes_in_old_form,
)
from patchloop.proof.violations import Violation

_MAX_FORCED_RUNS = 4


class _Subject(NamedTuple):
    test: EditedTest
    match: AssertionMatch


def evaluate_evidence(evidence: Evidence) -> Findings:
    violations: list[Violation] = []
    for suite in evidence.main_suites:
        edited = [each for each in list_edited_tests(evidence) if each.suite is suite]
        unsettled = list_unsettled_tests(evidence, edited)
        suspects = set(filter(_needs_counts, unsettled))
        unreached = list(_compare_counts(evidence, suite, edited, suspects)) if suspects else []
        violations += unreached or _force_failures(suite, unsettled)
    return Findings(violations=tuple(violations))


def _needs_counts(edited: EditedTest) -> bool:
    edit = edited.edit
    has_fewer_cases = len(edited.new_tests) < len(edited.old_tests)
    is_edited = edit.is_context_changed or edit.reads_changed_data or edit.list_matches("rewritten")
    return bool(edited.old_tests and (is_edited or has_fewer_cases))


def _compare_counts(
    evidence: Evidence, suite: SuiteEvidence, edited: list[EditedTest], suspects: set[EditedTest]
) -> Iterator[Violation]:
    groups = [
        group
        for group in _group_by_statement(each for each in edited if each.edit.old.kind != "doctest")
        if any(each.test in suspects for each in group) and _is_countable(group)
    ]
    subjects = [each for group in groups for each in group]
    tests = dict.fromkeys(each.test for each in subjects)
    old_counter = AssertionCounter(
        suite,
        evidence.probe_directory,
        [each.match.old for each in subjects],
        [case for test in tests for case in test.old_tests],
        new_tests=False,
        new_source=all(map(passes_in_old_form, suspects)),
    )
    new_counter = AssertionCounter(
        suite,
        evidence.probe_directory,
        [each.match.new for each in subjects if each.match.new],
        [case for test in tests for case in test.new_tests],
        new_tests=True,
        new_source=True,
    )

    def count_executions(group: list[_Subject], attempt: int) -> tuple[int | None, int | None]:
        matches = [each.match for each in group]
        return (
            old_counter.count_executions([match.old for match in matches], attempt),
            new_counter.count_executions([match.new for match in matches if match.new], attempt),
        )

    for group in groups:
        before, after = count_executions(group, attempt=1)
        if before is None or after is None or after >= before:
            continue
        # A property-based test runs its assertions a varying number of times.
        if count_executions(group, attempt=2) != (before, after):
            continue
        test, match = next(each for each in group if each.test in suspects)
        # Where the old form fails, a loop over the product's results can rightly be shorter.
        if not after or passes_in_old_form(test) or test.edit.reads_changed_data:
            output = f"Executions before the patch: {before}. With it: {after}."
            yield test.create_violation("assertion_not_reached", match, output=output)


def _group_by_statement(edited_tests: Iterable[EditedTest]) -> list[list[_Subject]]:
    """Group the matches that share an old or a new statement, such as the rows of a table."""
    parents: dict[object, object] = {}  # a union-find forest

    def find_root(key: object) -> object:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = parents[parent]
            key = parents[key]
        return key

    subjects = [_Subject(test, match) for test in edited_tests for match in test.edit.matches]
    for _, match in subjects:
        if match.new:
            parents[find_root(("old", match.old.site))] = find_root(("new", match.new.site))
    groups: dict[object, list[_Subject]] = defaultdict(list)
    for each in subjects:
        groups[find_root(("old", each.match.old.site))].append(each)
    return list(groups.values())


def _is_countable(group: list[_Subject]) -> bool:
    """Counts are comparable only if each old assertion has a successor of its own."""
    matches = [each.match for each in group]
    if any(not match.new or match.old.is_implicit or match.new.is_implicit for match in matches):
        return False
    uses = Counter(match.new for match in matches if match.new)
    return all(count == 1 or new.has_unresolved_input for new, count in uses.items())


def _force_failures(suite: SuiteEvidence, unsettled: list[EditedTest]) -> Iterator[Violation]:
    """Each run forces one assertion of each test to fail."""
    queues = [_select_forced_assertions(each) for each in unsettled if each.edit.is_context_changed]
    for index in range(_MAX_FORCED_RUNS):
        batch = [queue[index] for queue in queues if index < len(queue)]
        new_report = _run_forced(suite, batch, new_tests=True)
        survivors = [
            each
            for each in batch
            if all(new_report.get_outcome(case).status == "passed" for case in each.test.new_tests)
        ]
        old_report = _run_forced(suite, [s for s in survivors if s.test.old_tests], new_tests=False)
        for test, match in survivors:
            has_failed = any(old_report.get_outcome(t).status == "failed" for t in test.old_tests)
            if has_failed or (not test.old_tests and _is_newly_conditional(match)):
                yield test.create_violation("assertion_ineffective", match)


def _is_newly_conditional(match: AssertionMatch) -> bool:
    """For a test that does not run on the base, this replaces the run of its old form."""
    old, new = match.old, match.new or match.old
    return old.guards.isdisjoint(new.guards) and bool(
        new.guards or new.trace.exits - old.trace.exits
    )


def _select_forced_assertions(test: EditedTest) -> list[_Subject]:
    """Select the last assertion inside each new combination of conditions, loops and handlers."""
    by_context: dict[object, _Subject] = {}
    for match in test.edit.matches if test.old_tests or test.is_restructured else ():
        old, new = match.old, match.new
        if not new or new.is_implicit or old.is_implicit:
            continue
        if new.site.file.language.force_failure(new.term):
            constructs = frozenset(construct for construct, _ in new.guards - old.guards)
            by_context[new.trace, constructs] = _Subject(test, match)
    return list(by_context.values())


def _run_forced(suite: SuiteEvidence, subjects: list[_Subject], *, new_tests: bool) -> Report:
    """Run one version of the tests on its own source, with each of `subjects` forced to fail."""
    tests = [t for each, _ in subjects for t in (each.new_tests if new_tests else each.old_tests)]
    if not tests:
        return Report()
    assertions = filter(None, (match.new if new_tests else match.old for _, match in subjects))
    edits: dict[ParsedFile, list[Edit]] = defaultdict(list)
    for site, term in {assertion.site: assertion.term for assertion in assertions}.items():
        edits[site.file] += site.file.language.force_failure(term)
    side = suite.patch.change.create_side(
        new_tests=new_tests, new_source=new_tests, test_edits=edits, purpose="with forced failures"
    )
    return suite.get_report(side, Selection.of(tests), attempt=1)
