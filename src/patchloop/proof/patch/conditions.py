"""Reduce an asserted condition to a normal form: a relation, an actual value, expected values."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from patchloop.languages.terms import FALSE, NULL, TRUE, Term, create_operator

EQUALITIES = ("==", "===", "~=")  # by value; by identity or with strict types; with coercion
BOUNDS = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}  # each with its negation
EXPECTED_NAME = re.compile(r"want|expect|exp$|golden", re.IGNORECASE)

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NEGATED = {"!=": "==", "!==": "===", "not in": "in"}
_FALSY = ("false", "null", "0", '"')
_APPROXIMATE = re.compile(r"almostequal|indelta|(is|all)?close(to)?|approximately")


class Condition(NamedTuple):
    relation: str  # such as `==`, `not ==`, `truthy`, `contains`, `raises` or a matcher's name
    actual: Term
    expected: tuple[Term, ...] = ()

    @property
    def is_equality(self) -> bool:
        return self.relation in EQUALITIES


def get_truth_value(term: Term) -> bool | None:
    """Return `None` unless `term` is a literal."""
    return term.text not in _FALSY if term.kind == "literal" else None


def fold_constants(operator: str, operands: tuple[Term, ...]) -> Term | None:
    """Simplify an operation on literals, such as a flag from a table row."""
    truths = list(map(get_truth_value, operands))
    if operator == "not" and truths[0] is not None:
        return FALSE if truths[0] else TRUE
    if operator in ("and", "or") and len(operands) == 2:
        for index, truth in enumerate(truths):
            if truth is not None:
                return operands[index if truth == (operator == "or") else 1 - index]
    if len(operands) != 2 or None in truths:
        return None
    if operator in (*EQUALITIES, "!=", "!=="):
        # A field that a table row omits is `NULL`, which stands for any zero value.
        is_equal = operands[0] == operands[1] or (NULL in operands and not any(truths))
        return TRUE if is_equal == (operator in EQUALITIES) else FALSE
    left, right = map(parse_number, operands)
    if operator in BOUNDS and left is not None and right is not None:
        holds = {"<": left < right, "<=": left <= right, ">": left > right, ">=": left >= right}
        return TRUE if holds[operator] else FALSE
    return None


def parse_number(term: Term) -> float | None:
    with suppress(ValueError):
        return float(term.text) if term.kind == "literal" else None
    return None


def is_constant(term: Term) -> bool:
    return all(part.kind in ("literal", "list", "pair", "operator") for part in term.walk())


def normalize_condition(term: Term, *, is_negated: bool = False) -> Iterator[Condition]:
    """Yield one condition for each conjunct. A condition that always holds yields nothing."""
    operator, operands = (term.text, term.children) if term.kind == "operator" else ("", ())
    if get_truth_value(term) is (not is_negated):
        return
    if operator == "not":
        yield from normalize_condition(operands[0], is_negated=not is_negated)
    elif operator == ("or" if is_negated else "and"):
        for operand in operands:
            yield from normalize_condition(operand, is_negated=is_negated)
    elif operator in _NEGATED:
        positive = create_operator(_NEGATED[operator], *operands)
        yield from normalize_condition(positive, is_negated=not is_negated)
    elif operator in EQUALITIES and len(operands) == 2:
        yield from _normalize_equality(operator, *operands, is_negated=is_negated)
    elif operator in BOUNDS and len(operands) == 2:
        operator = BOUNDS[operator] if is_negated else operator
        if is_constant(operands[0]):
            operator, operands = _MIRRORED[operator], operands[::-1]
        actual = _normalize_length(operands[0])
        if approximation := _normalize_distance(operator, *operands):
            yield approximation
        elif not (actual.name == "len" and operator == ">=" and operands[1].text == "0"):
            yield Condition(operator, actual, operands[1:])
    else:
        relation, actual, expected = _normalize_predicate(term, operator, operands)
        yield Condition(f"not {relation}" if is_negated else relation, actual, expected)


def _normalize_distance(operator: str, distance: Term, bound: Term) -> Condition | None:
    """Convert `abs(actual - expected) < tolerance`."""
    tolerance = parse_number(bound)
    is_absolute = distance.kind == "call" and distance.name.lower() in ("abs", "fabs")
    if tolerance is None or not is_absolute or operator not in ("<", "<="):
        return None
    match distance.arguments or distance.children[0].children:
        case (Term(kind="operator", text="-", children=(left, right)),):
            actual, expected = (right, left) if _is_expected_first(left, right) else (left, right)
            tolerance = math.nextafter(tolerance, math.inf) if operator == "<=" else tolerance
            return Condition("approximately", actual, (expected, Term("literal", repr(tolerance))))
    return None


def _normalize_predicate(term: Term, operator: str, operands: tuple[Term, ...]) -> Condition:
    if term.kind == "call" and _APPROXIMATE.fullmatch(term.name.replace("_", "")):
        operator, operands = term.name, term.arguments
    if term.kind == "call" and term.name in ("is_empty", "isEmpty"):
        operator, operands = "empty", term.children[0].children
    if term.kind == "call":
        operator, operands = _normalize_call(term) or (operator, operands)
    if operator == "in" and len(operands) == 2:
        item, collection = operands
        if is_constant(collection) and not is_constant(item):
            return Condition("among", item, (collection,))
        return Condition("contains", collection, (item,))
    if not operands or not operator.isidentifier() or operator in ("or", "and", "await"):
        return Condition("truthy", term)
    if _APPROXIMATE.fullmatch(operator) and len(operands) > 1:
        tolerance = _convert_tolerance(operands[2:], is_digits=operator == "almostequal")
        return Condition("approximately", operands[0], (operands[1], tolerance))
    actual = operands[0]
    if operator == "raises" and actual.kind == "operator" and actual.text == "await":
        actual = actual.children[0]
    return Condition(operator, actual, operands[1:])


def _normalize_call(call: Term) -> tuple[str, tuple[Term, ...]] | None:
    """Separate the expected value from the actual one in a predicate such as `a.contains(b)`."""
    name, receivers, arguments = (
        call.name.lower().replace("_", ""),
        call.children[0].children,
        call.arguments,
    )
    if len(receivers) == len(arguments) == 1:
        if name in ("contains", "includes", "containskey", "has"):
            return "in", (*arguments, *receivers)
        if name in ("test", "matchstring", "ismatch"):
            return "matches", (*arguments, *receivers)
        if name in ("startswith", "endswith", "matches"):
            return name, (*receivers, *arguments)
    if name in ("hasprefix", "hassuffix") and len(arguments) == 2:
        return name, arguments
    expected = tuple(each for each in arguments if EXPECTED_NAME.match(each.variable))
    if expected and len(expected) < len(arguments) + len(receivers):
        return "satisfies", (
            Term("call", "", tuple(c for c in call.children if c not in expected)),
            *expected,
        )
    return None


def _normalize_equality(
    operator: str, left: Term, right: Term, *, is_negated: bool
) -> Iterator[Condition]:
    if left.kind == "operator" and left.text == "diff" and right.string == "":
        left, right, *options = left.children
        right = create_operator("with options", right, *options) if options else right
    actual, expected = (right, left) if _is_expected_first(left, right) else (left, right)
    actual, prefix = _normalize_length(actual), "not " if is_negated else ""
    if operator != "===" and expected in (TRUE, FALSE):
        yield from normalize_condition(actual, is_negated=is_negated == (expected == TRUE))
    elif actual.name == "len" and actual.arguments and expected.text == "0":
        yield Condition(f"{prefix}empty", actual.arguments[0])
    elif expected.name == "approx" and expected.arguments:
        tolerance = _convert_tolerance(expected.arguments[1:], is_digits=False)
        yield Condition(f"{prefix}approximately", actual, (expected.arguments[0], tolerance))
    elif not is_negated and _are_parallel_sequences(actual, expected):
        for pair in zip(actual.children, expected.children, strict=True):
            yield from _normalize_equality(operator, *pair, is_negated=False)
    else:
        # A primitive is equal by value exactly when it is equal by identity.
        is_primitive = (
            operator == "===" and expected.kind == "literal" and expected not in (TRUE, FALSE)
        )
        yield Condition(prefix + ("==" if is_primitive else operator), actual, (expected,))


def _is_expected_first(left: Term, right: Term) -> bool:
    if is_constant(left) != is_constant(right):
        return is_constant(left)
    is_named = [bool(EXPECTED_NAME.match(term.variable or term.name)) for term in (left, right)]
    return is_named == [True, False] or left.name == "approx"


def _are_parallel_sequences(left: Term, right: Term) -> bool:
    is_positional = not any(item.kind == "pair" for item in left.children + right.children)
    is_same_length = len(left.children) == len(right.children) > 0
    return left.kind == right.kind == "list" and is_same_length and is_positional


def _normalize_length(term: Term) -> Term:
    """Convert `x.length`, `x.len()` and `x.size()` to `len(x)`."""
    member = term.children[0] if term.kind == "call" and not term.arguments else term
    is_length = member.text in ("length", "len") or (member.text == "size" and member is not term)
    if member.kind == "member" and is_length:
        return Term("call", "", (Term("name", "len"), *member.children))
    return term


def _convert_tolerance(arguments: tuple[Term, ...], *, is_digits: bool) -> Term:
    """Return a number that grows with the tolerance, if all of `arguments` are numbers."""
    tolerance = 0.0 if arguments else 1e-7 if is_digits else 1e-6
    for argument in arguments:
        numbers = [n for term in argument.walk() if (n := parse_number(term)) is not None]
        if len(numbers) != 1:
            return Term("list", "tolerance", arguments)
        is_digit_count = is_digits and argument.text != "delta"
        tolerance += 10 ** -max(min(numbers[0], 99), -99) if is_digit_count else numbers[0]
    return Term("literal", repr(tolerance))
