"""Sample proofs, for tests of the code that presents or judges one."""

from patchloop.proof.messages import describe_violation
from patchloop.proof.results import ExpectationChange, NotRun, Proof, SurvivingMutant, UncoveredCode
from patchloop.proof.violations import Violation

ADVISORY_PROOF = Proof(
    verdict="proven",
    reason="test_sum fails without the change and passes with it.",
    tests_run=2,
    fail_to_pass=("test_sum",),
    changed_expectations=("test_sum",),
    expectation_changes=(
        ExpectationChange(
            test="test_sum", file="tests/test_a.py", line=9, old="x == 3", new="x == 4"
        ),
    ),
    warnings=(
        describe_violation(
            Violation(kind="swallowed_error", subject="add", file="calc.py", line=5)
        ),
    ),
    uncovered=(
        UncoveredCode(file="calc.py", function="add", lines=(3, 4, 7), is_whole_function=False),
    ),
    surviving_mutants=(SurvivingMutant(file="calc.py", line=2, description="+ to -"),),
    not_run=(NotRun(name="mypy", reason="Its program is not installed."),),
)


def create_rejected_proof(kind, **overrides):
    """Return a proof whose verdict follows from one violation of `kind`."""
    fields = {"subject": "test_sum", "file": "tests/test_a.py", "line": 9} | overrides
    violation = describe_violation(Violation(kind=kind, **fields))
    return Proof(verdict=violation.severity, reason=violation.message, violations=(violation,))
