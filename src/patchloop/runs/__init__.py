"""Durable runs. `RunStore` is the interface for servers and scripts, on any machine:

    with RunStore(settings) as store:  # connects on first use; tasks can share it
        request = RunRequest(repo="owner/name", issue=7)
        run = await store.submit_run(request, key=delivery_id)
        run = await store.get_run(run.run_id)  # at most one heartbeat interval out of date
        timeline = await store.get_timeline(run.run_id)
        patch = await store.read_artifact(run.run_id, "proposed.patch")
        await store.cancel_run(run.run_id)  # if `run.active`
        await store.resume_run(run.run_id, budget_usd=10)  # if `run.resumable`
        await store.publish_run(run.run_id)  # if `run.publishable`

Submitting, resuming, publishing and retrying only enqueue the run: `patchloop worker` executes it.
An id that matches no run raises `UnknownRun`.
"""

from patchloop.runs.queries import DailyTotals, UnknownRun, WorkerState
from patchloop.runs.record import Run, RunRequest, RunStatus, TimelineEntry
from patchloop.runs.store import RunStore

__all__ = [
    "DailyTotals",
    "Run",
    "RunRequest",
    "RunStatus",
    "RunStore",
    "TimelineEntry",
    "UnknownRun",
    "WorkerState",
]
