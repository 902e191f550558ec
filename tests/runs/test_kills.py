"""A run that is killed and resumed repeatedly has the same result as an uninterrupted one."""

import json
import os
from pathlib import Path

import pytest

from tests.support.runs import MODEL_STEPS, SHELL_PROJECT

pytestmark = pytest.mark.slow

CRASH_RUNNER = Path(__file__).with_name("crash_runner.py")
KILL_LOG = Path("kills.log")
KILL_STRIDE = os.environ.get("KILL_STRIDE", "15")  # 1 kills at every side effect; it takes minutes


def assert_same_result(run, expected_run):
    for field in ("status", "verdict", "tokens", "cost_usd", "branch"):
        assert run[field] == expected_run[field]
    directory, expected_directory = Path(run["artifacts_dir"]), Path(expected_run["artifacts_dir"])
    for name in ("proposed.patch", "plan.json", "review.json", "PR.md"):
        assert (directory / name).read_bytes() == (expected_directory / name).read_bytes()
    assert read_proof_without_timings(directory) == read_proof_without_timings(expected_directory)
    assert list_relative_paths(directory) >= list_relative_paths(expected_directory)


def read_proof_without_timings(directory):
    return json.loads((directory / "proof.json").read_bytes()) | {"timings": None}


def list_relative_paths(directory):
    return {path.relative_to(directory) for path in directory.rglob("*")}


@pytest.fixture
def remote(github):
    remote = github.add_repo("acme/calc", SHELL_PROJECT)
    remote.add_issue("add() subtracts")
    return remote


@pytest.fixture
def run_with_kills(cli, start_process, stateless_model, remote, store, tmp_path):
    """Execute a run under `crash_runner.py`, compare it to an uninterrupted one, and return it."""
    run_args = ("run", f"{remote.url}/issues/1", "--json")
    other_home = {"PATCHLOOP_HOME": str(tmp_path)}
    expected_run = json.loads(cli(*run_args, env=os.environ | other_home).stdout)
    stateless_model.call_counts.clear()

    def run_with_kills(mode, *flags):
        env = {"TMPDIR": tmp_path}
        process = start_process(mode, *run_args, *flags, program=[CRASH_RUNNER], env=env)
        assert process.popen.wait() == 0, process.stderr
        run = json.loads(process.stdout)
        assert run["status"] == "approved"
        assert_same_result(run, expected_run)
        assert store.get_total_spend() == pytest.approx(expected_run["cost_usd"])
        return run

    return run_with_kills


def test_run_survives_a_kill_before_and_after_each_journal_entry(run_with_kills, stateless_model):
    run_with_kills("checkpoints")

    kill_log = KILL_LOG.read_text()
    assert all(f"after {key}" in kill_log for key in ("start", "coder/tool/2", "result"))
    # Each reply was lost once, by the kill before it was stored.
    assert stateless_model.repeated_steps == sorted(MODEL_STEPS)


def test_run_publishes_once_despite_kills_between_journal_entries(run_with_kills, remote):
    run = run_with_kills(KILL_STRIDE, "--create-pr")

    kill_log = KILL_LOG.read_text()
    assert all(point in kill_log for point in ("since coder/", "since result", "after POST"))
    assert [pull["html_url"] for pull in remote.pulls] == [run["pr_url"]]
    assert sorted(remote.branches) == [run["branch"], "main"]
    assert "a - b" in remote.read_file(f"{run['branch']}^", "calc.sh")  # the branch has one commit
