"""Convert a git patch to files with numbered, highlighted lines."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Literal, NamedTuple

from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk, PatchedFile, PatchSet

from patchloop.text import decode_text
from patchloop.web.dashboard.highlighting import Tokens, highlight_lines

MAX_FILES = 300
MAX_LINES = 5000
MAX_FILE_LINES = 1500
MAX_LINE_CHARS = 1000
MAX_HEADER_BYTES = 20_000  # a binary file's whole content is in its header
HIGHLIGHT_CPU_SECONDS = 1.0  # lines after this limit are not highlighted

_LABELS_BY_HEADER_PATTERN = {
    rb"^new file": "new",
    rb"^deleted file": "deleted",
    rb"^(new mode|new file mode) 100755": "executable",
    rb"^old mode 100755": "no longer executable",
    rb" 120000$": "symbolic link",
    rb" 160000$": "submodule",
    rb"^(GIT binary patch|Binary files)": "binary",
}


class DiffLine(NamedTuple):
    kind: Literal["added", "removed", "context", "meta"]  # meta: a hunk header or a `\` marker
    old_number: int | None
    new_number: int | None
    tokens: Tokens


@dataclass
class FileDiff:
    path: str
    labels: list[str]
    added_count: int = 0
    removed_count: int = 0
    lines: list[DiffLine] = field(default_factory=list)
    omitted_line_count: int = 0


@dataclass
class PatchDiff:
    files: list[FileDiff] = field(default_factory=list)  # the first MAX_FILES; counts cover all
    file_count: int = 0
    added_count: int = 0
    removed_count: int = 0


def parse_patch(patch: bytes) -> PatchDiff:
    diff, remaining_lines = PatchDiff(), MAX_LINES
    deadline = time.thread_time() + HIGHLIGHT_CPU_SECONDS
    # unidiff parses only the hunks. It splits a `diff --git` line at the last ` b/`, and so rejects
    # the whole patch if a path contains that; nor does it unquote paths.
    for section in (b"\n" + patch.removesuffix(b"\n")).split(b"\ndiff --git ")[1:]:
        header, separator, body = section.partition(b"\n@@ ")
        file = _parse_file_header(header[:MAX_HEADER_BYTES])
        is_shown = len(diff.files) < MAX_FILES
        if body:
            max_lines = min(remaining_lines, MAX_FILE_LINES) if is_shown else 0
            _add_hunks(file, separator + body, max_lines, deadline)
            remaining_lines -= len(file.lines)
        if is_shown:
            diff.files.append(file)
        diff.file_count += 1
        diff.added_count += file.added_count
        diff.removed_count += file.removed_count
    return diff


def _parse_file_header(header: bytes) -> FileDiff:
    paths, _, extended_header = header.partition(b"\n")
    labels = [
        label
        for pattern, label in _LABELS_BY_HEADER_PATTERN.items()
        if re.search(pattern, extended_header, re.MULTILINE)
    ]
    if rename := re.search(rb"(?m)^rename from (.*)\nrename to (.*)", extended_header):
        return FileDiff(_unquote_path(rename[2]), [f"was {_unquote_path(rename[1])}", *labels])
    # `paths` is `a/PATH b/PATH`. PATH may contain spaces, but both halves have the same length.
    return FileDiff(_unquote_path(paths[: len(paths) // 2]).removeprefix("a/"), labels)


def _unquote_path(path: bytes) -> str:
    if path.startswith(b'"'):
        path = path[1:-1].decode("unicode_escape").encode("latin-1")
    return decode_text(path)


def _add_hunks(file: FileDiff, body: bytes, max_lines: int, deadline: float) -> None:
    """Set the counts of `file` and its first `max_lines` lines. `body` starts with a newline."""
    try:
        text = f"--- a\n+++ b{decode_text(body)}\n"
        hunks = PatchSet(text, metadata_only=max_lines == 0)[0]
    except UnidiffParseError:
        file.labels.append("malformed diff")
        hunks = PatchedFile()
    file.added_count, file.removed_count = hunks.added, hunks.removed
    lines = chain.from_iterable(
        _format_hunk(hunk, file.path, max_lines, deadline) for hunk in hunks
    )
    file.lines = list(islice(lines, max_lines))
    file.omitted_line_count = body.count(b"\n") - len(file.lines)


def _format_hunk(hunk: Hunk, path: str, max_lines: int, deadline: float) -> Iterator[DiffLine]:
    old_range = f"-{hunk.source_start},{hunk.source_length}"
    new_range = f"+{hunk.target_start},{hunk.target_length}"
    header = f"@@ {old_range} {new_range} @@ {hunk.section_header}".rstrip()
    yield DiffLine("meta", None, None, [("", _truncate_line(header))])
    lines = hunk[:max_lines]
    # Highlight each side separately, because interleaved they are not valid source code.
    old_texts = [_truncate_line(line.value) for line in lines if line.is_context or line.is_removed]
    new_texts = [_truncate_line(line.value) for line in lines if line.is_context or line.is_added]
    old_tokens = iter(highlight_lines(path, old_texts, deadline))
    new_tokens = iter(highlight_lines(path, new_texts, deadline))
    for line in lines:
        if line.is_removed:
            yield DiffLine("removed", line.source_line_no, None, next(old_tokens))
        elif line.is_added:
            yield DiffLine("added", None, line.target_line_no, next(new_tokens))
        elif line.is_context:
            next(old_tokens)
            yield DiffLine("context", line.source_line_no, line.target_line_no, next(new_tokens))
        else:
            yield DiffLine("meta", None, None, [("", _truncate_line(str(line)))])


def _truncate_line(line: str) -> str:
    text = line.removesuffix("\n").removesuffix("\r")
    return text if len(text) <= MAX_LINE_CHARS else f"{text[:MAX_LINE_CHARS]} … [line truncated]"
