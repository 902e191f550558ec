"""The HTTP API of OpenCode 1.x."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Literal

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
    SessionErrorReported,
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


class OpenCodeApiV1:
    def __init__(self, client: OpenCodeClient, directory: str) -> None:
        self.directory = directory
        self._client = client
        self._send_request = partial(client.send_request, directory=directory)

    async def validate_directory(self) -> None:
        with translate_status(500, build_missing_directory_error(self.directory)):
            await self._send_request("GET", "/file?path=.")

    async def list_agents(self) -> list[AgentDefinition]:
        return [
            AgentDefinition(agent["name"], agent["mode"] != "subagent", _parse_rules(agent))
            for agent in await self._send_request("GET", "/agent")
            if not agent.get("hidden")
        ]

    async def get_default_model(self) -> str | None:
        if model := (await self._send_request("GET", "/config")).get("model"):
            return str(model)
        defaults = (await self._send_request("GET", "/config/providers"))["default"]
        return next((f"{provider}/{model}" for provider, model in defaults.items()), None)

    async def get_prices(self) -> dict[str, TokenPrice]:
        return {
            f"{provider['id']}/{name}": TokenPrice(model["cost"]["input"], model["cost"]["output"])
            for provider in (await self._send_request("GET", "/config/providers"))["providers"]
            for name, model in provider["models"].items()
        }

    async def create_session(self, title: str, metadata: JsonObject) -> ServerSession:
        body = {"title": title, "metadata": metadata}
        return _parse_session(await self._send_request("POST", "/session", body))

    async def update_session(self, session_id: str, **changes: Any) -> None:
        await self._send_request("PATCH", f"/session/{session_id}", changes)

    async def set_session_rules(
        self, session: ServerSession, rules: Sequence[PermissionRule]
    ) -> None:
        if list(session.rules[-len(rules) :]) != list(rules):  # This route appends to the rules.
            serialized_rules = [
                {"permission": permission, "pattern": pattern, "action": effect}
                for permission, pattern, effect in rules
            ]
            await self.update_session(session.id, permission=serialized_rules)

    async def get_session(self, session_id: str) -> ServerSession:
        validate_session_id(session_id)
        with translate_status(404, build_unknown_session_error(session_id)):
            return _parse_session(await self._send_request("GET", f"/session/{session_id}"))

    async def list_child_sessions(self, session_id: str) -> list[ServerSession]:
        sessions = await self._send_request("GET", f"/session/{session_id}/children")
        return [_parse_session(session) for session in sessions]

    async def list_all_sessions(self) -> list[ServerSession]:
        sessions = await self._send_request("GET", "/experimental/session", limit=MAX_LIST_ITEMS)
        return [_parse_session(session) for session in sessions]

    async def delete_session(self, session_id: str) -> None:
        await self.abort_session(session_id)  # Deleting alone leaves a command running.
        await self._send_request("DELETE", f"/session/{session_id}")

    async def list_messages(
        self, session_id: str, limit: int = MAX_LIST_ITEMS
    ) -> list[SessionMessage]:
        messages = await self._send_request("GET", f"/session/{session_id}/message", limit=limit)
        return [_parse_message(message) for message in messages]

    async def is_session_busy(self, session_id: str) -> bool:
        return session_id in await self._send_request("GET", "/session/status")

    async def run_prompt(self, session_id: str, request: PromptRequest) -> None:
        file_parts = [
            {
                "type": "file",
                "mime": file.binary_media_type,
                "filename": file.name,
                "url": build_data_url(file),
            }
            for file in request.media
        ]
        body: JsonObject = {
            "parts": [{"type": "text", "text": request.text}, *file_parts],
            "agent": request.agent_name,
            "system": request.system_prompt,
        }
        if request.model:
            provider, _, name = request.model.partition("/")
            body["model"] = {"providerID": provider, "modelID": name}
        await self._send_request("POST", f"/session/{session_id}/message", body, timeout=None)

    async def abort_session(self, session_id: str) -> None:
        await self._send_request("POST", f"/session/{session_id}/abort")

    def open_event_stream(self) -> AbstractAsyncContextManager[AsyncIterator[JsonObject]]:
        return self._client.open_event_stream("/event", self.directory)

    def create_event_parser(self) -> ServerEventParser:
        return _EventParserV1()

    async def list_permission_requests(self) -> list[PermissionRequest]:
        requests = await self._send_request("GET", "/permission")
        return [_parse_permission_request(request) for request in requests]

    async def send_permission_reply(self, request: PermissionRequest, refusal: str | None) -> None:
        body = {"reply": "reject" if refusal else "once", "message": refusal}
        with translate_status(404, None):  # The request is no longer pending.
            await self._send_request("POST", f"/permission/{request.id}/reply", body)

    async def list_mcp_servers(self) -> dict[str, McpConnectionState]:
        states = await self._send_request("GET", "/mcp")
        return {name: parse_mcp_state(state) for name, state in states.items()}

    async def add_mcp_server(self, name: str, url: str, token: str) -> None:
        config = build_remote_mcp_config(url, token) | {"timeout": MCP_TIMEOUT_MS}
        await self._send_request("POST", "/mcp", {"name": name, "config": config})

    async def remove_mcp_server(self, name: str) -> None:
        await self._send_request("POST", f"/mcp/{name}/disconnect")

    async def release_directory(self) -> None:
        await self._send_request("POST", "/instance/dispose")


class _EventParserV1:
    def __init__(self) -> None:
        # A delta does not say whether it is text or reasoning; its part's first event does.
        self._kind_by_part_id: dict[str, Literal["text", "reasoning"]] = {}
        self._model_by_message_id: dict[str, str | None] = {}

    def parse_event(self, event: JsonObject) -> Iterator[ServerEvent]:
        data = event.get("properties") or {}
        session_id = data.get("sessionID", "")
        match event.get("type"):
            case "message.part.delta" if kind := self._kind_by_part_id.get(data["partID"]):
                yield OutputDelta(session_id, data["messageID"], data["delta"], kind)
            case "message.updated" if data["info"]["role"] == "assistant":
                self._model_by_message_id[data["info"]["id"]] = parse_model_name(data["info"])
            case "message.part.updated":
                yield from self._parse_part(data["part"])
            case "permission.asked":
                yield _parse_permission_request(data)
            case "session.created" if data["info"].get("parentID"):
                yield ChildSessionCreated(data["info"]["parentID"], data["info"]["id"])
            case "session.status" if data["status"]["type"] == "retry":
                status = data["status"]
                cause = format_error_cause(status["message"])
                retry_at = status.get("next", 0) / 1000
                yield RetryScheduled(session_id, status["attempt"], cause, retry_at)
            case "session.error" if data.get("error"):
                yield SessionErrorReported(session_id, _format_error(data["error"]))
            case "session.idle":
                yield SessionIdle(session_id)

    def _parse_part(self, part: JsonObject) -> Iterator[ServerEvent]:
        if part["type"] in ("text", "reasoning"):
            self._kind_by_part_id[part["id"]] = part["type"]
        elif part["type"] == "step-finish":
            yield StepFinished(
                part["sessionID"],
                part["messageID"],
                self._model_by_message_id.get(part["messageID"]),
                parse_usage(part),
                has_next_step=part["reason"] == "tool-calls",
            )
        else:
            yield from _parse_tool_calls([part])


def _parse_tool_calls(parts: Sequence[JsonObject]) -> Iterator[ToolCallState]:
    for part in parts:
        if part["type"] != "tool" or (state := part["state"])["status"] == "pending":
            continue
        name, arguments = part["tool"], state.get("input") or {}
        failed = state["status"] == "error" or state.get("metadata", {}).get("exit", 0) != 0
        if name == "invalid":  # 1.x's placeholder for a call of a tool that was not offered
            name, arguments, failed = arguments.get("tool", name), {}, True
        output = state.get("output", state.get("error"))
        yield ToolCallState(
            part["sessionID"], part["messageID"], part["callID"], name, arguments, output, failed
        )


def _parse_message(message: JsonObject) -> SessionMessage:
    info, parts = message["info"], message["parts"]
    text = "".join(
        part["text"] for part in parts if part["type"] == "text" and not part.get("synthetic")
    )
    if info["role"] == "user":
        return SessionMessage(info["id"], "user" if text else "other", text)
    error, finish_reason = info.get("error"), info.get("finish")
    step = StepFinished(info["sessionID"], info["id"], parse_model_name(info), parse_usage(info))
    return SessionMessage(
        id=info["id"],
        role="other" if info.get("summary") and not error else "assistant",
        text=text,
        tool_calls=list(_parse_tool_calls(parts)),
        step=step if finish_reason else None,
        finish_reason=finish_reason,
        error=error and _format_error(error),
        is_aborted=bool(error) and error["name"] == "MessageAbortedError",
        ends_turn=finish_reason == "stop" and not any(part["type"] == "tool" for part in parts),
    )


def _format_error(error: JsonObject) -> str:
    data = error.get("data") or {}
    return format_error_cause(data.get("message") or error["name"], data.get("statusCode"))


def _parse_permission_request(data: JsonObject) -> PermissionRequest:
    tool = data.get("tool") or {}
    return PermissionRequest(
        data["sessionID"], tool.get("messageID", ""), tool.get("callID", ""), data["id"]
    )


def _parse_rules(agent_or_session: JsonObject) -> list[PermissionRule]:
    return [
        PermissionRule(rule["permission"], rule["pattern"], rule["action"])
        for rule in agent_or_session.get("permission") or ()
    ]


def _parse_session(session: JsonObject) -> ServerSession:
    return parse_session(session, session["directory"], _parse_rules(session))
