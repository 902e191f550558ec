"""Sessions and annotations. They are returned as stored JSON, so that listing parses nothing."""

import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.json import decode, encode

from patchloop.annotations.origins import get_host, get_page_key
from patchloop.annotations.schema import (
    SEVERITY_RANKS,
    Annotation,
    JsonObject,
    Refused,
    SessionRequest,
    validate_as,
)
from patchloop.annotations.store.database import (
    AnnotationDatabase,
    EventRecord,
    Transaction,
    format_timestamp,
    read_last_sequence,
)
from patchloop.annotations.store.lifecycle import AnnotationUpdate, compute_due_time, merge_update
from patchloop.annotations.store.listeners import ListenerRegistry

MAX_ANNOTATION_BYTES = 2 * 2**20
# An update without a message may exceed the limit by this much, so that the status of an
# annotation at the limit can still change.
_STATUS_UPDATE_BYTES = 1000
_PAGE_SIZE = 256
# A toolbar that uploads an annotation again may include these.
_IGNORED_FIELDS = {"updatedAt", "resolvedAt", "resolvedBy", "progress", "change", "_syncedTo"}
_NOTES_WITH_PAYLOAD = "notes JOIN events ON sequence = version"
_ORDER_COLUMNS = {
    "creation": "number",
    "priority": "rank, number",
    "timestamp": "timestamp, number",
}

type SortOrder = Literal["creation", "priority", "timestamp"]


@dataclass(frozen=True)
class SessionFilter:
    """Selects sessions. A field of None matches every session."""

    session_id: str | None = None
    project: str | None = None  # a project id or `host:port`


ALL_SESSIONS = SessionFilter()


class _AnnotationRow(NamedTuple):
    number: int
    payload: bytes
    session_id: str
    due_time: float | None


class AnnotationStore:
    """With a `project_directory`, the sessions of other project directories are hidden."""

    def __init__(
        self, directory: Path, *, project_directory: Path | None = None, lease_seconds: float = 300
    ) -> None:
        self.directory = directory
        self.project_directory = str(project_directory) if project_directory else None
        self.listeners = ListenerRegistry()
        self.database = AnnotationDatabase(directory / "store.db", self.listeners.publish_events)
        self.on_session_opened: Callable[[str, str], None] = lambda session_id, url: None
        self._lease_seconds = lease_seconds
        self._id_prefix = f"{self.database.store_id}-"

    # Sessions

    async def open_session(self, request: SessionRequest) -> bytes:
        page_key = get_page_key(request.url)

        def find_or_insert_session(transaction: Transaction) -> bytes:
            if request.reuse and (body := self._reuse_session(transaction, page_key, request)):
                return body
            return self._insert_session(transaction, page_key, request)

        body = await self.database.run_write(find_or_insert_session)
        self.on_session_opened(decode(body)["id"], request.url)
        return body

    def get_session(self, session_id: str) -> bytes:
        if body := self._find_session(SessionFilter(session_id)):
            return body
        raise Refused(
            404, f"No session has the `sessionId` {session_id[:80]!r}. List the sessions first."
        )

    def has_session(self, session_filter: SessionFilter) -> bool:
        return self._find_session(session_filter) is not None

    async def list_sessions(
        self, session_filter: SessionFilter, limit: int | None = None
    ) -> list[bytes]:
        condition, parameters = self._build_session_condition(session_filter)
        return await self.database.fetch_column(
            f"SELECT body FROM sessions WHERE {condition} ORDER BY rowid DESC LIMIT ?",
            [*parameters, -1 if limit is None else limit],
        )

    # Annotations

    async def create_annotation(self, session_id: str, fields: JsonObject) -> bytes:
        """Store a new annotation. If the session already has it, return the stored one."""
        self.get_session(session_id)
        if fields.get("id") is None:
            fields = fields | {"id": ""}
        annotation = validate_as(fields, Annotation)
        fields = {key: value for key, value in fields.items() if key not in _IGNORED_FIELDS}

        def insert_annotation(transaction: Transaction) -> bytes:
            if duplicate := self._find_duplicate(transaction, session_id, annotation):
                return duplicate
            number, rank = transaction.next_sequence, SEVERITY_RANKS[annotation.severity]
            transaction.connection.execute(
                "INSERT INTO notes VALUES (?, ?, ?, ?, ?, 'pending', ?, 0)",
                (number, number, session_id, annotation.timestamp, annotation.id or None, rank),
            )
            server_fields = {
                "id": f"{self._id_prefix}{number}",
                "sessionId": session_id,
                "status": "pending",
                "createdAt": transaction.timestamp,
            }
            body = encode(fields | server_fields)
            transaction.record_event("annotation.created", session_id, body)
            return body

        return await self.database.run_write(insert_annotation)

    def get_annotation(self, annotation_id: str, transaction: Transaction | None = None) -> bytes:
        """With `transaction`, the result includes its uncommitted writes."""
        connection = transaction.connection if transaction else self.database.reader
        return self._read_row(connection, annotation_id).payload

    async def update_annotation(self, annotation_id: str, update: AnnotationUpdate) -> bytes:
        return await self.database.run_write(
            lambda transaction: self.apply_update(transaction, annotation_id, update)
        )

    def apply_update(
        self,
        transaction: Transaction,
        annotation_id: str,
        update: AnnotationUpdate,
        lease_seconds: float | None = None,
    ) -> bytes:
        """Like `update_annotation`, as part of a larger operation."""
        row = self._read_row(transaction.connection, annotation_id)
        previous, message = decode(row.payload), update.message
        stored_message_ids = {stored.get("id") for stored in previous.get("thread") or ()}
        if message and message.id and message.id in stored_message_ids:
            return row.payload  # the client retried a request whose response was lost
        updated = merge_update(previous, update, transaction.start_time)
        rank = SEVERITY_RANKS[validate_as(updated, Annotation).severity]
        body = encode(updated)
        allowed_growth = 0 if message else _STATUS_UPDATE_BYTES
        if len(body) > max(MAX_ANNOTATION_BYTES, len(row.payload) + allowed_growth):
            raise Refused(
                413, f"The note would exceed {MAX_ANNOTATION_BYTES:,} bytes. Add a new note."
            )
        lease_expiry = transaction.start_time + (lease_seconds or self._lease_seconds)
        due_time = compute_due_time(previous, updated, row.due_time, lease_expiry)
        version = transaction.record_event("annotation.updated", row.session_id, body)
        transaction.connection.execute(
            "UPDATE notes SET version = ?, status = ?, rank = ?, due = ? WHERE number = ?",
            (version, updated["status"], rank, due_time, row.number),
        )
        if message:
            payload = encode(updated["thread"][-1] | {"annotationId": annotation_id})
            transaction.record_event("thread.message", row.session_id, payload)
        return body

    async def delete_annotation(self, annotation_id: str) -> None:
        def delete_rows(transaction: Transaction) -> None:
            row = self._read_row(transaction.connection, annotation_id)
            transaction.connection.execute("DELETE FROM notes WHERE number = ?", [row.number])
            transaction.connection.execute("DELETE FROM changes WHERE note = ?", [annotation_id])
            transaction.record_event("annotation.deleted", row.session_id, row.payload)

        await self.database.run_write(delete_rows)

    async def list_versions(
        self, session_filter: SessionFilter, *, pending_only: bool, order: SortOrder = "creation"
    ) -> list[int]:
        """Return a snapshot of the matching annotations, to be read by `read_annotation_pages`."""
        condition, parameters = self._build_row_condition(session_filter)
        if pending_only:
            condition += " AND status = 'pending'"
        query = f"SELECT version FROM notes WHERE {condition} ORDER BY {_ORDER_COLUMNS[order]}"
        return await self.database.fetch_column(query, parameters)

    def read_annotation_pages(self, versions: Sequence[int]) -> Iterator[list[bytes]]:
        query = "SELECT payload FROM json_each(?) CROSS JOIN events ON sequence = value"
        for page_versions in batched(versions, _PAGE_SIZE, strict=False):
            rows = self.database.reader.execute(query, [encode(page_versions).decode()])
            yield [payload for (payload,) in rows]

    async def list_annotations(
        self, session_filter: SessionFilter, *, pending_only: bool
    ) -> list[bytes]:
        """Return all matching annotations at once, oldest first."""
        versions = await self.list_versions(session_filter, pending_only=pending_only)
        return [body for page in self.read_annotation_pages(versions) for body in page]

    async def list_recent_annotations(self, limit: int = 50, offset: int = 0) -> list[Annotation]:
        condition, parameters = self._build_row_condition(ALL_SESSIONS)
        bodies = await self.database.fetch_column(
            f"""SELECT payload FROM {_NOTES_WITH_PAYLOAD} WHERE {condition}
                ORDER BY number DESC LIMIT ? OFFSET ?""",
            [*parameters, limit, offset],
        )
        return [decode(body, type=Annotation) for body in bodies]

    # Leases

    def has_claimable_annotation(self, session_filter: SessionFilter) -> bool:
        return bool(self._select_claimable(self.database.reader, session_filter, limit=1))

    async def claim_annotations(
        self, session_filter: SessionFilter, limit: int, lease_seconds: float | None = None
    ) -> list[bytes]:
        """Lease the most urgent pending annotations that have no active lease."""

        def lease_rows(transaction: Transaction) -> list[bytes]:
            rows = self._select_claimable(transaction.connection, session_filter, limit)
            lease_expiry = transaction.start_time + (lease_seconds or self._lease_seconds)
            transaction.connection.executemany(
                "UPDATE notes SET due = ? WHERE number = ?",
                [(lease_expiry, number) for number, _ in rows],
            )
            return [body for _, body in rows]

        return await self.database.run_write(lease_rows)

    async def renew_lease(self, annotation_id: str, lease_seconds: float) -> None:
        def extend_due_time(transaction: Transaction) -> None:
            transaction.connection.execute(
                "UPDATE notes SET due = ? WHERE number = ? AND status = 'acknowledged'",
                [transaction.start_time + lease_seconds, self._parse_number(annotation_id)],
            )

        await self.database.run_write(extend_due_time)

    async def requeue_expired_leases(self) -> None:
        """Make acknowledged annotations pending again if their lease has expired."""
        condition, parameters = self._build_row_condition(ALL_SESSIONS)
        query = (
            f"SELECT number FROM notes WHERE {condition} AND status = 'acknowledged' AND due <= ?"
        )

        def requeue_rows(transaction: Transaction) -> None:
            cursor = transaction.connection.execute(query, [*parameters, transaction.start_time])
            for (number,) in cursor.fetchall():
                update = AnnotationUpdate({"status": "pending"})
                self.apply_update(transaction, f"{self._id_prefix}{number}", update)

        if self.database.reader.execute(f"{query} LIMIT 1", [*parameters, time.time()]).fetchall():
            await self.database.run_write(requeue_rows)

    # Events

    def get_last_sequence(self) -> int:
        return read_last_sequence(self.database.reader)

    def read_event_pages(
        self, session_filter: SessionFilter, after_sequence: int, last_sequence: int
    ) -> Iterator[list[EventRecord]]:
        condition, parameters = self._build_row_condition(session_filter, table="events")
        query = f"SELECT * FROM events WHERE {condition} AND sequence > ? AND sequence <= ?"
        for page_start in range(after_sequence, last_sequence, _PAGE_SIZE):
            page_end = min(page_start + _PAGE_SIZE, last_sequence)
            rows = self.database.reader.execute(query, [*parameters, page_start, page_end])
            yield [EventRecord(*row) for row in rows]

    async def delete_events_before(self, unix_time: float) -> None:
        """Keep each annotation's latest event, and the last event so the sequence continues."""
        sequences = await self.database.fetch_column(
            """SELECT sequence FROM events WHERE at < ?
                AND sequence < (SELECT max(sequence) FROM events)
                AND sequence NOT IN (SELECT version FROM notes)""",
            [format_timestamp(unix_time)],
        )

        def delete_rows(transaction: Transaction) -> None:
            transaction.connection.executemany(
                "DELETE FROM events WHERE sequence = ?", ([sequence] for sequence in sequences)
            )

        if sequences:
            await self.database.run_write(delete_rows)

    # SQL

    def _find_session(self, session_filter: SessionFilter) -> bytes | None:
        condition, parameters = self._build_session_condition(session_filter)
        query = f"SELECT body FROM sessions WHERE {condition}"
        row = self.database.reader.execute(query, parameters).fetchone()
        return row[0] if row else None

    def _reuse_session(
        self, transaction: Transaction, page_key: str, request: SessionRequest
    ) -> bytes | None:
        """Return the page's first session. If it has no project directory, assign this one."""
        condition, parameters = self._build_session_condition(ALL_SESSIONS)
        rows = transaction.connection.execute(
            f"""UPDATE sessions SET folder = coalesce(folder, ?) WHERE rowid = (
                SELECT min(rowid) FROM sessions WHERE {condition} AND page = ? AND project IS ?)
                RETURNING body""",
            [self.project_directory, *parameters, page_key, request.project_id],
        ).fetchall()
        return rows[0][0] if rows else None

    def _insert_session(
        self, transaction: Transaction, page_key: str, request: SessionRequest
    ) -> bytes:
        session_id = os.urandom(8).hex()
        session = {
            "id": session_id,
            "url": request.url,
            "status": "active",
            "createdAt": transaction.timestamp,
        }
        if request.project_id:
            session["projectId"] = request.project_id
        body, host = encode(session), get_host(request.url)
        transaction.connection.execute(
            "INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?)",
            (session_id, self.project_directory, request.project_id, host, page_key, body),
        )
        transaction.record_event("session.created", session_id, body)
        return body

    def _parse_number(self, annotation_id: str) -> int:
        """Return the `notes.number` in an id, or 0 if this store did not issue the id."""
        match = re.fullmatch(f"{self._id_prefix}([1-9][0-9]{{0,16}})", annotation_id)
        return int(match[1]) if match else 0

    def _read_row(self, connection: sqlite3.Connection, annotation_id: str) -> _AnnotationRow:
        condition, parameters = self._build_row_condition(ALL_SESSIONS)
        query = f"""SELECT number, payload, notes.session, due FROM {_NOTES_WITH_PAYLOAD}
            WHERE {condition} AND number = ?"""
        number = self._parse_number(annotation_id)
        if row := connection.execute(query, [*parameters, number]).fetchone():
            return _AnnotationRow(*row)
        raise Refused(
            404, f"No note has the `annotationId` {annotation_id[:80]!r}. It may have been deleted."
        )

    def _find_duplicate(
        self, transaction: Transaction, session_id: str, annotation: Annotation
    ) -> bytes | None:
        """Match on the timestamp and on either the client's id or the id that this store issued."""
        keys = {"number": self._parse_number(annotation.id), "client_id": annotation.id}
        for column, key in keys.items():
            query = f"""SELECT payload FROM {_NOTES_WITH_PAYLOAD}
                WHERE notes.session = ? AND timestamp = ? AND {column} = ?"""
            parameters = [session_id, annotation.timestamp, key]
            if key and (row := transaction.connection.execute(query, parameters).fetchone()):
                return bytes(row[0])
        return None

    def _select_claimable(
        self, connection: sqlite3.Connection, session_filter: SessionFilter, limit: int
    ) -> list[tuple[int, bytes]]:
        condition, parameters = self._build_row_condition(session_filter)
        query = f"""SELECT number, payload FROM {_NOTES_WITH_PAYLOAD}
            WHERE {condition} AND status = 'pending' AND due <= ? ORDER BY rank, number LIMIT ?"""
        return connection.execute(query, [*parameters, time.time(), limit]).fetchall()

    def _build_session_condition(self, session_filter: SessionFilter) -> tuple[str, list[str]]:
        """Return an SQL condition on `sessions`, and its parameters."""
        candidates = {
            "(folder IS NULL OR folder = ?)": self.project_directory,
            "id = ?": session_filter.session_id,
            "? IN (project, host)": session_filter.project,
        }
        conditions = {sql: value for sql, value in candidates.items() if value is not None}
        return " AND ".join(conditions) or "1", list(conditions.values())

    def _build_row_condition(
        self, session_filter: SessionFilter, table: str = "notes"
    ) -> tuple[str, list[str]]:
        """Return an SQL condition on the `session` column of `table`, and its parameters."""
        condition, parameters = self._build_session_condition(session_filter)
        if not parameters:
            return condition, parameters
        # The unary `+` disables the session index, so SQLite scans in the requested order.
        column = f"{table}.session" if session_filter.session_id else f"+{table}.session"
        return f"{column} IN (SELECT id FROM sessions WHERE {condition})", parameters
