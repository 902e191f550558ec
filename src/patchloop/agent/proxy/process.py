"""An external agent's process: it has a temporary home directory and never outlives patchloop."""

import asyncio
import os
import re
import shutil
import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from patchloop.agent.proxy.tasks import cancel_tasks
from patchloop.workspace.process import BoundedOutput

_EXIT_TIMEOUT = 5.0
_INHERITED_VARIABLES = re.compile(
    r"(?i)PATH|LANG|TZ|(https?|all)_proxy|SSL_CERT_\w+|NODE_EXTRA_CA_CERTS"
)
# The script's stdin is a pipe from patchloop. It reaches EOF even when patchloop gets SIGKILL,
# and the background job then deletes the home directory and kills the process group.
_WATCHDOG_SCRIPT = """
home=$1; shift; exec 3<&0
(read -r _ <&3; rm -rf "$home"; kill -9 0) >/dev/null 2>&1 &
exec "$@" </dev/null 3<&-
"""


class AgentProcess:
    """`home` exists from construction until `aclose`, so files can be written before the start."""

    def __init__(self, agent_name: str) -> None:
        self.home = Path(tempfile.mkdtemp(prefix=f"patchloop-{agent_name}-")).resolve()
        self._agent_name = agent_name
        self._startup_output = BoundedOutput(1000)
        self._process: asyncio.subprocess.Process | None = None
        self._drain_tasks: list[asyncio.Task[None]] = []

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    @property
    def startup_output(self) -> str:
        """What `wait_for_output` has read."""
        return self._startup_output.get_text().strip()

    async def start_command(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str],
        bin_directory: Path,
        hidden_paths: Sequence[Path] = (),
    ) -> None:
        """Start `command` with `env`, and with no secret from patchloop's own environment.

        `bin_directory` comes first in PATH. `hidden_paths` appear empty to the process, which
        requires bubblewrap.
        """
        no_proxy = os.environ.get("NO_PROXY") or os.environ.get("no_proxy", "")
        variables = {
            **{
                name: os.environ[name]
                for name in filter(_INHERITED_VARIABLES.fullmatch, os.environ)
            },
            **env,
            "HOME": str(self.home),
            "TMPDIR": str(self.home),
            "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}",
            "NO_PROXY": f"127.0.0.1,{no_proxy}",
        }
        self._process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _WATCHDOG_SCRIPT, self._agent_name, str(self.home)),
            *self._build_bubblewrap_prefix(hidden_paths),
            *command,
            cwd=self.home,
            env=variables,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )

    async def wait_for_output(self, pattern: bytes, timeout: float) -> re.Match[bytes] | None:
        """Return the first match of `pattern` in an output line, and discard all later output.

        Return None if the process exits or `timeout` expires first.
        """
        assert self._process and self._process.stdout
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                async for line in self._process.stdout:
                    self._startup_output.append_bytes(line)
                    if match := re.search(pattern, line):
                        self._drain_tasks = [
                            asyncio.create_task(_drain_stream(self._process.stdout))
                        ]
                        return match
        return None

    async def aclose(self) -> None:
        if process := self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            assert process.stdin
            process.stdin.close()
            self._process = None
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT)
        await cancel_tasks(*self._drain_tasks)
        shutil.rmtree(self.home, ignore_errors=True)

    def _build_bubblewrap_prefix(self, hidden_paths: Sequence[Path]) -> list[str]:
        """The mounts exist only in the child's namespace, so the user's files are not touched."""
        if not hidden_paths:
            return []
        empty_file = self.home / "empty"
        empty_file.touch()
        prefix = ["bwrap", "--dev-bind", "/", "/"]
        for path in hidden_paths:
            prefix += ["--tmpfs"] if path.is_dir() else ["--ro-bind", str(empty_file)]
            prefix.append(str(path))
        return [*prefix, "--"]


async def _drain_stream(stream: asyncio.StreamReader) -> None:
    while await stream.read(65_536):
        pass
