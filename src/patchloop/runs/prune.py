"""Find and delete old workspaces, caches and temporary directories.

A pruned run can still be resumed, because that requires only its journal.
"""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from patchloop.runs.database import SECONDS_PER_DAY, runs
from patchloop.runs.liveness import interrupt_dead_runs, try_temporary_lock
from patchloop.runs.store import RunStore
from patchloop.runs.temporary_directory import LOCK_FILE, list_temporary_directories
from patchloop.settings import Settings
from patchloop.workspace.locks import try_lock
from patchloop.workspace.snapshot import remove_path

# `RUN_ID` or `RUN_ID.OWNER_ID`. Other directories in PATCHLOOP_WORK_DIR belong to the user.
_WORKSPACE_NAME = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(\.[0-9a-f]{32})?")


@dataclass(frozen=True)
class PruneCandidate:
    directory: Path
    lock_paths: Sequence[Path]  # a process that uses the directory holds one of these locks
    is_cache: bool = False

    def delete_directory(self, *, dry_run: bool = False) -> bool:
        """Return False, and delete nothing, if the directory is in use."""
        acquire_lock = try_lock if self.is_cache else try_temporary_lock
        with ExitStack() as stack:
            if not all(stack.enter_context(acquire_lock(path)) for path in self.lock_paths):
                return False
            if dry_run:
                return True
            if self.is_cache:  # rename it first, so that a partly deleted cache is never used
                renamed_directory = self.directory.with_name(f"{self.directory.name}.old")
                remove_path(renamed_directory)
                remove_path(self.directory.rename(renamed_directory))
            else:
                remove_path(self.directory)
            return True


async def find_prune_candidates(store: RunStore, days: float) -> list[PruneCandidate]:
    """Return this host's workspaces and caches unused for `days`, and all temporary directories."""
    settings, cutoff = store.settings, time.time() - days * SECONDS_PER_DAY
    return [
        *await store.database.execute(_find_old_workspaces, settings, cutoff),
        *_find_old_caches(settings, cutoff),
        *(
            PruneCandidate(directory, [directory / LOCK_FILE])
            for directory in list_temporary_directories(settings)
        ),
    ]


def _find_old_workspaces(
    connection: sa.Connection, settings: Settings, cutoff: float
) -> list[PruneCandidate]:
    interrupt_dead_runs(connection, settings)
    query = sa.select(runs.c.run_id).where(runs.c.status != "running", runs.c.updated_at <= cutoff)
    return [
        PruneCandidate(directory, [directory.with_suffix(".lock")])
        for directory in sorted(settings.workspaces.glob("*/"))
        if (match := _WORKSPACE_NAME.fullmatch(directory.name))
        and connection.scalar(query.where(runs.c.run_id == match[1]))
    ]


def _find_old_caches(settings: Settings, cutoff: float) -> Iterator[PruneCandidate]:
    """Yield mirrors and installed dependencies. Each use updates the mtime of a lock file."""
    mirrors = {path: [path.with_suffix(".lock")] for path in settings.caches.glob("mirrors/*/")}
    environments = {path: list(path.glob("*.lock")) for path in settings.caches.glob("proof/*/")}
    for directory, lock_paths in sorted((mirrors | environments).items()):
        if directory.is_dir():
            paths = filter(Path.exists, [directory, *lock_paths])
            if max(path.stat().st_mtime for path in paths) <= cutoff:
                yield PruneCandidate(directory, lock_paths, is_cache=True)
