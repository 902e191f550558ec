"""`patchloop doctor`: check the installation and configuration."""

import asyncio
import json
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from patchloop import github
from patchloop.agent import Agent
from patchloop.annotations.doctor import run_checks as run_annotation_checks
from patchloop.errors import PatchloopError
from patchloop.mcp import Toolbox, load_servers
from patchloop.models.names import choose_model
from patchloop.runs import RunStore
from patchloop.settings import Settings
from patchloop.workspace.git import run_git
from patchloop.workspace.sandbox import detect_isolation

_MIN_FREE_BYTES = 500_000_000
_INSTALL_HINTS = {
    "go": "For Go projects, install it from https://go.dev/dl.",
    "node": "For JavaScript projects, install it from https://nodejs.org.",
    "cargo": "For Rust projects, install it from https://rustup.rs.",
    "mvn": "For Java projects, install Maven.",
}


@dataclass(frozen=True)
class DoctorCheck:
    ok: bool
    name: str
    detail: str  # the remedy, if the check failed
    required: bool = False  # for `patchloop run`


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the checks as JSON.")
def command(as_json: bool) -> None:
    """Check the installation and configuration. Exits with 1 if `run` would fail."""
    checks = asyncio.run(_run_all_checks(Settings.load()))
    if as_json:
        click.echo(json.dumps([asdict(check) for check in checks], indent=2))
    else:
        click.echo("\n".join(map(_format_check, checks)))
    raise SystemExit(0 if all(check.ok for check in checks if check.required) else 1)


def _format_check(check: DoctorCheck) -> str:
    if check.ok:
        label, colour = "ok", "green"
    else:
        label, colour = ("missing", "red") if check.required else ("optional", "yellow")
    return f"{click.style(label.ljust(8), fg=colour)}  {check.name:<18} {check.detail}"


async def _run_all_checks(settings: Settings) -> list[DoctorCheck]:
    required_checks = {
        "git": _check_git,
        "sandbox": _check_sandbox,
        "storage": _check_storage,
        "database": _check_database,
        "model": _check_models,
    }
    all_checks = required_checks | {
        "GitHub token": _check_github_token,
        "MCP servers": _check_mcp_servers,
    }

    async def run_check(name: str) -> DoctorCheck:
        is_required = name in required_checks
        try:
            return DoctorCheck(True, name, await all_checks[name](settings), is_required)
        except (PatchloopError, OSError) as error:
            return DoctorCheck(False, name, settings.redact_secrets(str(error)), is_required)

    results, annotation_results = await asyncio.gather(
        asyncio.gather(*map(run_check, all_checks)), run_annotation_checks(settings)
    )
    install_hints = _INSTALL_HINTS | {
        settings.opencode_command: "For --backend opencode: npm install -g @opencode/cli"
    }
    for program, install_hint in install_hints.items():
        path = shutil.which(program)
        results.append(DoctorCheck(path is not None, program, path or install_hint))
    return [*results, *(DoctorCheck(*result) for result in annotation_results)]


async def _check_git(settings: Settings) -> str:
    return await run_git(Path.cwd(), "version")


async def _check_sandbox(settings: Settings) -> str:
    return detect_isolation()


async def _check_storage(settings: Settings) -> str:
    try:
        settings.home.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=settings.home).close()
    except OSError as error:
        raise PatchloopError(f"Cannot write {settings.home}. Set PATCHLOOP_HOME.") from error
    if (free_bytes := shutil.disk_usage(settings.home).free) < _MIN_FREE_BYTES:
        raise PatchloopError(
            f"{settings.home} has {free_bytes // 10**6} MB free. Run `patchloop prune`."
        )
    return f"{settings.home}, {free_bytes / 1e9:.0f} GB free"


async def _check_database(settings: Settings) -> str:
    with RunStore(settings) as runs:
        return f"{runs.database.name}; workers alive: {len(await runs.list_workers())}"


async def _check_models(settings: Settings) -> str:
    names = dict.fromkeys([choose_model(settings, "strong"), choose_model(settings, "fast")])
    for name in names:
        async with Agent(name, settings=settings) as agent:
            if not (availability := await agent.availability()):
                raise PatchloopError(availability.reason)
    return f"{' and '.join(names)}; the server responds"


async def _check_github_token(settings: Settings) -> str:
    if not (await github.resolve_github_token(settings)).github_token:
        raise PatchloopError("For private issues and PRs, set GITHUB_TOKEN or run `gh auth login`.")
    return "found"


async def _check_mcp_servers(settings: Settings) -> str:
    async with Toolbox(load_servers(settings)) as toolbox:
        statuses = toolbox.status()
    if errors := [status.error for status in statuses.values() if status.error]:
        raise PatchloopError(" ".join(errors))
    servers = [f"{name} ({status.tools} tools)" for name, status in statuses.items()]
    return ", ".join(servers) or "none configured"
