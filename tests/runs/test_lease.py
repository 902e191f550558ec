import asyncio
import gc
import threading

import pytest

from patchloop.runs import RunRequest, RunStore
from patchloop.runs.database import runs
from patchloop.runs.lease import LeaseLost, RunLease
from patchloop.runs.store import create_run

RUN_ID = "00000000-0000-0000-0000-000000000001"


@pytest.fixture
async def async_store(settings):
    with RunStore(settings) as store:
        request = RunRequest(repo="acme/calc", issue=7)
        await store.database.execute(create_run, RUN_ID, request, settings, None)
        yield store


@pytest.fixture
async def lease(async_store):
    lease = RunLease(async_store.database, RUN_ID, "worker-1")
    assert await lease.database.execute(lease.claim_run, "model", runs.c.owner.is_(None))
    return lease


async def cancel_during_write(lease, action, **columns):
    """Cancel the caller of `execute_write` in mid-transaction, and wait for the write to end."""
    started, cancelled = threading.Event(), threading.Event()

    def call_action_after_cancellation(connection):
        started.set()
        cancelled.wait()
        action()

    caller = asyncio.create_task(lease.execute_write(call_action_after_cancellation, **columns))
    await asyncio.to_thread(started.wait)
    caller.cancel()
    await asyncio.wait([caller])
    cancelled.set()
    assert caller.cancelled()
    await lease.confirm_ownership()  # writes are ordered


async def test_write_is_rejected_after_the_run_is_cancelled(async_store, lease):
    await async_store.cancel_run(RUN_ID)
    with pytest.raises(LeaseLost):
        await lease.execute_write(lambda _: None, title="Too late")
    assert (await async_store.get_run(RUN_ID)).title == ""


async def test_write_completes_after_its_caller_is_cancelled(async_store, lease):
    await cancel_during_write(lease, lambda: None, title="Stored")
    assert (await async_store.get_run(RUN_ID)).title == "Stored"


async def test_write_that_fails_after_its_caller_is_cancelled_logs_nothing(lease):
    def lose_lease():
        raise LeaseLost("Taken over.")

    reported_errors, loop = [], asyncio.get_running_loop()
    previous_handler = loop.get_exception_handler()
    loop.set_exception_handler(lambda _, context: reported_errors.append(context["message"]))
    try:
        await cancel_during_write(lease, lose_lease)
        gc.collect()  # asyncio reports an unretrieved exception when its task is collected
    finally:
        loop.set_exception_handler(previous_handler)
    assert reported_errors == []
