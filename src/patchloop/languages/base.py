"""The parts of `Language` that follow from tables of node types."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from patchloop.languages.converter import Converter
from patchloop.languages.model import Edit, Function, Mutant, ParsedFile, Probe
from patchloop.languages.nodes import (
    get_field_text,
    get_line,
    get_text,
    insert_text,
    list_ancestors,
    list_children,
    replace_node,
    walk_nodes,
    wrap_node,
)
from patchloop.languages.terms import EMPTY_BLOCK, Term

if TYPE_CHECKING:
    from tree_sitter import Node

_REPLACEMENTS = {
    "==": "!=",
    "!=": "==",
    "===": "!==",
    "!==": "===",
    "is": "is not",
    "is not": "is",
    "<": "<=",
    "<=": "<",
    ">": ">=",
    ">=": ">",
    "in": "not in",
    "not in": "in",
    "+": "-",
    "-": "+",
    "*": "/",
    "/": "*",
    "//": "*",
    "%": "*",
    "+=": "-=",
    "-=": "+=",
    "&&": "||",
    "||": "&&",
    "and": "or",
    "or": "and",
    "true": "false",
    "false": "true",
    "True": "False",
    "False": "True",
}
_OPERATION = re.compile(r"binary_|boolean_operator|comparison_|augmented_|compound_|assignment_")
_LOGGING = re.compile(
    r"(?i)([\w.]*[._])?(log(ger|ging)?|slog|console|tracing|fmt\.Print\w*|System\.(out|err))\b"
    r"|(e?print(ln)?|trace|debug|info|warn|dbg)!?\("
)
_IGNORED_TOKENS = (",", ";", "'", '"', "string_end")


class BaseLanguage:
    name: str
    shares_directory_scope = False

    converter: ClassVar[type[Converter]]
    function_types: ClassVar[tuple[str, ...]]
    callback_types: ClassVar[tuple[str, ...]]  # anonymous functions
    container_types: ClassVar[tuple[str, ...]] = ()
    import_types: ClassVar[tuple[str, ...]]
    block_types: ClassVar[tuple[str, ...]] = ("block",)  # the parents of statements
    signature_fields: ClassVar[tuple[str, ...]] = ("parameters",)
    failure_statement: ClassVar[str]
    negation: ClassVar[str] = "!"

    # Functions

    def list_functions(self, file: ParsedFile) -> list[Function]:
        functions = []
        for node in walk_nodes(file.root, self.is_ignored):
            if self.is_function(node) and (body := node.child_by_field_name("body")):
                name = self.get_function_name(node)
                signature = tuple(
                    self.digest_node(part) if (part := node.child_by_field_name(field)) else 0
                    for field in self.signature_fields
                )
                functions.append(
                    Function(
                        name=name,
                        qualified_name=".".join([*self.list_owner_names(node), name]),
                        node=node,
                        body=body,
                        digest=self.digest_function(node),
                        signature=hash(signature),
                        is_stub=self.is_stub(body),
                    )
                )
        return functions

    def is_function(self, node: Node) -> bool:
        if node.type not in self.callback_types:
            return node.type in self.function_types
        kinds = (*self.function_types, *self.callback_types)
        return node.is_named and not any(
            ancestor.type in kinds for ancestor in list_ancestors(node)
        )

    def is_ignored(self, node: Node) -> bool:
        """Whether `node` has no effect on the product's behaviour."""
        return node.is_extra and not node.is_error

    def is_stub(self, body: Node) -> bool:
        """An empty method is no stub where it can override one that does something."""
        is_method = any(ancestor.type in self.container_types for ancestor in list_ancestors(body))
        is_constructor = body.type == "constructor_body"
        is_empty = body.type in self.block_types and not list_children(body)
        return is_empty and (is_constructor or not is_method)

    def get_function_name(self, node: Node) -> str:
        return get_field_text(node, "name") or "<anonymous>"

    def list_owner_names(self, node: Node) -> list[str]:
        kinds = (*self.container_types, *self.function_types)
        owners = (ancestor for ancestor in list_ancestors(node) if ancestor.type in kinds)
        names = [get_field_text(owner, "name") or get_field_text(owner, "type") for owner in owners]
        return list(filter(None, reversed(names)))

    def digest_function(self, node: Node) -> int:
        name = node.child_by_field_name("name")
        return hash(tuple(self.digest_node(c) for c in self._list_tokens(node) if c != name))

    def digest_node(self, root: Node) -> int:
        """Digest the code in `root`, except for formatting and nested functions."""
        tokens: list[object] = []
        pending = [root]
        while pending:
            node = pending.pop()
            if node != root and self.is_function(node):
                continue
            if not (token_type := self.get_token_type(node)):
                pending += [child for child in self._list_tokens(node) if child.is_named]
            elif node.child_count and not node.type.endswith(("_content", "string_literal")):
                children = self._list_tokens(node)
                tokens.append((token_type, len(children)))
                pending += children
            elif node.type == "string_start":  # only its prefix has a meaning
                tokens.append(get_text(node).rstrip("'\"").lower())
            else:
                tokens.append((node.text or b"").replace(b"\r\n", b"\n"))
        return hash(tuple(tokens))

    def get_token_type(self, node: Node) -> str | None:
        """Return `None` for a node that stands for its children, such as parentheses."""
        return None if node.type == "parenthesized_expression" else node.type

    def _list_tokens(self, node: Node) -> list[Node]:
        children = (child for child in node.children if child.type not in _IGNORED_TOKENS)
        return [child for child in children if not self.is_ignored(child)]

    def digest_top_level(self, file: ParsedFile) -> list[int]:
        digests, pending = [], [file.root]
        for parent in pending:
            for node in filter(lambda child: child.is_named, self._list_tokens(parent)):
                if node.type in self.container_types and (body := node.child_by_field_name("body")):
                    pending.append(body)
                    header = (child for child in self._list_tokens(node) if child != body)
                    digests.append(hash(tuple(map(self.digest_node, header))))
                elif self.is_wrapper(node):
                    pending.append(node)
                elif not (self.is_function(node) or node.type in self.import_types):
                    digests.append(self.digest_node(node))
        return digests

    def is_wrapper(self, node: Node) -> bool:
        """Whether `node` only decorates or exports the declaration in it."""
        return False

    def digest_imports(self, file: ParsedFile) -> list[int]:
        imports = (node for node in self._list_tokens(file.root) if node.type in self.import_types)
        return sorted(map(self.digest_node, imports))

    def walk_body(self, function: Function) -> Iterator[Node]:
        return walk_nodes(function.body, lambda n: self.is_ignored(n) or self.is_function(n))

    def list_statements(self, function: Function) -> Iterator[Node]:
        for node in self.walk_body(function):
            if node.type not in self.block_types and self.is_statement(node):
                yield node

    def is_statement(self, node: Node) -> bool:
        return bool(node.parent and node.parent.type in self.block_types)

    # Tests

    def convert_tests(self, file: ParsedFile) -> Term:
        return self.converter().convert_block(file.root)

    def convert_doctests(self, file: ParsedFile) -> Term:
        return EMPTY_BLOCK

    # Instrumentation

    def format_probe(self, probe: Probe) -> str:
        raise NotImplementedError

    def prepend_to_body(self, function: Function, code: str) -> list[Edit]:
        return [insert_text(function.body.start_byte + 1, f" {code}; ")]

    def prepend_to_statement(self, node: Node, code: str) -> list[Edit]:
        statement = self.find_statement(node)
        return [insert_text(statement.start_byte, f"{code}; ")] if statement else []

    def find_statement(self, node: Node) -> Node | None:
        """Find the statement that runs exactly when `node` does."""
        while not self.is_statement(node):
            if not node.parent or node.parent.type in self.callback_types:
                return None
            if node.parent.child_by_field_name("consequence") == node:
                return None
            node = node.parent
        return node

    def probe_function(self, function: Function, probe: Probe) -> list[Edit]:
        return self.prepend_to_body(function, self.format_probe(probe))

    def probe_statement(self, node: Node, probe: Probe) -> list[Edit]:
        return self.prepend_to_statement(node, self.format_probe(probe))

    def declare_probes(self, file: ParsedFile, probes: list[Probe]) -> list[Edit]:
        return []

    def trap_function(self, function: Function) -> list[Edit]:
        return self.prepend_to_body(function, self.failure_statement)

    def force_failure(self, assertion: Term) -> list[Edit]:
        node = assertion.node
        return self.prepend_to_statement(node, self.failure_statement) if node else []

    def disable_statement(self, node: Node) -> list[Edit]:
        # The statement stays, so that the variables and imports in it are still used.
        statement = self.find_statement(node)
        return wrap_node(statement, "if (false) { ", " }") if statement else []

    # Mutation

    def format_early_return(self, function: Function) -> str | None:
        """Format a statement that returns the default value of `function`."""
        raise NotImplementedError

    def list_result_changes(self, function: Function) -> Iterator[tuple[str, str, str]]:
        """Yield a description, and the prefix and suffix that alter a returned expression."""
        raise NotImplementedError

    def list_returned_values(self, function: Function) -> list[Node]:
        nodes = walk_nodes(
            function.body, lambda node: node.type in (*self.function_types, *self.callback_types)
        )
        returns = (node for node in nodes if node.type == "return_statement")
        return [value for statement in returns for value in list_children(statement)]

    def create_empty_body_mutant(self, function: Function) -> Mutant | None:
        code = self.format_early_return(function)
        edits = tuple(self.prepend_to_body(function, code)) if code else ()
        description = f"empty the body of `{function.name}`"
        return Mutant(get_line(function.node), description, edits) if edits else None

    def list_result_mutants(self, function: Function) -> Iterator[Mutant]:
        line = get_line(function.node)
        if values := self.list_returned_values(function):
            for change, prefix, suffix in self.list_result_changes(function):
                edits = [edit for value in values for edit in wrap_node(value, prefix, suffix)]
                yield Mutant(line, f"{change} the result of `{function.name}`", tuple(edits))

    def list_line_mutants(self, function: Function) -> Iterator[Mutant]:
        def is_pruned(node: Node) -> bool:
            is_logging = self.is_statement(node) and _LOGGING.match(get_text(node))
            return bool(is_logging) or self.is_ignored(node) or self.is_function(node)

        for node in walk_nodes(function.body, is_pruned):
            for description, edits in self._list_node_changes(node):
                if edits:
                    yield Mutant(get_line(node), description, tuple(edits))

    def _list_node_changes(self, node: Node) -> Iterator[tuple[str, list[Edit]]]:
        if _OPERATION.match(node.type):
            for token in node.children:
                if not token.is_named and (new := _REPLACEMENTS.get(token.type)):
                    yield f"replace `{token.type}` with `{new}`", [replace_node(token, new)]
        elif node.type in ("if_statement", "if_expression"):
            condition = node.child_by_field_name("condition")
            if condition and not condition.type.startswith("let_"):
                yield "negate the condition", wrap_node(condition, f"({self.negation}(", "))")
        elif node.type in ("true", "false", "boolean_literal"):
            new = _REPLACEMENTS.get(text := get_text(node), "False")
            yield f"replace `{text}` with `{new}`", [replace_node(node, new)]
        elif not node.child_count and (text := get_text(node)).isdecimal() and len(text) < 10:
            new = str(int(text) + 1)
            yield f"replace `{text}` with `{new}`", [replace_node(node, new)]
        elif self.is_statement(node) and node.type.startswith(("expression_", "raise", "throw")):
            yield "delete the statement", self.disable_statement(node)
