"""The SQLite database, with group commit: concurrent writes share one synced transaction."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from patchloop.annotations.schema import Refused
from patchloop.errors import PatchloopError

SCHEMA_VERSION = 1

# An annotation's JSON is stored once, as the payload of its latest event. `notes.version` is
# that event's sequence number, and `notes.number` is the sequence number of its first event.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS identity AS SELECT lower(hex(randomblob(4))) AS tag;
CREATE TABLE IF NOT EXISTS sessions (
    id TEXT PRIMARY KEY, folder TEXT, project TEXT, host TEXT, page TEXT, body BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS pages ON sessions (page);
CREATE TABLE IF NOT EXISTS events (
    sequence INTEGER PRIMARY KEY, type TEXT, session TEXT, at TEXT, payload BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS notes (
    number INTEGER PRIMARY KEY, version INTEGER NOT NULL, session TEXT NOT NULL,
    timestamp INTEGER NOT NULL, client_id TEXT, status TEXT NOT NULL, rank INTEGER NOT NULL,
    due REAL,  -- when a watcher may claim it; NULL while it is closed or awaits an answer
    UNIQUE (session, timestamp, client_id));
CREATE INDEX IF NOT EXISTS pending ON notes (rank) WHERE status = 'pending';
CREATE INDEX IF NOT EXISTS held ON notes (due) WHERE status = 'acknowledged';
CREATE TABLE IF NOT EXISTS changes (id INTEGER PRIMARY KEY, note TEXT, edit BLOB NOT NULL);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


class EventRecord(NamedTuple):
    """A row of the `events` table. An event that is not stored has the `sequence` 0."""

    sequence: int
    type: str
    session_id: str
    timestamp: str
    payload: bytes


def format_timestamp(unix_time: float) -> str:
    """Format as ISO 8601 in UTC, like JavaScript's `toISOString`."""
    utc_time = datetime.fromtimestamp(unix_time, UTC)
    return utc_time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def read_last_sequence(connection: sqlite3.Connection) -> int:
    return connection.execute("SELECT max(sequence) FROM events").fetchone()[0] or 0


class Transaction:
    """An open write transaction, shared by the operations of one group commit."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        connection.execute("BEGIN IMMEDIATE")
        self.connection = connection
        self.start_time = time.time()
        self.timestamp = format_timestamp(self.start_time)
        self.events: list[EventRecord] = []
        self._base_sequence = read_last_sequence(connection)

    @property
    def next_sequence(self) -> int:
        return self._base_sequence + len(self.events) + 1

    def record_event(self, event_type: str, session_id: str, payload: bytes) -> int:
        """Insert an event and return its sequence number."""
        event = EventRecord(self.next_sequence, event_type, session_id, self.timestamp, payload)
        self.connection.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?)", event)
        self.events.append(event)
        return event.sequence

    @contextmanager
    def roll_back_if_refused(self) -> Iterator[None]:
        """Roll back only the block's writes if it raises `Refused`."""
        event_count = len(self.events)
        self.connection.execute("SAVEPOINT operation")
        try:
            yield
        except Refused:
            self.connection.execute("ROLLBACK TO operation")
            self.connection.execute("RELEASE operation")
            del self.events[event_count:]
            raise
        self.connection.execute("RELEASE operation")


type Operation[T] = Callable[[Transaction], T]


class AnnotationDatabase:
    """`on_commit` receives the events of each commit. `reader` sees only committed data."""

    def __init__(self, path: Path, on_commit: Callable[[Sequence[EventRecord]], None]) -> None:
        self.path = path
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        try:
            self.writer = self._open_connection()
            if self.writer.execute("PRAGMA user_version").fetchone()[0] > SCHEMA_VERSION:
                raise PatchloopError(f"{path} is from a newer patchloop. Upgrade to open it.")
            self.writer.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            self.writer.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise PatchloopError(f"Cannot open {path}: {error}. Move or delete it.") from error
        self.reader = self._open_connection()
        self.store_id: str = self.reader.execute("SELECT tag FROM identity").fetchone()[0]
        self._on_commit = on_commit
        self._queued_writes: list[tuple[Operation[Any], asyncio.Future[Any]]] = []
        self._commit_task: asyncio.Task[None] | None = None
        self._commit_executor = ThreadPoolExecutor(1, "annotations")

    async def run_write[T](self, operation: Operation[T]) -> T:
        """Run `operation` in the next transaction, and return its result after the commit.

        An operation that raises `Refused` has no effect. Cancelling the caller does not cancel
        the operation.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queued_writes.append((operation, future))
        if self._commit_task is None:
            self._commit_task = asyncio.create_task(self._commit_queued_writes())
        return await future

    async def wait_for_queued_writes(self) -> None:
        with suppress(Refused):
            await self.run_write(lambda transaction: None)

    async def fetch_column(self, query: str, parameters: Sequence[object]) -> list[Any]:
        """Return the first column of a possibly slow query, without blocking the event loop."""

        def run_query() -> list[Any]:
            with closing(self._open_connection()) as connection:
                return [row[0] for row in connection.execute(query, parameters)]

        return await asyncio.to_thread(run_query)

    async def close(self) -> None:
        if self._commit_task:
            await self._commit_task
        self._commit_executor.shutdown()
        self.reader.close()
        self.writer.close()

    def _open_connection(self) -> sqlite3.Connection:
        return sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)

    async def _commit_queued_writes(self) -> None:
        try:
            while self._queued_writes:
                batch, self._queued_writes = self._queued_writes, []
                results = await self._commit_operations([operation for operation, _ in batch])
                for (_, future), result in zip(batch, results, strict=True):
                    if future.cancelled():
                        continue
                    if isinstance(result, Refused):
                        future.set_exception(result)
                    else:
                        future.set_result(result)
        finally:
            self._commit_task = None

    async def _commit_operations(self, operations: Sequence[Operation[Any]]) -> list[Any]:
        """Return each operation's result or `Refused` error."""
        results = []
        try:
            transaction = Transaction(self.writer)
            for operation in operations:
                try:
                    with transaction.roll_back_if_refused():
                        results.append(operation(transaction))
                except Refused as error:
                    results.append(error)
            loop = asyncio.get_running_loop()
            await loop.run_in_executor(self._commit_executor, self.writer.commit)
        except Exception as error:
            self.writer.rollback()
            message = f"Cannot write {self.path}: {error}. Check the disk and retry the request."
            return [Refused(503, message) for _ in operations]
        self._on_commit(transaction.events)
        return results
