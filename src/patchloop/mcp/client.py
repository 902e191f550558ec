"""The client for one MCP server. Any task may use or close it."""

import asyncio
import inspect
import json
from collections.abc import Callable, Generator
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Self

from patchloop.errors import PatchloopError
from patchloop.events import Risk
from patchloop.mcp.errors import McpError, ToolError
from patchloop.mcp.names import ToolNameMapper, sanitize_name
from patchloop.mcp.registry import Signal
from patchloop.mcp.results import McpToolResult, parse_tool_result
from patchloop.mcp.server import MAX_MESSAGE_BYTES, McpServer
from patchloop.mcp.tool import McpProgress, McpTool, ProgressHandler

if TYPE_CHECKING:
    import mcp

    from patchloop.mcp.connection import McpConnection

EXTRA_PAGES = 16  # a tool list may have up to `max_tools` + `EXTRA_PAGES` pages


def connect(
    server: McpServer,
    *,
    prefix: str | None = None,
    mapper: Callable[[str], str] = sanitize_name,
    max_tools: int | None = None,
    client_name: str = "patchloop",
    client_version: str | None = None,
    on_progress: ProgressHandler | None = None,
    **sdk_options: Any,
) -> McpClient:
    """Use the result with `async with`, or await it and call `aclose` later.

    `sdk_options` are arguments of `mcp.Client`: `sampling_callback`, `elicitation_callback`,
    `logging_callback`, `message_handler`, `auth`, `mode` and so on.
    """
    from patchloop.mcp.connection import McpConnection  # imports `mcp`, which is slow

    if max_tools is not None and max_tools < 1:
        raise PatchloopError("`max_tools` must be above 0.")
    client_version = client_version or version("patchloop")
    connection = McpConnection(server, client_name, client_version, sdk_options)
    name_mapper = ToolNameMapper(prefix, mapper)
    return McpClient(connection, name_mapper, max_tools or server.max_tools, on_progress)


class McpClient:
    """Created by `connect`. `changed` is set when the server reports a change to its tools."""

    def __init__(
        self,
        connection: McpConnection,
        name_mapper: ToolNameMapper,
        max_tools: int,
        on_progress: ProgressHandler | None,
    ) -> None:
        self.server = connection.server
        self.risk: Risk = self.server.risk
        self.changed: Signal = connection.tools_changed
        self._connection = connection
        self._name_mapper = name_mapper
        self._max_tools = max_tools
        self._on_progress = on_progress

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        await self._connection.open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connection, and wait until a local server's processes have exited."""
        await self._connection.aclose()

    @property
    def connected(self) -> bool:
        return self._connection.is_open

    @property
    def unreachable(self) -> bool:
        """Whether the last request could not connect to a remote server. The next one retries."""
        return self._connection.is_unreachable

    @property
    def failure(self) -> McpError | None:
        """The error that ended the connection. None if it is open, or if `aclose` closed it."""
        return self._connection.failure

    @property
    def session(self) -> mcp.Client:
        """The SDK's client, for prompts, resources and completions. Do not close it."""
        return self._connection.get_session()

    async def tools(self) -> tuple[McpTool, ...]:
        """Fetch every page of the tool list. An error raises: the list is never partial."""
        tools: dict[str, McpTool] = {}
        for definition in await self._fetch_tool_definitions():
            if not self.server.includes_tool(definition.name):
                continue
            tool = self._build_tool(definition)
            if (existing := tools.setdefault(tool.name, tool)) is not tool:
                raise self._connection.build_error(
                    f"has two tools, {existing.remote_name!r} and {tool.remote_name!r}, that both "
                    f"map to `{tool.name}`. Pass a `mapper` that gives them distinct names."
                )
        return tuple(tools.values())

    async def _fetch_tool_definitions(self) -> list[mcp.Tool]:
        session = self.session
        definitions: list[mcp.Tool] = []
        seen_cursors: set[str] = set()
        cursor, total_bytes = None, 0
        try:
            async with asyncio.timeout(self.server.connect_timeout):
                while True:
                    page = await session.list_tools(cursor=cursor, cache_mode="refresh")
                    definitions += page.tools
                    total_bytes += len(page.model_dump_json())
                    cursor = page.next_cursor
                    if len(definitions) > self._max_tools:
                        raise self._connection.build_error(
                            f"lists more than {self._max_tools} tools. Increase `max_tools`."
                        )
                    if total_bytes > MAX_MESSAGE_BYTES:
                        raise self._connection.build_error(
                            f"lists over {MAX_MESSAGE_BYTES:,} bytes of tools."
                        )
                    if not cursor:
                        return definitions
                    if cursor in seen_cursors or len(seen_cursors) > self._max_tools + EXTRA_PAGES:
                        raise self._connection.build_error(
                            "has a tool list that never ends: every page has a `nextCursor`."
                        )
                    seen_cursors.add(cursor)
        except Exception as error:
            if self._connection.is_tools_unsupported_error(error):
                return []
            raise self._connection.translate_error("did not list its tools", error) from None

    def _build_tool(self, definition: mcp.Tool) -> McpTool:
        if not definition.name:
            raise self._connection.build_error("lists a tool with no name.")
        try:
            name = self._name_mapper.map_name(definition.name)
        except Exception as error:  # the user's `mapper` may raise anything
            raise self._connection.build_error(
                f"has a tool {definition.name!r} whose name cannot be mapped: {error}."
            ) from error
        return McpTool(
            name=name,
            remote_name=definition.name,
            description=definition.description or "",
            schema_json=json.dumps(definition.input_schema),
            send=self._call_tool,
            parallel=self.server.allows_parallel_calls(definition.name),
        )

    async def _call_tool(
        self,
        remote_name: str,
        arguments: dict[str, Any],
        timeout: float | None,
        on_progress: ProgressHandler | None,
    ) -> McpToolResult:
        handlers = [handler for handler in (on_progress, self._on_progress) if handler]
        callback = partial(_dispatch_progress, handlers, remote_name) if handlers else None
        try:
            response = await self.session.call_tool(remote_name, arguments, timeout, callback)
            result = parse_tool_result(response)
        except Exception as error:
            raise self._connection.translate_error(f"failed in `{remote_name}`", error) from None
        if response.is_error:
            reason = self.server.redact_secrets(result.text) or "It gave no reason."
            raise ToolError(remote_name, reason)
        return result


async def _dispatch_progress(
    handlers: list[ProgressHandler],
    remote_name: str,
    progress: float,
    total: float | None,
    message: str | None,
) -> None:
    for handler in handlers:
        result = handler(McpProgress(remote_name, progress, total, message))
        if inspect.isawaitable(result):
            await result
