"""The HTTP API of OpenCode 2.x."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any

from patchloop.agent.backends.opencode.api import (
    MAX_LIST_ITEMS,
    MCP_TIMEOUT_MS,
    ServerEventParser,
    build_data_url,
    build_missing_directory_error,
    build_remote_mcp_config,
    build_unknown_session_error,
    validate_session_id,
)
from patchloop.agent.backends.opencode.client import OpenCodeClient, translate_status
from patchloop.agent.backends.opencode.schemas import (
    AgentDefinition,
    ChildSessionCreated,
    JsonObject,
    McpConnectionState,
    OutputDelta,
    PermissionRequest,
    PermissionRule,
    PromptRequest,
    RetryScheduled,
    ServerEvent,
    ServerSession,
    SessionIdle,
    SessionMessage,
    StepFinished,
    ToolCallState,
    format_error_cause,
    parse_mcp_state,
    parse_model_name,
    parse_session,
    parse_usage,
)
from patchloop.agent.proxy.metering import TokenPrice

_PAGE_SIZE = 200
_DIRECTORY_OPEN_RETRIES = 10
# 2.x accepts a rule with a permission name of 1.x, but that rule matches nothing.
_V2_PERMISSION_NAMES = {"bash": "shell", "task": "subagent"}
_V1_PERMISSION_NAMES = {v2_name: v1_name for v1_name, v2_name in _V2_PERMISSION_NAMES.items()}


class OpenCodeApiV2:
    def __init__(self, client: OpenCodeClient, directory: str) -> None:
        self.directory = directory
        self._client = client

    async def validate_directory(self) -> None:
        with translate_status(404, build_missing_directory_error(self.directory)):
            await self._send_request("GET", "location")

    async def list_agents(self) -> list[AgentDefinition]:
        agents = None
        for _ in range(_DIRECTORY_OPEN_RETRIES):
            with translate_status(503, None):  # The server is still opening the directory.
                agents = await self._send_request("GET", "agent")
                break
            await asyncio.sleep(0.5)
        return [
            AgentDefinition(agent["id"], agent["mode"] != "subagent", _parse_rules(agent))
            for agent in agents or await self._send_request("GET", "agent")
            if not agent.get("hidden")
        ]

    async def get_default_model(self) -> str | None:
        model = await self._send_request("GET", "model/default")
        return f"{model['providerID']}/{model['id']}" if model else None

    async def get_prices(self) -> dict[str, TokenPrice]:
        return {
            f"{model['providerID']}/{model['id']}": TokenPrice(tier["input"], tier["output"])
            for model in await self._send_request("GET", "model")
            for tier in model["cost"][:1]
        }

    async def create_session(self, title: str, metadata: JsonObject) -> ServerSession:
        body = {"title": title, "metadata": metadata, "location": {"directory": self.directory}}
        return _parse_session(await self._send_request("POST", "session", body))

    async def update_session(self, session_id: str, **changes: Any) -> None:
        await self._send_request("PATCH", f"session/{session_id}", changes)

    async def set_session_rules(
        self, session: ServerSession, rules: Sequence[PermissionRule]
    ) -> None:
        if list(session.rules) != list(rules):
            serialized_rules = [
                {
                    "action": _V2_PERMISSION_NAMES.get(name, name),
                    "resource": pattern,
                    "effect": effect,
                }
                for name, pattern, effect in rules
            ]
            await self.update_session(session.id, permissions=serialized_rules)

    async def get_session(self, session_id: str) -> ServerSession:
        validate_session_id(session_id)
        with translate_status(404, build_unknown_session_error(session_id)):
            return _parse_session(await self._send_request("GET", f"session/{session_id}"))

    async def list_child_sessions(self, session_id: str) -> list[ServerSession]:
        sessions = await self._fetch_pages("session", MAX_LIST_ITEMS, parentID=session_id)
        return [_parse_session(session) for session in sessions]

    async def list_all_sessions(self) -> list[ServerSession]:
        sessions = await self._fetch_pages("session", MAX_LIST_ITEMS)
        return [_parse_session(session) for session in sessions]

    async def delete_session(self, session_id: str) -> None:
        await self._send_request("DELETE", f"session/{session_id}")

    async def list_messages(
        self, session_id: str, limit: int = MAX_LIST_ITEMS
    ) -> list[SessionMessage]:
        newest_first = await self._fetch_pages(f"session/{session_id}/message", limit)
        return [_parse_message(session_id, message) for message in reversed(newest_first)]

    async def is_session_busy(self, session_id: str) -> bool:
        return session_id in await self._send_request("GET", "session/active")

    async def run_prompt(self, session_id: str, request: PromptRequest) -> None:
        # The prompt route ignores a model, an agent and a system prompt, so they are set first.
        session, path = await self.get_session(session_id), f"session/{session_id}"
        if request.model and request.model != session.model:
            provider, _, name = request.model.partition("/")
            model = {"providerID": provider, "id": name}
            await self._send_request("POST", f"{path}/model", {"model": model})
        if request.agent_name != session.agent_name:
            await self._send_request("POST", f"{path}/agent", {"agent": request.agent_name})
        if request.system_prompt:
            entry_path = f"experimental/{path}/instructions/entries/patchloop"
            await self._send_request("PUT", entry_path, {"value": request.system_prompt})
        files = [{"uri": build_data_url(file), "name": file.name} for file in request.media]
        body = {"text": request.text, "files": files or None}
        await self._send_request("POST", f"{path}/prompt", body)
        await self._send_request("POST", f"experimental/{path}/wait", timeout=None)

    async def abort_session(self, session_id: str) -> None:
        await self._send_request("POST", f"session/{session_id}/interrupt")

    def open_event_stream(self) -> AbstractAsyncContextManager[AsyncIterator[JsonObject]]:
        return self._client.open_event_stream("/api/event", self.directory)

    def create_event_parser(self) -> ServerEventParser:
        return _EventParserV2()

    async def list_permission_requests(self) -> list[PermissionRequest]:
        requests = await self._send_request("GET", "permission/request")
        return [_parse_permission_request(request) for request in requests]

    async def send_permission_reply(self, request: PermissionRequest, refusal: str | None) -> None:
        path = f"session/{request.session_id}/permission/{request.id}/reply"
        body = {"decision": "reject" if refusal else "once", "message": refusal}
        with translate_status(404, None):  # The request is no longer pending.
            await self._send_request("POST", path, body)

    async def list_mcp_servers(self) -> dict[str, McpConnectionState]:
        servers = await self._send_request("GET", "mcp")
        return {server["name"]: parse_mcp_state(server["status"]) for server in servers}

    async def add_mcp_server(self, name: str, url: str, token: str) -> None:
        options = {"codemode": False, "timeout": {"execution": MCP_TIMEOUT_MS}}
        config = build_remote_mcp_config(url, token) | options
        await self._send_request("PUT", f"experimental/mcp/{name}", {"config": config})

    async def remove_mcp_server(self, name: str) -> None:
        await self._send_request("DELETE", f"experimental/mcp/{name}")

    async def release_directory(self) -> None:
        await self._send_request("DELETE", "debug/location")

    async def _send_request(
        self, method: str, path: str, body: JsonObject | None = None, **options: Any
    ) -> Any:
        """Return the `data` field of the response."""
        response = await self._client.send_request(
            method, f"/api/{path}", body, directory=self.directory, **options
        )
        return response and response.get("data")

    async def _fetch_pages(self, path: str, limit: int, **query: Any) -> list[JsonObject]:
        items: list[JsonObject] = []
        while (page_size := min(_PAGE_SIZE, limit - len(items))) > 0:
            page = await self._client.send_request("GET", f"/api/{path}", limit=page_size, **query)
            items += page["data"]
            if len(page["data"]) < page_size or not page["cursor"].get("next"):
                break
            query = {"cursor": page["cursor"]["next"]}
        return items


class _EventParserV2:
    def __init__(self) -> None:
        # The name, the input and the output of a call arrive in separate events.
        self._running_calls: dict[tuple[str, str], ToolCallState] = {}
        self._model_by_message_id: dict[str, str | None] = {}

    def parse_event(self, event: JsonObject) -> Iterator[ServerEvent]:
        data = event.get("data") or {}
        session_id, message_id = data.get("sessionID", ""), data.get("assistantMessageID", "")
        call_key = message_id, data.get("id", "")
        match event.get("type", "").removeprefix("session."):
            case "text.delta":
                yield OutputDelta(session_id, message_id, data["delta"], "text")
            case "reasoning.delta":
                yield OutputDelta(session_id, message_id, data["delta"], "reasoning")
            case "tool.input.delta":
                yield OutputDelta(session_id, message_id, data["delta"], "arguments")
            case "tool.input.started":
                self._running_calls[call_key] = ToolCallState(
                    session_id, *call_key, data["name"], {}
                )
            case "tool.called" if call := self._running_calls.get(call_key):
                self._running_calls[call_key] = replace(call, input=data["input"])
                yield self._running_calls[call_key]
            case "tool.success" | "tool.failed" if call_key in self._running_calls:
                yield _add_call_result(self._running_calls.pop(call_key), data)
            case "step.started":
                self._model_by_message_id[message_id] = parse_model_name(data["model"])
            case "step.ended":
                model = self._model_by_message_id.pop(message_id, None)
                has_next_step = data["finish"] == "tool-calls"
                yield StepFinished(session_id, message_id, model, parse_usage(data), has_next_step)
            case "permission.asked":
                yield _parse_permission_request(data)
            case "created" if data.get("parentID"):
                yield ChildSessionCreated(data["parentID"], session_id)
            case "retry.scheduled":
                cause, retry_at = _format_error(data["error"]), data.get("at", 0) / 1000
                yield RetryScheduled(session_id, data["attempt"] - 1, cause, retry_at)
            case "execution.succeeded" | "execution.failed" | "execution.interrupted":
                yield SessionIdle(session_id)


def _add_call_result(call: ToolCallState, state: JsonObject) -> ToolCallState:
    if error := state.get("error"):
        return replace(call, output=error["message"], failed=True)
    text = "\n".join(part["text"] for part in state["content"] if part["type"] == "text")
    return replace(call, output=text, failed=(state.get("metadata") or {}).get("exit", 0) != 0)


def _parse_message(session_id: str, message: JsonObject) -> SessionMessage:
    message_id, parts = message["id"], message.get("content") or ()
    if message["type"] == "user":
        return SessionMessage(message_id, "user", message["text"])
    tool_calls = []
    for part in parts:
        if part["type"] == "tool" and isinstance((state := part["state"]).get("input"), dict):
            call = ToolCallState(session_id, message_id, part["id"], part["name"], state["input"])
            is_finished = state["status"] in ("completed", "error")
            tool_calls.append(_add_call_result(call, state) if is_finished else call)
    model, outcome = parse_model_name(message.get("model")), message.get("outcome")
    step = StepFinished(session_id, message_id, model, parse_usage(message))
    return SessionMessage(
        id=message_id,
        role="assistant" if message["type"] == "assistant" else "other",
        text="".join(part["text"] for part in parts if part["type"] == "text"),
        tool_calls=tool_calls,
        step=step if "tokens" in message else None,
        finish_reason=message.get("finish"),
        error=_format_error(message["error"]) if outcome == "failed" else None,
        is_aborted=outcome == "interrupted",
        ends_turn=outcome is not None,
    )


def _format_error(error: JsonObject) -> str:
    return format_error_cause(error.get("message") or error["type"], error.get("status"))


def _parse_permission_request(data: JsonObject) -> PermissionRequest:
    source = data.get("source") or {}
    return PermissionRequest(
        data["sessionID"], source.get("messageID", ""), source.get("id", ""), data["id"]
    )


def _parse_rules(agent_or_session: JsonObject) -> list[PermissionRule]:
    return [
        PermissionRule(
            _V1_PERMISSION_NAMES.get(rule["action"], rule["action"]),
            rule["resource"],
            rule["effect"],
        )
        for rule in agent_or_session.get("permissions") or ()
    ]


def _parse_session(session: JsonObject) -> ServerSession:
    return parse_session(session, session["location"]["directory"], _parse_rules(session))
