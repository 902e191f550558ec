"""Execute a run in this process, and print its progress and summary."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import msgspec

from patchloop import github
from patchloop.cli import ERROR_FIELDS_KEY, logs
from patchloop.cli.progress import ProgressDisplay
from patchloop.cli.summary import format_summary, print_json
from patchloop.errors import Interruption, PatchloopError
from patchloop.runs import Run, RunRequest, RunStore
from patchloop.runs.artifacts import Recording
from patchloop.runs.foreground import ForegroundRunner
from patchloop.runs.temporary_directory import use_private_temporary_directory
from patchloop.settings import Settings


def start_run(
    request: RunRequest,
    settings: Settings,
    *,
    recording: Recording | None = None,
    as_json: bool = False,
    summarize: bool = True,
) -> Run:
    """Return the finished run, or raise the error that interrupted it.

    With a `recording`, its replies replace the model calls.
    """
    request = replace(request, replay=recording is not None)
    replies = recording.replies if recording else None
    return asyncio.run(
        _run_with_progress(
            request,
            settings,
            lambda runner: runner.start_run(request, replies),
            as_json=as_json,
            summarize=summarize,
        )
    )


def resume_run(
    run_id: str, settings: Settings, changes: Mapping[str, Any], *, as_json: bool = False
) -> Run:
    with RunStore(settings) as runs:
        request = replace(asyncio.run(runs.get_request(run_id)), **changes)
    return asyncio.run(
        _run_with_progress(
            request,
            settings,
            lambda runner: runner.resume_run(run_id, **changes),
            as_json=as_json,
            summarize=True,
        )
    )


async def _run_with_progress(
    request: RunRequest,
    settings: Settings,
    execute_run: Callable[[ForegroundRunner], Awaitable[Run]],
    *,
    as_json: bool,
    summarize: bool,
) -> Run:
    logs.configure_logging(settings, "runs")
    if request.number or request.create_pr or not Path(request.repo).is_dir():
        settings = await github.resolve_github_token(settings)
    with RunStore(settings) as runs, use_private_temporary_directory(settings):
        display = ProgressDisplay(settings)
        runner = ForegroundRunner(
            runs, github.create_ports(settings), display.handle_event, display.handle_start
        )
        try:
            with display:
                run = await _cancel_on_signal(execute_run(runner))
        except PatchloopError as error:
            error.args = (settings.redact_secrets(str(error)),)
            if runner.run_id is None:
                raise
            if as_json:
                with suppress(PatchloopError):
                    run_fields = msgspec.to_builtins(await runs.get_run(runner.run_id))
                    click.get_current_context().meta[ERROR_FIELDS_KEY] = run_fields
            error.args = (f"{error} To continue: patchloop resume --run-id {runner.run_id}",)
            raise
        if summarize:
            click.echo(await format_summary(runs, run), err=as_json)
        if as_json:
            print_json(run)
        return run


async def _cancel_on_signal(execution: Awaitable[Run]) -> Run:
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(execution)
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under `nohup`, SIGHUP must stay ignored.
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
            loop.add_signal_handler(signal_number, task.cancel)
    try:
        return await task
    except asyncio.CancelledError:
        raise SignalInterruption("Stopped by a signal.") from None


class SignalInterruption(Interruption):
    """Ctrl-C or another signal. A caller that has further runs must not start them."""
