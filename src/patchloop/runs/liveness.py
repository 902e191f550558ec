"""Heartbeat timeouts, and detection of foreground runs whose process has died."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from patchloop.runs.database import build_now_expression, runs
from patchloop.runs.transitions import set_run_status
from patchloop.settings import Settings
from patchloop.workspace.locks import try_lock

HEARTBEAT_INTERVAL_SECONDS = 1.0
WORKER_TIMEOUT_SECONDS = 5.0
FOREGROUND_TIMEOUT_SECONDS = 30.0  # applies only to a process on another host


def get_host_key(settings: Settings) -> str:
    """Processes with the same key see the same lock files."""
    return f"{socket.gethostname()}:{settings.home}"


def get_owner_lock_path(settings: Settings, owner_id: str) -> Path:
    """A foreground process holds this lock while it executes a run."""
    return settings.home / "locks" / owner_id


@contextmanager
def try_temporary_lock(path: Path) -> Iterator[bool]:
    """`try_lock` that deletes the lock file afterwards. Not for a lock that others wait for."""
    with try_lock(path) as is_acquired:
        try:
            yield is_acquired
        finally:
            if is_acquired:
                path.unlink(missing_ok=True)


def interrupt_dead_runs(connection: sa.Connection, settings: Settings) -> None:
    """Mark each foreground run whose process has died as interrupted."""
    heartbeat_age = build_now_expression(connection) - runs.c.updated_at
    query = sa.select(runs.c.run_id, runs.c.owner, runs.c.place, heartbeat_age).where(
        runs.c.status == "running", runs.c.worker.is_(None)
    )
    for run_id, owner_id, host_key, age_seconds in connection.execute(query).all():
        if host_key == get_host_key(settings):
            with try_temporary_lock(get_owner_lock_path(settings, owner_id)) as is_acquired:
                is_dead = is_acquired
        else:
            is_dead = age_seconds > FOREGROUND_TIMEOUT_SECONDS
        if is_dead:
            has_same_owner = runs.c.owner == owner_id
            set_run_status(connection, run_id, "interrupted", "Its process died.", has_same_owner)
