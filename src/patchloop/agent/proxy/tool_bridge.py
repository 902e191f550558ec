"""Serves patchloop's tools to an external agent as MCP servers, over streamable HTTP."""

import asyncio
import base64
import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from patchloop.agent.proxy.endpoint import MAX_BODY_BYTES
from patchloop.agent.proxy.tasks import cancel_tasks
from patchloop.agent.structured_output import format_validation_error
from patchloop.agent.tool import AgentTool, AgentToolResult
from patchloop.settings import Settings

# Importing `mcp` takes about half a second, so it is deferred until a server is published.
if TYPE_CHECKING:
    from mcp import types
    from mcp.server.context import ServerRequestContext
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

# Takes the server name, the tool name and the arguments. It must check the permission.
type ToolCallHandler = Callable[[str, str, dict[str, Any]], Awaitable[AgentToolResult]]


class ToolDeclaration(NamedTuple):
    description: str
    parameters: dict[str, Any]  # a JSON schema


class ToolBridge:
    """An ASGI application with one stateless MCP server for each call of `publish_server`."""

    def __init__(self, settings: Settings, handle_tool_call: ToolCallHandler) -> None:
        self.route = Route("/mcp/{server_id}", self)
        self._settings = settings
        self._handle_tool_call = handle_tool_call
        self._servers: dict[str, tuple[str, Mapping[str, ToolDeclaration]]] = {}
        self._manager: asyncio.Future[StreamableHTTPSessionManager] | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def publish_server(self, server_name: str, tools: Mapping[str, ToolDeclaration]) -> str:
        """Return the URL path of a new MCP server that lists the current contents of `tools`."""
        if self._manager is None:
            self._manager = asyncio.get_running_loop().create_future()
            self._tasks = [asyncio.create_task(self._run_manager(self._create_manager()))]
        server_id = secrets.token_hex(8)
        self._servers[server_id] = server_name, tools
        return f"/mcp/{server_id}"

    async def aclose(self) -> None:
        await cancel_tasks(*self._tasks)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._manager and scope["path_params"]["server_id"] in self._servers:
            manager = await asyncio.shield(self._manager)
            await manager.handle_request(scope, receive, send)
        else:
            await Response(status_code=404)(scope, receive, send)

    def _create_manager(self) -> StreamableHTTPSessionManager:
        from mcp.server.lowlevel import Server
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

        server = Server(
            "patchloop", version="1", on_list_tools=self._list_tools, on_call_tool=self._call_tool
        )
        server.middleware.clear()  # It would add a second OpenTelemetry span to each tool call.
        return StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=MAX_BODY_BYTES
        )

    async def _run_manager(self, manager: StreamableHTTPSessionManager) -> None:
        """`manager.run` must be entered and exited by the same task."""
        assert self._manager
        async with manager.run():
            self._manager.set_result(manager)
            await asyncio.Future()

    def _get_server(
        self, context: ServerRequestContext
    ) -> tuple[str, Mapping[str, ToolDeclaration]]:
        assert context.request
        return self._servers[context.request.path_params["server_id"]]

    async def _list_tools(
        self, context: ServerRequestContext, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        from mcp import types

        _, tools = self._get_server(context)
        return types.ListToolsResult(
            tools=[
                types.Tool(name=name, description=tool.description, input_schema=tool.parameters)
                for name, tool in tools.items()
            ]
        )

    async def _call_tool(
        self, context: ServerRequestContext, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        from mcp import types

        server_name, _ = self._get_server(context)
        result = await self._handle_tool_call(server_name, params.name, params.arguments or {})
        text = types.TextContent(text=result.sanitize_for_model(self._settings).text)
        images = [
            types.ImageContent(
                data=base64.b64encode(image.data).decode(), mime_type=image.media_type
            )
            for image in result.images
        ]
        return types.CallToolResult(content=[text, *images], is_error=result.failed)


async def execute_tool(tool: AgentTool, arguments: dict[str, Any]) -> AgentToolResult:
    """Run `tool`. An exception becomes a failed result for the model to read."""
    try:
        return await tool.run(arguments)
    except ValidationError as error:
        return AgentToolResult(f"Wrong arguments: {format_validation_error(error)}.", failed=True)
    except Exception as error:
        return AgentToolResult(f"{type(error).__name__}: {error}", failed=True)
