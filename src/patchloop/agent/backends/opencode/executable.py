"""Finds the `opencode` executable, and runs `opencode serve` on loopback."""

import asyncio
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from patchloop.agent.backends.opencode.schemas import JsonObject
from patchloop.agent.backends.opencode.server_config import serialize_server_config
from patchloop.agent.proxy.command_bridge import write_relay_scripts
from patchloop.agent.proxy.endpoint import CallbackEndpoint
from patchloop.agent.proxy.process import AgentProcess
from patchloop.errors import BackendUnavailable, PatchloopError
from patchloop.workspace.discovery import RepositoryNotFoundError, find_repository
from patchloop.workspace.process import run_process

START_TIMEOUT = 60.0

_DISABLED_FEATURES = (
    *("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "FREE_MODELS", "FFF"),
    *("PROJECT_CONFIG", "CLAUDE_CODE", "EXTERNAL_SKILLS", "FILEWATCHER"),
)
_CONFIG_FILE_NAMES = ("opencode.json", "opencode.jsonc")
_AUTOLOADED_PATHS = (
    *_CONFIG_FILE_NAMES,
    *(f".opencode/{name}" for name in (*_CONFIG_FILE_NAMES, "plugin", "plugins")),
)
_SESSION_VARIABLE = "OPENCODE_SESSION_ID"  # Only 2.x sets it.


@dataclass(frozen=True)
class OpenCodeExecutable:
    path: str
    major_version: int

    @classmethod
    async def from_command(cls, command: str) -> Self:
        path = shutil.which(os.path.expanduser(command))  # noqa: PTH111
        if path is None:
            raise BackendUnavailable(
                f"There is no command `{command}`. Run `npm install -g @opencode/cli`, "
                "or set OPENCODE_BASE_URL to a running server."
            )
        path = str(Path(path).absolute())
        with tempfile.TemporaryDirectory() as home:
            env = {"PATH": os.environ["PATH"], "HOME": home}
            result = await run_process(
                [path, "--version"], cwd=Path(home), env=env, timeout=START_TIMEOUT
            )
        if not (version := re.search(r"\bv?(\d+)\.\d+\.\d+", result.output)):
            cause = result.output.strip()[-300:] or "no output"
            raise BackendUnavailable(f"`{path} --version` failed ({cause}). Reinstall OpenCode.")
        return cls(path, int(version[1]))

    async def find_autoloaded_paths(self, directory: Path) -> tuple[Path, ...]:
        """Return the repository's plugins and configs, which 1.x loads despite every flag."""
        if self.major_version >= 2:
            return ()
        try:
            git_directory = (await asyncio.to_thread(find_repository, directory)).git_directory
        except RepositoryNotFoundError:
            git_directory = None
        paths: list[Path] = []
        for parent in (directory, *directory.parents):
            candidates = (parent / name for name in _AUTOLOADED_PATHS)
            paths += [candidate.resolve() for candidate in candidates if candidate.exists()]
            # From a submodule or a linked work tree, the search continues to the main checkout.
            if git_directory and git_directory.is_relative_to(parent / ".git"):
                break
        return tuple(paths)

    async def start_server(
        self,
        process: AgentProcess,
        *,
        config: JsonObject,
        data_directory: Path,
        password: str,
        env: Mapping[str, str],
        endpoint: CallbackEndpoint,
        hidden_paths: Sequence[Path],
    ) -> str:
        """Run the server in `process`, and return its URL. `data_directory` stores the sessions."""
        if hidden_paths and not shutil.which("bwrap"):
            raise PatchloopError(
                f"OpenCode 1.x would run the plugins in {hidden_paths[0]}. "
                "Use OpenCode 2.x, or install bubblewrap so that patchloop can hide that path."
            )
        relay_scripts = write_relay_scripts(process.home / "tools", endpoint, _SESSION_VARIABLE)
        config_path = process.home / "opencode.json"
        config_path.write_text(
            serialize_server_config(config | {"shell": str(relay_scripts.shell)})
        )
        await process.start_command(
            [self.path, "serve", "--hostname", "127.0.0.1", "--port", str(self._choose_port())],
            env={
                **{f"OPENCODE_DISABLE_{feature}": "1" for feature in _DISABLED_FEATURES},
                **env,
                "XDG_DATA_HOME": str(data_directory),
                "OPENCODE_CONFIG": str(config_path),
                "OPENCODE_SERVER_PASSWORD": password,
                "npm_config_offline": "true",
            },
            bin_directory=relay_scripts.bin_directory,
            hidden_paths=hidden_paths,
        )
        if ready := await process.wait_for_output(
            rb"listening on.*(http://[\d.:]+)", START_TIMEOUT
        ):
            return ready[1].decode()
        cause = process.startup_output or f"no output in {START_TIMEOUT:g} s"
        raise BackendUnavailable(
            f"OpenCode did not start ({cause}). Check that `{self.path} serve` works."
        )

    def _choose_port(self) -> int:
        """With port 0, 1.x prefers 4096, which the user's own server may need."""
        if self.major_version >= 2:
            return 0
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return int(probe.getsockname()[1])
