"""Updates to a run's row and timeline. Each function runs in its caller's transaction."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from patchloop.runs.database import build_now_expression, runs, timeline_entries
from patchloop.runs.record import RunStatus, TimelineKind

type NewTimelineEntry = tuple[float, TimelineKind, str]  # timestamp, kind, text


def update_run(
    connection: sa.Connection, run_id: str, *conditions: sa.ColumnElement[bool], **columns: Any
) -> bool:
    """Set `columns` if `conditions` hold, and return whether they did.

    An updated row stays locked until the transaction ends.
    """
    statement = (
        runs.update()
        .where(runs.c.run_id == run_id, *conditions)
        .values(updated_at=build_now_expression(connection), **columns)
    )
    return bool(connection.execute(statement).rowcount)


def set_run_status(
    connection: sa.Connection,
    run_id: str,
    status: RunStatus,
    reason: str,
    *conditions: sa.ColumnElement[bool],
    **columns: Any,
) -> bool:
    """Like `update_run`, but also revoke the previous lease and ticket, and log the change."""
    columns = {"owner": None, "ticket": None, "tool": "", **columns}
    if not update_run(connection, run_id, *conditions, status=status, reason=reason, **columns):
        return False
    timestamp = connection.execute(sa.select(build_now_expression(connection))).scalar_one()
    text = f"{status}: {reason}" if reason else status
    append_timeline_entries(connection, run_id, [(timestamp, "status", text)])
    return True


def append_timeline_entries(
    connection: sa.Connection, run_id: str, entries: Iterable[NewTimelineEntry]
) -> None:
    last_number = connection.scalar(
        sa.select(sa.func.max(timeline_entries.c.number)).where(timeline_entries.c.run_id == run_id)
    )
    rows = [
        {"run_id": run_id, "number": number, "at": timestamp, "kind": kind, "text": text}
        for number, (timestamp, kind, text) in enumerate(entries, (last_number or 0) + 1)
    ]
    connection.execute(timeline_entries.insert(), rows)
