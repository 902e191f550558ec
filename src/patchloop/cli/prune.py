"""`patchloop prune`: delete old workspaces and caches."""

import asyncio

import click

from patchloop.runs import RunStore
from patchloop.runs.prune import find_prune_candidates
from patchloop.settings import Settings


@click.command()
@click.option(
    "--older-than",
    type=click.FloatRange(0),
    default=7,
    metavar="DAYS",
    show_default=True,
    help="Keep everything that was used within this many days.",
)
@click.option("--dry-run", is_flag=True, help="List the directories without deleting them.")
def command(older_than: float, dry_run: bool) -> None:
    """Delete this machine's old clones and caches, and the temporary directories of killed runs.

    Artifacts are kept, and the runs can be resumed.
    """
    with RunStore(Settings.load()) as runs:
        candidates = asyncio.run(find_prune_candidates(runs, older_than))
    deleted_count = 0
    for candidate in candidates:
        if candidate.delete_directory(dry_run=dry_run):
            click.echo(candidate.directory)
            deleted_count += 1
    verb = "Would delete" if dry_run else "Deleted"
    noun = "directory" if deleted_count == 1 else "directories"
    click.echo(f"{verb} {deleted_count} {noun}.", err=True)
