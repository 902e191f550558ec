"""The tool bridge, called by the MCP SDK's client."""

import pytest

from patchloop.agent.proxy.tool_bridge import ToolBridge, ToolDeclaration
from patchloop.agent.tool import AgentToolResult, ToolImage

pytestmark = pytest.mark.slow  # Importing `mcp` takes about half a second.

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}


@pytest.fixture
async def bridge(settings):
    async def echo_call(server_name, tool_name, arguments):
        text = f"{server_name} {tool_name} {arguments['text']}"
        return AgentToolResult(text, failed=True, images=(ToolImage(b"png", "image/png"),))

    tool_bridge = ToolBridge(settings, echo_call)
    yield tool_bridge
    await tool_bridge.aclose()


@pytest.mark.parametrize("protocol_mode", ["legacy", "auto"])
async def test_each_server_lists_and_calls_its_own_tools(bridge, serve_routes, protocol_mode):
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    endpoint, http_client = serve_routes(bridge.route)
    bridge.publish_server("first", {"unrelated": ToolDeclaration("Unrelated.", SCHEMA)})
    path = bridge.publish_server("second", {"echo": ToolDeclaration("Echoes.", SCHEMA)})
    transport = streamable_http_client(endpoint.loopback_url + path, http_client=http_client)
    async with Client(transport, mode=protocol_mode) as client:
        [tool] = (await client.list_tools()).tools
        result = await client.call_tool("echo", {"text": "hi"})

    text, image = result.content
    assert (tool.name, tool.description, tool.input_schema) == ("echo", "Echoes.", SCHEMA)
    assert (text.text, result.is_error) == ("second echo hi", True)
    assert (image.data, image.mime_type) == ("cG5n", "image/png")


async def test_unpublished_server_gives_status_404(bridge, serve_routes):
    _, http_client = serve_routes(bridge.route)
    assert (await http_client.post("/mcp/unknown", json={})).status_code == 404
