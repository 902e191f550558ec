"""Rank the functions that may contain the bug.

Unless the prompt names a function, a small model edits the caller when the bug is in a helper.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

from patchloop.context.tokenizer import extract_terms
from patchloop.loop.coders.small_model.definitions import extract_functions

MAX_SUSPECTS = 6
_MAX_RANKED_FUNCTIONS = 100
_REPEATED_SUSPECT_COUNT = 3


class SuspectFunction(NamedTuple):
    path: str
    name: str
    code: str


def rank_suspects(issue_text: str, sources: Mapping[str, str]) -> list[SuspectFunction]:
    """Rank functions by the terms shared with `issue_text`. A helper ranks above its callers."""
    issue_terms = set(extract_terms(issue_text))
    shared_term_counts = {
        SuspectFunction(path, name, code): len(issue_terms.intersection(extract_terms(code)))
        for path, text in sources.items()
        for name, code in extract_functions(path, text).items()
    }
    functions = sorted(shared_term_counts, key=shared_term_counts.__getitem__, reverse=True)
    functions = functions[:_MAX_RANKED_FUNCTIONS]

    def compute_score(function: SuspectFunction) -> float:
        called_name = function.name.removesuffix(".__init__").split(".")[-1]
        reference = re.compile(rf"\b{re.escape(called_name)}\b")
        callers = [
            other for other in functions if other != function and reference.search(other.code)
        ]
        caller_scores = [shared_term_counts[caller] + 0.5 for caller in callers]
        return max([shared_term_counts[function], *caller_scores])

    return sorted(functions, key=compute_score, reverse=True)[:MAX_SUSPECTS]


def cycle_suspects(ranked: Sequence[SuspectFunction]) -> Iterator[SuspectFunction | None]:
    """Repeat `ranked` endlessly, its top entries twice as often. None lets the model choose."""
    return cycle([*ranked, *ranked[:_REPEATED_SUSPECT_COUNT], None])


def find_changed_function(
    sources: Mapping[str, str], changed_files: Mapping[str, str]
) -> SuspectFunction | None:
    """Return the first function that differs in `changed_files`, with its original code."""
    for path, text in changed_files.items():
        new_functions = extract_functions(path, text)
        for name, code in extract_functions(path, sources[path]).items():
            if new_functions.get(name) != code:
                return SuspectFunction(path, name, code)
    return None
