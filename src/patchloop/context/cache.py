"""The index cache: one SQLite file of immutable segments, shared by all repositories.

A segment is a set of key-value items that is written in one transaction and found by its labels.
In the stored schema, `shelves` is the segment table and `shelf` is a segment id.
"""

import asyncio
import itertools
import os
import sqlite3
import time
import zlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgspec

from patchloop.errors import Interruption, PatchloopError

FORMAT_VERSION = 1  # increment when any stored value changes, including tokenization
MAX_CACHE_BYTES = 1_000_000_000
MAX_IDLE_SECONDS = 30 * 86_400
_TOUCH_INTERVAL_SECONDS = 3600
_BUSY_TIMEOUT_SECONDS = 120
_MAX_SQL_PARAMETERS = 900
_CHECKSUM_BYTES = 4
_ROW_OVERHEAD_BYTES = 34
_SCHEMA = """
CREATE TABLE IF NOT EXISTS shelves(id INTEGER PRIMARY KEY, used INTEGER, bytes INTEGER);
CREATE TABLE IF NOT EXISTS labels(label BLOB, shelf INTEGER, PRIMARY KEY(label, shelf))
    WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS items(shelf INTEGER, key TEXT, value BLOB, PRIMARY KEY(shelf, key));
"""


class CorruptCacheError(Exception):
    """An item is missing, fails its checksum or cannot be decoded."""


class SegmentCache:
    """One thread owns the connection: call the synchronous methods through `run_in_thread`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._connection: sqlite3.Connection

    @classmethod
    async def run_with_recovery[T](
        cls, directory: Path, operation: Callable[[SegmentCache], Awaitable[T]]
    ) -> T:
        """Run `operation`. If the cache is corrupt, delete it and run `operation` once more."""
        path = directory / f"index-{FORMAT_VERSION}.sqlite"
        try:
            try:
                return await cls(path)._run_connected(operation)
            except (CorruptCacheError, sqlite3.DatabaseError, UnicodeDecodeError) as error:
                if _get_sqlite_code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL):
                    raise
                for suffix in ("", "-wal", "-shm"):
                    Path(f"{path}{suffix}").unlink(missing_ok=True)
                return await cls(path)._run_connected(operation)
        except (CorruptCacheError, sqlite3.DatabaseError, OSError) as error:
            if _get_sqlite_code(error) == sqlite3.SQLITE_FULL:
                raise Interruption(
                    f"The disk that holds {path} is full. Free some space."
                ) from error
            raise PatchloopError(
                f"Cannot use the index in {directory} ({error}). "
                "Delete it, or set PATCHLOOP_HOME to a writable directory."
            ) from error

    async def run_in_thread[*Args, T](self, function: Callable[[*Args], T], *args: *Args) -> T:
        return await asyncio.wrap_future(self._executor.submit(function, *args))

    def write_segment(self, labels: Iterable[str], items: Collection[tuple[str, bytes]]) -> int:
        """Store `items` as a segment that each of `labels` finds, and return its id."""
        segment = int.from_bytes(os.urandom(7))  # random, so an evicted id is never reused
        item_rows = ((segment, key, _compute_checksum(value) + value) for key, value in items)
        label_rows = sorted((os.fsencode(label), segment) for label in labels)
        byte_count = sum(len(key) * 2 + len(value) + _ROW_OVERHEAD_BYTES for key, value in items)
        with self._begin_write():
            self._evict_segments()
            self._connection.execute(
                "INSERT INTO shelves VALUES (?, ?, ?)", (segment, time.time(), byte_count)
            )
            self._connection.executemany("INSERT INTO items VALUES (?, ?, ?)", item_rows)
            self._connection.executemany("INSERT OR IGNORE INTO labels VALUES (?, ?)", label_rows)
        return segment

    def find_segments(self, labels: Iterable[str]) -> list[int]:
        """Return the ids of the segments that have any of `labels`."""
        statement = "SELECT DISTINCT shelf FROM labels WHERE label IN ({})"
        return sorted({row[0] for row in self._select_rows(statement, map(os.fsencode, labels))})

    def touch_segments(self, segments: Sequence[int]) -> bool:
        """Protect `segments` from eviction for an hour. Return False if one is already evicted."""
        rows = list(self._select_rows("SELECT id, used FROM shelves WHERE id IN ({})", segments))
        now = time.time()
        updates = [
            (now, segment)
            for segment, last_used in rows
            if last_used <= now - _TOUCH_INTERVAL_SECONDS
        ]
        if updates:
            with self._begin_write():
                self._connection.executemany("UPDATE shelves SET used = ? WHERE id = ?", updates)
        return len(rows) == len(set(segments))

    def list_keys(self, segment: int) -> list[str]:
        rows = self._connection.execute("SELECT key FROM items WHERE shelf = ?", [segment])
        return [key for (key,) in rows]

    def read_items(self, segment: int, keys: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        """Yield the key and value of each of `keys` that the segment has."""
        statement = f"SELECT key, value FROM items WHERE shelf = {segment:d} AND key IN ({{}})"
        for key, stored in self._select_rows(statement, keys):
            if not isinstance(stored, bytes):
                raise CorruptCacheError(key)
            checksum, value = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if _compute_checksum(value) != checksum:
                raise CorruptCacheError(key)
            yield key, value

    def load_item[T](self, segment: int, key: str, value_type: type[T]) -> T:
        """Decode a MessagePack item that must exist."""
        try:
            value = dict(self.read_items(segment, [key]))[key]
            return msgspec.msgpack.decode(value, type=value_type)
        except (KeyError, msgspec.DecodeError) as error:
            raise CorruptCacheError(key) from error

    async def _run_connected[T](self, operation: Callable[[SegmentCache], Awaitable[T]]) -> T:
        try:
            await self.run_in_thread(self._open_connection)
            return await operation(self)
        finally:
            self._executor.submit(lambda: self._connection.close())
            self._executor.shutdown(wait=False)

    def _open_connection(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._connection = sqlite3.connect(
            self._path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None
        )
        deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
        while True:
            try:
                self._connection.executescript(
                    f"PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; {_SCHEMA}"
                )
                return
            except sqlite3.OperationalError as error:
                # SQLite ignores the busy timeout when two connections enable WAL concurrently.
                if _get_sqlite_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _select_rows(self, statement: str, values: Iterable[object]) -> Iterator[sqlite3.Row]:
        """Run `statement` in batches, with `{}` replaced by placeholders for `values`."""
        for batch in itertools.batched(values, _MAX_SQL_PARAMETERS, strict=False):
            placeholders = ",".join("?" * len(batch))
            yield from self._connection.execute(statement.format(placeholders), batch).fetchall()

    @contextmanager
    def _begin_write(self) -> Iterator[None]:
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    def _evict_segments(self) -> None:
        """Delete idle segments, and the least recently used ones above `MAX_CACHE_BYTES`."""
        now = time.time()
        evicted = self._connection.execute(
            "SELECT id FROM (SELECT id, used, sum(bytes) OVER (ORDER BY used DESC) AS total"
            " FROM shelves) WHERE used < ? OR (used < ? AND total > ?)",
            (now - MAX_IDLE_SECONDS, now - 2 * _TOUCH_INTERVAL_SECONDS, MAX_CACHE_BYTES),
        ).fetchall()
        if evicted:
            self._connection.executemany("DELETE FROM items WHERE shelf = ?", evicted)
            self._connection.executemany("DELETE FROM shelves WHERE id = ?", evicted)
            self._connection.execute(
                "DELETE FROM labels WHERE shelf NOT IN (SELECT id FROM shelves)"
            )


def _compute_checksum(value: bytes) -> bytes:
    return zlib.crc32(value).to_bytes(_CHECKSUM_BYTES)


def _get_sqlite_code(error: Exception) -> int:
    """Return the primary result code, or 0 if `error` is not from SQLite."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
