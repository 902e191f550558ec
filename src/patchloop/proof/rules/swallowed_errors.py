"""Warn when source newly discards an error."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from patchloop.languages.model import ParsedFile
from patchloop.languages.nodes import get_field_text, get_line, get_text, list_children, walk_nodes
from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings
from patchloop.proof.patch.changed_code import Occurrence, list_added_occurrences

if TYPE_CHECKING:
    from tree_sitter import Node

_DEFAULT_VALUE = (
    r"""(None|null|nil|undefined|[fF]alse|[tT]rue|0|-1|""|''|\[\]|\{\s*\}|\(\)|Ok\(\(\)\))"""
)
_NO_OPERATION = re.compile(rf"(pass|\.\.\.|continue|break|(return ?)?({_DEFAULT_VALUE},? ?)*);?")
_BROAD_EXCEPT = re.compile(r"except\s*:|except\b[^:]*\b(Base)?Exception\b")
# These are control flow rather than failures.
_EXPECTED_ERRORS = re.compile(
    r"ImportError|ModuleNotFound|StopIteration|Cancelled|KeyboardInterrupt"
)
_CLEANUP = re.compile(r"(?i)close|remove|flush|write|print|send|kill|shutdown|deadline")


def evaluate_evidence(evidence: Evidence) -> Findings:
    change = evidence.patch.change
    paths = (path for path in change.new if change.get_role(path) == "source")
    added = list_added_occurrences(change, paths, _find_discarded_errors)
    return Findings(
        violations=tuple(
            each.create_violation("swallowed_error", each.file.path, change) for each in added
        )
    )


def _find_discarded_errors(file: ParsedFile) -> Iterator[Occurrence]:
    for node in walk_nodes(
        file.root, lambda n: n.type == "mod_item" and b"#[test]" in (n.text or b"")
    ):
        if _discards_error(node):
            yield Occurrence(node.type, file, get_line(node))


def _discards_error(node: Node) -> bool:
    match node.type:
        case "except_clause":
            text, body = get_text(node), list_children(node)[-1]
            is_silent = _BROAD_EXCEPT.match(text) or not re.search(r"return \S", get_text(body))
            return bool(is_silent) and _does_nothing(body) and not _EXPECTED_ERRORS.search(text)
        case "with_item":
            text = get_text(node)
            return bool(re.match(r"(\w+\.)?suppress\(", text)) and not _EXPECTED_ERRORS.search(text)
        case "catch_clause":
            return _does_nothing(node.child_by_field_name("body"))
        case "call_expression" if get_field_text(node, "function").endswith(".catch"):
            handlers = list_children(node.child_by_field_name("arguments"))
            return any(_does_nothing(each.child_by_field_name("body")) for each in handlers)
        case "assignment_statement" | "short_var_declaration":  # Go returns the error last
            left, right = get_field_text(node, "left"), get_field_text(node, "right")
            is_error = right == "err" or re.fullmatch(r"(?s)(?!.*\.\()[\w.]*\w\(.*\)", right)
            return bool(re.search(r"\b_$", left) and is_error) and not _CLEANUP.search(right)
        case "if_statement" if re.fullmatch(r"\w*[eE]rr != nil", get_field_text(node, "condition")):
            block = get_field_text(node, "consequence")
            return (
                bool(re.fullmatch(r"\{\s*(return (.*, )?nil)?\s*\}", block)) and "err" not in block
            )
        case "let_declaration" if get_field_text(node, "pattern") == "_":
            value = get_field_text(node, "value")
            return value.endswith((")", ".await")) and not _CLEANUP.search(value)
        case "expression_statement":
            return bool(re.search(r"\.ok\(\);$|^_ = recover\(\)|^recover\(\)$", get_text(node)))
        case "match_arm" if get_field_text(node, "pattern").startswith("Err(_"):
            return _does_nothing(node.child_by_field_name("value"))
    return False


def _does_nothing(body: Node | None) -> bool:
    statements = list_children(body) if body and "block" in body.type else [body]
    return body is not None and all(_NO_OPERATION.fullmatch(get_text(s)) for s in statements)
