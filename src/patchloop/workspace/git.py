"""Run git with hooks disabled and, by default, without the user's configuration."""

import asyncio
import base64
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from patchloop.errors import Interruption, PatchloopError
from patchloop.text import decode_text

_TIMEOUT_SECONDS = 1800
_COMMAND_PREFIX = (
    *("git", "-c", f"core.hooksPath={os.devnull}"),
    *("-c", "core.fsmonitor=false", "-c", "gc.auto=0"),
)
# Git sets these for its hooks. If inherited, they redirect every call to the user's repository.
_REPOSITORY_VARIABLES = frozenset(
    {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_PREFIX"}
)
_NOT_INSTALLED = "git is not installed. Install it and put it on PATH."


class GitError(PatchloopError):
    """Git exited with a non-zero code. `reason` is a one-line summary of `stderr`."""

    def __init__(self, command: str, stderr: str) -> None:
        self.stderr = strip_credentials(stderr)
        error_lines = re.findall(r"^(?:fatal|error): (.+)", self.stderr, re.MULTILINE)
        self.reason = "; ".join(error_lines[:3]) or " ".join(self.stderr.split())[:300]
        super().__init__(f"git {command} failed: {self.reason}")


def strip_credentials(text: str) -> str:
    """Remove `user:password@` from every HTTP URL in `text`."""
    return re.sub(r"(?<=https://)[^/@\s]+@|(?<=http://)[^/@\s]+@", "", text)


def build_token_env(url: str, token: str | None) -> dict[str, str]:
    """Return variables that send `token` to `url` only, and keep it out of the command line."""
    if not token or not url.startswith("http"):
        return {}
    credentials = token if ":" in token else f"x-access-token:{token}"
    encoded_credentials = base64.b64encode(credentials.encode()).decode()
    index = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    return {
        "GIT_CONFIG_COUNT": str(index + 1),
        f"GIT_CONFIG_KEY_{index}": f"http.{url}.extraHeader",
        f"GIT_CONFIG_VALUE_{index}": f"Authorization: Basic {encoded_credentials}",
    }


def build_git_env(*, as_user: bool = False) -> dict[str, str]:
    """With `as_user`, git reads the user's configuration: identity, credentials and proxies."""
    env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}
    if not as_user:
        env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    return env


async def run_git_bytes(
    cwd: Path,
    *args: str | Path,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    as_user: bool = False,
) -> bytes:
    """Return git's standard output. Raise `GitError`, or `Interruption` if a retry may work."""
    try:
        process = await asyncio.create_subprocess_exec(
            *(*_COMMAND_PREFIX, "-C", cwd, *args),
            env={**build_git_env(as_user=as_user), **(env or {})},
            stdin=asyncio.subprocess.PIPE if stdin else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
    except FileNotFoundError as error:
        raise PatchloopError(_NOT_INSTALLED) from error
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            stdout, stderr = await process.communicate(stdin or None)
    except TimeoutError as error:
        raise Interruption(
            f"git {args[0]} timed out after {_TIMEOUT_SECONDS} s. Try again."
        ) from error
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # lets git remove its lock files
            await process.wait()
    if process.returncode:
        raise _build_error(cwd, args, stderr)
    return stdout


async def run_git(
    cwd: Path,
    *args: str | Path,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    as_user: bool = False,
) -> str:
    """Like `run_git_bytes`, but return text without the trailing newline."""
    output = await run_git_bytes(cwd, *args, stdin=stdin, env=env, as_user=as_user)
    return os.fsdecode(output).removesuffix("\n")


def run_git_sync(
    cwd: Path,
    *args: str | Path,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    as_user: bool = False,
) -> str:
    """The blocking form of `run_git`, for short local commands."""
    try:
        process = subprocess.run(
            [*_COMMAND_PREFIX, "-C", cwd, *args],
            env={**build_git_env(as_user=as_user), **(env or {})},
            input=stdin,
            capture_output=True,
        )
    except FileNotFoundError as error:
        raise PatchloopError(_NOT_INSTALLED) from error
    if process.returncode:
        raise _build_error(cwd, args, process.stderr)
    return os.fsdecode(process.stdout).removesuffix("\n")


def _build_error(cwd: Path, args: Sequence[str | Path], stderr: bytes) -> PatchloopError:
    if b"No space left on device" in stderr:
        return Interruption(f"The disk that holds {cwd} is full. Free some space.")
    return GitError(str(args[0]), decode_text(stderr))
