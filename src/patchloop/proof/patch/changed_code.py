"""Find the constructs that a patch adds to code, as opposed to those that it moves."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from difflib import SequenceMatcher
from typing import NamedTuple

from patchloop.languages.model import ParsedFile
from patchloop.languages.registry import parse_file
from patchloop.proof.patch.change import Change
from patchloop.proof.violations import Violation, ViolationKind
from patchloop.text import decode_text

_MAX_CODE_LENGTH = 200
_BUNDLE = re.compile(r"(^|/)dist/.*js$|\.min\.js$|^\.yarn/")
_MIN_BUNDLE_BYTES = 20_000


class Occurrence(NamedTuple):
    key: Hashable  # equal for a construct and its moved or reformatted form
    file: ParsedFile
    line: int

    @property
    def code(self) -> str:
        return _split_lines(self.file.source)[self.line - 1]

    def create_violation(self, kind: ViolationKind, subject: str, change: Change) -> Violation:
        path, old_file = self.file.path, change.old[self.file.path]
        replaced = _map_replaced_lines(old_file.data, self.file.source) if old_file else {}
        old = replaced.get(self.line, "")
        return Violation(
            kind=kind, subject=subject, file=path, line=self.line, old=old, new=self.code
        )


def list_added_occurrences(
    change: Change, paths: Iterable[str], find: Callable[[ParsedFile], Iterable[Occurrence]]
) -> list[Occurrence]:
    paths = set(paths)
    old, added = (
        [each for file in files if file.path in paths for each in find(file)]
        for files in _parse_change(change)
    )
    for get_key in (
        lambda each: (each.key, each.file.path, each.code),
        lambda each: (each.key, each.code),
        lambda each: (each.key, each.file.path),
        lambda each: each.key,
    ):
        old, added = _subtract(old, added, get_key), _subtract(added, old, get_key)
    return added


def _subtract(
    items: list[Occurrence], others: list[Occurrence], get_key: Callable[[Occurrence], Hashable]
) -> list[Occurrence]:
    counts, remaining = Counter(map(get_key, others)), []
    for item in items:
        counts[get_key(item)] -= 1
        if counts[get_key(item)] < 0:
            remaining.append(item)
    return remaining


@functools.lru_cache(maxsize=1)
def _parse_change(change: Change) -> list[list[ParsedFile]]:
    """Parse the old and the new files, except for bundles, which repeat other projects' code."""
    sizes = {path: len(file.data) for path, file in change.new.items() if file}
    paths = [p for p in change.new if sizes.get(p, 0) < _MIN_BUNDLE_BYTES or not _BUNDLE.search(p)]
    return [
        [parsed for p in paths if (file := files[p]) and (parsed := parse_file(p, file.data))]
        for files in (change.old, change.new)
    ]


@functools.lru_cache(maxsize=2)
def _split_lines(source: bytes) -> list[str]:
    return [line.strip()[:_MAX_CODE_LENGTH] for line in decode_text(source).split("\n")]


@functools.lru_cache(maxsize=2)
def _map_replaced_lines(old: bytes, new: bytes) -> dict[int, str]:
    """Map the number of each line that replaces another to the old code."""
    old_lines = _split_lines(old)
    opcodes = SequenceMatcher(None, old_lines, _split_lines(new)).get_opcodes()
    return {
        index + 1: old_lines[min(old_start + index - new_start, old_end - 1)]
        for tag, old_start, old_end, new_start, new_end in opcodes
        if tag == "replace"
        for index in range(new_start, new_end)
    }
