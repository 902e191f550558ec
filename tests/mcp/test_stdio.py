import asyncio
import json
import subprocess
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloop.mcp import McpError, McpServer, connect, stdio
from tests.mcp.conftest import get_tools_by_name
from tests.support.mcp_fake import make_fake_server
from tests.support.polling import wait_until_async


async def wait_for_pids(pid_file):
    await wait_until_async(pid_file.exists)
    return json.loads(pid_file.read_text())


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


async def wait_for_exit(pids):
    await wait_until_async(lambda: not any(map(is_running, pids)), timeout=60)


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"command": ["no-such-program"]}, "No such file or directory: no-such-program"),
        ({"command": ["sh", "-c", r"printf '\033[31mred\033[0m\a' >&2"]}, "output:\n  red$"),
        ({"command": ["sh"], "cwd": "no-such-directory"}, "no-such-directory"),
        ({"command": ["sh", "-c", "seq 99 >&2; exit 3"]}, "code 3. Its last output:\n  90\n.*99$"),
    ],
)
async def test_startup_failure_reports_its_cause(options, expected_error):
    with pytest.raises(McpError, match=f"(?s)`broken` did not start.*{expected_error}"):
        await connect(McpServer("broken", **options))


async def test_unresponsive_server_hits_the_connect_timeout():
    server = McpServer("slow", command=["sh", "-c", "cat >&2"], connect_timeout=0.3)
    with pytest.raises(McpError, match=r"`slow` did not respond within 0\.3 s"):
        await connect(server)


async def test_cancelled_startup_leaves_no_process(tmp_path):
    pid_file = tmp_path / "pids"
    server = make_fake_server(script={"unresponsive": True, "pid_file": str(pid_file)})
    connect_task = asyncio.ensure_future(connect(server))
    pids = await wait_for_pids(pid_file)
    connect_task.cancel()
    await wait_for_exit(pids)
    assert connect_task.cancelled()


async def test_server_that_exits_on_the_protocol_probe_is_restarted_in_legacy_mode():
    async with connect(make_fake_server(script={"legacy_only": True})) as client:
        assert await client.tools()


@pytest.mark.parametrize("banner", ["Listening on stdio", '{"level": "info"}', "{oops"])
async def test_non_protocol_line_is_logged_and_skipped(banner, caplog):
    async with connect(make_fake_server(script={"banner": banner})) as client:
        assert await client.tools()
    [record] = caplog.records
    assert banner in record.message
    assert record.exc_info is None


@pytest.mark.parametrize(
    "spawn_child",
    [
        pytest.param(False, id="no child"),
        pytest.param(True, id="a child keeps the pipes open", marks=pytest.mark.slow),
    ],
)
async def test_crash_during_a_call_reports_exit_code_and_redacted_log(spawn_child):
    server = make_fake_server(
        script={"spawn_child": spawn_child}, env={"API_KEY": "hunter2-hunter2"}
    )
    async with connect(server) as client:
        tools = await get_tools_by_name(client)
        for name in "die", "echo":
            with pytest.raises(McpError, match=r"(?s)`fake`.*code 7.*out of memory \[secret\]$"):
                await tools[name].call()
        assert not client.connected


@pytest.mark.slow
async def test_oversized_message_is_rejected_without_being_buffered(tools):
    tracemalloc.start()
    try:
        with pytest.raises(McpError, match="more than 16 MiB"):
            await tools["flood"].call({"bytes": 100_000_000})
        assert (await tools["echo"].call()).text
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 30_000_000
    assert len((await tools["flood"].call({"bytes": 10_000_000})).text) == 10_000_000


async def test_lone_surrogate_is_replaced(tools):
    content = '[{"type": "text", "text": "cut \\ud83d"}]'
    line = f'{{"jsonrpc": "2.0", "id": ID, "result": {{"content": {content}}}}}'
    assert (await tools["raw"].call({"line": line})).text == "cut ?"


async def test_server_inherits_no_secret_variable(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-ours")
    async with connect(make_fake_server(env={"CONFIGURED": "yes"})) as client:
        tools = await get_tools_by_name(client)
        env = json.loads((await tools["env"].call()).text)
    assert env["CONFIGURED"] == "yes"
    assert "PATH" in env
    assert "OPENAI_API_KEY" not in env


@pytest.mark.parametrize("ignore_shutdown", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_aclose_from_any_task_kills_the_process_group(ignore_shutdown, tmp_path, monkeypatch):
    monkeypatch.setattr(stdio, "EXIT_TIMEOUT", 0.2)
    pid_file = tmp_path / "pids"
    script = {"spawn_child": True, "ignore_shutdown": ignore_shutdown, "pid_file": str(pid_file)}
    client = await asyncio.ensure_future(connect(make_fake_server(script=script)))
    tools = await get_tools_by_name(client)
    call_started = asyncio.Event()
    call = asyncio.create_task(tools["wait"].call(on_progress=lambda _: call_started.set()))
    await call_started.wait()
    pids = await wait_for_pids(pid_file)
    assert all(map(is_running, pids))

    await asyncio.gather(client.aclose(), client.aclose())
    await client.aclose()

    assert not is_running(pids[0])
    await wait_for_exit(pids)
    assert client.failure is None
    with pytest.raises(McpError, match="closed"):
        await call
    with pytest.raises(McpError, match="not connected"):
        await tools["echo"].call()


async def test_exception_in_the_with_block_propagates_unwrapped():
    with pytest.raises(KeyError):
        async with connect(make_fake_server()):
            raise KeyError


@given(st.lists(st.integers(0, 200), max_size=6))
def test_messages_are_parsed_at_any_chunk_boundaries(offsets):
    message = b'{"jsonrpc": "2.0", "id": %d, "result": {"a": "\xc3\xa9"}}'
    lines = [b"hello", message % 1, b"", b"{", message % 2 + b"\r", b"bye", message % 3, b""]
    data = b"\n".join(lines)
    transport = stdio.StdioTransport(make_fake_server())
    for start, end in pairwise([0, *sorted(offsets), len(data)]):
        transport.pipe_data_received(1, data[start:end])
    with transport._send_stream, transport._receive_stream as stream:
        assert [stream.receive_nowait().message.id for _ in range(3)] == [1, 2, 3]
    assert transport.format_diagnostics().split()[3:] == ["hello", "{", "bye"]
