"""`patchloop locate`: rank the files that an issue is about."""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

import click

from patchloop.cli.completion import complete_directories
from patchloop.cli.issue_file import read_issue
from patchloop.context import RankedFile, locate
from patchloop.settings import Settings


@click.command("locate")
@click.argument("text", nargs=-1)
@click.option(
    "--repo",
    type=Path,
    default=".",
    metavar="PATH",
    shell_complete=complete_directories,
    help="A checkout.  [default: current directory]",
)
@click.option("--issue-file", type=click.File("rb"), help="The issue, title first; - for stdin.")
@click.option("--top", default=10, show_default=True, help="The number of files to list.")
@click.option("--rag", is_flag=True, help="Add semantic search with embeddings.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    text: tuple[str, ...],
    repo: Path,
    issue_file: BinaryIO | None,
    top: int,
    rag: bool,
    as_json: bool,
) -> None:
    """Find the files that an issue is about, with no model."""
    if bool(text) == bool(issue_file):
        raise click.UsageError("Pass the issue either as TEXT or with --issue-file.")
    issue = read_issue(issue_file) if issue_file else " ".join(text)
    settings = Settings.load()
    rag = rag or settings.enable_rag
    files = asyncio.run(locate(issue, repo, top=top, rag=rag, settings=settings))
    if as_json:
        click.echo(json.dumps({"files": [asdict(file) for file in files]}))
    elif files:
        click.echo("\n".join(map(_format_ranked_file, files)))
    else:
        click.echo(f"{repo.resolve()} has no file to search.", err=True)


def _format_ranked_file(file: RankedFile) -> str:
    location = f"{file.path}:{file.lines[0][0]}" if file.lines else file.path
    symbols = ", ".join(f"{symbol.name} ({symbol.start}-{symbol.end})" for symbol in file.symbols)
    # File and symbol names are untrusted, and can contain terminal escape sequences.
    rows = [
        "".join(character if character.isprintable() else "?" for character in row)
        for row in (location, symbols, "; ".join(file.reasons))
        if row
    ]
    return "\n      ".join([f"{file.score:4.2f}  {click.style(rows[0], bold=True)}", *rows[1:]])
