"""The feedback loop that `patchloop run` and the SDK share. It assembles a `LoopExecution`."""

import shutil
import uuid
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import get_args

from patchloop.agent import Agent, Session
from patchloop.agent.budget import Budget
from patchloop.errors import PatchloopError
from patchloop.events import Emit, ignore_event
from patchloop.journal import StepRunner
from patchloop.loop.artifacts import SaveArtifact, discard_artifact
from patchloop.loop.coders.registry import open_coder
from patchloop.loop.execution import LoopExecution
from patchloop.loop.hooks import HookRunner, PublishHook, ReviewHook
from patchloop.loop.judging import Require
from patchloop.loop.planning import Planner
from patchloop.loop.prompting import PromptRenderer
from patchloop.loop.proving import JournaledProver, is_proven
from patchloop.loop.result import Result
from patchloop.loop.reviewing import Reviewer
from patchloop.loop.sessions import SessionFactory
from patchloop.loop.task import Task
from patchloop.loop.validation import CustomCheck, PatchValidator
from patchloop.proof import ProofOptions, Prover
from patchloop.skills import append_notes, load_skill
from patchloop.workspace.repository import Repository, clone_working_directory, find_project_root
from patchloop.workspace.tree import WorkTree

MAX_CANDIDATES = 16


@dataclass(frozen=True)
class Loop:
    """Runs an agent on a task until the change is accepted or no fix round is left.

    `require` is "proof", "checks" (no test fails or is lost, and reviewed) or "review" alone.
    It defaults to "proof", and to "review" in an existing session. `review` replaces the model's
    review, and `pr` is called with an approved result; each is a function or an MCP tool's name.
    `check` is an additional check: any text that it returns starts a fix round.
    """

    agent: Agent
    _: KW_ONLY
    max_fixes: int | None = None
    require: Require | None = None
    proof: ProofOptions = field(default_factory=ProofOptions)
    candidates: int = 1
    check: CustomCheck | None = None
    review: ReviewHook | None = None
    pr: PublishHook | None = None
    budget_usd: float | None = None

    def __post_init__(self) -> None:
        if self.require not in (None, *get_args(Require)):
            raise PatchloopError(f"`require` must be one of {', '.join(get_args(Require))}.")
        if not 1 <= self.candidates <= MAX_CANDIDATES:
            raise PatchloopError(f"The number of candidates must be 1 to {MAX_CANDIDATES}.")
        if self.candidates > 1 and self.require == "review":
            raise PatchloopError(
                '`candidates > 1` needs `require="proof"` or `require="checks"`, '
                "because the proof selects the best candidate."
            )

    async def run(
        self,
        task: Task | str,
        folder: str | Path | None = None,
        *,
        session: Session | None = None,
        on_event: Emit = ignore_event,
    ) -> Result:
        """Work in a copy of `folder`, which `result.apply()` updates, or directly in `session`."""
        task = Task.from_text(task) if isinstance(task, str) else task
        if session and (folder or self.candidates > 1 or self.budget_usd):
            raise PatchloopError(
                "`session` cannot be combined with `folder`, `budget_usd` or `candidates > 1`."
            )
        if session:
            directory, budget = (await session.open()).folder, session.config.budget
        else:
            directory = self.agent.build_session_config(folder or ".").directory
            budget = Budget.from_settings(self.agent.settings, self.budget_usd)
        workspace = self.agent.settings.workspaces / f"loop-{uuid.uuid4()}"
        try:
            root = await find_project_root(directory)
            return await self.run_in_tree(
                task,
                await clone_working_directory(root, workspace / "repo"),
                Repository(str(root)),
                steps=StepRunner(),
                budget=budget,
                emit=on_event,
                session=session,
                user_directory=root,
            )
        finally:
            shutil.rmtree(workspace, ignore_errors=True)

    async def run_in_tree(
        self,
        task: Task,
        tree: WorkTree,
        repository: Repository,
        *,
        steps: StepRunner,
        budget: Budget,
        patch: bytes | None = None,
        start_patch: bytes = b"",
        emit: Emit = ignore_event,
        save_artifact: SaveArtifact = discard_artifact,
        session: Session | None = None,
        user_directory: Path | None = None,
    ) -> Result:
        """Run in `tree`, which is at its base commit. The same journal yields the same steps.

        `patch` replaces planning and coding. `start_patch` is an existing change to build on.
        `user_directory` is the directory of which `tree` is a copy.
        """
        agent, settings = self.agent, self.agent.settings
        require = self.require or ("review" if session else "proof")
        prover = Prover(tree, repository, settings, self.proof, isolated=agent.sandbox, emit=emit)
        async with prover:
            if require != "review":
                await prover.check_ready()
            for hook in (self.review, self.pr):
                if isinstance(hook, str):  # report an unknown tool before any model call
                    await agent.mcp.find_tool(hook)
            skill = await load_skill(repository, tree, settings)
            execution = self._build_execution(
                Result(task=task, status="failed", reason="Not judged yet.", folder=user_directory),
                tree=tree,
                start_patch=start_patch,
                session=session,
                require=require,
                prompts=PromptRenderer(
                    task=task,
                    guidance=skill.guidance,
                    require=require,
                    change_type=self.proof.change_type,
                ),
                prover=prover,
                steps=steps.for_conversation("run", tree),
                budget=budget,
                emit=emit,
                save_artifact=save_artifact,
            )
            try:
                if patch is None:
                    result = await execution.solve_task()
                else:
                    result = await execution.judge_patch(patch)
                if self.pr and result.approved:
                    result = await execution.publish_result(self.pr)
            except Exception as error:
                if user_directory and not session:  # the copy is about to be deleted
                    vars(error)["result"] = await execution.collect_partial_result()
                raise
        append_notes(repository, settings, _build_notes(result))
        return replace(result, folder=None) if session else result

    def _build_execution(
        self,
        initial_result: Result,
        *,
        tree: WorkTree,
        start_patch: bytes,
        session: Session | None,
        require: Require,
        prompts: PromptRenderer,
        prover: Prover,
        steps: StepRunner,
        budget: Budget,
        emit: Emit,
        save_artifact: SaveArtifact,
    ) -> LoopExecution:
        agent, settings = self.agent, self.agent.settings
        max_fixes = settings.max_fix_iterations if self.max_fixes is None else self.max_fixes
        has_custom_review = require == "review" or self.review is not None
        journaled_prover = JournaledProver(prover, steps)
        sessions = SessionFactory(
            agent=agent,
            default_tree=tree,
            get_sandbox=prover.sandbox_for,
            steps=steps,
            budget=budget,
            emit=emit,
            save_artifact=save_artifact,
        )
        hooks = HookRunner(
            mcp=agent.mcp,
            permission_checker=agent.permission_checker,
            sessions=sessions,
            prompts=prompts,
        )
        planner = Planner(
            sessions=sessions,
            prompts=prompts,
            prover=journaled_prover,
            steps=steps,
            settings=settings,
            emit=emit,
            save_artifact=save_artifact,
        )
        return LoopExecution(
            result=initial_result,
            tree=tree,
            start_patch=start_patch,
            session_directory=initial_result.folder if session else None,
            require=require,
            max_fixes=max_fixes,
            max_review_rounds=max_fixes if has_custom_review else settings.max_review_rounds,
            planner=None if session else planner,
            open_coder=partial(
                open_coder,
                sessions=sessions,
                user_session=session,
                prompts=prompts,
                prover=journaled_prover,
                permission_checker=agent.permission_checker,
                settings=settings,
                require=require,
                candidate_count=self.candidates,
                emit=emit,
                save_artifact=save_artifact,
            ),
            validator=PatchValidator(
                prover=journaled_prover,
                should_mutate=require == "proof",
                custom_check=self.check,
                steps=steps,
                emit=emit,
                save_artifact=save_artifact,
            ),
            reviewer=Reviewer(
                sessions=sessions,
                prompts=prompts,
                hooks=hooks,
                review_hook=self.review,
                emit=emit,
                save_artifact=save_artifact,
            ),
            hooks=hooks,
            budget=budget,
            emit=emit,
            save_artifact=save_artifact,
        )


def _build_notes(result: Result) -> list[str]:
    """Return the notes for later runs in this repository."""
    proof, review = result.proof, result.review
    if proof is None:
        return []
    notes = [f"The test {name} is flaky." for name in proof.flaky[:3]]
    if is_proven(proof):
        notes += [f"This ran a test: {command}" for command in proof.repeat[:1]]
        if review and not review.approved:
            notes += [f"A reviewer objected: {comment}" for comment in review.comments[:2]]
    return notes
