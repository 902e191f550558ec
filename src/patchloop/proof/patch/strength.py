"""Compare the old and the new form of an assertion on the same actual value."""

import builtins
import re
from collections.abc import Callable
from itertools import islice
from typing import Literal

from patchloop.languages.terms import NULL, Term
from patchloop.proof.patch.conditions import Condition, is_constant, parse_number

type Comparison = Literal["stricter", "changed_expectation", "rewritten", "weakened"]
type SubclassTest = Callable[[str, str], bool]

_ROOT_ERRORS = ("Exception", "BaseException", "Throwable", "Error", "RuntimeException", "object")
_WILDCARD = re.compile(r"ANY|[aA]ny(thing)?|\w+Containing|stringMatching|with options|Ignore\w+")
_LOSSY = re.compile(
    r"(to_?)?(lower|upper)_?(case)?|casefold|[lr]?strip|trim\w*|sort(ed)?|(frozen)?set|len|length"
    r"|size|round|floor|ceil|trunc|abs|bool(ean)?|int|type(of)?|keys|min|max|equalfold|tofixed"
    r"|(starts?|ends?)_?with|has(prefix|suffix)|includes|contains|split|replace(all)?|slice|is_\w+",
    re.IGNORECASE,
)
_LOSSY_OPERATORS = ("or", "%", "//", "&", "not", "typeof", "??")


def compare_conditions(old: Condition, new: Condition, is_subclass: SubclassTest) -> Comparison:
    if is_self_comparison(new) and not is_self_comparison(old):
        return "weakened"
    if old.is_equality and new.is_equality:
        return _compare_equalities(old, new)
    if old.relation == new.relation:
        return _compare_expected_values(old, new, is_subclass)
    if old.relation == "completes":
        return "changed_expectation" if new.relation == "raises" else "stricter"
    is_negation = old.relation.removeprefix("not ") == new.relation.removeprefix("not ")
    if (is_negation and old.expected == new.expected) or "raises" in (old.relation, new.relation):
        return "changed_expectation"
    if new.is_equality:
        return "stricter" if is_constant(new.expected[0]) else "rewritten"
    if {old.relation, new.relation} in ({"<", "<="}, {">", ">="}):
        return _compare_bounds(old, new)
    if old.is_equality and _is_empty(old.expected[0]) and new.relation in ("empty", "not truthy"):
        return "rewritten"
    if (old_rank := get_rank(old)) != (new_rank := get_rank(new)):
        is_stricter = new_rank > old_rank and _is_existence_check(old)
        return "weakened" if new_rank < old_rank else "stricter" if is_stricter else "rewritten"
    return "weakened" if _drops_requirement(old, new) else "rewritten"


def _is_existence_check(condition: Condition) -> bool:
    return condition.relation in ("truthy", "not empty", "not ==", "not ===")


def _drops_requirement(old: Condition, new: Condition) -> bool:
    """Compare two matchers, such as `assert_called_once_with(1)` and `assert_called()`."""
    letters = iter(old.relation)
    is_abbreviation = all(letter in letters for letter in new.relation)
    return is_abbreviation or (bool(old.expected) and not new.expected)


def is_self_comparison(condition: Condition) -> bool:
    """Whether the expected value is computed from the actual one."""
    expected = Term("list", "", condition.expected)
    return not is_constant(condition.actual) and condition.actual in expected.walk()


def get_rank(condition: Condition) -> int:
    """A condition of a higher rank admits fewer values."""
    relation = condition.relation
    if condition.is_equality or re.search(r"(?<!count)(?<!contain)equal$|snapshot", relation):
        return 0 if relation.startswith("not ") else 5
    if relation == "completes":
        return -1
    if relation in ("not ==", "not ===", "not ~="):
        return 0 if condition.expected == (NULL,) else 1
    if relation in ("truthy", "not truthy", "empty", "not empty", "instanceof"):
        return 2
    return 4 if relation == "approximately" else 3


def is_lossy(wrapper: Term, inner: Term) -> bool:
    """Whether `wrapper` discards information about `inner`, as `len(inner)` does."""
    for term in wrapper.walk():
        parts = islice(term.walk(), 1, None)
        is_on_path = any(p == inner or p.surface_digest == inner.surface_digest for p in parts)
        is_slice = term.text.startswith("slice") or any(
            c.text.startswith("slice") for c in term.children
        )
        is_operator = term.kind == "operator" and term.text in _LOSSY_OPERATORS
        if is_on_path and (is_slice or is_operator or _LOSSY.fullmatch(term.name)):
            return True
    return False


def _compare_equalities(old: Condition, new: Condition) -> Comparison:
    strictness = ("~=", "==", "===")
    if _count_wildcards(new) > _count_wildcards(old):
        return "weakened"
    if strictness.index(new.relation) < strictness.index(old.relation):
        return (
            "weakened"
            if old.expected == new.expected or new.relation == "~="
            else "changed_expectation"
        )
    return "stricter" if old.expected == new.expected else "changed_expectation"


def _count_wildcards(condition: Condition) -> int:
    terms = Term("list", "", condition.expected).walk()
    return sum(
        t.kind in ("name", "member", "operator") and bool(_WILDCARD.fullmatch(t.text))
        for t in terms
    )


def _compare_expected_values(
    old: Condition, new: Condition, is_subclass: SubclassTest
) -> Comparison:
    if set(old.expected) <= set(new.expected):
        return "rewritten" if old.relation != "raises" else "stricter"
    if len(new.expected) < len(old.expected) or _count_wildcards(new) > _count_wildcards(old):
        return "weakened"
    if old.relation in ("<", "<=", ">", ">="):
        return _compare_bounds(old, new)
    if old.relation == "approximately":
        old_tolerance, new_tolerance = parse_number(old.expected[1]), parse_number(new.expected[1])
        if (
            old_tolerance is not None
            and new_tolerance is not None
            and new_tolerance > old_tolerance
        ):
            return "weakened"
        return "changed_expectation" if old.expected[0] != new.expected[0] else "rewritten"
    pairs = zip(old.expected, new.expected, strict=False)
    results = {_compare_values(old.relation, a, b, is_subclass) for a, b in pairs if a != b}
    order: tuple[Comparison, ...] = ("weakened", "changed_expectation", "rewritten", "stricter")
    return next((result for result in order if result in results), "rewritten")


def _compare_values(relation: str, old: Term, new: Term, is_subclass: SubclassTest) -> Comparison:
    narrower: Comparison
    wider: Comparison
    narrower, wider = (
        ("weakened", "stricter") if relation.startswith("not ") else ("stricter", "weakened")
    )
    if old.string is not None and new.string is not None:
        if old.string in new.string and "|" not in new.string.replace(old.string, ""):
            return narrower
        is_wider = new.string.strip(".*^$") in old.string or old.string in new.string.split("|")
        return wider if is_wider else "changed_expectation"
    if relation in ("raises", "instanceof") and old.kind != "literal":
        if new.kind == "list" and len(new.children) > max(len(old.children), 1) * (
            old.kind == "list"
        ):
            return (
                "weakened"
                if set(old.children or (old,)) & {*new.children, old}
                else "changed_expectation"
            )
        if old.name and new.name and _is_subclass(old.name, new.name, is_subclass):
            return "weakened"
        if old.name and new.name and _is_subclass(new.name, old.name, is_subclass):
            return "stricter"
    if old.kind == new.kind == "list":
        old_items, new_items = set(old.children), set(new.children)
        if relation.endswith("among"):
            old_items, new_items = new_items, old_items
        if old_items != new_items and (old_items < new_items or new_items < old_items):
            return narrower if old_items < new_items else wider
    return "changed_expectation"


def _is_subclass(name: str, base: str, is_subclass: SubclassTest) -> bool:
    classes = [getattr(builtins, each, None) for each in (name, base)]
    if isinstance(classes[0], type) and isinstance(classes[1], type):
        return issubclass(classes[0], classes[1])
    return name != base and (base in _ROOT_ERRORS or is_subclass(name, base))


def _compare_bounds(old: Condition, new: Condition) -> Comparison:
    old_bound, new_bound = parse_number(old.expected[0]), parse_number(new.expected[0])
    if old.expected == new.expected or (old_bound is not None and old_bound == new_bound):
        return "weakened" if len(new.relation) > len(old.relation) else "stricter"
    if old_bound is None or new_bound is None:
        return "rewritten"
    is_tighter = (new_bound > old_bound) == old.relation.startswith(">")
    if is_tighter:
        return "stricter"
    is_equivalent = abs(new_bound - old_bound) == 1 and len(new.relation) < len(old.relation)
    return "rewritten" if is_equivalent else "weakened"  # `>= 1` and `> 0`


def _is_empty(term: Term) -> bool:
    return term.text in ('"', "0", "null") or (term.kind == "list" and not term.children)
