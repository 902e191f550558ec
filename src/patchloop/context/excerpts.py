"""Format a file, an excerpt or a repository map within a character limit."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from patchloop.context.results import LineRange
from patchloop.languages.outline import Definition

_MAX_OUTLINE_CHARS = 1500


def format_code_block(heading: str, text: str) -> str:
    """Use a fence that is longer than any run of backticks in `text`."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", text))])
    return "\n".join([heading, fence, text.removesuffix("\n"), fence])


def format_excerpt(
    path: str,
    text: str,
    line_ranges: Iterable[LineRange],
    definitions: Sequence[Definition],
    *,
    context_lines: int,
    max_chars: int,
) -> str:
    """Format as many of `line_ranges` as fit, then an outline. The result may be empty."""
    lines = text.removesuffix("\n").split("\n")
    included_lines: set[int] = set()
    for first, last in line_ranges:
        attempts = [(first - context_lines, last + context_lines), (first, last)]
        if not included_lines:  # the first range is shortened until it fits
            attempts += [(first, first + (last - first) // divisor) for divisor in (2, 4, 8)]
        for start, end in attempts:
            line_numbers = included_lines | set(range(max(start, 1), min(end, len(lines)) + 1))
            if len(_format_snippets(path, lines, line_numbers)) <= max_chars:
                included_lines = line_numbers
                break
    snippets = _format_snippets(path, lines, included_lines)
    omitted = [definition for definition in definitions if definition.start not in included_lines]
    outline = _format_outline(path, omitted, min(max_chars - len(snippets) - 1, _MAX_OUTLINE_CHARS))
    return "\n".join(filter(None, [snippets, outline]))


def format_repository_map(paths: Sequence[str], max_depth: int, max_chars: int) -> str:
    """List every file if that fits, or else directories with file counts, as deep as fits."""
    layouts = [(max_depth, True), *((depth, False) for depth in range(max_depth, 0, -1))]
    for depth, lists_files in layouts:
        file_counts: Counter[str] = Counter()
        for path in paths:
            parts = path.split("/")
            if len(parts) > depth or (len(parts) > 1 and not lists_files):
                file_counts["/".join(parts[:-1][:depth]) + "/"] += 1
            else:
                file_counts[path if lists_files else "./"] += 1
        rows = [
            f"{name} ({count})" if name.endswith("/") else name
            for name, count in file_counts.items()
        ]
        if len(text := "\n".join(sorted(rows))) <= max_chars:
            return text
    return text[: max(max_chars, 0)].rpartition("\n")[0]


def _format_snippets(path: str, lines: Sequence[str], line_numbers: set[int]) -> str:
    """Format a code block for each run of consecutive line numbers."""
    firsts = sorted(number for number in line_numbers if number - 1 not in line_numbers)
    lasts = sorted(number for number in line_numbers if number + 1 not in line_numbers)
    return "\n".join(
        format_code_block(
            f"{path}, lines {first}-{last} of {len(lines)}", "\n".join(lines[first - 1 : last])
        )
        for first, last in zip(firsts, lasts, strict=True)
    )


def _format_outline(path: str, definitions: Sequence[Definition], max_chars: int) -> str:
    """List the definitions that fit, preferring top-level ones, and values last."""
    heading = f"{path} defines, by line: "
    remaining_chars = max_chars - len(heading) - len(", …")
    included = []
    for definition in sorted(
        definitions, key=lambda each: (each.kind == "value", bool(each.owner), each.start)
    ):
        entry = f"{definition.full_name} {definition.start}"
        remaining_chars -= len(entry) + len(", ")
        if remaining_chars < 0:
            break
        included.append((definition.start, entry))
    if not included:
        return ""
    entries = [entry for _, entry in sorted(included)]
    if len(included) < len(definitions):
        entries.append("…")
    return heading + ", ".join(entries)
