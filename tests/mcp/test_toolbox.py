import asyncio
import json

import pytest

from patchloop.errors import PatchloopError
from patchloop.mcp import McpError, McpServer, McpServerStatus, Toolbox
from tests.support.mcp_fake import DEFAULT_TOOLS, make_fake_server
from tests.support.polling import wait_until_async

MISSING_SERVER = McpServer("missing", command=["no-such-program"])


def get_states(toolbox):
    return {name: status.state for name, status in toolbox.status().items()}


async def get_servers_with_tools(toolbox):
    return {entry.server for entry in (await toolbox.tools()).entries}


async def test_servers_start_concurrently(tmp_path):
    barrier_files = [str(tmp_path / "a"), str(tmp_path / "b")]
    servers = [
        make_fake_server("a", script={"barrier_files": barrier_files}),
        make_fake_server("b", script={"barrier_files": barrier_files[::-1]}),
    ]
    async with Toolbox(servers) as toolbox:
        assert get_states(toolbox) == {"a": "connected", "b": "connected"}
    assert get_states(toolbox) == {"a": "disconnected", "b": "disconnected"}


@pytest.mark.slow
async def test_failed_servers_are_isolated_and_logged_once(caplog):
    servers = [
        MISSING_SERVER,
        make_fake_server("huge", script={"tools": 10_000}),
        make_fake_server("crashing"),
        make_fake_server("working"),
        make_fake_server("off", enabled=False),
    ]
    async with Toolbox(servers) as toolbox:
        with pytest.raises(McpError, match="`crashing`"):
            await toolbox.call("crashing/die")
        assert await get_servers_with_tools(toolbox) == {"working"}
        assert json.loads((await toolbox.call("echo", {"a": 1})).text)["arguments"] == {"a": 1}
        assert list(get_states(toolbox).values()) == [*["failed"] * 3, "connected", "disabled"]
        assert "out of memory" in toolbox.status()["crashing"].error
    logged_servers = [record.message.split("`")[1] for record in caplog.records]
    assert logged_servers == ["missing", "huge", "crashing"]


@pytest.mark.parametrize("name", ["my_docs_echo", "my docs/echo", "echo"])
async def test_call_accepts_mapped_qualified_and_remote_names(name):
    async with Toolbox([make_fake_server("my docs")]) as toolbox:
        result = await toolbox.call(name, {"a": 1})
    assert json.loads(result.text) == {"name": "echo", "arguments": {"a": 1}}


async def test_call_rejects_an_ambiguous_remote_name():
    async with Toolbox([make_fake_server("one"), make_fake_server("two")]) as toolbox:
        with pytest.raises(PatchloopError, match="one/echo, two/echo"):
            await toolbox.call("echo")


async def test_unknown_tool_error_includes_server_failures():
    async with Toolbox([MISSING_SERVER]) as toolbox:
        with pytest.raises(PatchloopError, match=r"(?s)`missing/echo`.*no-such-program"):
            await toolbox.call("missing/echo")


async def test_add_connects_the_server():
    first, second = make_fake_server("one"), make_fake_server("two", risk="read")
    async with Toolbox([first]) as toolbox:
        assert await toolbox.add(second) == McpServerStatus("connected", len(DEFAULT_TOOLS))
        assert (await toolbox.find_tool("two/echo")).risk == "read"
        assert toolbox.list() == [first, second]


@pytest.mark.parametrize(
    ("server", "error_type", "expected_error"),
    [
        (make_fake_server("one", risk="read"), PatchloopError, "already exists"),
        (MISSING_SERVER, McpError, "no-such-program"),
    ],
    ids=["duplicate name", "startup failure"],
)
async def test_failed_add_leaves_the_servers_unchanged(server, error_type, expected_error):
    existing = make_fake_server("one")
    async with Toolbox([existing]) as toolbox:
        with pytest.raises(error_type, match=expected_error):
            await toolbox.add(server)
        assert toolbox.list() == [existing]


async def test_remove_closes_and_forgets_the_server():
    async with Toolbox([make_fake_server("one"), make_fake_server("two")]) as toolbox:
        client = await toolbox.client("one")
        await toolbox.remove("one")
        assert not client.connected
        assert await get_servers_with_tools(toolbox) == {"two"}
        with pytest.raises(PatchloopError, match="Known servers: two"):
            await toolbox.remove("one")


async def test_invalid_tool_change_keeps_the_snapshot_until_a_valid_one():
    async with Toolbox([make_fake_server(script={"tools": ["change"]})]) as toolbox:
        first = await toolbox.tools()
        assert await toolbox.tools() is first
        await toolbox.call("change", {"cursor": "same"})
        assert await toolbox.tools() is first
        assert "never ends" in toolbox.status()["fake"].error
        await toolbox.call("change", {"cursor": None, "tools": ["new"]})
        second = await toolbox.tools()
        assert (second.version, second.entries[0].name) == (first.version + 1, "fake_new")
        assert toolbox.status() == {"fake": McpServerStatus("connected", 1)}


async def test_tool_name_conflict_fails_the_later_server():
    servers = [
        make_fake_server("a", script={"tools": ["b_c"]}),
        make_fake_server("a_b", script={"tools": ["c"]}),
    ]
    async with Toolbox(servers) as toolbox:
        assert get_states(toolbox) == {"a": "connected", "a_b": "failed"}
        assert "a/b_c" in toolbox.status()["a_b"].error


@pytest.mark.parametrize(
    ("parallel", "barrier_timeout", "expected"),
    [(False, 0.1, "alone"), (["echo"], 0.1, "alone"), (["meet"], 60, "together")],
)
async def test_calls_are_serialized_unless_marked_parallel(parallel, barrier_timeout, expected):
    async with Toolbox([make_fake_server(parallel=parallel)]) as toolbox:
        calls = [toolbox.call("meet", {"seconds": barrier_timeout}) for _ in range(2)]
        results = await asyncio.gather(*calls)
    assert [json.loads(result.text) for result in results] == [expected] * 2


async def test_cancelled_first_use_can_be_retried(tmp_path):
    started_file, release_file = tmp_path / "started", tmp_path / "release"
    script = {"barrier_files": [str(started_file), str(release_file)]}
    toolbox = Toolbox([make_fake_server(script=script)])
    first_use = asyncio.create_task(toolbox.tools())
    await wait_until_async(started_file.exists)
    first_use.cancel()
    release_file.touch()
    async with toolbox:
        assert get_states(toolbox) == {"fake": "connected"}


async def test_aclose_aborts_a_running_startup(tmp_path):
    pid_file = tmp_path / "pids"
    toolbox = Toolbox([make_fake_server(script={"unresponsive": True, "pid_file": str(pid_file)})])
    startup = asyncio.create_task(toolbox.tools())
    await wait_until_async(pid_file.exists)
    await toolbox.aclose()
    assert (await startup).entries == ()


async def test_aclose_prevents_a_scheduled_startup(tmp_path):
    pid_file = tmp_path / "pids"
    toolbox = Toolbox([make_fake_server(script={"pid_file": str(pid_file)})])
    await asyncio.gather(toolbox.tools(), toolbox.aclose())
    assert not pid_file.exists()
