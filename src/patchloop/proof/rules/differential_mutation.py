"""Steps 4 and 5 for an edited test: a mutant that only its old form kills, else a warning."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest

from patchloop.languages.model import Function, Mutant, ParsedFile
from patchloop.proof.evidence import Evidence, SuiteEvidence
from patchloop.proof.findings import Findings
from patchloop.proof.observations import Selection
from patchloop.proof.patch.call_graph import find_reachable_functions
from patchloop.proof.patch.matching import AssertionMatch
from patchloop.proof.patch.test_changes import TestEdit
from patchloop.proof.queries.edited_tests import (
    EditedTest,
    list_edited_tests,
    list_unsettled_tests,
    passes_in_old_form,
)
from patchloop.proof.queries.instrumentation import ProbeSet
from patchloop.proof.queries.mutation_budget import MutationBudget
from patchloop.proof.violations import Violation

MAX_MUTANTS = 12


def evaluate_evidence(evidence: Evidence) -> Findings:
    budget, violations = MutationBudget(), list[Violation]()
    unsettled = list_unsettled_tests(evidence, list_edited_tests(evidence))
    for suite in evidence.main_suites:
        edited = [each for each in unsettled if each.suite is suite and _needs_mutation(each)]
        violations += _evaluate_suite(evidence, suite, edited, budget) if edited else ()
    violations += (
        each.create_violation(
            "edit_undecided", next(iter(each.edit.list_matches("rewritten")), None)
        )
        for each in unsettled
        if each.is_restructured and not passes_in_old_form(each)  # so no mutant can compare them
    )
    return Findings(violations=tuple(violations))


def _needs_mutation(edited: EditedTest) -> bool:
    edit = edited.edit
    is_edited = edit.is_context_changed or edit.reads_changed_data or _list_undecided(edited)
    return bool(is_edited) and passes_in_old_form(edited)


def _list_undecided(edited: EditedTest) -> list[AssertionMatch]:
    return edited.edit.list_matches("rewritten", "changed_expectation", "relocated", "adapted")


def _evaluate_suite(
    evidence: Evidence, suite: SuiteEvidence, edited: list[EditedTest], budget: MutationBudget
) -> Iterator[Violation]:
    remaining, tested = dict.fromkeys(edited), set[EditedTest]()
    for file, mutant in islice(_list_mutants(evidence, suite, edited), MAX_MUTANTS):
        if not remaining or budget.is_spent:
            break
        killers = _list_killers(suite, file, mutant, list(remaining), budget, attempt=1)
        tested.update(killers)
        for attempt in (1, 2):  # the second attempt rules out a flaky kill
            survivors = set(_list_survivors(suite, file, mutant, killers, budget, attempt))
            killers = [each for each in killers if each in survivors]
        for each in _list_killers(suite, file, mutant, killers, budget, attempt=2):
            del remaining[each]
            fault = f"{file.path}:{mutant.line}: {mutant.description}"
            output = f"Only the old form detects this fault: {fault}."
            yield each.create_violation(
                "mutant_not_detected", next(iter(_list_undecided(each)), None), output=output
            )
    for each in remaining:
        match = next(iter(_list_undecided(each)), None)
        if budget.is_spent:
            yield each.create_violation("mutation_budget_spent", match)
        elif each not in tested or not _is_settled_by_mutants(each.edit):
            yield each.create_violation("edit_undecided", match)


def _is_settled_by_mutants(edit: TestEdit) -> bool:
    # The other assertions of a test can kill each mutant on behalf of a rewritten one.
    is_masked = edit.list_matches("rewritten") and len(edit.matches) > 1
    return not (is_masked or edit.lost_literals or edit.reads_changed_data)


def _list_killers(
    suite: SuiteEvidence,
    file: ParsedFile,
    mutant: Mutant,
    edited: list[EditedTest],
    budget: MutationBudget,
    attempt: int,
) -> list[EditedTest]:
    tests = [test for each in edited for test in each.old_tests]
    report = budget.run_mutant(suite, file, mutant, tests, new_tests=False, attempt=attempt)
    return [
        each
        for each in edited
        if any(report.get_outcome(t).status == "failed" for t in each.old_tests)
    ]


def _list_survivors(
    suite: SuiteEvidence,
    file: ParsedFile,
    mutant: Mutant,
    edited: list[EditedTest],
    budget: MutationBudget,
    attempt: int,
) -> list[EditedTest]:
    tests = [test for each in edited for test in each.new_tests]
    report = budget.run_mutant(suite, file, mutant, tests, new_tests=True, attempt=attempt)
    return [
        each
        for each in edited
        if all(report.get_outcome(t).status == "passed" for t in each.new_tests)
    ]


def _list_mutants(
    evidence: Evidence, suite: SuiteEvidence, edited: list[EditedTest]
) -> Iterator[tuple[ParsedFile, Mutant]]:
    """Start with the functions that an edited assertion names, and with their results."""
    functions = _list_executed_functions(evidence, suite, edited)
    for start in range(0, len(functions), 3):
        batch = functions[start : start + 3]
        for file, function in batch:
            emptied = file.language.create_empty_body_mutant(function)
            yield from (
                (file, m) for m in (*file.language.list_result_mutants(function), emptied) if m
            )
        by_function = ([(file, m) for m in file.language.list_line_mutants(f)] for file, f in batch)
        yield from islice(filter(None, chain.from_iterable(zip_longest(*by_function))), 6)


def _list_executed_functions(
    evidence: Evidence, suite: SuiteEvidence, edited: list[EditedTest]
) -> list[tuple[ParsedFile, Function]]:
    terms = [m.old.condition.actual for each in edited for m in _list_undecided(each)]
    terms += [term for each in edited for term in each.edit.old.list_terms()]
    names = dict.fromkeys(
        part.text for term in terms for part in term.walk() if part.kind in ("name", "member")
    )
    site = next((a.site for each in edited for a in each.edit.old.assertions), None)
    if not site:
        return []
    candidates = find_reachable_functions(evidence.patch, site.file.language, tuple(names))
    probes = ProbeSet(evidence.probe_directory)
    identifiers = [probes.add_function(file, function) for file, function in candidates]
    if len(candidates) <= 1:
        return candidates
    side = evidence.patch.change.create_side(
        new_tests=False, new_source=True, source_edits=probes.list_edits(), purpose="with probes"
    )
    selection = Selection.of(test for each in edited for test in each.old_tests)
    counts = suite.get_report(side, selection, phase="mutation", attempt=1).probe_counts
    return [
        pair
        for pair, identifier in zip(candidates, identifiers, strict=True)
        if identifier is None or counts[identifier]
    ]
