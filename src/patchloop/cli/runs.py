"""`patchloop runs`: list runs, newest first."""

import asyncio
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

import click

from patchloop.cli.completion import complete_directories, complete_run_ids
from patchloop.cli.summary import format_status, format_subject, print_json
from patchloop.runs import RunStatus, RunStore
from patchloop.runs.record import format_usd, sanitize_line
from patchloop.settings import Settings


@click.command()
@click.option("--status", type=click.Choice(get_args(RunStatus), case_sensitive=False))
@click.option(
    "--repo", shell_complete=complete_directories, help="List only this repository's runs."
)
@click.option(
    "--limit", type=click.IntRange(0, 2**31), help="0 lists all.  [default: 30; with --json, all]"
)
@click.option(
    "--before",
    metavar="ID",
    shell_complete=complete_run_ids,
    help="List only runs older than this one.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def command(repo: str | None, limit: int | None, as_json: bool, **filters: Any) -> None:
    """List runs, newest first."""
    if repo and Path(repo).is_dir():
        repo = str(Path(repo).resolve())
    limit = 30 if limit is None and not as_json else limit
    with RunStore(Settings.load()) as runs:
        matching_runs = asyncio.run(
            runs.list_runs(repo=repo, limit=limit + 1 if limit else None, **filters)
        )
    page = matching_runs[: limit or None]
    if as_json:
        print_json(page)
        return
    if not page:
        click.echo("No runs. `patchloop run` starts one, and `patchloop demo` shows one.", err=True)
        return
    lines = [f"{'ID':<8}  {'STARTED':<16}  {'STATUS':<11}  {'COST':>8}  TASK"]
    for run in page:
        start_time = f"{datetime.fromtimestamp(run.created_at):%Y-%m-%d %H:%M}"
        cost, task = format_usd(run.cost_usd), sanitize_line(format_subject(run), 80)
        lines.append(f"{run.run_id[:8]}  {start_time}  {format_status(run, 11)}  {cost:>8}  {task}")
    click.echo("\n".join(lines))
    if len(matching_runs) > len(page):
        click.echo(f"For older ones, add --before {page[-1].run_id[:8]}.", err=True)
