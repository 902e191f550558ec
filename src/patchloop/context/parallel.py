"""Run indexing jobs concurrently, and in worker processes."""

import asyncio
import pickle
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, cast


async def run_concurrently[T](*coroutines: Coroutine[Any, Any, T]) -> list[T]:
    """Run `coroutines` in a task group, and raise the first error without its exception group."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        first_error = errors.exceptions[0]
        raise first_error from first_error.__cause__
    return [task.result() for task in tasks]


async def run_in_subprocess[T](job: Callable[[], T]) -> T:
    """Run a picklable `job` in a new process, or in a thread if that process fails."""
    # ProcessPoolExecutor does not fit a library call: `spawn` and `forkserver` run the caller's
    # script again unless it has a `__main__` guard, and `fork` is unsafe with our threads.
    with suppress(OSError):
        # -P keeps the working directory, which may be an untrusted repository, off `sys.path`.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", f"from {__name__} import run_worker; run_worker()"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        try:
            output, _ = await process.communicate(pickle.dumps(job))
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode == 0:
            with suppress(pickle.UnpicklingError, EOFError):  # a start-up hook wrote to stdout
                return cast(T, pickle.loads(output))
    return await asyncio.to_thread(job)


def run_worker() -> None:
    """Read a pickled job from stdin, and write its pickled result to stdout."""
    job = pickle.load(sys.stdin.buffer)
    pickle.dump(job(), sys.stdout.buffer)
