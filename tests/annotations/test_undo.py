"""Undo reverts every file and updates the annotation, or else reports what it did not do."""

from difflib import unified_diff

import pytest
from msgspec import msgpack
from msgspec.json import decode

from patchloop.annotations.schema import Refused, SessionRequest
from patchloop.annotations.store.annotation_store import AnnotationStore
from patchloop.annotations.store.changes import (
    CheckoutChange,
    FileVersions,
    insert_change,
    undo_latest_change,
)
from patchloop.annotations.store.lifecycle import (
    MAX_THREAD_MESSAGES,
    AnnotationUpdate,
    build_closing_update,
)
from tests.support.disk import fill_disk, run_on_tmpfs
from tests.support.repos import write_files
from tests.support.server import PAGE_URL, build_annotation_body

ORIGINAL_FILES = {"a.css": "top\n\ngray\n", "b.css": "top\n\ngray\n"}
CHANGED_FILES = {"a.css": "top\n\ngreen\n", "b.css": "top\n\ngreen\n"}
# An edit to a context line makes the reverse patch fail, so Undo needs a three-way merge.
CONTEXT_EDIT = {"b.css": "edited\n\ngreen\n"}
REVERT_CASES = pytest.mark.parametrize(
    ("later_edits", "expected_files"),
    [({}, ORIGINAL_FILES), (CONTEXT_EDIT, ORIGINAL_FILES | {"b.css": "edited\n\ngray\n"})],
    ids=["reverse-patch", "three-way-merge"],
)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


async def create_resolved_annotation(store, checkout, later_edits):
    """Write `CHANGED_FILES` and `later_edits`, and return the annotation that made the change."""
    write_files(checkout, CHANGED_FILES | later_edits)
    files, patch_lines = {}, []
    for name, before in ORIGINAL_FILES.items():
        after = CHANGED_FILES[name]
        files[name] = FileVersions(before.encode(), after.encode())
        patch_lines += unified_diff(
            after.splitlines(True), before.splitlines(True), f"a/{name}", f"b/{name}"
        )
    change = CheckoutChange(str(checkout), files, "".join(patch_lines).encode())
    session = decode(await store.open_session(SessionRequest(PAGE_URL)))
    annotation = decode(await store.create_annotation(session["id"], build_annotation_body()))
    await store.database.run_write(
        lambda transaction: insert_change(store, transaction, annotation["id"], change)
    )
    update = build_closing_update("resolved", "Done")
    return decode(await store.update_annotation(annotation["id"], update))


async def assert_undo_changes_nothing(store, checkout, annotation, expected_status, message):
    files, last_sequence = read_files(checkout), store.get_last_sequence()
    with pytest.raises(Refused, match=message, check=lambda error: error.status == expected_status):
        await undo_latest_change(store, annotation["id"])
    assert read_files(checkout) == files
    assert decode(store.get_annotation(annotation["id"])) == annotation
    assert store.get_last_sequence() == last_sequence


async def assert_undo_succeeds(store, checkout, annotation, expected_files):
    undone = decode(await undo_latest_change(store, annotation["id"]))
    assert read_files(checkout) == expected_files
    assert (undone["status"], undone["resolvedBy"]) == ("dismissed", "human")
    assert "change" not in undone
    return undone


@pytest.fixture
def checkout(tmp_path):
    return tmp_path.resolve() / "checkout"


@REVERT_CASES
async def test_undo_reverts_every_file(store, checkout, later_edits, expected_files):
    annotation = await create_resolved_annotation(store, checkout, later_edits)
    await assert_undo_succeeds(store, checkout, annotation, expected_files)


async def test_second_undo_is_refused(store, checkout):
    annotation = await create_resolved_annotation(store, checkout, {})
    undone = await assert_undo_succeeds(store, checkout, annotation, ORIGINAL_FILES)
    await assert_undo_changes_nothing(store, checkout, undone, 409, "no change to undo")


async def test_conflict_in_one_file_reverts_no_file(store, checkout):
    annotation = await create_resolved_annotation(store, checkout, {"b.css": "top\n\nteal\n"})
    await assert_undo_changes_nothing(store, checkout, annotation, 409, "b.css have changed since")


async def test_rejected_annotation_update_reverts_no_file(store, checkout):
    annotation = await create_resolved_annotation(store, checkout, {})
    full_thread = [{"role": "agent", "content": "Done"}] * MAX_THREAD_MESSAGES
    update = AnnotationUpdate({"thread": full_thread})
    annotation = decode(await store.update_annotation(annotation["id"], update))
    await assert_undo_changes_nothing(store, checkout, annotation, 413, "`thread`")


def test_change_in_stored_format_1_is_decoded():
    stored = {"folder": "/shop", "files": {"a.css": [None, b"new"]}, "reverse_patch": b"patch"}
    change = msgpack.decode(msgpack.encode(stored), type=CheckoutChange)
    assert change == CheckoutChange("/shop", {"a.css": FileVersions(None, b"new")}, b"patch")


async def check_undo_with_full_checkout(mount_point, store_directory, later_edits, expected_files):
    store, checkout = AnnotationStore(store_directory), mount_point / "checkout"
    annotation = await create_resolved_annotation(store, checkout, later_edits)
    with fill_disk(mount_point, free_bytes=4096):  # enough for one of the two files
        await assert_undo_changes_nothing(store, checkout, annotation, 503, "No space left")
    await assert_undo_succeeds(store, checkout, annotation, expected_files)
    await store.database.close()


@pytest.mark.slow
@REVERT_CASES
def test_undo_changes_nothing_if_the_checkout_disk_is_full(tmp_path, later_edits, expected_files):
    arguments = (tmp_path / "store", later_edits, expected_files)
    run_on_tmpfs(tmp_path / "tmpfs", check_undo_with_full_checkout, *arguments)


async def check_undo_with_full_store(mount_point, checkout, later_edits, expected_files):
    store = AnnotationStore(mount_point / "store")
    annotation = await create_resolved_annotation(store, checkout, later_edits)
    with fill_disk(mount_point), pytest.raises(Refused, match="files were reverted, but the note"):
        await undo_latest_change(store, annotation["id"])
    assert read_files(checkout) == expected_files
    assert decode(store.get_annotation(annotation["id"])) == annotation
    await assert_undo_succeeds(store, checkout, annotation, expected_files)
    await store.database.close()


@pytest.mark.slow
@REVERT_CASES
def test_undo_can_be_retried_if_the_store_disk_is_full(
    tmp_path, checkout, later_edits, expected_files
):
    arguments = (checkout, later_edits, expected_files)
    run_on_tmpfs(tmp_path / "tmpfs", check_undo_with_full_store, *arguments)
