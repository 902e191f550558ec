"""A passing test has to execute every function that the patch adds or changes."""

from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings
from patchloop.proof.queries.coverage import create_file_trap, is_depended_on, measure_coverage
from patchloop.proof.queries.proof_candidates import find_proving_tests
from patchloop.proof.results import UncoveredCode
from patchloop.proof.violations import Violation, ViolationKind


def evaluate_evidence(evidence: Evidence) -> Findings:
    coverage = measure_coverage(evidence)
    violations, uncovered = [], []
    for changed in coverage.uncovered_functions:
        path, function = changed.file.path, changed.function
        kind: ViolationKind = "uncovered_function" if coverage.is_measured else "coverage_failure"
        violations.append(
            Violation(kind=kind, subject=function.qualified_name, file=path, line=function.lines[0])
        )
        uncovered.append(
            UncoveredCode(
                file=path,
                function=function.qualified_name,
                lines=tuple(sorted(changed.lines)),
                is_whole_function=True,
            )
        )
    for changed, lines in coverage.uncovered_lines.items():
        name = changed.function.qualified_name
        uncovered.append(
            UncoveredCode(
                file=changed.file.path,
                function=name,
                lines=tuple(sorted(set(lines))),
                is_whole_function=False,
            )
        )
    for path in evidence.patch.source.opaque_paths:
        violations.append(Violation(kind="unsupported_language", subject=path, file=path))
        if not (
            _is_only_cause_of_proof(evidence, path)
            or is_depended_on(evidence, create_file_trap(evidence, path))
        ):
            violations.append(Violation(kind="uncovered_function", subject=path, file=path))
            uncovered.append(
                UncoveredCode(file=path, function="", lines=(), is_whole_function=True)
            )
    return Findings(violations=tuple(violations), uncovered=tuple(uncovered))


def _is_only_cause_of_proof(evidence: Evidence, path: str) -> bool:
    change = evidence.patch.change
    sources = [each for each in change.new if change.get_role(each) == "source"]
    return sources == [path] and bool(find_proving_tests(evidence).proving_tests)
