"""Select the interpreter for a project's tests from the Python versions that it declares."""

import ast
import configparser
import re
import tomllib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from patchloop.errors import PatchloopError
from patchloop.proof.toolchains.python_interpreters import (
    PythonInterpreter,
    find_default_interpreter,
    find_own_interpreter,
    find_pyenv_interpreter,
    iter_installed_interpreters,
)
from patchloop.proof.toolchains.suite import text_of

VERSION_FILE = ".python-version"
MINIMUM_VERSION = (3, 7)  # the oldest that runs `pytest_plugin.py`

# For example 3.12, 3.12.4, 3.13t, 3.15.0rc1, 3.15-dev, pypy3.10-7.3.17 or cpython@3.12.
_PIN = re.compile(
    r"(?:(?P<implementation>cpython|python|pypy)[-@]?)?(?P<version>[23](?:\.\d{1,3}){0,2})"
    r"(?:(?:a|b|rc)\d+)?(?P<free_threaded>t|\+freethreaded)?(?:[-/].*)?"
)
_CLAUSE = re.compile(
    r"(?P<operator>\^|~=|~|[<>!=]=|[<>=]|)\s*(?P<version>\d{1,3}(?:\.\d{1,3}){0,2})(?!\d)"
    r"(?P<wildcard>(?:\.\*)*)(?:\.?(?:a|b|rc|dev)\d*)?[\s,]*"
)


class VersionConstraint(NamedTuple):
    text: str  # as the project wrote it
    source: str  # the file that declares it
    alternatives: tuple[SpecifierSet, ...]

    def allows_version(self, version: tuple[int, ...]) -> bool:
        return any(each.contains(".".join(map(str, version))) for each in self.alternatives)


class VersionPin(NamedTuple):
    """An entry of `.python-version` that names a version."""

    version: tuple[int, ...]  # one to three components
    implementation: str
    is_free_threaded: bool

    def matches_series(self, interpreter: PythonInterpreter) -> bool:
        """Whether `interpreter` matches in everything but the patch version."""
        series = self.version[:2]
        return (
            interpreter.version[: len(series)] == series
            and interpreter.implementation == self.implementation
            and interpreter.is_free_threaded == self.is_free_threaded
        )


def select_interpreter(root: Path, project_path: str = "") -> PythonInterpreter:
    """Return the interpreter for the project at `project_path` in the checkout `root`.

    Each kind of declaration is read from the nearest directory, up to `root`, that has one.
    """
    directories = [root / path for path in (Path(project_path), *Path(project_path).parents)]
    constraints = next(filter(None, map(_read_constraints, directories)), [])
    names = next(filter(None, map(_read_version_file, directories)), [])
    missing_names = []
    for name in names:
        pin = _parse_pin(name)
        if pin and not _is_satisfiable(pin, constraints):
            continue
        for interpreter in _iter_pinned_interpreters(name, pin):
            if _is_allowed(interpreter.version, constraints):
                return interpreter
        if pin:  # any other name is a virtualenv on the author's machine, and implies no version
            missing_names.append(name)
    if missing_names:
        raise _create_missing_error(f"{' or '.join(missing_names)} ({VERSION_FILE})")
    for interpreter in _iter_candidates():
        if _is_allowed(interpreter.version, constraints):
            return interpreter
    declared = " and ".join(f"{each.text} ({each.source})" for each in constraints)
    raise _create_missing_error(declared or "3")


def parse_constraint(text: str) -> tuple[SpecifierSet, ...]:
    """Parse PEP 440 or Poetry syntax into alternatives. Return none if `text` is invalid."""
    alternatives = []
    for alternative in map(str.strip, re.split(r"\|\|?", text)):
        if not alternative or _CLAUSE.sub("", alternative):
            return ()
        clauses = map(_convert_clause, _CLAUSE.finditer(alternative))
        alternatives.append(SpecifierSet(",".join(clauses)))
    return tuple(alternatives)


def _convert_clause(clause: re.Match[str]) -> str:
    """Return the PEP 440 form of a `_CLAUSE` match."""
    operator, version = clause["operator"], clause["version"]
    components = version.split(".")
    match operator:
        case "^":
            return f">={version},=={components[0]}.*"
        case "~":
            return f">={version},=={'.'.join(components[:2])}.*"
        case "~=" if len(components) == 1:
            return f"=={version}.*"
        case "" | "=":
            return f"=={version}.*"
        case "==" | "!=" if clause["wildcard"]:
            return f"{operator}{version}.*"
        case _:  # drops the wildcard of `>=3.6.*`, which old versions of pip accepted
            return f"{operator}{version}"


def _iter_candidates(minor_version: int | None = None) -> Iterator[PythonInterpreter]:
    """Yield interpreters in order of preference. patchloop's own is the last resort."""
    if default := find_default_interpreter():
        yield default
    yield from iter_installed_interpreters(minor_version)
    if own := find_own_interpreter():
        yield own


def _iter_pinned_interpreters(name: str, pin: VersionPin | None) -> Iterator[PythonInterpreter]:
    """Yield exact matches first, then other patch versions of the same minor version."""
    if named := find_default_interpreter() if name == "system" else find_pyenv_interpreter(name):
        yield named
    if not pin:
        return
    other_patch_versions = []
    minor_version = pin.version[1] if len(pin.version) > 1 else None
    for interpreter in filter(pin.matches_series, _iter_candidates(minor_version)):
        if interpreter.version[: len(pin.version)] == pin.version:
            yield interpreter
        else:
            other_patch_versions.append(interpreter)
    yield from other_patch_versions


def _is_allowed(version: tuple[int, ...], constraints: list[VersionConstraint]) -> bool:
    return version >= MINIMUM_VERSION and all(each.allows_version(version) for each in constraints)


def _is_satisfiable(pin: VersionPin, constraints: list[VersionConstraint]) -> bool:
    """Whether the constraints allow the pin's minor version. If not, pip would refuse it."""
    if len(pin.version) == 1:
        return not constraints or pin.version == (3,)
    versions = [(*pin.version[:2], patch) for patch in (0, *pin.version[2:], 999)]
    return any(all(each.allows_version(version) for each in constraints) for version in versions)


def _create_missing_error(requirement: str) -> PatchloopError:
    return PatchloopError(
        f"The project needs Python {requirement}, and no usable interpreter matches. Install one "
        "with pyenv or uv, or put it on PATH. "
        f"Tests can run on Python {'.'.join(map(str, MINIMUM_VERSION))} or later."
    )


def _read_version_file(directory: Path) -> list[str]:
    return re.sub(r"#.*", "", text_of(directory / VERSION_FILE)).split()


def _parse_pin(name: str) -> VersionPin | None:
    if not (match := _PIN.fullmatch(name)):
        return None
    return VersionPin(
        tuple(map(int, match["version"].split("."))),
        "pypy" if match["implementation"] == "pypy" else "cpython",
        bool(match["free_threaded"]),
    )


def _read_constraints(directory: Path) -> list[VersionConstraint]:
    """Read the first file that declares a range, in setuptools' order of precedence."""
    for filename, extract_ranges in (
        ("pyproject.toml", _extract_pyproject_ranges),
        ("setup.py", _extract_setup_py_ranges),
        ("setup.cfg", _extract_setup_cfg_ranges),
    ):
        constraints = [
            VersionConstraint(" ".join(text.split()), filename, alternatives)
            for text in extract_ranges(text_of(directory / filename))
            if isinstance(text, str) and (alternatives := parse_constraint(text))
        ]
        if constraints:
            return constraints
    return []


def _extract_pyproject_ranges(text: str) -> Iterator[object]:
    with suppress(ValueError, RecursionError):
        pyproject = tomllib.loads(text)
        with suppress(KeyError, TypeError):
            yield pyproject["project"]["requires-python"]
        with suppress(KeyError, TypeError):
            yield pyproject["tool"]["poetry"]["dependencies"]["python"]


def _extract_setup_cfg_ranges(text: str) -> Iterator[object]:
    parser = configparser.ConfigParser(
        interpolation=None, strict=False, inline_comment_prefixes=("#",)
    )
    with suppress(configparser.Error):
        parser.read_string(text)
        yield parser.get("options", "python_requires")


def _extract_setup_py_ranges(text: str) -> Iterator[object]:
    """Yield `python_requires` if it is a literal or a module constant. The script never runs."""
    if "python_requires" not in text:
        return
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            module = ast.parse(text)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return
    constants = {
        target.id: statement.value
        for statement in module.body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
    }
    for node in ast.walk(module):
        if isinstance(node, ast.keyword) and node.arg == "python_requires":
            value = constants.get(node.value.id) if isinstance(node.value, ast.Name) else node.value
            if isinstance(value, ast.Constant):
                yield value.value
