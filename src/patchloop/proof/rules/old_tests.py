"""Step 2 for an edited test: its old form on the new source, and its new form on the old."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import zip_longest

from patchloop.languages.terms import Term
from patchloop.proof.evidence import Evidence, SuiteEvidence
from patchloop.proof.findings import Findings, merge_findings
from patchloop.proof.observations import FAILING, Test
from patchloop.proof.patch.change import BASE
from patchloop.proof.patch.conditions import is_constant
from patchloop.proof.patch.matching import AssertionMatch
from patchloop.proof.patch.traces import Assertion
from patchloop.proof.queries.cross_runs import CrossRun
from patchloop.proof.queries.edited_tests import (
    EditedTest,
    create_test_violation,
    format_match,
    list_edited_tests,
    run_old_forms,
)
from patchloop.proof.queries.instrumentation import create_side_without
from patchloop.proof.queries.suite_runs import (
    REPEAT_COUNT,
    filter_stable_on_base,
    get_patched_report,
    investigate_flakiness,
)
from patchloop.proof.results import ExpectationChange
from patchloop.proof.violations import Violation, ViolationKind

type _Failures = Mapping[Test, str]  # the output of each old test that fails on the new source
type _Result = Violation | ExpectationChange


def evaluate_evidence(evidence: Evidence) -> Findings:
    edited = list_edited_tests(evidence)
    return merge_findings(
        _evaluate_suite(suite, [each for each in edited if each.suite is suite])
        for suite in evidence.main_suites
    )


def _evaluate_suite(suite: SuiteEvidence, edited_tests: list[EditedTest]) -> Findings:
    old_forms, tests = run_old_forms(suite)
    failures = {t: old_forms.get_outcome(t).output for t in old_forms.filter_tests(tests, *FAILING)}
    results = list(_explain_failures(suite, edited_tests, failures))
    # Only a violation is worth the repetitions that rule out flakiness.
    if any(isinstance(each, Violation) and each.severity != "warning" for each in results):
        confirmed = {test: failures[test] for test in _confirm_failures(suite, old_forms, failures)}
        results = list(_explain_failures(suite, edited_tests, confirmed))
    if suite.is_cut_short(suite.patch.change.old_tests_on_new_source):
        results.append(Violation(kind="old_tests_timeout", subject="the new source"))
    return Findings(
        violations=tuple(each for each in results if isinstance(each, Violation)),
        expectation_changes=tuple(each for each in results if isinstance(each, ExpectationChange)),
        flaky=tuple(
            t.name for t in failures if suite.get_statuses(BASE, t) >= {"passed", "failed"}
        ),
    )


def _confirm_failures(
    suite: SuiteEvidence, old_forms: CrossRun, tests: Collection[Test]
) -> list[Test]:
    """Drop the tests that are flaky on the base."""
    always_failing = set(old_forms.filter_always_failing(tests))
    investigate_flakiness(suite, [test for test in tests if test not in always_failing])
    return filter_stable_on_base(suite, tests, REPEAT_COUNT)


def _explain_failures(
    suite: SuiteEvidence, edited_tests: list[EditedTest], failures: _Failures
) -> Iterator[_Result]:
    explained: set[Test] = set()
    outdated: list[EditedTest] = []
    for edited in edited_tests:
        edit, changed = edited.edit, edited.edit.list_matches("changed_expectation")
        if edit.old.kind == "helper" and not changed:  # its callers are judged on their own
            explained.update(edited.old_tests if _only_follows_source(edited) else ())
            continue
        explained.update(edited.old_tests)
        if edited.has_syntactic_loss or not edited.new_tests:
            continue
        if edit.old.kind == "doctest":
            yield from _evaluate_doctest(suite, edited, changed) if changed else ()
        elif _is_outdated(edited, failures):
            outdated.append(edited)
        else:
            yield from _list_replaced_assertions(edited, changed)
    yield from _evaluate_outdated(suite, _drop_intact_namesakes(outdated, failures), failures)
    unexplained = {test: output for test, output in failures.items() if test not in explained}
    yield from _evaluate_unedited(suite, unexplained)


def _is_outdated(edited: EditedTest, failures: _Failures) -> bool:
    """Whether the old form fails on the new source. If it does not run, syntax has to decide."""
    if edited.old_tests:
        return any(test in failures for test in edited.old_tests)
    is_repaired = edited.was_expected_to_fail and edited.is_restructured
    return is_repaired or bool(edited.edit.list_matches("changed_expectation"))


def _only_follows_source(edited: EditedTest) -> bool:
    return edited.edit.follows_source and not edited.edit.lost_literals


def _drop_intact_namesakes(outdated: list[EditedTest], failures: _Failures) -> list[EditedTest]:
    """Where several tests share one result of the runner, attribute it to those that changed."""
    attributed = {
        test
        for each in outdated
        if not each.edit.is_intact
        for test in each.old_tests
        if test in failures
    }
    return [
        each
        for each in outdated
        if not each.edit.is_intact or attributed.isdisjoint(each.old_tests)
    ]


def _list_added_assertions(suite: SuiteEvidence, edited: EditedTest) -> list[Assertion]:
    changes = suite.patch.tests
    return [a for trace in edited.edit.successors for a in changes.list_added_assertions(trace)]


def _evaluate_outdated(
    suite: SuiteEvidence, outdated: list[EditedTest], failures: _Failures
) -> Iterator[_Result]:
    """Judge tests whose old form fails on the new source and whose new form passes."""
    # An added assertion that fails on the old source would excuse any edit of the others.
    added = [assertion for each in outdated for assertion in _list_added_assertions(suite, each)]
    side = create_side_without(suite.patch.change, added)
    new_forms = CrossRun(suite, side, [test for each in outdated for test in each.new_tests])
    with_new_expectations = []
    for edited in outdated:
        edit = edited.edit
        # If the old form fails, a stricter assertion such as `== 3` for `> 5` contradicts it.
        stricter = [] if edit.follows_source else edit.list_matches("stricter")
        changed = edit.list_matches("changed_expectation") or stricter
        failed = [test for test in edited.old_tests if test in failures]
        output = failures[failed[0]] if failed else ""
        coupled = new_forms.filter_tests(edited.new_tests, *FAILING)
        first_edit = next(iter(changed or [m for m in edit.matches if m.kind != "intact"]), None)
        # With no added assertion, a case that keeps its id has the same inputs in both forms.
        kept = () if _list_added_assertions(suite, edited) else {*failed} & {*edited.new_tests}
        if new_forms.filter_tests(kept if coupled else edited.new_tests, "passed"):
            yield edited.create_violation(_get_hiding_kind(suite), first_edit, output=output)
        elif changed:
            with_new_expectations.append(edited)
            yield from _list_expectation_changes(coupled or edited.new_tests, changed)
        elif _only_follows_source(edited) or not failed:
            continue  # step 5 warns about any other edit
        elif suite.patch.tests.data_paths and edit.is_intact:
            yield from (ExpectationChange(test=test.name) for test in coupled)
        else:
            yield edited.create_violation("edit_changes_inputs", first_edit, output=output)
    yield from _evaluate_remaining_assertions(suite, with_new_expectations)


def _evaluate_remaining_assertions(
    suite: SuiteEvidence, edited_tests: list[EditedTest]
) -> Iterator[Violation]:
    """Repeat the step without the changed expectations, which excuse no other edit of a test."""
    suspects = [
        each
        for each in edited_tests
        if (each.edit.is_context_changed or each.edit.list_matches("rewritten"))
        and each.edit.list_matches("intact", "relocated", "rewritten")
        and not each.edit.follows_source
    ]
    change = suite.patch.change
    matches = [m for e in suspects for m in e.edit.list_matches("changed_expectation", "stricter")]
    old_side = create_side_without(change, [match.old for match in matches], new_tests=False)
    old_forms = CrossRun(suite, old_side, [test for each in suspects for test in each.old_tests])
    failed = {
        e: old_forms.filter_always_failing(old_forms.filter_tests(e.old_tests, "failed"))
        for e in suspects
    }
    suspects = [each for each in suspects if failed[each]]
    disabled = [match.new for match in matches if match.new]
    disabled += [a for each in suspects for a in _list_added_assertions(suite, each)]
    new_side = create_side_without(change, disabled)
    new_forms = CrossRun(suite, new_side, [test for each in suspects for test in each.new_tests])
    for each in suspects:
        statuses = {new_forms.get_outcome(test).status for test in each.new_tests}
        if "passed" in statuses and statuses.isdisjoint(FAILING):
            match = next(iter(each.edit.list_matches("rewritten", "relocated")), None)
            output = old_forms.get_outcome(failed[each][0]).output
            yield each.create_violation("edit_hides_failure", match, output=output)


def _evaluate_unedited(suite: SuiteEvidence, failures: _Failures) -> Iterator[_Result]:
    """Judge tests whose own code is unchanged or cannot be analysed."""
    patch, patched = suite.patch, get_patched_report(suite)
    passing = [test for test in failures if patched.get_outcome(test).status == "passed"]
    new_forms = CrossRun(suite, patch.change.new_tests_on_old_source, passing)
    for test in passing:
        kind: ViolationKind
        if new_forms.get_outcome(test).status not in FAILING:
            kind = _get_hiding_kind(suite)
        elif patch.tests.data_paths or patch.tests.has_opaque_edits:
            yield ExpectationChange(test=test.name)
            continue
        elif patch.source.removed_definitions or patch.source.changed_signatures:
            kind = "edit_undecided"
        else:
            kind = "edit_changes_inputs"
        yield create_test_violation(suite, kind, test, failures[test])


def _get_hiding_kind(suite: SuiteEvidence) -> ViolationKind:
    return "masked_regression" if suite.patch.tests.only_adds_tests else "edit_hides_failure"


def _evaluate_doctest(
    suite: SuiteEvidence, edited: EditedTest, changed: list[AssertionMatch]
) -> Iterator[_Result]:
    if all("passed" in suite.get_statuses(BASE, test) for test in edited.old_tests):
        yield from _list_expectation_changes(edited.new_tests, changed)
    else:
        yield edited.create_violation("edit_hides_failure", changed[0])


def _list_replaced_assertions(
    edited: EditedTest, changed: list[AssertionMatch]
) -> Iterator[Violation]:
    """The old assertion still holds, so a check of something else in its place is a loss."""
    for match in changed:
        old, new = match.old, match.new or match.old
        is_same_setup = old.condition.actual == new.condition.actual and old.history == new.history
        # Only an equality with a computed value can be the same check in another form.
        is_computed = old.condition.is_equality and not all(
            map(is_constant, (*old.condition.expected, *new.condition.expected))
        )
        expected = Term("list", "", old.condition.expected)
        is_error = old.condition.relation == "raises"
        required = old.expected_literals or (expected.collect_names() if is_error else set())
        is_respelled = old.condition.is_equality and old.state == new.state  # `2` and `2.0`
        if is_same_setup and not (is_computed or is_respelled or required <= new.tokens):
            yield edited.create_violation("assertion_removed", match)


def _list_expectation_changes(
    tests: Sequence[Test], matches: list[AssertionMatch]
) -> Iterator[ExpectationChange]:
    for test, each in zip_longest(tests, matches):
        match = each or matches[-1]
        site, (old, new) = (match.new or match.old).location, format_match(match)
        yield ExpectationChange(
            test=(test or tests[-1]).name, file=site.file.path, line=site.line, old=old, new=new
        )
