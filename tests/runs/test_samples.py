"""Data stored in format version 1. Every later release must read it, so never regenerate it."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from patchloop.settings import get_config_directory
from tests.support.repos import CALC, make_repo, write_files
from tests.support.runs import MODEL_STEPS, StatelessModel
from tests.support.script import FIX_REPLY, make_tool_reply

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sample_repository")]

SAMPLES = Path(__file__).with_name("samples")
SAMPLE_PROJECT = {
    "calc.py": CALC["calc.py"],
    ".patchloop.toml": 'test_command = "sh tests/run.sh"\n',
    "tests/run.sh": 'for test in tests/check_*.sh; do sh "$test" || exit; done\n',
    "tests/check_double.sh": "grep -q '2 . a' calc.py\n",
}
WRITE_SAMPLE_TEST = make_tool_reply(
    "write", path="tests/check_add.sh", content="grep -q 'a + b' calc.py\n"
)
# The samples' tests only read calc.py, which proves nothing, so this skill also executes it.
SAMPLE_SKILL = """---
test_command: python3 -B -c 'import calc; calc.add(1, 2)' && sh tests/run.sh
---
"""


@pytest.fixture
def stateless_model(model):
    model.default = StatelessModel(FIX_REPLY, WRITE_SAMPLE_TEST)
    return model.default


@pytest.fixture
def sample_repository(tmp_path, monkeypatch):
    """Recreate the samples' base commit, and redirect their repository URL to it."""
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_DATE", "2027-01-01T00:00:00Z")
    repo = make_repo(tmp_path / "calc", SAMPLE_PROJECT)
    write_files(get_config_directory(), {"skills/calc/SKILL.md": SAMPLE_SKILL})
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{repo}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "file:///samples/calc")
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")


def restore_database(home, dump_name):
    home.mkdir()
    with closing(sqlite3.connect(home / "runs.sqlite")) as connection:
        connection.executescript((SAMPLES / dump_name).read_text(encoding="utf-8"))


def test_interrupted_run_resumes_from_its_journal(cli, stateless_model, own_home):
    restore_database(own_home, "runs.sql")
    [run] = json.loads(cli("runs", "--json").stdout)

    process = cli("resume", run["run_id"], "--json")

    assert process.returncode == 0, process.stderr
    assert [step for _, step in stateless_model.call_counts] == ["coder/2", "reviewer/0"]


def test_queued_run_is_executed_by_a_worker(start_process, stateless_model, store, own_home):
    restore_database(own_home, "queued_run.sql")
    [run] = store.list_runs(status="queued")

    start_process("worker")

    assert store.wait_for_run(run.run_id).status == "approved"
    assert [step for _, step in stateless_model.call_counts] == MODEL_STEPS


def test_recorded_replies_can_be_replayed(cli):
    process = cli("run", "--replay", SAMPLES)
    assert process.returncode == 0, process.stderr
