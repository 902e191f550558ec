"""Copied into the repository's environment: chooses pytest's tests and reports on each.

It runs under the repository's Python and pytest, which may be old. It asserts nothing, so
PYTEST_DONT_REWRITE spares each run the rewriting.
"""

from __future__ import annotations

import gc
import json
import os
import re
import sys
import types
from collections import deque
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

_CONTAINERS = (dict, list, tuple, set, frozenset, deque, types.SimpleNamespace)
_MAX_OBJECTS = 1_000_000
_XDIST_GROUP = re.compile(r"@[^\[\]]*$")  # appended to an id only when workers run the test
_PRIVATE_PATH = re.compile(r"pytest-of-|__pycache__|^/dev/|/\.hypothesis/|\.coverage")


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--patchloop-job")


def pytest_configure(config: Any) -> None:
    os.environ.pop("PYTEST_ADDOPTS", None)  # a pytest that a test starts is not ours
    if config.option.patchloop_job:
        config.pluginmanager.register(Reporter(config))


class Choice:
    def __init__(self, job: dict[str, Any]) -> None:
        self.groups, self.functions = set(job["groups"]), set(map(tuple, job["functions"]))
        self.files = self.groups | {group for group, _ in self.functions}

    def __contains__(self, test: tuple[str, str, str]) -> bool:
        return test[1] in self.files and (test[1] in self.groups or test[1:] in self.functions)


class State:
    """The environment, and every object that the repository's modules and fixtures hold."""

    def __init__(self, top: str, fixtures: dict[Any, object]) -> None:
        self.settings = dict(os.environ), os.getcwd()  # noqa: PTH109
        modules = {
            name: vars(module)
            for name, module in list(sys.modules.items())
            if type(module) is types.ModuleType
            and str(vars(module).get("__file__")).startswith(top)
        }
        self.objects = [
            value
            for names in modules.values()
            for name, value in names.items()
            if name not in ("__builtins__", "__warningregistry__")
        ]
        self.objects += [
            value for made, value in fixtures.items() if getattr(made, "__module__", "") in modules
        ]
        seen = {*map(id, modules.values()), id(__builtins__)}
        for value in self.objects:  # which grows
            kind = type(value)
            owner = value if kind is types.FunctionType or issubclass(kind, type) else kind
            is_ours = kind.__name__ == "cell" or str(getattr(owner, "__module__", "")) in modules
            if (is_ours or issubclass(kind, _CONTAINERS)) and id(value) not in seen:
                seen.add(id(value))
                self.objects += gc.get_referents(value)
            if len(self.objects) > _MAX_OBJECTS:
                break

    def equals(self, other: State | None) -> bool:
        if not other or len(self.objects) > _MAX_OBJECTS or self.settings != other.settings:
            return False
        return list(map(id, self.objects)) == list(map(id, other.objects))


class Reporter:
    def __init__(self, config: Any) -> None:
        file = Path(config.option.patchloop_job)
        job = json.loads(file.read_text())
        self.top, self.rootdir = job["top"], str(config.rootdir)
        self.everything, self.listing = job["everything"], job["listing"]
        self.chosen, self.watched = Choice(job["chosen"]), Choice(job["watched"])
        self.skip = set(job["skip"])
        self.state: State | None = None  # as it was before the watched tests now running
        self.shared: dict[Any, object] = {}  # what each fixture that outlives a test has made
        # The workers of xdist pass their reports on to the main process.
        is_worker = hasattr(config, "workerinput")
        self.log = Path(os.devnull if is_worker else file.with_name("pytest.jsonl")).open("a")  # noqa: SIM115
        self.groups_by_node: dict[str, str] = {}
        config.option.maxfail = 0
        config.option.continue_on_collection_errors = True
        config.option.tbstyle = "short"
        if not self.everything and hasattr(config.option, "dist"):
            config.option.dist, config.option.tx = "no", []
        if getattr(config.option, "dist", "no") != "no":  # we cannot see into the workers
            self.stop_watching()
        if self.watched.files:
            sys.addaudithook(self.audit_file_writes)

    def audit_file_writes(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A file that a watched test creates can be what a later test needs."""
        if self.state and event in ("open", "os.mkdir", "subprocess.Popen"):
            is_write = event != "open" or (arguments[2] or 0) & os.O_CREAT
            if is_write and self.watched.files and not _PRIVATE_PATH.search(str(arguments[0])):
                self.stop_watching()

    def identify(self, node_id: str) -> tuple[str, str, str]:
        path, joint, rest = node_id.partition("::")
        rest = _XDIST_GROUP.sub("", rest)
        if path not in self.groups_by_node:
            self.groups_by_node[path] = os.path.relpath(Path(self.rootdir, path), self.top)
        group = self.groups_by_node[path]
        return group + joint + rest, group, rest.partition("[")[0].rpartition("::")[2]

    def write(
        self, kind: str, test: object = ("", "", ""), text: str = "", time: float = 0
    ) -> None:
        self.log.write(json.dumps([kind, test, text, time]) + "\n")
        self.log.flush()

    def ignores(self, path: object) -> bool | None:
        if self.everything or self.listing or not str(path).endswith(".py"):
            return None
        name = os.path.relpath(str(path), self.top)
        return (name not in self.chosen.files and not name.endswith("__init__.py")) or None

    if int(pytest.__version__.split(".")[0]) >= 7:

        def pytest_ignore_collect(self, collection_path: object) -> bool | None:
            return self.ignores(collection_path)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        def is_chosen(item: Any) -> bool:
            test = self.identify(item.nodeid)
            if self.listing:
                self.write("listed", test)
            return (self.everything or test in self.chosen) and test[0] not in self.skip

        items[:] = filter(is_chosen, items)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.write("unbuilt", self.identify(report.nodeid), report.longreprtext[-4000:])

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        outcome = yield
        if fixturedef.scope != "function" and not outcome.excinfo:
            self.shared[fixturedef.func] = outcome.get_result()

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self.shared.pop(fixturedef.func, None)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any, nextitem: Any) -> Iterator[None]:
        if not self.state and nextitem and self.identify(item.nodeid) in self.watched:
            self.state = self.take_state()
        yield
        if self.state and nextitem and self.identify(nextitem.nodeid) not in self.watched:
            if not self.state.equals(self.take_state()):
                self.stop_watching()
            self.state = None

    def take_state(self) -> State | None:
        try:
            return State(self.top, self.shared)
        except Exception:  # the repository's objects may do anything when they are looked at
            self.stop_watching()
            return None

    def stop_watching(self) -> None:
        self.write("left state")
        self.watched.files.clear()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.write("started", self.identify(nodeid))

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            text = "" if report.passed else report.longreprtext[-4000:]
            if report.skipped and isinstance(report.longrepr, tuple):
                text = f"({report.longrepr[2].removeprefix('Skipped: ')})"
            # A test that is allowed to fail guards nothing, even while it passes.
            outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
            self.write(outcome, self.identify(report.nodeid), text, report.duration)

    def pytest_sessionfinish(self) -> None:
        self.write("finished")
