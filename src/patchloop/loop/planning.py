"""The plan stage: build the context bundle, and ask the strong model for a plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from patchloop.context import Bundle, build_bundle
from patchloop.errors import ModelStuck
from patchloop.events import Emit, Notice, StageStarted
from patchloop.journal import StepRunner
from patchloop.loop.answers import Plan
from patchloop.loop.artifacts import SaveArtifact, convert_to_builtins
from patchloop.loop.prompting import PromptRenderer
from patchloop.loop.proving import JournaledProver
from patchloop.loop.sessions import SessionFactory
from patchloop.loop.task import Task
from patchloop.settings import Settings
from patchloop.text import decode_text


@dataclass(frozen=True)
class PlanningResult:
    plan: Plan
    context_paths: Sequence[str]  # the files of the context bundle, most relevant first
    model: str | None  # the planner's model, as the server names it


@dataclass(frozen=True, kw_only=True)
class Planner:
    sessions: SessionFactory
    prompts: PromptRenderer
    prover: JournaledProver
    steps: StepRunner
    settings: Settings
    emit: Emit
    save_artifact: SaveArtifact

    async def create_plan(self, task: Task, root: Path, start_patch: bytes) -> PlanningResult:
        """Plan `task`, and share the bundle and the plan with all later prompts."""
        self.emit(StageStarted("plan"))
        bundle = await self._build_bundle(task, root)
        self.save_artifact("context_bundle.json", convert_to_builtins(bundle))
        self.prompts.share_variables(bundle=bundle.text)
        plan, model = await self._request_plan(task, start_patch)
        self.save_artifact("plan.json", convert_to_builtins(plan))
        self.prompts.share_variables(plan=plan)
        return PlanningResult(plan, bundle.paths, model)

    async def share_test_hint(self) -> None:
        """Tell all later prompts how to run the repository's tests."""
        self.prompts.share_variables(test_hint=await self.prover.get_test_hint())

    async def _request_plan(self, task: Task, start_patch: bytes) -> tuple[Plan, str | None]:
        prompt = self.prompts.render_prompt("plan", diff=decode_text(start_patch))
        try:
            async with self.sessions.open_session("planner", "strong", read_only=True) as session:
                reply = await session.ask(prompt, output=Plan)
        except ModelStuck:
            self.emit(Notice("The planner gave no plan, so the coder works from the issue alone."))
            return Plan(summary=task.title), None
        return reply.output, reply.model

    async def _build_bundle(self, task: Task, root: Path) -> Bundle:
        build = partial(build_bundle, task.text, root, self.settings)
        if not self.settings.context_model_hints:
            return await self.steps.run_step("stage", Bundle, build)
        session_numbers = count(1)

        async def ask_model(prompt: str) -> str:
            name = f"scout-{next(session_numbers)}"
            async with self.sessions.open_session(name, "fast", tools_enabled=False) as session:
                return (await session.ask(prompt)).text

        # Not a journal stage: a resumed run must replay the model calls to count their cost.
        return await build(request_completion=ask_model)
