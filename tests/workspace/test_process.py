import asyncio
import os
from pathlib import Path

import pytest

from patchloop.workspace.process import run_process
from tests.support.polling import wait_until_async


async def run_bash(script, cwd, timeout=60, **options):
    command = ["bash", "-c", script]
    return await run_process(command, cwd=cwd, env=os.environ, timeout=timeout, **options)


def has_exited(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()  # a zombie
    except OSError:
        return True


async def wait_for_exit(pid):
    await wait_until_async(lambda: has_exited(pid), timeout=20)


@pytest.mark.slow
@pytest.mark.parametrize("child_command", ["sleep 600", "setsid sleep 600"])
async def test_timeout_kills_descendants_and_keeps_output(tmp_path, child_command):
    result = await run_bash(f"{child_command} & echo $!; wait", tmp_path, timeout=2)
    assert (result.timed_out, result.exit_code) == (True, -1)
    await wait_for_exit(int(result.output))


async def test_background_child_is_killed_when_the_command_exits(tmp_path):
    result = await run_bash("sleep 600 & echo $!", tmp_path)
    assert result.ok
    await wait_for_exit(int(result.output))


async def test_cancellation_kills_the_command(tmp_path):
    output = asyncio.Queue()
    task = asyncio.create_task(
        run_bash("echo $$; sleep 600", tmp_path, on_output=output.put_nowait)
    )
    pid = int(await output.get())
    task.cancel()
    await wait_for_exit(pid)
    await asyncio.wait([task])
    assert task.cancelled()


async def test_stdin_is_empty(tmp_path):
    assert (await run_bash("read x", tmp_path)).exit_code == 1


async def test_long_output_keeps_head_and_tail(tmp_path):
    script = "echo START; head -c 50000000 /dev/zero; echo FAIL"
    result = await run_bash(script, tmp_path, output_limit=100)
    assert result.output.startswith("START")
    assert result.output.endswith("FAIL\n")
    assert "49,999,911 bytes omitted" in result.output


@pytest.mark.parametrize("loop_iterations", range(1, 8))
async def test_cancellation_during_spawn_does_not_hang(tmp_path, loop_iterations):
    task = asyncio.create_task(run_bash("sleep 600 & wait", tmp_path))
    for _ in range(loop_iterations):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task], timeout=60)
    assert task.cancelled()
