"""Build the context bundle: the code that a model reads before it plans or edits."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from patchloop.context.cache import SegmentCache
from patchloop.context.checkout import CheckoutSnapshot, read_regular_file
from patchloop.context.excerpts import format_code_block, format_excerpt, format_repository_map
from patchloop.context.index import RepositoryIndex
from patchloop.context.query import IssueQuery
from patchloop.context.results import LineRange, RankedFile
from patchloop.context.roles import FileRole
from patchloop.context.search import rank_files
from patchloop.context.selection import select_files
from patchloop.settings import Settings
from patchloop.text import decode_text, encode_text

type CompletionFunction = Callable[[str], Awaitable[str]]  # from a prompt to the model's reply

_PROMPT_DIRECTORY = Path(__file__).with_name("prompts")
_SEPARATOR = "\n\n"
_MAP_HEADING = "Other files:\n"
_SMALL_FILE_CHARS = 2500  # a file up to this size is never excerpted if it fits
_RESERVED_CHARS_PER_FILE = 1500
_FILE_HEADER_LINES = 30
_MAX_MAP_CHARS = 3000
_MAX_EXCERPT_CHARS = 4000
_MAX_SUMMARY_CHARS = 300
_MAX_PROMPT_INPUT_CHARS = 12_000
_MAX_HINTS = 20
_EXTRA_RANKED_FILES = 100  # so that the selected tests and neighbors have line ranges too


@dataclass(frozen=True)
class BundledFile:
    path: str
    form: Literal["whole", "excerpt"]
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Bundle:
    text: str
    paths: tuple[str, ...]  # of the files in `text`, best first
    files: tuple[BundledFile, ...] = ()
    hints: tuple[str, ...] = ()
    format: int = 1


async def build_bundle(
    text: str,
    root: Path,
    settings: Settings,
    *,
    request_completion: CompletionFunction | None = None,
) -> Bundle:
    """Build the bundle for the issue `text`. `request_completion` enables hints and summaries."""
    query = IssueQuery.from_text(text)
    checkout = await CheckoutSnapshot.from_directory(root)
    max_chars = settings.context_max_chars
    map_chars = min(max_chars // 10, _MAX_MAP_CHARS)
    file_chars = max_chars - map_chars
    hints: tuple[str, ...] = ()
    if request_completion:
        hints = await _request_hints(request_completion, query, checkout, settings)
        quoted_hints = " ".join(f"`{hint}`" for hint in hints)
        query = IssueQuery.from_text(f"{query.text}\n\n{quoted_hints}")
        summary_chars = settings.context_summary_top_k * (_MAX_SUMMARY_CHARS + 100)
        file_chars -= min(summary_chars, file_chars // 10)

    async def build_sections(cache: SegmentCache) -> tuple[list[str], dict[BundledFile, str]]:
        index = await RepositoryIndex.from_checkout(checkout, cache)
        top = settings.context_max_files + _EXTRA_RANKED_FILES
        ranked = await rank_files(index, query, settings, top=top, rag=settings.enable_rag)
        selected = await cache.run_in_thread(select_files, index, ranked, settings)
        sections = await cache.run_in_thread(_format_files, index, selected, settings, file_chars)
        return index.paths, sections

    all_paths, sections = await SegmentCache.run_with_recovery(
        settings.caches / "index", build_sections
    )
    bundled_paths = tuple(file.path for file in sections)
    parts = list(sections.values())
    if repository_map := format_repository_map(
        [path for path in all_paths if path not in bundled_paths],
        settings.repo_map_max_depth,
        map_chars - len(_MAP_HEADING),
    ):
        parts.append(_MAP_HEADING + repository_map)
    if request_completion:
        excerpted_paths = [file.path for file in sections if file.form == "excerpt"]
        for path in excerpted_paths[: settings.context_summary_top_k]:
            summary = await _request_summary(request_completion, checkout.root, path, settings)
            if len(_SEPARATOR.join([*parts, summary])) <= max_chars:
                parts.append(summary)
    bundle_text = _sanitize_text(_SEPARATOR.join(parts), settings)
    return Bundle(bundle_text, bundled_paths, tuple(sections), hints)


def _format_files(
    index: RepositoryIndex, files: Sequence[RankedFile], settings: Settings, max_chars: int
) -> dict[BundledFile, str]:
    """Return the section of each file that fits. Primary files are whole if possible."""
    sections = {}
    remaining_chars, primary_count = max_chars, 0
    for position, file in enumerate(files):
        if (content := read_regular_file(index.checkout.root, file.path)) is None:
            continue
        file_id = index.file_ids[file.path]
        is_eligible = index.roles[file_id] is not FileRole.TEST or position == 0
        is_primary = is_eligible and primary_count < settings.context_full_file_top_k
        primary_count += is_primary
        allocated_chars = _allocate_chars(remaining_chars, position, len(files), is_primary)
        small_file_chars = min(_SMALL_FILE_CHARS, remaining_chars - len(_SEPARATOR))
        text = decode_text(content).replace("\r\n", "\n")
        section = format_code_block(file.path, text)
        is_whole = len(section) <= max(allocated_chars, small_file_chars)
        if not is_whole:
            section = format_excerpt(
                file.path,
                text,
                _list_excerpt_ranges(index, file, is_primary),
                index.load_definitions(file_id, content),
                context_lines=settings.context_snippet_radius,
                max_chars=allocated_chars,
            )
        if section and text.strip():
            remaining_chars -= len(section) + len(_SEPARATOR)
            bundled = BundledFile(file.path, "whole" if is_whole else "excerpt", file.reasons)
            sections[bundled] = section
    return sections


def _allocate_chars(remaining_chars: int, position: int, file_count: int, is_primary: bool) -> int:
    """A primary file gets all but a reserve for later files. The others share the rest equally."""
    later_count = file_count - position - 1
    max_reserve = remaining_chars * (3 if position else 1) // 5
    reserve = min(later_count * _RESERVED_CHARS_PER_FILE, max_reserve)
    available = remaining_chars - reserve - len(_SEPARATOR)
    if is_primary:
        return available
    equal_share = min(_MAX_EXCERPT_CHARS, remaining_chars // (later_count + 1))
    return min(available, max(_MAX_EXCERPT_CHARS // 2, equal_share))


def _list_excerpt_ranges(
    index: RepositoryIndex, file: RankedFile, is_primary: bool
) -> list[LineRange]:
    """Return line ranges in order of priority."""
    file_id = index.file_ids[file.path]
    details = index.load_details(file_id)
    header = (1, min(details.passage_bounds[1], _FILE_HEADER_LINES))
    with_header = [*file.lines[:1], header, *file.lines[1:]]
    if is_primary:
        return with_header + [(symbol.start, symbol.end) for symbol in file.symbols]
    if index.roles[file_id] is not FileRole.TEST and details.definitions:
        return list(file.lines)  # the outline replaces the header
    return with_header


async def _request_hints(
    request_completion: CompletionFunction,
    query: IssueQuery,
    checkout: CheckoutSnapshot,
    settings: Settings,
) -> tuple[str, ...]:
    """Ask the model for paths and identifiers to search for."""

    async def list_paths(cache: SegmentCache) -> list[str]:
        return (await RepositoryIndex.from_checkout(checkout, cache)).paths

    paths = await SegmentCache.run_with_recovery(settings.caches / "index", list_paths)
    repository_map = format_repository_map(paths, settings.repo_map_max_depth, _MAX_MAP_CHARS)
    issue = query.text[:_MAX_PROMPT_INPUT_CHARS]
    reply = await request_completion(
        _render_prompt("scope", settings, issue=issue, map=repository_map)
    )
    return tuple(dict.fromkeys(re.findall(r"\w[\w./-]+\w", reply)))[:_MAX_HINTS]


async def _request_summary(
    request_completion: CompletionFunction, root: Path, path: str, settings: Settings
) -> str:
    content = await asyncio.to_thread(read_regular_file, root, path) or b""
    code_block = format_code_block(path, decode_text(content)[:_MAX_PROMPT_INPUT_CHARS])
    reply = await request_completion(_render_prompt("summary", settings, file=code_block))
    return f"{path} in short: {' '.join(reply.split())[:_MAX_SUMMARY_CHARS]}"


def _render_prompt(name: str, settings: Settings, **values: str) -> str:
    template = (_PROMPT_DIRECTORY / f"{name}.md").read_text(encoding="utf-8")
    return _sanitize_text(template.format(**values), settings)


def _sanitize_text(text: str, settings: Settings) -> str:
    """Redact secrets, and replace the lone surrogates of file names that are not UTF-8."""
    return encode_text(settings.redact_secrets(text)).decode()
