"""The default coder: one session with tools, which keeps its history across fix rounds."""

from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from patchloop.agent import Session
from patchloop.events import Emit, StageStarted
from patchloop.loop.coders.protocol import CodingRequest, CodingResult
from patchloop.loop.prompting import PromptRenderer
from patchloop.loop.sessions import SessionFactory, run_coder_turn
from patchloop.text import decode_text
from patchloop.workspace.tree import WorkTree


@dataclass
class SingleCoder:
    sessions: SessionFactory
    prompts: PromptRenderer
    emit: Emit
    user_session: Session | None  # used instead of a new session; it edits its own directory
    exit_stack: AsyncExitStack  # closes the new session after the last round
    _session: Session | None = field(default=None, init=False)

    async def write_patch(self, request: CodingRequest, tree: WorkTree) -> CodingResult:
        if request.is_first_round:
            self.emit(StageStarted("code"))
        prompt_parts = []
        if self._session is None:  # also in a fix round, if another coder wrote the first patch
            self._session = self.user_session or await self.exit_stack.enter_async_context(
                self.sessions.open_session("coder", "fast", tree=tree)
            )
            diff = decode_text(request.current_patch)
            prompt_parts.append(self.prompts.render_prompt("code", diff=diff))
        if request.problem:
            prompt_parts.append(self.prompts.render_prompt("fix", problem=request.problem.message))
        reply = await run_coder_turn(self._session, "\n\n".join(prompt_parts), self.emit)
        return CodingResult(reply.text, reply)
