"""Check the syntax of an edit. Only the project's own toolchain can reject one.

The bundled parsers run first, because they need no subprocess. If they report a problem, the
project's Python or Go decides. Without that toolchain, the problem remains a hint.
"""

import re
import shlex
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from patchloop.errors import PatchloopError
from patchloop.languages.validity import SyntaxProblem, find_syntax_problem
from patchloop.workspace.sandbox import Sandbox

type SandboxProvider = Callable[[], Awaitable[Sandbox]]

_TIMEOUT_SECONDS = 30
_FIXTURE_PATH = re.compile("testdata/|fixtures/")  # such files may be invalid on purpose
_PYTHON_PROJECT_FILES = (".python-version", "pyproject.toml", "setup.py", "setup.cfg")
# Runs on the project's interpreter, so it must be valid for Python 3.9. Prints gofmt's format.
_PYTHON_SCRIPT = """
import sys
try:
    compile(open(sys.argv[1], encoding="utf-8").read(), sys.argv[1], "exec", dont_inherit=True)
except SyntaxError as error:
    sys.exit(f"{sys.argv[1]}:{error.lineno}:0: {error.msg}")
"""


class SyntaxFinding(NamedTuple):
    message: str
    is_confirmed: bool  # by the project's toolchain


class _ToolchainUnavailableError(PatchloopError):
    """The project's toolchain is unknown, or it neither accepted nor rejected the source."""


async def find_new_syntax_error(
    path: str, old_source: str | None, new_source: str, get_sandbox: SandboxProvider | None
) -> SyntaxFinding | None:
    """Return the error in `new_source`, unless `old_source` was already invalid.

    `path` is relative to the sandbox's root. `old_source` is None for a new file.
    """
    if not (hint := find_syntax_problem(path, new_source)):
        return None
    if get_sandbox and path.endswith((".py", ".go")) and not _FIXTURE_PATH.search(path):
        with suppress(PatchloopError):  # also raised if no sandbox works
            sandbox = await get_sandbox()
            error = await _parse_with_toolchain(sandbox, path, new_source)
            if not error or (old_source and await _parse_with_toolchain(sandbox, path, old_source)):
                return None
            return SyntaxFinding(error.format_message(new_source), is_confirmed=True)
    if old_source and find_syntax_problem(path, old_source):
        return None
    return SyntaxFinding(hint.format_message(new_source), is_confirmed=False)


async def _parse_with_toolchain(sandbox: Sandbox, path: str, source: str) -> SyntaxProblem | None:
    build_command = _build_python_command if path.endswith(".py") else _build_gofmt_command
    command = build_command(sandbox, Path(path))
    with NamedTemporaryFile(dir=sandbox.scratch.home, suffix=Path(path).suffix) as file:
        file.write(source.encode())
        file.flush()
        process = await sandbox.run_command(
            f"{command} {shlex.quote(file.name)}", timeout=_TIMEOUT_SECONDS
        )
    if process.ok:
        return None
    if diagnostic := re.search(rf"(?m)^{re.escape(file.name)}:(\d+):\d+: (.+)", process.output):
        return SyntaxProblem(int(diagnostic[1]), diagnostic[2])
    raise _ToolchainUnavailableError(process.output)


def _build_python_command(sandbox: Sandbox, path: Path) -> str:
    """Use the virtual environment that set-up built. A `python` on PATH can be any version."""
    virtual_env = sandbox.env.get("VIRTUAL_ENV")
    is_in_subproject = any(  # a subproject can require another version
        (sandbox.root / directory / name).exists()
        for directory in path.parents[:-1]
        for name in _PYTHON_PROJECT_FILES
    )
    if not virtual_env or is_in_subproject:
        raise _ToolchainUnavailableError(f"The interpreter for {path} is unknown.")
    return shlex.join([f"{virtual_env}/bin/python", "-I", "-S", "-c", _PYTHON_SCRIPT])


def _build_gofmt_command(sandbox: Sandbox, path: Path) -> str:
    """Use the gofmt of the Go version that go.mod selects. `go list` fails if that is missing."""
    directory = next(parent for parent in path.parents if (sandbox.root / parent).is_dir())
    return (
        f"export GOPROXY=off; cd {shlex.quote(f'./{directory}')} && go list -m >/dev/null && "
        '"$(go env GOROOT)/bin/gofmt" -l'
    )
