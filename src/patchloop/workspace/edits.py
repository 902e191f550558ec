"""Replace one passage of a text. Whitespace may differ, but the match must be unique."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from difflib import get_close_matches

from patchloop.errors import PatchloopError
from patchloop.workspace.text import split_lines

_LINE_NUMBER_PREFIX = re.compile(r"^ *\d+\t", re.MULTILINE)
_MAX_MATCH_COUNT = 20
_MAX_FUZZY_SEARCH_LINES = 20_000


class Refused(PatchloopError):
    """A file operation was rejected. The message is returned to the model."""


def replace_once(
    text: str, old: str, new: str, is_valid_syntax: Callable[[str], bool] = bool
) -> str:
    """Replace the only occurrence of `old` in `text` with `new`.

    `is_valid_syntax` selects between the exact and the reindented result. It rejects neither.
    """
    old, new = old.replace("\r\n", "\n"), new.replace("\r\n", "\n")
    if not old.strip():
        raise Refused("`old` is empty. Give the lines to replace, or use `write` for a whole file.")
    if old == new:
        raise Refused("`old` and `new` are the same, so nothing would change.")
    edited = _replace_exact_match(text, old, new)
    if edited is None:
        edited = _replace_matching_lines(text, old, new)
    elif not is_valid_syntax(edited):  # `old` and `new` may both lack the file's indentation
        reindented = _replace_matching_lines(text, old, new)
        edited = reindented if reindented and is_valid_syntax(reindented) else edited
    if edited is None and _LINE_NUMBER_PREFIX.match(old):  # copied from the output of `read`
        edited = _replace_matching_lines(
            text, _LINE_NUMBER_PREFIX.sub("", old), _LINE_NUMBER_PREFIX.sub("", new)
        )
    if edited is None:
        raise Refused(f"`old` is not in the file. {_describe_closest_match(text, old)}")
    return edited


def _replace_exact_match(text: str, old: str, new: str) -> str | None:
    if not (offsets := _find_offsets(text, old)):
        return None
    _require_unique_match([text.count("\n", 0, offset) for offset in offsets])
    return text[: offsets[0]] + new + text[offsets[0] + len(old) :]


def _replace_matching_lines(text: str, old: str, new: str) -> str | None:
    """Match whole lines, ignoring blank lines and differences in whitespace."""
    lines = split_lines(text)
    nonblank_indexes = [index for index, line in enumerate(lines) if line.strip()]
    old_lines = [line for line in old.split("\n") if line.strip()]
    normalized_text = _normalize_whitespace(lines[index] for index in nonblank_indexes)
    offsets = _find_offsets(normalized_text, _normalize_whitespace(old_lines))
    if not old_lines or not offsets:
        return None
    match_starts = [normalized_text.count("\n", 0, offset) for offset in offsets]
    _require_unique_match([nonblank_indexes[start] for start in match_starts])
    matched_indexes = nonblank_indexes[match_starts[0] : match_starts[0] + len(old_lines)]
    first, last = matched_indexes[0], matched_indexes[-1]
    file_lines = [lines[index].rstrip("\n") for index in matched_indexes]
    new_lines = new.strip("\n").split("\n") if new.strip() else []
    replacement = "\n".join(_reindent_lines(new_lines, old_lines, file_lines))
    line_ending = "\n" if new_lines and lines[last].endswith("\n") else ""
    return "".join([*lines[:first], replacement, line_ending, *lines[last + 1 :]])


def _find_offsets(text: str, substring: str) -> list[int]:
    """Return the offsets of the first occurrences of `substring`, including overlapping ones."""
    offsets: list[int] = []
    offset = -1
    while len(offsets) < _MAX_MATCH_COUNT and (offset := text.find(substring, offset + 1)) >= 0:
        offsets.append(offset)
    return offsets


def _normalize_whitespace(lines: Iterable[str]) -> str:
    """Collapse whitespace. The outer newlines restrict a match to whole lines."""
    return "\n".join(["", *(" ".join(line.split()) for line in lines), ""])


def _reindent_lines(new_lines: list[str], old_lines: list[str], file_lines: list[str]) -> list[str]:
    """Apply to `new_lines` the change of indentation from `old_lines` to `file_lines`."""
    line_pairs = list(zip(old_lines, file_lines, strict=True))
    old_line_counts = Counter(old_lines)
    unchanged_lines = {old: actual for old, actual in line_pairs if old_line_counts[old] == 1}
    indent_map = {_get_indent(old): _get_indent(actual) for old, actual in reversed(line_pairs)}
    uses_tabs = any(line.startswith("\t") for line in file_lines)
    uses_spaces = any(line.startswith(" ") for line in file_lines)

    def convert_indent(indent: str) -> str:
        prefix = max(filter(indent.startswith, indent_map), key=len, default=None)
        if prefix is None:  # indented less than every line of `old_lines`
            shortest = min(indent_map, key=len)
            dedent_columns = len(shortest[len(indent) :].expandtabs(4))
            dedent_chars = math.ceil(dedent_columns / (4 if uses_tabs else 1))
            return indent_map[shortest][: -dedent_chars or None]
        extra_indent = indent[len(prefix) :]
        if uses_tabs:
            extra_indent = re.sub(" {2,4}", "\t", extra_indent)
        elif uses_spaces:
            extra_indent = extra_indent.expandtabs(4)
        return indent_map[prefix] + extra_indent

    return [
        unchanged_lines.get(line, convert_indent(_get_indent(line)) + line.lstrip())
        if line.strip()
        else ""
        for line in new_lines
    ]


def _get_indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _require_unique_match(line_indexes: list[int]) -> None:
    if len(line_indexes) > 1:
        numbers = ", ".join(str(index + 1) for index in line_indexes)
        raise Refused(f"`old` matches at lines {numbers}. Add the lines around the one you mean.")


def _describe_closest_match(text: str, old: str) -> str:
    lines = text.split("\n")
    stripped_lines = [line.strip() for line in lines]
    old_lines = old.strip().split("\n")
    candidates = list(dict.fromkeys(stripped_lines))[:_MAX_FUZZY_SEARCH_LINES]
    close_matches = get_close_matches(old_lines[0].strip()[:200], candidates, n=1)
    if not close_matches:
        return "Read the file and copy the lines from it."
    index = stripped_lines.index(close_matches[0])
    passage = "\n".join(lines[index : index + min(len(old_lines) + 1, 20)])[:2000]
    return f"The nearest passage, from line {index + 1}:\n{passage}"
