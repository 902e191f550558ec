"""Periodic work on the store: requeue expired leases and delete old events."""

import asyncio
import logging
import time
from itertools import count

from patchloop.annotations.schema import Refused
from patchloop.annotations.store.annotation_store import AnnotationStore

_SECONDS_PER_DAY = 86_400
EVENT_RETENTION_SECONDS = 7 * _SECONDS_PER_DAY
_MAX_TICK_DELAY_SECONDS = 3

logger = logging.getLogger(__name__)


async def run_maintenance(store: AnnotationStore) -> None:
    """Run once a second until cancelled."""
    previous_tick_time = time.time()
    for tick_count in count():
        try:
            # After a stall or a system suspend, agents get one tick to renew their leases.
            if time.time() - previous_tick_time < _MAX_TICK_DELAY_SECONDS:
                await store.requeue_expired_leases()
            if tick_count % _SECONDS_PER_DAY == 0:
                await store.delete_events_before(time.time() - EVENT_RETENTION_SECONDS)
        except Refused as error:
            logger.warning("%s", error)
        previous_tick_time = time.time()
        await asyncio.sleep(1)
