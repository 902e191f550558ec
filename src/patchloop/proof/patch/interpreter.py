"""Evaluate one test symbolically: inline its helpers, unroll its tables, record its assertions."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from patchloop.languages.matchers import create_condition
from patchloop.languages.model import ParsedFile
from patchloop.languages.terms import (
    EMPTY_LIST,
    FALSE,
    NULL,
    Term,
    create_list,
    create_operator,
    create_string,
)
from patchloop.proof.patch.conditions import (
    EXPECTED_NAME,
    Condition,
    fold_constants,
    get_truth_value,
    is_constant,
    normalize_condition,
)
from patchloop.proof.patch.traces import Assertion, Site, TestTrace

_MAX_CALL_DEPTH = 8
_RECEIVERS = ("self", "this", "cls")
# A call with such a name has an effect even where only its result seems to be used.
_MOCKING = re.compile(r"(?i)mock|patch|stub|spy|setattr|setitem|setenv|override")
# Rebinding one of these changes what an unchanged assertion does.
_FRAMEWORK_NAME = re.compile(
    r"assert|expect|require|pytest|raises|approx|assert(Equals?|True|False|In|Is|Raises|That)(/\d)?"
)
_PURE_FUNCTIONS = ("len", "type", "str", "repr", "size", "approx")
_SKIP = re.compile(r"(?i)skip|xfail|todo|^(Dis|En)abled|^#\[(ignore|cfg)|^go:build")
_UNCONDITIONAL_SKIP = re.compile(
    r"pytest|unittest|skip|xfail|todo|x|Disabled|Ignore|#\[ignore.*|go:build b.ignore."
)
_ENVIRONMENT = re.compile(r"environ|[gG]etenv|env|platform|GOOS|GOARCH|Short|version_info|CI")
_REST_PATTERNS = ("rest_pattern ", "list_splat_pattern ")
_ITERATORS = ("enumerate", "entries", "items")


class AnalysisLimitError(Exception):
    """The test code takes too many steps to evaluate."""


@dataclass(eq=False)
class Scope:
    file: ParsedFile
    parent: Scope | None = None
    values: dict[str, Term] = field(default_factory=dict)

    def find_value(self, name: str) -> Term | None:
        scope: Scope | None = self
        while scope and name not in scope.values:
            scope = scope.parent
        return scope.values[name] if scope else None

    def create_child(self) -> Scope:
        return Scope(self.file, self)


@dataclass(eq=False)
class Closure:
    function: Term
    scope: Scope
    name: str = ""
    is_called: bool = False


class Context(NamedTuple):
    """The circumstances in which a statement runs."""

    guards: tuple[tuple[str, Term], ...] = ()
    history: int = 0
    state: int = 0
    row: Site | None = None
    row_values: frozenset[Term] = frozenset()  # the subterms of the current rows
    row_inputs: frozenset[str] = frozenset()
    call: Site | None = None


@dataclass(eq=False)
class Environment:
    """What all tests of one side share."""

    resolve_name: Callable[[str, Term | None, Scope], Term | None]  # looks in other files
    declare: Callable[[Term, Scope, Interpreter], None]  # handles a container, test or hook
    remaining_steps: int
    closures: dict[int, Closure] = field(default_factory=dict)  # by the `id` of their function


class Interpreter:
    def __init__(self, environment: Environment, trace: TestTrace, context: Context) -> None:
        self._environment, self.trace, self.context = environment, trace, context
        self.closures: list[Closure] = []
        self.effect_contexts: list[Context] = []  # one for each effect of `trace`
        self.attributes: dict[str, Term] = {}  # of `self`
        self._call_stack: list[Closure] = []
        self._results: list[Term] = []
        self._exit = ""  # the kind of exit that is being taken

    def evaluate(self, term: Term, scope: Scope) -> Term:
        self._environment.remaining_steps -= 1
        if self._environment.remaining_steps < 0:
            raise AnalysisLimitError
        if term.kind in ("container", "test", "hook", "fixture"):
            self._environment.declare(term, scope, self)
            return NULL
        method = getattr(self, f"_evaluate_{term.kind}", self._evaluate_children)
        result: Term = method(term, scope)
        is_reference = term.kind in ("name", "member") and result.kind != "function"
        if is_reference and not result.variable and EXPECTED_NAME.match(term.text):
            return replace(result, variable=term.text)
        return result

    def execute(self, statement: Term, scope: Scope) -> Term:
        value = self.evaluate(statement, scope)
        is_expression = statement.kind in ("call", "operator", "other", "member", "index")
        if is_expression and value.kind in ("call", "operator", "other"):
            self.record_effect(value)
        return value

    def record_effect(self, effect: Term) -> None:
        context = self.context
        if any("__name__" in header.collect_names() for _, header in context.guards[:1]):
            return
        self.trace.effects.append(replace(effect, variable=""))
        self.effect_contexts.append(context)
        inputs = (t.text for t in effect.walk() if t.kind == "literal" and t in context.row_values)
        self.context = context._replace(
            history=hash((context.history, effect)),
            row_inputs=context.row_inputs.union(inputs if context.row_values else ()),
        )

    # Expressions

    def _evaluate_children(self, term: Term, scope: Scope) -> Term:
        children = tuple(self.evaluate(child, scope) for child in term.children)
        if term.text == "template" and all(child.kind == "literal" for child in children):
            return create_string("".join(child.text.removeprefix('"') for child in children))
        return Term(term.kind, term.text, children, term.node)

    def _evaluate_literal(self, term: Term, scope: Scope) -> Term:
        return term

    def _evaluate_name(self, term: Term, scope: Scope) -> Term:
        value = scope.find_value(term.text)
        if value and value.kind != "import":
            return value
        if resolved := self._environment.resolve_name(term.text, value, scope):
            return resolved
        if not value:
            return term
        self.trace.imports[term.text] = get_module_name(value)
        return Term("name", value.children[1].text or term.text)

    def _evaluate_member(self, term: Term, scope: Scope) -> Term:
        owner = term.children[0]
        if owner.kind == "name" and owner.text in _RECEIVERS:
            return self.attributes.get(term.text) or scope.find_value(term.text) or term
        module = scope.find_value(owner.text) if owner.kind == "name" else None
        if module and module.kind == "import":
            path = Term("name", ".".join(filter(None, (child.text for child in module.children))))
            member = Term("import", term.text, (path, Term("name", term.text)))
            if resolved := self._environment.resolve_name(term.text, member, scope):
                return resolved
        owner = self.evaluate(owner, scope)
        if self._is_row_record(owner) and term.text not in _ITERATORS:
            return owner.get_value(term.text) or NULL
        return Term("member", term.text, (owner,), term.node)

    def _is_row_record(self, term: Term) -> bool:
        # Other records are not resolved, because the product may have modified them.
        is_record = term.kind == "list" and all(child.kind == "pair" for child in term.children)
        return is_record and not term.text and term in self.context.row_values

    def _evaluate_index(self, term: Term, scope: Scope) -> Term:
        owner, index = (self.evaluate(child, scope) for child in term.children[:2])
        if owner.kind == "list" and index.kind == "literal" and self.context.row_values:
            if index.text.isdecimal() and int(index.text) < len(owner.children):
                return owner.children[int(index.text)]
            if self._is_row_record(owner) and index.string:
                return owner.get_value(index.string) or NULL
        return Term("index", "", (owner, index), term.node)

    def _evaluate_operator(self, term: Term, scope: Scope) -> Term:
        operands = tuple(self.evaluate(child, scope) for child in term.children)
        if term.text.isidentifier() and operands and (closure := self.find_closure(operands[0])):
            # As in `raises(lambda: …)`, which also swallows the failure of an assertion inside.
            with self._override_context(guards=(*self.context.guards, (term.text, NULL))):
                operands = (self.call_closure(closure, ()), *operands[1:])
        return fold_constants(term.text, operands) or create_operator(term.text, *operands)

    def _evaluate_function(self, term: Term, scope: Scope) -> Term:
        closure = Closure(Term("function", "", term.children, term.node), scope)
        self._environment.closures[id(closure.function)] = closure
        self.closures.append(closure)
        return closure.function

    def find_closure(self, term: Term) -> Closure | None:
        closure = self._environment.closures.get(id(term))
        is_recursive = closure and any(c.function == closure.function for c in self._call_stack)
        return None if is_recursive or len(self._call_stack) > _MAX_CALL_DEPTH else closure

    def _evaluate_call(self, term: Term, scope: Scope) -> Term:
        callee, *arguments = term.children
        if scope.file.path.endswith(".java") and callee.kind in ("name", "member"):
            overload = replace(callee, text=f"{callee.text}/{len(arguments)}")
            value = self.evaluate(overload, scope)
            function = value if value.kind == "function" else self.evaluate(callee, scope)
        else:
            function = self.evaluate(callee, scope)
        values = tuple(self.evaluate(argument, scope) for argument in arguments)
        if closure := self.find_closure(function):
            is_helper = callee.kind != "function" and not self.context.call and term.node
            site = Site(scope.file, term.node) if is_helper and term.node else self.context.call
            with self._override_context(call=site):
                return self.call_closure(closure, values)
        call = Term(
            "call",
            "",
            (callee if function.kind in ("function", "literal") else function, *values),
            term.node,
        )
        if call.name not in _PURE_FUNCTIONS:
            self.context = self.context._replace(state=hash((self.context.state, call)))
        if _MOCKING.search(callee.dotted_name):
            self.record_effect(call)
        return call

    def call_closure(
        self, closure: Closure, arguments: tuple[Term, ...], scope: Scope | None = None
    ) -> Term:
        """Inline a function. With `scope`, it binds its variables there."""
        closure.is_called = True
        scope = scope or closure.scope.create_child()
        parameters, body = closure.function.children
        keywords = create_list(*arguments)
        positional = [argument for argument in arguments if argument.kind != "pair"]
        for index, parameter in enumerate(parameters.children):
            if parameter.text.startswith("*"):
                scope.values[parameter.text.lstrip("*")] = create_list(*positional[index:])
            elif index < len(positional):
                self.bind_target(parameter, positional[index], scope)
            elif value := keywords.get_value(parameter.text):
                scope.values[parameter.text] = value
            elif parameter.kind == "pair":
                scope.values[parameter.text] = self.evaluate(parameter.children[0], scope)
            elif parameter.kind == "name":
                scope.values.setdefault(parameter.text, parameter)
        outer_results, self._results = self._results, []
        self._call_stack.append(closure)
        with self._override_context(guards=self.context.guards):
            last_value = self.execute(body, scope)
        self._call_stack.pop()
        results, self._results, self._exit = self._results, outer_results, ""
        if len(results) > 1:
            return Term("other", "either", tuple(results))
        return results[0] if results else last_value

    @contextmanager
    def _override_context(self, **fields: object) -> Iterator[None]:
        saved = {name: getattr(self.context, name) for name in fields}
        self.context = self.context._replace(**fields)  # type: ignore[arg-type]
        yield
        self.context = self.context._replace(**saved)

    # Statements

    def _evaluate_block(self, term: Term, scope: Scope) -> Term:
        value = NULL
        for statement in term.children:  # functions can be called before their declaration
            if statement.kind == "bind" and statement.children[1].kind == "function":
                self.evaluate(statement, scope)
        for statement in term.children:
            if self._exit:
                break
            if statement.kind != "bind" or statement.children[1].kind != "function":
                value = self.execute(statement, scope)
        return value

    def _evaluate_import(self, term: Term, scope: Scope) -> Term:
        scope.values[term.text] = term
        if _FRAMEWORK_NAME.fullmatch(term.text) and term.children[0].text.startswith("."):
            self.record_effect(
                Term("other", "import", (Term("name", term.children[0].text.rpartition("/")[2]),))
            )
        return NULL

    def _evaluate_bind(self, term: Term, scope: Scope) -> Term:
        target, expression = term.children
        value = self.evaluate(expression, scope)
        if closure := self.find_closure(value):
            closure.name = closure.name or target.name
        is_discarded = all(part.text == "_" for part in target.walk() if part.kind != "list")
        if (is_discarded and not closure) or _FRAMEWORK_NAME.fullmatch(target.name):
            self.record_effect(value)
        self.bind_target(target, value, scope, is_variable=True)
        return value

    def bind_target(
        self, target: Term, value: Term, scope: Scope, *, is_variable: bool = False
    ) -> None:
        is_attribute = target.kind == "member" and target.children[0].text in _RECEIVERS
        if target.kind == "list" or target.text == "spread":
            for index, part in enumerate(target.children):
                item = _select_item(value, target, index)
                inner = part.children[0] if part.kind == "pair" else part
                self.bind_target(inner, item, scope, is_variable=is_variable)
        elif target.text.startswith(_REST_PATTERNS):
            self.bind_target(target.children[-1], value, scope)
        elif target.kind == "name" or is_attribute:
            values = self.attributes if is_attribute else scope.values
            if (previous := values.get(target.text)) and self._is_conditional():
                value = Term("other", "either", (previous, value))
            values[target.text] = _read_from_variable(target.text, value) if is_variable else value
        elif target.kind == "pair":  # a parameter with a default value
            scope.values[target.text] = value
        else:
            self.record_effect(Term("other", "assign", (self.evaluate(target, scope), value)))

    def _is_conditional(self) -> bool:
        return any(construct == "if" for construct, _ in self.context.guards[-1:])

    def _evaluate_exit(self, term: Term, scope: Scope) -> Term:
        values = [self.evaluate(child, scope) for child in term.children]
        self._results += values
        if term.text == "skip":  # the assertions after it stay protected
            self._add_guard("always skip", NULL)
        elif term.text != "yield":
            self._exit = term.text
        return NULL

    def _add_guard(self, construct: str, header: Term) -> None:
        self.context = self.context._replace(guards=(*self.context.guards, (construct, header)))

    def _execute_guarded(self, construct: str, header: Term, body: Term, scope: Scope) -> None:
        is_conditional = construct == "decorator" and any(map(_SKIP.search, header.collect_names()))
        is_conditional |= construct == "if" and _is_environment(header)
        skip = "always skip" if _is_unconditional(header) else "skip"
        guards = (*self.context.guards, (skip if is_conditional else construct, header))
        with self._override_context(guards=guards):
            self.execute(body, scope)
            is_skipped = any(
                kind.endswith("skip") for kind, _ in self.context.guards[len(guards) :]
            )
        if self._exit and construct in ("with", "decorator", "try"):
            return
        if self._exit or is_skipped:
            self.trace.exits.add(hash((self._exit, header)))
            self._add_guard("skip" if is_skipped or _is_environment(header) else "no exit", header)
        self._exit = ""

    def _evaluate_guard(self, term: Term, scope: Scope) -> Term:
        header, body = term.children
        self._execute_guarded(term.text, self.evaluate(header, scope), body, scope)
        return NULL

    def _evaluate_if(self, term: Term, scope: Scope) -> Term:
        condition = self.evaluate(term.children[0], scope)
        negation = create_operator("not", condition)
        consequence, alternative = term.children[1:]
        if (truth := get_truth_value(condition)) is not None:
            self.execute(consequence if truth else alternative, scope)
        elif _is_failure(consequence) or _is_failure(alternative):
            fails_if_true = _is_failure(consequence)
            self._record_assertion(negation if fails_if_true else condition, term, scope)
            self.execute(alternative if fails_if_true else consequence, scope)
        else:
            self._execute_guarded("if", condition, consequence, scope)
            self._execute_guarded("if", negation, alternative, scope)
        return NULL

    def _evaluate_loop(self, term: Term, scope: Scope) -> Term:
        target, expression, body = term.children
        iterable = self.evaluate(expression, scope)
        if (rows := _list_rows(iterable)) is None:
            inner = scope.create_child()
            self.bind_target(target, Term("other", "element", (iterable,)), inner, is_variable=True)
            self._execute_guarded("loop", iterable, body, inner)
            return NULL
        outer = self.context
        for row in rows:
            self.context = outer._replace(
                row=Site(scope.file, row.node)
                if row.node and _is_in_file(row, scope)
                else outer.row,
                row_values=outer.row_values.union(row.walk()),
            )
            self.bind_target(target, row, inner := scope.create_child())
            self.execute(body, inner)
            self._exit = "" if self._exit == "continue" else self._exit
            if self._exit:
                break
        self._exit = "" if self._exit == "break" else self._exit
        self.context = outer
        return NULL

    def _evaluate_failure(self, term: Term, scope: Scope) -> Term:
        construct, header = self.context.guards[-1] if self.context.guards else ("", NULL)
        if construct in ("if", "no exit"):
            condition = create_operator("not", header) if construct == "if" else header
        elif construct == "try" and self.trace.effects:
            errors = (part for part in header.walk() if part.name[:1].isupper())
            condition = create_operator("raises", self.trace.effects[-1], *errors)
        else:
            condition = create_operator("unreachable", header)
        self._record_assertion(condition, term, scope, is_implicit=True)
        return NULL

    def _evaluate_assertion(self, term: Term, scope: Scope) -> Term:
        if term.text != "helper":
            self._record_assertion(condition := self.evaluate(term.children[0], scope), term, scope)
            return Term("other", "result", condition.children[:1])  # such as the raised error
        call = self.evaluate(term.children[0], scope)
        if call.kind == "call" and call.node == term.children[0].node:  # it was not inlined
            arguments = [argument for argument in call.arguments if argument.text != "t"]
            receivers = [
                r for r in call.children[0].children if r.kind not in ("name", "container")
            ]
            operands = [*receivers, *arguments] or [call]
            self._record_assertion(create_condition(call.name or "holds", operands), term, scope)
        return NULL

    def _record_assertion(
        self, condition: Term, term: Term, scope: Scope, *, is_implicit: bool = False
    ) -> None:
        for normalized in normalize_condition(condition):
            site = Site(scope.file, term.node or scope.file.root)
            self.append_assertion(normalized, term, site, is_implicit=is_implicit)

    def append_assertion(
        self, condition: Condition, term: Term, site: Site, *, is_implicit: bool
    ) -> None:
        context, trace = self.context, self.trace
        is_in_comment = trace.kind == "doctest" and trace.site
        site = trace.site if is_in_comment and trace.site else site
        trace.assertions.append(
            Assertion(
                condition=condition,
                trace=trace,
                site=site,
                term=term,
                call=site if is_in_comment else context.call or site,
                row=None if is_in_comment else context.row,
                guards=frozenset(
                    (construct, header.digest) for construct, header in context.guards
                ),
                history=context.history,
                state=context.state,
                row_inputs=context.row_inputs,
                is_implicit=is_implicit,
            )
        )


def get_module_name(statement: Term) -> str:
    """Return the last segment of an import's path, which a move of the test file keeps."""
    return _get_last_segment(statement.children[0].text)


@functools.lru_cache(maxsize=1024)
def _get_last_segment(module: str) -> str:
    return re.split(r"[./]", re.sub(r"\.[cm]?[jt]sx?$", "", module))[-1]


def _is_in_file(term: Term, scope: Scope) -> bool:
    node = term.node
    return bool(
        node and scope.file.source[node.start_byte : node.start_byte + 1] == (node.text or b"")[:1]
    )


def _is_unconditional(marker: Term) -> bool:
    """Whether a skip marker has no condition, as with `@skip` or `{skip: true}`."""
    terms = list(marker.walk())
    names = (t.text for t in terms if t.kind == "name")
    return FALSE not in terms and all(map(_UNCONDITIONAL_SKIP.fullmatch, names))


def _is_environment(condition: Term) -> bool:
    """Whether `condition` is about the machine, and so not about the product's result."""
    if condition.kind in ("name", "member") and _ENVIRONMENT.fullmatch(condition.text):
        return True
    parts = condition.children[:1] if condition.kind == "call" else condition.children
    return condition.kind != "function" and any(map(_is_environment, parts))


def _is_failure(branch: Term) -> bool:
    if branch.kind == "block":
        return any(map(_is_failure, branch.children))
    return branch.kind == "failure"


def _read_from_variable(name: str, value: Term) -> Term:
    # A flag, counter or empty list is usually modified by a callback, so it is not a constant.
    is_initial = get_truth_value(value) is False or value.text == "true" or value == EMPTY_LIST
    if is_initial and not EXPECTED_NAME.match(name):
        return Term("other", "variable", (Term("name", name), value))
    is_transparent = value.kind in ("function", "literal") or is_constant(value)
    return value if is_transparent else replace(value, variable=name)


def _select_item(value: Term, pattern: Term, index: int) -> Term:
    """Select the part of `value` that the item `index` of a destructuring pattern binds."""
    part = pattern.children[index]
    is_sequence = value.kind == "list" and not any(item.kind == "pair" for item in value.children)
    if pattern.text == "spread" and (
        not is_sequence or len(pattern.children) == 1 != len(value.children)
    ):
        return value if index == 0 else part
    if part.kind == "pair":
        if value.kind == "list":
            return value.get_value(part.text) or NULL
        return Term("member", part.text, (value,))
    if part.text.startswith(_REST_PATTERNS):
        return create_list(*value.children[index:]) if is_sequence else value
    if is_sequence:
        return value.children[index] if index < len(value.children) else NULL
    return Term("index", "", (value, Term("literal", str(index))))


def _list_rows(iterable: Term) -> list[Term] | None:
    """Return `None` if the items are not known before the test runs."""
    if iterable.kind == "list":
        is_mapping = any(item.kind == "pair" for item in iterable.children)
        return None if is_mapping else list(iterable.children)
    operands = iterable.arguments or (
        iterable.children[0].children if iterable.kind == "call" else ()
    )
    if not operands or any(operand.kind != "list" for operand in operands):
        return None
    if iterable.name == "zip":
        return [create_list(*row) for row in zip(*(o.children for o in operands), strict=False)]
    if iterable.name not in _ITERATORS:
        return None
    return [
        Term("list", "", (_get_key(item), item.children[0]), item.node)
        if item.kind == "pair"
        else Term("list", "", (Term("literal", str(index)), item), item.node)
        for index, item in enumerate(operands[0].children)
    ]


def _get_key(pair: Term) -> Term:
    return pair.children[1] if len(pair.children) > 1 else create_string(pair.text)
