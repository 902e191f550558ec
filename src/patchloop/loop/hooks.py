"""Run the caller's `review` and `pr` hooks. Each is a function or the name of an MCP tool."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from patchloop.agent.permissions import PermissionChecker, call_user_function
from patchloop.errors import PatchloopError
from patchloop.events import Action
from patchloop.loop.answers import Review
from patchloop.loop.description import render_description
from patchloop.loop.prompting import PromptRenderer
from patchloop.loop.result import Result
from patchloop.loop.sessions import SessionFactory
from patchloop.mcp import Toolbox

type ReviewHook = Callable[[Result], Review | bool | Awaitable[Review | bool]] | str
type PublishHook = Callable[[Result], object] | str


@dataclass(frozen=True, kw_only=True)
class HookRunner:
    mcp: Toolbox
    permission_checker: PermissionChecker
    sessions: SessionFactory
    prompts: PromptRenderer

    async def run_review_hook(self, hook: ReviewHook, result: Result, session_name: str) -> Review:
        if isinstance(hook, str):
            output = await self._call_tool(hook, result, session_name)
            return _parse_review(output) or await self._interpret_review(output, session_name)
        review = await call_user_function(partial(hook, result))
        if not isinstance(review, Review | bool):
            raise PatchloopError(f"`review` returned {review!r}. Return a Review or a bool.")
        return review if isinstance(review, Review) else Review.of(review)

    async def run_publish_hook(self, hook: PublishHook, result: Result) -> object:
        if isinstance(hook, str):
            return await self._call_tool(hook, result, "publisher")
        return await call_user_function(partial(hook, result))

    async def _interpret_review(self, tool_output: str, session_name: str) -> Review:
        """Have the model convert free-form output to a `Review`."""
        name = f"{session_name}-reader"
        async with self.sessions.open_session(name, "strong", tools_enabled=False) as session:
            prompt = self.prompts.render_prompt("tool_review", text=tool_output)
            return (await session.ask(prompt, output=Review)).output

    async def _call_tool(self, tool_name: str, result: Result, session_name: str) -> str:
        """Fill well-known arguments from `result`. The model provides other required ones."""
        entry = await self.mcp.find_tool(tool_name)
        schema = entry.tool.parameters
        arguments = {
            name: value
            for name, value in _build_known_arguments(result).items()
            if name in schema.get("properties", {})
        }
        if set(schema.get("required", ())) - arguments.keys():
            prompt = self.prompts.render_prompt(
                "tool_arguments", tool=entry.tool, known=list(arguments)
            )
            name = f"{session_name}-arguments"
            async with self.sessions.open_session(name, "strong", tools_enabled=False) as session:
                reply = await session.ask(
                    prompt, context=_get_change_text(result), output=dict[str, Any]
                )
            arguments = reply.output | arguments
        await self._require_permission(Action("mcp", entry.qualified_name, arguments, entry.risk))
        return (await self.mcp.call(entry, arguments)).text

    async def _require_permission(self, action: Action) -> None:
        """Naming a tool as a hook permits it, unless the policy or `before_tool` denies it."""
        checker = self.permission_checker
        is_denied = checker.policy.decide(action) == "deny"
        if is_denied or not await checker.run_before_tool_hook(action):
            raise PatchloopError(f"{action} is denied. Allow it, or name another tool.")


def _parse_review(tool_output: str) -> Review | None:
    """Accept a JSON object with `decision` or with a boolean `approved`."""
    with suppress(ValueError, KeyError, TypeError):
        fields = json.loads(tool_output)
        if "decision" in fields:
            return Review.model_validate(fields)
        if isinstance(fields["approved"], bool):
            feedback = fields.get("feedback") or fields.get("comments") or ""
            return Review.of(fields["approved"], feedback, fields.get("score"))
    return None


def _build_known_arguments(result: Result) -> dict[str, object]:
    return {
        **dict.fromkeys(["diff", "patch", "code"], _get_change_text(result)),
        **dict.fromkeys(["body", "description"], render_description(result)),
        "implementation": "\n\n".join(filter(None, [result.implementation, result.diff])),
        "title": result.task.title,
        "task": result.task.text,
        "draft": True,
    }


def _get_change_text(result: Result) -> str:
    return result.diff or result.implementation
