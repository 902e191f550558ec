"""JavaScript and TypeScript, with node:test, Jest, Vitest, Mocha, Chai, AVA and tap."""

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
    create_import,
    replace_body,
)
from patchloop.languages.matchers import create_condition
from patchloop.languages.model import Edit, Function, ParsedFile, Probe
from patchloop.languages.nodes import (
    get_field_text,
    get_text,
    insert_text,
    list_children,
    replace_node,
    walk_nodes,
    wrap_node,
)
from patchloop.languages.terms import (
    EMPTY_BLOCK,
    EMPTY_LIST,
    NULL,
    Term,
    create_block,
    create_function,
    create_guard,
    create_list,
    create_operator,
    create_string,
)

if TYPE_CHECKING:
    from tree_sitter import Node

_DECLARATION = re.compile(
    r"(?:(?:t|tap)\.)?([xf]?)(describe|suite|context|it|test|specify)((?:\.\w+(?:\(\))?)*)"
)
_HOOK = re.compile(r"(test\.)?(before|after)(Each|All)?(\.always)?|setup|teardown")
_ASSERT_OBJECT = re.compile(r"((t|chai)\.)?(assert|strict)(\.strict)?(\.\w+)?|(t|tt|st|tap)\.\w+")
_ASSERT_FUNCTION = re.compile(
    r"(not)?(deep)?(strict)?equal|ok|throws|rejects|doesnot(throw|reject)"
)
_NOT_MATCHERS = re.compile(r"test|plan|end|log|comment|diagnostic|time|teardown|pass|after|before")
_CHAI_PROPERTIES = ("true", "false", "null", "undefined", "ok", "empty", "exist", "NaN", "called")
_TYPE_SYNTAX = re.compile(
    r"type_(annotation|arguments|parameters|alias_declaration|predicate_annotation)"
    r"|interface_declaration|ambient_declaration|(function|method|abstract_method)_signature"
    r"|accessibility_modifier|implements_clause|asserts_annotation|readonly"
)
_CASTS = ("as_expression", "satisfies_expression", "non_null_expression")
_NAMING_FIELDS = {
    "variable_declarator": "name",
    "pair": "key",
    "assignment_expression": "left",
    "field_definition": "property",
    "public_field_definition": "name",
}
_RESULT_CHANGES = {
    "increase": "typeof v=='boolean'?!v:typeof v=='number'?(v%1?v*1.001:v+1):typeof v=='string'"
    "?v+'x':Array.isArray(v)?[...v,...v.slice(-1)]:v&&v.constructor==Object?{...v,x:0}:v",
    "decrease": "v===true?1:v===false?0:typeof v=='number'?v-1:typeof v=='string'?"
    "(v==v.toUpperCase()?v.toLowerCase():v.toUpperCase()):Array.isArray(v)?[...v].reverse():v",
}


class JavaScriptConverter(Converter):
    def __init__(self, *, is_assert_strict: bool = False) -> None:
        self._is_assert_strict = is_assert_strict

    convert_statement_block = convert_class_body = Converter.convert_block
    convert_lexical_declaration = convert_variable_declaration = Converter.convert_block
    convert_array = convert_array_pattern = Converter.convert_sequence
    convert_object = convert_object_pattern = Converter.convert_sequence

    def convert_as_expression(self, node: Node) -> Term:
        return self.convert(list_children(node)[0])

    convert_satisfies_expression = convert_non_null_expression = convert_as_expression

    def convert_template_string(self, node: Node) -> Term:
        if not any(child.type == "template_substitution" for child in node.children):
            return self.convert_plain_string(node)
        return Term("other", "template", self.convert_children(node))

    convert_template_substitution = Converter.convert_only_child

    def convert_string_fragment(self, node: Node) -> Term:
        return create_string(get_text(node))

    def convert_regex(self, node: Node) -> Term:
        return create_string(get_field_text(node, "pattern") + get_field_text(node, "flags"))

    def convert_member_expression(self, node: Node) -> Term:
        member = self.create_member(node, "object", "property")
        is_statement = node.parent and node.parent.type == "expression_statement"
        if is_statement and member.text in _CHAI_PROPERTIES:
            return self._recognize_expectation(Term("call", "", (member,), node)) or member
        return member

    def convert_subscript_expression(self, node: Node) -> Term:
        return self.create_term("index", node, "object", "index")

    def convert_pair(self, node: Node) -> Term:
        key = self.convert_field(node, "key")
        return Term("pair", key.string or key.text, (self.convert_field(node, "value"),))

    convert_pair_pattern = convert_pair

    def convert_shorthand_property_identifier(self, node: Node) -> Term:
        return Term("pair", get_text(node), (Term("name", get_text(node)),))

    convert_shorthand_property_identifier_pattern = convert_shorthand_property_identifier

    def convert_new_expression(self, node: Node) -> Term:
        arguments = self.convert_children(node.child_by_field_name("arguments"))
        return Term("call", "", (self.convert_field(node, "constructor"), *arguments))

    def convert_await_expression(self, node: Node) -> Term:
        operand = self.convert_only_child(node)
        is_assertion = operand.kind in ("assertion", "block", "test")
        return operand if is_assertion else create_operator("await", operand)

    def convert_variable_declarator(self, node: Node) -> Term:
        binding = self.create_term("bind", node, "name", "value")
        target, value = binding.children
        if value.dotted_name != "require()" or not (module := value.arguments[0].string):
            return binding
        if target.kind == "name":
            return create_import(target.text, module)
        pairs = (pair for pair in target.children if pair.kind == "pair")
        return create_block(*(create_import(p.children[0].text, module, p.text) for p in pairs))

    def convert_assignment_expression(self, node: Node) -> Term:
        return self.create_term("bind", node, "left", "right")

    def convert_import_statement(self, node: Node) -> Term:
        module, imports = get_field_text(node, "source")[1:-1], []
        for item in walk_nodes(node):
            if item.type == "import_specifier":
                name = get_field_text(item, "name")
                imports.append(create_import(get_field_text(item, "alias") or name, module, name))
            elif (
                item.type == "identifier" and item.parent and item.parent.type != "import_specifier"
            ):
                imports.append(create_import(get_text(item), module))
        return create_block(*imports) if imports else self.convert_unknown(node)

    def convert_export_statement(self, node: Node) -> Term:
        declaration = node.child_by_field_name("declaration")
        return self.convert(declaration) if declaration else self.convert_unknown(node)

    def convert_arrow_function(self, node: Node) -> Term:
        single = node.child_by_field_name("parameter")
        nodes = [single] if single else list_children(node.child_by_field_name("parameters"))
        patterns = [child.child_by_field_name("pattern") or child for child in nodes]
        body = self.convert_field(node, "body")
        if body.node and body.node.type != "statement_block":
            body = Term("exit", "return", (body,))
        parameters = create_list(*self.convert_all(patterns))
        return create_function(get_field_text(node, "name"), parameters, body, node)

    convert_function_expression = convert_arrow_function

    def convert_function_declaration(self, node: Node) -> Term:
        return create_binding(get_field_text(node, "name"), self.convert_arrow_function(node))

    def convert_method_definition(self, node: Node) -> Term:
        return Term("pair", get_field_text(node, "name"), (self.convert_arrow_function(node),))

    def convert_class_declaration(self, node: Node) -> Term:
        return create_binding(get_field_text(node, "name"), self.convert_unknown(node))

    def convert_for_in_statement(self, node: Node) -> Term:
        if get_field_text(node, "operator") != "of":
            return self.convert_for_statement(node)
        return self.create_term("loop", node, "left", "right", "body")

    def convert_switch_case(self, node: Node) -> Term:
        body = create_block(*self.convert_all(node.children_by_field_name("body")))
        return create_guard("case", self.convert_field(node, "value"), body)

    convert_switch_default = convert_switch_case

    def convert_throw_statement(self, node: Node) -> Term:
        is_conditional = node.parent and "if_statement" in (
            node.parent.type,
            node.parent.parent and node.parent.parent.type,
        )
        return Term("failure") if is_conditional else self.convert_unknown(node)

    def recognize_call(self, call: Term) -> Term:
        callee, arguments = call.children[0], call.arguments
        name = callee.dotted_name
        if declaration := _DECLARATION.fullmatch(name):
            return _convert_declaration(call, declaration) or call
        if _HOOK.fullmatch(name) and arguments and arguments[-1].kind == "function":
            return Term("hook", name, (arguments[-1],))
        if callee.name == "forEach" and callee.children and len(arguments) == 1:
            item = Term("name", "$item")
            return Term(
                "loop", "", (item, callee.children[0], Term("call", "", (*arguments, item)))
            )
        if name in ("this.skip", "t.skip", "t.todo"):
            return Term("exit", "skip")
        if name in ("assert.fail", "t.fail", "fail", "expect.fail", "done.fail"):
            return Term("failure")
        is_method = _ASSERT_OBJECT.fullmatch(name) and not _NOT_MATCHERS.match(callee.name)
        if is_method or _ASSERT_FUNCTION.fullmatch(name.lower()):
            matcher = callee.name
            if re.fullmatch(r"(deepE|e)qual", matcher) and not name.startswith("t."):
                matcher = "strictEqual" if self._is_assert_strict else "looseEqual"
            is_async = matcher in ("rejects", "doesNotReject", "throwsAsync")
            return _create_assertion(create_condition(matcher, arguments), call, is_async=is_async)
        return self._recognize_expectation(call) or call

    def _recognize_expectation(self, call: Term) -> Term | None:
        """Recognize `expect(actual).not.matcher(…)` and `actual.should.matcher(…)`."""
        words, owner = [], call.children[0]
        while owner.kind == "member" and "should" not in words:
            words.append(owner.text)
            owner = owner.children[0]
        if words and owner.dotted_name in ("expect()", "expect.soft()", "chai.expect()"):
            owner = next(iter(owner.arguments), NULL)
        elif "should" not in words[1:]:
            return None
        # The argument of `toBeCloseTo` is a number of digits, unlike that of Chai's `closeTo`.
        matcher = {"toBeCloseTo": "almostEqual", "closeTo": "inDelta"}.get(words[0], words[0])
        if matcher in ("equal", "equals", "eq") and "deep" not in words:
            matcher = "strictEqual"
        is_async = bool({"resolves", "rejects", "eventually"}.intersection(words))
        if "rejects" in words and not matcher.startswith("toThrow"):
            owner = create_operator("rejection", owner)
        elif is_async:
            owner = create_operator("await", owner)
        operands = [owner, *call.arguments]
        if words[0] == "toBeCloseTo" and len(operands) == 2:
            operands.append(Term("literal", "2"))
        condition = create_condition(matcher, operands)
        if "not" in words:
            condition = create_operator("not", condition)
        return _create_assertion(condition, call, is_async=is_async)


def _create_assertion(condition: Term, call: Term, *, is_async: bool) -> Term:
    parent = call.node.parent if call.node else None
    if is_async and parent and parent.type in ("expression_statement", "unary_expression"):
        # The test can end before an assertion that it does not await.
        condition = create_operator("or", condition, Term("name", "<not awaited>"))
    return create_assertion(condition, call.node)


def _convert_declaration(call: Term, declaration: re.Match[str]) -> Term | None:
    prefix, keyword, modifiers = declaration.groups()
    title, *rest = call.arguments or (NULL,)
    if modifiers.endswith(("each", "for", "If")) or re.search(
        r"\.(before|after|extend|macro)", modifiers
    ):
        return None
    function = next((argument for argument in rest if argument.kind == "function"), None)
    if not function and title.kind == "function":
        title, function = create_string("<anonymous>"), title
    options = [argument for argument in rest if argument is not function]
    if not function:  # a named function or a macro, with its arguments
        body = Term("call", "", (rest[0], Term("name", "t"), *rest[1:])) if rest else EMPTY_BLOCK
        function, options = create_function("", EMPTY_LIST, body, call.node), []
    if table := call.children[0].arguments[:1]:
        if modifiers.endswith(("each()", "for()")):
            function, title = create_case_loop(function, table[0]), Term("other", "title", (title,))
        else:
            options.append(table[0])
    options += [
        Term("name", word) for word in re.findall(r"skip|todo|fail", modifiers) + list(prefix)
    ]
    if options:
        body = create_guard("decorator", create_list(*options), function.children[1])
        function = replace_body(function, body)
    if keyword in ("describe", "suite", "context"):
        return Term("container", title.string or "", (EMPTY_LIST, function.children[1]), call.node)
    return Term("test", "", (title, function), call.node)


class JavaScript(BaseLanguage):
    name = "javascript"
    converter = JavaScriptConverter
    function_types = ("function_declaration", "generator_function_declaration", "method_definition")
    callback_types = ("arrow_function", "function_expression", "generator_function")
    container_types = ("class_declaration", "abstract_class_declaration")
    import_types = ("import_statement",)
    block_types = ("statement_block", "program")
    signature_fields = ("parameters", "parameter")
    failure_statement = "if (Date.now()) throw new Error('probe')"

    def is_function(self, node: Node) -> bool:
        is_named = node.parent and node.parent.type in _NAMING_FIELDS
        return super().is_function(node) or bool(is_named and node.type in self.callback_types)

    def get_function_name(self, node: Node) -> str:
        if node.parent and (field := _NAMING_FIELDS.get(node.parent.type)):
            return get_field_text(node.parent, field).rpartition(".")[2]
        return super().get_function_name(node)

    def is_ignored(self, node: Node) -> bool:
        if node.type in ("import_statement", "export_statement"):
            return bool(re.match(r"(import|export) (type|interface|declare) ", get_text(node)))
        is_cast = node.parent and node.parent.type in _CASTS and node.prev_sibling
        return bool(is_cast or _TYPE_SYNTAX.fullmatch(node.type)) or super().is_ignored(node)

    def get_token_type(self, node: Node) -> str | None:
        is_transparent = node.type in (*_CASTS, "required_parameter", "optional_parameter")
        return None if is_transparent else super().get_token_type(node)

    def is_wrapper(self, node: Node) -> bool:
        return node.type == "export_statement" and bool(node.child_by_field_name("declaration"))

    def digest_imports(self, file: ParsedFile) -> list[int]:
        exports = (
            node
            for node in file.root.children
            if self.is_wrapper(node) and not self.is_ignored(node)
        )
        heads = (re.split(r"[(<=:{]| extends ", get_text(node))[0].split() for node in exports)
        return [*super().digest_imports(file), *(hash(tuple(words)) for words in heads)]

    def digest_top_level(self, file: ParsedFile) -> list[int]:
        return [] if re.search(r"\.d\.[cm]?ts$", file.path) else super().digest_top_level(file)

    def convert_tests(self, file: ParsedFile) -> Term:
        is_strict = re.search(rb"assert/strict|\.strict\b|strict as|chai|vitest", file.source)
        return JavaScriptConverter(is_assert_strict=bool(is_strict)).convert_block(file.root)

    def format_probe(self, probe: Probe) -> str:
        # Inside `eval`, neither a type checker nor a mocked module loader sees the code.
        code = f"process.getBuiltinModule('fs').appendFileSync({json.dumps(probe.path)},'.')"
        if not probe.is_counter:
            code = f"process[Symbol.for('probe {probe.identifier}')]??=[{code}]"
        return f"(0,eval)({json.dumps(code)})"

    def declare_probes(self, file: ParsedFile, probes: list[Probe]) -> list[Edit]:
        offset = file.source.find(b"\n") + 1 if file.source.startswith(b"#!") else 0
        return [] if b"@jest-" in file.source else [insert_text(offset, "/* eslint-disable */")]

    def prepend_to_body(self, function: Function, code: str) -> list[Edit]:
        if function.body.type != "statement_block":
            return wrap_node(function.body, f"{{ {code}; return (", ") }")
        statements = list_children(function.body)
        # A directive such as "use strict", or a call of `super`, has to stay first.
        if statements and re.match(r"""["']use |super\(""", get_text(statements[0])):
            return [insert_text(statements[0].end_byte, f";{code};")]
        return super().prepend_to_body(function, code)

    def prepend_to_statement(self, node: Node, code: str) -> list[Edit]:
        if statement := self.find_statement(node):
            # Without the semicolon, `code` could continue a previous line that has none.
            return [insert_text(statement.start_byte, f";{code}; ")]
        is_expression = node.type.endswith("_expression")
        return wrap_node(node, f"(() => {{ {code}; }})() ?? ", "") if is_expression else []

    def force_failure(self, assertion: Term) -> list[Edit]:
        # A failure through the matcher itself also exposes a matcher that was replaced.
        condition = assertion.children[0] if assertion.children else NULL
        if condition.kind == "operator" and condition.text in ("==", "===", "~="):
            expected, call = condition.children[1].node, assertion.node
            if expected and call and expected.parent == call.child_by_field_name("arguments"):
                return [replace_node(expected, "JSON.parse('[\"probe\"]')")]
        return super().force_failure(assertion)

    def format_early_return(self, function: Function) -> str:
        return "if (Date.now()) return (0,eval)('undefined')"

    def list_returned_values(self, function: Function) -> list[Node]:
        is_block = function.body.type == "statement_block"
        return super().list_returned_values(function) if is_block else [function.body]

    def list_result_changes(self, function: Function) -> Iterator[tuple[str, str, str]]:
        for change, expression in _RESULT_CHANGES.items():
            # A direct `eval` runs in the test's own realm, where `Object` is the test's.
            yield change, f"eval({json.dumps(f'v=>{expression}')})((", "))"
