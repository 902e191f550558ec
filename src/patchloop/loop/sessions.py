"""Open the model sessions of one loop execution, which share a budget and a journal."""

from asyncio import CancelledError
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from patchloop.agent import Agent, Session
from patchloop.agent.budget import Budget
from patchloop.errors import Interruption, ModelStuck
from patchloop.events import Emit, Event, Notice, Reply, Usage
from patchloop.journal import StepRunner
from patchloop.loop.artifacts import SaveArtifact
from patchloop.models.names import Tier
from patchloop.workspace.sandbox import Sandbox
from patchloop.workspace.tree import WorkTree

_MAX_REPEATED_CALLS = 4


@dataclass(frozen=True, kw_only=True)
class SessionFactory:
    agent: Agent
    default_tree: WorkTree
    get_sandbox: Callable[[WorkTree], Awaitable[Sandbox]]
    steps: StepRunner
    budget: Budget
    emit: Emit
    save_artifact: SaveArtifact

    @asynccontextmanager
    async def open_session(
        self,
        name: str,
        tier: Tier,
        *,
        tree: WorkTree | None = None,
        read_only: bool = False,
        tools_enabled: bool = True,
    ) -> AsyncIterator[Session]:
        """Open a session whose transcript is saved after each turn and on cancellation.

        `name` is the prefix of the session's journal keys. It must be unique in the execution,
        and changing it prevents stored runs from resuming.
        """
        tree = tree or self.default_tree
        config = replace(
            self.agent.build_session_config(tree.root, tier),
            title=name,
            permission_checker=replace(self.agent.permission_checker, read_only=read_only),
            get_sandbox=partial(self.get_sandbox, tree),
            budget=self.budget,
            steps=self.steps.for_conversation(name, tree),
            persistent=False,
            tools_enabled=tools_enabled,
            max_repeated_calls=_MAX_REPEATED_CALLS,
        )

        async def handle_event(event: Event) -> None:
            if event.kind in ("done", "error"):
                await save_transcript()
            else:
                self.emit(event)

        async def save_transcript() -> None:
            with suppress(Interruption):  # the back end is unavailable
                self.save_artifact(f"conversations/{name}.json", await session.transcript())

        async with self.agent.create_session(config, [handle_event]) as session:
            try:
                yield session
            except CancelledError:
                await save_transcript()
                raise


async def run_coder_turn(session: Session, prompt: str, emit: Emit, **options: Any) -> Reply[None]:
    """Return an empty reply if the model gets stuck, so that its edits are still checked."""
    try:
        reply: Reply[None] = await session.ask(prompt, **options)
    except ModelStuck as error:
        emit(Notice(str(error)))
        return Reply("", None, Usage())
    return reply
