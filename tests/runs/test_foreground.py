"""`patchloop run` and `patchloop resume`, as real processes."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.model_server import Reply
from tests.support.polling import wait_until
from tests.support.repos import CALC, make_repo, run_git, write_files
from tests.support.runs import (
    BLOCK_TIMEOUT_SECONDS,
    SHELL_FIX_REPLY,
    SHELL_PROJECT,
    WRITE_SHELL_TEST,
    StatelessModel,
)
from tests.support.script import (
    APPROVE_REPLY,
    FIX_REPLY,
    PLAN_REPLY,
    WRITE_TEST_REPLY,
    get_request_role,
    get_tool_results,
    make_tool_reply,
)

pytestmark = pytest.mark.slow

REQUIRED_JSON_FIELDS = {
    *("run_id", "status", "verdict", "artifacts_dir"),
    *("branch", "pr_url", "cost_usd", "tokens"),
}
PROOF_CACHE_PATTERN = "caches/proof/*"
RUN_ID_PATTERN = r"Run (\S+)\n"
CALL_COST_USD = 0.0035  # one scripted reply, at gpt-4o's price


@pytest.fixture
def run_args(repo):
    return ("run", "--repo", repo, "--task", "add() subtracts", "--json")


def parse_output(process, expected_exit_code):
    assert process.returncode == expected_exit_code, process.stderr
    return json.loads(process.stdout)


def read_artifact(run, name):
    return Path(run["artifacts_dir"], name).read_bytes()


def test_issue_file_becomes_a_proven_patch_and_the_checkout_is_unchanged(cli, model, tmp_path):
    model.default = StatelessModel(FIX_REPLY, WRITE_TEST_REPLY)
    repo = make_repo(tmp_path / "my calc é", CALC)
    write_files(repo, {"staged.txt": "staged", "pyproject.toml": None, "untracked.txt": "mine"})
    run_git(repo, "add", "staged.txt")
    initial_status = run_git(repo, "status", "--porcelain", "--branch")
    Path("issue.md").write_bytes("\ufeff\r\n# Café: add() subtracts\r\n\r\nIt should add.".encode())

    process = cli("run", "--repo", repo, "--issue-file", "issue.md", "--json")

    run = parse_output(process, 0)
    assert run.keys() >= REQUIRED_JSON_FIELDS
    assert (run["status"], run["verdict"], run["pr_url"]) == ("approved", "proven", None)
    assert (run["tokens"], run["cost_usd"]) == (5500, pytest.approx(5 * CALL_COST_USD))
    assert run["branch"] == "agent/task-cafe-add-subtracts"
    assert "Failed before, passing now" in process.stderr
    assert "2 files changed" in process.stderr
    assert run_git(repo, "status", "--porcelain", "--branch") == initial_status
    artifacts_directory = Path(run["artifacts_dir"])
    assert {path.name for path in artifacts_directory.rglob("*")} >= {
        *("run_meta.json", "plan.json", "proposed.patch", "test_result.json", "lint_result.json"),
        *("review.json", "proof.json", "PR.md", "run.log", "replies.json", "coder.json"),
    }
    assert json.loads(read_artifact(run, "run_meta.json")).items() >= run.items()
    numstat = run_git(repo, "apply", "--numstat", artifacts_directory / "proposed.patch")
    assert numstat.split() == ["1", "1", "calc.py", "5", "0", "tests/test_add.py"]


def test_finished_run_can_be_shown_and_listed_but_not_resumed(cli, stateless_model, run_args):
    run = parse_output(cli(*run_args), 0)

    assert parse_output(cli("show", run["run_id"][:8], "--json"), 0) == run
    assert parse_output(cli("runs", "--json"), 0) == [run]
    assert "edit calc.sh" in cli("show", run["run_id"]).stdout
    resume_process = cli("resume", "--run-id", run["run_id"])
    assert resume_process.returncode == 2
    assert "already finished" in resume_process.stderr


def test_running_run_cannot_be_resumed_or_pruned(
    cli, start_process, stateless_model, run_args, own_home
):
    stateless_model.blocked_step = "reviewer/0"
    env = {"TMPDIR": str(own_home.parent)}
    run_id = start_process(*run_args, env=env).wait_for_stderr(RUN_ID_PATTERN)[1]
    wait_until(lambda: stateless_model.blocked_count)

    resume_process = cli("resume", "--run-id", run_id)

    assert resume_process.returncode == 2
    assert "is running in another process" in resume_process.stderr
    assert list(own_home.glob(PROOF_CACHE_PATTERN))
    assert cli("prune", "--older-than", 0, env=os.environ | env).stdout == ""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["INT", "KILL"])
def test_run_stopped_by_a_signal_resumes_after_prune(
    cli, start_process, stateless_model, run_args, own_home, signal_number, monkeypatch, tmp_path
):
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    stateless_model.blocked_step = "reviewer/0"
    process = start_process(*run_args)
    run_id = process.wait_for_stderr(RUN_ID_PATTERN)[1]
    wait_until(lambda: stateless_model.blocked_count)

    process.send_signal(signal_number)

    exit_code = process.wait_for_exit()
    if signal_number == signal.SIGINT:
        assert exit_code == 3
        assert f"patchloop resume --run-id {run_id}" in process.stderr
    assert parse_output(cli("show", run_id, "--json"), 0)["status"] == "interrupted"
    assert len(list(temporary_directory.iterdir())) == (signal_number == signal.SIGKILL)
    assert cli("prune", "--older-than", 0).returncode == 0
    assert list(temporary_directory.iterdir()) == []
    assert [*own_home.glob("workspaces/*"), *own_home.glob(PROOF_CACHE_PATTERN)] == []
    stateless_model.unblock_requests()
    assert parse_output(cli("resume", "--run-id", run_id, "--json"), 0)["verdict"] == "proven"
    assert stateless_model.repeated_steps == ["reviewer/0"]


def test_cancel_stops_a_foreground_run(cli, start_process, stateless_model, run_args):
    stateless_model.blocked_step = "planner/0"
    process = start_process(*run_args)
    assert cli("cancel", process.wait_for_stderr(RUN_ID_PATTERN)[1]).returncode == 0
    assert process.wait_for_exit() == 3
    assert json.loads(process.stdout)["reason"] == "It was cancelled."


def test_budget_applies_across_resumes_until_it_is_raised(cli, stateless_model, run_args):
    process = cli(*run_args, "--budget-usd", 1.5 * CALL_COST_USD)
    run = parse_output(process, 1)
    assert "--budget-usd 0.02" in process.stderr
    assert (run["status"], run["tokens"]) == ("over_budget", 2200)
    resume_args = ("resume", "--run-id", run["run_id"], "--json")
    assert parse_output(cli(*resume_args), 1)["status"] == "over_budget"
    assert stateless_model.call_counts.total() == 2
    resumed_run = parse_output(cli(*resume_args, "--budget-usd", 1), 0)
    assert resumed_run["cost_usd"] == pytest.approx(5 * CALL_COST_USD)
    assert stateless_model.repeated_steps == []


def test_resume_uses_the_corrected_api_key_and_no_key_is_stored(
    cli, stateless_model, model, run_args, monkeypatch, own_home
):
    invalid_key, valid_key = os.environ["OPENAI_API_KEY"], "sk-right-0123456789abcdef"
    model.add(PLAN_REPLY, Reply(f"Incorrect API key provided: {invalid_key}", status=401))
    process = cli(*run_args)
    run = parse_output(process, 3)
    assert run["status"] == "interrupted"
    monkeypatch.setenv("OPENAI_API_KEY", valid_key)
    monkeypatch.setenv("PATCHLOOP_MODEL", "openai/some-local-model")

    resumed_run = parse_output(cli("resume", "--run-id", run["run_id"], "--json"), 0)

    assert (resumed_run["cost_usd"], resumed_run["tokens"]) == (None, 5500)
    assert model.requests[-1].headers["authorization"] == f"Bearer {valid_key}"
    assert "planner/0" not in (step for _, step in stateless_model.call_counts)
    stored_contents = [path.read_bytes() for path in own_home.rglob("*") if path.is_file()]
    for content in [*stored_contents, process.stderr.encode()]:
        assert invalid_key.encode() not in content
        assert valid_key.encode() not in content


@pytest.fixture
def recording_directory(cli, stateless_model, run_args, monkeypatch, tmp_path):
    """The moved artifacts of an approved run. Afterwards no model is configured."""
    run = parse_output(cli(*run_args), 0)
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "PATCHLOOP_MODEL"):
        monkeypatch.delenv(name)
    return Path(run["artifacts_dir"]).move(tmp_path / "moved")


def test_replay_reproduces_the_patch_without_a_model(cli, stateless_model, recording_directory):
    run = parse_output(cli("run", "--replay", recording_directory, "--json"), 0)

    assert (run["verdict"], run["cost_usd"]) == ("proven", 0)
    assert stateless_model.call_counts.total() == 5
    expected_patch = (recording_directory / "proposed.patch").read_bytes()
    assert read_artifact(run, "proposed.patch") == expected_patch


def test_replay_runs_the_proof_and_fails_if_it_diverges(cli, recording_directory, tmp_path):
    conflicting_test = {"tests/check_old.sh": 'test "$(sh calc.sh add 2 1)" = 1'}
    repo = make_repo(tmp_path / "other", SHELL_PROJECT | conflicting_test)

    run = parse_output(cli("run", "--replay", recording_directory, "--repo", repo, "--json"), 1)

    assert (run["status"], run["verdict"]) == ("failed", "broken")
    assert "diverged from the recorded run" in run["reason"]


def test_proof_options_survive_a_resume(cli, model, run_args):
    refactor = make_tool_reply("edit", path="calc.sh", old="2 * a", new="a * 2")
    add_unused_file = make_tool_reply("write", path="unused.sh", content="echo unused\n")
    model.add(PLAN_REPLY, refactor, add_unused_file, "Done.", APPROVE_REPLY)
    options = ("--change-type", "refactor", "--accept-uncovered", "unused.sh")
    run = parse_output(cli(*run_args, *options, "--budget-usd", CALL_COST_USD / 2), 1)
    assert run["status"] == "over_budget"

    run = parse_output(cli("resume", run["run_id"], "--budget-usd", 1, "--json"), 0)

    assert (run["status"], run["verdict"]) == ("approved", "preserved")
    assert b"Accepted by the user" in read_artifact(run, "PR.md")


def test_declined_issue_exits_1(cli, model, run_args):
    model.add(make_tool_reply("answer", summary="A question", decline_reason="It asks how to add."))
    run = parse_output(cli(*run_args), 1)
    assert (run["status"], run["verdict"]) == ("declined", None)
    assert read_artifact(run, "proposed.patch") == b""


def test_patch_file_skips_planning_and_coding(cli, model, run_args, repo):
    write_files(repo, {"calc.sh": SHELL_PROJECT["calc.sh"].replace("a - b", "a + b")})
    Path("fix.patch").write_text(run_git(repo, "diff") + "\n")
    model.add(APPROVE_REPLY)
    run = parse_output(cli(*run_args, "--patch-file", "fix.patch"), 1)
    assert (run["status"], run["verdict"], len(model.requests)) == ("unproven", "unproven", 1)


def test_finished_run_is_published_once_without_a_model(cli, stateless_model, github, monkeypatch):
    remote = github.add_repo("acme/calc", SHELL_PROJECT)
    run = parse_output(cli("run", remote.add_issue("add() subtracts")["html_url"], "--json"), 0)
    assert (run["branch"], remote.pulls) == ("agent/issue-1-add-subtracts", [])
    monkeypatch.delenv("PATCHLOOP_MODEL")
    monkeypatch.delenv("OPENAI_API_KEY")
    resume_args = ("resume", "--run-id", run["run_id"], "--json")
    github.inject_fault("POST .*/pulls", 429, headers={"Retry-After": "86400"})

    assert parse_output(cli(*resume_args, "--create-pr"), 3)["status"] == "interrupted"
    published_run = parse_output(cli(*resume_args), 0)

    assert [pull["html_url"] for pull in remote.pulls] == [published_run["pr_url"]]
    assert "a + b" in remote.read_file(published_run["branch"], "calc.sh")
    assert cli(*resume_args, "--create-pr").returncode == 2
    assert stateless_model.call_counts.total() == 5


@pytest.mark.parametrize(
    ("args", "env", "expected_error"),
    [
        ([], {"OPENAI_API_KEY": "", "OPENAI_BASE_URL": ""}, "OPENAI_API_KEY"),
        ([], {"PATCHLOOP_MODEL": "nobody/model"}, "Unknown model"),
        ([], {"PATCHLOOP_ALLOWED_REPOS": "acme/*"}, "PATCHLOOP_ALLOWED_REPOS"),
        (["--task", " \n"], {}, "empty"),
        (["--repo", "."], {}, "git init"),
        (["--base", "nowhere"], {}, "no commit `nowhere`"),
        (["--patch-file", "stale.patch"], {}, "does not apply"),
        (["--replay", "."], {}, "Cannot replay"),
    ],
)
def test_invalid_input_calls_no_model_and_stores_no_run(
    cli, model, run_args, store, own_home, args, env, expected_error
):
    Path("stale.patch").write_text("--- a/calc.sh\n+++ b/calc.sh\n@@ -1 +1 @@\n-gone\n+new\n")
    process = cli(*run_args, *args, env=os.environ | env)
    assert expected_error in parse_output(process, 2)["error"]
    assert expected_error in process.stderr.splitlines()[-1]
    assert model.requests == store.list_runs() == []
    assert [*own_home.glob("artifacts/*"), *own_home.glob("workspaces/*")] == []


def test_terminal_shows_live_progress_without_the_models_escape_sequences(
    model, stateless_model, repo
):
    model.add(PLAN_REPLY, make_tool_reply("read", path="[/bold]\x1b]0;title\x07"))
    stateless_model.blocked_step = "coder/1"
    parent_fd, child_fd = pty.openpty()
    command = [sys.executable, "-m", "patchloop", "run", "--repo", repo, "--task", "Add"]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), child_fd)
    with subprocess.Popen(command, env=env, **streams) as process:
        os.close(child_fd)
        output = b""
        while b"2,200 tokens, $0.0070" not in output:
            output += os.read(parent_fd, 65536)
        process.terminate()
        while b"patchloop resume" not in output:
            output += os.read(parent_fd, 65536)
    os.close(parent_fd)
    assert b"read [/bold] ]0;title" in output
    assert b"\x1b[?25h" in output  # the cursor is visible again


def test_parallel_coders_resume_regardless_of_completion_order(
    start_process, cli, model, run_args, store
):
    steps = [
        {"description": "Fix calc", "files": ["calc.sh"], "depends_on": []},
        {"description": "Test calc", "files": ["tests/check_add.sh"], "depends_on": []},
    ]
    coder_requests, first_coder_unblocked = [], threading.Event()

    def generate_reply(request):
        if get_request_role(request) == "planner":
            return make_tool_reply("answer", summary="Add", steps=steps)
        if get_request_role(request) == "reviewer":
            return APPROVE_REPLY
        is_first_coder = "this one: Fix calc" in str(request.messages)
        result_count = len(get_tool_results(request))
        coder_requests.append((is_first_coder, result_count))
        if not result_count:
            return SHELL_FIX_REPLY if is_first_coder else WRITE_SHELL_TEST
        if is_first_coder:
            first_coder_unblocked.wait(BLOCK_TIMEOUT_SECONDS)
        return Reply("Done.")

    model.default = generate_reply
    process = start_process(*run_args)
    run_id = process.wait_for_stderr(RUN_ID_PATTERN)[1]
    wait_until(lambda: len(coder_requests) == 4 and store.get_run(run_id).tokens == 4400)
    process.kill()
    first_coder_unblocked.set()

    assert parse_output(cli("resume", run_id, "--json"), 0)["verdict"] == "proven"
    assert coder_requests[4:] == [(True, 1)]
