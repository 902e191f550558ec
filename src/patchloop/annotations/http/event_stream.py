"""The store's events as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator

from msgspec import Raw
from msgspec.json import decode, encode
from sse_starlette import EventSourceResponse, ServerSentEvent

from patchloop.annotations.store.annotation_store import AnnotationStore, SessionFilter
from patchloop.annotations.store.database import EventRecord, format_timestamp
from patchloop.annotations.store.subscriptions import follow_events, subscribe_to_events

_PING_INTERVAL_SECONDS = 30
_LINE_SEPARATOR = "\n"


def build_event_stream_response(
    store: AnnotationStore,
    session_filter: SessionFilter,
    *,
    is_agent: bool,
    last_event_id: int | None,
) -> EventSourceResponse:
    """Replay the events after `last_event_id`, if it is given, and then stream new events."""
    after_sequence = store.get_last_sequence()
    if last_event_id is not None:
        after_sequence = min(last_event_id, after_sequence)
    includes_backlog = is_agent and not session_filter.session_id and last_event_id is None

    async def generate_events() -> AsyncIterator[ServerSentEvent]:
        with subscribe_to_events(store, session_filter, is_agent=is_agent) as listener:
            yield _format_comment("connected")
            if includes_backlog:
                async for backlog_event in _generate_backlog(store, session_filter):
                    yield backlog_event
            async for event in follow_events(store, session_filter, listener, after_sequence):
                # An event that is not stored has no id, so the client keeps its `Last-Event-ID`.
                yield _format_event(event, str(event.sequence) if event.sequence else None)

    return EventSourceResponse(
        generate_events(),
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"},
        ping=_PING_INTERVAL_SECONDS,
        ping_message_factory=lambda: _format_comment("ping"),
    )


async def _generate_backlog(
    store: AnnotationStore, session_filter: SessionFilter
) -> AsyncIterator[ServerSentEvent]:
    """Yield each pending annotation as `annotation.created`, and then `sync.complete`."""
    versions = await store.list_versions(session_filter, pending_only=True)
    timestamp = format_timestamp(time.time())
    for page in store.read_annotation_pages(versions):
        for body in page:
            event = EventRecord(0, "annotation.created", decode(body)["sessionId"], timestamp, body)
            yield _format_event(event, event_id="0")
        await asyncio.sleep(0)  # let other requests run
    domain = session_filter.project or "all"
    summary = encode({"domain": domain, "count": len(versions), "timestamp": timestamp})
    yield ServerSentEvent(summary.decode(), event="sync.complete", sep=_LINE_SEPARATOR)


def _format_event(event: EventRecord, event_id: str | None) -> ServerSentEvent:
    envelope = {
        "type": event.type,
        "sessionId": event.session_id,
        "payload": Raw(event.payload),
        "sequence": event.sequence,
        "timestamp": event.timestamp,
    }
    data = encode(envelope).decode()
    return ServerSentEvent(data, event=event.type, id=event_id, sep=_LINE_SEPARATOR)


def _format_comment(text: str) -> ServerSentEvent:
    return ServerSentEvent(comment=text, sep=_LINE_SEPARATOR)
