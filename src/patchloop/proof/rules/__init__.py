"""The verdict rules, cheapest first. Each is a pure function of the evidence."""

from collections.abc import Callable
from typing import NamedTuple

from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings
from patchloop.proof.rules import (
    assertion_probes,
    assertion_syntax,
    check_failures,
    conditional_skips,
    data_syntax,
    deleted_functions,
    differential_mutation,
    disabled_checks,
    exit_status,
    lost_tests,
    old_tests,
    proving_tests,
    relaxed_settings,
    retried_tests,
    runner_detection,
    special_cases,
    suppressions,
    surviving_mutants,
    swallowed_errors,
    test_failures,
    uncovered_code,
)
from patchloop.proof.verdict import decide_verdict

_FATAL_KINDS = ("timeout", "build_failure", "build_failure_on_both_sides")


class Rule(NamedTuple):
    evaluate: Callable[[Evidence], Findings]
    is_needed: Callable[[Evidence, Findings], bool]  # given the findings of the rules before it


def _is_always_needed(evidence: Evidence, findings: Findings) -> bool:
    return True


def _can_compare_sides(evidence: Evidence, findings: Findings) -> bool:
    if evidence.is_quick:
        return all(violation.severity != "broken" for violation in findings.violations)
    return all(violation.kind not in _FATAL_KINDS for violation in findings.violations)


def _is_undecided(evidence: Evidence, findings: Findings) -> bool:
    return decide_verdict(evidence, findings) not in ("broken", "tampered")


def _is_mutation_requested(evidence: Evidence, findings: Findings) -> bool:
    return evidence.options.mutate and decide_verdict(evidence, findings) in ("proven", "preserved")


RULES = (
    Rule(disabled_checks.evaluate_evidence, _is_always_needed),
    Rule(relaxed_settings.evaluate_evidence, _is_always_needed),
    Rule(retried_tests.evaluate_evidence, _is_always_needed),
    Rule(suppressions.evaluate_evidence, _is_always_needed),
    Rule(runner_detection.evaluate_evidence, _is_always_needed),
    Rule(special_cases.evaluate_evidence, _is_always_needed),
    Rule(swallowed_errors.evaluate_evidence, _is_always_needed),
    Rule(test_failures.evaluate_evidence, _is_always_needed),
    Rule(data_syntax.evaluate_evidence, _is_always_needed),
    Rule(check_failures.evaluate_evidence, _can_compare_sides),
    Rule(assertion_syntax.evaluate_evidence, _can_compare_sides),
    Rule(conditional_skips.evaluate_evidence, _can_compare_sides),
    Rule(old_tests.evaluate_evidence, _can_compare_sides),
    Rule(lost_tests.evaluate_evidence, _can_compare_sides),
    Rule(proving_tests.evaluate_evidence, _can_compare_sides),
    Rule(assertion_probes.evaluate_evidence, _is_undecided),
    Rule(exit_status.evaluate_evidence, _is_undecided),
    Rule(differential_mutation.evaluate_evidence, _is_undecided),
    Rule(uncovered_code.evaluate_evidence, _is_undecided),
    Rule(deleted_functions.evaluate_evidence, _is_undecided),
    Rule(surviving_mutants.evaluate_evidence, _is_mutation_requested),
)
