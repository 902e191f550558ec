"""`patchloop verify`: the proof alone."""

import json
import os
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, TextIO, get_args

import click

from patchloop.cli.proof_options import no_sandbox_option, proof_options

if TYPE_CHECKING:
    from patchloop.events import Event
    from patchloop.proof import Proof, ProofOptions
    from patchloop.proof.report.sections import Level

_LEVEL_COLOURS = {"success": "green", "warning": "yellow", "notice": "yellow", "error": "red"}


def parse_verdicts(text: str) -> set[str]:
    from patchloop.proof import Verdict

    names = set(re.findall(r"[^,\s]+", text.lower())) - {"none"}
    if unknown_names := names.difference(get_args(Verdict)):
        raise ValueError(f"`{min(unknown_names)}` is none of {', '.join(get_args(Verdict))}.")
    return names


@click.command()
@click.option(
    "--repo", default=".", metavar="PATH", help="The repository.  [default: current directory]"
)
@click.option("--base", metavar="REV", help="Its merge base is used.  [default: default branch]")
@click.option("--head", metavar="REV", help="The commit to prove.  [default: the working tree]")
@click.option(
    "--patch-file",
    type=click.Path(path_type=Path, allow_dash=True),
    help="Prove this patch instead; - reads standard input.",
)
@click.option(
    "--fail-on",
    type=parse_verdicts,
    metavar="VERDICTS",
    default="broken,tampered,unproven",
    show_default=True,
    help="The verdicts that give exit code 1.",
)
@proof_options
@click.option(
    "--mutate", is_flag=True, help="List the mutants of the changed lines that no test kills."
)
@no_sandbox_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--markdown", is_flag=True, help="Print Markdown.")
@click.option(
    "--summary",
    type=click.File("a", encoding="utf-8", errors="replace", lazy=False),
    help="Also append Markdown to this file.",
)
def command(
    repo: str,
    base: str | None,
    head: str | None,
    patch_file: Path | None,
    fail_on: set[str],
    proof: ProofOptions,
    mutate: bool,
    no_sandbox: bool,
    as_json: bool,
    markdown: bool,
    summary: TextIO | None,
) -> None:
    """Prove anyone's patch, with no model: a test has to fail without it and pass with it."""
    import asyncio

    from patchloop.proof import report, verify

    if as_json and markdown:
        raise click.UsageError("Pass --json or --markdown, not both. --summary works with either.")
    patch = sys.stdin.buffer.read() if patch_file == Path("-") else patch_file
    result = asyncio.run(
        verify(
            repo,
            base=base,
            head=head,
            patch=patch,
            options=replace(proof, mutate=mutate),
            isolated=not no_sandbox,
            emit=_print_notice,
        )
    )
    if summary:
        summary.write(report.format_markdown(result))
    _print_report(result, as_json=as_json, as_markdown=markdown)
    sys.exit(1 if result.verdict in fail_on else 0)


def _print_report(proof: Proof, *, as_json: bool, as_markdown: bool) -> None:
    from patchloop.proof import report

    is_github_actions = os.environ.get("GITHUB_ACTIONS") == "true"
    if as_json:
        click.echo(json.dumps(asdict(proof), indent=2))
    else:
        text = (
            report.format_markdown(proof).rstrip()
            if as_markdown
            else report.format_text(proof, _highlight_text)
        )
        click.echo(report.escape_workflow_commands(text) if is_github_actions else text)
    # The runner also reads commands from standard error, so standard output stays parsable.
    for annotation in report.format_annotations(proof) if is_github_actions else ():
        click.echo(annotation, err=True)


def _highlight_text(text: str, level: Level) -> str:
    return click.style(text, fg=_LEVEL_COLOURS.get(level), bold=True)


def _print_notice(event: Event) -> None:
    if event.kind == "notice":
        click.secho(event.text, dim=True, err=True)
