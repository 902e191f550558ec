"""Distribute events to listeners, each with a bounded queue."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from patchloop.annotations.store.database import EventRecord

MAX_QUEUED_EVENTS = 1000


class EventListener:
    def __init__(self, matches_session: Callable[[str], bool], *, is_agent: bool) -> None:
        self.matches_session = matches_session
        self.is_agent = is_agent
        self.is_closed = False
        self._queue: list[EventRecord] | None = []  # None after an overflow
        self._ready = asyncio.Event()

    def enqueue_event(self, event: EventRecord) -> None:
        if self._queue is not None and len(self._queue) < MAX_QUEUED_EVENTS:
            self._queue.append(event)
        else:
            self._queue = None
        self._ready.set()

    async def receive_events(self) -> list[EventRecord] | None:
        """Wait for an event or for `close`, and return the queued events.

        Return None if the queue overflowed. The caller then reads the events from the store.
        """
        if not self.is_closed:
            await self._ready.wait()
        self._ready.clear()
        events, self._queue = self._queue, []
        return events

    def close(self) -> None:
        self.is_closed = True
        self._ready.set()


class ListenerRegistry:
    def __init__(self) -> None:
        # The key None holds the listeners that are not limited to one session.
        self._listeners_by_session: defaultdict[str | None, set[EventListener]] = defaultdict(set)
        self._is_closed = False

    def __iter__(self) -> Iterator[EventListener]:
        for listeners in self._listeners_by_session.values():
            yield from listeners

    @contextmanager
    def register_listener(
        self, session_id: str | None, listener: EventListener
    ) -> Iterator[EventListener]:
        if self._is_closed:
            listener.close()
        listeners = self._listeners_by_session[session_id]
        listeners.add(listener)
        try:
            yield listener
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners_by_session[session_id]

    def find_listeners(self, session_id: str) -> list[EventListener]:
        global_listeners = self._listeners_by_session.get(None, ())
        return [
            *(listener for listener in global_listeners if listener.matches_session(session_id)),
            *self._listeners_by_session.get(session_id, ()),
        ]

    def publish_events(self, events: Sequence[EventRecord]) -> None:
        for event in events:
            for listener in self.find_listeners(event.session_id):
                listener.enqueue_event(event)

    def close_listeners(self) -> None:
        self._is_closed = True
        for listener in self:
            listener.close()
