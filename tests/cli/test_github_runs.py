"""The real commands against the fake GitHub server, with a scripted model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.github_events import build_label_event, build_review_event, build_signed_headers
from tests.support.github_server import TOKEN, github  # noqa: F401
from tests.support.polling import wait_until
from tests.support.repos import run_git
from tests.support.script import (
    APPROVE_REPLY,
    FIX_REPLY,
    PLAN_REPLY,
    WRITE_TEST_REPLY,
    make_tool_reply,
    merge_tool_replies,
)
from tests.support.server import run_server

pytestmark = pytest.mark.slow

BRANCH = "agent/issue-1-add-subtracts"
FIX_REPLIES = [PLAN_REPLY, merge_tool_replies(FIX_REPLY, WRITE_TEST_REPLY), "Done.", APPROVE_REPLY]
FOLLOW_UP_REPLIES = [
    PLAN_REPLY,
    make_tool_reply("edit", path="calc.py", old="a + b", new="sum([a, b])"),
    "Done.",
    APPROVE_REPLY,
]


@pytest.fixture
def repo(github):  # noqa: F811
    repo = github.add_repo("acme/calc", default_branch="trunk")
    repo.add_issue("add() subtracts", "Ask @octocat. This also fixes #9.")
    return repo


def parse_run_output(process, expected_exit_code):
    assert process.returncode == expected_exit_code, process.stderr
    return json.loads(process.stdout)


def test_issue_becomes_draft_pull_request_and_review_adds_a_commit(repo, model, cli, own_home):
    repo.push_commit(
        "trunk", {".github/pull_request_template.md": "## What changed\n\n- [ ] CLA\n"}
    )
    repo.add_comment(1, "It is in calc.py.")
    repo.private, initial_branches = True, repo.branches
    model.add(*FIX_REPLIES)
    run = parse_run_output(cli("run", f"{repo.url}/issues/1", "--create-pr", "--json"), 0)
    (pull,) = repo.pulls
    assert (run["pr_url"], run["branch"], pull["draft"]) == (pull["html_url"], BRANCH, True)
    assert repo.branches == initial_branches | {BRANCH: pull["head"]["sha"]}
    assert "It is in calc.py." in model.requests[0].last_text
    for part in ("## What changed", "- [ ] CLA", "test_add", "Tests run: 2.", "Fixes #1"):
        assert part in pull["body"]
    assert "@octocat" not in pull["body"] and "#9" not in pull["body"]
    assert repo.comments[1][1:] == []

    repo.add_review_comment(2, "Use sum() here.", "calc.py", 2)
    first_commit = repo.branches[BRANCH]
    model.add(*FOLLOW_UP_REPLIES)
    follow_up_run = parse_run_output(cli("run", pull["html_url"], "--create-pr", "--json"), 0)
    assert (follow_up_run["verdict"], follow_up_run["pr_url"]) == ("proven", pull["html_url"])
    assert "Use sum() here." in model.requests[4].last_text
    assert run_git(repo.path, "rev-parse", f"{BRANCH}^") == first_commit
    assert "sum([a, b])" in repo.read_file(BRANCH, "calc.py")
    files = [path for path in own_home.rglob("*") if path.is_file() and "caches" not in path.parts]
    assert not [path for path in files if TOKEN.encode() in path.read_bytes()]


def test_dry_run_is_published_once_despite_github_errors(github, repo, model, cli):  # noqa: F811
    model.add(*FIX_REPLIES)
    run = parse_run_output(cli("run", "--repo", "acme/calc", "--issue", 1, "--json"), 0)
    assert (run["pr_url"], list(repo.branches), github.count_calls("POST|PATCH")) == (
        None,
        ["trunk"],
        0,
    )
    resume_command = ("resume", "--run-id", run["run_id"], "--create-pr", "--json")
    github.inject_fault("POST .*/pulls", 429, headers={"Retry-After": "3600"})
    rate_limited = cli(*resume_command)
    assert rate_limited.returncode == 3 and "rate limit" in rate_limited.stderr
    assert "a + b" in Path(run["artifacts_dir"], "proposed.patch").read_text()
    repo.drafts = False
    assert "--allow-ready-pr" in cli(*resume_command).stderr
    assert (
        parse_run_output(cli(*resume_command, "--allow-ready-pr"), 0)["pr_url"]
        == repo.pulls[0]["html_url"]
    )
    assert cli(*resume_command).returncode == 2
    assert (len(repo.pulls), len(model.requests)) == (1, len(FIX_REPLIES))
    assert run_git(repo.path, "rev-list", "--count", f"trunk..{BRANCH}") == "1"


def test_unproven_run_is_published_only_when_allowed(repo, model, cli, monkeypatch):
    monkeypatch.setenv("PATCHLOOP_MAX_FIX_ITERATIONS", "0")
    model.add(PLAN_REPLY, FIX_REPLY, "Done.", APPROVE_REPLY)
    run = parse_run_output(cli("run", f"{repo.url}/issues/1", "--create-pr", "--json"), 1)
    assert (run["status"], list(repo.branches)) == ("unproven", ["trunk"])
    cli("resume", "--run-id", run["run_id"], "--create-pr", "--allow-unproven")
    assert repo.pulls[0]["title"].startswith("[unproven]")
    assert "Fixes #1" not in repo.pulls[0]["body"]


def test_already_fixed_issue_is_declined(repo, model, cli):
    repo.push_commit("trunk", {"news": "add() adds"}, "Make add() add (#1)")
    model.add(make_tool_reply("answer", summary="Done before", decline_reason="A commit fixed it."))
    run = parse_run_output(cli("run", f"{repo.url}/issues/1", "--create-pr", "--json"), 1)
    assert "Make add() add (#1)" in model.requests[0].last_text
    assert (run["status"], repo.pulls) == ("declined", [])
    assert "A commit fixed it." in Path(run["artifacts_dir"], "PR.md").read_text()


@pytest.mark.parametrize(
    ("issue_number", "options", "message"),
    [(2, [], "--force"), (9, [], "was not found"), (1, ["--create-pr"], "needs a token")],
    ids=["closed issue", "unknown issue", "no token"],
)
def test_usage_error_exits_before_any_model_call(
    repo, model, cli, monkeypatch, issue_number, options, message
):
    repo.add_issue("Done", state="closed")
    monkeypatch.delenv("GITHUB_TOKEN")
    process = cli("run", f"{repo.url}/issues/{issue_number}", *options)
    assert (process.returncode, model.requests) == (2, [])
    assert message in process.stderr


def test_worker_handles_label_and_review_webhooks(repo, model, monkeypatch):
    monkeypatch.setenv("PATCHLOOP_WEBHOOK_SECRET", "secret")
    monkeypatch.setenv("PATCHLOOP_ALLOWED_REPOS", "acme/calc")
    model.add(*FIX_REPLIES, *FOLLOW_UP_REPLIES)

    def send_webhook(name, payload):
        body = json.dumps(payload).encode()
        headers = build_signed_headers(name, body, "secret") | {"Host": "hooks.example.invalid"}
        response = server.http.post("/webhooks/github", content=body, headers=headers)
        assert response.status_code == 202, response.text

    def find_approval_comments(number):
        assert worker.poll() is None
        return [comment for comment in repo.comments[number] if "**approved**" in comment["body"]]

    worker = subprocess.Popen([sys.executable, "-m", "patchloop", "worker"])
    try:
        with run_server() as server:
            send_webhook(*build_label_event(repo, 1))
            assert wait_until(lambda: find_approval_comments(1), 200) == repo.comments[1]
            assert repo.pulls[0]["html_url"] in repo.comments[1][0]["body"]
            repo.add_review(2, "Use sum() here.")
            send_webhook(*build_review_event(repo, repo.pulls[0]))
            wait_until(lambda: find_approval_comments(2), 200)
    finally:
        worker.kill()
        worker.wait()
    assert "sum([a, b])" in repo.read_file(BRANCH, "calc.py")
    assert len(repo.pulls) == 1
