import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.json import decode

from patchloop.annotations.schema import Message, Refused, SessionRequest
from patchloop.annotations.store.annotation_store import ALL_SESSIONS, AnnotationStore
from patchloop.annotations.store.lifecycle import (
    CLOSED_STATUSES,
    AnnotationUpdate,
    compute_due_time,
    merge_update,
)
from patchloop.errors import PatchloopError
from tests.support.polling import wait_until
from tests.support.repos import make_repo
from tests.support.server import PAGE_URL, build_annotation_body, run_server

SQLITE_SYNCHRONOUS_FULL = 2


async def create_annotation(store):
    session = decode(await store.open_session(SessionRequest(PAGE_URL)))
    return decode(await store.create_annotation(session["id"], build_annotation_body()))


def list_event_sequences(store):
    pages = store.read_event_pages(ALL_SESSIONS, 0, store.get_last_sequence())
    return [event.sequence for page in pages for event in page]


@pytest.mark.slow
def test_sigkill_under_load_loses_no_confirmed_write():
    confirmed = []
    with run_server() as server, ThreadPoolExecutor(8) as executor:
        session_id = server.create_session()

        def write_until_disconnected():
            with suppress(httpx2.TransportError):
                while True:
                    confirmed.append(server.create_annotation(session_id))

        writers = [executor.submit(write_until_disconnected) for _ in range(8)]
        wait_until(lambda: len(confirmed) > 300)
        server.process.kill()
        assert [writer.result() for writer in writers] == [None] * 8
    with run_server() as server:
        pending = server.get_json("/pending")["annotations"]
        stored_by_id = {annotation["id"]: annotation for annotation in pending}
        assert [stored_by_id.get(annotation["id"]) for annotation in confirmed] == confirmed
        assert server.create_annotation(session_id)["id"] not in stored_by_id


@pytest.mark.slow
def test_expired_lease_is_requeued_unless_the_agent_awaits_an_answer(monkeypatch):
    monkeypatch.setenv("PATCHLOOP_ANNOTATION_LEASE", "0.2")
    with run_server() as server:
        awaiting_id, abandoned_id = (server.create_annotation()["id"] for _ in range(2))
        server.post_json(f"/annotations/{awaiting_id}/thread", role="agent", content="Which one?")
        for annotation_id in (awaiting_id, abandoned_id):
            server.post_json(f"/annotations/{annotation_id}/acknowledge")
        [requeued] = server.post_json("/watch")["annotations"]
        assert requeued["id"] == abandoned_id
        assert server.get_json(f"/annotations/{awaiting_id}")["status"] == "acknowledged"


@pytest.mark.slow
def test_server_shows_only_the_annotations_of_its_checkout(tmp_path):
    shop, blog = (make_repo(tmp_path / name, {"a.txt": ""}) for name in ("shop", "blog"))
    with run_server(cwd=shop) as shop_server, run_server(cwd=blog) as blog_server:
        shop_annotation = shop_server.create_annotation()
        blog_annotation = blog_server.create_annotation()
        assert shop_server.get_json("/pending")["annotations"] == [shop_annotation]
        assert blog_server.post_json("/watch")["annotations"] == [blog_annotation]
        assert blog_server.http.get(f"/annotations/{shop_annotation['id']}").status_code == 404
        assert blog_server.http.get(f"/sessions/{shop_annotation['sessionId']}").status_code == 404


async def test_store_is_accessible_only_to_its_owner(store):
    await create_annotation(store)
    paths = [store.directory, *store.directory.iterdir()]
    assert {path.stat().st_mode & 0o077 for path in paths} == {0}


async def test_every_commit_is_synced(store):
    [synchronous] = store.database.writer.execute("PRAGMA synchronous").fetchone()
    assert synchronous == SQLITE_SYNCHRONOUS_FULL


async def test_full_database_refuses_a_write_and_recovers(store):
    session_id = (await create_annotation(store))["sessionId"]
    store.database.writer.execute("PRAGMA max_page_count = 1")
    with pytest.raises(Refused, match="disk is full"):
        await store.create_annotation(session_id, build_annotation_body(comment="a" * 90_000))
    store.database.writer.execute("PRAGMA max_page_count = 1000")
    await store.create_annotation(session_id, build_annotation_body())
    assert len(await store.list_recent_annotations()) == 2


async def test_refused_operation_is_rolled_back_without_the_rest_of_its_commit(store):
    annotation = await create_annotation(store)

    def update_then_refuse(transaction):
        store.apply_update(transaction, annotation["id"], AnnotationUpdate({"comment": "Lost"}))
        raise Refused(409, "Conflict")

    error, body = await asyncio.gather(
        store.database.run_write(update_then_refuse),
        store.update_annotation(annotation["id"], AnnotationUpdate({"x": 70})),
        return_exceptions=True,
    )
    assert isinstance(error, Refused)
    assert (decode(body)["comment"], decode(body)["x"]) == (annotation["comment"], 70)
    assert list_event_sequences(store) == [1, 2, 3]


async def test_deleting_old_events_keeps_annotations_and_the_last_event(store):
    kept, deleted = await create_annotation(store), await create_annotation(store)
    await store.delete_annotation(deleted["id"])
    await store.delete_events_before(time.time() + 1)
    assert list_event_sequences(store) == [2, 5]
    assert decode(store.get_annotation(kept["id"])) == kept


async def test_store_in_format_1_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection:
        connection.executescript(Path(__file__).with_name("store-format-1.sql").read_text())
    store = AnnotationStore(tmp_path)
    [annotation] = await store.list_recent_annotations()
    assert (annotation.status, annotation.thread[0].content) == ("pending", "Moss green")
    assert await store.claim_annotations(ALL_SESSIONS, 5) == [store.get_annotation(annotation.id)]
    await store.database.close()


def test_store_in_a_newer_format_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(PatchloopError, match="newer patchloop"):
        AnnotationStore(tmp_path)


def test_corrupt_store_is_rejected_and_not_modified(tmp_path):
    (tmp_path / "store.db").write_text("Not a database at all.")
    with pytest.raises(PatchloopError, match="Move or delete it"):
        AnnotationStore(tmp_path)
    assert (tmp_path / "store.db").read_text() == "Not a database at all."


STATUSES = st.sampled_from([None, "pending", "acknowledged", *CLOSED_STATUSES])
MESSAGES = st.none() | st.builds(
    Message, st.sampled_from(["human", "agent"]), st.sampled_from(["Yes.", "Which?"])
)


@given(st.lists(st.tuples(STATUSES, MESSAGES), max_size=12))
def test_open_annotation_has_a_due_time_or_awaits_an_answer(updates):
    annotation, due_time = {"status": "pending"}, 0
    for status, message in updates:
        with suppress(Refused):
            updated = merge_update(annotation, AnnotationUpdate({"status": status}, message), 1.0)
            due_time = compute_due_time(annotation, updated, due_time, lease_expiry=9.0)
            annotation = updated
        is_closed = annotation["status"] in CLOSED_STATUSES
        assert is_closed == ("resolvedAt" in annotation)
        if is_closed:
            assert due_time is None
        else:
            assert due_time is not None or annotation["thread"][-1].get("question")
