"""The changes applied to the user's checkout for an annotation, and their Undo."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple, Self

from msgspec import Struct, field, msgpack

from patchloop.annotations.schema import JsonObject, Message, Refused
from patchloop.annotations.store.annotation_store import AnnotationStore
from patchloop.annotations.store.database import Transaction
from patchloop.annotations.store.lifecycle import AnnotationUpdate
from patchloop.workspace.apply import apply_patch_atomically
from patchloop.workspace.git import GitError, build_git_env, run_git_bytes
from patchloop.workspace.transaction import (
    FileContent,
    FileWriteError,
    PatchConflictError,
    write_files_atomically,
)
from patchloop.workspace.tree import WorkTree


class FileVersions(NamedTuple):
    """A file's content before and after a change. None means that the file does not exist."""

    before: bytes | None
    after: bytes | None


class CheckoutChange(Struct):
    """Stored in the `changes` table as MessagePack, so the encoded field names are fixed."""

    directory: str = field(name="folder")
    files: dict[str, FileVersions]
    reverse_patch: bytes

    @classmethod
    async def from_tree(cls, work_tree: WorkTree, tree_id: str, directory: Path) -> Self:
        """Return the change from the base of `work_tree` to `tree_id`, for `directory`."""

        async def read_blob(revision: str, path: str) -> bytes | None:
            try:
                return await run_git_bytes(work_tree.root, "cat-file", "blob", f"{revision}:{path}")
            except GitError:
                return None

        files = {
            path: FileVersions(
                await read_blob(work_tree.base, path), await read_blob(tree_id, path)
            )
            for path in await work_tree.list_changed_paths(tree_id)
        }
        reverse_patch = await WorkTree(work_tree.root, tree_id).diff_tree(work_tree.base)
        return cls(str(directory), files, reverse_patch)

    def revert_files(self) -> None:
        """Revert the change in all of its files or in none. Later edits to other lines remain.

        Raise `PatchConflictError` or `FileWriteError`. Reverting twice is harmless.
        """
        directory = Path(self.directory)
        try:
            apply_patch_atomically(directory, self.reverse_patch)
        except PatchConflictError:  # an edit to a context line; a three-way merge may succeed
            write_files_atomically(directory, self._merge_reverted_files())

    def _merge_reverted_files(self) -> dict[str, FileContent | None]:
        reverted_files: dict[str, FileContent | None] = {}
        for name, versions in self.files.items():
            path = Path(self.directory, name)
            try:
                current = path.read_bytes() if path.is_file() else None
                reverted = _compute_reverted_content(path, current, versions)
            except OSError as error:
                raise FileWriteError(
                    f"Cannot merge {path} ({error.strerror}), so nothing was changed."
                ) from error
            if reverted != current:
                reverted_files[name] = None if reverted is None else FileContent(reverted)
        return reverted_files


def insert_change(
    store: AnnotationStore, transaction: Transaction, annotation_id: str, change: CheckoutChange
) -> int:
    """Return the row id. Call this before applying `change`, so Undo works after a crash."""
    store.apply_update(transaction, annotation_id, AnnotationUpdate(_build_change_field(change)))
    cursor = transaction.connection.execute(
        "INSERT INTO changes VALUES (NULL, ?, ?)", (annotation_id, msgpack.encode(change))
    )
    return cursor.lastrowid or 0


def delete_change(transaction: Transaction, annotation_id: str, change_id: int) -> JsonObject:
    """Return the annotation's `change` field for the latest change that remains."""
    transaction.connection.execute(
        "DELETE FROM changes WHERE id = ? AND note = ?", [change_id, annotation_id]
    )
    latest = _read_latest_change(transaction, annotation_id)
    return _build_change_field(latest[1] if latest else None)


async def undo_latest_change(store: AnnotationStore, annotation_id: str) -> bytes:
    """Revert the annotation's latest change and dismiss the annotation."""
    files_reverted = False

    def dismiss_and_revert(transaction: Transaction) -> bytes:
        nonlocal files_reverted
        # A resolved annotation must become pending before it can be dismissed.
        store.apply_update(transaction, annotation_id, AnnotationUpdate({"status": "pending"}))
        latest = _read_latest_change(transaction, annotation_id)
        if not latest:
            raise Refused(409, "This note has no change to undo.")
        change_id, change = latest
        fields = delete_change(transaction, annotation_id, change_id)
        fields |= {"status": "dismissed", "resolvedBy": "human"}
        update = AnnotationUpdate(fields, Message("human", "Undid the change."))
        body = store.apply_update(transaction, annotation_id, update)
        # The files come last: `Refused` rolls back the updates above, but not a file write.
        try:
            change.revert_files()
        except PatchConflictError as error:
            raise Refused(409, str(error)) from error
        except FileWriteError as error:
            raise Refused(503, str(error)) from error
        files_reverted = True
        return body

    try:
        return await store.database.run_write(dismiss_and_revert)
    except Refused as error:
        if not files_reverted:
            raise
        message = f"The files were reverted, but the note was not updated. {error}"
        raise Refused(error.status, message) from error


def _read_latest_change(
    transaction: Transaction, annotation_id: str
) -> tuple[int, CheckoutChange] | None:
    query = "SELECT id, edit FROM changes WHERE note = ? ORDER BY id DESC LIMIT 1"
    row = transaction.connection.execute(query, [annotation_id]).fetchone()
    return (row[0], msgpack.decode(row[1], type=CheckoutChange)) if row else None


def _build_change_field(change: CheckoutChange | None) -> JsonObject:
    return {"change": {"files": list(change.files)} if change else None}


def _compute_reverted_content(
    path: Path, current: bytes | None, versions: FileVersions
) -> bytes | None:
    """Return `current` without the change in `versions`, or raise `PatchConflictError`."""
    if path.resolve() == path:  # no symlink leads to another file
        if current in versions:
            return versions.before
        if current is not None and versions.before is not None and versions.after is not None:
            merged = _merge_three_way(current, base=versions.after, other=versions.before)
            if merged is not None:
                return merged
    raise PatchConflictError(
        f"The same lines of {path.name} have changed since. "
        "Undo the later changes first, or edit the file manually."
    )


def _merge_three_way(current: bytes, *, base: bytes, other: bytes) -> bytes | None:
    """Return None if there is a conflict."""
    inputs = {"current": current, "base": base, "other": other}
    with tempfile.TemporaryDirectory() as directory:
        for name, content in inputs.items():
            Path(directory, name).write_bytes(content)
        command = ["git", "merge-file", "--stdout", *inputs]
        process = subprocess.run(command, cwd=directory, env=build_git_env(), capture_output=True)
    return process.stdout if process.returncode == 0 else None
