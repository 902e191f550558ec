"""One attempt at a run: execute the pipeline with a heartbeat, and record how it ended."""

import asyncio
import errno
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from patchloop.errors import Interruption, PatchloopError
from patchloop.runs.database import runs
from patchloop.runs.lease import LeaseLost
from patchloop.runs.pipeline import execute_pipeline
from patchloop.runs.ports import RunPorts
from patchloop.runs.queries import read_run
from patchloop.runs.record import Run, RunStatus
from patchloop.runs.recorder import RunRecorder
from patchloop.runs.summary_artifacts import write_final_artifacts, write_run_metadata
from patchloop.runs.transitions import set_run_status, update_run

logger = logging.getLogger("patchloop.runs")

REPORT_INTERVAL_SECONDS = 1.0  # GitHub asks for this delay between write requests


async def execute_attempt(
    recorder: RunRecorder, ports: RunPorts, *, credentials: str | None = None
) -> Run:
    """Execute a claimed run. An error marks the run as interrupted, and is then raised.

    Cancellation leaves the run claimed: the caller must record an interruption or requeue it.
    `credentials` is the `user:password` of the repository's URL, which is never stored.
    """
    try:
        await recorder.load_state()
        await recorder.lease.execute_write(write_run_metadata, recorder)
        result = await _run_with_background_tasks(
            execute_pipeline(recorder, ports, credentials),
            recorder.flush_periodically(),
            _report_stage_changes(recorder, ports),
        )
        run = await _finish_attempt(recorder, result.status, result.reason)
    except LeaseLost:
        with suppress(PatchloopError, OSError):
            await recorder.lease.database.execute(_write_artifacts_if_cancelled, recorder)
        await _report_progress(recorder, ports, skip_if_active=True)
        raise
    except Exception as error:
        translated_error = _translate_error(error)
        await record_interruption(recorder, str(translated_error))
        await _report_progress(recorder, ports)
        if translated_error is error:
            raise
        raise translated_error from error
    await _report_progress(recorder, ports)
    return run


async def record_interruption(recorder: RunRecorder, reason: str) -> None:
    """Mark the run as interrupted, unless the database is unavailable or the lease is lost."""
    with suppress(PatchloopError):
        try:
            await _finish_attempt(recorder, "interrupted", reason)
        except OSError:  # the artifacts cannot be written, so store the status alone
            reason = recorder.sanitize_text(reason)
            await recorder.lease.execute_write(
                set_run_status, recorder.run_id, "interrupted", reason
            )


async def _finish_attempt(recorder: RunRecorder, status: RunStatus, reason: str) -> Run:
    """Store the status and the summary artifacts in one transaction."""

    def store_outcome(connection: sa.Connection) -> Run:
        set_run_status(connection, recorder.run_id, status, recorder.sanitize_text(reason))
        write_final_artifacts(connection, recorder)
        return read_run(connection, recorder.run_id)

    await recorder.flush()
    return await recorder.lease.execute_write(store_outcome)


def _write_artifacts_if_cancelled(connection: sa.Connection, recorder: RunRecorder) -> None:
    if update_run(connection, recorder.run_id, runs.c.status == "interrupted"):
        write_final_artifacts(connection, recorder)


def _translate_error(error: Exception) -> PatchloopError:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, PatchloopError):
        return error
    if isinstance(error, OSError):
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return Interruption("The disk is full. Free some space.")
        return Interruption(f"{error}. Check that file or directory.")
    logger.error("An internal error stopped a run.", exc_info=error)
    return Interruption(f"An internal error stopped the run ({error!r}). Please report it.")


async def _run_with_background_tasks[T](
    main: Coroutine[Any, Any, T], *background: Coroutine[Any, Any, None]
) -> T:
    """Return the result of `main`. An exception in a `background` task cancels it and is raised."""
    main_task = asyncio.create_task(main)
    tasks = [main_task, *map(asyncio.create_task, background)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if main_task not in done:
            done.pop().result()
        return main_task.result()
    finally:
        # A TaskGroup would cancel all at once, but the heartbeat must outlast `main`'s clean-up.
        for task in tasks:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


async def _report_stage_changes(recorder: RunRecorder, ports: RunPorts) -> None:
    while await recorder.stage_changed.wait():
        recorder.stage_changed.clear()
        report_task = asyncio.create_task(_report_progress(recorder, ports))
        try:
            await asyncio.wait([report_task])  # does not propagate cancellation to the task
        finally:
            await report_task  # a cancelled request could still arrive after the final report
        await asyncio.sleep(REPORT_INTERVAL_SECONDS)


async def _report_progress(
    recorder: RunRecorder, ports: RunPorts, *, skip_if_active: bool = False
) -> None:
    if not ports.reporter or not recorder.request.report_progress:
        return
    try:
        run = await recorder.lease.database.execute_with_retry(read_run, recorder.run_id)
        if not (skip_if_active and run.active):
            await ports.reporter.report_progress(recorder.request, run)
    except PatchloopError as error:
        logger.warning("Progress was not reported: %s", error, extra={"run_id": recorder.run_id})
