"""Convert tree-sitter nodes to terms. A language overrides `convert_<node type>` methods."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from patchloop.languages.nodes import get_field_text, get_text, list_children
from patchloop.languages.terms import (
    EMPTY_BLOCK,
    EMPTY_LIST,
    NULL,
    Term,
    TermKind,
    create_block,
    create_function,
    create_guard,
    create_list,
    create_operator,
    create_string,
)

if TYPE_CHECKING:
    from tree_sitter import Node

_NUMBER = re.compile(r"integer|float|number|int_literal|floating_point")
_NUMBER_SUFFIX = re.compile(r"(?<=[\d.])([iuf](8|16|32|64|128|size)|[lLfFdD])$")
_STRING = re.compile(r"string(_literal)?$|char(acter)?_literal|rune_literal")
_STRING_DELIMITERS = re.compile(r"""(?s)[a-zA-Z]*(#*)("{3}|'{3}|["'`])(.*)\2\1""")
_CONSTANTS = {"true": "true", "false": "false"} | dict.fromkeys(
    ("none", "nil", "null", "undefined"), "null"
)
_OPERATORS = {"&&": "and", "||": "or", "!": "not"}
_PUNCTUATION = (",", ";", "(", ")")
# A call of a helper with such a name is an assertion, even if its definition is not visible.
_ASSERTION_HELPER = re.compile(r"(^|\.)_?((assert|check|verify|expect)(?![a-z])|Expect\()")


class Converter:
    def convert(self, node: Node | None) -> Term:
        if node is None:
            return NULL
        method = getattr(self, f"convert_{node.type}", self.convert_unknown)
        term: Term = method(node)
        return term if term.node else Term(term.kind, term.text, term.children, node)

    def convert_field(self, node: Node, field: str) -> Term:
        return self.convert(node.child_by_field_name(field))

    def convert_all(self, nodes: Iterable[Node]) -> tuple[Term, ...]:
        return tuple(map(self.convert, nodes))

    def convert_children(self, node: Node | None) -> tuple[Term, ...]:
        return self.convert_all(list_children(node))

    def convert_unknown(self, node: Node) -> Term:
        """Keep all of the node's information, so that no edit to it goes unnoticed."""
        if _STRING.search(node.type):
            return self.convert_plain_string(node)
        if node.named_child_count:
            tokens = (c.type for c in node.children if not (c.is_named or c.type in _PUNCTUATION))
            return Term("other", " ".join([node.type, *tokens]), self.convert_children(node))
        text = get_text(node)
        if text.lower() in _CONSTANTS:
            return Term("literal", _CONSTANTS[text.lower()])
        if _NUMBER.search(node.type):
            digits = text.replace("_", "")
            return Term("literal", digits if "x" in digits else _NUMBER_SUFFIX.sub("", digits))
        return Term("name", text)

    def convert_plain_string(self, node: Node) -> Term:
        text = get_text(node).replace("\r\n", "\n")
        content = match[3] if (match := _STRING_DELIMITERS.fullmatch(text)) else text
        return create_string(re.sub(r"""\\(["'])""", r"\1", content))

    def convert_block(self, node: Node) -> Term:
        return create_block(*self.convert_children(node))

    def convert_sequence(self, node: Node) -> Term:
        return create_list(*self.convert_children(node))

    def convert_only_child(self, node: Node) -> Term:
        children = self.convert_children(node)
        return children[0] if len(children) == 1 else create_list(*children)

    convert_parenthesized_expression = convert_only_child

    def convert_expression_statement(self, node: Node) -> Term:
        return self.mark_assertion_helper(self.convert_only_child(node))

    def mark_assertion_helper(self, statement: Term) -> Term:
        if statement.kind == "call" and _ASSERTION_HELPER.search(statement.dotted_name):
            return Term("assertion", "helper", (statement,), statement.node)
        return statement

    def convert_binary_expression(self, node: Node) -> Term:
        operator = get_field_text(node, "operator")
        operands = self.convert_field(node, "left"), self.convert_field(node, "right")
        return create_operator(_OPERATORS.get(operator, operator), *operands)

    def convert_unary_expression(self, node: Node) -> Term:
        operator, operand = node.children[0].type, self.convert(list_children(node)[-1])
        if operator == "-" and operand.kind == "literal":
            return Term("literal", f"-{operand.text}")
        return create_operator(_OPERATORS.get(operator, operator), operand)

    def convert_call_expression(self, node: Node) -> Term:
        arguments = self.convert_children(node.child_by_field_name("arguments"))
        call = Term("call", "", (self.convert_field(node, "function"), *arguments), node)
        return self.recognize_call(call)

    def recognize_call(self, call: Term) -> Term:
        """Return the assertion, failure, exit or declaration that `call` is, or else `call`."""
        return call

    def create_member(self, node: Node, object_field: str, name_field: str) -> Term:
        owner = self.convert_field(node, object_field)
        return Term("member", get_field_text(node, name_field), (owner,))

    def create_term(self, kind: TermKind, node: Node, *fields: str) -> Term:
        return Term(kind, "", tuple(self.convert_field(node, field) for field in fields))

    def create_named_function(self, node: Node, parameter_names: Iterable[str]) -> Term:
        parameters = create_list(*(Term("name", name) for name in parameter_names))
        body = self.convert_field(node, "body")
        return create_function(get_field_text(node, "name"), parameters, body, node)

    def convert_if_statement(self, node: Node) -> Term:
        alternative = node.child_by_field_name("alternative")
        branches = (
            self.convert_field(node, "consequence"),
            self.convert(alternative) if alternative else EMPTY_BLOCK,
        )
        return Term("if", "", (self.convert_field(node, "condition"), *branches), node)

    convert_else_clause = convert_only_child

    def convert_while_statement(self, node: Node) -> Term:
        return create_guard(
            "loop", self.convert_field(node, "condition"), self.convert_field(node, "body")
        )

    def convert_header_and_body(self, node: Node, construct: str) -> Term:
        """All children of `node` but the body are the guard's header."""
        body = node.child_by_field_name("body") or list_children(node)[-1]
        header = self.convert_all(child for child in list_children(node) if child != body)
        return create_guard(construct, create_list(*header), self.convert(body))

    def convert_for_statement(self, node: Node) -> Term:
        return self.convert_header_and_body(node, "loop")

    def convert_try_statement(self, node: Node) -> Term:
        body = node.child_by_field_name("body")
        clauses = self.convert_all(child for child in list_children(node) if child != body)
        handled = [clause.children[0] for clause in clauses if clause.text == "catch"]
        protected = self.convert(body)
        if handled:
            protected = create_guard("try", create_list(*handled), protected)
        return create_block(protected, *clauses)

    def convert_catch_clause(self, node: Node) -> Term:
        return self.convert_header_and_body(node, "catch")

    convert_finally_clause = convert_only_child

    def convert_return_statement(self, node: Node) -> Term:
        return Term("exit", "return", self.convert_children(node))

    def convert_break_statement(self, node: Node) -> Term:
        return Term("exit", "break")

    def convert_continue_statement(self, node: Node) -> Term:
        return Term("exit", "continue")


def create_assertion(condition: Term, node: Node | None) -> Term:
    return Term("assertion", "", (condition,), node)


def create_import(local_name: str, module: str, imported_name: str = "") -> Term:
    """`imported_name` is empty if `local_name` is the module itself."""
    return Term("import", local_name, (Term("name", module), Term("name", imported_name)))


def create_binding(name: str, value: Term) -> Term:
    return Term("bind", "", (Term("name", name), value))


def replace_body(function: Term, body: Term) -> Term:
    return create_function(function.text, function.children[0], body, function.node)


def create_case_loop(function: Term, rows: Term) -> Term:
    """Run `function` once for each row. A row that is a sequence supplies all its parameters."""
    parameters, body = function.children
    target = Term("other", "spread", parameters.children)
    return create_function(
        function.text, EMPTY_LIST, Term("loop", "", (target, rows, body)), function.node
    )
