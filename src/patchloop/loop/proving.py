"""The loop's access to the proof: journaled calls, and predicates on verdicts."""

from dataclasses import dataclass, replace
from functools import partial

from patchloop.journal import StepRunner
from patchloop.proof import Prover
from patchloop.proof.results import Lint, Proof, Verdict
from patchloop.proof.violations import COVERAGE_KINDS

_VERDICT_RANKS: dict[Verdict, int] = {
    "tampered": 0,
    "broken": 1,
    "unproven": 3,
    "preserved": 4,
    "proven": 5,
}
_NO_EFFECT_RANK = 2  # an untested fix is closer to the goal than a patch that fixes nothing


@dataclass(frozen=True)
class JournaledProver:
    """Runs each call as a journal stage, so that a resumed run does not repeat it."""

    prover: Prover
    steps: StepRunner

    async def prove_patch(self, patch: bytes, *, quick: bool) -> Proof:
        action = partial(self.prover.prove, patch, quick=quick)
        return await self.steps.run_step("stage", Proof, action)

    async def prove_work_tree_patch(self, patch: bytes, *, quick: bool, mutate: bool) -> Proof:
        """Prove the patch that was last collected from the work tree, and record what it omits."""

        async def prove_with_scope() -> Proof:
            left_out = tuple(self.prover.tree.ignored_paths)
            proof = await self.prover.prove(patch, quick=quick, mutate=mutate)
            return replace(proof, scope=replace(proof.scope, left_out=left_out))

        return await self.steps.run_step("stage", Proof, prove_with_scope)

    async def lint_patch(self, patch: bytes) -> Lint:
        return await self.steps.run_step("stage", Lint, partial(self.prover.lint, patch))

    async def get_test_hint(self) -> str:
        return await self.steps.run_step("stage", str, self.prover.test_hint)


def is_proven(proof: Proof | None) -> bool:
    return proof is not None and proof.verdict == "proven"


def is_broken(proof: Proof | None) -> bool:
    return proof is not None and proof.verdict == "broken"


def is_regression_free(proof: Proof | None) -> bool:
    """Return whether the patch lacks at most a proving test or coverage, and loses no test."""
    return (
        proof is not None
        and proof.verdict not in ("broken", "tampered")
        and all(violation.kind in COVERAGE_KINDS for violation in proof.violations)
    )


def is_proven_or_exempt(proof: Proof | None) -> bool:
    """Return whether the patch needs no further test."""
    if proof is None or not is_regression_free(proof):
        return False
    is_refactor = proof.verdict == "preserved" and proof.change_type == "refactor"
    # With `needs_no_test`, a proof that an earlier release stored says `unproven`.
    return is_proven(proof) or is_refactor or proof.needs_no_test


def rank_verdict(proof: Proof) -> int:
    """Return a sort key that is higher for a better verdict."""
    if proof.verdict == "preserved" and not is_proven_or_exempt(proof):
        return _NO_EFFECT_RANK
    return _VERDICT_RANKS[proof.verdict]
