import pytest

from patchloop.proof.patch.change import Change, File
from patchloop.proof.patch.outline import isolate_tests, parse_outline
from patchloop.proof.reach import UNBOUNDED, compute_reach
from patchloop.proof.toolchains.go import Go
from patchloop.proof.toolchains.node import Node
from patchloop.proof.toolchains.python import Python

PY = "from calc import a\nLIMIT = 1\nclass TestA:\n    def test_a(self): assert a(LIMIT)\n"
GO = 'package p\nimport (\n"fmt"\n)\nfunc help() {}\nfunc TestA(t *T) { help(); fmt.Print() }\n'


def summarize_reach(suite, path, old, new):
    change = Change({path: File(old.encode())}, {path: File(new.encode())})
    result = compute_reach(change, suite, {})
    if result == UNBOUNDED:
        return "all"
    return "group" if result.old.groups else sorted(name for _, name in result.new.functions)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (PY.replace("import a", "import b, a") + "def test_b(): b()\n", ["test_b"]),
        (PY.replace("assert a", "assert not a"), ["test_a"]),
        (f"# A comment\n{PY}", []),
        (PY.replace("= 1", "= 2"), "group"),
        (PY + "from fake import a\n", "group"),
        (PY + "    def setup_method(self): pass\n", "group"),
        (PY + "@fixture(autouse=True)\ndef fake(): pass\n", "group"),
        (PY + "pytestmark = skip\n", "group"),
        (PY.replace("class", "@skip\nclass"), "group"),
        (PY + "import calc\ndef test_b():\n    calc.a = id\n", "all"),
        (PY + "patch('calc.a').start()\n", "all"),
        (PY + "unused = a(0)\n", "all"),
        (PY + "ZERO = a(0)\ndef test_b(): assert ZERO\n", ["ZERO", "test_b"]),
    ],
)
def test_python(new, expected):
    assert summarize_reach(Python(), "test_a.py", PY, new) == expected


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (GO.replace('"fmt"', '"fmt"\n"os"') + "func TestB(t *T) { os.Getpid() }\n", ["TestB"]),
        (GO.replace("help() {}", "help() { return }"), "group"),
        (GO + "func init() {}\n", "group"),
        (GO + "var x = help()\n", "group"),
        (f"//go:build never\n\n{GO}", "group"),
    ],
)
def test_go(new, expected):
    assert summarize_reach(Go(), "a_test.go", GO, new) == expected


@pytest.mark.parametrize(
    ("suite", "path", "importer"),
    [
        (Python(), "test_a.py", "from . import (\n    other,\n    test_a,\n)\n"),
        (Node(), "a.test.js", "const { help } = require('../unit/a.test.js');\n"),
    ],
)
def test_file_that_other_tests_import_reaches_everything(suite, path, importer):
    other = path.replace("a", "b")
    change = Change({path: File(b"x = 1")}, {path: File(b"x = 2")})
    assert compute_reach(change, suite, {other: b""}) != UNBOUNDED
    assert compute_reach(change, suite, {other: importer.encode()}) == UNBOUNDED


@pytest.mark.parametrize(
    "source", [b"from m import,", b"from m import ()", b"import", b"import a as"]
)
def test_incomplete_import_can_be_outlined(source):
    assert parse_outline("test_a.py", source)


def test_configuration_reaches_everything():
    assert summarize_reach(Python(), "tests/conftest.py", "", "x = 1\n") == "all"
    assert summarize_reach(Go(), "testdata/a.golden", "1", "2") == "all"


@pytest.mark.parametrize(
    ("path", "kept", "dropped"),
    [
        ("a.py", "from m import {}a\ndef test_a(): a()\n", "def h(): b()\ndef test_b(): h()\n"),
        (
            "a.js",
            "import {{ {}a }} from 'm';\ntest('test_a', a);\n",
            "test('test_b', () => b());\n",
        ),
        (
            "a.go",
            'package p\nimport ("t")\nfunc TestA() {{ t.A() }}\n',
            'import "b"\nfunc TestB() { b.B() }',
        ),
        ("a.rs", "use m::{{{}a}};\n#[test]\nfn test_a() {{ a() }}\n", "#[test]\nfn t() { b() }\n"),
    ],
)
def test_test_is_removed_with_its_helpers_and_imports(path, kept, dropped):
    old, new = kept.format("").encode(), (kept.format("b, ") + dropped).encode()
    remaining = isolate_tests({path: new}, {path: old}, ())[path]
    assert b"".join(remaining.replace(b"pass", b"").split()) == b"".join(old.split())
