"""Server-sent events."""

import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from patchloop.annotations.store.database import EventRecord
from patchloop.annotations.store.listeners import MAX_QUEUED_EVENTS, EventListener
from tests.support.polling import wait_until
from tests.support.server import run_server


def parse_events(response):
    """Yield each event as a dictionary of its fields, such as `event`, `id` and `data`."""
    event = {}
    for line in response.iter_lines():
        name, _, value = line.partition(": ")
        if name:
            event[name] = json.loads(value) if name == "data" else value
        elif event:
            yield event
            event = {}


def build_stream_request(session_id):
    return f"GET /sessions/{session_id}/events HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


def wait_for_listener_count(server, expected_count):
    wait_until(lambda: server.get_json("/status")["activeListeners"] == expected_count)


@pytest.mark.parametrize("path_template", ["/events", "/sessions/{}/events"])
def test_events_arrive_live_and_are_replayed(shared_server, path_template):
    session_id = shared_server.create_session()
    stream_path = path_template.format(session_id)
    with shared_server.http.stream("GET", stream_path) as response:
        annotation = shared_server.create_annotation(session_id)
        annotation_path = f"/annotations/{annotation['id']}"
        updated = shared_server.post_json(f"{annotation_path}/thread", role="agent", content="Hi")
        shared_server.http.delete(annotation_path)
        live_events = list(islice(parse_events(response), 4))
    assert response.headers["content-type"] == "text/event-stream"
    assert response.headers["cache-control"] == "no-cache"
    assert [(event["event"], event["data"]["payload"]) for event in live_events] == [
        ("annotation.created", annotation),
        ("annotation.updated", updated),
        ("thread.message", {**updated["thread"][0], "annotationId": annotation["id"]}),
        ("annotation.deleted", updated),
    ]
    assert all(event["id"] == str(event["data"]["sequence"]) for event in live_events)

    headers = {"Last-Event-ID": live_events[0]["id"]}
    with shared_server.http.stream("GET", stream_path, headers=headers) as response:
        new_annotation = shared_server.create_annotation(session_id)
        *replayed_events, new_event = islice(parse_events(response), 4)
    assert replayed_events == live_events[1:]
    assert new_event["data"]["payload"] == new_annotation


def test_agent_stream_starts_with_the_backlog_of_its_domain(shared_server):
    session_id = shared_server.create_session("http://localhost:7001/")
    pending = shared_server.create_annotation(session_id)
    with shared_server.http.stream("GET", "/events?agent=true&domain=localhost:7001") as response:
        events = parse_events(response)
        backlog_event, sync_event = next(events), next(events)
        shared_server.create_annotation()  # on another host
        new_annotation = shared_server.create_annotation(session_id)
        assert next(events)["data"]["payload"] == new_annotation
    assert (backlog_event["id"], backlog_event["data"]["payload"]) == ("0", pending)
    assert (sync_event["event"], sync_event["data"]["count"]) == ("sync.complete", 1)


def test_action_is_sent_to_listening_agents_without_an_id(shared_server):
    annotation = shared_server.create_annotation()
    session_path = f"/sessions/{annotation['sessionId']}"
    with shared_server.http.stream("GET", f"{session_path}/events?agent=true") as response:
        result = shared_server.post_json(f"{session_path}/action", output="# Feedback")
        event = next(parse_events(response))
    assert (result["annotationCount"], result["delivered"]["total"]) == (1, 1)
    assert (event["event"], event.get("id")) == ("action.requested", None)
    assert event["data"]["payload"]["annotations"] == [annotation]
    wait_for_listener_count(shared_server, 0)


async def test_listener_discards_its_queue_when_it_overflows():
    listener = EventListener(lambda session_id: True, is_agent=False)
    event = EventRecord(1, "annotation.created", "session", "timestamp", b"{}")
    for _ in range(MAX_QUEUED_EVENTS + 2):
        listener.enqueue_event(event)
    assert await listener.receive_events() is None
    listener.enqueue_event(event)
    assert await listener.receive_events() == [event]


@pytest.mark.slow
def test_stalled_listener_blocks_no_write_and_misses_no_event(shared_server):
    session_id, event_count = shared_server.create_session(), MAX_QUEUED_EVENTS + 600

    def create_annotation(index):
        padding = "a" * 50_000 if index < 200 else ""  # fills the socket buffers
        return shared_server.create_annotation(session_id, padding=padding)["id"]

    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
        connection.connect(("127.0.0.1", shared_server.port))
        connection.sendall(build_stream_request(session_id))
        with connection.makefile("rb") as lines, ThreadPoolExecutor(4) as executor:
            assert b"200" in lines.readline()
            created_ids = list(executor.map(create_annotation, range(event_count)))
            id_lines = (line for line in lines if line.startswith(b"id:"))
            sequences = [int(line.removeprefix(b"id:")) for line in islice(id_lines, event_count)]
    assert sequences == list(range(sequences[0], sequences[0] + event_count))
    # The listing spans several pages of the store.
    listed = shared_server.get_json(f"/sessions/{session_id}/pending")["annotations"]
    assert sorted(annotation["id"] for annotation in listed) == sorted(created_ids)


@pytest.mark.slow
def test_event_reaches_a_thousand_listeners(shared_server):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, hard_limit), hard_limit))
    session_id = shared_server.create_session()
    address = ("127.0.0.1", shared_server.port)
    connections = [socket.create_connection(address) for _ in range(1000)]
    for connection in connections:
        connection.sendall(build_stream_request(session_id))
    wait_for_listener_count(shared_server, 1000)
    annotation_id = shared_server.create_annotation(session_id)["id"].encode()
    for connection in connections:
        with connection, connection.makefile("rb") as lines:
            assert annotation_id in next(line for line in lines if line.startswith(b"data:"))
    wait_for_listener_count(shared_server, 0)


@pytest.mark.slow
def test_sigterm_ends_an_open_stream():
    with run_server() as server, server.http.stream("GET", "/events") as response:
        server.process.terminate()
        assert response.read() == b": connected\n\n"
        assert server.process.wait(60) == 0
