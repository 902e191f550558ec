"""`patchloop serve`: serve annotations, the dashboard and webhooks, with an optional agent."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from patchloop.annotations.options import MODES, AutofixOptions
from patchloop.cli import logs
from patchloop.cli.run_options import parse_dollars
from patchloop.settings import Settings


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), help="0 selects a free port.  [default: 4747]"
)
@click.option(
    "--host", default="127.0.0.1", help="A non-loopback address requires PATCHLOOP_SERVER_TOKEN."
)
@click.option(
    "--repo",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="The project that the notes are about.  [default: current directory]",
)
@click.option(
    "--mode",
    type=click.Choice(MODES, case_sensitive=False),
    help="Who writes notes and who fixes them.  [default: hands-free with --repo, else manual]",
)
@click.option(
    "--url", "urls", multiple=True, help="A page to critique.  [default: every opened page]"
)
@click.option(
    "--rounds",
    type=click.IntRange(1, 20),
    default=3,
    show_default=True,
    help="The number of self-driving rounds per page.",
)
@click.option(
    "--budget-usd",
    type=parse_dollars,
    help="The cost limit of each user's note, and of the whole critique with its fixes.",
)
@click.option("--preview-command", help="Serves a copy of the project on $PORT, to check a change.")
@click.option(
    "--no-sandbox", is_flag=True, help="Run the project's commands with your own permissions."
)
@click.option("--json-logs", is_flag=True, help="Log one JSON object per line.")
def command(
    port: int | None,
    host: str,
    repo: Path | None,
    mode: str | None,
    budget_usd: float | None,
    no_sandbox: bool,
    json_logs: bool,
    **autofix_options: Any,
) -> None:
    """Serve the annotation toolbar and its API, the MCP tools, the dashboard and webhooks."""
    import uvloop

    from patchloop.web.server import find_checkout_root, get_local_port

    settings = Settings.load()
    settings = replace(settings, budget_usd=budget_usd or settings.budget_usd)
    logs.configure_logging(settings, "annotations", "web", as_json=json_logs)
    options = AutofixOptions(
        mode=mode or ("hands-free" if repo else "manual"),
        project_directory=repo or (find_checkout_root(Path.cwd()) and Path.cwd()),
        sandbox=not no_sandbox,
        **autofix_options,
    )
    port = (get_local_port(settings) or 4747) if port is None else port
    with suppress(asyncio.CancelledError):
        uvloop.run(_run_server(settings, options, host, port))


async def _run_server(settings: Settings, options: AutofixOptions, host: str, port: int) -> None:
    from patchloop.web.server import find_checkout_root, start_server

    current_task = asyncio.current_task()
    assert current_task
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, current_task.cancel)
    project_root = options.project_directory and (
        find_checkout_root(options.project_directory) or options.project_directory
    )
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(
            start_server(
                settings, host=host, port=port, project_directory=project_root, mode=options.mode
            )
        )
        run_forever: Callable[[], Awaitable[object]] = asyncio.Event().wait
        if options.mode != "manual":
            from patchloop.annotations.autofix.startup import prepare_autofix

            run_forever = await prepare_autofix(server.store, server.url, settings, options)
        click.echo(
            f"Serving on {server.url} in {options.mode} mode. Add this to your page:", err=True
        )
        click.echo(f'  <script src="{server.url}/toolbar.js"></script>', err=True)
        await run_forever()
