"""`patchloop cancel`: stop a run in any process or on any machine."""

import asyncio

import click

from patchloop.cli.completion import complete_run_ids
from patchloop.cli.summary import print_json
from patchloop.runs import RunStore
from patchloop.settings import Settings


@click.command()
@click.argument("run_id", metavar="ID", shell_complete=complete_run_ids)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(run_id: str, as_json: bool) -> None:
    """Stop a queued or running run. `retry` or `resume` continues it later."""
    with RunStore(Settings.load()) as runs:
        run = asyncio.run(runs.cancel_run(run_id))
    if as_json:
        print_json(run)
    else:
        click.echo(f"Cancelled. To continue: patchloop retry {run.run_id}")
