"""Scores by file, commit or passage id."""

from collections.abc import Collection, Mapping
from heapq import nlargest

type Scores = dict[int, float]


def select_top(
    scores: Mapping[int, float], count: int, among: Collection[int] | None = None
) -> list[int]:
    """Return the ids of the `count` highest scores.

    Scores are rounded and ties go to the lower id, so the order does not depend on how the cache
    is segmented.
    """
    ids = scores if among is None else (id_ for id_ in among if id_ in scores)
    return nlargest(count, ids, key=lambda id_: (round(scores[id_], 9), -id_))
