"""A subset of pytest that runs a small project in this process, in about a millisecond.

It has classes, `conftest.py`, function-scoped fixtures, `parametrize`, skips, `xfail` and doctests.
Code under test can raise `TimeoutError` to simulate a timeout of the run, and `SystemExit` to
simulate a crash. `pytest.run_index` numbers the runs, to simulate flakiness and random values.
"""

import doctest
import functools
import importlib
import inspect
import re
import sys
import types
from contextlib import ExitStack, contextmanager
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder
from pathlib import Path
from typing import NamedTuple

import pytest

from patchloop.proof import observations
from patchloop.proof.observations import EVERY_GROUP, Outcome, Report


class Fixture(NamedTuple):
    function: object
    name: str
    is_autouse: bool


class Case(NamedTuple):
    test: observations.Test
    function: object
    arguments: dict
    marks: list
    fixtures: dict


def define_fixture(function=None, *, name=None, autouse=False):
    if function is None:
        return functools.partial(define_fixture, name=name, autouse=autouse)
    return Fixture(function, name or function.__name__, autouse)


def run_tests(root, paths, selection, run_index=0):
    """Run the project that consists of `paths` under `root`. An empty `selection` lists tests."""
    report = Report()
    with _isolate_imports(root, paths, run_index) as modules:
        try:
            cases = list(_collect_cases(root, paths, selection, report))
        except (Exception, SystemExit) as error:
            report.timed_out = isinstance(error, TimeoutError)
            report.unbuilt = {} if report.timed_out else {EVERY_GROUP: repr(error)}
            return report
        report.listed = {case.test for case in cases}
        for case in (case for case in cases if case.test in selection):
            is_watched = case.test in (selection.watched or ())
            state = is_watched and _capture_state(root, modules)
            try:
                report.add(case.test, _run_case(case))
            except (TimeoutError, SystemExit) as error:
                report.add(case.test, Outcome("failed", repr(error)))
                report.timed_out = isinstance(error, TimeoutError)
                report.crashed.add(case.test.group)
                break
            report.left_state |= is_watched and state != _capture_state(root, modules)
    return report


@contextmanager
def _isolate_imports(root, paths, run_index):
    """Yield the names of the project's top-level modules."""
    replacement = types.ModuleType("pytest")
    vars(replacement).update(
        {name: getattr(pytest, name) for name in ("approx", "mark", "param", "raises", "skip")},
        fixture=define_fixture,
        run_index=run_index,
    )
    names = {path.removeprefix("tests/").partition("/")[0].removesuffix(".py") for path in paths}
    search_path = [str(root), str(root / "tests")]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setitem(sys.modules, "pytest", replacement)
        patch.setattr(sys, "path", [*search_path, *sys.path])
        patch.setattr(sys, "meta_path", [BuiltinImporter, FrozenImporter, PathFinder])
        patch.setattr(sys, "path_importer_cache", dict(sys.path_importer_cache))
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.delitem(sys.modules, "conftest", raising=False)
        modules, attributes = set(sys.modules), set(vars(sys))
        try:
            yield names
        finally:
            for name in sys.modules.keys() - modules:
                if name.partition(".")[0] in names:
                    del sys.modules[name]
            for name in vars(sys).keys() - attributes:  # probes keep their state there
                delattr(sys, name)


def _capture_state(root, module_names):
    modules = filter(None, map(sys.modules.get, module_names))
    values = [repr(v) for module in modules for k, v in vars(module).items() if k[:2] != "__"]
    return values, sorted(root.iterdir())


def _collect_cases(root, paths, selection, report):
    settings = (root / "pyproject.toml").read_text() if "pyproject.toml" in paths else ""
    keyword = "".join(re.findall(r"-k (\w+)", settings))
    has_conftest = any(path.endswith("conftest.py") for path in paths)
    shared = vars(importlib.import_module("conftest")) if has_conftest else {}
    for path in sorted(paths):
        is_test_file = Path(path).match("test_*.py")
        is_selected = selection.everything or not selection or path in selection.all_groups
        has_doctests = "--doctest-modules" in settings and path.endswith(".py")
        if not (is_selected and (is_test_file or has_doctests)):
            continue
        try:
            module = importlib.import_module(path.removeprefix("tests/")[:-3].replace("/", "."))
        except TimeoutError:
            raise
        except Exception as error:
            report.unbuilt[path] = repr(error)
            continue
        cases = _list_cases(path, module, shared) if is_test_file else _list_doctests(path, module)
        yield from (case for case in cases if keyword in case.test.name)


def _list_doctests(path, module):
    def run_example(example):
        assert not doctest.DocTestRunner(verbose=False).run(example, out=len).failed

    for example in doctest.DocTestFinder().find(module):
        test = observations.Test(f"{path}::{example.name}", path, example.name)
        yield Case(test, functools.partial(run_example, example), {}, [], {})


def _list_cases(path, module, shared):
    values = [*shared.values(), *vars(module).values()]
    fixtures = {value.name: value for value in values if isinstance(value, Fixture)}
    for name, value in list(vars(module).items()):
        functions = {name: value}
        if name.startswith("Test") and inspect.isclass(value):
            functions = {f"{name}::{method}": getattr(value(), method) for method in dir(value)}
        for qualified_name, function in functions.items():
            function_name = qualified_name.rpartition("::")[2]
            if function_name.startswith("test") and callable(function):
                marks = getattr(function, "pytestmark", [])
                for suffix, arguments, row_marks in _expand_parameters(marks):
                    test_name = f"{path}::{qualified_name}{suffix}"
                    test = observations.Test(test_name, path, function_name)
                    yield Case(test, function, arguments, [*marks, *row_marks], fixtures)


def _expand_parameters(marks):
    table = next((mark for mark in marks if mark.name == "parametrize"), None)
    if not table:
        yield "", {}, []
        return
    names = table.args[0].replace(",", " ").split()
    for index, row in enumerate(table.args[1]):
        values = row.values if hasattr(row, "marks") else row if names[1:] else [row]
        arguments = dict(zip(names, values, strict=True))
        ids = (str(v) if isinstance(v, int | str) else f"{k}{index}" for k, v in arguments.items())
        yield f"[{'-'.join(ids)}]", arguments, getattr(row, "marks", [])


def _run_case(case):
    marks = {mark.name for mark in case.marks if mark.name != "skipif" or mark.args[0]}
    if marks & {"skip", "skipif"}:
        return Outcome("skipped")
    outcome = Outcome("passed")
    try:
        with ExitStack() as teardown:
            patch = teardown.enter_context(pytest.MonkeyPatch.context())
            values = {**case.arguments, "monkeypatch": patch}
            for fixture in case.fixtures.values():
                if fixture.is_autouse:
                    _get_value(fixture.name, case, values, teardown)
            _call_with_fixtures(case.function, case, values, teardown)
    except pytest.skip.Exception:
        outcome = Outcome("skipped")
    except TimeoutError:
        raise
    except (Exception, pytest.fail.Exception) as error:
        outcome = Outcome("unbuilt" if isinstance(error, ImportError) else "failed", repr(error))
    return Outcome("skipped", is_expected_failure=True) if "xfail" in marks else outcome


def _call_with_fixtures(function, case, values, teardown):
    names = inspect.signature(function).parameters
    return function(*(_get_value(name, case, values, teardown) for name in names))


def _get_value(name, case, values, teardown):
    if name not in values:
        values[name] = value = _call_with_fixtures(
            case.fixtures[name].function, case, values, teardown
        )
        if inspect.isgenerator(value):
            values[name] = next(value)
            teardown.callback(next, value, None)
    return values[name]
