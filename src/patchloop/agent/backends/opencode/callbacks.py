"""Matches each request that OpenCode sends to the callback endpoint with a running turn."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from patchloop.agent.backends.opencode.models import PLACEHOLDER_MODEL
from patchloop.agent.backends.opencode.options import OpenCodeOptions
from patchloop.agent.backends.opencode.schemas import JsonObject, ToolCallState
from patchloop.agent.backends.opencode.turn import OpenCodeTurn
from patchloop.agent.proxy.command_bridge import (
    EXIT_REFUSED,
    CommandBridge,
    RelayedCommand,
    RelayResult,
    run_in_sandbox,
)
from patchloop.agent.proxy.endpoint import CallbackEndpoint
from patchloop.agent.proxy.model_proxy import ModelProxy, ProxiedModelCall
from patchloop.agent.proxy.tasks import wait_until
from patchloop.agent.proxy.tool_bridge import ToolBridge, execute_tool
from patchloop.agent.tool import AgentToolResult
from patchloop.agent.tracing import start_span
from patchloop.models import names
from patchloop.settings import Settings

_MAX_EVENT_LAG = 10.0  # seconds by which a request may precede the event that announces it
_UNMATCHED_CALL_MESSAGE = "No running turn has made this call."
_SESSION_HEADERS = ("x-opencode-session-id", "x-session-affinity")


class CallbackDispatcher:
    """Runs a tool or a shell command only for a call that a running turn has seen and allowed."""

    def __init__(self, options: OpenCodeOptions, settings: Settings) -> None:
        self.turns: set[OpenCodeTurn] = set()
        self.tool_bridge = ToolBridge(settings, self._handle_tool_call)
        self._model_proxy = ModelProxy(settings, self._authorize_model_call)
        self._callback_url = options.callback_url
        self._settings = settings
        routes = [self.tool_bridge.route]
        if options.starts_server:
            command_bridge = CommandBridge(settings, self._handle_shell_command)
            routes += [self._model_proxy.route, *command_bridge.routes]
        self.endpoint = CallbackEndpoint(routes)

    def start_endpoint(self) -> str:
        """Start the endpoint if necessary, and return the URL at which OpenCode reaches it."""
        if not self._callback_url:
            self.endpoint.start_listening()
            return self.endpoint.loopback_url
        parts = urlsplit(self._callback_url)
        is_loopback = parts.hostname in ("127.0.0.1", "localhost")
        self.endpoint.start_listening("127.0.0.1" if is_loopback else "0.0.0.0", parts.port or 0)
        return f"http://{parts.hostname}:{self.endpoint.port}"

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._model_proxy.aclose)
            stack.push_async_callback(self.tool_bridge.aclose)
            stack.push_async_callback(self.endpoint.aclose)

    async def _authorize_model_call(self, headers: Mapping[str, str]) -> ProxiedModelCall | None:
        session_id = next(filter(None, map(headers.get, _SESSION_HEADERS)), "")
        turn = await self._wait_for_event(
            lambda: next((turn for turn in self.turns if turn.has_session(session_id)), None)
        )
        if turn is None or not await turn.authorize_model_call(session_id):
            return None
        aliases = {PLACEHOLDER_MODEL: names.split_model_name(turn.model)[1]} if turn.model else {}
        return ProxiedModelCall(
            model=turn.model,
            model_aliases=aliases,
            temperature=turn.prompt.temperature,
            max_tokens=turn.prompt.max_tokens,
            retry_count=turn.retry_count,
            on_start=partial(turn.meter.start_call, session_id),
            on_chunk=turn.record_activity,
        )

    async def _handle_shell_command(self, command: RelayedCommand) -> RelayResult:
        def matches_call(turn: OpenCodeTurn, call: ToolCallState) -> bool:
            authorizer = turn.authorizer
            workdir = authorizer.normalize_arguments(call).get("workdir", ".")
            return (
                authorizer.normalize_name(call) == "bash"
                and command.session_id in (None, call.session_id)
                and command.arguments[-1:] == [call.input.get("command")]
                and os.path.realpath(authorizer.config.directory / workdir) == command.cwd
            )

        async def run_call(turn: OpenCodeTurn, call: ToolCallState) -> RelayResult:
            # 1.x requests no permission for a line in which it finds no command, such as `> file`.
            if refusal := await turn.tool_calls.authorize_call(call):
                return RelayResult(EXIT_REFUSED, refusal)
            sandbox = await turn.authorizer.config.get_sandbox()
            command_line = turn.authorizer.build_command_line(call)
            return await run_in_sandbox(sandbox, command_line, self._settings.command_timeout)

        result = await self._run_matching_call(matches_call, run_call)
        return result or RelayResult(EXIT_REFUSED, _UNMATCHED_CALL_MESSAGE)

    async def _handle_tool_call(
        self, server_name: str, tool_name: str, arguments: JsonObject
    ) -> AgentToolResult:
        name = f"{server_name}_{tool_name}"

        def matches_call(turn: OpenCodeTurn, call: ToolCallState) -> bool:
            return (
                call.name == name
                and name in turn.authorizer.bridged_tools
                and _drop_null_values(call.input) == _drop_null_values(arguments)
            )

        async def run_call(turn: OpenCodeTurn, call: ToolCallState) -> AgentToolResult:
            if refusal := await turn.tool_calls.authorize_call(call):
                return AgentToolResult(refusal, failed=True)
            return await execute_tool(turn.authorizer.bridged_tools[name], call.input)

        result = await self._run_matching_call(matches_call, run_call)
        return result or AgentToolResult(_UNMATCHED_CALL_MESSAGE, failed=True)

    async def _run_matching_call[T](
        self,
        matches_call: Callable[[OpenCodeTurn, ToolCallState], bool],
        run_call: Callable[[OpenCodeTurn, ToolCallState], Coroutine[Any, Any, T]],
    ) -> T | None:
        """A request carries no call id, so match it by content. Return None without a match."""

        def claim_matching_call() -> tuple[OpenCodeTurn, ToolCallState] | None:
            candidates = [
                (turn, call)
                for turn in self.turns
                for call in turn.tool_calls.list_unclaimed_calls()
                if matches_call(turn, call)
            ]
            if not candidates:
                return None
            # Among identical calls, prefer one that has already been allowed.
            turn, call = max(candidates, key=lambda pair: pair[0].tool_calls.is_allowed(pair[1]))
            turn.tool_calls.claim_call(call)
            return turn, call

        if (claimed := await self._wait_for_event(claim_matching_call)) is None:
            return None
        turn, call = claimed
        try:
            with start_span("execute_tool", turn.authorizer.normalize_name(call)):
                return await turn.tool_calls.start_task(run_call(turn, call))
        except Exception as error:
            # Such an error, a missing sandbox for example, is for the user. The model must not
            # see a result, so wait until the aborted turn closes the connection.
            turn.set_failure(error)
            await asyncio.sleep(_MAX_EVENT_LAG)
            return None

    async def _wait_for_event[T](self, condition: Callable[[], T | None]) -> T | None:
        return await wait_until(condition, _MAX_EVENT_LAG) if self.turns else None


def _drop_null_values(arguments: JsonObject) -> JsonObject:
    return {key: value for key, value in arguments.items() if value is not None}
