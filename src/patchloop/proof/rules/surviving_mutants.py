"""Mutants of the changed lines that no test kills. They change no verdict."""

from collections.abc import Collection, Iterator

from patchloop.languages.model import Mutant
from patchloop.proof.evidence import Evidence, SuiteEvidence
from patchloop.proof.findings import Findings
from patchloop.proof.observations import Test
from patchloop.proof.patch.source_changes import ChangedFunction
from patchloop.proof.queries.coverage import (
    Coverage,
    create_trap,
    list_failing_tests,
    measure_coverage,
)
from patchloop.proof.queries.mutation_budget import MutationBudget
from patchloop.proof.queries.proof_candidates import find_proving_tests
from patchloop.proof.queries.suite_runs import get_patched_report
from patchloop.proof.results import SurvivingMutant
from patchloop.proof.violations import Violation


def evaluate_evidence(evidence: Evidence) -> Findings:
    budget, survivors = MutationBudget(), list[SurvivingMutant]()
    for changed, mutant in _list_mutants(evidence, measure_coverage(evidence)):
        if budget.is_spent:
            warning = Violation(
                kind="mutation_budget_spent",
                subject="the changed lines",
                file=changed.file.path,
                line=mutant.line,
            )
            return Findings(surviving_mutants=tuple(survivors), violations=(warning,))
        if not _is_killed(evidence, budget, changed, mutant):
            survivors.append(
                SurvivingMutant(
                    file=changed.file.path, line=mutant.line, description=mutant.description
                )
            )
    return Findings(surviving_mutants=tuple(survivors))


def _list_mutants(
    evidence: Evidence, coverage: Coverage
) -> Iterator[tuple[ChangedFunction, Mutant]]:
    functions = [
        each for each in evidence.patch.source.functions if each not in coverage.uncovered_functions
    ]
    for changed in functions:
        if mutant := changed.file.language.create_empty_body_mutant(changed.function):
            yield changed, mutant
    for changed in functions:
        lines = set(changed.lines).difference(coverage.uncovered_lines.get(changed, ()))
        for mutant in changed.file.language.list_line_mutants(changed.function):
            if mutant.line in lines:
                lines.remove(mutant.line)
                yield changed, mutant


def _is_killed(
    evidence: Evidence, budget: MutationBudget, changed: ChangedFunction, mutant: Mutant
) -> bool:
    """A mutant that does not build or that times out counts as killed."""
    for suite, tests in _list_covering_tests(evidence, budget, changed):
        report = budget.run_mutant(suite, changed.file, mutant, tests, new_tests=True)
        if any(report.get_outcome(test).status != "passed" for test in tests):
            return True
    return False


def _list_covering_tests(
    evidence: Evidence, budget: MutationBudget, changed: ChangedFunction
) -> Iterator[tuple[SuiteEvidence, Collection[Test]]]:
    """Yield the proving tests, which kill most mutants, and then the tests that fail at a trap."""
    proving = find_proving_tests(evidence).proving_tests
    suites = {
        suite: {each.test for each in proving if each.suite == suite.suite}
        for suite in evidence.main_suites
        if get_patched_report(suite).list_tests("passed")
    }
    yield from suites.items()
    trap = create_trap(evidence, changed)
    for suite, tested in suites.items():
        budget.add_run(suite.get_run(trap, suite.scope, phase="mutation", attempt=1))
        yield suite, set(list_failing_tests(suite, trap, "mutation")) - tested
