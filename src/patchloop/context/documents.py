"""Convert files and commits into documents for the index."""

import math
import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise, starmap

import msgspec

from patchloop.context.checkout import (
    MAX_FILE_BYTES,
    CheckoutSnapshot,
    FileVersion,
    is_indexable,
    query_git,
)
from patchloop.context.corpus import MAX_SEGMENT_DOCUMENTS, WORKER_COUNT, Document, DocumentBatch
from patchloop.context.roles import FileRole, classify_role, get_module_path
from patchloop.context.tokenizer import extract_terms, split_words
from patchloop.languages.outline import Definition, Outline, extract_outline
from patchloop.workspace.git import GitError

MAX_COMMITS = 6000
MAX_FILES_PER_COMMIT = 30  # a larger commit is a bulk change, and no signal for any one file
MAX_DATA_FILE_BYTES = 32_000
SKIPPED_SUMMARY = b"skipped"  # marks a file that `is_indexable` rejects

# Prefixes of the terms that are not words of the text.
DEFINITION_PREFIX = "="  # the exact name of a definition
NAME_TERM_PREFIX = "#"  # a term of a definition's name
IMPORT_PREFIX = ">"  # a component of an imported module's path

_MAX_BATCH_COST = 16_000_000  # bounds the peak memory; see `_estimate_cost`
_PASSAGE_LINES = 40
_PATH_ONLY_FILE = re.compile(r"\.(pot?|svg|csv|tsv)$")  # its content is not indexed
_COMMENT_PREFIXES = (b"//", b"/*", b"*", b"#", b"@")
_FIX_KEYWORD = re.compile(rb"\b(fix|bug|clos|resolv|regress|crash)", re.IGNORECASE)
_TRAILER_OR_URL = re.compile(rb"^[\w-]+-(by|id): .*|https?://\S+", re.IGNORECASE | re.MULTILINE)


class FileDetails(msgspec.Struct, array_like=True):
    definitions: list[Definition]
    imports: list[str]
    passage_bounds: list[int]  # passage n is lines[passage_bounds[n] : passage_bounds[n + 1]]
    passage_lengths: list[int]  # in words


class CommitSummary(msgspec.Struct, array_like=True):
    is_fix: bool
    paths: list[bytes]


async def read_file_batches(
    checkout: CheckoutSnapshot, keys: Sequence[str]
) -> AsyncIterator[DocumentBatch]:
    files = [FileVersion.from_key(key) for key in keys]
    costs = {
        file: _estimate_cost(file.path, size)
        for file, size in zip(files, await checkout.read_sizes(files), strict=True)
        if size is not None and size <= MAX_FILE_BYTES
    }
    total_cost = sum(costs.values())
    use_subprocess = total_cost > _MAX_BATCH_COST / 4
    batch_count = 1
    if use_subprocess:  # each worker gets the same number of batches, of equal cost
        batch_count = WORKER_COUNT * math.ceil(total_cost / _MAX_BATCH_COST / WORKER_COUNT)
    batches = defaultdict(list)
    for file, cumulative_cost in zip(costs, accumulate(costs.values()), strict=True):
        batches[(cumulative_cost - 1) * batch_count // total_cost].append(file)
    for batch in batches.values():
        text_files = [file for file in batch if not _PATH_ONLY_FILE.search(file.path)]
        contents = dict.fromkeys(batch, b"")
        contents.update(zip(text_files, await checkout.read_contents(text_files), strict=True))
        yield DocumentBatch(partial(_parse_files, contents), use_subprocess)


def _estimate_cost(path: str, size: int) -> int:
    """Estimate the time and memory that indexing takes, in equivalent bytes of plain text."""
    min_cost = math.ceil(_MAX_BATCH_COST / MAX_SEGMENT_DOCUMENTS)
    if _PATH_ONLY_FILE.search(path):
        return min_cost
    return max(size * (3 if _needs_outline(classify_role(path)) else 1), min_cost)


def _needs_outline(role: FileRole) -> bool:
    # Tests are often most of a repository, so a test file is parsed only when it is in a result.
    return role in (FileRole.CODE, FileRole.EXAMPLE)


def _parse_files(contents: Mapping[FileVersion, bytes]) -> Iterator[Document]:
    return starmap(_parse_file, contents.items())


def _parse_file(file: FileVersion, content: bytes) -> Document:
    if not is_indexable(content):
        return Document(file.key, [], summary=SKIPPED_SUMMARY)
    role = classify_role(file.path)
    if role is FileRole.DATA:
        content = content[:MAX_DATA_FILE_BYTES]
    outline = extract_outline(file.path, content) if _needs_outline(role) else Outline([], [])
    lines = content.removesuffix(b"\n").split(b"\n")
    bounds = _compute_passage_bounds(lines, outline.definitions)
    passages = [split_words(b" ".join(lines[start:end])) for start, end in pairwise(bounds)]
    if role is not FileRole.CODE:  # count each word once per passage
        passages = [list(dict.fromkeys(words)) for words in passages]
    details = FileDetails(outline.definitions, outline.imports, bounds, list(map(len, passages)))
    return Document(file.key, passages, _iter_structural_terms(details), details=details)


def _compute_passage_bounds(lines: Sequence[bytes], definitions: Sequence[Definition]) -> list[int]:
    """A passage is one definition with the comments above it, or a part of a long definition."""
    starts = [0]
    for definition in definitions:
        if definition.kind == "value" and definition.end - definition.start < 5:
            continue
        start = min(definition.start, len(lines)) - 1
        while start > starts[-1] and lines[start - 1].lstrip().startswith(_COMMENT_PREFIXES):
            start -= 1
        if start > starts[-1]:
            starts.append(start)
    bounds = []
    for start, end in pairwise([*starts, len(lines)]):
        part_count = max(round((end - start) / _PASSAGE_LINES), 1)
        bounds += [start + (end - start) * part // part_count for part in range(part_count)]
    return [*bounds, len(lines)]


def _iter_structural_terms(details: FileDetails) -> Iterator[tuple[str, int]]:
    """Yield the prefixed terms of imports and definitions, each with its passage number."""
    imported_names = {
        name for module in details.imports for name in get_module_path(module).split("/")[-3:]
    }
    for name in imported_names:
        yield IMPORT_PREFIX + name, 0
    passage_count = len(details.passage_lengths)
    for definition in details.definitions:
        passage = min(bisect_right(details.passage_bounds, definition.start - 1), passage_count) - 1
        yield DEFINITION_PREFIX + definition.name, passage
        if definition.owner:
            yield DEFINITION_PREFIX + definition.full_name, passage
        for term in extract_terms(definition.name):
            yield NAME_TERM_PREFIX + term, passage


async def list_commits(checkout: CheckoutSnapshot) -> list[str]:
    """Return the ancestors of HEAD that have exactly one parent, newest first.

    This omits the boundary of a shallow clone, whose diff would be the whole tree.
    """
    with suppress(GitError):  # a partial or corrupt history only removes the history signals
        if checkout.head:
            options = ("--min-parents=1", "--max-parents=1", f"--max-count={MAX_COMMITS}")
            output = await query_git(checkout.root, "rev-list", *options, checkout.head, "--")
            return output.decode().split()
    return []


async def read_commit_batches(
    checkout: CheckoutSnapshot, commit_ids: Sequence[str]
) -> AsyncIterator[DocumentBatch]:
    if not commit_ids:
        return
    options = ("--stdin", "-r", "-z", "--raw", "--no-renames", "--always", "--encoding=UTF-8")
    stdin = "".join(f"{commit_id}\n" for commit_id in commit_ids).encode()
    try:
        log = await query_git(checkout.root, "diff-tree", *options, "--format=%H %B", stdin=stdin)
    except GitError:
        return
    yield DocumentBatch(partial(_parse_commits, log))


def _parse_commits(log: bytes) -> Iterator[Document]:
    commits: list[tuple[bytes, list[bytes]]] = []
    fields = iter(log.split(b"\0")[:-1])
    for field in fields:
        if field.lstrip().startswith(b":"):  # a raw diff record; the next field is its path
            commits[-1][1].append(next(fields))
        else:
            commits.append((field, []))
    for header, paths in commits:
        commit_id, _, message = header[:2000].partition(b" ")
        subject = message.partition(b"\n")[0]
        summary = CommitSummary(
            is_fix=bool(_FIX_KEYWORD.search(message)),
            paths=paths if len(paths) <= MAX_FILES_PER_COMMIT else [],
        )
        # The message repeats the subject, which doubles the subject's weight.
        words = split_words(subject) + split_words(_TRAILER_OR_URL.sub(b"", message)[:600])
        yield Document(os.fsdecode(commit_id), [words], summary=msgspec.msgpack.encode(summary))
