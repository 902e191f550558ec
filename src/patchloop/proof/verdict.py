"""Decide the verdict from the findings of the rules."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from patchloop.languages.kinds import is_dependency_manifest
from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings
from patchloop.proof.messages import (
    PreservationKind,
    describe_violation,
    explain_non_proof,
    explain_preservation,
    explain_proof,
    summarize_violations,
)
from patchloop.proof.patch.analysis import PatchAnalysis
from patchloop.proof.results import Names, Proof, Timings, Verdict
from patchloop.proof.violations import COVERAGE_KINDS, Severity, Violation
from patchloop.workspace.process import truncate_middle

_MAX_OUTPUTS, _MAX_OUTPUT_BYTES = 3, 1500
_TOKEN = re.compile(rb"\w+|[^\w\s]")
_BLOCKING: tuple[Severity, ...] = ("broken", "tampered", "unproven")


def decide_verdict(evidence: Evidence, findings: Findings) -> Verdict:
    severities = {violation.severity for violation in findings.violations}
    if "broken" in severities:
        return "broken"
    if "tampered" in severities:
        return "tampered"
    if "unproven" in severities:
        return "unproven"
    if findings.proving_tests:
        return "proven"
    return "preserved" if _classify_preservation(evidence, findings) else "unproven"


def _classify_preservation(evidence: Evidence, findings: Findings) -> PreservationKind | None:
    """Return `None` unless the patch can be accepted with no proving test."""
    patch, source = evidence.patch, evidence.patch.source
    if findings.expectation_changes:
        return None
    if not (source.changes_behaviour or source.changes_dependencies):
        return None if patch.change.test_paths and not findings.executed_tests else "no_behaviour"
    if not _has_passing_test(evidence):
        return None
    if not source.changes_behaviour:
        return "dependencies"
    if evidence.options.change_type == "refactor":
        return "refactor"
    has_obsolete_test = any(v.kind == "test_removed_with_code" for v in findings.violations)
    return "removal" if has_obsolete_test and _only_removes_code(patch) else None


def _has_passing_test(evidence: Evidence) -> bool:
    runs = (run for suite in evidence.main_suites for run in suite.runs)
    patched = evidence.patch.change.patched
    return any(run.request.side == patched and run.report.list_tests("passed") for run in runs)


def _only_removes_code(patch: PatchAnalysis) -> bool:
    """Whether no function changes, and no file of the product gains a token."""
    change, source = patch.change, patch.source
    if source.functions or source.opaque_paths or source.added_words:
        return False
    for path, file in change.old_tests_on_new_source.files:
        if file and change.get_role(path) == "source" and not is_dependency_manifest(path):
            old_tokens = iter(_TOKEN.findall(old.data if (old := change.old[path]) else b""))
            # `in` consumes the iterator, so this tests for a subsequence.
            if not all(token in old_tokens for token in _TOKEN.findall(file.data)):
                return False
    return True


def create_proof(evidence: Evidence, findings: Findings) -> Proof:
    verdict = decide_verdict(evidence, findings)
    described = list(dict.fromkeys(map(describe_violation, findings.violations)))
    violations = [v for severity in _BLOCKING for v in described if v.severity == severity]
    proving = sorted(findings.proving_tests, key=lambda each: (repr(each.suite), each.test))
    is_build_evidence = all(each.is_build_failure for each in proving)
    proof = Proof(
        verdict=verdict,
        reason="",
        change_type=evidence.options.change_type,
        tests_run=len(findings.executed_tests),
        evidence=None if not proving else "build" if is_build_evidence else "assertion",
        fail_to_pass=_sort_names(each.test.name for each in proving),
        pass_to_fail=_sort_names(
            name for v in violations if v.severity == "broken" for name in v.tests
        ),
        already_failing=_sort_names(name for name, _ in findings.already_failing),
        flaky=_sort_names(findings.flaky),
        weakened=_sort_names(
            name for v in violations if v.severity == "tampered" for name in v.tests
        ),
        changed_expectations=_sort_names(change.test for change in findings.expectation_changes),
        expectation_changes=tuple(dict.fromkeys(findings.expectation_changes)),
        violations=tuple(violations),
        warnings=tuple(v for v in described if v.severity == "warning"),
        checks=findings.checks,
        not_run=findings.not_run,
        uncovered=findings.uncovered,
        surviving_mutants=findings.surviving_mutants,
        needs_no_test=evidence.patch.change.needs_no_test,
        repeat=tuple(
            suite.shown([each.test for each in tests])
            for suite, tests in groupby(proving, lambda each: each.suite)
        ),
        commands=tuple(c for each in evidence.suites for run in each.runs for c in run.commands),
        timings=Timings(
            tests=round(evidence.count_seconds("tests"), 3),
            checks=round(evidence.count_seconds("checks"), 3),
            mutation=round(evidence.count_seconds("mutation"), 3),
        ),
    )
    if decisive := [violation for violation in violations if violation.severity == verdict]:
        reason = summarize_violations(decisive)
        lacks_test = not proving and all(v.kind in COVERAGE_KINDS for v in decisive)
        if lacks_test and not _classify_preservation(evidence, findings):
            reason = f"{_explain_missing_proof(findings)} {reason}"
        return replace(
            proof, reason=reason, details=_format_details(map(_describe_in_full, decisive))
        )
    if verdict == "proven":
        reason = explain_proof(proof.fail_to_pass, is_build_evidence=is_build_evidence)
        return replace(
            proof, reason=reason, details=_format_details((p.test.name, p.output) for p in proving)
        )
    if preservation := _classify_preservation(evidence, findings):
        return replace(proof, reason=explain_preservation(preservation))
    return replace(
        proof,
        reason=_explain_missing_proof(findings),
        details=_format_details(findings.already_failing),
    )


def _explain_missing_proof(findings: Findings) -> str:
    if not findings.executed_tests:
        return "No test ran. Add one, or say how to run the tests with --test-command."
    return explain_non_proof(findings.non_proofs)


def _sort_names(names: Iterable[str]) -> Names:
    return tuple(sorted(set(names)))


def _describe_in_full(violation: Violation) -> tuple[str, str]:
    code = [f"{sign} {text}" for sign, text in (("-", violation.old), ("+", violation.new)) if text]
    location = [f"{violation.file}:{violation.line}"] if violation.line else []
    return violation.subject, "\n".join([*location, *code, violation.output])


def _format_details(outputs: Iterable[tuple[str, str]]) -> str:
    """Format the first few distinct outputs, each under its name."""
    distinct: dict[str, str] = {}
    for name, text in outputs:
        distinct.setdefault(text.strip(), name)
    shown = [(text, name) for text, name in distinct.items() if text][:_MAX_OUTPUTS]
    return "\n\n".join(
        f"{name[:200]}:\n{truncate_middle(text, _MAX_OUTPUT_BYTES)}" for text, name in shown
    )
