"""`patchloop demo`: the real pipeline on a small buggy project."""

import asyncio
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from patchloop.errors import PatchloopError
from patchloop.models.names import choose_model
from patchloop.settings import Settings
from patchloop.workspace.git import run_git
from patchloop.workspace.repository import clone_working_directory
from patchloop.workspace.sandbox import detect_isolation

_SAMPLE_DIRECTORY = Path(__file__).with_name("sample")


@click.command()
@click.option("--replay", is_flag=True, help="Use the recorded replies even if a model is set up.")
@click.option(
    "--no-sandbox", is_flag=True, help="Run the model's commands with your own permissions."
)
@click.option("--json", "as_json", is_flag=True, help="Print the run as JSON.")
def command(replay: bool, no_sandbox: bool, as_json: bool) -> None:
    """Show a run on a small buggy project.

    If no model is configured, it replays a real model's replies. Everything else runs live.
    """
    from patchloop.cli.foreground import start_run
    from patchloop.runs import RunRequest
    from patchloop.runs.artifacts import Recording

    settings = replace(Settings.load(), allowed_repos=())
    recording = None
    if replay or not _call_succeeds(lambda: choose_model(settings, "strong")):
        recording = Recording.from_path(_SAMPLE_DIRECTORY / "replies.json")
        # A recording matches only the steps that the default settings produce.
        storage_paths = {
            name: getattr(settings, name) for name in ("home", "artifacts_dir", "work_dir")
        }
        settings = Settings(**storage_paths, database_url=settings.database_url)
        click.echo(
            "Replaying replies recorded from a real model, SmolLM3-3B. The edits, tests and proof "
            "run live. For a live model, set ANTHROPIC_API_KEY or OPENAI_API_KEY.",
            err=True,
        )
        if not no_sandbox and not _call_succeeds(detect_isolation):
            click.echo("No sandbox is available, so this fixed replay runs without one.", err=True)
            no_sandbox = True
    project = settings.home / "demo" / "gradebook"
    shutil.rmtree(project, ignore_errors=True)
    asyncio.run(_create_sample_repository(project))
    issue = (_SAMPLE_DIRECTORY / "issue.md").read_text(encoding="utf-8")
    request = RunRequest(repo=str(project), text=issue, sandbox=not no_sandbox)
    run = start_run(request, settings, recording=recording, as_json=as_json)
    raise SystemExit(0 if run.status == "approved" else 1)


async def _create_sample_repository(project: Path) -> None:
    # patchloop may be installed inside a repository, which would be cloned instead of the sample.
    with TemporaryDirectory() as temporary_directory:
        sample_copy = Path(temporary_directory, "project")
        shutil.copytree(_SAMPLE_DIRECTORY / "project", sample_copy)
        await clone_working_directory(sample_copy, project)
    await run_git(project, "checkout", "-q", "-b", "main")


def _call_succeeds(function: Callable[[], object]) -> bool:
    try:
        function()
    except PatchloopError:
        return False
    return True
