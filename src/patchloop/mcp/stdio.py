"""The transport for a local server process.

The SDK's `stdio_client` buffers a line of any length, logs a traceback for each non-protocol line,
does not capture stderr, and leaves a server's children running when the server exits first.
"""

import asyncio
import json
import logging
import os
import re
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import Any, Self, cast

import anyio
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from patchloop.mcp.server import MAX_MESSAGE_BYTES, MESSAGE_TOO_LARGE, McpServer
from patchloop.text import decode_text, encode_text, strip_ansi

logger = logging.getLogger("patchloop.mcp")

EXIT_TIMEOUT = 1.0  # seconds to wait for an exit before SIGTERM, and again before SIGKILL
_MAX_LOG_BYTES = 16_384
_STDERR_FD = 2
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]")


class StdioTransport(asyncio.SubprocessProtocol):
    """The protocol of the server's subprocess, and also the session's write stream."""

    def __init__(self, server: McpServer) -> None:
        self.server = server
        self.exit_code: int | None = None  # None if `_stop_process` ended the process
        self.closed_by_server = False
        streams = anyio.create_memory_object_stream[SessionMessage](max_buffer_size=inf)
        self._send_stream, self._receive_stream = streams
        self._line_buffer = bytearray()
        self._is_discarding_line = False
        self._has_warned = False
        self._is_stopping = False
        self._log_tail = bytearray()  # stderr, and the non-protocol lines of stdout
        self._pending_request_ids: set[int] = set()
        self._exited = asyncio.Event()

    @asynccontextmanager
    async def open_streams(self) -> AsyncIterator[tuple[Any, Any]]:
        with self._send_stream, self._receive_stream:
            with anyio.CancelScope(shield=True):  # a cancelled spawn would leak its pipes
                await asyncio.get_running_loop().subprocess_exec(
                    lambda: self,
                    *self.server.command,
                    cwd=self.server.cwd,
                    env={**get_default_environment(), **self.server.env},
                    start_new_session=True,
                )
            try:
                yield self._receive_stream, self
            finally:
                with anyio.CancelScope(shield=True):
                    await self._stop_process()

    def format_diagnostics(self) -> str:
        """Return the exit code and the last log lines, as a suffix for an error message."""
        log = _CONTROL_CHARACTERS.sub("", strip_ansi(decode_text(self._log_tail)))
        lines = [line for line in self.server.redact_secrets(log).splitlines() if line.strip()]
        diagnostics = "" if self.exit_code is None else f" It exited with code {self.exit_code}."
        if lines:
            diagnostics += " Its last output:" + "".join(
                f"\n  {line[:300]}" for line in lines[-10:]
            )
        return diagnostics

    async def _stop_process(self) -> None:
        self._is_stopping = True
        try:
            self._stdin.close()
            await self._wait_for_exit(EXIT_TIMEOUT)
            self._signal_process_group(signal.SIGTERM)
            await self._wait_for_exit(EXIT_TIMEOUT)
        finally:
            self._signal_process_group(signal.SIGKILL)
            try:
                await self._wait_for_exit(5 * EXIT_TIMEOUT)
            finally:
                self._subprocess.close()

    async def _wait_for_exit(self, timeout: float) -> None:
        with anyio.move_on_after(timeout):
            await self._exited.wait()

    def _signal_process_group(self, signal_number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._subprocess.get_pid(), signal_number)

    # `asyncio.SubprocessProtocol` callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._subprocess = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._subprocess.get_pipe_transport(0))

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == _STDERR_FD:
            self._append_to_log(data)
            return
        line_end, newline, remainder = data.partition(b"\n")
        self._buffer_partial_line(line_end)
        if not newline:
            return
        first_line, self._line_buffer = self._line_buffer, bytearray()
        self._is_discarding_line = False
        self._handle_line(first_line.strip())
        complete_lines, _, partial_line = remainder.rpartition(b"\n")
        if b'"jsonrpc"' in complete_lines:
            for line in complete_lines.split(b"\n"):
                self._handle_line(line.strip())
        else:  # handle non-protocol lines in one call, so that a flood cannot block the event loop
            self._handle_line(complete_lines.strip())
        self._buffer_partial_line(partial_line)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd != _STDERR_FD:
            self._schedule_stream_close()

    def process_exited(self) -> None:
        if not self._is_stopping:
            self.exit_code = self._subprocess.get_returncode()
        self._exited.set()
        self._schedule_stream_close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._send_stream.close()

    def _schedule_stream_close(self) -> None:
        """Wait for the remaining output, but with a timeout: a child may keep the pipes open."""
        if not self._is_stopping:
            self.closed_by_server = True
        asyncio.get_running_loop().call_later(EXIT_TIMEOUT, self._send_stream.close)

    # Reading

    def _buffer_partial_line(self, data: bytes) -> None:
        if self._is_discarding_line:
            return
        self._line_buffer += data
        if len(self._line_buffer) > MAX_MESSAGE_BYTES:
            self._line_buffer, self._is_discarding_line = bytearray(), True
            # The message's id may be in the discarded part, so it could answer any pending request.
            for request_id in list(self._pending_request_ids):
                self._fail_request(request_id, MESSAGE_TOO_LARGE)

    def _handle_line(self, line: bytes | bytearray) -> None:
        if line.startswith(b"{"):
            try:
                self._deliver_message(_parse_message(line))
                return
            except ValueError:
                if self._recover_response(line):
                    return
        if line:
            self._append_to_log(line + b"\n")
            if not self._has_warned:
                self._has_warned = True
                text = self.server.redact_secrets(decode_text(line[:_MAX_LOG_BYTES]))[:300]
                logger.warning("MCP server `%s` printed %r; skipped.", self.server.name, text)

    def _recover_response(self, line: bytes | bytearray) -> bool:
        """If an invalid `line` is a response, complete its request and return True."""
        try:
            message = json.loads(decode_text(line))
        except ValueError, RecursionError:
            return False
        is_response = "jsonrpc" in message and "method" not in message
        if not is_response or not isinstance(message.get("id"), int):
            return False
        try:
            # A JavaScript server that truncates a string may leave a lone surrogate in it.
            repaired_line = encode_text(json.dumps(message, ensure_ascii=False))
            self._deliver_message(_parse_message(repaired_line))
        except ValueError, RecursionError:
            self._fail_request(message["id"], "its response is malformed")
        return True

    def _fail_request(self, request_id: int, reason: str) -> None:
        error = types.ErrorData(code=types.PARSE_ERROR, message=reason)
        self._deliver_message(types.JSONRPCError(jsonrpc="2.0", id=request_id, error=error))

    def _deliver_message(self, message: types.JSONRPCMessage) -> None:
        if isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
            self._pending_request_ids.discard(cast(int, message.id))
        with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            self._send_stream.send_nowait(SessionMessage(message))

    def _append_to_log(self, data: bytes | bytearray) -> None:
        self._log_tail += data
        del self._log_tail[:-_MAX_LOG_BYTES]

    # The SDK's write stream interface

    async def send(self, item: SessionMessage) -> None:
        message = item.message
        line = message.model_dump_json(by_alias=True, exclude_unset=True) + "\n"
        # A subscription request has a string id. It stays open, so it is not tracked.
        if isinstance(message, types.JSONRPCRequest) and isinstance(message.id, int):
            self._pending_request_ids.add(message.id)
        if not self._stdin.is_closing():  # otherwise the end of the read stream fails the request
            self._stdin.write(line.encode())

    async def aclose(self) -> None:
        """Do nothing: the process is stopped on exit from `open_streams`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def _parse_message(line: bytes | bytearray) -> types.JSONRPCMessage:
    return types.jsonrpc_message_adapter.validate_json(line, by_name=False)
