"""Describe a ranked file: its best line ranges, their symbols, and the reasons for its rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from patchloop.context.candidates import CandidateSet
from patchloop.context.matching import QueryMatches
from patchloop.context.scores import select_top
from patchloop.context.tokenizer import COMPOUND_PREFIX
from patchloop.languages.outline import Definition

type LineRange = tuple[int, int]  # the first and last line, 1-based

_MAX_PASSAGES = 3
_MAX_LISTED_IDENTIFIERS = 3
_MAX_LISTED_WORDS = 5


@dataclass(frozen=True)
class Symbol:
    name: str
    kind: str
    start: int
    end: int


@dataclass(frozen=True)
class RankedFile:
    path: str  # relative to the repository root
    score: float  # from 0 to 1
    reasons: tuple[str, ...]
    symbols: tuple[Symbol, ...] = ()
    lines: tuple[tuple[int, int], ...] = ()  # pairs of first and last line, 1-based; best first


def describe_file(
    candidates: CandidateSet, file_id: int, score: float, semantic_range: LineRange | None
) -> RankedFile:
    """`semantic_range` is the file's match in the semantic search, if it has one."""
    definitions = candidates.index.load_definitions(file_id, candidates.contents[file_id])
    line_ranges = _select_line_ranges(candidates, file_id, definitions)
    reasons = list(_iter_reasons(candidates, file_id))
    if semantic_range:
        start, end = semantic_range
        reasons.append(f"alike in meaning at lines {start}-{end}")
        if not any(start <= last and first <= end for first, last in line_ranges):
            line_ranges.append(semantic_range)
    symbols = filter(None, (_find_symbol(definitions, *each) for each in line_ranges))
    return RankedFile(
        path=candidates.index.paths[file_id],
        score=round(score, 4),
        reasons=tuple(reasons) or ("nothing in the issue matches; only a guess",),
        symbols=tuple(dict.fromkeys(symbols)),
        lines=tuple(line_ranges),
    )


def _select_line_ranges(
    candidates: CandidateSet, file_id: int, definitions: Sequence[Definition]
) -> list[LineRange]:
    """Return the best passages, boosting those with a stack frame or a mentioned definition."""
    matches = candidates.matches
    boosts = [(frame.line, 0.5) for frame in matches.frames.get(file_id, ()) if frame.line]
    weights = matches.defined_identifiers.get(file_id, {})
    for definition in definitions:
        weight = max(weights.get(definition.name, 0), weights.get(definition.full_name, 0))
        if weight > 0.2 and definition.kind != "type":
            boosts.append((definition.start, min(weight, 1) / 2))
    bounds = candidates.index.load_details(file_id).passage_bounds
    ranges = [(start + 1, end) for start, end in pairwise(bounds)]
    scores = dict(candidates.passage_scores[file_id])
    max_score = max(scores.values(), default=1)
    for line, boost in boosts:
        for passage, (first, last) in enumerate(ranges):
            if first <= line <= last:
                scores[passage] = scores.get(passage, 0) + boost * max_score
    passages = select_top(scores, _MAX_PASSAGES)
    return [ranges[passage] for passage in passages if scores[passage] > scores[passages[0]] / 2]


def _find_symbol(definitions: Sequence[Definition], first: int, last: int) -> Symbol | None:
    """Return the innermost definition that overlaps the lines most. Values are a fallback."""
    overlapping = [each for each in definitions if each.start <= last and each.end >= first]
    preferred = [each for each in overlapping if each.kind != "value"] or overlapping
    if not preferred:
        return None
    owners = {each.owner for each in preferred}
    innermost = [each for each in preferred if each.name not in owners] or preferred
    definition = max(innermost, key=lambda each: min(each.end, last) - max(each.start, first))
    return Symbol(definition.full_name, definition.kind, definition.start, definition.end)


def _iter_reasons(candidates: CandidateSet, file_id: int) -> Iterator[str]:
    matches = candidates.matches

    def get_signal(name: str) -> float:
        return matches.signals[name].get(file_id, 0)

    def is_in_top_three(name: str) -> bool:
        return get_signal(name) > 0 and file_id in select_top(
            matches.signals[name], 3, candidates.file_ids
        )

    if get_signal("mentioned") > 0.3 or get_signal("module") > 0.3:
        yield "the issue names it"
    if frames := matches.frames.get(file_id):
        yield "in the stack trace" + (f", at line {frames[0].line}" if frames[0].line else "")
    weights = matches.defined_identifiers.get(file_id, {})
    if names := [name for name, weight in weights.items() if weight > 0.25]:
        names.sort(key=lambda name: (-weights[name], name))
        yield f"defines {', '.join(names[:_MAX_LISTED_IDENTIFIERS])}"
    if get_signal("quoted") >= 3:
        yield "holds text that the issue quotes"
    if get_signal("name_title") == 1:
        yield "its name is in the title"
    if words := _list_shared_words(matches, file_id):
        yield f"shares the words {', '.join(words)}"
    if is_in_top_three("test_name"):
        yield "its test matches the issue"
    if is_in_top_three("history"):
        yield "commits like the issue changed it"
    if is_in_top_three("cochange"):
        yield "changes together with a likely file"
    if is_in_top_three("referenced"):
        yield "used by a likely file"
    if is_in_top_three("fixes") and get_signal("fixes") >= 2:
        yield "often fixed before"


def _list_shared_words(matches: QueryMatches, file_id: int) -> list[str]:
    """Return the highest-weighted terms that the file contains, in the issue's spelling."""
    query = matches.query
    terms = [term for term, counts in matches.term_counts.items() if file_id in counts]
    terms.sort(key=lambda term: -matches.idf[term] * query.term_weights[term])
    words = (
        query.words_by_term.get(term, term.lstrip(COMPOUND_PREFIX))
        for term in terms[:_MAX_LISTED_WORDS]
    )
    return list(dict.fromkeys(words))
