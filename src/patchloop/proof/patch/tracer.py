"""Find the tests of some files with their hooks, fixtures and base classes, and trace each."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from patchloop.languages.model import ParsedFile
from patchloop.languages.terms import EMPTY_BLOCK, NULL, Term
from patchloop.proof.patch.conditions import Condition
from patchloop.proof.patch.interpreter import (
    AnalysisLimitError,
    Closure,
    Context,
    Environment,
    Interpreter,
    Scope,
    get_module_name,
)
from patchloop.proof.patch.traces import Site, TestTrace, TraceKind

MAX_STEPS_PER_FILE = 3_000_000
_PACKAGE_FILES = ("__init__", "index", "mod")


class _Declaration(NamedTuple):
    term: Term
    scope: Scope
    context: Context


@dataclass(eq=False)
class _Container:
    """A file, class, suite or module."""

    scope: Scope
    names: tuple[str, ...] = ()
    parent: _Container | None = None
    bases: tuple[str, ...] = ()
    tests: list[_Declaration] = field(default_factory=list)
    hooks: list[Closure] = field(default_factory=list)
    fixtures: dict[str, Closure] = field(default_factory=dict)
    history: int = 0


class TraceResult(NamedTuple):
    traces: list[TestTrace]
    unparsable_paths: set[str]
    called_helpers: set[tuple[object, ...]]  # the keys of helper traces that a test calls


def trace_tests(files: Iterable[ParsedFile]) -> TraceResult:
    return _Tracer(files).trace_all()


class _Tracer:
    def __init__(self, files: Iterable[ParsedFile]) -> None:
        self._files = {file.path: file for file in files}
        self._paths_by_module: dict[str, list[str]] = defaultdict(list)
        self._paths_by_directory: dict[str, list[str]] = defaultdict(list)
        for path in self._files:
            file = PurePosixPath(path)
            self._paths_by_module[
                file.parent.name if file.stem in _PACKAGE_FILES else file.stem
            ].append(path)
            self._paths_by_directory[path.rpartition("/")[0]].append(path)
        self._environment = Environment(self._resolve_name, self._declare, 0)
        self._modules: dict[str, _Container] = {}
        self._containers: list[_Container] = []
        self._open_containers: list[_Container] = []
        self._classes: dict[str, _Container] = {}
        self._helpers: list[Closure] = []
        self._result = TraceResult([], set(), set())

    def trace_all(self) -> TraceResult:
        for path in self._files:
            self._run_guarded(path, self._load_module(path))
        used_as_base = {base for container in self._containers for base in container.bases}
        for container in self._containers:
            if not (used_as_base.intersection(container.names[-1:]) and _is_abstract(container)):
                self._run_guarded(container.scope.file.path, self._trace_container(container))
        called = {id(helper) for helper in self._helpers if helper.is_called}
        for helper in self._helpers:
            self._run_guarded(
                helper.scope.file.path, self._trace_helper(helper, id(helper) in called)
            )
        return self._result

    def _run_guarded(self, path: str, traces: Iterator[TestTrace]) -> None:
        self._environment.remaining_steps = MAX_STEPS_PER_FILE
        try:
            self._result.traces.extend(traces)
        except AnalysisLimitError, RecursionError:
            self._open_containers.clear()
            self._result.unparsable_paths.add(path)

    # Declarations

    def _load_module(self, path: str) -> Iterator[TestTrace]:
        if path in self._modules:
            return
        file = self._files[path]
        self._modules[path] = module = _Container(Scope(file))
        interpreter = Interpreter(self._environment, TestTrace("script", None, path), Context())
        is_source = not file.is_test and file.language.name != "rust"
        body = EMPTY_BLOCK if is_source else file.language.convert_tests(file)
        self._fill_container(module, body, interpreter)
        self._helpers += interpreter.closures
        if interpreter.trace.assertions:
            yield interpreter.trace
        for doctest in file.language.convert_doctests(file).children:
            yield self._trace_test(_Declaration(doctest, Scope(file), Context()), [])

    def _fill_container(self, container: _Container, body: Term, interpreter: Interpreter) -> None:
        self._containers.append(container)
        self._open_containers.append(container)
        outer = interpreter.context
        interpreter.context = outer._replace(history=0)
        interpreter.execute(body, container.scope)
        container.history, interpreter.context = interpreter.context.history, outer
        self._open_containers.pop()

    def _declare(self, term: Term, scope: Scope, interpreter: Interpreter) -> None:
        is_in_test = interpreter.trace.kind != "script"
        if is_in_test:  # a subtest, or a class that is local to a test
            inner = interpreter.evaluate(term.children[-1], scope.create_child())
            if term.kind == "test" and (closure := interpreter.find_closure(inner)):
                interpreter.call_closure(closure, ())
            return
        parent = self._open_containers[-1]
        if term.kind == "container":
            bases = tuple(base.name for base in term.children[0].children)
            container = _Container(scope.create_child(), (*parent.names, term.text), parent, bases)
            self._classes[term.text] = container
            self._fill_container(container, term.children[1], interpreter)
            # An assertion on an instance then depends on the code of its class.
            if term.node and "class" in term.node.type and not container.tests:
                scope.values[term.text] = term
        elif term.kind == "test":
            parent.tests.append(_Declaration(term, scope, interpreter.context))
        elif closure := interpreter.find_closure(interpreter.evaluate(term.children[0], scope)):
            closure.name = term.text
            if term.kind == "hook":
                parent.hooks.append(closure)
            else:
                parent.fixtures[term.text] = closure

    def _resolve_name(self, name: str, statement: Term | None, scope: Scope) -> Term | None:
        """Find a name that another test file defines."""
        file = scope.file
        if statement:
            module_name, name = get_module_name(statement), statement.children[1].text
            paths = self._paths_by_module.get(module_name, [])
        elif file.language.shares_directory_scope:
            module_name, paths = "", self._paths_by_directory[file.path.rpartition("/")[0]]
        else:
            return None
        for path in paths:
            if path not in self._modules:
                self._result.traces.extend(self._load_module(path))
            is_static_import = path.endswith(".java") and module_name in self._classes
            container = self._classes[module_name] if is_static_import else self._modules[path]
            value = container.scope.values.get(name)
            if value and value.kind != "import" and path != file.path:
                return value
        return None

    # Tests

    def _list_bases(self, container: _Container) -> list[_Container]:
        """List `container` and the classes that it inherits from, nearest first."""
        classes = [container]
        for each in classes:
            bases = filter(None, map(self._classes.get, each.bases))
            classes += [base for base in bases if base not in classes]
        return classes

    def _list_enclosing(self, container: _Container) -> list[_Container]:
        """List the containers whose hooks and fixtures apply, nearest first."""
        enclosing = self._list_bases(container)
        while container.parent:
            enclosing.append(container := container.parent)
        path = PurePosixPath(container.scope.file.path)
        files_with_tests = {c.scope.file.path for c in self._containers if c.tests}
        for other_path, module in self._modules.items():
            other = PurePosixPath(other_path)
            if other.name == "conftest.py" or other.suffix == ".go":
                applies = (
                    other.parent == path.parent
                    if other.suffix == ".go"
                    else path.is_relative_to(other.parent)
                )
            else:
                applies = other_path not in files_with_tests and other.suffix != ".rs"
            enclosing += [module] if applies and module not in enclosing else []
        return enclosing

    def _trace_container(self, container: _Container) -> Iterator[TestTrace]:
        classes = self._list_bases(container)
        if not any(each.tests for each in classes):
            return
        enclosing, overridden = self._list_enclosing(container), set[Term]()
        for each in classes:
            for test in each.tests:
                if test.term.children[0] not in overridden:
                    yield self._trace_test(test, enclosing)
            overridden |= {test.term.children[0] for test in each.tests}

    def _trace_test(self, test: _Declaration, enclosing: list[_Container]) -> TestTrace:
        title, function = test.term.children
        file = enclosing[0].scope.file if enclosing else test.scope.file
        kind: TraceKind = "doctest" if test.term.text == "doctest" else "test"
        node = test.term.node or function.node
        trace = TestTrace(kind, Site(test.scope.file, node) if node else None, file.path)
        trace.containers = enclosing[0].names if enclosing else ()
        history = sum(container.history for container in enclosing)
        interpreter = Interpreter(
            self._environment, trace, test.context._replace(history=history, call=None)
        )
        scope = test.scope.create_child()
        for each in reversed(
            self._list_bases(enclosing[0]) if enclosing and enclosing[0].bases else []
        ):
            interpreter.attributes |= each.scope.values
        trace.name = interpreter.evaluate(title, scope).string
        fixtures = _FixtureCache(interpreter, enclosing)
        for container in reversed(enclosing):
            for hook in container.hooks:
                hook_scope = hook.scope.create_child()
                fixtures.call_with_fixtures(hook, hook_scope)
                if file.language.name != "python":  # a hook assigns the variables of its suite
                    scope.values |= {
                        n: v for n, v in hook_scope.values.items() if hook.scope.find_value(n)
                    }
        fixtures.call_with_fixtures(Closure(function, test.scope), scope)
        _call_remaining_closures(interpreter)
        if not trace.assertions and trace.site and kind == "test":
            _assert_completion(interpreter, trace.site)
        return trace

    def _trace_helper(self, helper: Closure, is_called: bool) -> Iterator[TestTrace]:
        file, node = helper.scope.file, helper.function.node
        trace = TestTrace("helper", Site(file, node) if node else None, file.path, (), helper.name)
        interpreter = Interpreter(self._environment, trace, Context())
        interpreter.call_closure(helper, ())
        _call_remaining_closures(interpreter)
        if is_called:
            self._result.called_helpers.add(trace.key)
        if trace.assertions:
            yield trace


class _FixtureCache:
    """Evaluates each fixture once for a test."""

    def __init__(self, interpreter: Interpreter, enclosing: list[_Container]) -> None:
        self._interpreter, self._enclosing = interpreter, enclosing
        self._values: dict[str, Term] = {}

    def call_with_fixtures(self, closure: Closure, scope: Scope) -> Term:
        for parameter in closure.function.children[0].children:
            name = parameter.text
            fixture = next((c.fixtures[name] for c in self._enclosing if name in c.fixtures), None)
            if fixture and name not in self._values:
                self._values[name] = NULL  # a fixture can request the one that it overrides
                value = self.call_with_fixtures(fixture, fixture.scope.create_child())
                self._values[name] = Term(value.kind, value.text, value.children, value.node, name)
            if fixture:
                scope.values[name] = self._values[name]
        return self._interpreter.call_closure(closure, (), scope)


def _call_remaining_closures(interpreter: Interpreter) -> None:
    """Record the assertions in callbacks that the product or a library may call."""
    for closure in interpreter.closures:
        if not closure.is_called:
            interpreter.context = Context(guards=(("callback", NULL),))
            interpreter.call_closure(closure, ())


def _assert_completion(interpreter: Interpreter, site: Site) -> None:
    """A test with no assertion still requires that its calls do not raise."""
    for effect, context in zip(interpreter.trace.effects, interpreter.effect_contexts, strict=True):
        interpreter.context = context
        interpreter.append_assertion(Condition("completes", effect), effect, site, is_implicit=True)


def _is_abstract(container: _Container) -> bool:
    """Whether the runner collects the tests of a base class only through its subclasses."""
    name = container.names[-1]
    if container.scope.file.language.name == "java":
        return bool(
            re.search(rf"abstract\s+class\s+{name}\b".encode(), container.scope.file.source)
        )
    return not (name.startswith("Test") or any(b.endswith("TestCase") for b in container.bases))
