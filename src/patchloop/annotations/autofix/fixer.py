"""Hands-free mode: claim annotations by priority, and apply only changes that were verified."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec.json import decode

from patchloop.agent.budget import Budget
from patchloop.annotations.autofix.context import CRITIC_AUTHOR_ID, AutofixContext
from patchloop.annotations.autofix.tasks import build_task, render_prompt
from patchloop.annotations.autofix.visual_verifier import (
    VerifierUnavailable,
    VisualVerifier,
    open_visual_verifier,
)
from patchloop.annotations.schema import Annotation, Message, Refused, WatchRequest
from patchloop.annotations.store.changes import CheckoutChange, delete_change, insert_change
from patchloop.annotations.store.database import Transaction
from patchloop.annotations.store.lifecycle import (
    CLOSED_STATUSES,
    AnnotationUpdate,
    build_closing_update,
)
from patchloop.annotations.store.pictures import save_picture
from patchloop.annotations.store.subscriptions import watch_annotations
from patchloop.errors import PatchloopError
from patchloop.events import Event, Spent, StageStarted
from patchloop.loop import Loop
from patchloop.loop.result import Result
from patchloop.workspace.transaction import FileWriteError, PatchConflictError
from patchloop.workspace.tree import WorkTree

_LEASE_SECONDS = 15  # short, so that an annotation is claimable again soon after a crash
_LEASE_RENEWAL_SECONDS = 2
_POLL_SECONDS = 0.1
_MAX_ATTEMPTS = 2  # the second follows a conflict with the user's own edits
_MAX_MESSAGE_CHARS = 4000
_STAGE_LABELS = {
    "plan": "Finding the source…",
    "code": "Editing a copy…",
    "prove": "Running the tests…",
    "fix": "Fixing the change…",
    "review": "Reviewing the change…",
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _JobFailure:
    reason: str
    checkout_state: str = "I changed nothing."


type _JobOutcome = AnnotationUpdate | _JobFailure


async def run_fixer(context: AutofixContext, project_directory: Path) -> None:
    """Process one annotation at a time until cancelled."""
    watch_request = WatchRequest(limit=1, lease_seconds=_LEASE_SECONDS)
    while True:
        try:
            for body in await watch_annotations(context.store, watch_request):
                annotation = decode(body, type=Annotation)
                await _AnnotationJob(context, project_directory, annotation).process_annotation()
        except (Refused, OSError) as error:
            logger.warning("%s", error)
            await asyncio.sleep(1)


def _list_instructions(annotation: Annotation) -> list[str]:
    """Return the comment and every human message."""
    thread = annotation.thread or ()
    return [annotation.comment, *(message.content for message in thread if message.role == "human")]


def _build_question(text: str) -> AnnotationUpdate:
    """The annotation then waits for the user, so no watcher claims it again."""
    return AnnotationUpdate(message=Message("agent", text, question=True))


class _AnnotationJob:
    """Processes one annotation. Its change stays in the checkout only if it resolves it."""

    def __init__(
        self, context: AutofixContext, project_directory: Path, annotation: Annotation
    ) -> None:
        self._context = context
        self._store = context.store
        self._project_directory = project_directory
        self._annotation = annotation
        self._progress = "Looking at the page…"
        self._is_acknowledged = False
        self._is_resolved = False
        self._verified_change: CheckoutChange | None = None
        self._applied_change: CheckoutChange | None = None
        self._change_id: int | None = None  # of the stored record that Undo uses

    async def process_annotation(self) -> None:
        """Stop early if the user edits, answers, closes or deletes the annotation."""
        logger.info("Note %s: working on %.80r.", self._annotation.id, self._annotation.comment)
        try:
            fields = {"status": "acknowledged", "progress": self._progress}
            await self._write_update(AnnotationUpdate(fields))
            outcome = await self._supervise_task(asyncio.create_task(self._compute_outcome()))
            await self._publish_outcome(outcome)
        except asyncio.CancelledError:
            await self._store.database.wait_for_queued_writes()  # one of them may resolve it
            if not self._is_resolved:
                await self._release_annotation()
            raise
        except Refused as error:
            logger.info("Note %s: stopped. %s", self._annotation.id, error)
            await self._store.database.wait_for_queued_writes()
            await self._release_annotation()
            if error.status == 413:  # its thread is full, so every retry would fail too
                update = build_closing_update("dismissed", None)
                await self._store.update_annotation(self._annotation.id, update)

    async def _supervise_task(self, task: asyncio.Task[_JobOutcome]) -> _JobOutcome:
        """Publish progress and renew the lease. Cancel `task` if the annotation changes."""
        published_progress, renewal_time = self._progress, time.time()
        try:
            while True:
                await asyncio.wait([task], timeout=_POLL_SECONDS)
                if task.done():
                    break
                self._require_unchanged_annotation()
                if published_progress != self._progress:
                    published_progress = self._progress
                    await self._write_update(AnnotationUpdate({"progress": published_progress}))
                if time.time() - renewal_time > _LEASE_RENEWAL_SECONDS:
                    renewal_time = time.time()
                    await self._store.renew_lease(self._annotation.id, _LEASE_SECONDS)
        finally:
            task.cancel()
            await asyncio.wait([task])
        try:
            return task.result()
        except (PatchloopError, OSError) as error:
            return _JobFailure(str(error))
        except Exception:  # one annotation must not stop the server
            logger.exception("Note %s failed.", self._annotation.id)
            return _JobFailure("patchloop had an internal error. See the server's log.")

    async def _compute_outcome(self) -> _JobOutcome:
        context, annotation = self._context, self._annotation
        has_human_reply = len(_list_instructions(annotation)) > 1
        if annotation.intent == "approve" and not has_human_reply:
            return build_closing_update("resolved", "Noted. It stays as it is.")
        is_from_critic = annotation.author_id == CRITIC_AUTHOR_ID and context.options.critic_enabled
        if is_from_critic and not has_human_reply:
            budget = context.critic_budget
        else:
            budget = Budget.from_settings(context.agent.settings)
        budget.check_limits()
        if annotation.intent == "question" and not has_human_reply:
            return await self._answer_question(budget)
        session_url = decode(self._store.get_session(annotation.session_id or ""))["url"]
        async with open_visual_verifier(context, annotation, session_url) as verifier:
            return await self._implement_change(budget, verifier)

    async def _answer_question(self, budget: Budget) -> AnnotationUpdate:
        self._progress = "Reading the code…"
        agent = self._context.agent
        session_config = replace(
            agent.build_session_config(self._project_directory),
            permission_checker=replace(agent.permission_checker, read_only=True),
            budget=budget,
            persistent=False,
        )
        task = build_task(self._annotation, self._project_directory)
        async with agent.create_session(session_config) as session:
            reply = await session.ask(render_prompt("question", annotation_text=task.body))
        return build_closing_update("resolved", reply.text.strip() or "I found no answer.")

    async def _implement_change(
        self, budget: Budget, verifier: VisualVerifier | VerifierUnavailable
    ) -> _JobOutcome:
        for _ in range(_MAX_ATTEMPTS):
            result = await self._run_loop(budget, verifier)
            if result.status == "declined":
                if result.plan and result.plan.question:
                    return _build_question(result.plan.question[:_MAX_MESSAGE_CHARS])
                return build_closing_update("dismissed", result.reason)
            if not result.approved:
                return _JobFailure(result.reason)
            change = self._verified_change
            assert change, "The loop approves only a patch that passed `check`"
            try:
                await self._apply_change(result, change)
            except PatchConflictError:
                await self._discard_change()
            except FileWriteError as error:  # its message states whether any file was changed
                return _JobFailure(str(error), checkout_state="I could not apply the change.")
            else:
                summary = result.implementation.strip()[:_MAX_MESSAGE_CHARS]
                summary = summary or f"Changed {', '.join(change.files)}."
                return await self._verify_applied_change(summary, verifier)
        return _JobFailure("The same lines kept changing while I worked on them.")

    async def _run_loop(
        self, budget: Budget, verifier: VisualVerifier | VerifierUnavailable
    ) -> Result:
        async def verify_work_tree(work_tree: WorkTree) -> str | None:
            tree_id = await work_tree.write_tree()
            change = await CheckoutChange.from_tree(work_tree, tree_id, self._project_directory)
            self._verified_change = change
            if isinstance(verifier, VerifierUnavailable):
                return None
            self._progress = "Trying it in a browser…"
            return await verifier.verify_preview(work_tree, tree_id, change)

        def handle_event(event: Event) -> None:
            if isinstance(event, StageStarted):
                self._progress = _STAGE_LABELS.get(event.name, self._progress)
            elif isinstance(event, Spent):
                budget.spent += event.usage

        budget.check_limits()
        loop = Loop(
            self._context.agent,
            require="checks",
            check=verify_work_tree,
            budget_usd=budget.remaining_usd,
        )
        task = build_task(self._annotation, self._project_directory)
        return await loop.run(task, self._project_directory, on_event=handle_event)

    async def _apply_change(self, result: Result, change: CheckoutChange) -> None:
        def record_change(transaction: Transaction) -> None:
            self._require_unchanged_annotation(transaction)
            self._change_id = insert_change(self._store, transaction, self._annotation.id, change)

        await self._store.database.run_write(record_change)
        result.apply()
        self._applied_change = change

    async def _verify_applied_change(
        self, summary: str, verifier: VisualVerifier | VerifierUnavailable
    ) -> _JobOutcome:
        def resolve_without_pictures(reason: str) -> AnnotationUpdate:
            return build_closing_update("resolved", f"{summary}\n\nNot seen in a browser. {reason}")

        if isinstance(verifier, VerifierUnavailable):
            return resolve_without_pictures(verifier.reason)
        self._progress = "Checking your page…"
        screenshot, error_report = await verifier.verify_live_page()
        if error_report:
            return _JobFailure(error_report)
        if not verifier.baseline.contains_target:
            return resolve_without_pictures(
                "The element is not on the page when it is newly loaded and logged out."
            )
        update = build_closing_update("resolved", summary)
        assert update.message
        update.message.pictures = [
            await asyncio.to_thread(save_picture, self._store.directory, data, label)
            for label, data in [("Before", verifier.baseline.screenshot), ("After", screenshot)]
        ]
        return update

    async def _publish_outcome(self, outcome: _JobOutcome) -> None:
        if isinstance(outcome, _JobFailure):
            checkout_state = await self._discard_change() or outcome.checkout_state
            reason = outcome.reason[:_MAX_MESSAGE_CHARS]
            outcome = _build_question(f"{checkout_state} {reason}\n\nReply to have me try again.")
        if message := outcome.message:
            message.content = self._context.agent.settings.redact_secrets(message.content)
            logger.info("Note %s: %.200s", self._annotation.id, message.content.partition("\n")[0])
        await self._write_update(AnnotationUpdate(outcome.fields | {"progress": None}, message))

    async def _discard_change(self) -> str | None:
        """Revert this job's change, and delete its Undo record.

        If the revert fails, keep the record and return an explanation for the user.
        """
        annotation_id = self._annotation.id
        if self._applied_change:
            try:
                self._applied_change.revert_files()
            except (PatchConflictError, FileWriteError) as error:
                logger.warning("Note %s: cannot revert the change. %s", annotation_id, error)
                return f"My change is still in your files, because I could not revert it. {error}"
            self._applied_change = None
        change_id, self._change_id = self._change_id, None
        if change_id is None:
            return None

        def delete_record(transaction: Transaction) -> None:
            fields = delete_change(transaction, annotation_id, change_id)
            self._store.apply_update(transaction, annotation_id, AnnotationUpdate(fields))

        with suppress(Refused):  # the annotation may have been deleted
            await self._store.database.run_write(delete_record)
        return None

    async def _release_annotation(self) -> None:
        """Discard this job's change, and make the annotation pending unless it is closed."""
        annotation_id = self._annotation.id
        await self._discard_change()
        with suppress(Refused):
            status = decode(self._store.get_annotation(annotation_id))["status"]
            if self._is_acknowledged and status not in CLOSED_STATUSES:
                update = AnnotationUpdate({"status": "pending"})
                await self._store.update_annotation(annotation_id, update)

    async def _write_update(self, update: AnnotationUpdate) -> None:
        # The operation sets the flags, because it still runs if this coroutine is cancelled.
        def apply_update(transaction: Transaction) -> None:
            self._require_unchanged_annotation(transaction)
            self._store.apply_update(transaction, self._annotation.id, update, _LEASE_SECONDS)
            self._is_acknowledged = True
            self._is_resolved = update.fields.get("status") == "resolved"

        await self._store.database.run_write(apply_update)

    def _require_unchanged_annotation(self, transaction: Transaction | None = None) -> None:
        body = self._store.get_annotation(self._annotation.id, transaction)
        current = decode(body, type=Annotation)
        expected_status = "acknowledged" if self._is_acknowledged else "pending"
        has_new_instructions = _list_instructions(current) != _list_instructions(self._annotation)
        if current.status != expected_status or has_new_instructions:
            raise Refused(409, "The note has changed.")
