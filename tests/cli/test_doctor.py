import json
import os
import socket

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def unreachable_server(monkeypatch):
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))  # without listen(), connections are refused
        port = reserved_socket.getsockname()[1]
        monkeypatch.setenv("PATCHLOOP_SERVER_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("PATCHLOOP_CHROMIUM", "no-such-browser")
        yield


def test_missing_model_is_reported_with_its_remedy(cli):
    process = cli("doctor")
    assert process.returncode == 1
    [line] = [line for line in process.stdout.splitlines() if line.startswith("missing")]
    assert "ANTHROPIC_API_KEY" in line


def test_failed_optional_check_exits_with_0(cli, model):
    process = cli("doctor", "--json")
    checks = {check["name"]: check["ok"] for check in json.loads(process.stdout)}
    assert (process.returncode, checks["model"], checks["annotation server"]) == (0, True, False)


def test_unreachable_database_exits_with_1_without_its_password(cli, model, monkeypatch):
    address = os.environ["PATCHLOOP_SERVER_URL"].removeprefix("http://")
    monkeypatch.setenv("PATCHLOOP_DATABASE_URL", f"postgresql://me:hunter2@{address}/runs")
    process = cli("doctor")
    [line] = [line for line in process.stdout.splitlines() if line.startswith("missing")]
    assert (process.returncode, "PATCHLOOP_DATABASE_URL" in line) == (1, True)
    assert "hunter2" not in line
