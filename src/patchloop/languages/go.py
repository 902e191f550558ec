"""Go, with the `testing` package and testify."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from patchloop.languages.base import BaseLanguage
from patchloop.languages.converter import Converter, create_assertion, create_binding, create_import
from patchloop.languages.matchers import create_condition
from patchloop.languages.model import Edit, Function, ParsedFile, Probe
from patchloop.languages.nodes import (
    get_field_text,
    get_text,
    insert_text,
    list_children,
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

_TESTING_VALUE = re.compile(r"t|tb|b|f|tt|st|test|\w+\.(t|T\(\))")
_FAILURE = re.compile(r"(Error|Fatal)f?|Fail(Now)?")
_TESTIFY = re.compile(r"(\w+\.)?(assert|require|is|must|Require\(\)|Assert\(\))\.\w+")
_SUITE_MATCHER = re.compile(
    r"(s|suite|a|r)\.(Not|No)?(Equal|Nil|Error|True|False|Len|Contains|Empty)\w*"
)
_EQUALITY = re.compile(r"reflect\.DeepEqual|(bytes|cmp|slices|maps)\.Equal")
_DIRECTIVE = re.compile(r"//(go:(?!generate)|export )|// \+build")
_OUTPUT = re.compile(r"(?is)// *(unordered )?output:(.*)\}")
_NUMERIC = re.compile(r"u?int\d*|float\d+|byte|rune|time\.Duration")


class GoConverter(Converter):
    def __init__(self, structs: dict[str, Node] | None = None) -> None:
        self._structs = structs or {}  # the struct types that the test file declares

    convert_statement_list = convert_import_declaration = Converter.convert_block
    convert_var_declaration = convert_const_declaration = Converter.convert_block
    convert_var_spec_list = convert_import_spec_list = Converter.convert_block
    convert_expression_list = convert_literal_element = Converter.convert_only_child

    def convert_block(self, node: Node) -> Term:
        children = list_children(node)
        if len(children) == 1 and children[0].type == "statement_list":
            children = list_children(children[0])
        return create_block(*self.convert_all(children))

    def convert_package_clause(self, node: Node) -> Term:
        return EMPTY_BLOCK

    convert_type_declaration = convert_package_clause

    def convert_import_spec(self, node: Node) -> Term:
        path = re.sub(r"[/.]v\d+$", "", get_field_text(node, "path")[1:-1])
        return create_import(get_field_text(node, "name") or path.rpartition("/")[2], path)

    def convert_selector_expression(self, node: Node) -> Term:
        return self.create_member(node, "operand", "field")

    def convert_index_expression(self, node: Node) -> Term:
        return self.create_term("index", node, "operand", "index")

    def convert_short_var_declaration(self, node: Node) -> Term:
        return self.create_term("bind", node, "left", "right")

    def convert_assignment_statement(self, node: Node) -> Term:
        if get_field_text(node, "operator") == "=":
            return self.convert_short_var_declaration(node)
        value = self.convert_binary_expression(node)
        return Term("bind", "", (value.children[0], value))

    def convert_var_spec(self, node: Node) -> Term:
        names = self.convert_all(n for n in node.children_by_field_name("name") if n.is_named)
        target = names[0] if len(names) == 1 else create_list(*names)
        return Term("bind", "", (target, self.convert_field(node, "value")))

    convert_const_spec = convert_var_spec

    def convert_composite_literal(self, node: Node) -> Term:
        body = node.child_by_field_name("body")
        assert body
        return self._convert_composite(body, node.child_by_field_name("type"))

    def _convert_composite(self, body: Node, type_node: Node | None) -> Term:
        """A positional struct literal gets its field names, so that `row.field` resolves."""
        while type_node and type_node.type == "pointer_type":
            type_node = list_children(type_node)[0]
        type_node = self._structs.get(get_text(type_node), type_node)
        is_struct = bool(type_node and type_node.type == "struct_type")
        fields = _list_field_names(type_node) if type_node and is_struct else []
        element_type = type_node and (
            type_node.child_by_field_name("element") or type_node.child_by_field_name("value")
        )
        items = []
        for index, element in enumerate(list_children(body)):
            *keys, value = list_children(element) if element.type == "keyed_element" else [element]
            inner = list_children(value)[0] if value.type == "literal_element" else value
            is_elided = inner.type == "literal_value"
            term = (
                self._convert_composite(inner, element_type) if is_elided else self.convert(inner)
            )
            if keys:
                key = self.convert(keys[0])
                children = (term,) if key.kind == "name" and not element_type else (term, key)
                term = Term("pair", key.string or key.name, children)
            elif index < len(fields):
                term = Term("pair", fields[index], (term,))
            items.append(Term(term.kind, term.text, term.children, element))
        is_named = type_node and not is_struct and not element_type
        return Term(
            "list", get_text(type_node).rpartition(".")[2] if is_named else "", tuple(items)
        )

    def convert_func_literal(self, node: Node) -> Term:
        declarations = list_children(node.child_by_field_name("parameters"))
        names = [
            get_text(name)
            for declaration in declarations
            for name in declaration.children_by_field_name("name") or [declaration]
        ]
        return self.create_named_function(node, names)

    def convert_function_declaration(self, node: Node) -> Term:
        function, name = self.convert_func_literal(node), get_field_text(node, "name")
        output = _OUTPUT.search(get_text(node)) if name.startswith("Example") else None
        if output:
            expected = create_string(" ".join(output[2].replace("//", " ").split()))
            condition = create_operator("==", Term("name", "<output>"), expected)
            body = create_block(function.children[1], create_assertion(condition, node))
            function = create_function(name, EMPTY_LIST, body, node)
        if re.fullmatch(r"TestMain|init|(Setup|TearDown)(Test|Suite)", name):
            return Term("hook", name, (function,))
        if output or re.match(r"(Test|Fuzz)(?![a-z])", name):
            return Term("test", "", (create_string(name), function))
        is_never_run = name.startswith(("Example", "Benchmark"))
        return EMPTY_BLOCK if is_never_run else create_binding(name, function)

    def convert_method_declaration(self, node: Node) -> Term:
        term = self.convert_function_declaration(node)
        if term.kind != "bind":
            return term
        owner = re.findall(r"\w+", get_field_text(node, "receiver"))[-1]
        return create_binding(f"{owner}.{get_field_text(node, 'name')}", term.children[1])

    def convert_if_statement(self, node: Node) -> Term:
        statement = super().convert_if_statement(node)
        initializer = node.child_by_field_name("initializer")
        return create_block(self.convert(initializer), statement) if initializer else statement

    def convert_for_statement(self, node: Node) -> Term:
        clause = list_children(node)[0]
        if clause.type != "range_clause":
            return super().convert_for_statement(node)
        target = create_list(*self.convert_children(clause.child_by_field_name("left")))
        rows = Term("call", "", (Term("name", "enumerate"), self.convert_field(clause, "right")))
        return Term("loop", "", (target, rows, self.convert_field(node, "body")))

    def convert_expression_case(self, node: Node) -> Term:
        children = list_children(node)
        body = self.convert_all(child for child in children if child.type == "statement_list")
        header = self.convert_all(child for child in children if child.type != "statement_list")
        switch = node.parent
        if node.type == "expression_case" and switch and not switch.child_by_field_name("value"):
            return Term("if", "", (header[0], body[0] if body else EMPTY_BLOCK, EMPTY_BLOCK))
        return create_guard("case", create_list(*header), create_block(*body))

    convert_type_case = convert_default_case = convert_communication_case = convert_expression_case

    def convert_go_statement(self, node: Node) -> Term:
        return create_guard("goroutine", EMPTY_LIST, self.convert_only_child(node))

    def convert_expression_statement(self, node: Node) -> Term:
        call = self.convert_only_child(node)
        if call.kind != "call":
            return call
        receiver = call.children[0].dotted_name.rpartition(".")[0]
        if _TESTING_VALUE.fullmatch(receiver):
            if _FAILURE.fullmatch(call.name):
                return Term("failure", receiver)
            if call.name.startswith("Skip"):
                return Term("exit", "skip")
            if call.name in ("Helper", "Parallel", "Log", "Logf"):
                return EMPTY_BLOCK
        if call.arguments and call.arguments[0].dotted_name == "t":
            return Term("assertion", "helper", (call,), node)
        return self.mark_assertion_helper(call)

    def recognize_call(self, call: Term) -> Term:
        name, arguments = call.children[0].dotted_name, call.arguments
        if _EQUALITY.fullmatch(name) and len(arguments) == 2:
            return create_operator("==", *arguments)
        if name == "cmp.Diff":
            return create_operator("diff", *arguments)
        if name == "strings.Contains" and len(arguments) == 2:
            return create_operator("in", arguments[1], arguments[0])
        if call.name == "Run" and len(arguments) == 2 and arguments[1].kind == "function":
            return Term("call", "", (arguments[1], Term("name", "t")))
        if not (_TESTIFY.fullmatch(name) or _SUITE_MATCHER.fullmatch(name)) or call.name == "New":
            return call
        if arguments and _TESTING_VALUE.fullmatch(arguments[0].dotted_name):
            arguments = arguments[1:]
        if call.name.startswith("Fail"):
            return Term("failure", "t")
        matcher = call.name if call.name.endswith("Of") else call.name.removesuffix("f")
        if matcher in ("InDelta", "InEpsilon") and len(arguments) > 2:
            matcher, arguments = "InDelta", (arguments[1], arguments[0], arguments[2])
        condition = create_condition(matcher, arguments or (NULL,), is_expected_first=True)
        return create_assertion(condition, call.node)


def _list_field_names(struct: Node) -> list[str]:
    declarations = list_children(list_children(struct)[0])
    return [
        get_text(name)
        for declaration in declarations
        for name in declaration.children_by_field_name("name") or [declaration]
    ]


class Go(BaseLanguage):
    name = "go"
    shares_directory_scope = True
    converter = GoConverter
    function_types = ("function_declaration", "method_declaration")
    callback_types = ("func_literal",)
    import_types = ("import_declaration", "package_clause")
    block_types = ("block", "statement_list")
    signature_fields = ("parameters", "result")
    failure_statement = 'if true { panic("probe") }'

    def is_ignored(self, node: Node) -> bool:
        return super().is_ignored(node) and not _DIRECTIVE.match(get_text(node))

    def list_owner_names(self, node: Node) -> list[str]:
        receiver = get_field_text(node, "receiver").partition("[")[0]
        return re.findall(r"\w+", receiver)[-1:]

    def convert_tests(self, file: ParsedFile) -> Term:
        structs = {
            get_field_text(node, "name"): struct
            for node in walk_nodes(file.root, lambda node: node.type == "composite_literal")
            if node.type == "type_spec"
            and (struct := node.child_by_field_name("type"))
            and struct.type == "struct_type"
        }
        body = GoConverter(structs).convert_block(file.root)
        if constraint := re.search(rb"(?m)^//go:build (.*\S)", file.source):
            return create_block(
                create_guard("decorator", Term("name", f"go:build {constraint[1]!r}"), body)
            )
        return body

    def format_probe(self, probe: Probe) -> str:
        write = f"{_get_writer_name(probe)}()"
        return write if probe.is_counter else f"patchloopOnce{probe.identifier}.Do({write[:-2]})"

    def declare_probes(self, file: ParsedFile, probes: list[Probe]) -> list[Edit]:
        package = next(node for node in file.root.children if node.type == "package_clause")
        declarations = "".join(
            f"\nvar patchloopOnce{probe.identifier} patchloopSync.Once\n"
            f"func {_get_writer_name(probe)}() {{ f, _ := patchloopOS.OpenFile("
            f"{json.dumps(probe.path)}, patchloopOS.O_WRONLY|patchloopOS.O_CREATE|"
            'patchloopOS.O_APPEND, 0600); f.WriteString("."); f.Close() }\n'
            for probe in probes
        )
        return [
            insert_text(package.end_byte, '; import (patchloopOS "os"; patchloopSync "sync")'),
            insert_text(len(file.source), declarations),
        ]

    def force_failure(self, assertion: Term) -> list[Edit]:
        # A panic would end the process, and with it the other tests of the package.
        failures = (term.text for term in assertion.walk() if term.kind == "failure")
        statement = f"{next(failures, 't')}.Fail()"
        return self.prepend_to_statement(assertion.node, statement) if assertion.node else []

    def format_early_return(self, function: Function) -> str:
        result = function.node.child_by_field_name("result")
        if not result or result.type != "parameter_list":
            return f"if true {{ return {f'*new({get_text(result)})' if result else ''} }}"
        declarations = list_children(result)
        is_named = any(declaration.child_by_field_name("name") for declaration in declarations)
        values = [] if is_named else [f"*new({get_text(each)})" for each in declarations]
        return f"if true {{ return {', '.join(values)} }}"

    def list_returned_values(self, function: Function) -> list[Node]:
        """List the first result of each `return` statement."""
        result = function.node.child_by_field_name("result")
        is_tuple = bool(result and len(list_children(result)) > 1 and "," in get_text(result))
        lists = map(list_children, super().list_returned_values(function))
        return [values[0] for values in lists if len(values) > 1 or not is_tuple]

    def list_result_changes(self, function: Function) -> Iterator[tuple[str, str, str]]:
        result = function.node.child_by_field_name("result")
        if result and result.type == "parameter_list" and list_children(result):
            result = list_children(result)[0].child_by_field_name("type")
        name = get_text(result)
        if name == "bool":
            yield "negate", "!(", ")"
        elif _NUMERIC.fullmatch(name):
            yield "increase", "(", ") + 1"
            yield "decrease", f"func(v {name}) {name} {{ return v - 1 }}(", ")"
        elif name == "string":
            yield "extend", "(", ') + "x"'
            toggle = "for i, c := range b { if c|32 >= 'a' && c|32 <= 'z' { b[i] ^= 32 } }"
            yield (
                "change the case of",
                f"func(s string) string {{ b := []byte(s); {toggle}; return string(b) }}(",
                ")",
            )
        elif name.startswith("[]"):
            yield (
                "extend",
                f"func(v {name}) {name} {{ return append(v[:len(v):len(v)], v...) }}(",
                ")",
            )

    def disable_statement(self, node: Node) -> list[Edit]:
        statement = self.find_statement(node)
        return wrap_node(statement, "if false { ", " }") if statement else []


def _get_writer_name(probe: Probe) -> str:
    return f"patchloopProbe{probe.identifier}"
