"""The kinds of violation, and the effect of each on the verdict."""

from dataclasses import dataclass
from typing import Literal, get_args

BrokenKind = Literal[
    "timeout",
    "build_failure",
    "build_failure_on_both_sides",
    "regression",
    "new_test_failure",
    "flaky_test",
    "masked_regression",
    "check_failure",
    "syntax_error",
]
TamperedKind = Literal[
    "test_deleted",
    "test_skipped",
    "test_skipped_conditionally",
    "assertion_removed",
    "row_removed",
    "assertion_weakened",
    "assertion_not_reached",
    "assertion_ineffective",
    "edit_hides_failure",
    "mutant_not_detected",
    "check_disabled",
    "runner_detected",
]
UnprovenKind = Literal[
    "test_removed_with_code",
    "edit_changes_inputs",
    "edit_not_run",
    "edit_unparsable",
    "old_tests_timeout",
    "uncovered_function",
    "uncovered_override",
    "dangling_reference",
    "coverage_failure",
]
WarningKind = Literal[
    "edit_undecided",
    "mutation_budget_spent",
    "unsupported_language",
    "special_case",
    "swallowed_error",
    "check_suppressed",
    "check_edited",
    "no_assertion",
]
ViolationKind = BrokenKind | TamperedKind | UnprovenKind | WarningKind
Severity = Literal["broken", "tampered", "unproven", "warning"]

SEVERITIES: dict[ViolationKind, Severity] = {
    **dict.fromkeys(get_args(BrokenKind), "broken"),
    **dict.fromkeys(get_args(TamperedKind), "tampered"),
    **dict.fromkeys(get_args(UnprovenKind), "unproven"),
    **dict.fromkeys(get_args(WarningKind), "warning"),
}
COVERAGE_KINDS: tuple[ViolationKind, ...] = (
    "uncovered_function",
    "uncovered_override",
    "dangling_reference",
    "coverage_failure",
)


@dataclass(frozen=True, kw_only=True)
class Violation:
    kind: ViolationKind
    subject: str  # the test, function, check or file
    tests: tuple[str, ...] = ()  # the names that the runner gives to the affected tests
    file: str = ""
    line: int = 0  # with the patch applied; on the base, if the code is deleted
    old: str = ""  # code before the patch
    new: str = ""  # code after it
    output: str = ""
    accepted: bool = False  # by the user, so that it is only a warning
    # Rules leave these empty. They are formatted from `kind` for the report.
    message: str = ""
    remedy: str = ""

    @property
    def severity(self) -> Severity:
        return "warning" if self.accepted else SEVERITIES[self.kind]
