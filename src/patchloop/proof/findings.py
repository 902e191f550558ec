"""What the rules conclude from the evidence."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

from patchloop.proof.observations import Test
from patchloop.proof.results import (
    CheckResult,
    ExpectationChange,
    NotRun,
    SurvivingMutant,
    UncoveredCode,
)
from patchloop.proof.toolchains.suite import Suite
from patchloop.proof.violations import Violation

type NonProofKind = Literal[
    "superficial", "follows_rename", "passes_on_old_source", "flaky", "still_fails"
]


class ProvingTest(NamedTuple):
    suite: Suite
    test: Test
    output: str  # on the old source
    is_build_failure: bool


@dataclass(frozen=True, kw_only=True)
class Findings:
    violations: tuple[Violation, ...] = ()  # warnings too
    executed_tests: tuple[Test, ...] = ()  # with the patch
    proving_tests: tuple[ProvingTest, ...] = ()
    non_proofs: tuple[tuple[NonProofKind, str], ...] = ()  # why a test is no proof, and its name
    already_failing: tuple[tuple[str, str], ...] = ()  # a name and its output
    flaky: tuple[str, ...] = ()
    expectation_changes: tuple[ExpectationChange, ...] = ()
    checks: tuple[CheckResult, ...] = ()
    not_run: tuple[NotRun, ...] = ()
    uncovered: tuple[UncoveredCode, ...] = ()
    surviving_mutants: tuple[SurvivingMutant, ...] = ()


def merge_findings(parts: Iterable[Findings]) -> Findings:
    parts = list(parts)
    names = (field.name for field in fields(Findings))
    return Findings(
        **{name: tuple(x for part in parts for x in getattr(part, name)) for name in names}
    )
