"""Exclusive ownership of a run. Every write checks the lease, so a replaced owner cannot write."""

import asyncio
import uuid
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from patchloop.errors import Interruption
from patchloop.runs.database import RunDatabase, runs
from patchloop.runs.liveness import get_host_key
from patchloop.runs.transitions import set_run_status, update_run


class LeaseLost(Interruption):
    """The run was cancelled, or another worker took it over."""


class RunLease:
    def __init__(self, database: RunDatabase, run_id: str, worker_name: str | None = None) -> None:
        self.database = database
        self.run_id = run_id
        self.worker_name = worker_name  # None in the foreground
        self.owner_id = uuid.uuid4().hex
        self.owner_condition = runs.c.owner == self.owner_id
        self._write_lock = asyncio.Lock()  # keeps writes in order
        self._write_tasks: set[asyncio.Task[Any]] = set()

    def claim_run(
        self, connection: sa.Connection, model: str, condition: sa.ColumnElement[bool]
    ) -> bool:
        """Acquire the lease if `condition` holds, and return whether it is held. Idempotent."""
        settings = self.database.settings
        return set_run_status(
            connection,
            self.run_id,
            "running",
            "",
            condition | self.owner_condition,
            owner=self.owner_id,
            worker=self.worker_name,
            place=get_host_key(settings),
            model=model,
            artifacts_dir=str(settings.artifacts / self.run_id),
        )

    async def execute_write[T, *Args](
        self, action: Callable[[sa.Connection, *Args], T], *args: *Args, **columns: Any
    ) -> T:
        """In one transaction, renew the lease, set the run's `columns` and call `action`.

        The write completes even if the caller is cancelled, so that Ctrl-C does not lose a model
        reply that was paid for. Raises `LeaseLost` if the run has another owner or none.
        """

        def write_if_owner(connection: sa.Connection) -> T:
            if not update_run(connection, self.run_id, self.owner_condition, **columns):
                raise LeaseLost("The run was cancelled, or another worker has taken it over.")
            return action(connection, *args)

        async def write_in_order() -> T:
            async with self._write_lock:
                return await self.database.execute_with_retry(write_if_owner)

        task = asyncio.create_task(write_in_order())
        self._write_tasks.add(task)
        task.add_done_callback(self._discard_write_task)
        # Not `asyncio.shield`, which logs a traceback if the task raises after the caller was
        # cancelled. That is the normal outcome of a pending write when the lease is lost.
        await asyncio.wait([task])
        return task.result()

    async def confirm_ownership(self) -> None:
        await self.execute_write(lambda _: None)

    def _discard_write_task(self, task: asyncio.Task[Any]) -> None:
        self._write_tasks.discard(task)
        if not task.cancelled():
            task.exception()  # marks it as retrieved, in case the caller was cancelled
