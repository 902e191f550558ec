import asyncio
import json
import sys
from dataclasses import FrozenInstanceError

import mcp
import pytest

from patchloop.errors import PatchloopError
from patchloop.mcp import McpError, McpProgress, McpServer, Media, ToolError, connect
from tests.mcp.conftest import get_tools_by_name
from tests.support import mcp_modern
from tests.support.mcp_fake import make_fake_server


async def list_tools(script, **options):
    async with connect(make_fake_server(script=script), **options) as client:
        return await client.tools()


async def get_received_messages(tools, method):
    messages = json.loads((await tools["seen"].call()).text)
    return [message for message in messages if message.get("method") == method]


@pytest.mark.slow
@pytest.mark.parametrize(("tool_count", "page_size", "max_tools"), [(256, 1, None), (300, 7, 300)])
async def test_every_page_is_read(tool_count, page_size, max_tools):
    tools = await list_tools({"tools": tool_count, "page_size": page_size}, max_tools=max_tools)
    assert len(tools) == tool_count


async def test_include_and_exclude_filter_the_tools():
    filters = {"include_tools": ["a", "b"], "exclude_tools": ["b"]}
    async with connect(make_fake_server(script={"tools": ["a", "b", "c"]}, **filters)) as client:
        assert [tool.name for tool in await client.tools()] == ["a"]


async def test_server_without_the_tools_capability_has_no_tools():
    assert await list_tools({"no_tools": True}) == ()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options", "expected_error"),
    [
        ({"tools": 257, "page_size": 100}, {}, "more than 256 tools"),
        ({"tools": 10_000}, {}, "more than 256 tools"),
        ({"tools": 3}, {"max_tools": 2}, "more than 2 tools"),
        ({"cursor": "same"}, {}, "never ends"),
        ({"cursor": "endless"}, {}, "never ends"),
        ({"tools": ["a.b", "a_b"]}, {}, "'a.b' and 'a_b'"),
        ({"tools": ["a", ""]}, {}, "no name"),
        ({"tools": [{"name": "bare"}]}, {}, "schema of 'bare'"),
        ({"tools": [{"name": "odd", "inputSchema": []}]}, {}, "schema of 'odd'"),
        ({"tools": [{"name": 3, "inputSchema": {}}]}, {}, "malformed at tools.0.name"),
        ({"tools": ["a"]}, {"mapper": lambda name: "a b"}, "cannot be mapped"),
        ({"tools": ["a"]}, {"mapper": lambda name: ""}, "cannot be mapped"),
        ({"tools": ["a"]}, {"mapper": {}.__getitem__}, "cannot be mapped"),
        ({"tools": ["a.b/c"]}, {"mapper": str.upper, "prefix": "ws"}, r"A\.B/C"),
    ],
)
async def test_invalid_tool_list_raises_with_the_server_log(script, options, expected_error):
    with pytest.raises(McpError, match=f"(?s)`fake` .*{expected_error}.*warming up"):
        await list_tools(script, **options)


async def test_calls_use_the_remote_name():
    remote_names = ["x" * 69 + "1", "x" * 69 + "2", "a.b/c"]
    async with connect(make_fake_server(script={"tools": remote_names}), prefix="ws") as client:
        tools = await client.tools()
        assert [len(tool.name) for tool in tools] == [64, 64, 8]
        assert [json.loads((await tool.call()).text)["name"] for tool in tools] == remote_names


async def test_tool_is_immutable(tools):
    tool = tools["echo"]
    tool.parameters["type"] = "string"
    assert tool.parameters == {"type": "object"}
    with pytest.raises(FrozenInstanceError):
        tool.name = "other"


async def test_read_only_hint_does_not_make_a_tool_parallel(tools):
    assert not tools["echo"].parallel


async def test_initialize_sends_client_name_and_version():
    async with connect(make_fake_server(), client_name="mine", client_version="9") as client:
        [request] = await get_received_messages(await get_tools_by_name(client), "initialize")
    assert request["params"]["clientInfo"] == {"name": "mine", "version": "9"}


@pytest.mark.parametrize(
    "arguments", ["{oops", "[1]", "null", [1], {"a": object()}, {"a": "\ud800"}]
)
async def test_invalid_arguments_are_not_sent(tools, arguments):
    with pytest.raises(PatchloopError):
        await tools["echo"].call(arguments)
    requests = await get_received_messages(tools, "tools/call")
    assert [request["params"]["name"] for request in requests] == ["seen"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(None, {}), (" ", {}), ('{"a": null}', {"a": None}), ({"é": 1}, {"é": 1})],
)
async def test_arguments_are_sent_as_an_object(tools, arguments, expected):
    await tools["echo"].call(arguments)
    [request, _] = await get_received_messages(tools, "tools/call")
    assert request["params"]["arguments"] == expected


async def test_every_content_type_becomes_text_or_media(tools):
    content = [
        {"type": "text", "text": "one"},
        {"type": "image", "data": "aW1n", "mimeType": "image/png"},
        {"type": "audio", "data": "d2F2", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "a:t", "text": "two"}},
        {"type": "resource", "resource": {"uri": "a:i", "blob": "aW1n", "mimeType": "image/gif"}},
        {"type": "resource", "resource": {"uri": "a:f", "blob": "Ymlu"}},
        {"type": "resource_link", "uri": "a:l", "name": "link"},
        {"type": "hologram", "depth": 3},
    ]
    result = await tools["reply"].call({"content": content, "structuredContent": {"a": 1}})
    assert result.media == (
        Media(b"img", "image/png"),
        Media(b"wav", "audio/wav"),
        Media(b"img", "image/gif", "a:i"),
        Media(b"bin", "application/octet-stream", "a:f"),
    )
    lines = result.text.splitlines()
    assert lines[:2] == ["one", "two"]
    assert [json.loads(line) for line in lines[2:]] == content[-2:]
    assert result.structured == {"a": 1}


@pytest.mark.parametrize("fields", [{}, {"content": []}])
async def test_structured_result_without_content_becomes_text(tools, fields):
    result = await tools["reply"].call({**fields, "structuredContent": {"é": 1}})
    assert result.text == '{"é": 1}'


async def test_error_result_raises_tool_error(tools):
    content = [{"type": "text", "text": "no"}, {"type": "text", "text": "never"}]
    with pytest.raises(ToolError) as caught:
        await tools["reply"].call({"content": content, "isError": True})
    assert (caught.value.remote_name, caught.value.text) == ("reply", "no\nnever")
    assert not isinstance(caught.value, McpError)


async def test_error_result_without_content_has_a_default_message(tools):
    with pytest.raises(ToolError, match="no reason"):
        await tools["reply"].call({"isError": True})


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ('"error": {"code": -32602, "message": "Bad input"}', "Bad input"),
        ('"result": 3', "malformed"),
        ('"result": {"content": [], "structuredContent": [1]}', "malformed"),
        ('"result": {"content": [{"type": "image", "data": "a", "mimeType": "a/b"}]}', "base64"),
    ],
)
async def test_invalid_response_fails_only_its_call(tools, fields, expected_error):
    with pytest.raises(McpError, match=f"`fake` failed in `raw`.*{expected_error}"):
        await tools["raw"].call({"line": f'{{"jsonrpc": "2.0", "id": ID, {fields}}}'})
    assert (await tools["echo"].call()).text


@pytest.mark.parametrize(
    ("progress", "expected"),
    [
        (McpProgress("a", 1, 4, "Reading"), "Reading"),
        (McpProgress("a", 1.0, 4.0), "1/4"),
        (McpProgress("a", 1234567.5), "1234567.5"),
    ],
)
def test_progress_is_formatted(progress, expected):
    assert str(progress) == expected


async def test_progress_goes_to_the_call_handler_then_the_client_handler():
    received = asyncio.Queue()

    def make_call_handler(label):
        return lambda progress: received.put_nowait((label, str(progress)))

    async def handle_client_progress(progress):
        await received.put(("client", str(progress)))

    async with connect(make_fake_server(), on_progress=handle_client_progress) as client:
        tool = (await get_tools_by_name(client))["wait"]
        for label in "one", "two":
            call = asyncio.create_task(
                tool.call({"message": label}, on_progress=make_call_handler(label))
            )
            assert await received.get() == (label, label)
            assert await received.get() == ("client", label)
            call.cancel()
    assert received.empty()


async def test_timeout_cancels_the_request_on_the_server(tools):
    with pytest.raises(McpError, match="timed out"):
        await tools["wait"].call(timeout=0.05)
    [request, *_] = await get_received_messages(tools, "tools/call")
    [notification] = await get_received_messages(tools, "notifications/cancelled")
    assert notification["params"]["requestId"] == request["id"]


async def test_change_notifications_coalesce_but_all_reach_the_message_handler():
    messages = asyncio.Queue()
    async with connect(make_fake_server(), message_handler=messages.put) as client:
        initial_tools = await get_tools_by_name(client)
        assert not client.changed.pending
        await initial_tools["change"].call({"tools": ["new"]})
        for _ in range(3):
            assert (await messages.get()).method == "notifications/tools/list_changed"
        await client.changed.wait()
        assert not client.changed.pending
        assert [tool.name for tool in await client.tools()] == ["new"]
        assert initial_tools["echo"].name == "echo"


@pytest.fixture(params=["stdio", "http", "sse", "in-process", "SDK stdio"])
def sdk_server(request):
    command = [sys.executable, mcp_modern.__file__]
    match request.param:
        case "stdio":
            return McpServer("modern", command=command)
        case "in-process":
            return McpServer("modern", transport=mcp_modern.create_server())
        case "SDK stdio":
            parameters = mcp.StdioServerParameters(command=command[0], args=command[1:])
            return McpServer("modern", transport=parameters)
    url = request.getfixturevalue("base_url") + ("/mcp" if request.param == "http" else "/sse")
    return McpServer("modern", url=url, transport=request.param)


# One test, because starting the server takes longer than all three steps.
@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_call_cancellation_and_tool_change_work_on_every_transport(sdk_server, mode):
    async with connect(sdk_server, mode=mode) as client:
        if sdk_server.transport != "sse":
            assert (client.session.protocol_version >= "2026") == (mode == "auto")
        tools = await get_tools_by_name(client)
        assert (await tools["echo"].call({"text": "é"})).text == "é"

        started = asyncio.Event()
        call = asyncio.create_task(tools["wait_forever"].call(on_progress=lambda _: started.set()))
        await started.wait()
        call.cancel()
        assert (await tools["await_cancellation"].call()).text == "cancelled"

        await tools["add_tool"].call({"name": f"new_{mode}"})
        await client.changed.wait()
        assert f"new_{mode}" in await get_tools_by_name(client)
