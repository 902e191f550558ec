"""The common interface of the HTTP APIs of OpenCode 1.x and 2.x, and their shared code."""

import base64
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from patchloop.agent.backends.opencode.schemas import (
    AgentDefinition,
    JsonObject,
    McpConnectionState,
    PermissionRequest,
    PermissionRule,
    PromptRequest,
    ServerEvent,
    ServerSession,
    SessionMessage,
)
from patchloop.agent.prompt import File
from patchloop.agent.proxy.metering import TokenPrice
from patchloop.errors import PatchloopError

MAX_LIST_ITEMS = 100_000
MCP_TIMEOUT_MS = 24 * 3600 * 1000  # patchloop's tools enforce their own timeouts


class ServerEventParser(Protocol):
    """Keeps state between the events of one turn."""

    def parse_event(self, event: JsonObject) -> Iterator[ServerEvent]: ...


class OpenCodeApi(Protocol):
    """The routes of one OpenCode version, bound to one directory on the server."""

    directory: str

    async def validate_directory(self) -> None:
        """Raise if `directory` does not exist on the server."""

    async def list_agents(self) -> list[AgentDefinition]:
        """The default agent comes first."""

    async def get_default_model(self) -> str | None: ...

    async def get_prices(self) -> dict[str, TokenPrice]:
        """The keys have the form `provider/model`."""

    async def create_session(self, title: str, metadata: JsonObject) -> ServerSession: ...

    async def update_session(self, session_id: str, **changes: Any) -> None: ...

    async def set_session_rules(
        self, session: ServerSession, rules: Sequence[PermissionRule]
    ) -> None: ...

    async def get_session(self, session_id: str) -> ServerSession: ...

    async def list_child_sessions(self, session_id: str) -> list[ServerSession]: ...

    async def list_all_sessions(self) -> list[ServerSession]:
        """Return the sessions of all directories, including child sessions."""

    async def delete_session(self, session_id: str) -> None: ...

    async def list_messages(
        self, session_id: str, limit: int = MAX_LIST_ITEMS
    ) -> list[SessionMessage]:
        """Return the last `limit` messages, oldest first."""

    async def is_session_busy(self, session_id: str) -> bool: ...

    async def run_prompt(self, session_id: str, request: PromptRequest) -> None:
        """Send the prompt exactly once, and wait for the turn to end."""

    async def abort_session(self, session_id: str) -> None: ...

    def open_event_stream(self) -> AbstractAsyncContextManager[AsyncIterator[JsonObject]]: ...

    def create_event_parser(self) -> ServerEventParser: ...

    async def list_permission_requests(self) -> list[PermissionRequest]: ...

    async def send_permission_reply(self, request: PermissionRequest, refusal: str | None) -> None:
        """Allow the call once if `refusal` is None. Otherwise reject it with that message."""

    async def list_mcp_servers(self) -> dict[str, McpConnectionState]: ...

    async def add_mcp_server(self, name: str, url: str, token: str) -> None: ...

    async def remove_mcp_server(self, name: str) -> None: ...

    async def release_directory(self) -> None:
        """Free the server's resources for `directory`."""


async def list_descendant_sessions(api: OpenCodeApi, session_id: str) -> list[ServerSession]:
    descendants = await api.list_child_sessions(session_id)
    for descendant in descendants:  # Breadth-first: the list grows during the iteration.
        descendants += await api.list_child_sessions(descendant.id)
    return descendants


def validate_session_id(session_id: str) -> None:
    """Raise unless `session_id` is safe to put in a URL path."""
    if not re.fullmatch(r"ses_\w{1,100}", session_id, re.ASCII):
        raise build_unknown_session_error(session_id)


def build_unknown_session_error(session_id: str) -> PatchloopError:
    return PatchloopError(f"There is no session `{session_id}`. See `agent.sessions()`.")


def build_missing_directory_error(directory: str) -> PatchloopError:
    return PatchloopError(
        f"The OpenCode server has no directory {directory}. "
        "Mount it on the server, and set `path_map` if its path differs there."
    )


def build_data_url(file: File) -> str:
    """Attachments are sent inline, because the server may not share this file system."""
    return f"data:{file.binary_media_type};base64,{base64.b64encode(file.data).decode()}"


def build_remote_mcp_config(url: str, token: str) -> JsonObject:
    headers = {"Authorization": f"Bearer {token}"}
    return {"type": "remote", "url": url, "headers": headers, "oauth": False}
