"""Wait for a condition, never for a fixed time."""

import time

import anyio.to_thread


def wait_until(condition, timeout=120):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout} s"
        time.sleep(0.02)
    return value


async def wait_until_async(condition, timeout=120):
    """`wait_until` in a thread, so that the event loop keeps running."""
    return await anyio.to_thread.run_sync(wait_until, condition, timeout)
