"""Run several coder sessions concurrently, each in its own clone."""

import asyncio
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from patchloop.events import Emit
from patchloop.loop.sessions import SessionFactory, run_coder_turn
from patchloop.workspace.tree import WorkTree


class CoderOutput(NamedTuple):
    patch: bytes
    summary: str


@dataclass(frozen=True)
class CoderPool:
    sessions: SessionFactory
    max_workers: int
    emit: Emit

    async def run_parallel_coders(
        self, tree: WorkTree, initial_patch: bytes, prompts_by_name: Mapping[str, str]
    ) -> list[CoderOutput]:
        """Run each named session in a clone of `tree` with `initial_patch`. Keeps the order."""
        semaphore = asyncio.Semaphore(self.max_workers)

        async def run_coder(name: str) -> CoderOutput:
            root = tree.root.with_name(name)
            async with semaphore:
                try:
                    clone = await tree.clone_base(root)
                    await clone.reset_to_patch(initial_patch)
                    async with self.sessions.open_session(name, "fast", tree=clone) as session:
                        reply = await run_coder_turn(session, prompts_by_name[name], self.emit)
                    return CoderOutput(await clone.create_patch(), reply.text)
                finally:
                    shutil.rmtree(root, ignore_errors=True)

        # Not a TaskGroup: one failure must not cancel model calls that are already billed.
        outcomes = await asyncio.gather(*map(run_coder, prompts_by_name), return_exceptions=True)
        outputs = []
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
            outputs.append(outcome)
        return outputs
