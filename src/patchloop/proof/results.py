"""What the proof and the linters found. Runs store these, so a new field needs a default."""

from dataclasses import dataclass, field
from typing import Literal

from patchloop.proof.violations import Violation

Verdict = Literal["broken", "tampered", "proven", "preserved", "unproven"]
ChangeType = Literal["fix", "feature", "refactor"]
CheckStatus = Literal["passed", "failed", "already_failing", "not_run"]
Names = tuple[str, ...]

ACCEPTED_VERDICTS: tuple[Verdict, ...] = ("proven", "preserved")


@dataclass(frozen=True, kw_only=True)
class CommandRun:
    command: str
    side: str = ""  # which tests on which source
    exit_code: int
    passed: bool
    output: str
    duration_seconds: float


@dataclass(frozen=True, kw_only=True)
class Scope:
    base: str = ""  # a commit
    head: str = ""  # a commit, `working tree` or `patch`
    files: Names = ()
    left_out: Names = ()  # changed files that are not part of the patch


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    name: str
    status: CheckStatus
    output: str = ""


@dataclass(frozen=True, kw_only=True)
class NotRun:
    name: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class UncoveredCode:
    file: str
    function: str  # empty for a file whose functions cannot be analysed
    lines: tuple[int, ...]
    is_whole_function: bool  # otherwise the function runs, but these changed lines do not


@dataclass(frozen=True, kw_only=True)
class SurvivingMutant:
    file: str
    line: int
    description: str


@dataclass(frozen=True, kw_only=True)
class ExpectationChange:
    test: str
    file: str = ""
    line: int = 0
    old: str = ""  # empty if the expected value is in a data file
    new: str = ""


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Wall seconds."""

    setup: float = 0.0
    tests: float = 0.0
    checks: float = 0.0
    mutation: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Proof:
    verdict: Verdict
    reason: str
    change_type: ChangeType = "fix"
    scope: Scope = field(default_factory=Scope)
    tests_run: int = 0
    evidence: Literal["assertion", "build"] | None = None
    fail_to_pass: Names = ()
    pass_to_fail: Names = ()
    already_failing: Names = ()
    flaky: Names = ()
    weakened: Names = ()
    changed_expectations: Names = ()
    expectation_changes: tuple[ExpectationChange, ...] = ()  # the code of `changed_expectations`
    violations: tuple[Violation, ...] = ()
    warnings: tuple[Violation, ...] = ()
    checks: tuple[CheckResult, ...] = ()
    not_run: tuple[NotRun, ...] = ()
    uncovered: tuple[UncoveredCode, ...] = ()
    surviving_mutants: tuple[SurvivingMutant, ...] = ()
    needs_no_test: bool = False  # a non-empty patch of nothing but docs, styles or images
    details: str = ""  # the output that explains the verdict, short enough for a prompt
    repeat: Names = ()  # commands that run the proving tests
    commands: tuple[CommandRun, ...] = ()
    timings: Timings = field(default_factory=Timings)


@dataclass(frozen=True, kw_only=True)
class Finding:
    file: str
    line: int
    column: int | None = None
    message: str
    command: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message} ({self.command})"


@dataclass(frozen=True, kw_only=True)
class Lint:
    findings: tuple[Finding, ...] = ()  # only those that the patch introduced
    commands: tuple[CommandRun, ...] = ()

    @property
    def passed(self) -> bool:
        return not self.findings
