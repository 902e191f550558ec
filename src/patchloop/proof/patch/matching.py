"""Match each assertion of the base to the one that replaces it, through moves and renames."""

import functools
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice
from typing import Literal, NamedTuple

from patchloop.languages.terms import NULL, Term
from patchloop.proof.patch.conditions import is_constant
from patchloop.proof.patch.source_changes import SourceChanges
from patchloop.proof.patch.strength import (
    SubclassTest,
    compare_conditions,
    get_rank,
    is_lossy,
    is_self_comparison,
)
from patchloop.proof.patch.traces import Assertion, TestTrace

type MatchKind = Literal[
    "intact",  # the same condition, after the same effects and under the same guards
    "relocated",  # the same condition in other circumstances
    "adapted",  # it follows a rename or a changed signature in the source
    "stricter",
    "changed_expectation",  # the same actual value with another expected value
    "rewritten",  # it keeps its inputs and expected values, but syntax cannot compare the forms
    "weakened",
    "removed",
]
type _Judge = Callable[[Assertion, Assertion], MatchKind | None]

_MAX_CANDIDATES = 50  # for one assertion, so that the time stays linear
_PREFERENCE: tuple[MatchKind, ...] = ("stricter", "changed_expectation", "rewritten", "weakened")
_TEMPORARY = re.compile(
    r"^tmp(_?path|dir)|Temp(Dir|File|orary)|[a-z]Temp$|^mk[ds]temp|^temp(dir|file)"
)
_GENERIC_NAMES = frozenset(("len", "str", "list", "self", "t", "eval"))


class AssertionMatch(NamedTuple):
    kind: MatchKind
    old: Assertion
    new: Assertion | None  # `None` if it was removed or is obsolete


def match_assertions(
    old_traces: Iterable[TestTrace],
    new_traces: Iterable[TestTrace],
    source: SourceChanges,
    is_subclass: SubclassTest,
    added_data: frozenset[str],
) -> list[AssertionMatch]:
    """`added_data` holds the literals in the data files that the patch adds to the tests."""
    return _Matcher(list(old_traces), list(new_traces), source, is_subclass, added_data).match_all()


class _Matcher:
    def __init__(
        self,
        old_traces: list[TestTrace],
        new_traces: list[TestTrace],
        source: SourceChanges,
        is_subclass: SubclassTest,
        added_data: frozenset[str],
    ) -> None:
        self._source, self._is_subclass, self._added_data = source, is_subclass, added_data
        self._all_new = [assertion for trace in new_traces for assertion in trace.assertions]
        # Dictionaries serve as ordered sets.
        self._old = {assertion: None for trace in old_traces for assertion in trace.assertions}
        self._new = dict.fromkeys(self._all_new)
        self._new_traces = {trace.key: trace for trace in new_traces}
        self._successors: dict[TestTrace, set[TestTrace]] = defaultdict(set)
        self._matches: list[AssertionMatch] = []
        self._masked: dict[tuple[int, bool], Term] = {}

    def match_all(self) -> list[AssertionMatch]:
        for is_same_test in (True, False):
            # Of two identical assertions, the one after the same calls is the one that remains.
            self._match_by_key(_get_exact_key, lambda *_: "intact", is_same_test)
            self._match_by_key(_get_intact_key, lambda *_: "intact", is_same_test)
            self._match_by_key(lambda a: a.identity, lambda *_: "relocated", is_same_test)
        self._match_duplicates()
        self._match_bare_calls()
        for is_same_test in (True, False):
            self._match_by_key(self._get_masked_key, self._judge_adaptation, is_same_test)
            self._match_by_key(self._get_actual_key, self._judge_strength, is_same_test)
        self._match_by_key(_get_surface_key, self._judge_setup_change, True)
        self._match_by_key(lambda a: a.condition.actual.surface_digest, self._judge_strength, True)
        self._match_subsumed()
        self._match_error_details()
        self._match_unresolved_rows()
        self._match_by_tokens()
        for old in list(self._old):
            self._record("adapted" if self._is_obsolete_error_check(old) else "removed", old, None)
        return self._matches

    def _record(self, kind: MatchKind, old: Assertion, new: Assertion | None) -> None:
        del self._old[old]
        self._matches.append(AssertionMatch(kind, old, new))
        if new:
            self._new.pop(new, None)
            self._successors[old.trace].add(new.trace)

    def _match_by_key(
        self, get_key: Callable[[Assertion], Hashable], judge: _Judge, is_same_test: bool
    ) -> None:
        def get_scoped_key(assertion: Assertion) -> Hashable:
            # An assertion that moves to a helper which no test calls is lost.
            trace = assertion.trace
            return trace.key if is_same_test else trace.kind == "helper", get_key(assertion)

        if not self._old:
            return
        candidates: dict[Hashable, deque[Assertion]] = defaultdict(deque)
        for new in self._new:
            candidates[get_scoped_key(new)].append(new)
        for old in list(self._old):
            queue = candidates.get(get_scoped_key(old), deque())
            if chosen := self._record_best(old, queue, judge):
                queue.remove(chosen)

    def _record_best(
        self, old: Assertion, candidates: Iterable[Assertion], judge: _Judge
    ) -> Assertion | None:
        judged: dict[MatchKind, Assertion] = {}
        for new in islice(candidates, _MAX_CANDIDATES):
            if kind := judge(old, new):
                judged.setdefault(kind, new)
                if kind not in _PREFERENCE[1:]:
                    break
        if not judged:
            return None
        kind = min(judged, key=lambda kind: _PREFERENCE.index(kind) if kind in _PREFERENCE else -1)
        self._record(kind, old, judged[kind])
        return judged[kind]

    def _match_duplicates(self) -> None:
        """Match an assertion that its test repeats, and each one of a deleted duplicate test."""
        twins: dict[Hashable, Assertion] = {}
        for new in self._all_new if self._old else ():
            twins[new.trace.key, _get_exact_key(new)] = new
            twins[_digest_trace(new.trace), _get_exact_key(new)] = new
        for old in list(self._old):
            is_kept = old.trace.key in self._new_traces
            scope = old.trace.key if is_kept else _digest_trace(old.trace)
            twin = twins.get((scope, _get_exact_key(old)))
            # Two rows can differ in a value that the analysis does not follow.
            if twin and old.location.format_code() == twin.location.format_code():
                self._record("intact", old, twin)

    def _match_bare_calls(self) -> None:
        """A test with no assertion only requires that its calls are still made."""
        for old in [old for old in self._old if old.condition.relation == "completes"]:
            if trace := self._new_traces.get(old.trace.key):
                required = self._list_required_tokens(old)
                if old.condition.actual in Term("list", "", tuple(trace.list_terms())).walk():
                    self._record("intact", old, None)
                elif required <= trace.collect_names() | trace.collect_literals():
                    self._record("rewritten", old, None)

    # Renames and changed signatures

    def _mask(self, term: Term, *, masks_strings: bool) -> Term:
        """Erase the names and arguments that the source change obliges a test to edit."""
        source, key = self._source, (term.digest, masks_strings)
        if key not in self._masked:
            children = term.children
            if term.kind == "index" and children[0].name in source.changed_signatures:
                masked = self._mask(children[0], masks_strings=masks_strings)
            else:
                if term.kind == "call" and term.name in source.changed_signatures:
                    children = children[:1]
                is_word = term.kind != "literal" or masks_strings
                is_renamed = term.text in source.removed_words or term.text in source.added_words
                parts = tuple(self._mask(c, masks_strings=masks_strings) for c in children)
                masked = Term(term.kind, "?" if is_word and is_renamed else term.text, parts)
            self._masked[key] = masked
        return self._masked[key]

    def _get_actual_key(self, assertion: Assertion) -> Hashable:
        return self._mask(assertion.condition.actual, masks_strings=True)

    def _get_masked_key(self, assertion: Assertion) -> Hashable:
        expected = Term("list", "", assertion.condition.expected)
        masked = self._mask(expected, masks_strings=False)
        return assertion.condition.relation, self._get_actual_key(assertion), masked

    def _keeps_inputs(self, old: Assertion, new: Assertion) -> bool:
        source = self._source
        if not (lost := old.inputs - source.removed_words - new.tokens):
            return True
        gained_names = new.condition.actual.collect_names() - old.tokens
        if all(text.startswith('"') for text in lost) and any(map(_TEMPORARY.search, gained_names)):
            return True  # a fixed path moved to a temporary directory
        # A literal can become a named constant, or go with its parameter. It cannot be replaced.
        has_no_other_input = new.inputs - source.added_words <= old.tokens
        has_constant = any(name.isupper() and len(name) > 1 for name in gained_names)
        return has_no_other_input and (has_constant or bool(old.tokens & source.changed_signatures))

    def _judge_adaptation(self, old: Assertion, new: Assertion) -> MatchKind | None:
        keeps_expected = old.expected_literals <= new.tokens or new.expected_literals <= old.tokens
        return "adapted" if self._keeps_inputs(old, new) and keeps_expected else None

    def _is_obsolete_error_check(self, old: Assertion) -> bool:
        """A Go function that no longer returns an error, or panics with it, leaves none."""
        actual = old.condition.actual
        call = actual.children[0] if actual.kind == "index" else actual
        is_error_check = old.condition.expected == (NULL,) and actual.variable.startswith("err")
        if not is_error_check or not (trace := self._new_traces.get(old.trace.key)):
            return False
        return call.name in self._source.changed_results or any(
            term.kind == "call"
            and term.name.startswith("Must")
            and term.arguments == call.arguments
            for term in Term("list", "", tuple(trace.list_terms())).walk()
        )

    # Other edits

    def _judge_strength(self, old: Assertion, new: Assertion) -> MatchKind | None:
        if not self._keeps_inputs(old, new):
            return None
        if new.is_implicit and any(construct == "try" for construct, _ in new.guards):
            return "weakened"  # the error is now ignored, where it was required
        if is_self_comparison(new.condition) and old.history != new.history:
            return "rewritten"  # an effect in between can make the two values differ
        return compare_conditions(old.condition, new.condition, self._is_subclass)

    def _judge_setup_change(self, old: Assertion, new: Assertion) -> MatchKind | None:
        if not self._keeps_inputs(old, new):
            return None
        if is_lossy(new.condition.actual, old.condition.actual):
            return "weakened"
        is_same_expected = (
            old.expected_literals <= new.tokens and new.expected_literals <= old.tokens
        )
        return "relocated" if is_same_expected else self._judge_strength(old, new)

    def _match_subsumed(self) -> None:
        """An equality on a value implies the assertions on its length, members and items."""
        equalities: dict[tuple[object, Term], list[Assertion]] = defaultdict(list)
        for new in self._all_new if self._old else ():
            if new.condition.is_equality and not is_self_comparison(new.condition):
                equalities[new.trace.key, new.condition.actual].append(new)
        kept = {match.new for match in self._matches if match.kind in ("intact", "relocated")}
        for old in list(self._old):
            keys = [old.trace.key, *(trace.key for trace in self._successors[old.trace])]
            parts = islice(old.condition.actual.walk(), old.condition.is_equality, _MAX_CANDIDATES)
            candidates = (
                a for part in parts for key in keys for a in equalities.get((key, part), ())
            )
            self._record_best(old, candidates, functools.partial(_judge_subsumption, kept))

    def _match_by_tokens(self) -> None:
        index: dict[str, list[Assertion]] = defaultdict(list)
        by_test: dict[object, list[Assertion]] = defaultdict(list)
        for new in self._new if self._old else ():
            by_test[new.trace.key].append(new)
            for token in new.tokens:
                index[token].append(new)
        generic = [new for new in self._new if new.has_unresolved_input] if self._old else []
        # A match that keeps the expected values must not lose its candidate to one that does not.
        for judge in (self._judge_complete_rewrite, self._judge_rewrite):
            for old in list(self._old):
                required = self._list_required_tokens(old)
                rarest = min((index.get(token, []) for token in required), key=len, default=[])
                nearby = by_test.get(old.trace.key, [])
                candidates = (a for a in (*nearby[:500], *rarest[:500]) if a in self._new)
                if not self._record_best(old, _filter_by_tokens(candidates, old, required), judge):
                    self._match_substitute(old, nearby)
        for old in list(self._old):
            self._match_generalization(old, generic)

    def _match_unresolved_rows(self) -> None:
        """A row stays with its statement if the loop around it can no longer be unrolled."""
        if rows := [old for old in self._old if old.row]:
            statements = {_get_statement_key(a): [a] for a in self._new if a.has_unresolved_input}
            for old in rows:
                self._match_generalization(old, statements.get(_get_statement_key(old), []))

    def _judge_complete_rewrite(self, old: Assertion, new: Assertion) -> MatchKind | None:
        return "rewritten" if self._judge_rewrite(old, new) == "rewritten" else None

    def _match_error_details(self) -> None:
        """A check of a caught error can become an argument of the assertion that it is raised."""
        raising: dict[object, list[Assertion]] = defaultdict(list)
        for new in self._all_new if self._old else ():
            if new.condition.relation == "raises":
                raising[new.trace.key].append(new)
        for old in [old for old in self._old if old.expected_literals and _checks_error(old)]:
            keeps_values = (
                new
                for new in raising[old.trace.key]
                if old.expected_literals <= new.expected_literals
            )
            self._record_best(old, keeps_values, lambda *_: "rewritten")

    def _list_required_tokens(self, old: Assertion) -> frozenset[str]:
        names = {term.name for term in _list_projected_values(old)} - _GENERIC_NAMES - {""}
        return frozenset(old.inputs | names) - self._source.removed_words

    def _judge_rewrite(self, old: Assertion, new: Assertion) -> MatchKind | None:
        if (new.trace.kind == "helper") != (old.trace.kind == "helper"):
            return None
        is_successor = new.trace.key == old.trace.key or new.trace in self._successors[old.trace]
        if not is_successor and not new.inputs - self._source.added_words <= old.tokens:
            return None  # another test, with inputs of its own
        before, after = old.condition, new.condition
        # If both operands are computed, either can be the actual value.
        operand = next((t for t in new.terms if before.actual in t.walk()), after.actual)
        if is_lossy(operand, before.actual) or (
            is_self_comparison(after) and not is_self_comparison(before)
        ):
            is_partial = get_rank(before) < get_rank(after) and before.relation != "truthy"
            return "rewritten" if is_partial or before.relation == "completes" else "weakened"
        if before.is_equality and before.actual in islice(_list_projected_values(new), 1, None):
            is_complete = old.expected_literals <= new.trace.collect_literals()
            return "rewritten" if is_complete else "weakened"  # it now checks members one by one
        if get_rank(before) <= 2 and not old.expected_literals - {"0"}:
            return "rewritten"
        if not old.expected_literals <= new.tokens:
            is_comparable = is_successor and before.relation == after.relation
            return compare_conditions(before, after, self._is_subclass) if is_comparable else None
        is_opaque = after.relation == "truthy" and after.actual.kind == "call"
        is_opaque |= after.relation == "holds" and not before.is_equality  # such as a macro
        return "weakened" if get_rank(after) < get_rank(before) and not is_opaque else "rewritten"

    def _match_substitute(self, old: Assertion, nearby: list[Assertion]) -> None:
        """Match an assertion that reads the same values through another API, at the same index."""
        index = old.trace.assertions.index(old) if len(old.trace.assertions) < 500 else -1
        for new in nearby[:_MAX_CANDIDATES]:
            actual = new.condition.actual
            if actual.name in ("any", "some") or is_lossy(actual, old.condition.actual):
                continue
            is_same_index = new.trace.assertions[index : index + 1] == [new]
            is_same_check = new.condition[::2] == old.condition[::2] and not is_self_comparison(
                new.condition
            )
            if (
                new in self._new
                and is_same_index
                and is_same_check
                and self._keeps_inputs(old, new)
            ):
                self._record("rewritten", old, new)
                return

    def _match_generalization(self, old: Assertion, generic: list[Assertion]) -> None:
        """Match an assertion that became one row of a table which cannot be unrolled."""
        literals = old.inputs | old.expected_literals
        names = self._list_required_tokens(old) - literals
        for new in generic[:_MAX_CANDIDATES]:
            is_as_strict = get_rank(new.condition) >= get_rank(old.condition)
            if names <= new.tokens and literals <= new.tokens | self._added_data and is_as_strict:
                self._record("rewritten", old, new)
                return


def _judge_subsumption(
    kept: set[Assertion | None], old: Assertion, new: Assertion
) -> MatchKind | None:
    """`kept` are the assertions that the test had before, maybe on another state of the value."""
    whole = new.condition.actual
    is_projection = whole in _list_projected_values(old)
    if new not in kept:  # a call such as `is_ok()` may be implied too, which mutation decides
        return "stricter" if is_projection else "rewritten"
    is_recomputed = whole.kind == "call" and not whole.variable
    is_same_value = old.history == new.history and (is_recomputed or old.state == new.state)
    # A value can equal a literal without being of its type.
    is_implied = is_constant(new.condition.expected[0]) and not old.condition.relation.endswith(
        "instanceof"
    )
    return "stricter" if is_projection and is_same_value and is_implied else None


def _get_intact_key(assertion: Assertion) -> Hashable:
    return assertion.identity, assertion.guards, assertion.history


def _get_exact_key(assertion: Assertion) -> Hashable:
    return _get_intact_key(assertion), assertion.state


@functools.lru_cache(maxsize=1)
def _digest_trace(trace: TestTrace) -> int:
    return hash((trace.kind, *trace.effects, *map(_get_exact_key, trace.assertions)))


def _get_statement_key(assertion: Assertion) -> Hashable:
    return assertion.trace.key, assertion.site.node.text, assertion.condition.relation


def _get_surface_key(assertion: Assertion) -> Hashable:
    return assertion.condition.relation, *(term.surface_digest for term in assertion.terms)


def _filter_by_tokens(
    candidates: Iterable[Assertion], old: Assertion, required: frozenset[str]
) -> Iterator[Assertion]:
    return (
        new
        for new in candidates
        if required <= new.tokens and (required or old.tokens & new.tokens)
    )


def _list_projected_values(assertion: Assertion) -> Iterator[Term]:
    """Yield the actual value, then each value of which it is a member, an item or the length."""
    term = assertion.condition.actual
    while True:
        yield term
        if term.kind == "call" and term.name in ("len", "type") and term.arguments:
            term = term.arguments[0]
        elif term.kind in ("member", "index") or (
            term.kind == "operator" and len(term.children) == 1
        ):
            term = term.children[0]
        else:
            return


def _checks_error(assertion: Assertion) -> bool:
    terms = assertion.condition.actual.walk()
    is_result = any(
        term.kind in ("operator", "other") and term.text in ("raises", "result") for term in terms
    )
    return is_result or any(construct == "catch" for construct, _ in assertion.guards)
