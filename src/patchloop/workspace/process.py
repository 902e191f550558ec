"""Run a command with a timeout, no stdin and bounded output, and kill its descendants."""

import asyncio
import contextlib
import os
import signal
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from patchloop.errors import PatchloopError
from patchloop.text import decode_text, encode_text

OUTPUT_LIMIT = 65_536
_COMMAND_ID_VARIABLE = "PATCHLOOP_COMMAND_ID"


@dataclass(frozen=True, slots=True)
class ProcessResult:
    exit_code: int  # -1 after a timeout
    output: str  # standard output and error, interleaved
    seconds: float
    timed_out: bool = False

    @property
    def ok(self) -> bool:
        return self.exit_code == 0


class BoundedOutput:
    """Keeps the head and the tail of a stream."""

    def __init__(self, limit: int) -> None:
        self._half_limit = max(limit // 2, 1)
        self._head = bytearray()
        self._tail = bytearray()
        self._total_size = 0

    def append_bytes(self, data: bytes) -> None:
        self._total_size += len(data)
        head_capacity = self._half_limit - len(self._head)
        self._head += data[:head_capacity]
        self._tail += data[head_capacity:]
        del self._tail[: -self._half_limit]

    def get_text(self) -> str:
        omitted_size = self._total_size - len(self._head) - len(self._tail)
        separator = f"\n[… {omitted_size:,} bytes omitted …]\n".encode() if omitted_size else b""
        return decode_text(self._head + separator + self._tail)


def truncate_middle(text: str, limit: int) -> str:
    """Shorten `text` to about `limit` bytes, replacing its middle with the omitted size."""
    output = BoundedOutput(limit)
    output.append_bytes(encode_text(text))
    return output.get_text()


class _ProcessProtocol(asyncio.SubprocessProtocol):
    """Reports exit and end of output separately: a background child can keep the pipe open."""

    def __init__(self, limit: int, on_output: Callable[[bytes], None] | None) -> None:
        self.output = BoundedOutput(limit)
        self.exited = asyncio.Event()
        self.drained = asyncio.Event()
        self._on_output = on_output

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        self.output.append_bytes(data)
        if self._on_output:
            self._on_output(data)

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


async def run_process(
    argv: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    timeout: float,
    output_limit: int = OUTPUT_LIMIT,
    on_output: Callable[[bytes], None] | None = None,
    kills_descendants: bool = False,
) -> ProcessResult:
    """Run `argv`. `on_output` receives all output, regardless of `output_limit`.

    Pass `kills_descendants=True` if no descendant can outlive `argv`, which saves a scan of /proc.
    """
    start_time = time.monotonic()
    command_id = uuid.uuid4().hex
    # A separate task: if cancelled during the spawn, asyncio kills only the direct child, and then
    # waits for its descendants to close the pipe.
    spawn_task = asyncio.ensure_future(
        asyncio.get_running_loop().subprocess_exec(
            lambda: _ProcessProtocol(output_limit, on_output),
            *argv,
            cwd=cwd,
            env=env if kills_descendants else {**env, _COMMAND_ID_VARIABLE: command_id},
            stdin=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
    )
    try:
        await asyncio.wait([spawn_task])
        if error := spawn_task.exception():
            raise PatchloopError(f"Cannot start `{argv[0]}` in {cwd}: {error}.") from error
        has_exited = await _wait_for_event(spawn_task.result()[1].exited, timeout)
    finally:
        await asyncio.wait([spawn_task])
        if not spawn_task.exception():
            transport, protocol = spawn_task.result()
            _send_sigkill(-transport.get_pid())  # the whole process group
            if not kills_descendants:
                _kill_detached_descendants(command_id)
            with contextlib.closing(transport):
                await _wait_for_event(protocol.drained, timeout=2)
    exit_code = transport.get_returncode() if has_exited else None
    seconds = round(time.monotonic() - start_time, 3)
    return ProcessResult(
        -1 if exit_code is None else exit_code, protocol.output.get_text(), seconds, not has_exited
    )


async def _wait_for_event(event: asyncio.Event, timeout: float) -> bool:
    """Return whether `event` was set within `timeout` seconds."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    return event.is_set()


def _send_sigkill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def _kill_detached_descendants(command_id: str) -> None:
    """Kill descendants that left the process group, identified by their inherited variable."""
    for environ_file in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"{_COMMAND_ID_VARIABLE}={command_id}".encode() in environ_file.read_bytes():
                _send_sigkill(int(environ_file.parent.name))
