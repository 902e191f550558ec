"""Execute a run in this process, without the queue or a worker."""

import asyncio
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa

from patchloop.errors import Interruption, PatchloopError
from patchloop.events import Emit, ignore_event
from patchloop.runs.attempt import execute_attempt, record_interruption
from patchloop.runs.database import (
    acquire_global_lock,
    artifacts,
    journal_entries,
    runs,
    timeline_entries,
)
from patchloop.runs.lease import RunLease
from patchloop.runs.liveness import get_owner_lock_path, try_temporary_lock
from patchloop.runs.pipeline import create_agent, get_model_name
from patchloop.runs.ports import RunPorts
from patchloop.runs.queries import read_run
from patchloop.runs.record import Run, RunRequest, is_reply_key
from patchloop.runs.recorder import RunRecorder
from patchloop.runs.store import (
    RecordedReplies,
    RunStore,
    create_run,
    normalize_request,
    reopen_run,
)
from patchloop.workspace.repository import Repository


@dataclass
class ForegroundRunner:
    """`start_run` and `resume_run` return the finished run, or raise the error that stopped it."""

    store: RunStore
    ports: RunPorts
    emit: Emit = ignore_event
    on_claim: Callable[[Run], None] = lambda run: None
    run_id: str | None = None  # None until the run is claimed, and after it is deleted

    async def start_run(self, request: RunRequest, replies: RecordedReplies | None = None) -> Run:
        settings = self.store.settings
        credentials = Repository.parse_location(request.repo, settings).credentials
        request = normalize_request(request, settings)
        if not request.replay:
            create_agent(request.backend, settings).validate_models()
        if settings.home.is_file():
            raise PatchloopError(f"{settings.home} is a file. Set PATCHLOOP_HOME to a directory.")
        run_id = str(uuid.uuid4())
        recorder = self._create_recorder(run_id)
        prepare_run = partial(
            create_run, run_id=run_id, request=request, settings=settings, replies=replies
        )
        try:
            return await self._claim_and_execute(recorder, prepare_run, credentials)
        except PatchloopError as error:
            has_paid_replies = not request.replay and any(map(is_reply_key, recorder.journal_keys))
            if self.run_id and not has_paid_replies and not isinstance(error, Interruption):
                await self._delete_run(run_id)  # invalid input, and nothing worth resuming
            raise

    async def resume_run(self, run_id: str, **changes: Any) -> Run:
        run_id = (await self.store.get_run(run_id)).run_id
        prepare_run = partial(reopen_run, run_id=run_id, changes=changes)
        return await self._claim_and_execute(self._create_recorder(run_id), prepare_run)

    def _create_recorder(self, run_id: str) -> RunRecorder:
        return RunRecorder(RunLease(self.store.database, run_id), self.store.settings, self.emit)

    async def _claim_and_execute(
        self,
        recorder: RunRecorder,
        prepare_run: Callable[[sa.Connection], None],
        credentials: str | None = None,
    ) -> Run:
        lease, settings = recorder.lease, recorder.settings

        def prepare_and_claim(connection: sa.Connection) -> Run:
            acquire_global_lock(connection)
            prepare_run(connection)
            if not lease.claim_run(connection, get_model_name(settings), runs.c.owner.is_(None)):
                raise PatchloopError(f"A worker has just claimed run {lease.run_id}. Wait for it.")
            return read_run(connection, lease.run_id)

        with try_temporary_lock(get_owner_lock_path(settings, lease.owner_id)):
            run = await self.store.database.execute(prepare_and_claim)
            self.run_id = run.run_id
            self.on_claim(run)
            try:
                return await execute_attempt(recorder, self.ports, credentials=credentials)
            except asyncio.CancelledError:
                await record_interruption(recorder, "It was stopped by a signal.")
                raise

    async def _delete_run(self, run_id: str) -> None:
        def delete_rows(connection: sa.Connection) -> None:
            for table in (runs, journal_entries, artifacts, timeline_entries):
                connection.execute(table.delete().where(table.c.run_id == run_id))

        await self.store.database.execute(delete_rows)
        self.run_id = None
        for directory in (self.store.settings.artifacts, self.store.settings.workspaces):
            shutil.rmtree(directory / run_id, ignore_errors=True)
