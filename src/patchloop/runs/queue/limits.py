"""Limits that apply across all workers. DBOS enforces the per-repository limit."""

import sqlalchemy as sa

from patchloop.runs.database import acquire_global_lock, build_today_expression, runs, spend
from patchloop.settings import Settings


def check_daily_budget(connection: sa.Connection, settings: Settings) -> str | None:
    """Return the reason to wait if `daily_budget_usd` is exhausted, and otherwise None."""
    if (budget_usd := settings.daily_budget_usd) is None:
        return None
    query = sa.select(spend.c.usd).where(spend.c.day == build_today_expression(connection))
    if round(connection.scalar(query) or 0, 8) < budget_usd:
        return None
    return f"The daily budget of ${budget_usd:g} is exhausted. Runs continue at 00:00 UTC."


def check_start_limits(connection: sa.Connection, settings: Settings, model: str) -> str | None:
    """Return the reason why no run on `model` may start now, or None if one may.

    Claim the run in the same transaction: its lock keeps concurrent claims within the limit.
    """
    if max_runs := settings.max_runs_per_model:
        acquire_global_lock(connection)
        query = sa.select(sa.func.count()).where(
            runs.c.status == "running", runs.c.worker.is_not(None), runs.c.model == model
        )
        if connection.execute(query).scalar_one() >= max_runs:
            return f"Waiting for {model}, which is at its limit of concurrent runs ({max_runs})."
    return check_daily_budget(connection, settings)
