"""Replace the content of one file atomically."""

import os
import shutil
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old or the new content, even if the disk fills or the writer is killed.

    Creates the parent directories of `path`, and preserves the mode of an existing file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = path.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        with temporary_file.open("xb") as file:
            with suppress(FileNotFoundError):  # before the write, so private data is never readable
                shutil.copymode(path, temporary_file)
            file.write(content)
        temporary_file.replace(path)
    finally:
        temporary_file.unlink(missing_ok=True)
