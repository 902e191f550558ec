"""Rank a repository's files for an issue."""

import sys
from pathlib import Path

from patchloop.context.cache import SegmentCache
from patchloop.context.candidates import CandidateSet
from patchloop.context.checkout import CheckoutSnapshot
from patchloop.context.index import RepositoryIndex
from patchloop.context.query import IssueQuery
from patchloop.context.ranker import load_ranker
from patchloop.context.results import LineRange, RankedFile, describe_file
from patchloop.context.scores import select_top
from patchloop.errors import PatchloopError
from patchloop.settings import Settings

MAX_TOP = 500
_MATCH_SIGNALS = ("text", "path", "history", "mentioned", "module", "frame")
_NO_MATCH_TOTAL_SCORE = 0.05  # the sum of all scores if none of `_MATCH_SIGNALS` is set
_SEMANTIC_BOOST = 1.0  # doubles the odds of the best semantic match
# The newest Python with an onnxruntime wheel. The `rag` extra has the same bound as a marker.
_MAX_ONNXRUNTIME_PYTHON = (3, 14)


async def locate(
    text: str,
    repo: str | Path,
    *,
    top: int = 10,
    rag: bool = False,
    settings: Settings | None = None,
) -> list[RankedFile]:
    """Return the `top` files for the issue `text`, best first. Its first line is the title."""
    if not 1 <= top <= MAX_TOP:
        raise PatchloopError(f"`top` must be between 1 and {MAX_TOP}, not {top}.")
    settings = settings or Settings.load()
    query = IssueQuery.from_text(text)
    checkout = await CheckoutSnapshot.from_directory(Path(repo).expanduser())

    async def search_index(cache: SegmentCache) -> list[RankedFile]:
        index = await RepositoryIndex.from_checkout(checkout, cache)
        return await rank_files(index, query, settings, top=top, rag=rag)

    return await SegmentCache.run_with_recovery(settings.caches / "index", search_index)


async def rank_files(
    index: RepositoryIndex, query: IssueQuery, settings: Settings, *, top: int, rag: bool = False
) -> list[RankedFile]:
    semantic_ranges = await _run_semantic_search(index, query, settings) if rag else {}
    candidates = await CandidateSet.from_query(
        index, query, min_count=top, required_ids=semantic_ranges
    )
    return await index.cache.run_in_thread(_rank_candidates, candidates, semantic_ranges, top)


def _rank_candidates(
    candidates: CandidateSet, semantic_ranges: dict[int, LineRange], top: int
) -> list[RankedFile]:
    odds = load_ranker().predict_probabilities(candidates)
    for rank, file_id in enumerate(semantic_ranges):
        odds[file_id] *= 1 + _SEMANTIC_BOOST / (1 + rank)
    has_match = semantic_ranges or any(
        any(candidates.signals[name].values()) for name in _MATCH_SIGNALS
    )
    divisor = sum(odds.values()) / (1 if has_match else _NO_MATCH_TOTAL_SCORE)
    return [
        describe_file(candidates, file_id, odds[file_id] / divisor, semantic_ranges.get(file_id))
        for file_id in select_top(odds, top)
    ]


async def _run_semantic_search(
    index: RepositoryIndex, query: IssueQuery, settings: Settings
) -> dict[int, LineRange]:
    try:
        from patchloop.context.semantic_search import find_similar_ranges

        return await find_similar_ranges(index, query, settings)
    except ImportError as error:
        raise PatchloopError(_describe_missing_dependency(error, settings)) from error


def _describe_missing_dependency(error: ImportError, settings: Settings) -> str:
    install_command = "`pip install '.[rag]'` in patchloop's clone"
    if settings.rag_embed_provider == "local" and sys.version_info[:2] > _MAX_ONNXRUNTIME_PYTHON:
        required_version = ".".join(map(str, _MAX_ONNXRUNTIME_PYTHON))
        running_version = ".".join(map(str, sys.version_info[:2]))
        return (
            f"--rag needs Python {required_version}, because onnxruntime has no build for Python "
            f"{running_version}. With Python {required_version}, run {install_command}."
        )
    return f"--rag needs {error.name}. Run {install_command}."
