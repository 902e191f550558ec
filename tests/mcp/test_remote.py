import asyncio
import json
from contextlib import suppress

import pytest

from patchloop.mcp import McpError, McpServer, Toolbox, connect
from tests.mcp.conftest import HTTP_SERVER_COMMAND, get_tools_by_name
from tests.support.mcp_real import find_free_port, run_http_server

pytestmark = pytest.mark.slow

ENDPOINT_PATHS = ["/mcp", "/json/mcp", "/sse"]


@pytest.mark.parametrize("path", ENDPOINT_PATHS)
async def test_transport_is_detected_and_headers_are_sent(base_url, path):
    server = McpServer("web", url=base_url + path, headers={"Authorization": "Bearer abc"})
    async with connect(server) as client:
        result = await (await get_tools_by_name(client))["get_headers"].call()
    assert json.loads(result.text)["authorization"] == "Bearer abc"


@pytest.mark.parametrize("path", ENDPOINT_PATHS)
async def test_response_size_is_limited_to_16_mib(base_url, path):
    async with connect(McpServer("web", url=base_url + path), mode="legacy") as client:
        tool = (await get_tools_by_name(client))["generate_text"]
        assert len((await tool.call({"size": 2_000_000})).text) == 2_000_000
        with pytest.raises(McpError, match=r"`web` .*(16 MiB|16777216)"):
            await tool.call({"size": 17_000_000})


@pytest.mark.parametrize(
    ("path", "expected_error"),
    [("/locked", "HTTP 401: check its `headers`"), ("/nowhere", "HTTP 404"), ("/page", "html")],
)
@pytest.mark.parametrize("transport", [None, "sse"])
async def test_non_mcp_url_raises_without_its_query(base_url, path, expected_error, transport):
    server = McpServer("web", url=f"{base_url}{path}?k=hunter2-hunter2", transport=transport)
    with pytest.raises(McpError, match=f"`web` did not start.*{expected_error}") as caught:
        await connect(server)
    assert "hunter2" not in str(caught.value)


async def test_refused_connection_raises():
    with pytest.raises(McpError, match=r"`web` did not start.*connection.*`url`"):
        await connect(McpServer("web", url=f"http://127.0.0.1:{find_free_port()}/mcp"))


async def test_killed_server_fails_pending_and_new_calls_without_a_timeout():
    with run_http_server(*HTTP_SERVER_COMMAND) as (url, process):
        clients = [
            await connect(McpServer("web", url=url + path), mode=mode)
            for path, mode in [("/mcp", "auto"), ("/mcp", "legacy"), ("/sse", "legacy")]
        ]
        tools_per_client = [await get_tools_by_name(client) for client in clients]
        progress = asyncio.Queue()
        pending_calls = [
            asyncio.create_task(tools["wait_forever"].call(on_progress=progress.put))
            for tools in tools_per_client
        ]
        for _ in pending_calls:
            await progress.get()
        process.kill()
        for client, tools, pending in zip(clients, tools_per_client, pending_calls, strict=True):
            for call in pending, tools["echo"].call({"text": "a"}):
                with pytest.raises(McpError, match="`web`") as caught:
                    await call
                assert "timed out" not in str(caught.value)
            await client.aclose()


async def test_unreachable_server_is_reconnected_after_a_restart():
    port = find_free_port()
    server = McpServer("web", url=f"http://127.0.0.1:{port}/mcp", options={"mode": "legacy"})
    async with Toolbox() as toolbox:
        with run_http_server(*HTTP_SERVER_COMMAND, port=port):
            await toolbox.add(server)
        with pytest.raises(McpError):
            await toolbox.call("web/echo", {"text": "a"})
        assert toolbox.status()["web"].state == "unreachable"
        with run_http_server(*HTTP_SERVER_COMMAND, port=port):
            with suppress(McpError):  # this call detects that the session has expired
                await toolbox.call("web/echo", {"text": "a"})
            assert "b" in (await toolbox.call("web/echo", {"text": "b"})).text
            assert toolbox.status()["web"].state == "connected"
