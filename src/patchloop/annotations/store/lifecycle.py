"""Pure functions for an annotation's status transitions and for when a watcher may claim it."""

import os
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from patchloop.annotations.schema import JsonObject, Message, Refused
from patchloop.annotations.store.database import format_timestamp

MAX_THREAD_MESSAGES = 500
CLOSED_STATUSES = ("resolved", "dismissed")
_QUESTION_MARKS = "?\N{FULLWIDTH QUESTION MARK}\N{ARABIC QUESTION MARK}"


@dataclass(frozen=True)
class AnnotationUpdate:
    fields: JsonObject = field(default_factory=dict)  # a value of None removes the field
    message: Message | None = None  # appended to the thread


def build_closing_update(
    status: Literal["resolved", "dismissed"], explanation: str | None
) -> AnnotationUpdate:
    """Return the update with which an agent resolves or dismisses an annotation."""
    message = None
    if explanation:
        message = Message("agent", f"{status.capitalize()}: {explanation[:99_000]}")
    return AnnotationUpdate({"status": status, "resolvedBy": "agent"}, message)


def merge_update(annotation: JsonObject, update: AnnotationUpdate, now: float) -> JsonObject:
    """Return a copy of `annotation` with `update` applied at the Unix time `now`."""
    status = _compute_status(annotation["status"], update)
    timestamp = format_timestamp(now)
    fields = {**update.fields, "status": status, "updatedAt": timestamp}
    if status not in CLOSED_STATUSES:
        fields |= {"resolvedAt": None, "resolvedBy": None}
    elif status != annotation["status"]:
        fields |= {"resolvedAt": timestamp, "resolvedBy": fields.get("resolvedBy") or "agent"}
    if status != "acknowledged":
        fields["progress"] = None
    if update.message:
        thread = fields.get("thread") or annotation.get("thread") or []
        if len(thread) >= MAX_THREAD_MESSAGES:
            raise Refused(
                413, f"`thread` is at its limit of {MAX_THREAD_MESSAGES} messages. Add a new note."
            )
        fields["thread"] = [*thread, _complete_message(update.message, status, now)]
    merged = annotation | fields
    return {key: value for key, value in merged.items() if value is not None or key not in fields}


def is_awaiting_answer(annotation: JsonObject) -> bool:
    return bool(annotation.get("thread") and annotation["thread"][-1].get("question"))


def compute_due_time(
    previous: JsonObject, updated: JsonObject, due_time: float | None, lease_expiry: float
) -> float | None:
    """Return when a watcher may claim the annotation, or None if not before another update."""
    status, thread = updated["status"], updated.get("thread")
    has_new_human_message = (
        thread and thread != previous.get("thread") and thread[-1]["role"] == "human"
    )
    if status in CLOSED_STATUSES:
        return None
    if status == "pending" and (previous["status"] != "pending" or has_new_human_message):
        return 0
    if is_awaiting_answer(updated):
        return None
    return lease_expiry if status == "acknowledged" or due_time is None else due_time


def _compute_status(current_status: str, update: AnnotationUpdate) -> str:
    status: str | None = update.fields.get("status")
    if status is None:
        # A human message makes the annotation pending, even if it is closed.
        is_human_message = update.message and update.message.role == "human"
        return "pending" if is_human_message else current_status
    if (
        current_status in CLOSED_STATUSES
        and status != current_status
        and status in ("acknowledged", *CLOSED_STATUSES)
    ):
        raise Refused(
            409, f"`status` cannot change from {current_status} to {status}. Set it to pending."
        )
    return status


def _complete_message(message: Message, status: str, now: float) -> JsonObject:
    """Return `message` as JSON, with the `id`, `timestamp` and `question` that the server sets."""
    is_question = message.question
    if is_question is None:
        is_question = any(mark in message.content for mark in _QUESTION_MARKS)
    awaits_answer = is_question and message.role == "agent" and status not in CLOSED_STATUSES
    completed = msgspec.structs.replace(
        message,
        id=message.id or os.urandom(8).hex(),
        timestamp=int(now * 1000),
        question=awaits_answer or None,
    )
    return dict(msgspec.to_builtins(completed))
