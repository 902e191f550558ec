"""The sandbox in which a repository's commands and the model's shell run."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from patchloop.errors import PatchloopError
from patchloop.settings import Settings, get_config_directory
from patchloop.text import decode_text
from patchloop.workspace.confinement import (
    SandboxLayout,
    build_bubblewrap_command,
    build_seatbelt_command,
)
from patchloop.workspace.discovery import RepositoryNotFoundError, find_repository
from patchloop.workspace.git import GitError, run_git_sync
from patchloop.workspace.ignore_rules import CACHE_DIRECTORIES, is_secret_path
from patchloop.workspace.process import OUTPUT_LIMIT, ProcessResult, run_process
from patchloop.workspace.snapshot import remove_path
from patchloop.workspace.toolchain_paths import find_toolchain_directories, get_version_manager_env

type Isolation = Literal["bubblewrap", "seatbelt", "none"]

_NONINTERACTIVE_ENV = {
    "CI": "true",
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GIT_EDITOR": "false",
    "EDITOR": "false",
    "GIT_TERMINAL_PROMPT": "0",
    "LANG": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8",
}
_GIT_CREDENTIALS = re.compile(rb"https?://[^/\s]+@|extraheader", re.IGNORECASE)
_UNSCANNED_DIRECTORIES = frozenset({".git", "target", *CACHE_DIRECTORIES})


class ScratchDirectories:
    """A sandbox's HOME and TMPDIR. They are deleted when this object is garbage-collected."""

    def __init__(self) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="patchloop-")).resolve()
        weakref.finalize(self, remove_path, self.root)
        self.home = self.root / "home"
        self.tmp = self.root / "tmp"
        self.empty_file = self.root / "empty"
        self.home.mkdir()
        self.tmp.mkdir()
        self.empty_file.touch()


@dataclass(frozen=True)
class Sandbox:
    """`root` is writable, except `.git`. The user's home, environment and network are hidden."""

    root: Path
    isolation: Isolation
    env: Mapping[str, str] = field(default_factory=dict)
    readable: tuple[Path, ...] = ()
    writable: tuple[Path, ...] = ()
    network: bool = False
    hidden: tuple[Path, ...] = ()  # these appear empty, even inside a readable directory
    scratch: ScratchDirectories = field(
        default_factory=ScratchDirectories, repr=False, compare=False
    )

    @classmethod
    def create_default(cls, root: Path, settings: Settings, *, isolated: bool = True) -> Sandbox:
        """Expose the user's toolchains, `sandbox_env` and `sandbox_mounts`."""
        env = {name: os.environ[name] for name in settings.sandbox_env if name in os.environ}
        mounts = (Path(mount).expanduser().absolute() for mount in settings.sandbox_mounts)
        return cls(
            root,
            detect_isolation() if isolated else "none",
            env=get_version_manager_env() | env,
            readable=(*find_toolchain_directories(), *mounts),
            hidden=(Path.home(), settings.home, get_config_directory()),
        )

    @classmethod
    def create_for_checkout(
        cls, root: Path, settings: Settings, *, isolated: bool = True
    ) -> Sandbox:
        """For a user's own directory: also expose its repository, and hide its secrets."""
        sandbox = cls.create_default(root, settings, isolated=isolated)
        if not isolated:
            return sandbox
        project_root, git_directory = _find_project_directories(root)
        secret_files = _find_untracked_secrets(project_root)
        git_config = git_directory / "config"
        if git_config.is_file() and _GIT_CREDENTIALS.search(git_config.read_bytes()):
            secret_files.append(git_config)
        # Without a network, Go and cargo can only build from the user's download caches.
        offline_env = {"GOPROXY": "off", "CARGO_NET_OFFLINE": "true"}
        gopath = Path(os.environ.get("GOPATH", "").split(":")[0] or Path.home() / "go")
        go_cache = Path(os.environ.get("GOMODCACHE") or gopath / "pkg/mod")
        if go_cache.is_dir():
            offline_env["GOMODCACHE"] = str(go_cache)
        cargo_cache = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo") / "registry"
        if cargo_cache.is_dir():
            (sandbox.scratch.home / ".cargo").mkdir()
            (sandbox.scratch.home / ".cargo/registry").symlink_to(cargo_cache)
        return replace(
            sandbox,
            env={**offline_env, **sandbox.env},
            readable=(*sandbox.readable, go_cache, cargo_cache, project_root, git_directory),
            hidden=(*sandbox.hidden, *secret_files),
        )

    def build_env(self) -> dict[str, str]:
        return {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": str(self.scratch.home),
            "TMPDIR": "/tmp" if self.isolation == "bubblewrap" else str(self.scratch.tmp),
            **_NONINTERACTIVE_ENV,
            **self.env,
        }

    def wrap_command(self, argv: Sequence[str]) -> list[str]:
        """Return the command that runs `argv` in the sandbox. Start it with `build_env()`."""
        if self.isolation == "none":
            return list(argv)
        layout = SandboxLayout(
            root=self.root,
            readable=self.readable,
            writable=(self.scratch.home, *self.writable),
            hidden=self.hidden,
            tmp=self.scratch.tmp,
            empty_file=self.scratch.empty_file,
            network=self.network,
        )
        if self.isolation == "bubblewrap":
            return [*build_bubblewrap_command(layout), *argv]
        return [*build_seatbelt_command(layout), *argv]

    async def run_command(
        self,
        command: str | Sequence[str],
        *,
        timeout: float,
        output_limit: int = OUTPUT_LIMIT,
        on_output: Callable[[bytes], None] | None = None,
    ) -> ProcessResult:
        """Run an argument list, or a string with bash."""
        return await run_process(
            self.wrap_command(["bash", "-c", command] if isinstance(command, str) else command),
            cwd=self.root,
            env=self.build_env(),
            timeout=timeout,
            output_limit=output_limit,
            on_output=on_output,
            kills_descendants=self.isolation == "bubblewrap",
        )


@functools.cache
def detect_isolation() -> Isolation:
    """Return the isolation of this platform. Raise `PatchloopError` if a trial command fails."""
    is_macos = sys.platform == "darwin"
    isolation: Isolation = "seatbelt" if is_macos else "bubblewrap"
    advice = "Run `sudo apt install bubblewrap` (or dnf, pacman, apk)"
    if shutil.which("sandbox-exec" if is_macos else "bwrap"):
        scratch = ScratchDirectories()
        sandbox = Sandbox(scratch.home, isolation, scratch=scratch)
        command = sandbox.wrap_command(["/bin/sh", "-c", ":"])
        process = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
        if process.returncode == 0:
            return isolation
        sysctl = "sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"
        remedy = "Leave the outer sandbox" if is_macos else f"Allow user namespaces (`{sysctl}`)"
        advice = f"The error was: {' '.join(decode_text(process.stderr).split())[:200]}. {remedy}"
    raise PatchloopError(
        f"No sandbox is available. {advice}, "
        "or pass --no-sandbox to run the repository's commands with your own permissions."
    )


def _find_project_directories(directory: Path) -> tuple[Path, Path]:
    """Return the root and the git directory of the project that contains `directory`."""
    with suppress(RepositoryNotFoundError):
        repository = find_repository(directory)
        # A repository of dotfiles must not make the whole home directory readable.
        if not repository.is_bare and not Path.home().is_relative_to(repository.root):
            return repository.root, repository.git_directory
    return directory, directory / ".git"


def _find_untracked_secrets(root: Path) -> list[Path]:
    candidates: list[Path] = []
    for directory, subdirectories, file_names in root.walk():
        subdirectories[:] = [name for name in subdirectories if name not in _UNSCANNED_DIRECTORIES]
        if "pyvenv.cfg" in file_names:  # a virtual environment's CA bundles are named like keys
            subdirectories.clear()
        candidates += [directory / name for name in file_names if is_secret_path(name)]
    tracked_paths = set()
    if candidates:
        with suppress(GitError):  # outside a repository, every file is untracked
            listing = run_git_sync(root, "ls-files", "-z")
            tracked_paths = {root / name for name in listing.split("\0")}
    return [path.resolve() for path in candidates if path not in tracked_paths and path.is_file()]
