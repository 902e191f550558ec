"""Runs an external agent's shell commands and searches, which `relay.py` forwards."""

import json
import shlex
import shutil
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from patchloop.agent.proxy.endpoint import AsciiJsonResponse, CallbackEndpoint
from patchloop.agent.tool import BASH_OUTPUT_BYTES
from patchloop.settings import Settings
from patchloop.workspace.ignore_rules import is_secret_path
from patchloop.workspace.process import run_process
from patchloop.workspace.sandbox import Sandbox

EXIT_REFUSED = 126
_EXIT_TIMED_OUT = 124
_EXIT_NOT_FOUND = 127
_MAX_SEARCH_OUTPUT_BYTES = 4_000_000


@dataclass(frozen=True)
class RelayedCommand:
    cwd: str
    arguments: list[str]
    session_id: str | None


@dataclass(frozen=True)
class RelayResult:
    exit_code: int
    stdout: str = ""
    stderr: str = ""


class RelayScripts(NamedTuple):
    shell: Path  # to configure as the agent's shell
    bin_directory: Path  # contains `rg`; to put first in the agent's PATH


# It must check the permission.
type ShellCommandHandler = Callable[[RelayedCommand], Awaitable[RelayResult]]


class CommandBridge:
    def __init__(self, settings: Settings, handle_shell_command: ShellCommandHandler) -> None:
        self.routes = [
            Route("/bash", self._handle_bash_request, methods=["POST"]),
            Route("/rg", self._handle_ripgrep_request, methods=["POST"]),
        ]
        self._settings = settings
        self._handle_shell_command = handle_shell_command

    async def _handle_bash_request(self, request: Request) -> Response:
        result = await self._handle_shell_command(RelayedCommand(**await request.json()))
        result = replace(result, stdout=self._settings.redact_secrets(result.stdout))
        return AsciiJsonResponse(asdict(result))

    async def _handle_ripgrep_request(self, request: Request) -> Response:
        result = await _run_ripgrep(RelayedCommand(**await request.json()), self._settings)
        return AsciiJsonResponse(asdict(result))


def write_relay_scripts(
    directory: Path, endpoint: CallbackEndpoint, session_variable: str
) -> RelayScripts:
    """Create `directory` with `bash` and `rg` scripts that call `endpoint`.

    `session_variable` names the environment variable in which the agent passes its session id.
    """
    scripts = RelayScripts(shell=directory / "bash", bin_directory=directory / "bin")
    scripts.bin_directory.mkdir(parents=True)
    config = {"port": endpoint.port, "token": endpoint.token, "session_variable": session_variable}
    config_path = directory / "relay.json"
    config_path.write_text(json.dumps(config))
    relay_command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("relay.py"))]
    for script in (scripts.shell, scripts.bin_directory / "rg"):
        command_line = shlex.join([*relay_command, str(config_path), script.name])
        script.write_text(f'#!/bin/sh\nexec {command_line} "$@"\n')
        script.chmod(0o700)
    return scripts


async def run_in_sandbox(sandbox: Sandbox, command_line: str, timeout: float) -> RelayResult:
    result = await sandbox.run_command(
        command_line, timeout=timeout, output_limit=BASH_OUTPUT_BYTES
    )
    if result.timed_out:
        output = f"{result.output}\n[timed out after {timeout:g} s and was stopped]"
        return RelayResult(_EXIT_TIMED_OUT, output)
    if not result.ok:
        return RelayResult(result.exit_code, f"{result.output}\n[exit code {result.exit_code}]")
    return RelayResult(result.exit_code, result.output)


async def _run_ripgrep(command: RelayedCommand, settings: Settings) -> RelayResult:
    """Run `rg`, and remove the matches in secret files, such as `.env`, from its JSON output."""
    executable = shutil.which("rg")
    if executable is None:
        return RelayResult(_EXIT_NOT_FOUND, stderr="ripgrep is not installed")
    result = await run_process(
        [executable, *command.arguments],
        cwd=Path(command.cwd),
        env={},
        timeout=settings.ripgrep_timeout,
        output_limit=_MAX_SEARCH_OUTPUT_BYTES,
        kills_descendants=True,
    )
    if result.exit_code > 1 and not result.output.startswith("{"):
        return RelayResult(result.exit_code, stderr=result.output)
    lines = result.output.split("\n")
    if "--json" in command.arguments:
        lines = [line for line in lines if _is_non_secret_match(line)]
    return RelayResult(max(result.exit_code, 0), "\n".join(lines))


def _is_non_secret_match(json_line: str) -> bool:
    try:
        record = json.loads(json_line)
        return record["type"] == "match" and not is_secret_path(record["data"]["path"]["text"])
    except ValueError, KeyError:
        return False
