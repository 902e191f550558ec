"""The permission check for every tool call: first the policy, then the user's handlers."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from patchloop.agent.policy import Decision, Policy
from patchloop.events import Action, Emit, Permission

type OnAsk = Callable[[Action], bool | Awaitable[bool]]
type BeforeTool = Callable[[Action], bool | Awaitable[bool | None] | None]


async def await_if_needed[T](value: T | Awaitable[T]) -> T:
    """Resolve the return value of a user's function, which may be sync or async."""
    return await value if inspect.isawaitable(value) else value


async def call_user_function[T](function: Callable[[], T | Awaitable[T]]) -> T:
    """Call `function`. A sync one runs in a thread, since it may block or use `patchloop.sync`."""
    return await await_if_needed(
        function() if inspect.iscoroutinefunction(function) else await asyncio.to_thread(function)
    )


@dataclass(frozen=True)
class PermissionChecker:
    policy: Policy
    on_ask: OnAsk | None = None
    before_tool: BeforeTool | None = None
    read_only: bool = False

    def may_allow_tool(self, tool: str) -> bool:
        """Return whether any call of `tool` (`edit`, `bash` or `webfetch`) could be allowed."""
        if self.read_only and tool in ("edit", "bash"):
            return False
        return self.policy.may_allow_tool(tool, has_ask_handler=self.on_ask is not None)

    def may_allow_action(self, action: Action) -> bool:
        """Return whether `action` could be allowed, without calling a handler."""
        decision = self._decide_action(action)
        return decision == "allow" or (decision == "ask" and self.on_ask is not None)

    async def check_permission(self, action: Action, emit: Emit) -> str | None:
        """Return None if `action` may run, or else the refusal message for the model."""
        decision = self._decide_action(action)
        is_allowed = decision == "allow"
        if decision == "ask" and self.on_ask:
            is_allowed = await await_if_needed(self.on_ask(action)) in (True, "allow")
        is_allowed = is_allowed and await self.run_before_tool_hook(action)
        if decision != "allow" or not is_allowed:
            emit(Permission(action, is_allowed))
        if is_allowed:
            return None
        reason = "denied by the policy" if decision == "deny" else "refused: it is not permitted"
        return f"This {action.tool} call was {reason}. Do not try it again or work around it."

    async def run_before_tool_hook(self, action: Action) -> bool:
        """Return False only if the `before_tool` hook returns False."""
        return not self.before_tool or await await_if_needed(self.before_tool(action)) is not False

    def _decide_action(self, action: Action) -> Decision:
        if self.read_only and action.tool != "webfetch" and action.risk != "read":
            return "allow" if action.tool == "read" else "deny"
        return self.policy.decide(action)
