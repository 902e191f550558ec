"""Code a plan's independent steps concurrently. Git merges them, and a model resolves conflicts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from patchloop.events import Emit, StageStarted
from patchloop.loop.answers import Step
from patchloop.loop.coders.pool import CoderPool
from patchloop.loop.coders.protocol import Coder, CodingRequest, CodingResult
from patchloop.loop.prompting import PromptRenderer
from patchloop.loop.sessions import SessionFactory, run_coder_turn
from patchloop.text import decode_text
from patchloop.workspace.tree import WorkTree

_CONFLICT_MARKER = re.compile(rb"^(<{7}|>{7}) ", re.MULTILINE)


@dataclass(frozen=True)
class ParallelCoder:
    """Handles the first round of a plan that has independent steps."""

    fallback: Coder
    pool: CoderPool
    sessions: SessionFactory
    prompts: PromptRenderer
    max_merge_retries: int
    emit: Emit

    async def write_patch(self, request: CodingRequest, tree: WorkTree) -> CodingResult:
        if not request.is_first_round or all(len(group) <= 1 for group in request.step_groups):
            return await self.fallback.write_patch(request, tree)
        summaries, step_numbers = [], count(1)
        for group in request.step_groups:
            summaries += await self._code_group({next(step_numbers): step for step in group}, tree)
        return CodingResult("\n\n".join(filter(None, summaries)))

    async def _code_group(self, steps_by_number: Mapping[int, Step], tree: WorkTree) -> list[str]:
        """Code the steps concurrently, merge them into `tree` in order, and return summaries."""
        initial_patch = await tree.create_patch()
        descriptions = [step.description for step in steps_by_number.values()]
        self.emit(StageStarted("code", "; ".join(descriptions)))
        prompts_by_name = {
            f"coder-step-{number}": self._render_step_prompt(step, initial_patch)
            for number, step in steps_by_number.items()
        }
        outputs = await self.pool.run_parallel_coders(tree, initial_patch, prompts_by_name)
        summaries = []
        for (number, step), (patch, summary) in zip(steps_by_number.items(), outputs, strict=True):
            patch_before_merge = await tree.create_patch()
            conflicted_paths = await tree.merge_patch(initial_patch, patch)
            if conflicted_paths and not await self._resolve_conflicts(
                number, conflicted_paths, tree
            ):
                summary = await self._redo_step(number, step, patch_before_merge, tree) or summary
            summaries.append(summary)
        return summaries

    async def _resolve_conflicts(self, number: int, paths: Sequence[str], tree: WorkTree) -> bool:
        """Return whether the model removed every conflict marker from `paths`."""
        self.emit(StageStarted("integrate", ", ".join(paths)))
        name = f"integrator-step-{number}"
        async with self.sessions.open_session(name, "fast", tree=tree) as session:
            prompt = self.prompts.render_prompt("integrate", paths=paths)
            for _ in range(1 + self.max_merge_retries):
                await run_coder_turn(session, prompt, self.emit)
                if not any(_has_conflict_marker(tree.root / path) for path in paths):
                    return True
        return False

    async def _redo_step(self, number: int, step: Step, patch: bytes, tree: WorkTree) -> str:
        """Reset `tree` to `patch`, code `step` again on top of it, and return the summary."""
        await tree.reset_to_patch(patch)
        name = f"coder-step-{number}-again"
        async with self.sessions.open_session(name, "fast", tree=tree) as session:
            reply = await run_coder_turn(session, self._render_step_prompt(step, patch), self.emit)
        return reply.text

    def _render_step_prompt(self, step: Step, patch: bytes) -> str:
        return self.prompts.render_prompt("code", diff=decode_text(patch), own_step=step)


def _has_conflict_marker(path: Path) -> bool:
    return path.is_file() and _CONFLICT_MARKER.search(path.read_bytes()) is not None
