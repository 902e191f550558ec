"""Select a bundle's files: the top-ranked ones, their tests and their neighbors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from patchloop.context import graph
from patchloop.context.checkout import read_regular_file
from patchloop.context.index import RepositoryIndex
from patchloop.context.results import RankedFile
from patchloop.context.roles import FileRole, classify_role
from patchloop.context.scores import Scores, select_top
from patchloop.settings import Settings

_SEED_COUNT = 3  # the top files, whose tests and neighbors are added
_MAX_TESTS = 3
_MIN_SCORE = 0.003  # for a ranked file that is not a seed


def select_files(
    index: RepositoryIndex, ranked_files: Sequence[RankedFile], settings: Settings
) -> list[RankedFile]:
    """Return the files in order of priority for the bundle's character budget."""
    ranked = {index.file_ids[file.path]: file for file in ranked_files}
    ranked_tests = [file_id for file_id in ranked if index.roles[file_id] is FileRole.TEST]
    # A test is a likely file to change only if it ranks first.
    eligible = [each for rank, each in enumerate(ranked) if each not in ranked_tests or rank == 0]
    likely = [
        file_id
        for rank, file_id in enumerate(eligible)
        if rank < _SEED_COUNT or ranked[file_id].score >= _MIN_SCORE
    ]
    seeds = {file_id: ranked[file_id].score for file_id in likely[:_SEED_COUNT]}
    test_reasons = _select_tests(index, seeds, ranked_tests)
    neighbor_reasons = _select_neighbors(index, seeds, settings.context_graph_max_hops)

    max_files, tests = settings.context_max_files, list(test_reasons)
    essential = [*likely[:1], *tests[:1], *seeds, *tests, *likely[: max_files // 2]]
    neighbors = [file_id for file_id in neighbor_reasons if file_id not in essential]
    ordered = dict.fromkeys([*essential, *neighbors[: max_files // 5], *likely, *neighbors])
    selected = []
    for file_id in list(ordered)[:max_files]:
        file = ranked.get(file_id) or RankedFile(index.paths[file_id], score=0, reasons=())
        if reason := test_reasons.get(file_id) or neighbor_reasons.get(file_id):
            file = replace(file, reasons=(reason, *file.reasons))
        selected.append(file)
    return selected


def _select_tests(
    index: RepositoryIndex, seeds: Mapping[int, float], ranked_tests: Sequence[int]
) -> dict[int, str]:
    """Return the reason for each selected test file."""
    reasons: dict[int, str] = {}
    for seed_id, score in seeds.items():
        if index.roles[seed_id] is not FileRole.TEST and score >= max(seeds.values()) / 10:
            referencing_ids = graph.score_referencing_files(index, seed_id)
            test_ids = graph.find_test_counterparts(index, seed_id) or [
                test_id for test_id in ranked_tests if test_id in referencing_ids
            ]
            if test_ids:
                reasons.setdefault(test_ids[0], f"tests {index.paths[seed_id]}")
        if ranked_tests:  # inside the loop, so that it comes right after the first seed's test
            reasons.setdefault(ranked_tests[0], "the test most like the issue")
    if not reasons:
        for file_id, role in enumerate(index.roles):
            if role is FileRole.TEST and _has_test_filename(index.paths[file_id]):
                return {file_id: "shows how tests are written here"}
    return dict(list(reasons.items())[:_MAX_TESTS])


def _has_test_filename(path: str) -> bool:
    """False for a fixture or helper in a test directory."""
    filename = path.rpartition("/")[2]
    return filename != "conftest.py" and classify_role(filename) is FileRole.TEST


def _select_neighbors(
    index: RepositoryIndex, seeds: Mapping[int, float], max_hops: int
) -> dict[int, str]:
    """Return the reason for each code file near `seeds` in the graph, highest score first."""
    scores: Scores = {}
    reasons: dict[int, str] = {}
    frontier = seeds
    for _ in range(max_hops):
        visited = {*seeds, *scores}
        hop_scores: Scores = defaultdict(float)
        for file_id, score in frontier.items():
            content = read_regular_file(index.checkout.root, index.paths[file_id]) or b""
            for neighbor_id, edge_weight in graph.score_neighbors(index, file_id, content).items():
                if index.roles[neighbor_id] is FileRole.CODE and neighbor_id not in visited:
                    hop_scores[neighbor_id] += score * min(edge_weight, 4) / 8
                    reasons.setdefault(neighbor_id, f"linked to {index.paths[file_id]}")
        scores |= hop_scores
        frontier = {file_id: hop_scores[file_id] for file_id in select_top(hop_scores, _SEED_COUNT)}
    return {file_id: reasons[file_id] for file_id in select_top(scores, len(scores))}
