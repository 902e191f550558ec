"""Rust, with inline tests, integration tests and doctests."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from patchloop.languages.base import BaseLanguage
from patchloop.languages.converter import (
    Converter,
    create_assertion,
    create_binding,
    create_case_loop,
    replace_body,
)
from patchloop.languages.model import Edit, Function, ParsedFile, Probe
from patchloop.languages.nodes import (
    get_field_text,
    get_text,
    insert_text,
    list_ancestors,
    list_children,
    walk_nodes,
    wrap_node,
)
from patchloop.languages.syntax import parse_source
from patchloop.languages.terms import (
    EMPTY_BLOCK,
    EMPTY_LIST,
    Term,
    create_block,
    create_function,
    create_guard,
    create_list,
    create_operator,
    create_string,
)
from patchloop.text import decode_text, encode_text

if TYPE_CHECKING:
    from tree_sitter import Node

TEST_ATTRIBUTE = re.compile(r"#\[(\w+::)*(\w*test|test_case|quickcheck)\b")
_TEST_CONFIGURATION = re.compile(r"#\[cfg\((all\((?!.*not\(test).*)?\btest\b")
_INERT_ATTRIBUTE = re.compile(r"#!?\[(allow|warn|deny|forbid|expect|doc|inline|must_use|rustfmt)\b")
_EXPRESSION_MACRO = re.compile(rb"\b((?:debug_)?assert(?:_eq|_ne)?|format)!(?=\()|\bvec!(?=\[)")
_DOC_COMMENT = re.compile(r"(?m)(?:^[ \t]*//[/!].*\n)+")
_CODE_BLOCK = re.compile(r"(?ms)^```(?:rust|should_panic)?\s*?\n(.*?)^```")
_NUMERIC = re.compile(r"[iuf](8|16|32|64|128|size)")


def list_attributes(item: Node) -> list[Node]:
    attributes: list[Node] = []
    previous = item.prev_named_sibling
    while previous and (previous.type == "attribute_item" or previous.is_extra):
        attributes += [] if previous.is_extra else [previous]
        previous = previous.prev_named_sibling
    return attributes[::-1]


def is_test_item(item: Node) -> bool:
    texts = map(get_text, list_attributes(item))
    return any(TEST_ATTRIBUTE.match(text) or _TEST_CONFIGURATION.match(text) for text in texts)


def _parse_with_expanded_macros(source: bytes) -> Node:
    """Turn `assert!(…)` into a call of `assert_` and `vec![…]` into an array, at equal offsets."""
    calls = _EXPRESSION_MACRO.sub(lambda match: match[1] + b"_" if match[1] else b"    ", source)
    tree = parse_source(".rs", calls)
    assert tree
    return tree.root_node


class RustConverter(Converter):
    convert_declaration_list = Converter.convert_block
    convert_if_expression = Converter.convert_if_statement
    convert_while_expression = Converter.convert_while_statement
    convert_return_expression = Converter.convert_return_statement
    convert_break_expression = Converter.convert_break_statement
    convert_continue_expression = Converter.convert_continue_statement
    convert_tuple_expression = convert_tuple_pattern = Converter.convert_sequence
    convert_slice_pattern = Converter.convert_sequence

    def convert_children(self, node: Node | None) -> tuple[Term, ...]:
        """A `cfg` attribute makes a statement or a table row conditional."""
        terms, conditions = [], []
        for child in list_children(node):
            if child.type == "attribute_item":
                conditions += [text] if (text := get_text(child)).startswith("#[cfg(") else []
                continue
            term = self.convert(child)
            for condition in () if child.type.endswith(("_item", "_declaration")) else conditions:
                term = create_guard("decorator", Term("name", condition), term)
            terms.append(term)
            conditions = []
        return tuple(terms)

    def convert_use_declaration(self, node: Node) -> Term:
        return EMPTY_BLOCK

    def convert_inner_attribute_item(self, node: Node) -> Term:
        return self.convert_unknown(node) if get_text(node).startswith("#![cfg") else EMPTY_BLOCK

    def convert_array_expression(self, node: Node) -> Term:
        is_repeated = node.child_by_field_name("length")
        return self.convert_unknown(node) if is_repeated else self.convert_sequence(node)

    def convert_reference_expression(self, node: Node) -> Term:
        return self.convert(list_children(node)[-1])

    convert_reference_pattern = convert_mut_pattern = convert_reference_expression

    def convert_unary_expression(self, node: Node) -> Term:
        is_dereference = node.children[0].type == "*"
        return (
            self.convert_only_child(node)
            if is_dereference
            else super().convert_unary_expression(node)
        )

    def convert_field_expression(self, node: Node) -> Term:
        member = self.create_member(node, "value", "field")
        if member.text.isdecimal():
            return Term("index", "", (*member.children, Term("literal", member.text)))
        return member

    def convert_scoped_identifier(self, node: Node) -> Term:
        return self.create_member(node, "path", "name")

    def convert_index_expression(self, node: Node) -> Term:
        return Term("index", "", self.convert_children(node))

    def convert_struct_expression(self, node: Node) -> Term:
        fields = self.convert_children(node.child_by_field_name("body"))
        name = get_field_text(node, "name")
        return Term("list", "" if re.search(r"Case|Test", name) else name, fields)

    def convert_field_initializer(self, node: Node) -> Term:
        return Term("pair", get_field_text(node, "field"), (self.convert_field(node, "value"),))

    def convert_let_declaration(self, node: Node) -> Term:
        binding = self.create_term("bind", node, "pattern", "value")
        alternative = node.child_by_field_name("alternative")
        if not alternative:
            return binding
        condition = create_operator("destructures", *reversed(binding.children))
        return create_block(
            Term("if", "", (condition, EMPTY_BLOCK, self.convert(alternative)), node), binding
        )

    def convert_const_item(self, node: Node) -> Term:
        return self.create_term("bind", node, "name", "value")

    convert_static_item = convert_const_item

    def convert_assignment_expression(self, node: Node) -> Term:
        return self.create_term("bind", node, "left", "right")

    def convert_for_expression(self, node: Node) -> Term:
        return self.create_term("loop", node, "pattern", "value", "body")

    def convert_match_expression(self, node: Node) -> Term:
        value = self.convert_field(node, "value")
        arms = []
        for arm in list_children(node.child_by_field_name("body")):
            header = create_list(value, self.convert_field(arm, "pattern"))
            arms.append(create_guard("case", header, self.convert_field(arm, "value")))
        return create_block(*arms)

    def convert_closure_expression(self, node: Node) -> Term:
        parameters = list_children(node.child_by_field_name("parameters"))
        patterns = self.convert_all(p.child_by_field_name("pattern") or p for p in parameters)
        name = get_field_text(node, "name")
        return create_function(name, create_list(*patterns), self.convert_field(node, "body"), node)

    def convert_function_item(self, node: Node) -> Term:
        function, name = self.convert_closure_expression(node), get_field_text(node, "name")
        attributes = list_attributes(node)
        if not any(TEST_ATTRIBUTE.match(get_text(attribute)) for attribute in attributes):
            return create_binding(name, function)
        body, rows = function.children[1], []
        for attribute in attributes:
            text, values = get_text(attribute), self._convert_attribute_arguments(attribute)
            if text.startswith(("#[case", "#[test_case")):
                rows.append(Term("list", "", values, attribute))
            elif text.startswith("#[should_panic"):
                message = [term for term in create_list(*values).walk() if term.kind == "literal"]
                subject = create_function("", EMPTY_LIST, body)
                body = create_assertion(create_operator("raises", subject, *message), node)
            elif text.startswith(("#[ignore", "#[cfg")):
                body = create_guard("decorator", Term("name", text.partition("=")[0]), body)
        function = replace_body(function, body)
        function = create_case_loop(function, create_list(*rows)) if rows else function
        return Term("test", "", (create_string(name), function))

    def _convert_attribute_arguments(self, attribute: Node) -> tuple[Term, ...]:
        tree = next((node for node in walk_nodes(attribute) if node.type == "token_tree"), None)
        return self.convert_token_tree(tree).children if tree else ()

    def convert_token_tree(self, node: Node) -> Term:
        """Split the tokens at top-level commas."""
        groups: list[list[Term]] = [[]]
        for token in node.children[1:-1]:
            if token.type == ",":
                groups.append([])
            elif not token.is_extra:
                groups[-1].append(
                    self.convert(token) if token.is_named else Term("other", token.type)
                )
        items = (g[0] if len(g) == 1 else Term("other", "tokens", tuple(g)) for g in groups if g)
        return Term("other", "token_tree", tuple(items))

    def convert_mod_item(self, node: Node) -> Term:
        body = self.convert_field(node, "body")
        for text in map(get_text, list_attributes(node)):
            if text.startswith("#[cfg") and text != "#[cfg(test)]":
                body = create_guard("decorator", Term("name", text), body)
        return Term(
            "container", get_field_text(node, "name"), (EMPTY_LIST, create_block(body)), node
        )

    def convert_macro_definition(self, node: Node) -> Term:
        return create_binding(get_field_text(node, "name"), self.convert_unknown(node))

    def convert_macro_invocation(self, node: Node) -> Term:
        macro = self.convert_field(node, "macro")
        if macro.name in ("panic", "unreachable"):
            return Term("failure")
        if macro.name in ("println", "eprintln", "dbg"):
            return EMPTY_BLOCK
        arguments = self.convert_token_tree(node.children[-1]).children
        call = Term("call", "", (macro, *arguments), node)
        if any(ancestor.type == "function_item" for ancestor in list_ancestors(node)):
            return self.mark_assertion_helper(call)
        # At the top level a macro usually generates the test that its first argument names.
        name = next(
            (term.text for term in create_list(*arguments).walk() if term.kind == "name"), ""
        )
        assertion = create_assertion(create_operator("macro", *arguments[1:2], call), node)
        return Term(
            "test", "macro", (create_string(name), create_function("", EMPTY_LIST, assertion, node))
        )

    def recognize_call(self, call: Term) -> Term:
        name, arguments = call.name.removeprefix("debug_"), call.arguments
        if name == "assert_" and arguments:
            return create_assertion(arguments[0], call.node)
        if name in ("assert_eq_", "assert_ne_") and len(arguments) > 1:
            operator = "==" if name == "assert_eq_" else "!="
            return create_assertion(create_operator(operator, *arguments[:2]), call.node)
        if name in ("iter", "into_iter", "clone", "copied", "cloned") and not arguments:
            return next(iter(call.children[0].children), call)
        return call


class Rust(BaseLanguage):
    name = "rust"
    shares_directory_scope = True
    converter = RustConverter
    function_types = ("function_item",)
    callback_types = ("closure_expression",)
    container_types = ("impl_item", "trait_item", "mod_item")
    import_types = ("use_declaration",)
    signature_fields = ("parameters", "return_type")
    failure_statement = "if true { panic!() }"

    def is_function(self, node: Node) -> bool:
        return node.type == "function_item"

    def is_ignored(self, node: Node) -> bool:
        if node.type.endswith("attribute_item"):
            item = node.next_named_sibling
            while item and (item.is_extra or item.type == "attribute_item"):
                item = item.next_named_sibling
            return bool(_INERT_ATTRIBUTE.match(get_text(node)) or (item and is_test_item(item)))
        is_item = node.type.endswith(("_item", "use_declaration", "macro_invocation"))
        return super().is_ignored(node) or (is_item and is_test_item(node))

    def convert_tests(self, file: ParsedFile) -> Term:
        converter, root = RustConverter(), _parse_with_expanded_macros(file.source)
        if file.is_test:
            return converter.convert_block(root)
        items = walk_nodes(root, lambda node: bool(node.parent and _ends_search(node.parent)))
        is_test = (n for n in items if n.type != "attribute_item" and is_test_item(n))
        return create_block(*converter.convert_all(is_test))

    def convert_doctests(self, file: ParsedFile) -> Term:
        tests, text = [], decode_text(file.source)
        for comment in _DOC_COMMENT.finditer(text) if "```" in text else ():
            markdown = re.sub(r"(?m)^[ \t]*//[/!] ?(# )?", "", comment[0])
            item = re.compile(r"\b(?:fn|struct|enum|trait|mod|macro_rules!) (\w+)").search(
                text, comment.end()
            )
            name = item[1] if item and "///" in comment[0] else ""
            offset = len(encode_text(text[: comment.end()])) - 2
            node = file.root.descendant_for_byte_range(offset, offset)
            for code in _CODE_BLOCK.findall(markdown):
                root = _parse_with_expanded_macros(encode_text(f"fn main() {{\n{code}\n}}"))
                body = RustConverter().convert_field(root.children[0], "body")
                function = create_function("", EMPTY_LIST, body, node)
                tests.append(Term("test", "doctest", (create_string(name), function), node))
        return create_block(*tests)

    def format_probe(self, probe: Probe) -> str:
        write = (
            "if let s::result::Result::Ok(mut f) = s::fs::OpenOptions::new().create(true)"
            f".append(true).open({json.dumps(probe.path, ensure_ascii=False)}) "
            '{ let _ = s::io::Write::write(&mut f, b"."); }'
        )
        if not probe.is_counter:
            write = (
                f"static ONCE: s::sync::Once = s::sync::Once::new(); ONCE.call_once(|| {write});"
            )
        # `extern crate` makes the standard library available in a `no_std` crate.
        return f"#[allow(warnings)] {{ extern crate std as s; {write} }}"

    def probe_function(self, function: Function, probe: Probe) -> list[Edit]:
        return [] if _is_const(function.node) else super().probe_function(function, probe)

    def probe_statement(self, node: Node, probe: Probe) -> list[Edit]:
        return (
            []
            if any(map(_is_const, list_ancestors(node)))
            else super().probe_statement(node, probe)
        )

    def is_statement(self, node: Node) -> bool:
        is_attributed = node.type.endswith("attribute_item") or bool(list_attributes(node))
        return super().is_statement(node) and not is_attributed

    def find_statement(self, node: Node) -> Node | None:
        statement = super().find_statement(node)
        arm = next((a for a in list_ancestors(node) if a.type == "match_arm"), None)
        return None if arm and statement and arm.start_byte > statement.start_byte else statement

    def prepend_to_body(self, function: Function, code: str) -> list[Edit]:
        attributes = [n for n in list_children(function.body) if n.type == "inner_attribute_item"]
        offset = attributes[-1].end_byte if attributes else function.body.start_byte + 1
        return [insert_text(offset, f" {code}; ")]

    def disable_statement(self, node: Node) -> list[Edit]:
        statement = self.find_statement(node)
        return wrap_node(statement, "if false { ", "; }") if statement else []

    def format_early_return(self, function: Function) -> str:
        result = get_field_text(function.node, "return_type")
        value = "Default::default()"
        return f"if true {{ return {f'Ok({value})' if 'Result' in result else value}; }}"

    def list_returned_values(self, function: Function) -> list[Node]:
        return [function.body]

    def list_result_changes(self, function: Function) -> Iterator[tuple[str, str, str]]:
        result = get_field_text(function.node, "return_type")
        changes = {}
        if result == "bool":
            changes = {"negate": "!v"}
        elif result.startswith("f") and _NUMERIC.fullmatch(result):
            changes = {"increase": "v * 1.001 + 1e-4", "decrease": "v - 1.0"}
        elif _NUMERIC.fullmatch(result):
            changes = {"increase": "v.wrapping_add(1)", "decrease": "v.saturating_sub(1)"}
        elif result == "String":
            toggle = "if v == v.to_uppercase() { v.to_lowercase() } else { v.to_uppercase() }"
            changes = {"extend": 'v + "x"', "change the case of": toggle}
        elif result.startswith("Vec<"):
            changes = {"reverse": "v.into_iter().rev().collect()"}
        for change, expression in changes.items():
            yield change, f"{{ let v = (|| -> {result} ", f")(); {expression} }}"


def _ends_search(parent: Node) -> bool:
    """Inline tests are only in the file itself and in modules that are not tests."""
    if parent.type == "mod_item":
        return is_test_item(parent)
    return parent.type not in ("source_file", "declaration_list")


def _is_const(node: Node) -> bool:
    modifiers = (child for child in node.children if child.type == "function_modifiers")
    return any("const" in get_text(child) for child in modifiers)
