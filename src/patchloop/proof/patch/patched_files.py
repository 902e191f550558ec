"""The whole repository with a patch applied."""

from collections.abc import Iterator, Mapping

from patchloop.proof.patch.change import Files


class PatchedFiles(Mapping[str, bytes]):
    def __init__(self, base: Mapping[str, bytes], changed: Files) -> None:
        self._base, self._changed = base, changed

    def __getitem__(self, path: str) -> bytes:
        if path not in self._changed:
            return self._base[path]
        if file := self._changed[path]:
            return file.data
        raise KeyError(path)

    def __contains__(self, path: object) -> bool:
        if isinstance(path, str) and path in self._changed:
            return self._changed[path] is not None
        return path in self._base

    def __iter__(self) -> Iterator[str]:
        yield from (path for path in self._base if path not in self._changed)
        yield from (path for path, file in self._changed.items() if file)

    def __len__(self) -> int:
        return sum(1 for _ in self)
