"""`patchloop worker`: process queued runs until stopped."""

import asyncio
import signal

import click

from patchloop.cli import logs
from patchloop.settings import Settings


@click.command()
@click.option(
    "--concurrency",
    type=click.IntRange(1, 256),
    default=2,
    show_default=True,
    help="The number of concurrent runs.",
)
@click.option(
    "--json-logs", "--json", "as_json", is_flag=True, help="Log one JSON object per line."
)
def command(concurrency: int, as_json: bool) -> None:
    """Process queued runs, with the model and the keys of this process's settings.

    SIGTERM or Ctrl-C lets the active runs finish. A second signal returns them to the queue.
    """
    settings = Settings.load()
    logs.configure_logging(settings, "worker", as_json=as_json)
    asyncio.run(_run_worker(settings, concurrency))


async def _run_worker(settings: Settings, concurrency: int) -> None:
    from patchloop import github
    from patchloop.runs import RunStore
    from patchloop.runs.queue.worker import Worker
    from patchloop.runs.temporary_directory import use_private_temporary_directory

    settings = await github.resolve_github_token(settings)
    with RunStore(settings) as runs, use_private_temporary_directory(settings):
        worker = Worker(runs.database, github.create_ports(settings), concurrency)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, worker.request_stop)
        await worker.process_queue()
