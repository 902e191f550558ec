"""The Python client, and through it the leases of `POST /watch`."""

import asyncio
import socket
from contextlib import aclosing

import pytest

from patchloop.annotations import Client, Refused, ServerDown, sort_by_priority
from tests.support.polling import wait_until_async


@pytest.fixture
async def client(shared_server):
    async with Client(shared_server.url) as client:
        yield client


async def wait_for_watcher_count(server, expected_count):
    await wait_until_async(lambda: server.get_json("/status")["agentListeners"] == expected_count)


async def test_each_annotation_goes_to_one_watcher(shared_server, client):
    session_id = shared_server.create_session()
    watchers = [asyncio.create_task(client.watch(session_id)) for _ in range(3)]
    await wait_for_watcher_count(shared_server, 3)
    created_ids = []
    for remaining_count in (2, 1, 0):
        created_ids.append(shared_server.create_annotation(session_id)["id"])
        await wait_for_watcher_count(shared_server, remaining_count)
    batches = await asyncio.gather(*watchers)
    assert sorted(annotation.id for batch in batches for annotation in batch) == sorted(created_ids)
    assert await client.watch(session_id, timeout_seconds=0) == []
    assert len(await client.get_pending(session_id)) == 3


@pytest.mark.slow
async def test_batch_window_collects_annotations_by_priority(shared_server, client):
    session_id = shared_server.create_session()
    watcher = asyncio.create_task(client.watch(session_id, batch_window_seconds=3))
    await wait_for_watcher_count(shared_server, 1)
    for severity in ("suggestion", "important", "blocking"):
        shared_server.create_annotation(session_id, severity=severity)
    batch = await watcher
    assert [annotation.severity for annotation in batch] == ["blocking", "important", "suggestion"]
    assert sort_by_priority(await client.get_pending(session_id)) == batch


@pytest.mark.slow
async def test_annotation_is_claimed_again_after_its_lease_expires(shared_server, client):
    session_id = shared_server.create_annotation()["sessionId"]
    [claimed] = await client.watch(session_id, lease_seconds=0.1)
    assert await client.watch(session_id) == [claimed]


async def test_disconnected_watcher_claims_nothing(shared_server, client):
    session_id = shared_server.create_session()
    watcher = asyncio.create_task(client.watch(session_id))
    await wait_for_watcher_count(shared_server, 1)
    watcher.cancel()
    await wait_for_watcher_count(shared_server, 0)
    shared_server.create_annotation(session_id)
    assert len(await client.watch(session_id, timeout_seconds=0)) == 1


async def test_annotation_with_a_question_is_claimable_only_after_the_answer(shared_server, client):
    session_id = shared_server.create_annotation()["sessionId"]
    [annotation] = await client.watch(session_id, lease_seconds=0.001)
    await client.reply(annotation.id, "Which green?")
    assert await client.watch(session_id, timeout_seconds=0.05) == []
    watcher = asyncio.create_task(client.watch(session_id))
    await wait_for_watcher_count(shared_server, 1)
    await client.reply(annotation.id, "Moss", role="human")
    [answered] = await watcher
    assert [message.content for message in answered.thread] == ["Which green?", "Moss"]


async def test_client_creates_and_resolves_an_annotation(shared_server, client):
    session = await client.create_session("http://localhost:3000/", "shop")
    assert session in await client.list_sessions()
    template = await client.get(shared_server.create_annotation()["id"])
    annotation = await client.create(session.id, template)
    assert (await client.acknowledge(annotation.id)).status == "acknowledged"
    resolved = await client.resolve(annotation.id, "Done")
    assert (await client.get_session(session.id)).annotations == [resolved]


async def test_client_dismisses_and_deletes_an_annotation(shared_server, client):
    annotation_id = shared_server.create_annotation()["id"]
    assert (await client.dismiss(annotation_id, "No")).status == "dismissed"
    await client.delete(annotation_id)
    with pytest.raises(Refused, check=lambda error: error.status == 404):
        await client.get(annotation_id)


async def test_client_replays_events(shared_server, client):
    session_id = shared_server.create_session()
    async with aclosing(client.events(session_id, after=0)) as events:
        event = await anext(events)
    assert (event.type, event.payload["id"]) == ("session.created", session_id)


async def test_events_of_an_unknown_session_are_refused(client):
    with pytest.raises(Refused, match="sessionId", check=lambda error: error.status == 404):
        await anext(client.events("none"))


@pytest.mark.parametrize("annotation_id", ["", "..", "a/b", "a?b"])
async def test_malformed_id_is_not_found(client, annotation_id):
    with pytest.raises(Refused, check=lambda error: error.status == 404):
        await client.get(annotation_id)


async def test_connection_error_says_how_to_start_a_server():
    with socket.socket() as closed_port:  # bound, but not listening
        closed_port.bind(("127.0.0.1", 0))
        async with Client(f"http://127.0.0.1:{closed_port.getsockname()[1]}") as client:
            with pytest.raises(ServerDown, match="patchloop serve"):
                await client.get_all_pending()
