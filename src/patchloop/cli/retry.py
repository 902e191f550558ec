"""`patchloop retry`: queue a stopped run again."""

import asyncio
from typing import Any

import click

from patchloop.cli.completion import complete_run_ids
from patchloop.cli.run_options import changeable_options, collect_request_changes, json_option
from patchloop.cli.summary import print_queued
from patchloop.errors import PatchloopError
from patchloop.runs import Run, RunStore
from patchloop.settings import Settings


@click.command()
@click.argument("run_id", metavar="[ID]", required=False, shell_complete=complete_run_ids)
@click.option(
    "--interrupted", is_flag=True, help="Retry all runs that workers abandoned, as after an outage."
)
@changeable_options
@json_option
def command(run_id: str | None, interrupted: bool, as_json: bool, **options: Any) -> None:
    """Queue a stopped run again, for `patchloop worker`.

    A run that was interrupted or exceeded its budget continues from its checkpoint. A failed,
    unproven or declined run restarts as a new run.
    """
    if (run_id is not None) == interrupted:
        raise click.UsageError("Pass a run's id, or --interrupted.")
    changes = collect_request_changes(**options)

    async def queue_runs(runs: RunStore) -> Run | list[Run]:
        if run_id is not None:
            return await runs.retry_run(run_id, **changes)
        queued = []
        for run in reversed(await runs.list_runs(status="interrupted", limit=None)):
            if run.worker and not run.cancelled:
                try:
                    queued.append(await runs.retry_run(run.run_id, **changes))
                except PatchloopError as error:
                    click.echo(f"Skipped {run.run_id}: {error}", err=True)
        return queued

    with RunStore(Settings.load()) as runs:
        asyncio.run(print_queued(runs, asyncio.run(queue_runs(runs)), as_json))
