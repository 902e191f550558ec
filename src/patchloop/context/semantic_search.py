"""Search code by embedding similarity. Vectors are cached by blob id and path."""

import hashlib
from collections.abc import Sequence
from itertools import batched

import numpy as np

from patchloop.context.cache import SegmentCache
from patchloop.context.embedders import Vectors, embed_texts, get_model_id
from patchloop.context.index import RepositoryIndex
from patchloop.context.query import IssueQuery
from patchloop.context.results import LineRange
from patchloop.context.roles import FileRole
from patchloop.errors import PatchloopError
from patchloop.settings import Settings
from patchloop.text import decode_text

MAX_FILES = 10_000
_FILES_PER_SEGMENT = 40  # an interrupted call loses at most this many files' embeddings
_STORED_DTYPE = "<f2"


async def find_similar_ranges(
    index: RepositoryIndex, query: IssueQuery, settings: Settings
) -> dict[int, LineRange]:
    """Return the files of the chunks most similar to the issue, best first, with their best one."""
    chunk_lines, overlap = settings.rag_chunk_lines, settings.rag_chunk_overlap
    if overlap >= chunk_lines:
        raise PatchloopError(
            f"PATCHLOOP_RAG_CHUNK_OVERLAP ({overlap}) must be less than "
            f"PATCHLOOP_RAG_CHUNK_LINES ({chunk_lines})."
        )
    code_ids = [file_id for file_id, role in enumerate(index.roles) if role is FileRole.CODE]
    if len(code_ids) > MAX_FILES:
        raise PatchloopError(
            f"--rag supports up to {MAX_FILES:,} source files, and this repository has "
            f"{len(code_ids):,}. Run without --rag."
        )
    query_vector = (await embed_texts([query.text], settings))[0]
    vectors_by_file = await _load_or_embed_files(index, code_ids, len(query_vector), settings)

    hits = [
        (-similarity, file_id, chunk_number)
        for file_id, vectors in vectors_by_file.items()
        for chunk_number, similarity in enumerate(vectors @ query_vector)
        if similarity >= settings.rag_min_score
    ]
    ranges: dict[int, LineRange] = {}
    for _, file_id, chunk_number in sorted(hits)[: settings.rag_top_k]:
        start = chunk_number * (chunk_lines - overlap)
        details = await index.cache.run_in_thread(index.load_details, file_id)
        line_count = details.passage_bounds[-1]
        ranges.setdefault(file_id, (start + 1, min(start + chunk_lines, line_count)))
    return ranges


async def _load_or_embed_files(
    index: RepositoryIndex, file_ids: Sequence[int], dimensions: int, settings: Settings
) -> dict[int, Vectors]:
    """Return a matrix for each file, with one row per chunk."""
    cache = index.cache
    configuration = (
        f"{get_model_id(settings)} {dimensions} "
        f"{settings.rag_chunk_lines} {settings.rag_chunk_overlap}"
    )
    keys = {file_id: _compute_cache_key(index, file_id, configuration) for file_id in file_ids}
    stored = await cache.run_in_thread(_read_cached_vectors, cache, list(keys.values()))
    missing_ids = [file_id for file_id, key in keys.items() if key not in stored]
    for batch in batched(missing_ids, _FILES_PER_SEGMENT, strict=False):
        matrices = await _embed_files(index, batch, settings)
        items = {
            keys[file_id]: matrix.astype(_STORED_DTYPE).tobytes()
            for file_id, matrix in zip(batch, matrices, strict=True)
        }
        await cache.run_in_thread(cache.write_segment, items.keys(), items.items())
        stored |= items
    return {
        file_id: np.frombuffer(stored[key], _STORED_DTYPE).reshape(-1, dimensions)
        for file_id, key in keys.items()
    }


def _compute_cache_key(index: RepositoryIndex, file_id: int, configuration: str) -> str:
    identity = (configuration, index.catalog.blob_ids[file_id], index.paths[file_id])
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]


def _read_cached_vectors(cache: SegmentCache, keys: Sequence[str]) -> dict[str, bytes]:
    segments = cache.find_segments(keys)
    cache.touch_segments(segments)
    return dict(
        item for segment in segments for item in cache.read_items(segment, cache.list_keys(segment))
    )


async def _embed_files(
    index: RepositoryIndex, file_ids: Sequence[int], settings: Settings
) -> list[Vectors]:
    chunk_lines, overlap = settings.rag_chunk_lines, settings.rag_chunk_overlap
    chunks, file_boundaries = [], []
    for file_id, content in (await index.read_contents(file_ids)).items():
        lines = decode_text(content).removesuffix("\n").split("\n")
        path = decode_text(index.catalog.paths[file_id])
        starts = range(0, max(len(lines) - overlap, 1), chunk_lines - overlap)
        chunks += ["\n".join([path, *lines[start : start + chunk_lines]]) for start in starts]
        file_boundaries.append(len(chunks))
    return np.split(await embed_texts(chunks, settings), file_boundaries[:-1])
