"""`patchloop resume`: continue a run in this process."""

from typing import Any

import click

from patchloop.cli.completion import complete_run_ids
from patchloop.cli.run_options import changeable_options, collect_request_changes, json_option


@click.command()
@click.argument("id_argument", metavar="[ID]", required=False, shell_complete=complete_run_ids)
@click.option(
    "--run-id",
    metavar="ID",
    shell_complete=complete_run_ids,
    help="The run's id, or a prefix of it.",
)
@changeable_options
@json_option
def command(id_argument: str | None, run_id: str | None, as_json: bool, **options: Any) -> None:
    """Continue a run from its last checkpoint, without repeating a completed model call.

    It takes the model and the keys from the current settings. With --create-pr, it also publishes
    a run that has finished. Exit codes are those of `run`.
    """
    from patchloop.cli.foreground import resume_run
    from patchloop.settings import Settings

    if (id_argument is None) == (run_id is None):
        raise click.UsageError("Name one run, with --run-id ID. `patchloop runs` lists them.")
    id_prefix = run_id or id_argument or ""
    run = resume_run(
        id_prefix, Settings.load(), collect_request_changes(**options), as_json=as_json
    )
    raise SystemExit(0 if run.status == "approved" else 1)
