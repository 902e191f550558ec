import asyncio

import pytest

from patchloop.context.parallel import run_concurrently


async def test_first_error_is_raised_unwrapped_and_cancels_the_other_jobs():
    cancelled = asyncio.Event()

    async def wait_for_cancellation():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def raise_error():
        raise KeyError("job")

    with pytest.raises(KeyError, match="job"):
        await run_concurrently(wait_for_cancellation(), run_concurrently(raise_error()))
    assert cancelled.is_set()
