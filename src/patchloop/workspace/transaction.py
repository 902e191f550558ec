"""Change several files of a user's checkout: all of them or none.

New contents are first written to temporary files on the same file system, so a full disk fails
before any file changes. The commit then only renames, and keeps each old file for a rollback.
"""

import errno
import os
import signal
import stat
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from patchloop.errors import Interruption, PatchloopError
from patchloop.workspace.snapshot import remove_path

type FileType = Literal["regular", "executable", "symlink"]


class FileContent(NamedTuple):
    data: bytes  # for a symlink, its target
    file_type: FileType | None = None  # None keeps the mode of an existing file


class FileWriteError(PatchloopError):
    """The file system rejected a write. No file was changed, unless this is a `RollbackError`."""


class DiskFullError(FileWriteError, Interruption):
    """The same write can succeed after disk space is freed."""


class RollbackError(FileWriteError):
    """Some files remain changed. The message lists them, with their backups."""


class PatchConflictError(PatchloopError):
    """The patch does not apply to the current files. No file was changed."""


def write_files_atomically(root: Path, changes: Mapping[str, FileContent | None]) -> None:
    """Write each path of `changes`, relative to `root`. A value of None deletes the file.

    Like git, this never follows a symlink below `root`, creates missing directories, and removes
    the directories that a deletion leaves empty.
    """
    paths = {resolve_child_path(root, name): content for name, content in changes.items()}
    transaction = _FileTransaction(root, paths)
    with _defer_termination_signals():
        try:
            transaction.stage_files()
            transaction.commit_files()
        except BaseException as error:
            if unrestored_paths := transaction.roll_back():
                raise RollbackError(
                    f"Cannot write {transaction.current_path} ({error!r}), and the rollback "
                    f"failed. Restore these paths manually: {', '.join(unrestored_paths)}."
                ) from error
            if isinstance(error, OSError):
                raise _convert_error(transaction.current_path, error) from error
            raise
        transaction.remove_backups()


def resolve_child_path(root: Path, name: str) -> Path:
    """Return `root / name`. Raise `FileWriteError` unless `name` is strictly below `root`."""
    relative_path = PurePosixPath(name)
    if relative_path.is_absolute() or not relative_path.parts or ".." in relative_path.parts:
        raise FileWriteError(f"`{name}` is not a path inside {root}, so nothing was changed.")
    return root / relative_path


def get_file_mode(root: Path, path: Path) -> int:
    """Return the `st_mode` of `path`, or 0 if it is missing or lies beyond a symlink."""
    mode = stat.S_IFDIR
    for part in path.relative_to(root).parts:
        if not stat.S_ISDIR(mode):
            return 0
        root /= part
        try:
            mode = root.lstat().st_mode
        except FileNotFoundError:
            return 0
    return mode


def _find_existing_parent(root: Path, path: Path) -> Path:
    """Return the deepest directory above `path` that is reachable from `root` without a symlink."""
    directory = root
    for part in path.relative_to(root).parts[:-1]:
        if not (directory / part).is_dir(follow_symlinks=False):
            break
        directory /= part
    return directory


class _FileTransaction:
    """Each step is recorded before it runs, so an exception at any point can be rolled back."""

    def __init__(self, root: Path, changes: Mapping[Path, FileContent | None]) -> None:
        self.current_path = root  # for the error message
        self._root = root
        self._writes = {path: content for path, content in changes.items() if content is not None}
        self._deletions = {path for path, content in changes.items() if content is None}
        self._staged_files: dict[Path, Path] = {}
        self._backups: dict[Path, Path] = {}
        self._undo_steps: list[tuple[Path, Callable[[], None]]] = []

    def stage_files(self) -> None:
        """Validate every path and write the new contents. No existing file changes."""
        for path in sorted(self._deletions):
            self.current_path = path
            if not self._path_exists(path):
                self._deletions.remove(path)
            elif path.is_dir(follow_symlinks=False):
                raise IsADirectoryError(errno.EISDIR, "it is a directory")
        for path, content in self._writes.items():
            self.current_path = path
            self._check_writable(path)
            staged_file = _choose_temporary_path(_find_existing_parent(self._root, path))
            self._staged_files[path] = staged_file
            _create_file(staged_file, content, get_file_mode(self._root, path))

    def commit_files(self) -> None:
        for path in sorted(self._deletions):
            self.current_path = path
            path.rename(self._register_backup(path))
        for path, staged_file in self._staged_files.items():
            self.current_path = path
            self._create_parents(path)
            if self._path_exists(path):
                backup = self._register_backup(path)
                try:
                    os.link(path, backup, follow_symlinks=False)  # `path` exists throughout
                except OSError:  # a directory, or a file system without hard links
                    path.rename(backup)
            self._replace_file(staged_file, path)

    def roll_back(self) -> list[str]:
        """Undo every step. Return a description of each path that could not be restored."""
        failures: dict[Path, str] = {}
        for path, undo_step in reversed(self._undo_steps):
            try:
                undo_step()
            except OSError:
                backup = self._backups.get(path)
                failures[path] = f"{path} (the original is {backup})" if backup else str(path)
        for staged_file in self._staged_files.values():
            with suppress(OSError):
                staged_file.unlink()
        return list(failures.values())

    def remove_backups(self) -> None:
        for backup in self._backups.values():
            with suppress(OSError):  # it moved with its directory, which is a backup too
                remove_path(backup)
        for path in self._deletions:
            with suppress(OSError):  # `rmdir` fails at the first directory that is not empty
                parent = _find_existing_parent(self._root, path)
                while parent != self._root and not parent.samefile("."):
                    parent.rmdir()
                    parent = parent.parent

    def _path_exists(self, path: Path) -> bool:
        return get_file_mode(self._root, path) != 0

    def _check_writable(self, path: Path) -> None:
        for relative_parent in path.relative_to(self._root).parents[:-1]:
            parent = self._root / relative_parent
            is_file = self._path_exists(parent) and not parent.is_dir(follow_symlinks=False)
            if parent in self._writes or (is_file and parent not in self._deletions):
                raise NotADirectoryError(errno.ENOTDIR, f"{parent} is not a directory")
        if self._path_exists(path) and path.is_dir(follow_symlinks=False):
            for directory, _, names in path.walk(on_error=_raise_error):
                if any(directory / name not in self._deletions for name in names):
                    raise IsADirectoryError(errno.EISDIR, "it is a directory that contains files")

    def _create_parents(self, path: Path) -> None:
        while (parent := _find_existing_parent(self._root, path)) != path.parent:
            self._create_directory(parent / path.relative_to(parent).parts[0])

    def _create_directory(self, path: Path) -> None:
        def remove_directory() -> None:
            if path.is_dir(follow_symlinks=False):
                path.rmdir()

        self._undo_steps.append((path, remove_directory))
        path.mkdir()

    def _replace_file(self, staged_file: Path, path: Path) -> None:
        def remove_file() -> None:
            if not staged_file.exists(follow_symlinks=False):  # the rename succeeded
                path.unlink()

        if not self._path_exists(path):  # otherwise restoring the backup overwrites the new file
            self._undo_steps.append((path, remove_file))
        staged_file.replace(path)

    def _register_backup(self, path: Path) -> Path:
        backup = self._backups[path] = _choose_temporary_path(path.parent)
        self._undo_steps.append((path, lambda: _restore_backup(backup, path)))
        return backup


def _choose_temporary_path(directory: Path) -> Path:
    return directory / f".patchloop-{os.urandom(6).hex()}.tmp"


def _create_file(path: Path, content: FileContent, previous_mode: int) -> None:
    """Create `path` with the permissions of the file that it will replace, if there is one."""
    if content.file_type == "symlink":
        path.symlink_to(os.fsdecode(content.data))
        return
    default_mode = 0o777 if content.file_type == "executable" else 0o666
    path.touch(default_mode, exist_ok=False)
    with path.open("wb") as file:
        if stat.S_ISREG(previous_mode):  # before the write, so private data is never readable
            os.fchmod(file.fileno(), _compute_permissions(previous_mode, content.file_type))
        file.write(content.data)
        file.flush()
        os.fsync(file.fileno())  # some file systems report a full disk only here


def _compute_permissions(previous_mode: int, file_type: FileType | None) -> int:
    permissions = previous_mode & 0o777
    was_executable = bool(permissions & stat.S_IXUSR)
    if file_type == "executable" and not was_executable:
        return permissions | (permissions & 0o444) >> 2  # executable wherever it is readable
    if file_type == "regular" and was_executable:
        return permissions & ~0o111
    return permissions


def _restore_backup(backup: Path, path: Path) -> None:
    if backup.exists(follow_symlinks=False):
        backup.replace(path)
        backup.unlink(missing_ok=True)  # rename() is a no-op between two links to one inode


def _raise_error(error: OSError) -> None:
    raise error


def _convert_error(path: Path, error: OSError) -> FileWriteError:
    message = f"Cannot write {path} ({error.strerror}), so nothing was changed."
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFullError(f"{message} Free some disk space and try again.")
    return FileWriteError(f"{message} Correct that and try again.")


@contextmanager
def _defer_termination_signals() -> Iterator[None]:
    """Deliver SIGINT, SIGTERM and SIGHUP after the block, unless the application handles them."""
    received_signals: list[int] = []
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    handler = signal.getsignal(number)
                    if handler in (signal.SIG_DFL, signal.default_int_handler):
                        stack.callback(signal.signal, number, handler)
                        signal.signal(number, lambda number, _: received_signals.append(number))
            yield
    finally:
        for received_signal in received_signals:
            signal.raise_signal(received_signal)
