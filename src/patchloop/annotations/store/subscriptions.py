"""Wait for the store's events: follow them as a stream, or watch for annotations to claim."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, suppress
from functools import lru_cache

from patchloop.annotations.schema import WatchRequest
from patchloop.annotations.store.annotation_store import AnnotationStore, SessionFilter
from patchloop.annotations.store.database import EventRecord
from patchloop.annotations.store.listeners import EventListener

MAX_WATCH_SECONDS = 300
MAX_BATCH_WINDOW_SECONDS = 60
_LEASE_POLL_SECONDS = 1  # the lease on a pending annotation expires without an event


def subscribe_to_events(
    store: AnnotationStore, session_filter: SessionFilter, *, is_agent: bool
) -> AbstractContextManager[EventListener]:
    @lru_cache(1024)
    def matches_session(session_id: str) -> bool:
        return store.has_session(SessionFilter(session_id, session_filter.project))

    listener = EventListener(matches_session, is_agent=is_agent)
    return store.listeners.register_listener(session_filter.session_id, listener)


async def follow_events(
    store: AnnotationStore,
    session_filter: SessionFilter,
    listener: EventListener,
    after_sequence: int,
) -> AsyncIterator[EventRecord]:
    """Yield each event after `after_sequence` once and in order, until `listener` is closed."""
    live_events = None
    while True:
        if live_events is None:  # at the start, and after the listener's queue overflowed
            last_sequence = store.get_last_sequence()
            for page in store.read_event_pages(session_filter, after_sequence, last_sequence):
                for event in page:
                    yield event
                await asyncio.sleep(0)  # let other requests run during a long replay
            after_sequence = last_sequence
        for event in live_events or ():
            if not event.sequence or event.sequence > after_sequence:
                after_sequence = max(after_sequence, event.sequence)
                yield event
        if listener.is_closed:
            return
        live_events = await listener.receive_events()


async def watch_annotations(
    store: AnnotationStore, request: WatchRequest, project: str | None = None
) -> list[bytes]:
    """Claim the available annotations. If there are none, wait for one and for the batch window.

    Return an empty list on a timeout.
    """
    if request.session_id is not None:
        store.get_session(request.session_id)
    session_filter = SessionFilter(request.session_id, project)
    deadline = time.monotonic() + min(request.timeout_seconds, MAX_WATCH_SECONDS)
    batch_window_seconds = 0.0
    with subscribe_to_events(store, session_filter, is_agent=True) as listener:
        while not listener.is_closed:
            if store.has_claimable_annotation(session_filter):
                await asyncio.sleep(batch_window_seconds)
                if annotations := await store.claim_annotations(
                    session_filter, request.limit, request.lease_seconds
                ):
                    return annotations
            batch_window_seconds = min(request.batch_window_seconds, MAX_BATCH_WINDOW_SECONDS)
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                break
            with suppress(TimeoutError):
                async with asyncio.timeout(min(remaining_seconds, _LEASE_POLL_SECONDS)):
                    await listener.receive_events()
    return []
