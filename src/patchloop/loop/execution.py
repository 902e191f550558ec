"""Run one task through the stages: plan, code, prove, lint, fix and review."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from patchloop.agent.budget import Budget
from patchloop.errors import BudgetExceeded, PatchloopError
from patchloop.events import Emit, Notice, StageStarted
from patchloop.loop.artifacts import SaveArtifact
from patchloop.loop.coders.protocol import Coder, CodingRequest
from patchloop.loop.hooks import HookRunner, PublishHook
from patchloop.loop.judging import (
    Problem,
    Require,
    build_review_problem,
    conclude_result,
    find_problem,
)
from patchloop.loop.planning import Planner
from patchloop.loop.proving import is_broken
from patchloop.loop.result import Result
from patchloop.loop.reviewing import Reviewer
from patchloop.loop.validation import PatchValidator
from patchloop.workspace.tree import WorkTree

_MAX_LISTED_PATHS = 20


@dataclass(kw_only=True)
class LoopExecution:
    """`result` is updated after every stage, so that an exceeded budget loses no work."""

    result: Result
    tree: WorkTree
    start_patch: bytes
    session_directory: Path | None  # set if the caller's session edits there, not in `tree`
    require: Require
    max_fixes: int
    max_review_rounds: int
    planner: Planner | None
    open_coder: Callable[[], AbstractAsyncContextManager[Coder]]
    validator: PatchValidator
    reviewer: Reviewer
    hooks: HookRunner
    budget: Budget
    emit: Emit
    save_artifact: SaveArtifact

    async def solve_task(self) -> Result:
        """Plan and code, then fix until the patch is accepted or no round is left."""
        try:
            if self.start_patch:
                await self.tree.reset_to_patch(self.start_patch)
            if request := await self._plan_task():
                async with self.open_coder() as coder:
                    await self._run_coder(coder, request)
                    await self._run_fix_rounds(coder, request)
        except BudgetExceeded as error:
            await self._collect_patch()
            self._update_result(status="over_budget", reason=str(error))
        return self._result_with_usage

    async def judge_patch(self, patch: bytes) -> Result:
        """Prove, lint and review the caller's `patch`, with no fix round."""
        try:
            if initial_patch := patch or self.start_patch:
                await self.tree.reset_to_patch(initial_patch)
            self._set_patch(await self.tree.diff_tree(await self.tree.write_patched_tree(patch)))
            problem = await self._validate_patch(is_final=True)
            review = await self.reviewer.review_result(self._result_with_usage, 1)
            self.result = conclude_result(replace(self.result, review=review), problem)
        except BudgetExceeded as error:
            self._update_result(status="over_budget", reason=str(error))
        return self._result_with_usage

    async def publish_result(self, hook: PublishHook) -> Result:
        """Return the result with the return value of `hook` as its `pr`."""
        result = self._result_with_usage
        return replace(result, pr=await self.hooks.run_publish_hook(hook, result))

    async def collect_partial_result(self) -> Result:
        """Return the result after an exception, with the patch of the files as they are now."""
        if not self.result.approved:
            with suppress(PatchloopError, OSError):
                patch = await self._create_patch()
                self._update_result(patch=patch, reason="An error stopped the work.")
        return self._result_with_usage

    async def _plan_task(self) -> CodingRequest | None:
        """Return the first coding request, or None if the planner declines the task."""
        task = self.result.task
        request = CodingRequest(
            task=task, start_patch=self.start_patch, current_patch=self.start_patch
        )
        if self.planner is None:
            return request
        planning = await self.planner.create_plan(task, self.tree.root, self.start_patch)
        self._update_result(plan=planning.plan)
        if decline_reason := planning.plan.decline_reason:
            self._update_result(status="declined", reason=decline_reason)
            return None
        if self.require != "review":
            await self.planner.share_test_hint()
        return replace(
            request,
            step_groups=planning.plan.group_steps(),
            context_paths=planning.context_paths,
            planner_model=planning.model,
        )

    async def _run_fix_rounds(self, coder: Coder, first_request: CodingRequest) -> None:
        fix_count = review_count = 0
        while True:
            is_final = fix_count >= self.max_fixes
            problem = await self._validate_patch(is_final=is_final)
            if problem and not is_final:
                fix_count += 1
            else:
                review_count += 1
                review = await self.reviewer.review_result(self._result_with_usage, review_count)
                self._update_result(review=review)
                is_decided = review.approved or review.decision == "reject"
                if problem or is_decided or review_count > self.max_review_rounds:
                    self.result = conclude_result(self.result, problem)
                    return
                problem = build_review_problem(review)
            self._update_result(fix_rounds=fix_count + review_count)
            self.emit(StageStarted("fix", f"round {self.result.fix_rounds}"))
            current_patch = self.result.patch or self.start_patch
            request = replace(first_request, current_patch=current_patch, problem=problem)
            await self._run_coder(coder, request)

    async def _run_coder(self, coder: Coder, request: CodingRequest) -> None:
        coding_result = await coder.write_patch(request, self.tree)
        await self._collect_patch()
        self._update_result(implementation=coding_result.summary or self.result.implementation)

    async def _validate_patch(self, *, is_final: bool) -> Problem | None:
        """Return the first problem. With `is_final`, the proof is complete and lint always runs."""
        patch = self.result.patch
        if self.require != "review":
            if self.result.proof is None or is_final:
                self._update_result(proof=await self.validator.run_proof(patch, quick=not is_final))
            if self.result.lint is None and (is_final or not is_broken(self.result.proof)):
                self._update_result(lint=await self.validator.run_lint(patch))
            if problem := find_problem(self.result, self.require, self.start_patch):
                return problem
        return await self.validator.run_custom_check(self.tree)

    async def _collect_patch(self) -> None:
        """Record the coder's edits as `result.patch`."""
        patch = await self._create_patch()
        if self.session_directory:  # the checks and the reviewer read `tree`
            await self.tree.reset_to_patch(patch)
        if paths := self.tree.ignored_paths:
            self.emit(Notice(f"Left out of the patch: {', '.join(paths[:_MAX_LISTED_PATHS])}"))
        self._set_patch(patch)

    async def _create_patch(self) -> bytes:
        return await self.tree.diff_tree(await self.tree.write_tree(self.session_directory))

    def _set_patch(self, patch: bytes) -> None:
        if patch != self.result.patch:
            self._update_result(patch=patch, proof=None, lint=None)
        self._update_result(review=None)
        self.save_artifact("proposed.patch", patch)

    def _update_result(self, **changes: Any) -> None:
        self.result = replace(self.result, **changes)

    @property
    def _result_with_usage(self) -> Result:
        return replace(self.result, usage=self.budget.spent)
