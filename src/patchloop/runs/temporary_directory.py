"""One temporary directory per process, which `prune` can find if the process is killed."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from patchloop.settings import Settings
from patchloop.workspace.locks import try_lock
from patchloop.workspace.snapshot import remove_path

LOCK_FILE = "lock"  # inside the directory; locked while its process is alive


@contextmanager
def use_private_temporary_directory(settings: Settings) -> Iterator[None]:
    """Set `tempfile.tempdir`. That is process-wide state, so only a CLI command may call this."""
    previous_tempdir = tempfile.tempdir
    directory = Path(tempfile.mkdtemp(prefix=_get_name_prefix(settings)))
    try:
        with try_lock(directory / LOCK_FILE):
            tempfile.tempdir = str(directory)
            yield
    finally:
        tempfile.tempdir = previous_tempdir
        remove_path(directory)


def list_temporary_directories(settings: Settings) -> list[Path]:
    """Return the directories of this user and PATCHLOOP_HOME, including those that are in use."""
    pattern = f"{_get_name_prefix(settings)}*/{LOCK_FILE}"
    directories = sorted(path.parent for path in Path(tempfile.gettempdir()).glob(pattern))
    return [directory for directory in directories if directory.lstat().st_uid == os.getuid()]


def _get_name_prefix(settings: Settings) -> str:
    return f"patchloop-{hashlib.sha256(bytes(settings.home)).hexdigest()[:6]}-"
