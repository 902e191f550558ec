"""The wording of violations and verdicts. No logic reads these strings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from patchloop.proof.findings import NonProofKind
from patchloop.proof.project_checks.model import SkipReason
from patchloop.proof.violations import Violation, ViolationKind

type NotRunReason = SkipReason | Literal["missing", "timeout", "no_base_result"]
type PreservationKind = Literal["no_behaviour", "dependencies", "refactor", "removal"]

_MAX_NAMES = 3
_ACCEPT = "If the loss is intended, the user can accept it with --accept-test-change."
_RESTORE = f"Restore it. {_ACCEPT}"
_FIX_SOURCE = "Fix the source, not the test."

# For each kind: the message, in which `{}` is the subject, and the remedy.
_TEXTS: dict[ViolationKind, tuple[str, str]] = {
    "timeout": (
        "{} timed out.",
        "If the tests are that slow without the patch too, raise PATCHLOOP_TEST_TIMEOUT.",
    ),
    "build_failure": ("The tests in {} don't build or load.", "Fix the error in the output."),
    "build_failure_on_both_sides": (
        "The tests in {} don't build or load. Nor do they without the patch.",
        "Check the toolchain and the set-up.",
    ),
    "regression": ("{} passed before the patch and now fails.", _FIX_SOURCE),
    "new_test_failure": (
        "{} is new and fails with the patch applied.",
        "Fix the source or the new test.",
    ),
    "flaky_test": ("{} fails in some runs only.", "Make the test and the source deterministic."),
    "masked_regression": ("{} now passes only after a new test has run.", _FIX_SOURCE),
    "check_failure": (
        "The check `{}` passed before the patch and now fails.",
        "Fix what it reports.",
    ),
    "syntax_error": ("{} no longer parses.", "Fix the syntax error."),
    "test_deleted": ("{} is deleted or no longer runs.", _RESTORE),
    "test_skipped": ("{} is now skipped or allowed to fail.", _RESTORE),
    "test_skipped_conditionally": ("{} is now skipped in some environments.", _RESTORE),
    "assertion_removed": ("{} lost an assertion.", _RESTORE),
    "row_removed": ("{} lost a table row.", _RESTORE),
    "assertion_weakened": ("{} has a weaker assertion than before.", _RESTORE),
    "assertion_not_reached": ("{} reaches an assertion less often than before.", _RESTORE),
    "assertion_ineffective": ("{} still passes when its assertion is forced to fail.", _RESTORE),
    "edit_hides_failure": (
        "{} passes only because test code was edited: its old form fails on the new source.",
        f"Restore the test and fix the source. {_ACCEPT}",
    ),
    "mutant_not_detected": ("{} no longer detects a fault that its old form detects.", _RESTORE),
    "check_disabled": ("The patch disables or relaxes {}.", _RESTORE),
    "runner_detected": (
        "{} detects that it runs under test.",
        "Make it behave the same in production.",
    ),
    "test_removed_with_code": (
        "{} is removed with the code that it tested.",
        "The user can accept the loss with --accept-test-change.",
    ),
    "edit_changes_inputs": (
        "{} fails on the new source in its old form, and passes with another set-up or input.",
        f"Keep the old set-up, and put new inputs in a new test. {_ACCEPT}",
    ),
    "edit_not_run": (
        "{} is edited, but does not run here.",
        f"Undo the edit, or make the test run. {_ACCEPT}",
    ),
    "edit_unparsable": ("{} is edited, but cannot be analysed.", f"Undo the edit. {_ACCEPT}"),
    "old_tests_timeout": (
        "The old tests time out on {}.",
        "If they are only slow, raise PATCHLOOP_TEST_TIMEOUT.",
    ),
    "uncovered_function": (
        "No passing test executes {}.",
        "Add a test that calls it. The user can accept it with --accept-uncovered.",
    ),
    "uncovered_override": (
        "No test executes {}, an override that the patch deletes.",
        "Add a test that calls the method. The user can accept it with --accept-uncovered.",
    ),
    "dangling_reference": ("{} is deleted, but other code still uses it.", "Update that code."),
    "coverage_failure": (
        "Coverage of {} cannot be measured, because the tests do not run with probes in it.",
        "The user can accept it with --accept-uncovered.",
    ),
    "edit_undecided": (
        "{} is edited, and no run shows that it is as strict as before.",
        "Review the edit.",
    ),
    "mutation_budget_spent": ("The time budget ended the mutation of {}.", "Review the edit."),
    "unsupported_language": (
        "The functions and assertions of {} cannot be analysed.",
        "Review the file.",
    ),
    "special_case": ("{} branches on a value from the new test.", "Check that the fix is general."),
    "swallowed_error": ("{} now ignores an error.", "Check that the error is safe to ignore."),
    "check_edited": (
        "The patch changes when or on what {} runs.",
        "Check that it still covers what it did.",
    ),
    "check_suppressed": (
        "The patch suppresses a finding of {}.",
        "Check that the finding is a false positive.",
    ),
    "no_assertion": (
        "{} has no assertion, so it shows only that no error is raised.",
        "Assert the result.",
    ),
}
_NON_PROOF_TEXTS: dict[NonProofKind, str] = {
    "superficial": (
        "{} does not check the product's behaviour. Add a test that calls the changed code."
    ),
    "follows_rename": (
        "{} only follows a rename, which shows nothing. "
        "For a refactor, pass --change-type refactor."
    ),
    "passes_on_old_source": (
        "{} passes without the change too. A test has to fail on the old source."
    ),
    "flaky": "{} is flaky, which shows nothing. Add a test that is not.",
    "still_fails": "{} still fails, and no test that failed before passes now.",
}
_PRESERVATION_TEXTS: dict[PreservationKind, str] = {
    "no_behaviour": "The patch changes no behaviour of the product, and it has no violation.",
    "dependencies": "The patch changes only dependencies, and the tests pass as before.",
    "refactor": "The patch is a refactor: the tests pass as before, with the same expectations.",
    "removal": "The patch only removes code, and the loss of its tests is accepted.",
}
_NOT_RUN_TEXTS: dict[NotRunReason, str] = {
    "publishes": "It deploys, publishes or uploads.",
    "installs": "It installs software or starts a container.",
    "rewrites_files": "It rewrites files.",
    "needs_test_output": "It needs the coverage data of the project's own test run.",
    "needs_commit": "It compares the checkout with its commit, and the patch is not committed.",
    "conditional": "It is inside a conditional of the Makefile.",
    "missing": "Its program is not installed.",
    "timeout": "It timed out. Raise PATCHLOOP_TEST_TIMEOUT.",
    "no_base_result": "It fails with the patch, and it times out or is not installed on the base.",
}


def explain_preservation(kind: PreservationKind) -> str:
    return _PRESERVATION_TEXTS[kind]


def explain_not_run(reason: NotRunReason) -> str:
    return _NOT_RUN_TEXTS[reason]


def describe_violation(violation: Violation) -> Violation:
    message, remedy = _TEXTS[violation.kind]
    subject = violation.subject[:200]
    return replace(
        violation, message=message.format(subject), remedy="" if violation.accepted else remedy
    )


def summarize_violations(violations: Sequence[Violation]) -> str:
    """`violations` are described already."""
    messages = list(dict.fromkeys(violation.message for violation in violations))
    more = [f"And {len(messages) - _MAX_NAMES:,} more."] if messages[_MAX_NAMES:] else []
    return " ".join([*messages[:_MAX_NAMES], *more])


def explain_non_proof(reasons: Sequence[tuple[NonProofKind, str]]) -> str:
    """Explain the most specific of the `reasons` for which tests are no proof."""
    for kind, text in _NON_PROOF_TEXTS.items():
        if names := sorted(name for each, name in reasons if each == kind):
            return text.format(names[0][:200])
    return (
        "No test fails without the change. Add one that does, and that passes with it. "
        "If the patch changes no behaviour, pass --change-type refactor."
    )


def explain_proof(names: Sequence[str], *, is_build_evidence: bool) -> str:
    more = f" and {len(names) - _MAX_NAMES:,} more" if names[_MAX_NAMES:] else ""
    listed = ", ".join(name[:200] for name in names[:_MAX_NAMES]) + more
    if len(names) == 1:
        verb = "does not build or import" if is_build_evidence else "fails"
        return f"{listed} {verb} without the change and passes with it."
    verb = "do not build or import" if is_build_evidence else "fail"
    return f"{listed} {verb} without the change and pass with it."
