import asyncio
import itertools
from functools import cached_property

import pytest

from patchloop.runs import RunStore
from patchloop.settings import Settings
from tests.support.github_server import github  # noqa: F401
from tests.support.polling import wait_until
from tests.support.postgres import PG_CTL, PostgresServer
from tests.support.repos import make_repo
from tests.support.runs import SHELL_PROJECT, BackgroundProcess, StatelessModel


@pytest.fixture(scope="session")
def postgres_server():
    if not PG_CTL:
        pytest.skip("Postgres is not installed. Run scripts/tools/postgres.")
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres(postgres_server, monkeypatch):
    monkeypatch.setenv("PATCHLOOP_DATABASE_URL", postgres_server.create_database())
    return postgres_server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def each_database(request):
    if request.param == "postgres":
        request.getfixturevalue("postgres")


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "calc", SHELL_PROJECT)


@pytest.fixture
def stateless_model(model):
    model.default = StatelessModel()
    yield model.default
    model.default.unblock_requests()


@pytest.fixture
def start_process(tmp_path):
    """Start `patchloop ARGS` in the background. It is killed when the test ends."""
    processes, counter = [], itertools.count()

    def start_process(*args, **options):
        processes.append(BackgroundProcess(tmp_path / f"process-{next(counter)}", *args, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()


class SyncRunStore:
    """A blocking `RunStore`. It loads the settings on first use, so a test can change them."""

    @cached_property
    def async_store(self):
        return RunStore(Settings.load())

    @property
    def database(self):
        return self.async_store.database

    def __getattr__(self, name):
        method = getattr(self.async_store, name)
        return lambda *args, **options: asyncio.run(method(*args, **options))

    def wait_for_run(self, run_id):
        """Return the run once it is no longer queued or running."""
        wait_until(lambda: not self.get_run(run_id).active)
        return self.get_run(run_id)


@pytest.fixture
def store():
    store = SyncRunStore()
    yield store
    if "async_store" in vars(store):
        store.database.close()
