"""Failures that need no real OpenCode: invalid options, and a missing or incompatible server."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from patchloop import Agent, BackendUnavailable, OpenCode, PatchloopError
from patchloop.agent.backends.opencode import executable
from patchloop.agent.backends.opencode.client import OpenCodeClient
from tests.support.opencode import find_free_port, find_process_ids
from tests.support.polling import wait_until_async


@asynccontextmanager
async def serve_fixed_response(status_code, content_type, body):
    async def handle_connection(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        head = f"HTTP/1.1 {status_code} X\r\ncontent-type: {content_type}\r\nconnection: close"
        writer.write(f"{head}\r\n\r\n{body}".encode())
        writer.close()

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def write_fake_opencode(directory, serve_script):
    path = directory / "opencode"
    path.write_text(f'#!/bin/sh\n[ "$1" = serve ] || exec echo 2.0.0\n{serve_script}\n')
    path.chmod(0o755)
    return path


async def test_connection_error_names_the_url_without_its_password(tmp_path):
    address = f"127.0.0.1:{find_free_port()}"
    async with Agent(backend=OpenCode(f"http://opencode:hunter2@{address}")) as agent:
        assert not await agent.availability()
        with pytest.raises(BackendUnavailable, match=f"connect to OpenCode at http://{address}"):
            await agent.session(tmp_path)


@pytest.mark.parametrize(
    ("status_code", "content_type", "body", "expected_error"),
    [
        (200, "text/html", "<html>", "HTML instead of JSON"),
        (502, "text/html", "<html>", "HTTP 502"),
        (200, "application/json", "{", "invalid JSON"),
        (200, "application/json", "[]", "not OpenCode"),
        (200, "application/json", '{"version": "3.0.0"}', "3.0.0 is not supported"),
        (200, "application/json", '{"version": "1.0.0"}', "unexpected structure"),
    ],
)
async def test_incompatible_server_is_reported(
    tmp_path, status_code, content_type, body, expected_error
):
    async with (
        serve_fixed_response(status_code, content_type, body) as url,
        Agent(backend=OpenCode(url)) as agent,
    ):
        with pytest.raises(PatchloopError, match=expected_error):
            await agent.ask("Hi", tmp_path)


@pytest.mark.parametrize(
    ("stream_tail", "expected_error"),
    [("", "the event stream ended"), ("data: {\n\n", "not valid JSON")],
)
async def test_event_stream_yields_large_events_and_raises_at_its_end(stream_tail, expected_error):
    text = "line\u2028separator" * 100_000  # over httpx2's default limit for an event
    body = f'data: {{}}\n\n: heartbeat\n\ndata: {{"text": "{text}"}}\n\n{stream_tail}'
    received_events = []
    async with serve_fixed_response(200, "text/event-stream", body) as url:
        client = OpenCodeClient(url, password=None)
        with pytest.raises(BackendUnavailable, match=expected_error):
            async with client.open_event_stream("/event", "") as events:
                async for event in events:
                    received_events.append(event)
        await client.aclose()
    assert received_events == [{"text": text}]


async def test_missing_command_error_gives_the_install_command(model, tmp_path):
    async with Agent(backend=OpenCode(command="no-such-opencode")) as agent:
        assert "npm install" in (await agent.availability()).reason
        with pytest.raises(BackendUnavailable, match="no command `no-such-opencode`"):
            await agent.ask("Hi", tmp_path)


async def test_failed_start_is_attempted_twice(model, tmp_path):
    command = write_fake_opencode(tmp_path, f"echo start >> {tmp_path}/starts; echo disk full")
    async with Agent(backend=OpenCode(command=command)) as agent:
        with pytest.raises(BackendUnavailable, match=r"did not start \(disk full"):
            await agent.ask("Hi", tmp_path)
    assert (tmp_path / "starts").read_text().split() == ["start", "start"]
    await wait_until_async(lambda: not find_process_ids(command))


@pytest.mark.slow
async def test_start_timeout_kills_the_process(model, tmp_path, monkeypatch):
    command = write_fake_opencode(tmp_path, "sleep 600; true")
    monkeypatch.setattr(executable, "START_TIMEOUT", 1)
    async with Agent(backend=OpenCode(command=command)) as agent:
        with pytest.raises(BackendUnavailable, match=r"did not start \(no output in 1 s"):
            await agent.ask("Hi", tmp_path)
    await wait_until_async(lambda: not find_process_ids(command))


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"url": "localhost:4096"}, "not a valid server URL"),
        ({"url": "http://localhost:99999"}, "not a valid server URL"),
        ({"url": "http://localhost", "env": {"A": "1"}}, "`env` is for"),
        ({"url": "http://localhost", "path_map": {"/a": "b"}}, "absolute"),
        ({"path_map": {"/a": "/b"}}, "`path_map` is for"),
    ],
)
def test_invalid_or_inapplicable_option_is_rejected(options, expected_error):
    with pytest.raises(PatchloopError, match=expected_error):
        Agent(backend=OpenCode(**options))


def test_missing_api_key_is_detected_without_a_server():
    with pytest.raises(PatchloopError, match="ANTHROPIC_API_KEY"):
        Agent("anthropic/claude-sonnet-4-5", backend=OpenCode()).validate_models()
