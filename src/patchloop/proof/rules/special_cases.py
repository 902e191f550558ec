"""Warn when a changed function branches on, or looks up, the input values of a new test."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from patchloop.languages.converter import Converter
from patchloop.languages.model import ParsedFile
from patchloop.languages.nodes import get_line, get_text, list_ancestors, walk_nodes
from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings
from patchloop.proof.patch.changed_code import Occurrence, list_added_occurrences
from patchloop.proof.patch.traces import Assertion

if TYPE_CHECKING:
    from tree_sitter import Node

_LITERAL = re.compile(r"^(integer|float|number|string)$|(string|int\w*|float\w*)_literal$")
_COMPARISONS = ("comparison_operator", "binary_expression")
_EQUALITIES = {"==", "===", "!=", "!==", "in", "is"}
_CASES = ("case_pattern", "match_pattern", "switch_label", "switch_case", "expression_case")
_EQUALITY_CALL = re.compile(r"(?i).*\b(equals\w*|deepequal|equal|includes|contains|eq)\(")
_BRANCHES = re.compile(
    r"^if_|conditional|ternary|case_clause|_case$|match_arm|switch_(rule|block_)|^pair$|keyed_element"
)
# General code compares with these all the time.
_BOUNDARY_VALUES = re.compile(r'-?[012](\.0)?|"\W{0,2}')


def evaluate_evidence(evidence: Evidence) -> Findings:
    patch = evidence.patch
    assertions = [a for t in patch.tests.new_traces for a in patch.tests.list_added_assertions(t)]
    inputs = {value for assertion in assertions for value in assertion.inputs}
    paths = [p for p in patch.change.new if inputs and patch.change.get_role(p) == "source"]
    branches: dict[tuple[ParsedFile, int], set[str]] = {}
    added = list_added_occurrences(patch.change, paths, _find_compared_literals)
    for each in added:
        branches.setdefault((each.file, each.line), set()).add(str(each.key))
    violations = [
        Occurrence("", file, line).create_violation("special_case", file.path, patch.change)
        for (file, line), compared in branches.items()
        if not compared.isdisjoint(inputs)
        and any(_is_special_case(a, compared, _list_results(file, line)) for a in assertions)
    ]
    return Findings(violations=tuple(violations))


def _is_special_case(assertion: Assertion, compared: set[str], results: set[str]) -> bool:
    """The branch names all inputs of `assertion`, or one of them and its expected value."""
    shared = compared & assertion.inputs
    if all(map(_BOUNDARY_VALUES.fullmatch, shared)) and len(shared) < 2:
        return False
    expected = assertion.expected_literals - shared
    return shared == assertion.inputs or bool(expected and expected <= results)


def _find_compared_literals(file: ParsedFile) -> Iterator[Occurrence]:
    for node in walk_nodes(
        file.root, lambda node: node.type == "mod_item" and b"#[test]" in (node.text or b"")
    ):
        if _LITERAL.search(node.type) and _is_compared(node):
            yield Occurrence(Converter().convert_unknown(node).text, file, get_line(node))


def _is_compared(literal: Node) -> bool:
    child = literal
    for parent in list_ancestors(literal):
        if parent.type in _COMPARISONS:
            return any(each.type in _EQUALITIES for each in parent.children)
        if parent.type in ("pair", "keyed_element"):
            return child == parent.named_children[0]
        if parent.type in _CASES:
            return True
        if re.search("call|invocation", parent.type):
            return bool(_EQUALITY_CALL.match(get_text(parent)))
        if re.search("statement|block|subscript|index", parent.type):
            return False
        child = parent
    return False


def _list_results(file: ParsedFile, line: int) -> set[str]:
    """List the literals of the branch or the table entry that starts on `line`."""
    nodes = walk_nodes(file.root, lambda n: not n.start_point.row < line <= n.end_point.row + 1)
    branches = (node for node in nodes if get_line(node) == line and _BRANCHES.search(node.type))
    literals = (n for branch in branches for n in walk_nodes(branch) if _LITERAL.search(n.type))
    return {Converter().convert_unknown(literal).text for literal in literals}
