"""`patchloop submit`: queue a run, or one for each issue with a label."""

import asyncio
from dataclasses import replace
from typing import Any

import click

from patchloop.cli.run_options import read_request, run_options


@click.command()
@click.option("--label", help="Every open issue of --repo that has this label.")
@run_options
def command(label: str | None, as_json: bool, **options: Any) -> None:
    """Queue a run for `patchloop worker`. It takes the options of `run`.

    An issue that is queued or running already is not queued again: its run is printed.
    """
    from patchloop.cli.summary import print_queued
    from patchloop.runs import Run, RunStore
    from patchloop.settings import Settings

    settings = Settings.load()
    request, recording = read_request(settings, label=label, **options)
    replies = recording.replies if recording else None

    async def submit_runs(runs: RunStore) -> Run | list[Run]:
        if label is None:
            return await runs.submit_run(request, replies=replies)
        from patchloop import github

        issue_numbers = await github.list_labelled_issues(
            request.repo, label, await github.resolve_github_token(settings)
        )
        if not issue_numbers:
            click.echo(f"No open issue of {request.repo} has the label `{label}`.", err=True)
        return [
            await runs.submit_run(replace(request, issue=number), replies=replies)
            for number in issue_numbers
        ]

    with RunStore(settings) as runs:
        asyncio.run(print_queued(runs, asyncio.run(submit_runs(runs)), as_json))
