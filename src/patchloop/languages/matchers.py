"""Translate calls of assertion libraries to conditions, such as `assertIn(a, b)` to `a in b`."""

import re
from collections.abc import Sequence

from patchloop.languages.terms import NULL, Term, create_operator

# Keys are matcher names in lower case, without underscores and without prefixes such as `assert`.
_BINARY = {
    "===": "strictequal deepstrictequal same is be",
    "==": """equal equals eq eql deepequal equalvalues exactly arrayequals iterableequals equalto
        listequal dictequal tupleequal setequal sequenceequal multilineequal arrayequal
        containsexactly matchinlinesnapshot frameequal seriesequal""",
    "~=": "looseequal",
    "!=": "ne",
    ">": "greater greaterthan above gt",
    ">=": "greaterequal greaterorequal greaterthanorequal greaterthanorequalto least",
    "<": "less lessthan below lt",
    "<=": "lessequal lessorequal lessthanorequal lessthanorequalto most",
    "in": "in",
    "contains": "contain contains include includes errorcontains",
    "matches": "match regex regexpmatches",
    "instanceof": "instance instanceof",
    "length": "len length lengthof size",
}
_OPERATORS = {name: operator for operator, names in _BINARY.items() for name in names.split()}
_NULL_NAMES = ("none", "nil", "null", "undefined", "noerror", "iferror")
_RAISES = re.compile(r"(raises|throws?|rejects|panics|throwsasync)(regexp?|error|exactly)?")
_PREFIX = re.compile(
    r"(assert|should|to)?(does|has|have)?(?:is(?=.))?(not)?(?:be(?=.))?(?:is(?=.))?"
)
_MESSAGE_KEYWORDS = ("msg", "message", "err_msg")


def create_condition(
    matcher: str, operands: Sequence[Term], *, is_expected_first: bool = False
) -> Term:
    """Return the condition that a call of `matcher` asserts, with the actual value first.

    Failure messages are dropped. An unknown matcher keeps all operands.
    """
    name = matcher.lower().replace("_", "").replace("isnotnone", "notnone")
    name = {"assertisnot": "notis", "not": "notis", "notok": "falsy"}.get(name, name)
    prefix = _PREFIX.match(name)
    assert prefix
    name = name[prefix.end() :]
    operands = [o for o in operands if o.kind != "pair" or o.text not in _MESSAGE_KEYWORDS]
    condition = _create_positive_condition(name, operands, is_expected_first=is_expected_first)
    return create_operator("not", condition) if prefix[3] else condition


def _create_positive_condition(
    name: str, operands: Sequence[Term], *, is_expected_first: bool
) -> Term:
    if not operands:
        return create_operator(name)
    actual = operands[0]
    if name in ("", "ok", "truthy", "true"):
        return actual
    if name in ("falsy", "false"):
        return create_operator("not", actual)
    if name in _NULL_NAMES:
        return create_operator("==", actual, NULL)
    if name in ("defined", "exists", "error"):
        return create_operator("!=", actual, NULL)
    if _RAISES.fullmatch(name):
        return create_operator("raises", *operands)
    if name not in _OPERATORS or len(operands) < 2:
        return create_operator(name, *operands)
    operator, expected = _OPERATORS[name], operands[1]
    if is_expected_first and operator in ("==", "===", "instanceof"):
        actual, expected = expected, actual
    if operator == "contains":
        return create_operator("in", expected, actual)
    if operator == "length":
        return create_operator("==", Term("call", "", (Term("name", "len"), actual)), expected)
    return create_operator(operator, actual, expected)
