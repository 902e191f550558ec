import asyncio

from patchloop.workspace.locks import hold_lock, hold_lock_async, try_lock


def test_try_lock_fails_only_while_the_lock_is_held(tmp_path):
    path = tmp_path / "missing/directory/file.lock"
    with hold_lock(path), try_lock(path) as is_acquired:
        assert not is_acquired
    with try_lock(path) as is_acquired, try_lock(path) as is_acquired_again:
        assert (is_acquired, is_acquired_again) == (True, False)


async def test_tasks_of_one_event_loop_exclude_each_other(tmp_path):
    events = []

    async def record_events():
        async with hold_lock_async(tmp_path / "missing/file.lock"):
            events.append("acquired")
            await asyncio.sleep(0)
            events.append("released")

    await asyncio.gather(*(record_events() for _ in range(3)))
    assert events == ["acquired", "released"] * 3


async def test_cancelled_waiter_does_not_keep_the_lock(tmp_path):
    path = tmp_path / "file.lock"

    async def acquire_lock():
        async with hold_lock_async(path):
            pass

    with hold_lock(path):
        waiter = asyncio.create_task(acquire_lock())
        await asyncio.sleep(0)
        waiter.cancel()
        await asyncio.wait([waiter])
    with try_lock(path) as is_acquired:
        assert waiter.cancelled() and is_acquired
