"""The queue's consumer. DBOS dequeues tickets, and the worker claims and executes their runs."""

import asyncio
import logging
import math
import os
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from enum import Enum, auto
from functools import partial

import sqlalchemy as sa
from dbos import DBOS, DBOSPortableJSONSerializer

from patchloop.errors import PatchloopError
from patchloop.events import Event, Notice, StageStarted
from patchloop.runs.attempt import execute_attempt
from patchloop.runs.database import (
    IDLE_TRANSACTION_TIMEOUT_SECONDS,
    SECONDS_PER_DAY,
    RunDatabase,
    runs,
)
from patchloop.runs.lease import RunLease
from patchloop.runs.pipeline import get_model_name, validate_configured_backends
from patchloop.runs.ports import RunPorts
from patchloop.runs.queries import read_live_workers
from patchloop.runs.queue.client import (
    APPLICATION_NAME,
    APPLICATION_VERSION,
    QUEUE_NAME,
    WORKFLOW_NAME,
    RunQueue,
)
from patchloop.runs.queue.heartbeat import WorkerHeartbeat
from patchloop.runs.queue.limits import check_daily_budget, check_start_limits
from patchloop.runs.recorder import RunRecorder
from patchloop.runs.transitions import update_run
from patchloop.workspace.sandbox import detect_isolation

logger = logging.getLogger("patchloop.worker")

QUEUE_POLL_SECONDS = 0.25
CLAIM_POLL_SECONDS = 0.5
BUDGET_POLL_SECONDS = 1.0
DRAIN_TIMEOUT_SECONDS = 365 * SECONDS_PER_DAY  # DBOS has no value for "no timeout"


class ClaimOutcome(Enum):
    CLAIMED = auto()
    LIMIT_REACHED = auto()
    TICKET_INVALID = auto()


class Worker:
    """DBOS is a singleton, so a process can have only one worker."""

    _queue: RunQueue

    def __init__(self, database: RunDatabase, ports: RunPorts, concurrency: int) -> None:
        self.name = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
        self.database = database
        self.settings = database.settings
        self.ports = ports
        self.concurrency = concurrency
        self._model_name = get_model_name(self.settings)
        self._stop_requested = asyncio.Event()
        self._ticket_tasks: set[asyncio.Task[None]] = set()  # including those that wait for a slot
        self._used_slot_count = 0

    def request_stop(self) -> None:
        """Stop claiming runs. A second call cancels the running ones and requeues them."""
        if self._stop_requested.is_set():
            for task in self._ticket_tasks:
                task.cancel()
        else:
            logger.info(
                "Draining: %d running. Signal again to requeue them.", self._used_slot_count
            )
        self._stop_requested.set()

    async def process_queue(self) -> None:
        """Execute runs until `request_stop` is called and the running ones have ended."""
        loop = asyncio.get_running_loop()
        self._validate_configuration()
        self._queue = await asyncio.to_thread(RunQueue, self.database)
        self.database.retry_timeout = math.inf
        heartbeat = WorkerHeartbeat(
            self.database, self._queue, self.name, self.concurrency, lambda: len(self._ticket_tasks)
        )

        @DBOS.workflow(name=WORKFLOW_NAME, max_recovery_attempts=None)
        def work_on_run(run_id: str, ticket: str) -> None:
            # An empty context hides the workflow from the run, which has a journal with keys
            # instead of DBOS steps.
            coroutine = self._process_ticket(run_id, ticket)
            Context().run(asyncio.run_coroutine_threadsafe, coroutine, loop).result()

        # Launched on the loop's thread, DBOS would replace the loop's default executor, and shut
        # it down on exit.
        with ThreadPoolExecutor(1) as dbos_executor, heartbeat.run_in_background():
            with self.database.ensure_ready():
                await loop.run_in_executor(dbos_executor, self._launch_dbos)
            heartbeat.is_launched = True
            logger.info("Worker %s is ready, with concurrency %d.", self.name, self.concurrency)
            await self._stop_requested.wait()
            heartbeat.is_draining = True
            stop_dbos = partial(DBOS.destroy, workflow_completion_timeout_sec=DRAIN_TIMEOUT_SECONDS)
            await loop.run_in_executor(dbos_executor, stop_dbos)
        logger.info("Worker %s has stopped.", self.name)

    def _validate_configuration(self) -> None:
        """Fail at start-up: a misconfigured worker would claim and interrupt every queued run."""
        validate_configured_backends(self.settings)
        try:
            detect_isolation()
        except PatchloopError as error:
            logger.warning("Only runs submitted with --no-sandbox can be executed. %s", error)

    def _launch_dbos(self) -> None:
        DBOS(
            config={
                "name": APPLICATION_NAME,
                "system_database_url": self._queue.database_url,
                "application_version": APPLICATION_VERSION,
                "executor_id": self.name,
                "serializer": DBOSPortableJSONSerializer(),
                "sys_db_pool_size": 4,
                "sys_db_idle_transaction_timeout_sec": IDLE_TRANSACTION_TIMEOUT_SECONDS,
                "log_level": "WARNING",
            }
        )
        DBOS.launch()
        DBOS.register_queue(
            QUEUE_NAME,
            worker_concurrency=self.concurrency,
            partition_concurrency=self.settings.max_runs_per_repo,
            polling_interval_sec=QUEUE_POLL_SECONDS,
            on_conflict="always_update",
        )

    async def _process_ticket(self, run_id: str, ticket: str) -> None:
        task = asyncio.current_task()
        assert task
        self._ticket_tasks.add(task)
        lease = RunLease(self.database, run_id, self.name)
        try:
            if await self._wait_for_claim(lease, ticket):
                await self._execute_run(lease, task)
        except asyncio.CancelledError:
            logger.info("Requeued.", extra={"run_id": run_id})
        except PatchloopError as error:
            logger.warning("%s", error, extra={"run_id": run_id})
        finally:
            # No other worker can start a run whose lease or valid ticket this one still holds.
            is_still_assigned = lease.owner_condition | (runs.c.ticket == ticket)
            try:
                await self.database.execute_with_retry(
                    self._queue.enqueue_run, run_id, "A worker requeued it.", is_still_assigned
                )
            finally:
                self._ticket_tasks.remove(task)

    async def _wait_for_claim(self, lease: RunLease, ticket: str) -> bool:
        """Wait until the limits allow the run to start here, and return whether it was claimed.

        A claimed run occupies a slot, which `_execute_run` releases.
        """
        while not self._stop_requested.is_set():
            if self._used_slot_count < self.concurrency:
                self._used_slot_count += 1  # reserved before the await, for concurrent tickets
                outcome = None
                try:
                    outcome = await self.database.execute_with_retry(self._try_claim, lease, ticket)
                finally:
                    if outcome is not ClaimOutcome.CLAIMED:
                        self._used_slot_count -= 1
                if outcome is not ClaimOutcome.LIMIT_REACHED:
                    return outcome is ClaimOutcome.CLAIMED
            # DBOS gives each worker as many tickets as the largest can use. Requeue the excess.
            elif await self._has_idle_peer():
                break
            await asyncio.sleep(CLAIM_POLL_SECONDS)
        return False

    def _try_claim(self, connection: sa.Connection, lease: RunLease, ticket: str) -> ClaimOutcome:
        is_ticket_valid = runs.c.ticket == ticket
        if reason := check_start_limits(connection, self.settings, self._model_name):
            if update_run(connection, lease.run_id, is_ticket_valid, reason=reason):
                return ClaimOutcome.LIMIT_REACHED
        elif lease.claim_run(connection, self._model_name, is_ticket_valid):
            return ClaimOutcome.CLAIMED
        return ClaimOutcome.TICKET_INVALID

    async def _has_idle_peer(self) -> bool:
        peers = await self.database.execute_with_retry(read_live_workers)
        return any(peer.name != self.name and peer.busy < peer.concurrency for peer in peers)

    async def _execute_run(self, lease: RunLease, ticket_task: asyncio.Task[None]) -> None:
        before_model_call = None
        if self.settings.daily_budget_usd:
            before_model_call = partial(self._wait_for_daily_budget, ticket_task)
        emit = partial(_log_event, lease.run_id)
        try:
            recorder = RunRecorder(lease, self.settings, emit, before_model_call)
            run = await execute_attempt(recorder, self.ports)
        finally:
            self._used_slot_count -= 1
        log_fields = {
            "run_id": run.run_id,
            "status": run.status,
            "cost_usd": run.cost_usd,
            "pr_url": run.pr_url,
        }
        logger.info("%s: %s", run.status, run.reason, extra=log_fields)

    async def _wait_for_daily_budget(
        self, ticket_task: asyncio.Task[None], recorder: RunRecorder
    ) -> None:
        await recorder.flush()  # adds the run's latest model call to today's spend
        is_reported = False
        while reason := await self.database.execute_with_retry(check_daily_budget, self.settings):
            if self._stop_requested.is_set() and not ticket_task.cancelling():
                ticket_task.cancel()  # requeue the run, or draining would take until the next day
            if not is_reported:
                recorder.handle_event(Notice(reason))
                is_reported = True
            await asyncio.sleep(BUDGET_POLL_SECONDS)


def _log_event(run_id: str, event: Event) -> None:
    match event:
        case StageStarted(name=name, detail=detail):
            logger.info("%s", f"{name} {detail}".strip(), extra={"run_id": run_id})
        case Notice(text=text):
            logger.info("%s", text, extra={"run_id": run_id})
