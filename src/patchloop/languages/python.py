"""Python, with pytest, unittest and doctest."""

import doctest
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from patchloop.languages.base import BaseLanguage
from patchloop.languages.converter import (
    Converter,
    create_assertion,
    create_binding,
    create_import,
    replace_body,
)
from patchloop.languages.matchers import create_condition
from patchloop.languages.model import Edit, Function, ParsedFile, Probe
from patchloop.languages.nodes import (
    get_field_text,
    get_text,
    insert_text,
    list_ancestors,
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

_HOOK = re.compile(r"(async)?(set_?up|tear_?down)_?(class|method|module|function)?", re.IGNORECASE)
_CONTEXT_ASSERTION = re.compile(r"raises|warns|deprecated_call|assert\w+")
_COMPARISONS = {"is": "===", "is not": "!=="}
_TYPING_IMPORT = re.compile(r"(from|import) (typing|typing_extensions|collections\.abc)\b")
_STUB_STATEMENT = re.compile(r"pass|\.\.\.|raise NotImplementedError.*")
_ERROR = create_string("error")
_COMPOUND = ("if", "for", "while", "try", "with", "match", "function", "class", "decorated")
# Each alters `v` by its run-time type, and leaves other types as they are.
_RESULT_CHANGES = {
    "increase": "not v if t is bool else v + 1 if t is int else v * 1.001 + 1e-4 if t is float "
    "else v + 'x' if t is str else v + b'x' if t is bytes else v + v[-1:] if t in (list, tuple) "
    "else {**v, 'x': 0} if t is dict else 0 if v is None",
    "decrease": "int(v) + 2 * v if t is bool else v - 1 if t in (int, float) "
    "else v.swapcase() if t in (str, bytes) else v[::-1] if t in (list, tuple) "
    "else dict.fromkeys(v) if t is dict",
}


class PythonConverter(Converter):
    convert_list = convert_tuple = convert_expression_list = Converter.convert_sequence
    convert_pattern_list = convert_tuple_pattern = convert_list_pattern = Converter.convert_sequence
    convert_boolean_operator = convert_binary_operator = Converter.convert_binary_expression
    convert_not_operator = convert_unary_operator = Converter.convert_unary_expression
    convert_except_clause = Converter.convert_catch_clause
    convert_dictionary = Converter.convert_sequence

    def convert_block(self, node: Node) -> Term:
        statements = [s for s in self.convert_children(node) if s.kind != "literal"]
        # A later definition replaces an earlier test of the same name.
        last = {s.children[0]: s for s in statements if s.kind == "test"}
        kept = [s for s in statements if s.kind != "test" or last[s.children[0]] is s]
        return create_block(*map(self.mark_assertion_helper, kept))

    def convert_pass_statement(self, node: Node) -> Term:
        return EMPTY_BLOCK

    def convert_string(self, node: Node) -> Term:
        if not any(child.type == "interpolation" for child in node.children):
            return self.convert_plain_string(node)
        return Term("other", "template", self.convert_all(node.named_children[1:-1]))

    convert_interpolation = Converter.convert_only_child

    def convert_string_content(self, node: Node) -> Term:
        return create_string(get_text(node))

    def convert_concatenated_string(self, node: Node) -> Term:
        parts = self.convert_children(node)
        if all(part.string is not None for part in parts):
            return create_string("".join(part.string or "" for part in parts))
        return Term("other", "template", parts)

    def convert_attribute(self, node: Node) -> Term:
        return self.create_member(node, "object", "attribute")

    def convert_subscript(self, node: Node) -> Term:
        indexes = self.convert_all(node.children_by_field_name("subscript"))
        index = indexes[0] if len(indexes) == 1 else create_list(*indexes)
        return Term("index", "", (self.convert_field(node, "value"), index))

    def convert_keyword_argument(self, node: Node) -> Term:
        return Term("pair", get_field_text(node, "name"), (self.convert_field(node, "value"),))

    def convert_pair(self, node: Node) -> Term:
        key, value = self.convert_field(node, "key"), self.convert_field(node, "value")
        return Term("pair", key.string or "", (value, key))

    def convert_comparison_operator(self, node: Node) -> Term:
        operands = self.convert_children(node)
        operators = [token.type for token in node.children_by_field_name("operators")]
        comparisons = [
            create_operator(_COMPARISONS.get(operator, operator), *operands[index : index + 2])
            for index, operator in enumerate(operators)
        ]
        return comparisons[0] if len(comparisons) == 1 else create_operator("and", *comparisons)

    def convert_await(self, node: Node) -> Term:
        return create_operator("await", *self.convert_children(node))

    def convert_yield(self, node: Node) -> Term:
        return Term("exit", "yield", self.convert_children(node))

    def convert_assignment(self, node: Node) -> Term:
        return self.create_term("bind", node, "left", "right")

    def convert_augmented_assignment(self, node: Node) -> Term:
        value = self.convert_binary_expression(node)
        return Term("bind", "", (value.children[0], value))

    def convert_lambda(self, node: Node) -> Term:
        body = Term("exit", "return", (self.convert_field(node, "body"),))
        return create_function("", self._convert_parameters(node), body, node)

    def convert_for_statement(self, node: Node) -> Term:
        loop = self.create_term("loop", node, "left", "right", "body")
        alternative = node.child_by_field_name("alternative")
        return create_block(loop, self.convert(alternative)) if alternative else loop

    def convert_if_statement(self, node: Node) -> Term:
        result = EMPTY_BLOCK
        for clause in reversed([node, *node.children_by_field_name("alternative")]):
            if clause.type == "else_clause":
                result = self.convert_field(clause, "body")
            else:
                parts = self.create_term("if", clause, "condition", "consequence").children
                result = Term("if", "", (*parts, result), clause)
        return result

    def convert_else_clause(self, node: Node) -> Term:
        return create_guard("else", EMPTY_LIST, self.convert_field(node, "body"))

    def convert_case_clause(self, node: Node) -> Term:
        return self.convert_header_and_body(node, "case")

    def convert_assert_statement(self, node: Node) -> Term:
        condition = self.convert(list_children(node)[0])
        return (
            Term("failure")
            if condition.text in ("false", "0")
            else create_assertion(condition, node)
        )

    def convert_try_statement(self, node: Node) -> Term:
        protected, *clauses = super().convert_try_statement(node).children
        # The `else` clause runs right after the body, so `else: fail()` requires an exception.
        failures = [
            c
            for c in clauses
            if c.text == "else" and any(s.kind == "failure" for s in c.children[1].children)
        ]
        if failures and protected.kind == "guard":
            header, body = protected.children
            protected = create_guard("try", header, create_block(body, failures[0].children[1]))
        return create_block(protected, *(clause for clause in clauses if clause not in failures))

    def convert_raise_statement(self, node: Node) -> Term:
        is_failure = get_text(node).startswith("raise AssertionError")
        return Term("failure") if is_failure else self.convert_unknown(node)

    def convert_with_statement(self, node: Node) -> Term:
        result = self.convert_field(node, "body")
        for item in reversed(list_children(list_children(node)[0])):
            value = self.convert_field(item, "value")
            manager, *target = value.children if value.text == "as_pattern as" else (value,)
            binding = [create_binding(get_text(name.node), manager) for name in target]
            if manager.kind == "operator":
                function = create_function("", EMPTY_LIST, result)
                condition = create_operator(manager.text, function, *manager.children)
                result = create_block(create_assertion(condition, node), *binding)
            elif manager.name != "subTest":
                construct = "try" if manager.name == "suppress" else "with"
                result = create_guard(construct, manager, create_block(*binding, result))
        return result

    def convert_call(self, node: Node) -> Term:
        arguments = node.child_by_field_name("arguments")
        is_generator = arguments and arguments.type == "generator_expression"
        values = (self.convert(arguments),) if is_generator else self.convert_children(arguments)
        call = Term("call", "", (self.convert_field(node, "function"), *values), node)
        parent = (
            node.parent.parent if node.parent and node.parent.type == "as_pattern" else node.parent
        )
        if parent and parent.type == "with_item" and _CONTEXT_ASSERTION.fullmatch(call.name):
            matcher = re.sub(r"^assert_?|_?regexp?$", "", call.name.lower())
            return create_operator(matcher, *(_get_pair_value(value) for value in values))
        return self.recognize_call(call)

    def recognize_call(self, call: Term) -> Term:
        name, arguments = call.name, call.arguments
        match callee := call.children[0].dotted_name:
            case "pytest.fail" | "self.fail":
                return Term("failure")
            case "pytest.skip" | "pytest.xfail" | "self.skipTest":
                return Term("exit", "skip")
            case "pytest.importorskip":
                return create_block(Term("if", "", (call, EMPTY_BLOCK, Term("exit", "skip"))), call)
            case "pytest.param":
                return _convert_parameter_set(call)
            case "re.match" | "re.search" | "re.fullmatch" if len(arguments) == 2:
                return create_operator("matches", arguments[1], arguments[0])
            case "warnings.simplefilter" | "warnings.filterwarnings" if arguments[:1] == (_ERROR,):
                return create_assertion(_create_warning_condition(*arguments), call.node)
            case "isinstance":
                return create_operator("instanceof", *arguments)
            case "dict" if all(argument.kind == "pair" for argument in arguments):
                return create_list(*arguments)
        is_raises = name in ("assertRaises", "assertRaisesRegex") or name == "raises"
        expected_count = 2 if name.endswith("Regex") else 1
        if is_raises and len(arguments) > expected_count and arguments[1].kind != "pair":
            inner = Term("call", "", arguments[expected_count:])
            function = create_function("", EMPTY_LIST, inner)
            condition = create_operator("raises", function, *arguments[:expected_count])
            return create_assertion(condition, call.node)
        if re.fullmatch(r"self\.assert[A-Z]\w*", callee):
            return Term("assertion", "method", (create_condition(name, arguments), call), call.node)
        if name.startswith(("assert_called", "assert_not_", "assert_any_", "assert_has_")):
            return create_assertion(
                create_operator(name, *call.children[0].children, *arguments), call.node
            )
        return call

    def convert_import_statement(self, node: Node) -> Term:
        module = get_field_text(node, "module_name")
        imports = []
        for item in node.children_by_field_name("name"):
            name, _, alias = get_text(item).partition(" as ")
            if module:
                imports.append(create_import(alias or name, module, name))
            else:
                imports.append(create_import(alias or name.partition(".")[0], name))
        return create_block(*imports) if imports else create_import("*", module)

    convert_import_from_statement = convert_future_import_statement = convert_import_statement

    def _convert_parameters(self, node: Node) -> Term:
        parameters = []
        for child in list_children(node.child_by_field_name("parameters")):
            name = re.split(r"[:=]", get_text(child))[0].strip()
            if default := child.child_by_field_name("value"):
                parameters.append(Term("pair", name, (self.convert(default),)))
            elif name not in ("self", "cls", "*", "/"):
                parameters.append(Term("name", name))
        return create_list(*parameters)

    def convert_decorated_definition(self, node: Node) -> Term:
        *decorators, definition = list_children(node)
        terms = [self.convert_only_child(decorator) for decorator in decorators]
        if definition.type == "class_definition":
            return self.convert_class_definition(definition, terms)
        return self.convert_function_definition(definition, terms)

    def convert_class_definition(self, node: Node, decorators: list[Term] | None = None) -> Term:
        bases = create_list(*self.convert_children(node.child_by_field_name("superclasses")))
        body = _apply_decorators(self.convert_field(node, "body"), decorators or [])
        return Term("container", get_field_text(node, "name"), (bases, body), node)

    def convert_function_definition(self, node: Node, decorators: list[Term] | None = None) -> Term:
        name, body = get_field_text(node, "name"), self.convert_field(node, "body")
        function = create_function(name, self._convert_parameters(node), body, node)
        if fixture := next((d for d in decorators or [] if d.name == "fixture"), None):
            return _convert_fixture(function, fixture)
        if _HOOK.fullmatch(name):
            return Term("hook", name, (function,))
        is_nested = any(a.type == "function_definition" for a in list_ancestors(node))
        if name.startswith("test") and not is_nested:
            # Without `async`, or with it and no plugin, the body can be left unexecuted.
            modifiers = [Term("name", "async")] if node.children[0].type == "async" else []
            body = _apply_decorators(body, [*(decorators or []), *modifiers])
            return Term("test", "", (create_string(name), replace_body(function, body)))
        others = [d for d in decorators or [] if d.name not in ("staticmethod", "classmethod")]
        if others:
            function = Term("other", "decorated", (*others, function))
        return create_binding(name, function)


def _create_warning_condition(*arguments: Term) -> Term:
    """A filter that turns warnings into errors asserts that there are none."""
    return create_operator("raises_on_warning", Term("name", "warnings"), *arguments)


def _get_pair_value(term: Term) -> Term:
    return term.children[0] if term.kind == "pair" else term


def _convert_parameter_set(call: Term) -> Term:
    values = [argument for argument in call.arguments if argument.kind != "pair"]
    row = values[0] if len(values) == 1 else create_list(*values)
    return Term(row.kind, row.text, row.children, call.node)


def _convert_fixture(function: Term, decorator: Term) -> Term:
    name = alias.string if (alias := decorator.get_value("name")) else function.text
    if parameters := decorator.get_value("params"):
        # The fixture's value then depends on each parameter, so removing one is an edit.
        request = create_binding("request", Term("other", "request", (parameters,)))
        function = replace_body(function, create_block(request, function.children[1]))
    fixture = Term("fixture", name or function.text, (function,))
    if (autouse := decorator.get_value("autouse")) and autouse.text == "true":
        return create_block(fixture, Term("hook", function.text, (function,)))
    return fixture


def _apply_decorators(body: Term, decorators: list[Term]) -> Term:
    for decorator in reversed(decorators):
        names = decorator.get_value("argnames") or next(iter(decorator.arguments), NULL)
        rows = decorator.get_value("argvalues") or next(iter(decorator.arguments[1:]), None)
        if decorator.name == "parametrize" and rows and not decorator.get_value("indirect"):
            words = re.findall(r"\w+", " ".join(term.string or "" for term in names.walk()))
            targets = [Term("name", word) for word in words]
            is_single = len(targets) == 1 and names.kind == "literal"
            body = Term(
                "loop", "", (targets[0] if is_single else create_list(*targets), rows, body)
            )
        elif decorator.name == "filterwarnings" and (names.string or "").startswith("error"):
            condition = _create_warning_condition(names)
            body = create_block(body, create_assertion(condition, decorator.node))
        else:
            arguments = [a for a in decorator.children if a.kind != "pair" or a.text != "reason"]
            body = create_guard(
                "decorator", Term(decorator.kind, decorator.text, tuple(arguments)), body
            )
    return body


def _is_docstring(node: Node) -> bool:
    if node.type == "expression_statement":
        return node.child_count == 1 and node.children[0].type == "string"
    return node.type == "string" and bool(node.parent and node.parent.type in ("block", "module"))


class Python(BaseLanguage):
    name = "python"
    converter = PythonConverter
    function_types = ("function_definition",)
    callback_types = ("lambda",)
    container_types = ("class_definition",)
    import_types = ("import_statement", "import_from_statement")
    block_types = ("block", "module")
    failure_statement = "raise AssertionError"
    negation = "not "

    def is_ignored(self, node: Node) -> bool:
        match node.type:
            case "type" if re.search(r"ClassVar|InitVar|KW_ONLY", get_text(node)):
                return False  # these change the fields of a data class
            case "type" | "->" | "type_parameter" | "type_alias_statement":
                return True
            case ":":  # of an annotation; in a slice it has a meaning
                return not node.parent or node.parent.type != "slice"
            case "future_import_statement":
                return True
            case "import_statement" | "import_from_statement":
                return bool(_TYPING_IMPORT.match(get_text(node)))
            case "if_statement":
                is_typing = get_field_text(node, "condition").endswith("TYPE_CHECKING")
                return is_typing and not node.child_by_field_name("alternative")
        return super().is_ignored(node) or _is_docstring(node)

    def is_wrapper(self, node: Node) -> bool:
        definition = node.child_by_field_name("definition")
        return node.type == "decorated_definition" and definition is not None

    def get_token_type(self, node: Node) -> str | None:
        aliases = {"typed_parameter": None, "typed_default_parameter": "default_parameter"}
        return aliases.get(node.type, super().get_token_type(node))

    def is_stub(self, body: Node) -> bool:
        code = [get_text(node) for node in list_children(body) if not _is_docstring(node)]
        if body.type != "block" or not all(map(_STUB_STATEMENT.fullmatch, code)):
            return False
        # An empty method that is not declared abstract can override one that does something.
        owners = [a for a in list_ancestors(body) if a.type.endswith("_definition")][1:3]
        headers = " ".join(get_text(owner)[:300].partition(":\n")[0] for owner in owners)
        return bool(re.search(r"@(\w+\.)?(abstract|overload)|class \w+\(.*\bProtocol\b", headers))

    def digest_function(self, node: Node) -> int:
        siblings = (
            list_children(node.parent) if node.parent and self.is_wrapper(node.parent) else []
        )
        return hash((super().digest_function(node), *map(self.digest_node, siblings[:-1])))

    def digest_top_level(self, file: ParsedFile) -> list[int]:
        # A function's decorators are part of its own digest.
        nodes = walk_nodes(file.root, lambda node: node.type == "function_definition")
        decorators = {
            self.digest_node(node)
            for node in nodes
            if node.type == "decorator"
            and node.parent
            and list_children(node.parent)[-1].type == "function_definition"
        }
        return [digest for digest in super().digest_top_level(file) if digest not in decorators]

    def convert_doctests(self, file: ParsedFile) -> Term:
        tests = []
        for node in walk_nodes(file.root) if b">>>" in file.source else ():
            if _is_docstring(node):
                with suppress(ValueError):  # doctest rejects its indentation
                    tests += _convert_docstring(node)
        return create_block(*tests)

    def format_probe(self, probe: Probe) -> str:
        # Tests replace `open` and `os.open` with mocks, but not `posix.open`.
        write = (
            f"(lambda p: (lambda f: (p.write(f, b'.'), p.close(f)))(p.open({probe.path!r}, "
            "p.O_WRONLY | p.O_CREAT | p.O_APPEND)))(__import__('posix'))"
        )
        if probe.is_counter:
            return write
        variables, key = "__import__('sys').__dict__", repr(f"_probe_{probe.identifier}")
        return f"{key} in {variables} or {variables}.update({{{key}: {write}}})"

    def prepend_to_body(self, function: Function, code: str) -> list[Edit]:
        if function.node.type == "lambda":
            expression = "1 / 0" if code == self.failure_statement else code
            return wrap_node(function.body, f"(({expression}), (", "))[1]")
        statements = list_children(function.body)
        first = next((node for node in statements if not _is_docstring(node)), None)
        return self.prepend_to_statement(first, code) if first else []

    def prepend_to_statement(self, node: Node, code: str) -> list[Edit]:
        if not (statement := self.find_statement(node)):
            return []
        separator = "; "
        if statement.type.startswith(_COMPOUND):
            parent = statement.parent
            is_tab_indented = parent and b"\n\t" in ((parent.parent or parent).text or b"")
            separator = "\n" + ("\t" if is_tab_indented else " ") * statement.start_point.column
        return [insert_text(statement.start_byte, code + separator)]

    def force_failure(self, assertion: Term) -> list[Edit]:
        # A failure through the method itself also exposes a method that was overridden.
        call = assertion.children[-1] if assertion.text == "method" else NULL
        if call.name == "assertEqual" and call.arguments and (actual := call.arguments[0].node):
            return [replace_node(actual, "object()")]
        return super().force_failure(assertion)

    def disable_statement(self, node: Node) -> list[Edit]:
        statement = self.find_statement(node)
        return [replace_node(statement, "pass")] if statement else []

    def get_function_name(self, node: Node) -> str:
        is_assigned = node.parent and node.parent.type == "assignment"
        return (
            get_field_text(node.parent, "left")
            if node.parent and is_assigned
            else super().get_function_name(node)
        )

    def format_early_return(self, function: Function) -> str | None:
        return None if function.node.type == "lambda" else "return"

    def list_result_changes(self, function: Function) -> Iterator[tuple[str, str, str]]:
        for change, expression in _RESULT_CHANGES.items():
            yield change, f"(lambda v: (lambda t: {expression} else v)(v.__class__))((", "))"


def _convert_docstring(node: Node) -> list[Term]:
    owner = next((a for a in list_ancestors(node) if a.type.endswith("_definition")), None)
    assertions = []
    for example in doctest.DocTestParser().get_examples(get_text(node).strip("r\"'")):
        if example.want and not example.options.get(doctest.SKIP):
            words = re.findall(r"""'[^']*'|"[^"]*"|[\w.]+|\S""", example.source)
            code = [Term("name" if w.isidentifier() else "literal", w.strip("'\"")) for w in words]
            actual = Term("call", "", (Term("name", "eval"), *code))
            condition = create_operator("==", actual, create_string(example.want.strip()))
            assertions.append(create_assertion(condition, node))
    function = create_function("", EMPTY_LIST, create_block(*assertions), node)
    name = create_string(get_field_text(owner, "name") if owner else "")
    return [Term("test", "doctest", (name, function), node)] if assertions else []
