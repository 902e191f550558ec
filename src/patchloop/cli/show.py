"""`patchloop show`: print one run, from any machine that shares the database."""

import asyncio
from datetime import datetime

import click

from patchloop.cli.completion import complete_artifact_names, complete_run_ids
from patchloop.cli.summary import format_summary, print_json
from patchloop.errors import PatchloopError
from patchloop.runs import RunStore
from patchloop.settings import Settings


@click.command()
@click.argument("run_id", metavar="ID", shell_complete=complete_run_ids)
@click.option(
    "--artifact",
    metavar="NAME",
    shell_complete=complete_artifact_names,
    help="Print this artifact, such as proposed.patch.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--html", is_flag=True, help="Print the run's page, as one file for a browser.")
def command(run_id: str, artifact: str | None, as_json: bool, html: bool) -> None:
    """Show a run's timeline and outcome. ID can be a prefix."""
    if (artifact is not None) + as_json + html > 1:
        raise click.UsageError("Pass only one of --artifact, --json and --html.")
    with RunStore(Settings.load()) as runs:
        if artifact is not None:
            click.echo(asyncio.run(_read_artifact(runs, run_id, artifact)), nl=False)
        elif html:
            from patchloop.web.dashboard.run_details import render_standalone_page

            click.echo(asyncio.run(render_standalone_page(runs, run_id)).encode())
        elif as_json:
            print_json(asyncio.run(runs.get_run(run_id)))
        else:
            click.echo(asyncio.run(_format_run_details(runs, run_id)))


async def _read_artifact(runs: RunStore, run_id: str, name: str) -> bytes:
    if (content := await runs.read_artifact(run_id, name)) is None:
        names = ", ".join(await runs.list_artifact_names(run_id)) or "none yet"
        raise PatchloopError(f"The run has no artifact `{name}`. It has: {names}.")
    return content


async def _format_run_details(runs: RunStore, run_id: str) -> str:
    run = await runs.get_run(run_id)
    lines = [
        f"{datetime.fromtimestamp(entry.at):%H:%M:%S} "
        f"{'  ' * (entry.kind in ('tool', 'notice'))}{entry.text}"
        for entry in await runs.get_timeline(run.run_id)
    ]
    return "\n".join([*lines, await format_summary(runs, run)])
