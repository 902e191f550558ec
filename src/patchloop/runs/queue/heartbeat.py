"""A worker's heartbeat, and the takeover of dead workers' runs. DBOS provides neither."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import sqlalchemy as sa
from dbos import DBOS

from patchloop.errors import PatchloopError
from patchloop.runs.database import RunDatabase, build_now_expression, runs, upsert_row, workers
from patchloop.runs.liveness import HEARTBEAT_INTERVAL_SECONDS, WORKER_TIMEOUT_SECONDS
from patchloop.runs.queries import read_live_workers
from patchloop.runs.queue.client import QUEUE_NAME, RunQueue
from patchloop.runs.transitions import set_run_status

logger = logging.getLogger("patchloop.worker")

MAX_TAKEOVERS = 10  # stops a run that crashes its workers from being requeued indefinitely
_DEAD_WORKER_RETENTION_SECONDS = 60
# A longer gap between two successful heartbeats counts as a database outage.
_MAX_HEARTBEAT_GAP_SECONDS = WORKER_TIMEOUT_SECONDS - 2 * HEARTBEAT_INTERVAL_SECONDS


@dataclass
class WorkerHeartbeat:
    database: RunDatabase
    queue: RunQueue
    worker_name: str
    concurrency: int
    count_tickets: Callable[[], int]
    is_launched: bool = False  # whether DBOS is running
    is_draining: bool = False
    _last_heartbeat_at: float = -math.inf
    _connected_since: float = math.inf

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Use threads, so that a blocked event loop is not mistaken for a dead worker."""
        self._send_heartbeat()
        stop_event = threading.Event()
        heartbeat_thread = _start_periodic_job(self._send_heartbeat, "heartbeat", stop_event)
        # A separate thread, because DBOS's calls block during a database outage and after it.
        _start_periodic_job(self._monitor_workers, "worker monitor", stop_event)
        try:
            yield
        finally:
            stop_event.set()
            heartbeat_thread.join()
            # Expire the row instead of deleting it, so that another worker recovers any ticket
            # that DBOS dequeued during shutdown.
            with suppress(PatchloopError):
                self._send_heartbeat(age_seconds=WORKER_TIMEOUT_SECONDS)

    def _send_heartbeat(self, age_seconds: float = 0) -> None:
        def write_worker_row(connection: sa.Connection) -> None:
            row = {
                "name": self.worker_name,
                "concurrency": 0 if self.is_draining else self.concurrency,
                "busy": self.count_tickets(),
                "seen_at": build_now_expression(connection) - age_seconds,
            }
            upsert_row(connection, workers, row)

        self.database.execute_sync(write_worker_row)
        now = time.monotonic()
        if now - self._last_heartbeat_at > _MAX_HEARTBEAT_GAP_SECONDS:
            self._connected_since = now
        self._last_heartbeat_at = now

    def _monitor_workers(self) -> None:
        if not self.is_launched or self.is_draining:
            return
        self._update_queue_concurrency()
        # After a database outage every heartbeat is stale, so allow one timeout for reconnecting.
        now = time.monotonic()
        is_connected = now - self._last_heartbeat_at < _MAX_HEARTBEAT_GAP_SECONDS
        if is_connected and now - self._connected_since > WORKER_TIMEOUT_SECONDS:
            self._recover_dead_workers()

    def _update_queue_concurrency(self) -> None:
        """DBOS has one `worker_concurrency` for all workers. Set it to the highest of theirs."""
        live_workers = self.database.execute_sync(read_live_workers)
        max_concurrency = max([self.concurrency, *(worker.concurrency for worker in live_workers)])
        queue = DBOS.retrieve_queue(QUEUE_NAME)
        if queue and queue.worker_concurrency != max_concurrency:
            queue.set_worker_concurrency(max_concurrency)

    def _recover_dead_workers(self) -> None:
        def requeue_dead_workers_runs(connection: sa.Connection) -> list[str]:
            heartbeat_age = build_now_expression(connection) - workers.c.seen_at
            query = sa.select(workers.c.name).where(heartbeat_age > WORKER_TIMEOUT_SECONDS)
            if worker_names := list(connection.scalars(query)):
                self._requeue_runs(connection, worker_names)
                is_expired = heartbeat_age > _DEAD_WORKER_RETENTION_SECONDS
                connection.execute(workers.delete().where(is_expired))
            return worker_names

        if dead_worker_names := self.database.execute_sync(requeue_dead_workers_runs):
            DBOS.recover_workflows(dead_worker_names)  # tickets that they dequeued but did not use

    def _requeue_runs(self, connection: sa.Connection, dead_worker_names: list[str]) -> None:
        query = (
            sa.select(runs.c.run_id, runs.c.owner, runs.c.worker, runs.c.takeovers)
            .where(runs.c.status == "running", runs.c.worker.in_(dead_worker_names))
            .order_by(runs.c.number)
        )
        for run_id, owner_id, worker_name, takeover_count in connection.execute(query).all():
            has_same_owner = runs.c.owner == owner_id
            if takeover_count >= MAX_TAKEOVERS:
                reason = (
                    f"{takeover_count + 1} workers stopped sending heartbeats during this run. "
                    "Check their logs, then retry."
                )
                set_run_status(connection, run_id, "interrupted", reason, has_same_owner)
                continue
            reason = f"Worker {worker_name} stopped sending heartbeats."
            if self.queue.enqueue_run(
                connection, run_id, reason, has_same_owner, takeovers=takeover_count + 1
            ):
                logger.warning("%s", reason, extra={"run_id": run_id})


def _start_periodic_job(
    job: Callable[[], None], job_name: str, stop_event: threading.Event
) -> threading.Thread:
    def repeat_job() -> None:
        while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            try:
                job()
            except Exception as error:  # no error may end the thread
                if not stop_event.is_set():
                    logger.warning("The %s failed: %s", job_name, error)

    thread = threading.Thread(target=repeat_job, name=job_name, daemon=True)
    thread.start()
    return thread
