"""`patchloop run`: turn an issue into a proven patch, in this process."""

from typing import Any

import click

from patchloop.cli.run_options import read_request, run_options


@click.command()
@run_options
def command(as_json: bool, **options: Any) -> None:
    """Turn an issue into a proven patch or pull request.

    The URL of a pull request starts a follow-up on its review. Exits with 0 if the change is
    approved, 1 on any other result, 2 on a usage error, and 3 if the run stopped and can resume.
    """
    from patchloop.cli.foreground import start_run
    from patchloop.settings import Settings

    settings = Settings.load()
    request, recording = read_request(settings, **options)
    run = start_run(request, settings, recording=recording, as_json=as_json)
    raise SystemExit(0 if run.status == "approved" else 1)
