import shutil

import pytest

from patchloop.annotations.store.annotation_store import AnnotationStore
from tests.annotations.sites import StaticSite, make_static_repo, serve_directory
from tests.support.server import build_isolated_env, find_free_port, run_server


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """One server for many tests. Each test uses its own sessions."""
    home = tmp_path_factory.mktemp("shared-server")
    with run_server(env=build_isolated_env(home), cwd=home) as server:
        yield server


@pytest.fixture
async def store(tmp_path):
    store = AnnotationStore(tmp_path / "annotations")
    yield store
    await store.database.close()


@pytest.fixture
def site(tmp_path):
    server_port = find_free_port()
    repo = make_static_repo(tmp_path / "shop", server_port)
    request_hooks = []
    with serve_directory(repo, request_hooks) as url:
        yield StaticSite(repo, url, server_port, request_hooks)


@pytest.fixture(scope="module")
def chromium():
    """Module-scoped, because this thread can run no other event loop while Playwright is open."""
    from playwright.sync_api import expect, sync_playwright

    if not (executable := shutil.which("chromium")):
        pytest.skip("Run scripts/tools/chromium.")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=executable) as browser:
        expect.set_options(timeout=240_000)
        yield browser


@pytest.fixture
def page(chromium):
    with chromium.new_context(viewport={"width": 1000, "height": 700}) as context:
        context.set_default_timeout(240_000)
        page, uncaught_errors = context.new_page(), []
        page.on("pageerror", lambda error: uncaught_errors.append(error))
        yield page
        assert uncaught_errors == []
