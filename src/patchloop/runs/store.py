"""Submit, cancel, resume, publish and retry runs."""

import asyncio
import hashlib
import threading
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from patchloop.errors import PatchloopError
from patchloop.journal import JournalEntry
from patchloop.runs.database import (
    acquire_global_lock,
    build_now_expression,
    deliveries,
    journal_entries,
    runs,
    write_blob,
)
from patchloop.runs.queries import (
    REQUEST_KEY,
    RunQueries,
    read_live_workers,
    read_replies,
    read_request,
    read_run,
)
from patchloop.runs.record import (
    CANCELLED_REASON,
    Run,
    RunRequest,
    encode_json,
    is_reply_key,
    sanitize_line,
)
from patchloop.runs.transitions import set_run_status
from patchloop.settings import Settings
from patchloop.workspace.repository import Repository

if TYPE_CHECKING:
    from patchloop.runs.queue.client import RunQueue

type RecordedReplies = Mapping[str, JournalEntry]

_IS_ACTIVE = runs.c.status.in_(["queued", "running"])
_queue_creation_lock = threading.Lock()


class RunStore(RunQueries):
    """Queries and actions. An action that the run's status forbids raises `PatchloopError`."""

    _queue: RunQueue | None = None

    async def submit_run(
        self, request: RunRequest, *, key: str | None = None, replies: RecordedReplies | None = None
    ) -> Run:
        """Enqueue a new run, unless one is active for the same issue or task.

        `key` is an idempotency key: a repeated one returns the run of its first submission.
        """
        if Repository.parse_location(request.repo, self.settings).credentials:
            raise PatchloopError(
                "A queued run stores no password. Remove it from the URL, "
                "and give the workers GITHUB_TOKEN or a git credential helper."
            )
        queue = await self._get_queue()
        request = normalize_request(request, self.settings)
        subject = _compute_subject_hash(request, self.settings)

        def find_or_create_run(connection: sa.Connection) -> Run:
            acquire_global_lock(connection)
            delivery_query = sa.select(deliveries.c.run_id).where(deliveries.c.key == key)
            if key and (run_id := connection.scalar(delivery_query)):
                return read_run(connection, run_id)
            if not (run_id := _find_active_run_id(connection, subject)):
                run_id = str(uuid.uuid4())
                create_run(connection, run_id, request, self.settings, replies)
                queue.enqueue_run(connection, run_id)
            if key:
                connection.execute(deliveries.insert().values(key=key, run_id=run_id))
            return read_run(connection, run_id)

        return await self.database.execute(find_or_create_run)

    async def cancel_run(self, run_id: str) -> Run:
        """Mark an active run as interrupted. Its process stops at its next heartbeat."""
        run_id = (await self.get_run(run_id)).run_id
        was_active = await self.database.execute(
            set_run_status, run_id, "interrupted", CANCELLED_REASON, _IS_ACTIVE
        )
        run = await self.get_run(run_id)
        if not was_active:
            raise PatchloopError(f"Run {run_id} has already stopped: its status is {run.status}.")
        return run

    async def resume_run(self, run_id: str, **changes: Any) -> Run:
        """Enqueue a stopped run, to continue from its journal. `changes` update its request."""
        run_id = (await self.get_run(run_id)).run_id
        queue = await self._get_queue()

        def requeue_run(connection: sa.Connection) -> Run:
            acquire_global_lock(connection)
            reopen_run(connection, run_id, changes)
            subject = _compute_subject_hash(read_request(connection, run_id), self.settings)
            if active_run_id := _find_active_run_id(connection, subject):
                state = "is" if active_run_id == run_id else "is for the same issue, and is"
                raise PatchloopError(
                    f"Run {active_run_id} {state} queued or running. Wait, or cancel it."
                )
            queue.enqueue_run(connection, run_id, takeovers=0)
            return read_run(connection, run_id)

        return await self.database.execute(requeue_run)

    async def publish_run(self, run_id: str, *, allow_unproven: bool = False) -> Run:
        """Enqueue a finished run to open its pull request. No model is called."""
        changes = {"allow_unproven": True} if allow_unproven else {}
        return await self.resume_run(run_id, create_pr=True, **changes)

    async def retry_run(self, run_id: str, **changes: Any) -> Run:
        """Resume a stopped run, or submit a new run if this one finished without approval."""
        run = await self.get_run(run_id)
        should_publish = (
            run.publishable and changes.get("create_pr") and changes.get("allow_unproven")
        )
        if run.status not in ("failed", "unproven", "declined") or run.pr_url or should_publish:
            return await self.resume_run(run_id, **changes)
        request = await self.get_request(run_id)
        replies = await self.database.execute(read_replies, run.run_id) if request.replay else None
        return await self.submit_run(replace(request, **changes), replies=replies)

    async def _get_queue(self) -> RunQueue:
        return self._queue or await asyncio.to_thread(self._create_queue)

    def _create_queue(self) -> RunQueue:
        from patchloop.runs.queue.client import RunQueue  # DBOS is slow to import

        with _queue_creation_lock:
            self._queue = self._queue or RunQueue(self.database)
        return self._queue


def normalize_request(request: RunRequest, settings: Settings) -> RunRequest:
    """Validate `request`, and make it independent of this process's directory and settings."""
    repository = Repository.parse_location(request.repo, settings)
    repository.check_allowed(settings)
    if [request.issue, request.pull_request, request.text].count(None) != 2:
        raise PatchloopError("A run needs exactly one of `issue`, `pull_request` and `text`.")
    if request.text is not None:
        _extract_title(request.text)  # raises if the text is empty
    elif not 0 < (request.number or 0) < 2**31:
        raise PatchloopError(f"There is no issue {request.number or 0}. Check the number.")
    return replace(
        request,
        repo=str(repository) if repository.is_local else repository.location,
        text=request.text and settings.redact_secrets(request.text),
        budget_usd=request.budget_usd or settings.budget_usd,
    )


def create_run(
    connection: sa.Connection,
    run_id: str,
    request: RunRequest,
    settings: Settings,
    replies: RecordedReplies | None,
) -> None:
    """Insert a run for a normalized `request`, with any `replies` to replay in its journal."""
    connection.execute(
        runs.insert().values(
            run_id=run_id,
            status="queued",
            repo=sanitize_line(str(Repository.parse_location(request.repo, settings))),
            issue=request.number,
            title=_extract_title(request.text) if request.text else "",
            artifacts_dir=str(settings.artifacts / run_id),
            subject=_compute_subject_hash(request, settings),
            created_at=build_now_expression(connection),
            updated_at=build_now_expression(connection),
        )
    )
    reply_entries = {key: entry for key, entry in (replies or {}).items() if is_reply_key(key)}
    for key, value in {REQUEST_KEY: request, **reply_entries}.items():
        write_blob(connection, journal_entries, run_id, key, encode_json(value))


def reopen_run(connection: sa.Connection, run_id: str, changes: Mapping[str, Any]) -> None:
    """Apply `changes` to the run's request. Raise if the run cannot be resumed or published."""
    run = read_run(connection, run_id)
    request = replace(read_request(connection, run_id), **changes)
    if run.status == "running":
        _release_from_dead_worker(connection, run)
    if run.publishable and request.create_pr:
        if run.status == "unproven" and not request.allow_unproven:
            raise PatchloopError(
                f"Run {run_id} finished as unproven. To publish it anyway, add --allow-unproven."
            )
    elif not run.resumable and not run.active:
        outcome = f"{run.status}, {run.pr_url}" if run.pr_url else run.status
        remedy = "--create-pr publishes it" if run.publishable else "`patchloop run` starts another"
        raise PatchloopError(f"Run {run_id} has already finished ({outcome}). {remedy}.")
    write_blob(connection, journal_entries, run_id, REQUEST_KEY, encode_json(request))


def _release_from_dead_worker(connection: sa.Connection, run: Run) -> None:
    """Mark a running run as interrupted if its worker is dead. Otherwise raise."""
    if run.worker is None or any(run.worker == live.name for live in read_live_workers(connection)):
        process = f"worker {run.worker}" if run.worker else "another process"
        raise PatchloopError(f"Run {run.run_id} is running in {process}. Wait, or cancel it.")
    reason = f"Worker {run.worker} stopped sending heartbeats."
    has_same_worker = runs.c.worker == run.worker
    set_run_status(connection, run.run_id, "interrupted", reason, _IS_ACTIVE, has_same_worker)


def _extract_title(text: str) -> str:
    from patchloop.loop import Task  # slow to import, and queries do not need it

    return sanitize_line(Task.from_text(text).title, 200)


def _compute_subject_hash(request: RunRequest, settings: Settings) -> str:
    """Return the deduplication key, which is equal for requests on the same issue or task."""
    repository_key = Repository.parse_location(request.repo, settings).cache_key
    task_key = request.number or (request.text, request.base, request.patch)
    return hashlib.sha256(encode_json([repository_key, task_key])).hexdigest()


def _find_active_run_id(connection: sa.Connection, subject: str) -> str | None:
    query = sa.select(runs.c.run_id).where(runs.c.subject == subject, _IS_ACTIVE)
    run_id: str | None = connection.scalar(query.limit(1))
    return run_id
