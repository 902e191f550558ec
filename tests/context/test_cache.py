import sqlite3
import sys
from contextlib import closing
from dataclasses import replace

import msgspec
import pytest

from patchloop.context import documents, locate
from patchloop.errors import PatchloopError
from tests.support.repos import commit_files, run_git, write_files

ISSUE = "The total of a cart leaves out tax"


@pytest.fixture
def parsed_paths(monkeypatch):
    """The paths that this process parses for the index."""
    paths, extract_outline = [], documents.extract_outline

    def record_path(path, content):
        paths.append(path)
        return extract_outline(path, content)

    monkeypatch.setattr(documents, "extract_outline", record_path)
    return paths


@pytest.fixture
def database_path(settings):
    return settings.caches / "index/index-1.sqlite"


@pytest.fixture
def empty_cache_settings(settings, tmp_path):
    return replace(settings, home=tmp_path / "other-home")


def execute_sql(database_path, statement):
    with closing(sqlite3.connect(database_path)) as connection, connection:
        return connection.execute(statement).fetchall()


async def test_indexing_writes_nothing_to_the_checkout(shop_repo):
    await locate(ISSUE, shop_repo)
    assert run_git(shop_repo, "status", "--porcelain", "--ignored") == ""


async def test_second_clone_parses_only_changed_files(shop_repo, tmp_path, parsed_paths):
    await locate(ISSUE, shop_repo)
    assert "shop/cart.py" in parsed_paths
    parsed_paths.clear()
    clone = tmp_path / "clone"
    run_git(tmp_path, "clone", "--quiet", shop_repo, clone)
    write_files(clone, {"shop/mail.py": "x = 1\n"})
    await locate(ISSUE, clone)
    commit_files(clone, {})
    await locate(ISSUE, clone)
    assert parsed_paths == ["shop/mail.py"]


@pytest.mark.slow
async def test_fragmented_cache_ranks_like_an_empty_one(shop_repo, empty_cache_settings):
    for index in range(16):
        commit_files(shop_repo, {f"shop/tax{index % 14}.py": "tax = 1\n" * index + "\n"}, "Fix tax")
        ranking = await locate(ISSUE, shop_repo)
    assert ranking == await locate(ISSUE, shop_repo, settings=empty_cache_settings)


@pytest.mark.slow
@pytest.mark.parametrize("can_start_workers", [True, False])
async def test_worker_processes_and_their_fallback_give_the_same_ranking(
    shop_repo, empty_cache_settings, parsed_paths, monkeypatch, can_start_workers
):
    write_files(shop_repo, {"pickle.py": "raise SystemExit('imported from the repository')\n"})
    expected = await locate(ISSUE, shop_repo)
    parsed_paths.clear()
    monkeypatch.chdir(shop_repo)
    monkeypatch.setattr(documents, "_MAX_BATCH_COST", 4000)
    if not can_start_workers:
        monkeypatch.setattr(sys, "executable", str(shop_repo / "absent-python"))
    assert await locate(ISSUE, shop_repo, settings=empty_cache_settings) == expected
    assert bool(parsed_paths) != can_start_workers


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: b"not a database" * 100, lambda data: data[:9000]],
    ids=["overwritten", "truncated"],
)
async def test_corrupt_database_file_is_rebuilt(shop_repo, database_path, corrupt_bytes):
    expected = await locate(ISSUE, shop_repo)
    database_path.write_bytes(corrupt_bytes(database_path.read_bytes()))
    assert await locate(ISSUE, shop_repo) == expected


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE items SET value = zeroblob(12) WHERE key = 'tax'",
        "DELETE FROM items",
        "DELETE FROM shelves",
        "ALTER TABLE items RENAME value TO other",
    ],
)
async def test_corrupt_table_is_rebuilt(shop_repo, database_path, statement):
    expected = await locate(ISSUE, shop_repo)
    execute_sql(database_path, statement)
    assert await locate(ISSUE, shop_repo) == expected


async def test_catalog_keeps_the_field_names_of_format_1(shop_repo, database_path):
    await locate(ISSUE, shop_repo)
    [(value,)] = execute_sql(database_path, "SELECT value FROM items WHERE key = 'catalogue'")
    catalog = msgspec.msgpack.decode(value[4:])
    assert " ".join(catalog) == (
        "paths blobs roles files by_path_term by_name by_subject commits fixes touched changes"
    )
    assert list(catalog["files"]) == ["numbers", "places", "lengths"]


async def test_idle_segments_are_evicted(shop_repo, database_path):
    await locate(ISSUE, shop_repo)
    execute_sql(database_path, "UPDATE shelves SET used = 0")
    commit_files(shop_repo, {"shop/new.py": "x = 1\n"})
    assert (await locate(ISSUE, shop_repo))[0].path == "shop/cart.py"
    assert execute_sql(database_path, "SELECT id FROM shelves WHERE used = 0") == []
    assert len(execute_sql(database_path, "SELECT * FROM items WHERE key = 'catalogue'")) == 1


async def test_unusable_home_raises_an_error_that_names_the_setting(shop_repo, settings):
    with pytest.raises(PatchloopError, match="PATCHLOOP_HOME"):
        await locate(ISSUE, shop_repo, settings=replace(settings, home=shop_repo / "README.md"))
