"""The files of the base commit, read on demand from a checkout."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

MAX_FILE_BYTES = 5_000_000


class BaseFiles(Mapping[str, bytes]):
    """A symbolic link, or a file over `MAX_FILE_BYTES`, reads as empty."""

    def __init__(self, root: Path, paths: Collection[str]) -> None:
        self._root, self._paths = root, paths

    def __getitem__(self, path: str) -> bytes:
        if path not in self._paths:
            raise KeyError(path)
        with suppress(OSError):
            file = self._root / path
            if not file.is_symlink() and file.stat().st_size <= MAX_FILE_BYTES:
                return file.read_bytes()
        return b""

    def __contains__(self, path: object) -> bool:
        return path in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
