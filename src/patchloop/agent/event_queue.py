"""The queue between a running turn and the consumer of its events."""

import asyncio
from collections.abc import AsyncGenerator

from patchloop.events import Event


class EventQueue:
    """An event queue with backpressure.

    A generator gets no signal when its consumer stops iterating without closing it. The turn
    therefore waits on a marker before each step, so that an abandoned stream does no more work.
    """

    def __init__(self) -> None:
        self.consumer_task = asyncio.current_task()
        self._queue: asyncio.Queue[Event | asyncio.Event | None] = asyncio.Queue()
        self._pending_markers: set[asyncio.Event] = set()
        self._has_backpressure = True

    def put_event(self, event: Event | None) -> None:
        """Enqueue `event`. None ends the iteration."""
        self._queue.put_nowait(event)

    def create_consumed_marker(self) -> asyncio.Event:
        """Return a marker that is set when the consumer has read all queued events and resumes."""
        marker = asyncio.Event()
        if self._has_backpressure:
            self._pending_markers.add(marker)
            self._queue.put_nowait(marker)
        else:
            marker.set()
        return marker

    def disable_backpressure(self) -> None:
        """Let the turn finish without its consumer, because a later turn is waiting for it."""
        self._has_backpressure = False
        while self._pending_markers:
            self._pending_markers.pop().set()

    async def iterate_events(self) -> AsyncGenerator[Event]:
        while (item := await self._queue.get()) is not None:
            if isinstance(item, asyncio.Event):
                self._pending_markers.discard(item)
                item.set()
            else:
                yield item
