"""A server built on the MCP SDK. It supports protocol 2026-07-28 and the legacy handshake."""

import json
import os
import sys

import anyio
from mcp.server.mcpserver import Context, MCPServer


def create_server():
    server = MCPServer("modern", log_level="ERROR")
    cancelled = anyio.Event()

    @server.tool()
    async def echo(text: str) -> str:
        return text

    @server.tool(structured_output=False)
    async def generate_text(size: int) -> str:
        return "x" * size

    @server.tool()
    async def add_tool(name: str, ctx: Context) -> str:
        server.add_tool(echo, name=name)
        await ctx.notify_tools_changed()
        await ctx.session.send_tool_list_changed()
        return "added"

    @server.tool()
    async def wait_forever(ctx: Context) -> str:
        nonlocal cancelled
        cancelled = anyio.Event()
        try:
            await ctx.report_progress(1)
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    @server.tool()
    async def await_cancellation() -> str:
        await cancelled.wait()
        return "cancelled"

    @server.tool()
    async def get_headers(ctx: Context) -> str:
        return json.dumps(dict(ctx.request_context.request.headers))

    return server


def create_web_app():
    """Serve streamable HTTP at /mcp, the same with JSON responses at /json/mcp, SSE at /sse."""
    from contextlib import asynccontextmanager

    from starlette.applications import Starlette
    from starlette.responses import HTMLResponse, Response
    from starlette.routing import Mount, Route

    streaming_server, json_server = create_server(), create_server()

    @asynccontextmanager
    async def run_session_managers(app):
        async with streaming_server.session_manager.run(), json_server.session_manager.run():
            yield

    routes = [
        Route("/locked", Response(status_code=401)),
        Route("/page", HTMLResponse("<h1>Sign in</h1>")),
        Mount("/json", json_server.streamable_http_app(json_response=True)),
        *streaming_server.streamable_http_app().routes,
        *create_server().sse_app().routes,
    ]
    return Starlette(routes=routes, lifespan=run_session_managers)


if __name__ == "__main__":
    if sys.argv[1:] == ["http"]:
        import uvicorn

        uvicorn.run(
            create_web_app(), host="127.0.0.1", port=int(os.environ["PORT"]), log_level="error"
        )
    else:
        create_server().run()
