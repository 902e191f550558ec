import os
import subprocess
import sys

import pytest
from hypothesis import settings as hypothesis_settings

from patchloop.settings import Settings
from tests.support.model_server import ModelServer

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

ISOLATED_VARIABLE_PREFIXES = (
    "PATCHLOOP_",
    "OPENAI_",
    "ANTHROPIC_",
    "OLLAMA_",
    "GITHUB_",
    "GH_",
    "OPENCODE_",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"Nothing may skip in CI: {report.longrepr}"
    return report


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """No test sees the developer's keys, settings or runs."""
    for name in list(os.environ):
        if name.startswith(ISOLATED_VARIABLE_PREFIXES):
            monkeypatch.delenv(name)
    user_directory = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("PATCHLOOP_HOME", str(user_directory / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(user_directory / "config"))
    monkeypatch.setenv("GH_CONFIG_DIR", str(user_directory / "gh"))
    monkeypatch.setenv("PATCHLOOP_LLM_RETRY_BASE_DELAY", "0.01")
    monkeypatch.chdir(user_directory)
    return user_directory / "home"


@pytest.fixture
def settings():
    return Settings.load()


@pytest.fixture
def model(monkeypatch):
    """A scripted model that this process and its children are set up to use."""
    with ModelServer() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789abcdef")
        monkeypatch.setenv("PATCHLOOP_MODEL", "openai/gpt-4o")
        yield server


@pytest.fixture
def cli():
    """Call the real command in a subprocess."""

    def run_cli(*args, **options):
        command = [sys.executable, "-m", "patchloop", *map(str, args)]
        process = subprocess.run(command, capture_output=True, text=True, **options)
        assert "Traceback" not in process.stderr, process.stderr
        return process

    return run_cli
