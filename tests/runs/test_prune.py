"""Which caches `prune` deletes. `test_foreground.py` covers workspaces and temporary files."""

import fcntl
import os
import time

import pytest

from patchloop.runs import RunStore
from patchloop.runs.database import SECONDS_PER_DAY
from patchloop.runs.prune import find_prune_candidates
from patchloop.workspace.repository import Repository, clone_repository


@pytest.fixture
def clone_from_url(repo, settings, tmp_path_factory):
    repository = Repository.parse_location(repo.as_uri(), settings)
    return lambda: clone_repository(repository, tmp_path_factory.mktemp("clone") / "repo", settings)


@pytest.fixture
async def old_mirror(clone_from_url, settings):
    await clone_from_url()
    [mirror] = settings.caches.glob("mirrors/*/")
    month_ago = time.time() - 30 * SECONDS_PER_DAY
    for path in (mirror, mirror.with_suffix(".lock")):
        os.utime(path, (month_ago, month_ago))
    return mirror


async def prune_directories(settings, *, dry_run=False):
    with RunStore(settings) as store:
        candidates = await find_prune_candidates(store, days=7)
    return [each.directory for each in candidates if each.delete_directory(dry_run=dry_run)]


async def test_dry_run_does_not_count_as_a_use(old_mirror, settings):
    assert await prune_directories(settings, dry_run=True) == [old_mirror]
    assert old_mirror.exists()
    assert await prune_directories(settings) == [old_mirror]
    assert not old_mirror.exists()


async def test_recently_used_mirror_is_kept(old_mirror, clone_from_url, settings):
    old_mtime = old_mirror.stat().st_mtime
    await clone_from_url()
    os.utime(old_mirror, (old_mtime, old_mtime))  # only the lock file records every use
    assert await prune_directories(settings) == []


async def test_mirror_locked_by_an_earlier_release_is_kept(old_mirror, settings):
    with old_mirror.with_suffix(".lock").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)  # earlier releases call flock directly
        assert await prune_directories(settings) == []
    assert old_mirror.exists()
