"""Helpers for asyncio tasks."""

import asyncio
from collections.abc import Callable
from typing import Any

_POLL_INTERVAL = 0.005


async def wait_until[T](condition: Callable[[], T | None], timeout: float) -> T | None:
    """Return the first true value of `condition()`, or None after at least `timeout` seconds.

    An agent's event stream can lag behind its other connections. The timeout is counted in
    polls, so time in which the event loop is blocked, and reads no events, does not use it up.
    """
    for _ in range(int(timeout / _POLL_INTERVAL)):
        if value := condition():
            return value
        await asyncio.sleep(_POLL_INTERVAL)
    return condition() or None


async def cancel_tasks(*tasks: asyncio.Future[Any]) -> None:
    """Cancel `tasks`, wait until they have finished, and discard their exceptions."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
