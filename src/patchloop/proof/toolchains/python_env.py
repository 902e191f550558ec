"""A virtual environment for a Python project: how to create it, and what to install in it."""

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from shlex import join, quote
from typing import Any

import msgspec
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from patchloop.proof.toolchains.python_interpreters import PythonInterpreter
from patchloop.proof.toolchains.suite import text_of

PLUGIN = "patchloop_pytest"
_RUNNER = ("pytest", "pluggy", "iniconfig", "packaging", "pygments", "pip")
_FOR_TESTS = re.compile(r"(unit[-_]?)?test(s|ing)?", re.IGNORECASE)
_FOR_DEVELOPERS = re.compile(r"dev(el|elop|elopment)?", re.IGNORECASE)
_LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml")


class _Project(msgspec.Struct, rename="kebab"):
    name: str = ""
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}


class _Uv(msgspec.Struct, rename="kebab"):
    dev_dependencies: list[str] = []


class _Poetry(msgspec.Struct, rename="kebab"):
    dependencies: dict[str, Any] = {}
    dev_dependencies: dict[str, Any] = {}
    group: dict[str, _Poetry] = {}


class _Tools(msgspec.Struct):
    uv: _Uv | None = None
    poetry: _Poetry | None = None


class _Pyproject(msgspec.Struct, rename="kebab"):
    project: _Project | None = None
    dependency_groups: dict[str, list[str | dict[str, str]]] = {}
    tool: _Tools | None = None


def read_pyproject(folder: Path) -> dict[str, Any]:
    """Empty if the parts that we use have the wrong shape. Its own tools will say what is wrong."""
    pyproject = _read_toml(folder / "pyproject.toml")
    try:
        msgspec.convert(pyproject, _Pyproject)
    except msgspec.ValidationError:
        return {}
    return pyproject


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text_of(file))
    except ValueError, RecursionError:
        return {}


@functools.cache
def runner_files() -> list[Path]:
    """Our own pytest and pip, which a project's environment borrows if it brings none."""
    files = []
    for name in _RUNNER:
        package = importlib.metadata.distribution(name)
        tops = {line.partition("/")[0] for line in (package.read_text("RECORD") or "").split("\n")}
        tops = {top.partition(",")[0] for top in tops} - {"", "..", "__pycache__"}
        files += [Path(str(package.locate_file(top))) for top in sorted(tops or {name})]
    return files


@functools.cache
def _supports_borrowed_runner(version: str) -> bool:
    """Whether our pytest and pip run on Python `version` with no further package."""
    environment = {"python_version": version.rpartition(".")[0], "python_full_version": version}
    for distribution in map(importlib.metadata.distribution, _RUNNER):
        if version not in SpecifierSet(distribution.metadata.get("Requires-Python", "")):
            return False
        for requirement in map(Requirement, distribution.requires or ()):
            is_required = not requirement.marker or requirement.marker.evaluate(environment)
            if is_required and requirement.name.lower() not in _RUNNER:
                return False
    return True


def _compile_runner(interpreter: PythonInterpreter) -> None:
    """Write the borrowed packages' bytecode for `interpreter`, unless it is up to date.

    The sandbox mounts them read-only, so every test run would otherwise compile pytest again.
    """
    if directories := [path for path in runner_files() if os.access(path / "__init__.py", os.W_OK)]:
        subprocess.run(
            [interpreter.executable, "-I", "-S", "-m", "compileall", "-qq", *directories],
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )


def create(venv: Path, interpreter: PythonInterpreter) -> str:
    """Return a script that creates the environment. It downloads pytest only if ours cannot run."""
    python = interpreter.executable
    # Outside the environment, so that pip never tries to uninstall what is borrowed.
    runner, plugin = venv.with_name("borrowed"), venv / "plugin"
    for made in (runner, plugin):
        made.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("pytest_plugin.py"), plugin / f"{PLUGIN}.py")
    if not _supports_borrowed_runner(interpreter.version_string):
        made_here = join([str(python), "-I", "-m", "venv", str(venv)]) + _register(venv, plugin)
        return f"{made_here}pip install --quiet pytest"
    _compile_runner(interpreter)
    for file in runner_files():
        (runner / file.name).unlink(missing_ok=True)
        (runner / file.name).symlink_to(file)
    (venv / "bin").mkdir(exist_ok=True)
    for name, module in {"pytest": "pytest", "pip": "pip", "pip3": "pip"}.items():
        # Like pytest's own launcher, and unlike `python -m`, it leaves the folder off the path.
        call = f"{quote(str(venv / 'bin/python'))} -P -m {module}"
        (venv / "bin" / name).write_text(f'#!/bin/sh\nexec {call} "$@"\n')
        (venv / "bin" / name).chmod(0o755)
    return join([str(python), "-I", "-m", "venv", "--without-pip", str(venv)]) + _register(
        venv, runner, plugin
    )


def _register(venv: Path, *folders: Path) -> str:
    site = f'"$(echo {quote(str(venv))}/lib/*/site-packages)"'
    return f"\nprintf '%s\\n' {join(map(str, folders))} >{site}/zz-patchloop.pth\n"


def requirements(folder: Path) -> list[str]:
    """Arguments for `pip install`: the project if it needs installing, and what its tests need."""
    pyproject = read_pyproject(folder)
    project, tool = pyproject.get("project", {}), pyproject.get("tool", {})
    extras = project.get("optional-dependencies", {})
    groups = (
        {"dev": tool["uv"]["dev-dependencies"]} if "dev-dependencies" in tool.get("uv", {}) else {}
    )
    groups |= _poetry_groups(tool.get("poetry", {})) | pyproject.get("dependency-groups", {})
    legacy = text_of(folder / "setup.py") + text_of(folder / "setup.cfg")
    legacy_extras = re.findall(
        r"(?m)['\"](\w+)['\"]\s*:|^(\w+)\s*=", legacy.partition("extras_req")[2]
    )
    extras = [*extras, *("".join(pair) for pair in legacy_extras)]
    files = {
        re.sub(r"requirements|\.txt$|[-_./]", "", str(file.relative_to(folder))): file
        for pattern in ("*requirements*.txt", "requirements/*.txt", "test*/requirements*.txt")
        for file in sorted(folder.glob(pattern))
    }
    has_own = any(map(_FOR_TESTS.fullmatch, [*extras, *groups, *files]))
    is_needed = (_FOR_TESTS if has_own else _FOR_DEVELOPERS).fullmatch
    words = [word for name in filter(is_needed, groups) for word in _expand(name, groups)]
    for name, file in files.items():
        words += ["-r", str(file)] if name in ("", "base") or is_needed(name) else []
    if re.search(r"--cov\b", str(tool.get("pytest", "")) + legacy + text_of(folder / "pytest.ini")):
        words.append("pytest-cov")
    chosen = list(filter(is_needed, extras))
    if not _needs_installing(folder, pyproject, legacy):
        words += [word for name in chosen for word in project["optional-dependencies"][name]]
        return [*project.get("dependencies", ()), *words]
    return ["-e", f".[{','.join(chosen)}]" if chosen else ".", *words]


def pins(*folders: Path) -> list[str]:
    """Constraints for pip, from the first lock file that one of `folders` has."""
    locks = (_read_toml(folder / name) for folder in folders for name in _LOCKS)
    packages: object = next(
        filter(None, (lock.get("package") or lock.get("packages") for lock in locks)), []
    )
    releases = [
        package
        for package in (packages if isinstance(packages, list) else [])
        if isinstance(package, dict) and _is_release(package)
    ]
    count = Counter(package["name"] for package in releases)
    lines = []
    for package in releases:
        pin = f"{package['name']}=={package['version']}"
        markers = (
            package.get("resolution-markers") or package.get("markers") or package.get("marker")
        )
        if count[package["name"]] == 1:
            lines.append(pin)
        elif isinstance(markers, list | str):  # its version depends on the Python or the platform
            lines += [f"{pin}; {m}" for m in (markers if isinstance(markers, list) else [markers])]
    return [line for line in lines if line.isprintable()]


def _is_release(package: dict[str, Any]) -> bool:
    """Whether it comes from a registry, and not from a folder, a URL or git."""
    source = package.get("source", {"registry": ""})
    from_registry = isinstance(source, dict) and (
        "registry" in source or source.get("type") == "legacy"
    )
    texts = (package.get("name"), package.get("version"))
    is_plain = all(isinstance(text, str) and re.fullmatch(r"\w[\w.+!-]*", text) for text in texts)
    return (
        from_registry
        and is_plain
        and not package.keys() & {"git", "path", "url", "vcs", "directory"}
    )


def _needs_installing(folder: Path, pyproject: dict[str, Any], legacy: str) -> bool:
    """Else its folder on the path will do, which takes no time."""
    project, tool = pyproject.get("project", {}), pyproject.get("tool", {})
    if False in (tool.get("uv", {}).get("package"), tool.get("poetry", {}).get("package-mode")):
        return False
    if re.search(r"\bsetup\(|\[options", legacy) or "name" in tool.get("poetry", {}):
        return True
    if "name" not in project:
        return False
    refers_to_itself = f"{project['name']}[" in str(pyproject)
    if refers_to_itself or project.keys() & {"dynamic", "scripts", "entry-points"}:
        return True
    if not any(folder.glob("*.py")) and not (folder / "src").is_dir():
        return not any(path.parent.name[:4] != "test" for path in folder.glob("*/__init__.py"))
    return any(
        re.search(r"importlib[._]metadata|import metadata|pkg_resources", text_of(file))
        for pattern in ("*.py", "*/*.py", "src/*/*.py")
        for file in folder.glob(pattern)
    )


def _expand(name: str, groups: dict[str, Any]) -> Iterator[str]:
    left, names = dict(groups), [name]
    for item in (item for name in names for item in left.pop(name, ())):
        if isinstance(item, str):
            yield item
        else:
            names.append(item.get("include-group"))


def _poetry_groups(poetry: dict[str, Any]) -> dict[str, list[str]]:
    tables = {
        name: group.get("dependencies", {}) for name, group in poetry.get("group", {}).items()
    }
    tables["dev"] = tables.get("dev", {}) | poetry.get("dev-dependencies", {})
    if poetry.get("package-mode") is False:
        main = {name: "" for name in poetry.get("dependencies", {}) if name != "python"}
        tables = {name: table | main for name, table in tables.items()}
    return {name: list(table) for name, table in tables.items() if table}
