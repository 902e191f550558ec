"""Back up a directory, and later revert the changes that commands made to it."""

import contextlib
import os
import shutil
import stat
from pathlib import Path

import msgspec

from patchloop.workspace.atomic import write_atomically

# No process can set a file's ctime, so an equal stamp proves that the file is unchanged.
type Stamp = tuple[int, int, int, int]  # mode, inode, size, ctime in nanoseconds
type StampsByPath = dict[bytes, Stamp]


def scan_directory(directory: Path) -> StampsByPath:
    """Stamp every path below `directory` except `.git`, parents first.

    Each directory that lacks read, write or search permission is given it.
    """
    prefix = os.fsencode(directory) + b"/"
    stamps: StampsByPath = {}
    pending_directories = [b""] if directory.is_dir() else []
    while pending_directories:
        parent = pending_directories.pop()
        if not os.access(prefix + parent, os.R_OK | os.W_OK | os.X_OK):
            os.chmod(prefix + parent, 0o755)  # noqa: PTH101
        with os.scandir(prefix + parent) as entries:
            for entry in entries:
                if (name := parent + entry.name) != b".git":
                    stamps[name] = _create_stamp(entry.stat(follow_symlinks=False))
                    if stat.S_ISDIR(stamps[name][0]):
                        pending_directories.append(name + b"/")
    return stamps


def remove_path(path: Path) -> None:
    """Delete a file or a directory tree, including read-only subdirectories."""
    if not path.is_dir(follow_symlinks=False):
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        scan_directory(path)  # makes the remaining directories writable
    shutil.rmtree(path, ignore_errors=True)


def copy_directory(source: Path, target: Path) -> None:
    """Copy the files of `source` into `target`, preserving their timestamps."""
    target.mkdir(parents=True, exist_ok=True)
    _sync_directory(source, target, scan_directory(source), {})


class DirectorySnapshot:
    """An incremental backup: saving and restoring copy only the files that differ."""

    def __init__(self, directory: Path, backup_directory: Path) -> None:
        self.directory = directory
        self.backup_directory = backup_directory
        self._stamps_file = backup_directory.with_name(f"{backup_directory.name}.stamps")
        # The stamps after `restore_and_touch_files`. They are never saved, so that
        # `restore_files` sees the touched files as changed and restores their mtimes.
        self._touched_stamps: StampsByPath | None = None

    def save_files(self) -> None:
        saved_stamps, self._touched_stamps = self._load_stamps(), None
        self._stamps_file.unlink(missing_ok=True)
        if not saved_stamps:
            remove_path(self.backup_directory)
        self.backup_directory.mkdir(parents=True, exist_ok=True)
        current_stamps = scan_directory(self.directory)
        _sync_directory(self.directory, self.backup_directory, current_stamps, saved_stamps)
        self._save_stamps(current_stamps)

    def restore_files(self) -> None:
        """Restore every changed file with its original mtime."""
        stamps, self._touched_stamps = self._load_stamps(), None
        if self._restore_changed_files(stamps):
            self._save_stamps(stamps)

    def restore_and_touch_files(self) -> None:
        """Restore every changed file with the current mtime, so that build tools rebuild it."""
        stamps = self._touched_stamps = self._touched_stamps or self._load_stamps()
        for name in self._restore_changed_files(stamps):
            path = self.directory / os.fsdecode(name)
            os.utime(path, follow_symlinks=False)
            stamps[name] = _create_stamp(path.lstat())

    def _restore_changed_files(self, stamps: StampsByPath) -> list[bytes]:
        """Return the restored paths, and update their entries in `stamps`."""
        self.directory.mkdir(parents=True, exist_ok=True)
        current_stamps = scan_directory(self.directory)
        names = _sync_directory(self.backup_directory, self.directory, stamps, current_stamps)
        for name in names:
            stamps[name] = _create_stamp((self.directory / os.fsdecode(name)).lstat())
        return names

    def _load_stamps(self) -> StampsByPath:
        if not self._stamps_file.exists():
            return {}
        return msgspec.msgpack.decode(self._stamps_file.read_bytes(), type=dict[bytes, Stamp])

    def _save_stamps(self, stamps: StampsByPath) -> None:
        write_atomically(self._stamps_file, msgspec.msgpack.encode(stamps))


def _create_stamp(status: os.stat_result) -> Stamp:
    if stat.S_ISDIR(status.st_mode):
        return stat.S_IFDIR, 0, 0, 0
    return status.st_mode, status.st_ino, status.st_size, status.st_ctime_ns


def _sync_directory(
    source: Path, target: Path, expected: StampsByPath, actual: StampsByPath
) -> list[bytes]:
    """Change `target` from the `actual` to the `expected` state. Return the copied paths."""
    for name in reversed(actual):  # children first, so that their parents still exist
        if expected.get(name) != actual[name]:
            remove_path(target / os.fsdecode(name))
    missing_names = [name for name, stamp in expected.items() if actual.get(name) != stamp]
    for name in missing_names:
        mode, path = expected[name][0], os.fsdecode(name)
        if stat.S_ISDIR(mode):
            (target / path).mkdir(exist_ok=True)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            shutil.copy2(source / path, target / path, follow_symlinks=False)
        else:  # a socket or a FIFO cannot be copied
            del expected[name]
    return [name for name in missing_names if name in expected]
