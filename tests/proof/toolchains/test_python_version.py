"""Interpreter selection, with shell scripts that answer the probe like interpreters."""

import sys
from pathlib import Path

import pytest

from patchloop.errors import PatchloopError
from patchloop.proof.toolchains.python_version import parse_constraint, select_interpreter
from tests.support.repos import write_files

FAILING_SHIM = "echo 'pyenv: command not found' >&2; exit 127"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def install_interpreter(prefix, version, implementation="cpython", is_free_threaded=False):
    executable = prefix / "bin" / f"python{version.rpartition('.')[0]}"
    header = f"{implementation} {is_free_threaded:d} {version.replace('.', ' ')}"
    write_script(executable, f"printf '{header}\\n%s' '{executable}'")
    (prefix / "bin/python3").symlink_to(executable.name)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    install_interpreter(home / "usr", "3.11.2")
    pyenv_versions = home / ".pyenv/versions"
    for version in ("3.6.15", "3.9.18", "3.12.1", "3.12.9"):
        install_interpreter(pyenv_versions / version, version)
    install_interpreter(pyenv_versions / "pypy3.10-7.3.17", "3.10.14", implementation="pypy")
    install_interpreter(pyenv_versions / "3.9.18/envs/shop", "3.9.17")
    (pyenv_versions / "shop").symlink_to("3.9.18/envs/shop")
    uv_versions = home / ".local/share/uv/python"
    install_interpreter(uv_versions / "cpython-3.13.5-linux", "3.13.5")
    install_interpreter(uv_versions / "cpython-3.13.2+freethreaded-linux", "3.13.2", "cpython", 1)
    for name in ("python3", "python3.8", "python3.12"):
        write_script(home / "shims" / name, FAILING_SHIM)
    return home


@pytest.fixture(autouse=True)
def use_fake_interpreters(home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{home}/shims:{home}/usr/bin")
    for name in ("PYENV_ROOT", "XDG_DATA_HOME", "UV_PYTHON_INSTALL_DIR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def select_version(tmp_path):
    def select(files, project_path=""):
        write_files(tmp_path / "repo", files)
        return select_interpreter(tmp_path / "repo", project_path).version_string

    return select


def declare_requires_python(constraint):
    return f'[project]\nrequires-python = "{constraint}"\n'


def test_default_is_the_first_working_python3_on_path(select_version):
    assert select_version({}) == "3.11.2"


def test_own_virtual_environment_is_not_the_default(select_version, home, tmp_path, monkeypatch):
    install_interpreter(tmp_path / "venv", "3.14.1")
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    monkeypatch.setenv("PATH", f"{tmp_path}/venv/bin:{home}/usr/bin")
    assert select_version({}) == "3.11.2"


def test_own_interpreter_is_the_last_resort(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    interpreter = select_interpreter(tmp_path)
    assert interpreter.version == sys.version_info[:3]
    assert interpreter.executable.is_relative_to(Path(sys.base_prefix).resolve())


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("3.9\n", "3.9.18"),
        ("3\n", "3.11.2"),
        ("3.12\n", "3.12.9"),
        ("3.12.1\n", "3.12.1"),
        ("3.12.4\n", "3.12.9"),
        ("3.13\n", "3.13.5"),
        ("3.13t\n", "3.13.2"),
        ("3.12-dev\n", "3.12.9"),
        ("cpython@3.9\n", "3.9.18"),
        ("pypy3.10\n", "3.10.14"),
        ("pypy3.10-7.3.17\n", "3.10.14"),
        ("shop\n", "3.9.17"),
        ("3.9.18/envs/shop\n", "3.9.17"),
        ("absent-virtualenv\n", "3.11.2"),
        ("system\n3.9\n", "3.11.2"),
        ("3.8\n3.9\n3.12\n", "3.9.18"),
        ("3.6.15\n3.9\n", "3.9.18"),
        ("# was 3.12\n\n3.9  # oldest supported\n", "3.9.18"),
        ("\ufeff3.9\r\n3.12\r\n", "3.9.18"),
        ("", "3.11.2"),
    ],
)
def test_version_file_selects_interpreter(select_version, content, expected):
    assert select_version({".python-version": content.encode()}) == expected


def test_version_file_entry_is_not_a_path(select_version, tmp_path):
    install_interpreter(tmp_path / "repo/python", "3.12.0")
    assert select_version({".python-version": str(tmp_path / "repo/python")}) == "3.11.2"


@pytest.mark.parametrize(
    ("filename", "content", "expected"),
    [
        ("pyproject.toml", declare_requires_python(">=3.9"), "3.11.2"),
        ("pyproject.toml", declare_requires_python(">=3.12,<3.14"), "3.13.5"),
        ("pyproject.toml", declare_requires_python("==3.12.1"), "3.12.1"),
        ("pyproject.toml", declare_requires_python("invalid"), "3.11.2"),
        ("pyproject.toml", '[tool.poetry.dependencies]\npython = "~3.9"', "3.9.18"),
        ("pyproject.toml", "project = 1\ntool = []", "3.11.2"),
        ("setup.cfg", "[options]\npython_requires = >=3.9, <3.10  # legacy", "3.9.18"),
        ("setup.py", "setup(\n  # python_requires='>=4'\n  python_requires='~=3.9.0')", "3.9.18"),
        ("setup.py", "REQUIRES = '==3.12.*'\nsetup(python_requires=REQUIRES)", "3.12.9"),
        ("setup.py", "setup(python_requires=read_range())", "3.11.2"),
    ],
)
def test_version_range_selects_interpreter(select_version, filename, content, expected):
    assert select_version({filename: content}) == expected


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ("^3.9", ["3.9.1", "3.10.0", "3.12.4"]),
        ("^3.9.2", ["3.10.0", "3.12.4"]),
        ("~3.9", ["3.9.1"]),
        ("~3", ["3.8.5", "3.9.1", "3.10.0", "3.12.4"]),
        ("~=3.10", ["3.10.0", "3.12.4"]),
        ("3.9", ["3.9.1"]),
        ("3.9.*", ["3.9.1"]),
        (">= 3.9 < 3.11", ["3.9.1", "3.10.0"]),
        (">=3.9.*, !=3.10.*, <4.0.0a0", ["3.9.1", "3.12.4"]),
        ("~3.8 || ^3.12", ["3.8.5", "3.12.4"]),
        ("~3.8|~3.10", ["3.8.5", "3.10.0"]),
    ],
)
def test_constraint_syntax(constraint, expected):
    alternatives = parse_constraint(constraint)
    versions = ["2.7.18", "3.8.5", "3.9.1", "3.10.0", "3.12.4", "4.0.0"]
    assert [v for v in versions if any(v in each for each in alternatives)] == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({".python-version": "3.9"}, "3.9.18"),
        ({".python-version": "3.9", "apps/api/.python-version": "3.12"}, "3.12.9"),
        ({"pyproject.toml": declare_requires_python("<3.10")}, "3.9.18"),
        ({".python-version": "3.9", "apps/api/setup.py": "f(python_requires='>3.10')"}, "3.11.2"),
        ({"apps/web/.python-version": "3.9", "../.python-version": "3.9"}, "3.11.2"),
    ],
)
def test_subproject_uses_the_nearest_declaration(select_version, files, expected):
    assert select_version(files, "apps/api") == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({".python-version": "3.8\n3.99.1\n"}, r"Python 3.8 or 3.99.1 \(.python-version\)"),
        ({".python-version": "3.10"}, r"Python 3.10 \("),  # only PyPy is installed
        ({".python-version": "3.6.15"}, "3.7 or later"),
        ({"pyproject.toml": declare_requires_python(">=3.99")}, r">=3.99 \(pyproject.toml\)"),
    ],
)
def test_error_names_the_missing_version(select_version, files, message):
    with pytest.raises(PatchloopError, match=message):
        select_version(files)
