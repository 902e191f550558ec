"""Keyword search over tools, for when there are too many to send to a model."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from patchloop.mcp.registry import RegistryEntry

_NAME_WEIGHT = 3
_STOP_WORDS = {"a", "an", "the", "to", "of", "in", "on", "for", "and", "or"}


def rank_tools(entries: Sequence[RegistryEntry], query: str) -> list[RegistryEntry]:
    """Return the tools that `query` names, or else those that share a term with it, best first."""
    query = query.strip()
    requested_names = {query, *re.split(r"[\s,]+", query)}
    exact_matches = [
        entry
        for entry in entries
        if requested_names & {entry.name, entry.qualified_name} or query == entry.tool.remote_name
    ]
    if exact_matches or not query:
        return exact_matches or list(entries)
    query_terms = _extract_terms(query) - _STOP_WORDS
    name_matches = [query_terms & _extract_terms(entry.qualified_name) for entry in entries]
    text_matches = [
        query_terms & _extract_terms(f"{entry.qualified_name} {entry.tool.description}")
        for entry in entries
    ]
    document_frequency = Counter(term for terms in text_matches for term in terms)

    def sum_idf(terms: set[str]) -> float:
        return math.fsum(math.log(1 + len(entries) / document_frequency[term]) for term in terms)

    scored_entries = [
        (_NAME_WEIGHT * sum_idf(name_terms) + sum_idf(text_terms), entry)
        for entry, name_terms, text_terms in zip(entries, name_matches, text_matches, strict=True)
    ]
    scored_entries.sort(key=lambda pair: (-pair[0], len(pair[1].name)))
    return [entry for score, entry in scored_entries if score]


def format_tool_overview(entries: Sequence[RegistryEntry], max_length: int) -> str:
    """Return one line per server, with tool names of about `max_length` characters in total."""
    get_server = attrgetter("server")
    lines = []
    for server, server_entries in groupby(sorted(entries, key=get_server), get_server):
        names = [entry.name for entry in server_entries]
        line_budget = max_length * len(names) // len(entries)
        # Sample at a fixed stride: adjacent names tend to share a prefix, and so a purpose.
        stride = math.ceil(len(", ".join(names)) / max(line_budget, 1))
        qualifier = ", such as" if stride > 1 else ""
        lines.append(f"{server}, {len(names)} tools{qualifier}: {', '.join(names[::stride])}")
    return "\n".join(lines)


def _extract_terms(text: str) -> set[str]:
    """Split `text` into words, also at camelCase boundaries, and strip common suffixes."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())
    return {re.sub(r"(?<=...)(ies|ing|es|ed|[sey])$", "", word) for word in words}
