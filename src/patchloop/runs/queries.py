"""Queries for runs, their timelines and artifacts, totals and workers."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from datetime import date, timedelta
from typing import Any, Self

import msgspec
import sqlalchemy as sa

from patchloop.errors import PatchloopError
from patchloop.journal import JournalEntry
from patchloop.runs.database import (
    SECONDS_PER_DAY,
    RunDatabase,
    artifacts,
    build_day_expression,
    build_now_expression,
    build_today_expression,
    journal_entries,
    list_blob_names,
    read_blob,
    runs,
    spend,
    timeline_entries,
    workers,
)
from patchloop.runs.liveness import WORKER_TIMEOUT_SECONDS, interrupt_dead_runs
from patchloop.runs.record import (
    Run,
    RunRequest,
    RunStatus,
    TimelineEntry,
    is_reply_key,
    sanitize_line,
)
from patchloop.settings import Settings

REQUEST_KEY = "request"  # journal key of the `RunRequest`

_SELECT_RUNS = sa.select(*(runs.c[field.name] for field in fields(Run)))
_EPOCH = date(1970, 1, 1)


class UnknownRun(PatchloopError):
    """The id matches no run, or several."""


@dataclass(frozen=True)
class DailyTotals:
    """The totals of one UTC day."""

    date: date
    runs: dict[RunStatus, int]  # the number of runs created on that day, by current status
    cost_usd: float


@dataclass(frozen=True)
class WorkerState:
    name: str
    concurrency: int
    busy: int  # the number of runs that it is executing or waiting to start


class RunQueries:
    """Connects on first use. Every `run_id` parameter also accepts a unique prefix."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = RunDatabase(settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.database.close()

    async def get_run(self, run_id: str) -> Run:
        await self.database.execute(interrupt_dead_runs, self.settings)
        return await self._query_run(run_id, read_run)

    async def list_runs(
        self,
        *,
        status: RunStatus | None = None,
        repo: str | None = None,
        before: str | None = None,
        id_prefix: str = "",
        limit: int | None = 50,
    ) -> list[Run]:
        """Return runs, newest first. For the next page, pass the last run's id as `before`."""
        await self.database.execute(interrupt_dead_runs, self.settings)

        def read_page(connection: sa.Connection) -> list[Run]:
            conditions = []
            if status:
                conditions.append(runs.c.status == status)
            if repo:
                conditions.append(sa.func.lower(runs.c.repo) == sa.func.lower(sanitize_line(repo)))
            if id_prefix:
                prefix = sanitize_line(id_prefix)
                conditions.append(runs.c.run_id.startswith(prefix, autoescape=True))
            if before:
                before_id = resolve_run_id(connection, before)
                before_number = sa.select(runs.c.number).where(runs.c.run_id == before_id)
                conditions.append(runs.c.number < before_number.scalar_subquery())
            return _read_newest_runs(connection, limit, *conditions)

        return await self.database.execute(read_page)

    async def find_run(self, *, pr_url: str) -> Run | None:
        """Return the newest run that published to `pr_url`."""
        condition = runs.c.pr_url == sanitize_line(pr_url)
        return next(iter(await self.database.execute(_read_newest_runs, 1, condition)), None)

    async def get_request(self, run_id: str) -> RunRequest:
        return await self._query_run(run_id, read_request)

    async def get_timeline(self, run_id: str, *, after: int = 0) -> list[TimelineEntry]:
        """Return the entries whose `number` is greater than `after`, oldest first."""
        return await self._query_run(run_id, read_timeline, after)

    async def list_artifact_names(self, run_id: str) -> list[str]:
        """Return relative paths, such as `plan.json` and `conversations/planner.json`."""
        return await self._query_run(
            run_id, lambda connection, full_id: list_blob_names(connection, artifacts, full_id)
        )

    async def read_artifact(self, run_id: str, name: str) -> bytes | None:
        """Read the database's copy of an artifact, which is available on every host."""
        name = sanitize_line(name)
        return await self._query_run(
            run_id, lambda connection, full_id: read_blob(connection, artifacts, full_id, name)
        )

    async def suggest_budget(self, run_id: str) -> float | None:
        """Return twice the run's cost if it stopped at its dollar budget, and otherwise None."""
        return await self._query_run(run_id, _compute_suggested_budget)

    async def count_runs_by_status(self) -> dict[RunStatus, int]:
        await self.database.execute(interrupt_dead_runs, self.settings)
        query = sa.select(runs.c.status, sa.func.count()).group_by(runs.c.status)
        rows = await self.database.execute(lambda connection: connection.execute(query).all())
        return {row[0]: row[1] for row in rows}

    async def get_total_spend(self) -> float:
        query = sa.select(sa.func.sum(spend.c.usd))
        return await self.database.execute(lambda connection: connection.scalar(query)) or 0.0

    async def list_daily_totals(self, day_count: int = 30) -> list[DailyTotals]:
        """Return the last `day_count` days, oldest first, including days with no runs."""
        return await self.database.execute(_read_daily_totals, day_count)

    async def list_workers(self) -> Sequence[WorkerState]:
        """Return the workers whose heartbeat has not timed out."""
        return await self.database.execute(read_live_workers)

    async def _query_run[T, *Args](
        self, id_prefix: str, query: Callable[[sa.Connection, str, *Args], T], *args: *Args
    ) -> T:
        """Resolve `id_prefix`, and call `query(connection, run_id, *args)`."""
        return await self.database.execute(
            lambda connection: query(connection, resolve_run_id(connection, id_prefix), *args)
        )


def resolve_run_id(connection: sa.Connection, id_prefix: str) -> str:
    prefix = id_prefix.strip().lower()
    run_ids: Sequence[str] = ()
    if re.fullmatch(r"[0-9a-f-]{4,36}", prefix):
        is_full_id = len(prefix) == 36
        condition = runs.c.run_id == prefix if is_full_id else runs.c.run_id.startswith(prefix)
        run_ids = connection.scalars(sa.select(runs.c.run_id).where(condition).limit(2)).all()
    if len(run_ids) > 1:
        raise UnknownRun(f"Several run ids start with `{prefix}`. Use a longer prefix.")
    if not run_ids:
        raise UnknownRun(
            f"There is no run `{sanitize_line(prefix, 60)}`. `patchloop runs` lists them."
        )
    return run_ids[0]


def read_run(connection: sa.Connection, run_id: str) -> Run:
    return Run(**connection.execute(_SELECT_RUNS.where(runs.c.run_id == run_id)).one()._asdict())


def read_journal_entry(connection: sa.Connection, run_id: str, key: str) -> Any:
    """Return the decoded JSON value, or None if `key` is not in the journal."""
    return json.loads(read_blob(connection, journal_entries, run_id, key) or "null")


def read_request(connection: sa.Connection, run_id: str) -> RunRequest:
    return msgspec.convert(read_journal_entry(connection, run_id, REQUEST_KEY), RunRequest)


def read_replies(connection: sa.Connection, run_id: str) -> dict[str, JournalEntry]:
    """Return the model replies in the journal, by key."""
    keys = filter(is_reply_key, list_blob_names(connection, journal_entries, run_id))
    return {key: read_journal_entry(connection, run_id, key) for key in keys}


def read_timeline(connection: sa.Connection, run_id: str, after: int = 0) -> list[TimelineEntry]:
    columns = timeline_entries.c
    query = (
        sa.select(columns.number, columns.at, columns.kind, columns.text)
        .where(columns.run_id == run_id, columns.number > after)
        .order_by(columns.number)
    )
    return [TimelineEntry(*row) for row in connection.execute(query)]


def read_live_workers(connection: sa.Connection) -> list[WorkerState]:
    query = sa.select(workers.c.name, workers.c.concurrency, workers.c.busy)
    is_alive = workers.c.seen_at > build_now_expression(connection) - WORKER_TIMEOUT_SECONDS
    return [WorkerState(*row) for row in connection.execute(query.where(is_alive))]


def _compute_suggested_budget(connection: sa.Connection, run_id: str) -> float | None:
    # Unlike `cost_usd`, `priced_usd` is known even if one of the run's models has no price.
    query = sa.select(runs.c.priced_usd).where(
        runs.c.run_id == run_id, runs.c.status == "over_budget"
    )
    priced_usd: float | None = connection.scalar(query)
    budget_usd = read_request(connection, run_id).budget_usd or 0
    if priced_usd is None or round(budget_usd - priced_usd, 8) > 0:
        return None  # not over budget, or stopped by the token or step limit
    return math.ceil(200 * priced_usd) / 100


def _read_newest_runs(
    connection: sa.Connection, limit: int | None, *conditions: sa.ColumnElement[bool]
) -> list[Run]:
    query = _SELECT_RUNS.where(*conditions).order_by(runs.c.number.desc()).limit(limit)
    return [Run(**row._asdict()) for row in connection.execute(query)]


def _read_daily_totals(connection: sa.Connection, day_count: int) -> list[DailyTotals]:
    today = connection.execute(sa.select(build_today_expression(connection))).scalar_one()
    first_day = today - day_count + 1
    counts_by_day: dict[int, dict[RunStatus, int]] = {
        day: {} for day in range(first_day, today + 1)
    }
    group_columns = (build_day_expression(connection, runs.c.created_at), runs.c.status)
    count_query = (
        sa.select(*group_columns, sa.func.count())
        .where(runs.c.created_at >= first_day * SECONDS_PER_DAY)
        .group_by(*group_columns)
    )
    for day, status, run_count in connection.execute(count_query):
        if day in counts_by_day:
            counts_by_day[day][status] = run_count
    spend_rows = connection.execute(sa.select(spend).where(spend.c.day >= first_day))
    usd_by_day = {row.day: row.usd for row in spend_rows}
    return [
        DailyTotals(_EPOCH + timedelta(day), counts, usd_by_day.get(day, 0.0))
        for day, counts in counts_by_day.items()
    ]
