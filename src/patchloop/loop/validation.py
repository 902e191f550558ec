"""The stages that check a patch without a model: prove, lint and the caller's own check."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from patchloop.agent.permissions import call_user_function
from patchloop.events import Emit, StageStarted
from patchloop.journal import StepRunner
from patchloop.loop.artifacts import SaveArtifact, convert_to_builtins
from patchloop.loop.judging import Problem, build_check_problem
from patchloop.loop.proving import JournaledProver, is_broken
from patchloop.proof.results import Lint, Proof
from patchloop.workspace.tree import WorkTree

type CustomCheck = Callable[[WorkTree], str | Awaitable[str | None] | None]


@dataclass(frozen=True, kw_only=True)
class PatchValidator:
    prover: JournaledProver
    should_mutate: bool  # the prover mutates only a patch that is `proven` or `preserved`
    custom_check: CustomCheck | None
    steps: StepRunner
    emit: Emit
    save_artifact: SaveArtifact

    async def run_proof(self, patch: bytes, *, quick: bool) -> Proof:
        self.emit(StageStarted("prove"))
        proof = await self.prover.prove_work_tree_patch(
            patch, quick=quick, mutate=self.should_mutate
        )
        passed = not is_broken(proof) and proof.tests_run > 0
        test_result = {"passed": passed, "commands": proof.commands}
        self.save_artifact("proof.json", convert_to_builtins(replace(proof, commands=())))
        self.save_artifact("test_result.json", convert_to_builtins(test_result))
        return proof

    async def run_lint(self, patch: bytes) -> Lint:
        self.emit(StageStarted("lint"))
        lint = await self.prover.lint_patch(patch)
        lint_result = {"passed": lint.passed, **vars(lint)}
        self.save_artifact("lint_result.json", convert_to_builtins(lint_result))
        return lint

    async def run_custom_check(self, tree: WorkTree) -> Problem | None:
        if not (check := self.custom_check):
            return None

        async def call_check() -> str:
            return await call_user_function(partial(check, tree)) or ""

        output = await self.steps.run_step("stage", str, call_check)
        return build_check_problem(output) if output else None
