"""Whatever a runner or a repository hands us, reading it never ends in a traceback."""

import json
import re
import shlex
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patchloop.errors import PatchloopError
from patchloop.proof import lint
from patchloop.proof.observations import EVERYTHING
from patchloop.proof.patch.analysis import analyze_patch
from patchloop.proof.patch.blend import blend_versions
from patchloop.proof.patch.change import Change, File
from patchloop.proof.patch.outline import isolate_tests
from patchloop.proof.reach import compute_reach
from patchloop.proof.toolchains import Cargo, Command, Go, Maven, Node, Python
from patchloop.proof.toolchains.suite import Linter, Place
from patchloop.workspace.process import ProcessResult
from tests.support.damage import corrupt_text

QUICKLY = settings(max_examples=30)


def json_lines(*events):
    return "".join(json.dumps(event) + "\n" for event in events)


JUNIT = """<?xml version="1.0" encoding="UTF-8"?><testsuites><testsuite name="s">
<testcase classname="a.B" name="good" time="0.1"/><testcase classname="a.B" name="bad">
<failure message="no">at x</failure></testcase></testsuite></testsuites>"""
CARGO = """     Running unittests src/lib.rs (target/debug/deps/calc-0123456789abcdef)

running 2 tests
test tests::good ... ok
test tests::bad ... FAILED

failures:

---- tests::bad stdout ----
thread 'tests::bad' (7) panicked at src/lib.rs:9:5:

failures:
    tests::bad

test result: FAILED. 1 passed; 1 failed; finished in 0.01s
"""
GO = json_lines(
    {"Action": "run", "Package": "m/p", "Test": "good"},
    {"Action": "pass", "Package": "m/p", "Test": "good", "Elapsed": 0},
    {"Action": "output", "Package": "m/p", "Test": "bad", "Output": "no\n"},
    {"Action": "fail", "Package": "m/p", "Test": "bad", "Elapsed": 0.1},
    {"Action": "fail", "Package": "m/q", "FailedBuild": "m/q"},
)
PYTEST = json_lines(
    ["passed", ["t.py::good", "t.py", "good"], "", 0.1],
    ["failed", ["t.py::bad", "t.py", "bad"], "t.py:2: in bad\nE   assert 0", 0],
    ["finished", ["", "", ""], "", 0],
)
NODE = json_lines(["passed", "/a.js", ["good"], "", 0], ["failed", "/a.js", ["bad"], "no", None])
CASES = [
    {"status": "passed", "title": "good", "ancestorTitles": [""], "duration": 1},
    {"status": "failed", "title": "bad", "ancestorTitles": ["s"], "failureMessages": ["no"]},
]
JEST = json_lines({"testResults": [{"name": "/a", "status": "failed", "assertionResults": CASES}]})
REPORTS = {
    "out/1.xml": (Command(command="test", junit="any"), JUNIT),
    "root/target/surefire-reports/TEST-a.xml": (Maven(), JUNIT),
    "out/cargo.jsonl": (Cargo(), CARGO),
    "out/go.jsonl": (Go(), GO),
    "out/pytest.jsonl": (Python(), PYTEST),
    "out/node.jsonl": (Node(), NODE),
    "out/0.jest": (Node(), JEST),
}
PYPROJECT = """[project]
name = "a"
requires-python = ">=3.8"
dependencies = ["six"]
optional-dependencies = { test = ["mock"] }
[dependency-groups]
test = ["b", { include-group = "base" }]
[tool]
uv = { dev-dependencies = ["c"] }
poetry = { package-mode = false, group = { test = { dependencies = { d = "1" } } } }
pytest = { addopts = "--cov" }
"""
MANIFESTS = {
    "root/pyproject.toml": (Python(), PYPROJECT),
    "root/uv.lock": (
        Python(),
        '[[package]]\nname = "six"\nversion = "1"\nsource = {registry = ""}',
    ),
    "root/package.json": (Node(), '{"scripts": {"test": "tsc && npm run u", "u": "jest -i"}}'),
}
TEST_FILES = {
    "test_a.py": (
        Python(),
        "from m import a, b\nclass TestA:\n  def t(s):\n    assert a(1) == 2\n",
    ),
    "a_test.go": (Go(), 'package a\nimport ("b")\nfunc TestA(t *T) { if b.F() { t.Fail() } }\n'),
    "a.test.js": (Node(), "import { a, $b } from 'm';\nit('t', () => { expect(a).toBe(1); });\n"),
    "src/a.rs": (Cargo(), "use m::{self, a};\n#[cfg(test)]\nmod t { #[test] fn t() { f!(a) } }\n"),
}


@contextmanager
def place_with(files):
    with tempfile.TemporaryDirectory() as top:
        for name, text in {"out/empty": "", "root/requirements.txt": "", **files}.items():
            Path(top, name).parent.mkdir(parents=True, exist_ok=True)
            Path(top, name).write_text(text)
        yield Place(*(Path(top, name) for name in ("root", "env", "downloads", "build", "out")))


def find_words(source):
    return set(re.findall(rb"\w+", source))


def failures(file, text):
    with place_with({file: text}) as place:
        report = REPORTS[file][0].read(place, ProcessResult(1, "", 0))
    return [test.function for test in report.list_tests("failed")]


@pytest.mark.parametrize("file", REPORTS)
def test_an_intact_report_yields_its_failure(file):
    assert failures(file, REPORTS[file][1]) == ["bad"]


@pytest.mark.parametrize("file", REPORTS)
@QUICKLY
@given(data=st.data())
def test_a_corrupt_report_yields_only_failures_that_it_names(file, data):
    text = data.draw(corrupt_text(REPORTS[file][1]))
    for function in failures(file, text):
        assert function in text or json.dumps(function)[1:-1] in text


@pytest.mark.parametrize("file", [file for file in REPORTS if file.endswith(".jsonl")])
@QUICKLY
@given(data=st.data())
def test_a_corrupt_line_hides_no_failure(file, data):
    whole = REPORTS[file][1]
    corrupt_line = data.draw(corrupt_text(whole)).splitlines()[0][:-2]
    assert "bad" in failures(file, f"{corrupt_line}\n{whole}")


@pytest.mark.parametrize("file", MANIFESTS)
@QUICKLY
@given(data=st.data())
def test_a_damaged_manifest_gives_a_script_or_a_clear_error(file, data):
    suite, whole = MANIFESTS[file]
    with place_with({file: data.draw(corrupt_text(whole))}) as place:
        try:
            mounts = list(suite.mounts(place))
        except PatchloopError as error:
            assert "The project needs Python" in str(error)
            return
        assert all(path.exists() and not path.is_relative_to(place.root) for path in mounts)
        install_script = suite.install(place)
        if isinstance(suite, Python):
            assert shlex.split(install_script)[:4] == ["python", "-m", "pip", "install"]
            assert str(place.root / "requirements.txt") in shlex.split(install_script)
        else:  # the manifest has no dependencies, so at most its test runner is installed
            assert all(line.startswith("command -v ") for line in install_script.splitlines())
        assert suite.script(place, EVERYTHING)


@pytest.mark.parametrize("path", TEST_FILES)
@QUICKLY
@given(data=st.data())
def test_damaged_code_can_be_compared(path, data):
    suite, whole = TEST_FILES[path]
    old, new = data.draw(st.permutations([whole.encode(), data.draw(corrupt_text(whole)).encode()]))
    change = Change({path: File(old)}, {path: File(new)})
    reached = compute_reach(change, suite, {})
    assert {*reached.old.all_groups, *reached.new.all_groups} <= {suite.group_of(path)}
    reduced = isolate_tests({path: new}, {path: old}, ())
    assert reduced.keys() == {path}
    assert all(word in new for word in find_words(reduced[path]) - {b"pass"})
    analyze_patch(change, {path: old})
    unchanged = analyze_patch(Change(change.new, change.new), {path: new})
    assert all(edit.is_intact for edit in unchanged.tests.edits)
    assert blend_versions(path, new, new) == new


@QUICKLY
@given(corrupt_text("vet: ./a/b.go:10:2: unreachable code"))
def test_a_finding_is_read_or_passed_over(line):
    for finding in lint._parse([line], Linter("vet", ""), Go()):
        assert finding.message in line
        assert "\0" not in finding.file
