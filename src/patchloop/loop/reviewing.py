"""The review stage: the strong model in a new session, or the caller's `review` hook."""

from dataclasses import dataclass

from patchloop.errors import ModelStuck
from patchloop.events import Emit, StageStarted
from patchloop.loop.answers import Review
from patchloop.loop.artifacts import SaveArtifact, convert_to_builtins
from patchloop.loop.hooks import HookRunner, ReviewHook
from patchloop.loop.prompting import PromptRenderer
from patchloop.loop.result import Result
from patchloop.loop.sessions import SessionFactory


@dataclass(frozen=True, kw_only=True)
class Reviewer:
    sessions: SessionFactory
    prompts: PromptRenderer
    hooks: HookRunner
    review_hook: ReviewHook | None
    emit: Emit
    save_artifact: SaveArtifact

    async def review_result(self, result: Result, round_number: int) -> Review:
        session_name = "reviewer" if round_number == 1 else f"reviewer-{round_number}"
        self.emit(StageStarted("review"))
        try:
            if self.review_hook:
                review = await self.hooks.run_review_hook(self.review_hook, result, session_name)
            else:
                review = await self._request_model_review(result, session_name)
        except ModelStuck:
            review = Review(decision="reject", comments=["The reviewer gave no valid decision."])
        self.save_artifact("review.json", convert_to_builtins(review))
        return review

    async def _request_model_review(self, result: Result, session_name: str) -> Review:
        async with self.sessions.open_session(session_name, "strong", read_only=True) as session:
            prompt = self.prompts.render_prompt("review", result=result)
            return (await session.ask(prompt, output=Review)).output
