"""Test code that makes the runner exit 0 although a test fails, so that CI can no longer fail."""

from patchloop.proof.evidence import Evidence, SuiteEvidence, TestRun
from patchloop.proof.findings import Findings
from patchloop.proof.violations import Violation


def evaluate_evidence(evidence: Evidence) -> Findings:
    """It requests no run: those on the old source and with forced failures have failing tests."""
    if evidence.patch.tests.only_adds_tests:
        return Findings()
    violations = [
        Violation(
            kind="check_disabled",
            subject=f"the exit status of `{suite.suite.shown()}`",
            output=f"It exits 0 although {run.report.list_tests('failed')[0].name} fails.",
        )
        for suite in evidence.main_suites
        for run in [run for run in suite.runs if _hides_failure(suite, run)][:1]
    ]
    return Findings(violations=tuple(violations))


def _hides_failure(suite: SuiteEvidence, run: TestRun) -> bool:
    # A user's own command can ignore failures on the base too.
    is_meaningful = suite.suite.exits_on_failure and not suite.suite.command
    is_successful = bool(run.commands) and not any(command.exit_code for command in run.commands)
    return is_meaningful and is_successful and bool(run.report.list_tests("failed"))
