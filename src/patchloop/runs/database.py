"""The tables of runs, in SQLite or Postgres. DBOS stores the queue in the same database."""

import asyncio
import math
import re
import sqlite3
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Column, Double, Index, Integer, LargeBinary, Table, Text

from patchloop.errors import Interruption, PatchloopError
from patchloop.runs.record import FORMAT_VERSION
from patchloop.settings import Settings
from patchloop.workspace.locks import hold_lock

SECONDS_PER_DAY = 86_400
# Ends the transaction of a paused worker, whose row locks would block the takeover.
IDLE_TRANSACTION_TIMEOUT_SECONDS = 4
RETRY_INTERVAL_SECONDS = 0.5
# With the default TCP timeouts, a connection to an unreachable server blocks for hours.
_POSTGRES_OPTIONS = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 20_000}
_POSTGRES_DISK_FULL = "53100"  # SQLSTATE codes
_POSTGRES_INSUFFICIENT_PRIVILEGE = "42501"
# libpq reports no SQLSTATE for a failed connection, so only the message distinguishes a
# configuration error, which must not be retried, from an outage.
_POSTGRES_CONFIGURATION_ERROR = re.compile(
    r"does not exist|authentication failed|no password|no pg_hba.conf|permission denied"
)

_schema = sa.MetaData()
meta = Table("patchloop_meta", _schema, Column("format_version", Integer))
runs = Table(
    "patchloop_runs",
    _schema,
    Column("number", Integer, primary_key=True),  # submission order
    Column("run_id", Text, nullable=False, unique=True),
    *(Column(name, Text, nullable=False) for name in ("status", "repo", "artifacts_dir")),
    *(Column(name, Text, default="") for name in ("title", "reason", "stage", "tool", "model")),
    *(Column(name, Text) for name in ("verdict", "branch", "pr_url", "url", "worker")),
    Column("issue", Integer),
    Column("cost_usd", Double, default=0.0),
    Column("priced_usd", Double, default=0.0),  # cost of the priced calls; included in `spend`
    Column("tokens", sa.BigInteger, default=0),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("subject", Text, index=True),  # deduplication key: a hash of repository and task
    Column("ticket", Text),  # id of the only DBOS workflow that may start the run
    Column("owner", Text),  # `owner_id` of the only lease that may write to the run
    Column("place", Text),  # host key of the lease's process
    Column("takeovers", Integer, default=0),
    Index("patchloop_runs_by_status", "status", "number"),
    Index("patchloop_runs_by_repo", sa.text("lower(repo)"), "number"),
    Index("patchloop_runs_by_time", "created_at", "status"),
    Index("patchloop_runs_by_pr", "pr_url"),
)


def _define_blob_table(name: str) -> Table:
    key_columns = (Column(key, Text, primary_key=True) for key in ("run_id", "name"))
    return Table(name, _schema, *key_columns, Column("content", LargeBinary, nullable=False))


journal_entries = _define_blob_table("patchloop_entries")
artifacts = _define_blob_table("patchloop_artifacts")
timeline_entries = Table(
    "patchloop_moments",
    _schema,
    Column("run_id", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("at", Double),
    Column("kind", Text),
    Column("text", Text),
)
deliveries = Table(  # idempotency keys of submissions, such as webhook delivery ids
    "patchloop_deliveries", _schema, Column("key", Text, primary_key=True), Column("run_id", Text)
)
spend = Table(
    "patchloop_spend",
    _schema,
    Column("day", Integer, primary_key=True, autoincrement=False),  # days since the epoch, in UTC
    Column("usd", Double),
)
workers = Table(
    "patchloop_workers",
    _schema,
    Column("name", Text, primary_key=True),
    Column("seen_at", Double),
    Column("concurrency", Integer),
    Column("busy", Integer),
)


class DatabaseUnavailable(Interruption):
    """A transient database error. The transaction can be retried."""


class RunDatabase:
    """Executes transactions. Each `action` is called as `action(connection, *args)`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.retry_timeout = 120.0  # seconds, for `execute_with_retry`
        self.url = _build_database_url(settings)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        host = "" if self.is_sqlite else f"{self.url.host or 'localhost'}/"
        self.name = f"{host}{self.url.database or ''}"  # for messages, so without the password
        self.engine = sa.create_engine(
            self.url,
            connect_args={"timeout": 30} if self.is_sqlite else _POSTGRES_OPTIONS,
            pool_pre_ping=not self.is_sqlite,
            hide_parameters=True,
        )
        if not self.is_sqlite:
            sa.event.listen(self.engine, "connect", _set_idle_transaction_timeout)
        # A dedicated pool, so that slow jobs in the default executor cannot delay a heartbeat.
        self._executor = ThreadPoolExecutor(4, "patchloop-database")
        self._initialization_lock = threading.Lock()
        self._is_initialized = False

    async def execute[T, *Args](
        self, action: Callable[[sa.Connection, *Args], T], *args: *Args
    ) -> T:
        """Call `action` in one transaction, in a thread."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._executor, lambda: self.execute_sync(action, *args))

    async def execute_with_retry[T, *Args](
        self, action: Callable[[sa.Connection, *Args], T], *args: *Args
    ) -> T:
        """Retry `execute` for up to `retry_timeout` seconds. `action` must be idempotent."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.retry_timeout
        while True:
            try:
                return await self.execute(action, *args)
            except DatabaseUnavailable:
                if loop.time() > deadline:
                    self.retry_timeout = 0  # the caller's clean-up must not wait a second time
                    raise
                await asyncio.sleep(RETRY_INTERVAL_SECONDS)

    def execute_sync[T, *Args](
        self, action: Callable[[sa.Connection, *Args], T], *args: *Args
    ) -> T:
        with self.ensure_ready(), self.engine.begin() as connection:
            return action(connection, *args)

    @contextmanager
    def ensure_ready(self) -> Iterator[None]:
        """Create the tables if needed, and translate driver errors to `PatchloopError`."""
        try:
            self._initialize_once()
            yield
        except sa.exc.DBAPIError as error:
            raise self._translate_error(error) from error

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        self.engine.dispose()

    def _initialize_once(self) -> None:
        with self._initialization_lock:
            if self._is_initialized:
                return
            if self.is_sqlite:
                with hold_lock(self.settings.home / "runs.lock"):
                    self._create_schema("PRAGMA journal_mode=WAL")
            else:
                self._create_schema("SELECT pg_advisory_xact_lock(hashtext('patchloop'))")
            self._is_initialized = True

    def _create_schema(self, first_statement: str) -> None:
        with self.engine.begin() as connection:
            connection.exec_driver_sql(first_statement).close()
            has_schema = sa.inspect(connection).has_table(meta.name)
            format_version = connection.scalar(sa.select(meta)) if has_schema else None
            if format_version is None:
                if self.is_sqlite:  # otherwise sqlite3 commits each CREATE TABLE separately
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                _schema.create_all(connection)
                connection.execute(meta.insert().values(format_version=FORMAT_VERSION))
            elif format_version > FORMAT_VERSION:
                raise PatchloopError(
                    f"A newer patchloop wrote {self.name}: its format version is {format_version}, "
                    f"and this release reads {FORMAT_VERSION}. Upgrade patchloop."
                )

    def _translate_error(self, error: sa.exc.DBAPIError) -> PatchloopError:
        cause = str(error.orig).strip().partition("\n")[0]
        problem = f"Cannot use the database {self.name} ({cause})."
        # The low byte of an extended SQLite result code is the primary code.
        sqlite_code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
        sqlstate = getattr(error.orig, "sqlstate", None)
        if sqlite_code == sqlite3.SQLITE_FULL or sqlstate == _POSTGRES_DISK_FULL:
            # With an infinite `retry_timeout`, a full disk is retryable.
            error_type = DatabaseUnavailable if math.isinf(self.retry_timeout) else Interruption
            return error_type(f"The disk that holds {self.name} is full. Free some space.")
        if sqlite_code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            return DatabaseUnavailable(f"{problem} Try again.")
        if self.is_sqlite:
            remedy = "Check that file and its disk, or set PATCHLOOP_HOME to another directory."
            return PatchloopError(f"{problem} {remedy}")
        if sqlstate == _POSTGRES_INSUFFICIENT_PRIVILEGE:
            return PatchloopError(f"{problem} Make patchloop's role its owner.")
        message = f"{problem} Check the server and PATCHLOOP_DATABASE_URL."
        is_outage = error.connection_invalidated or isinstance(error, sa.exc.OperationalError)
        if is_outage and not _POSTGRES_CONFIGURATION_ERROR.search(cause):
            return DatabaseUnavailable(message)
        return PatchloopError(message)


def build_now_expression(connection: sa.Connection) -> sa.ColumnElement[float]:
    """Seconds since the epoch on the database's clock, which is the same for all hosts."""
    if connection.dialect.name == "sqlite":
        return sa.literal_column(f"((julianday('now') - 2440587.5) * {SECONDS_PER_DAY})", Double)
    return sa.literal_column("date_part('epoch', clock_timestamp())", Double)


def build_day_expression(
    connection: sa.Connection, timestamp: sa.ColumnElement[float]
) -> sa.ColumnElement[int]:
    """Convert `timestamp` to whole days since the epoch."""
    days = timestamp / sa.literal_column(f"{SECONDS_PER_DAY}.0", Double)
    return sa.cast(days if connection.dialect.name == "sqlite" else sa.func.floor(days), Integer)


def build_today_expression(connection: sa.Connection) -> sa.ColumnElement[int]:
    return build_day_expression(connection, build_now_expression(connection))


def acquire_global_lock(connection: sa.Connection) -> None:
    """Block other callers until this transaction ends, by locking the only row of `meta`."""
    connection.execute(meta.update().values(format_version=meta.c.format_version))


def upsert_row(
    connection: sa.Connection, table: Table, row: dict[str, Any], **on_conflict: Any
) -> None:
    """Insert `row`. If its key exists, set the columns in `on_conflict`, or by default all."""
    insert = getattr(sa.dialects, connection.dialect.name).insert(table).values(row)
    changes = on_conflict or {name: insert.excluded[name] for name in row}
    connection.execute(insert.on_conflict_do_update(index_elements=table.primary_key, set_=changes))


def read_blob(connection: sa.Connection, table: Table, run_id: str, name: str) -> bytes | None:
    query = sa.select(table.c.content).where(table.c.run_id == run_id, table.c.name == name)
    content: bytes | None = connection.scalar(query)
    return content


def write_blob(
    connection: sa.Connection, table: Table, run_id: str, name: str, content: bytes
) -> None:
    upsert_row(connection, table, {"run_id": run_id, "name": name, "content": content})


def list_blob_names(connection: sa.Connection, table: Table, run_id: str) -> list[str]:
    return sorted(connection.scalars(sa.select(table.c.name).where(table.c.run_id == run_id)))


def _build_database_url(settings: Settings) -> sa.URL:
    if not settings.database_url:
        return sa.URL.create("sqlite", database=str(settings.home / "runs.sqlite"))
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(settings.database_url)
        if url.get_backend_name() in ("postgres", "postgresql"):
            return url.set(drivername="postgresql+psycopg")
    raise PatchloopError(
        "PATCHLOOP_DATABASE_URL is not of the form postgresql://user:password@host/database. "
        "Correct it, or unset it to use SQLite."
    )


def _set_idle_transaction_timeout(connection: Any, _connection_record: object) -> None:
    timeout = f"{IDLE_TRANSACTION_TIMEOUT_SECONDS}s"
    connection.execute(f"SET idle_in_transaction_session_timeout = '{timeout}'")
    connection.commit()
