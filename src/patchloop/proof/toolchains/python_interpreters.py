"""Find the Python interpreters that are installed on this machine."""

import functools
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PROBE_TIMEOUT_SECONDS = 30
# Runs in the probed interpreter, so it uses no recent syntax.
_PROBE_SCRIPT = """
import os, sys
print(sys.implementation.name, int("t" in sys.abiflags), *sys.version_info[:3])
sys.stdout.flush()
sys.stdout.buffer.write(os.fsencode(getattr(sys, "_base_executable", sys.executable)))
"""
_PROBE_OUTPUT = re.compile(r"^(\w+) ([01]) (\d+) (\d+) (\d+)\n(/.+)\Z", re.MULTILINE)
_VERSIONED_EXECUTABLE = re.compile(r"(?:python|pypy)3\.(\d+)t?")


class PythonInterpreter(NamedTuple):
    executable: Path  # with shims, virtual environments and symbolic links resolved
    version: tuple[int, int, int]
    implementation: str = "cpython"
    is_free_threaded: bool = False

    @property
    def version_string(self) -> str:
        return ".".join(map(str, self.version))


def find_default_interpreter() -> PythonInterpreter | None:
    """Return the first working `python3` on PATH, outside patchloop's virtual environment."""
    executables = (directory / "python3" for directory in _list_path_directories())
    return next(filter(None, map(_probe_interpreter, executables)), None)


def find_pyenv_interpreter(name: str) -> PythonInterpreter | None:
    """Return the pyenv version or virtualenv called `name`."""
    versions_directory = _get_pyenv_root() / "versions"
    # `name` comes from a repository. It is compared with the installed names and never joined to
    # a path, because the interpreter is probed outside the sandbox.
    for directory in [*versions_directory.glob("*"), *versions_directory.glob("*/envs/*")]:
        if str(directory.relative_to(versions_directory)) == name:
            return _probe_interpreter(directory / "bin/python3")
    return None


def iter_installed_interpreters(minor_version: int | None = None) -> Iterator[PythonInterpreter]:
    """Yield the interpreters of PATH, pyenv and uv, newest first, probing them lazily."""
    executables_by_minor = defaultdict(list)
    for directory in _list_search_directories():
        for executable in sorted(directory.glob("*py*3.*")):
            if match := _VERSIONED_EXECUTABLE.fullmatch(executable.name):
                executables_by_minor[int(match[1])].append(executable)
    for minor in sorted(executables_by_minor, reverse=True):
        if minor_version in (None, minor):
            probed = filter(None, map(_probe_interpreter, executables_by_minor[minor]))
            # The `python3.1` link that some builds ship is not Python 3.1.
            interpreters = dict.fromkeys(each for each in probed if each.version[1] == minor)
            yield from sorted(interpreters, key=lambda each: each.version, reverse=True)


def find_own_interpreter() -> PythonInterpreter | None:
    """Return the installation that patchloop runs on."""
    return _probe_interpreter(Path(sys.executable))


def _list_path_directories() -> list[Path]:
    # A relative entry would resolve against the working directory, which may be any repository.
    directories = [Path(entry) for entry in os.get_exec_path() if entry.startswith("/")]
    if sys.prefix == sys.base_prefix:
        return directories
    own_directory = os.path.realpath(Path(sys.prefix, "bin"))
    return [each for each in directories if os.path.realpath(each) != own_directory]


def _list_search_directories() -> list[Path]:
    pyenv_root = _get_pyenv_root()
    data_home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    uv_root = Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or data_home / "uv/python")
    return [
        # pyenv's shims are slow, and fail for every version that is not the selected one.
        *(each for each in _list_path_directories() if each != pyenv_root / "shims"),
        *sorted(pyenv_root.glob("versions/*/bin")),
        *sorted(uv_root.glob("*/bin")),
    ]


def _get_pyenv_root() -> Path:
    return Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")


def _probe_interpreter(executable: Path) -> PythonInterpreter | None:
    """Return None if `executable` is missing or does not run as Python 3."""
    try:
        modified_ns = executable.stat().st_mtime_ns
    except OSError:
        return None
    shim_settings = os.environ.get("PATH"), os.environ.get("PYENV_VERSION")
    interpreter = _run_probe(executable, (modified_ns, *shim_settings))
    return interpreter if interpreter and interpreter.executable.is_file() else None


@functools.cache
def _run_probe(executable: Path, cache_key: object) -> PythonInterpreter | None:
    try:
        process = subprocess.run(
            [executable, "-I", "-S", "-c", _PROBE_SCRIPT],
            # A shim reads version files in the working directory, so that must be no repository.
            cwd=Path.home() if Path.home().is_dir() else "/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT_SECONDS,
            check=True,
        )
    except OSError, subprocess.SubprocessError:
        return None
    if not (match := _PROBE_OUTPUT.search(os.fsdecode(process.stdout))):
        return None
    implementation, is_free_threaded, major, minor, patch, path = match.groups()
    version = int(major), int(minor), int(patch)
    return PythonInterpreter(Path(path).resolve(), version, implementation, is_free_threaded == "1")
