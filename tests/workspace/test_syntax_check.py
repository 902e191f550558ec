"""Only the project's toolchain rejects an edit for its syntax."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from patchloop.errors import PatchloopError
from patchloop.workspace.edits import Refused
from patchloop.workspace.files import FileAccess
from patchloop.workspace.sandbox import Sandbox
from patchloop.workspace.toolchain_paths import find_installation_directories
from tests.support.repos import write_files

PYTHON = "import json\n\n\ndef add(a, b):\n    return a - b\n"
GO = "package calc\n\ntype Box struct{}\n\nfunc Add(a, b int) int {\n\treturn a - b\n}\n"
PROJECT = {"calc.py": PYTHON, "calc.go": GO, "go.mod": "module calc\n\ngo 1.27\n"}
LAZY_IMPORT = ("calc.py", "import json", "lazy import json")
NEW_EXPRESSION = ("calc.go", "a - b", "*new(1) + a")
GENERIC_METHOD = ("calc.go", "func Add(a, b int)", "func (Box) Add[T any](a, b int)")
HINT = "seems to have a syntax error"


@pytest.fixture
def root(tmp_path):
    write_files(tmp_path / "project", PROJECT)
    return tmp_path / "project"


def create_file_access(root, settings, readable=(), env=None):
    async def get_sandbox():
        sandbox = Sandbox.create_default(root, settings)
        return replace(
            sandbox, readable=(*sandbox.readable, *readable), env=sandbox.env | (env or {})
        )

    return FileAccess(root, settings, get_sandbox)


def create_python_file_access(root, settings, interpreter):
    virtual_env = root.parent / "venv"
    subprocess.run([interpreter, "-m", "venv", "--without-pip", virtual_env], check=True)
    readable = (virtual_env, *find_installation_directories(virtual_env / "bin/python"))
    return create_file_access(
        root, settings, readable=readable, env={"VIRTUAL_ENV": str(virtual_env)}
    )


@pytest.fixture
def python_files(root, settings):
    return create_python_file_access(root, settings, sys.executable)


@pytest.fixture
def python_315_files(root, settings, monkeypatch):
    monkeypatch.setenv("PYENV_VERSION", "3.15")  # in case the program is a pyenv shim
    if not (interpreter := shutil.which("python3.15")):
        pytest.skip("Python 3.15 is not installed")
    return create_python_file_access(root, settings, interpreter)


@pytest.fixture
def go_files(root, settings):
    if not shutil.which("go"):
        pytest.skip("Go is not installed")
    return create_file_access(root, settings)


@pytest.mark.parametrize(("path", "old", "new"), [LAZY_IMPORT, NEW_EXPRESSION, GENERIC_METHOD])
async def test_recent_syntax_is_saved_without_a_toolchain(root, settings, path, old, new):
    await FileAccess(root, settings).edit_file(path, old, new)
    assert (root / path).read_text() == PROJECT[path].replace(old, new)


@pytest.mark.parametrize(
    ("path", "content", "location"),
    [
        ("new.py", "x = 1\n  y = 2\n", "Line 2: unexpected indent: y = 2"),
        ("new.go", "package a\nfunc (\n", "Line 2: func ("),
        ("new.js", "function (\n", "Line 1: function ("),
    ],
)
async def test_unconfirmed_error_is_saved_with_a_hint(root, settings, path, content, location):
    assert f"{HINT}. {location}" in await FileAccess(root, settings).write_file(path, content)
    assert (root / path).read_text() == content


async def test_existing_error_gives_no_hint(root, settings):
    write_files(root, {"a.js": "function (\n"})
    assert await FileAccess(root, settings).write_file("a.js", "function (\n\n") == "Changed a.js."


async def test_unavailable_sandbox_gives_a_hint(root, settings):
    async def get_sandbox():
        raise PatchloopError("No sandbox is available.")

    assert HINT in await FileAccess(root, settings, get_sandbox).edit_file("calc.py", "-", "(")


async def test_python_on_path_does_not_reject(root, settings):
    assert HINT in await create_file_access(root, settings).edit_file("calc.py", "-", "(")


async def test_file_modified_during_the_check_is_not_overwritten(root, settings):
    async def get_sandbox():
        write_files(root, {"calc.py": "saved_by_user = True\n"})
        raise PatchloopError("No sandbox is available.")

    with pytest.raises(Refused, match="changed during the edit"):
        await FileAccess(root, settings, get_sandbox).edit_file("calc.py", "-", "(")
    assert (root / "calc.py").read_text() == "saved_by_user = True\n"


@pytest.mark.slow
class TestProjectPython:
    async def test_rejects_error_and_reports_its_line(self, python_files, root):
        with pytest.raises(Refused, match=r"syntax error. Line 5: .*never closed: return \(a"):
            await python_files.edit_file("calc.py", "a - b", "(a + b")
        assert (root / "calc.py").read_text() == PYTHON

    async def test_allows_editing_an_invalid_file(self, python_files, root):
        write_files(root, {"calc.py": f"{PYTHON}(\n"})
        assert await python_files.edit_file("calc.py", "a - b", "a + b") == "Changed calc.py."

    @pytest.mark.parametrize("path", ["tests/fixtures/invalid.py", "subproject/new.py"])
    async def test_does_not_judge_fixtures_or_subprojects(self, python_files, root, path):
        write_files(root, {"subproject/pyproject.toml": ""})
        assert HINT in await python_files.write_file(path, "(\n")

    async def test_version_315_accepts_lazy_import(self, python_315_files):
        assert await python_315_files.edit_file(*LAZY_IMPORT) == "Changed calc.py."

    async def test_version_315_rejects_error_after_lazy_import(self, python_315_files, root):
        write_files(root, {"calc.py": f"lazy {PYTHON}"})
        with pytest.raises(Refused, match="Line 5"):
            await python_315_files.edit_file("calc.py", "a - b", "(a + b")


@pytest.mark.slow
class TestProjectGo:
    @pytest.mark.parametrize("edit", [NEW_EXPRESSION, GENERIC_METHOD], ids=["new", "method"])
    async def test_accepts_go_127_syntax(self, go_files, edit):
        assert await go_files.edit_file(*edit) == "Changed calc.go."

    async def test_rejects_error_and_reports_its_line(self, go_files, root):
        with pytest.raises(Refused, match=r"syntax error. Line 6: expected '\)'"):
            await go_files.edit_file("calc.go", "a - b", "(a + b")
        assert (root / "calc.go").read_text() == GO

    async def test_rejects_new_file_in_new_directory(self, go_files, root):
        with pytest.raises(Refused, match="syntax error"):
            await go_files.write_file("sub/new.go", "package sub\nfunc (\n")
        assert not (root / "sub").exists()

    async def test_toolchain_older_than_go_mod_does_not_reject(self, go_files, root):
        write_files(root, {"go.mod": "module calc\n\ngo 1.999\n"})
        assert HINT in await go_files.edit_file("calc.go", "a - b", "(a + b")
