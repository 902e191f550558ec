"""Locate the user's toolchains, so that a sandbox exposes only their directories."""

import functools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from patchloop.text import read_text_file

SYSTEM_DIRECTORIES = tuple(
    map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/opt", "/nix", "/snap"))
)
_PROGRAMS = "python python3 node npm pnpm yarn go cargo rustc java mvn ruby cc git golangci-lint"
# Each version manager's root variable and its default, relative to HOME. A sandbox replaces HOME,
# so the variable has to be set explicitly.
_MANAGER_ROOTS = {
    "PYENV_ROOT": ".pyenv",
    "RBENV_ROOT": ".rbenv",
    "RUSTUP_HOME": ".rustup",
    "VOLTA_HOME": ".volta",
    "ASDF_DATA_DIR": ".asdf",
    "MISE_DATA_DIR": ".local/share/mise",
    "GOROOT": None,
    "JAVA_HOME": None,
}
_VERSION_VARIABLE = re.compile(r"(PYENV|RBENV|ASDF_\w+|MISE_\w+)_VERSION|RUSTUP_TOOLCHAIN|SDKROOT")


def get_version_manager_env() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if _VERSION_VARIABLE.fullmatch(name)}
    for name, default in _MANAGER_ROOTS.items():
        directory = os.environ.get(name) or (default and Path.home() / default)
        if directory and Path(directory).is_dir():
            env[name] = str(directory)
    return env


def find_toolchain_directories() -> tuple[Path, ...]:
    env = get_version_manager_env()
    manager_roots = [Path(value) for name, value in env.items() if name in _MANAGER_ROOTS]
    search_path = os.environ.get("PATH", os.defpath)
    return (*manager_roots, *_find_path_directories(search_path, Path.home()))


def find_installation_directories(program: Path) -> Iterator[Path]:
    """Yield the installation prefix, or else the directory, of each symlink hop of `program`."""
    while program.exists():
        prefix = program.parent.parent
        is_prefix = program.parent.name == "bin" and (prefix / "lib").is_dir()
        directory = prefix if is_prefix and not _contains_user_data(prefix) else program.parent
        if not Path.home().is_relative_to(directory):
            yield directory
        if not program.is_symlink():
            if base_interpreter := _find_base_interpreter(prefix):
                yield from find_installation_directories(base_interpreter)
            return
        program = Path(os.path.normpath(program.parent / program.readlink()))


@functools.cache
def _find_path_directories(search_path: str, home: Path) -> tuple[Path, ...]:
    """Return the entries of `search_path` and the installations of `_PROGRAMS`, except `home`."""
    directories = [Path(entry) for entry in search_path.split(os.pathsep) if entry.startswith("/")]
    for name in _PROGRAMS.split():
        if program := shutil.which(name, path=search_path):
            directories += find_installation_directories(Path(program).absolute())
    return tuple(
        directory
        for directory in dict.fromkeys(directories)
        if directory.is_dir() and not home.is_relative_to(directory)
    )


def _find_base_interpreter(prefix: Path) -> Path | None:
    """If `prefix` is a virtual environment, return the interpreter that created it."""
    config_file = prefix / "pyvenv.cfg"
    config = read_text_file(config_file) if config_file.is_file() else ""
    match = re.search(r"^home = (.+)", config, re.MULTILINE)
    return Path(match[1], "python3") if match else None


def _contains_user_data(directory: Path) -> bool:
    return Path.home().is_relative_to(directory) or directory == Path.home() / ".local"
