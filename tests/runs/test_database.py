"""Opening the database, and translating its errors."""

import json
import math
import sqlite3
from contextlib import closing

import pytest

from patchloop.errors import Interruption, PatchloopError
from patchloop.runs import RunRequest, RunStore
from patchloop.runs.database import DatabaseUnavailable, acquire_global_lock, artifacts, write_blob
from patchloop.settings import Settings


def test_home_path_may_contain_url_syntax(store, monkeypatch, tmp_path):
    monkeypatch.setenv("PATCHLOOP_HOME", str(tmp_path / "é ?x=1 %41#"))
    assert store.submit_run(RunRequest(repo="acme/calc", issue=7)).status == "queued"
    assert [path.name for path in tmp_path.iterdir()] == ["é ?x=1 %41#"]


@pytest.mark.slow
def test_newer_format_version_is_rejected(cli, own_home):
    assert json.loads(cli("runs", "--json").stdout) == []
    with closing(sqlite3.connect(own_home / "runs.sqlite", autocommit=True)) as connection:
        connection.execute("UPDATE patchloop_meta SET format_version = 2")
    assert "newer patchloop" in cli("runs").stderr


@pytest.mark.slow
def test_corrupt_sqlite_file_is_reported_in_one_line(cli, own_home):
    own_home.mkdir()
    (own_home / "runs.sqlite").write_text("not a database\n" * 100)
    process = cli("runs")
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("retry_timeout", "expected_type"), [(120, Interruption), (math.inf, DatabaseUnavailable)]
)
def test_full_database_is_retryable_only_with_an_infinite_timeout(
    store, retry_timeout, expected_type
):
    def exceed_page_limit(connection):
        connection.exec_driver_sql("PRAGMA max_page_count = 1").close()
        write_blob(connection, artifacts, "run", "name", bytes(100_000))

    store.database.retry_timeout = retry_timeout
    with pytest.raises(Interruption, match="is full") as exc_info:
        store.database.execute_sync(exceed_page_limit)
    assert exc_info.type is expected_type


def test_locked_sqlite_database_is_retryable(store, own_home):
    def write_without_waiting(connection):
        connection.exec_driver_sql("PRAGMA busy_timeout = 0").close()
        acquire_global_lock(connection)

    store.list_runs()
    with closing(sqlite3.connect(own_home / "runs.sqlite")) as other_connection:
        other_connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(DatabaseUnavailable, match="locked"):
            store.database.execute_sync(write_without_waiting)


def test_unsupported_database_url_is_rejected():
    with pytest.raises(PatchloopError, match="not of the form") as exc_info:
        RunStore(Settings(database_url="mysql://me:hunter2@host/db"))
    assert "hunter2" not in str(exc_info.value)


@pytest.mark.slow
def test_login_failure_is_not_retryable_and_omits_the_password(store, postgres, monkeypatch):
    url = f"postgresql://nobody:hunter2@127.0.0.1:{postgres.port}/nothing"
    monkeypatch.setenv("PATCHLOOP_DATABASE_URL", url)
    with pytest.raises(PatchloopError, match="PATCHLOOP_DATABASE_URL") as exc_info:
        store.list_runs()
    assert "hunter2" not in str(exc_info.value)
    assert not isinstance(exc_info.value, Interruption)


@pytest.mark.slow
def test_missing_postgres_database_exits_2(postgres, cli, monkeypatch):
    monkeypatch.setenv("PATCHLOOP_DATABASE_URL", f"{postgres.create_database()}_misspelt")
    process = cli("runs")
    assert process.returncode == 2
    assert "does not exist" in process.stderr
