"""Java, with JUnit, AssertJ and Hamcrest."""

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
from patchloop.languages.nodes import get_field_text, get_text, insert_text, list_children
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

_JUNIT = re.compile(r"assert(Not)?(Equals|True|False|Null|Same|ArrayEquals|InstanceOf|Throws\w*)")
_SEQUENCE = re.compile(r"(List|Stream|Arguments)\.of|(Arrays\.)?asList|(Arguments\.)?arguments")
_HOOKS = re.compile(r"(Before|After)(Each|All|Class|Method)?")
_INERT_ANNOTATION = re.compile(r"@(Override|SuppressWarnings|Nullable|NonNull|NotNull|Nonnull)\b")
_PROJECTIONS = ("extracting", "filteredOn", "ignoringFields", "hasMessageThat", "hasCauseThat")
_NUMERIC = ("int", "long", "double", "float")


class JavaConverter(Converter):
    def __init__(self, *, is_message_first: bool = False) -> None:
        self._is_message_first = is_message_first  # as in JUnit 4

    convert_class_body = convert_constructor_body = Converter.convert_block
    convert_array_initializer = convert_element_value_array_initializer = Converter.convert_sequence
    convert_try_with_resources_statement = Converter.convert_try_statement

    def convert_package_declaration(self, node: Node) -> Term:
        return EMPTY_BLOCK

    def convert_import_declaration(self, node: Node) -> Term:
        module, _, name = get_text(node).split()[-1].rstrip(";").rpartition(".")
        return create_import(name, module, name)

    def convert_field_access(self, node: Node) -> Term:
        return self.create_member(node, "object", "field")

    def convert_array_access(self, node: Node) -> Term:
        return self.create_term("index", node, "array", "index")

    def convert_array_creation_expression(self, node: Node) -> Term:
        value = node.child_by_field_name("value")
        return self.convert(value) if value else self.convert_unknown(node)

    def convert_object_creation_expression(self, node: Node) -> Term:
        if list_children(node)[-1].type == "class_body":
            return self.convert_unknown(node)
        name = get_field_text(node, "type").partition("<")[0].rpartition(".")[2]
        arguments = self.convert_children(node.child_by_field_name("arguments"))
        return Term("call", "", (Term("name", name), *arguments))

    def convert_cast_expression(self, node: Node) -> Term:
        return self.convert_field(node, "value")

    def convert_class_literal(self, node: Node) -> Term:
        return Term("name", get_text(node).removesuffix(".class").rpartition(".")[2])

    def convert_null_literal(self, node: Node) -> Term:
        return NULL

    def convert_local_variable_declaration(self, node: Node) -> Term:
        declarators = node.children_by_field_name("declarator")
        return create_block(*(self.create_term("bind", d, "name", "value") for d in declarators))

    convert_field_declaration = convert_local_variable_declaration

    def convert_assignment_expression(self, node: Node) -> Term:
        if get_field_text(node, "operator") == "=":
            return self.create_term("bind", node, "left", "right")
        value = self.convert_binary_expression(node)
        return Term("bind", "", (value.children[0], value))

    def convert_enhanced_for_statement(self, node: Node) -> Term:
        return self.create_term("loop", node, "name", "value", "body")

    def convert_assert_statement(self, node: Node) -> Term:
        return create_assertion(self.convert(list_children(node)[0]), node)

    def convert_throw_statement(self, node: Node) -> Term:
        return Term("failure") if "AssertionError" in get_text(node) else self.convert_unknown(node)

    def convert_lambda_expression(self, node: Node) -> Term:
        parameters = node.child_by_field_name("parameters")
        nodes = (
            [parameters]
            if parameters and parameters.type == "identifier"
            else list_children(parameters)
        )
        return self.create_named_function(node, (get_text(n).split()[-1] for n in nodes))

    def convert_class_declaration(self, node: Node) -> Term:
        base = re.findall(r"\w+", get_field_text(node, "superclass").partition("<")[0])[1:][-1:]
        body = self.convert_field(node, "body")
        for name, arguments in self._convert_annotations(node).items():
            if name not in ("DisplayName", "Nested", "SuppressWarnings"):
                body = create_guard("decorator", create_list(Term("name", name), arguments), body)
        bases = create_list(*(Term("name", name) for name in base))
        return Term("container", get_field_text(node, "name"), (bases, create_block(body)), node)

    def _convert_annotations(self, node: Node) -> dict[str, Term]:
        modifiers = next((child for child in node.children if child.type == "modifiers"), None)
        return {
            get_field_text(annotation, "name").rpartition(".")[2]: create_list(
                *self.convert_children(annotation.child_by_field_name("arguments"))
            )
            for annotation in list_children(modifiers)
        }

    def convert_element_value_pair(self, node: Node) -> Term:
        return Term("pair", get_field_text(node, "key"), (self.convert_field(node, "value"),))

    def convert_method_declaration(self, node: Node) -> Term:
        function, name = self.convert_lambda_expression(node), get_field_text(node, "name")
        annotations, arity = self._convert_annotations(node), len(function.children[0].children)
        if any(map(_HOOKS.fullmatch, annotations)) or name in ("setUp", "tearDown"):
            return Term("hook", name, (function,))
        is_junit3 = name.startswith("test") and not arity
        if not (is_junit3 or any(a.endswith(("Test", "TestFactory")) for a in annotations)):
            return create_binding(f"{name}/{arity}", function)  # overloads differ in arity
        for annotation, arguments in annotations.items():
            body = function.children[1]
            if rows := _list_rows(annotation, arguments, name):
                function = create_case_loop(function, rows)
            elif annotation == "Test" and (error := arguments.get_value("expected")):
                condition = create_operator("raises", create_function("", EMPTY_LIST, body), error)
                function = replace_body(function, create_assertion(condition, node))
            elif annotation not in ("Test", "ParameterizedTest", "DisplayName", "SuppressWarnings"):
                header = create_list(Term("name", annotation), arguments)
                function = replace_body(function, create_guard("decorator", header, body))
        return Term("test", "", (create_string(name), function))

    def convert_method_invocation(self, node: Node) -> Term:
        has_owner = node.child_by_field_name("object")
        callee = (
            self.create_member(node, "object", "name")
            if has_owner
            else self.convert_field(node, "name")
        )
        arguments = self.convert_children(node.child_by_field_name("arguments"))
        call = Term("call", "", (callee, *arguments), node)
        is_chained = node.parent and node.parent.child_by_field_name("object") == node
        return call if is_chained else self.recognize_call(call)

    def recognize_call(self, call: Term) -> Term:
        name, arguments, callee = call.name, call.arguments, call.children[0]
        if _SEQUENCE.fullmatch(callee.dotted_name):
            return create_list(*arguments)
        if name == "equals" and callee.children and len(arguments) == 1:
            return create_operator("==", *callee.children, *arguments)
        if name == "fail" and re.fullmatch(r"(Assert\w*\.)?fail", callee.dotted_name):
            return Term("failure")
        if name.startswith("assume"):
            return Term("if", "", (call, EMPTY_BLOCK, Term("exit", "skip")))
        if _JUNIT.fullmatch(name) and arguments:
            return create_assertion(self._create_junit_condition(name, arguments), call.node)
        if name == "assertThat" and len(arguments) > 1:
            return create_assertion(_create_hamcrest_condition(*arguments[-2:]), call.node)
        if re.match(
            r"(\w+\.)?(assertThat\w*|assertWithMessage\(\)\.that)\(\)\.", callee.dotted_name
        ):
            return create_assertion(_create_assertj_condition(call), call.node)
        return call

    def _create_junit_condition(self, name: str, arguments: tuple[Term, ...]) -> Term:
        operand_count = 1 if name.endswith(("True", "False", "Null")) else 2
        has_message = len(arguments) > operand_count and self._is_message_first
        if has_message and not (
            len(arguments) == 3 and _is_number(arguments[2]) and not arguments[0].string
        ):
            arguments = arguments[1:]
        if name.startswith("assertThrows") and len(arguments) > 1:
            return create_operator("raises", arguments[1], arguments[0])
        if name == "assertEquals" and len(arguments) > 2 and _is_number(arguments[2]):
            return create_operator("indelta", arguments[1], arguments[0], arguments[2])
        return create_condition(name, arguments, is_expected_first=True)


def _is_number(term: Term) -> bool:
    return term.kind == "literal" and term.text[0].isdigit()


def _create_hamcrest_condition(actual: Term, matcher: Term) -> Term:
    if matcher.name in ("is", "not") and matcher.arguments:
        inner = _create_hamcrest_condition(actual, matcher.arguments[0])
        return create_operator("not", inner) if matcher.name == "not" else inner
    if matcher.kind != "call":
        return create_operator("==", actual, matcher)
    name = matcher.name.removesuffix("Value").replace("containsString", "contains")
    return create_condition(name, [actual, *matcher.arguments])


def _create_assertj_condition(call: Term) -> Term:
    links = []
    while not call.name.startswith(("assertThat", "that")) and call.children[0].children:
        links.append(call)
        call = call.children[0].children[0]
    actual, conditions = next(iter(call.arguments), NULL), []
    if call.name not in ("assertThat", "that"):
        actual = create_operator(call.name, actual)
    for link in reversed(links):
        if link.name in _PROJECTIONS:
            actual = create_operator(link.name, actual, *link.arguments)
        elif link.name not in ("as", "describedAs", "withFailMessage"):
            conditions.append(create_condition(link.name, [actual, *link.arguments]))
    return create_operator("and", *conditions)


def _list_rows(annotation: str, arguments: Term, test_name: str) -> Term | None:
    value = next(iter(arguments.children), None)
    value = value.children[0] if value and value.kind == "pair" else value
    if annotation == "MethodSource":
        return Term("call", "", (Term("name", (value and value.string) or test_name),))
    if annotation not in ("ValueSource", "CsvSource") or not value:
        return None
    rows = value.children if value.kind == "list" else (value,)
    if annotation == "ValueSource":
        return create_list(*rows)
    lines = [(line, row) for row in rows for line in (row.string or "").strip().splitlines()]
    return create_list(*(Term("list", "", _parse_csv_row(line), row.node) for line, row in lines))


def _parse_csv_row(line: str) -> tuple[Term, ...]:
    cells = (cell.strip() for cell in re.findall(r"\s*'[^']*'|[^,]+", line))
    return tuple(
        Term("literal", cell)
        if re.fullmatch(r"-?[\d.]+|true|false", cell)
        else create_string(cell.strip("'"))
        for cell in cells
    )


class Java(BaseLanguage):
    name = "java"
    shares_directory_scope = True
    converter = JavaConverter
    function_types = (
        "method_declaration",
        "constructor_declaration",
        "compact_constructor_declaration",
    )
    callback_types = ("lambda_expression",)
    container_types = (
        "class_declaration",
        "interface_declaration",
        "enum_declaration",
        "record_declaration",
    )
    import_types = ("import_declaration", "package_declaration")
    block_types = ("block", "constructor_body")
    signature_fields = ("parameters", "type")
    failure_statement = "if (true) throw new AssertionError()"

    def is_function(self, node: Node) -> bool:
        return node.type in self.function_types and bool(node.child_by_field_name("body"))

    def is_ignored(self, node: Node) -> bool:
        is_inert = node.type.endswith("annotation") and _INERT_ANNOTATION.match(get_text(node))
        return bool(is_inert) or super().is_ignored(node)

    def is_statement(self, node: Node) -> bool:
        return super().is_statement(node) and node.type != "explicit_constructor_invocation"

    def convert_tests(self, file: ParsedFile) -> Term:
        is_junit4 = re.search(rb"org\.junit\.Assert\b|junit\.framework", file.source)
        return JavaConverter(is_message_first=bool(is_junit4)).convert_block(file.root)

    def format_probe(self, probe: Probe) -> str:
        name = f"probe{probe.identifier}"
        write = (
            f"try (java.io.OutputStream {name} = new java.io.FileOutputStream("
            f"{json.dumps(probe.path)}, true)) {{ {name}.write(46); }} "
            f"catch (java.io.IOException {name}) {{ throw new Error({name}); }}"
        )
        if probe.is_counter:
            return write
        return f'if (System.getProperties().putIfAbsent("{name}", "") == null) {{ {write} }}'

    def prepend_to_body(self, function: Function, code: str) -> list[Edit]:
        first = list_children(function.body)[:1]
        if first and first[0].type == "explicit_constructor_invocation":
            return [insert_text(first[0].end_byte, f" {code}; ")]
        return super().prepend_to_body(function, code)

    def format_early_return(self, function: Function) -> str | None:
        if not (result := get_field_text(function.node, "type")):
            return None  # a constructor has to assign its final fields
        is_number = result in (*_NUMERIC, "byte", "short", "char")
        value = {"void": "", "boolean": "false"}.get(result, "0" if is_number else "null")
        return f"if (true) return {value}"

    def list_result_changes(self, function: Function) -> Iterator[tuple[str, str, str]]:
        result = get_field_text(function.node, "type")
        if result == "boolean":
            yield "negate", "!(", ")"
        elif result in _NUMERIC:
            yield "increase", "(", ") + 1"
            yield "decrease", "(", ") - 1"
        elif result == "String":
            yield "extend", "(", ') + "x"'
            yield "upper-case", '("" + (', ")).toUpperCase()"
            yield "lower-case", '("" + (', ")).toLowerCase()"
