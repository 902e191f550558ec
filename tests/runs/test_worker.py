"""Real worker processes. With Postgres, a separate PATCHLOOP_HOME simulates a separate host."""

import itertools
import json
import os
import signal
from pathlib import Path

import pytest

from patchloop.runs import RunRequest
from patchloop.runs.database import acquire_global_lock
from tests.support.model_server import Reply
from tests.support.polling import wait_until
from tests.support.repos import make_repo
from tests.support.runs import SHELL_PROJECT

pytestmark = pytest.mark.slow


@pytest.fixture
def start_worker(start_process, tmp_path, stateless_model):
    host_counter = itertools.count()

    def start_worker(*args, separate_home=False, **settings):
        env = {f"PATCHLOOP_{name.upper()}": value for name, value in settings.items()}
        if separate_home:
            env["PATCHLOOP_HOME"] = tmp_path / f"host-{next(host_counter)}"
        process = start_process("worker", "--json", *args, env=env)
        process.name = process.wait_for_stderr(r"Worker (\S+) is ready")[1]
        return process

    return start_worker


@pytest.fixture
def submit_task(store, repo):
    def submit_task(name, repo=repo):
        return store.submit_run(RunRequest(repo=str(repo), text=f"task-{name}")).run_id

    return submit_task


def pause_worker(worker, store):
    """Hold SQLite's only write lock meanwhile, so that the worker is not paused holding it."""

    def pause_under_lock(connection):
        acquire_global_lock(connection)
        worker.send_signal(signal.SIGSTOP)
        os.waitpid(worker.popen.pid, os.WUNTRACED)

    store.database.execute_sync(pause_under_lock)


def list_write_requests(github):
    return [call for call in github.calls if call.method != "GET"]


def test_labelled_issues_become_pull_requests_on_sqlite(cli, start_worker, github, store):
    remote = github.add_repo("acme/calc", SHELL_PROJECT)
    for name, labels in [("a", ["fix me"]), ("b", []), ("c", ["fix me"])]:
        remote.add_issue(f"task-{name}", labels=labels)
    submit_args = ("submit", "--repo", "acme/calc", "--create-pr", "--json")
    submission = cli(*submit_args, "--label", "fix me")
    queued_runs = json.loads(submission.stdout)
    assert [(run["issue"], run["status"]) for run in queued_runs] == [(1, "queued"), (3, "queued")]
    assert "No worker is running" in submission.stderr
    assert json.loads(cli(*submit_args, "--issue", 3).stdout) == queued_runs[1]
    missing_issue_run = store.submit_run(RunRequest(repo="acme/calc", issue=99))

    worker = start_worker()

    pr_urls = {store.wait_for_run(run["run_id"]).pr_url for run in queued_runs}
    assert pr_urls == {pull["html_url"] for pull in remote.pulls}
    assert len(pr_urls) == 2
    assert "not found" in store.wait_for_run(missing_issue_run.run_id).reason
    worker.send_signal(signal.SIGTERM)
    assert worker.wait_for_exit() == 0
    log_records = [json.loads(line) for line in worker.stderr.splitlines()]
    approved_records = [record for record in log_records if record.get("status") == "approved"]
    assert {record["pr_url"] for record in approved_records} == pr_urls


def test_another_host_takes_over_from_a_killed_worker(
    postgres, start_worker, stateless_model, submit_task, store, cli, tmp_path
):
    stateless_model.blocked_step = "coder/2"
    first_worker = start_worker(separate_home=True)
    run_id = submit_task("a")
    wait_until(lambda: stateless_model.blocked_count)
    second_worker = start_worker(separate_home=True)

    first_worker.kill()
    stateless_model.unblock_requests()

    run = store.wait_for_run(run_id)
    assert (run.status, run.worker) == ("approved", second_worker.name)
    assert stateless_model.repeated_steps == ["coder/2"]
    assert Path(run.artifacts_dir).is_relative_to(tmp_path / "host-1")
    assert "+add) echo $((a + b))" in cli("show", run_id, "--artifact", "proposed.patch").stdout


@pytest.mark.usefixtures("each_database")
def test_paused_worker_does_not_publish_after_a_takeover(
    start_worker, stateless_model, github, store
):
    remote = github.add_repo("acme/calc", SHELL_PROJECT)
    remote.add_issue("task-a")
    stateless_model.blocked_step = "reviewer/0"
    paused_worker = start_worker()
    request = RunRequest(repo="acme/calc", issue=1, create_pr=True, report_progress=True)
    run_id = store.submit_run(request).run_id
    wait_until(lambda: stateless_model.blocked_count and "this: review" in str(remote.comments[1]))
    pause_worker(paused_worker, store)
    stateless_model.unblock_requests()
    second_worker = start_worker()
    run = store.wait_for_run(run_id)
    second_worker.wait_for_stderr('"status": "approved"')
    wait_until(lambda: run.pr_url in remote.comments[1][0]["body"])
    expected_writes = list_write_requests(github)

    paused_worker.send_signal(signal.SIGCONT)

    paused_worker.wait_for_stderr("another worker has taken it over")
    paused_worker.send_signal(signal.SIGTERM)
    assert paused_worker.wait_for_exit() == 0
    assert list_write_requests(github) == expected_writes
    assert (store.get_run(run_id), len(remote.pulls), len(remote.comments[1])) == (run, 1, 1)


def test_reply_received_during_a_postgres_outage_is_not_requested_again(
    postgres, start_worker, stateless_model, submit_task, store
):
    stateless_model.blocked_step = "coder/1"
    workers = [start_worker(separate_home=True), start_worker(separate_home=True)]
    run_id = submit_task("a")
    wait_until(lambda: stateless_model.blocked_count)
    postgres.stop()
    try:
        stateless_model.unblock_requests()
        for worker in workers:  # six failed heartbeats exceed the worker timeout
            worker.wait_for_stderr(r"(?s)(heartbeat failed.*){6}")
    finally:
        postgres.start()
    assert store.wait_for_run(run_id).status == "approved"
    assert stateless_model.repeated_steps == []
    assert store.wait_for_run(submit_task("b")).status == "approved"
    assert not any("Traceback" in worker.stderr for worker in workers)


def test_sigterm_drains_the_worker_and_a_second_sigterm_requeues_its_runs(
    start_worker, stateless_model, submit_task, store
):
    stateless_model.blocked_step = "coder/1"
    aborted_worker = start_worker("--concurrency", 1)
    first_run_id, second_run_id = submit_task("a"), submit_task("b")
    wait_until(lambda: stateless_model.blocked_count)
    aborted_worker.send_signal(signal.SIGTERM)
    aborted_worker.wait_for_stderr("Draining")
    aborted_worker.send_signal(signal.SIGTERM)
    assert aborted_worker.wait_for_exit() == 0
    assert store.count_runs_by_status() == {"queued": 2}

    draining_worker = start_worker("--concurrency", 1)
    wait_until(lambda: stateless_model.blocked_count == 2)
    draining_worker.send_signal(signal.SIGTERM)
    draining_worker.wait_for_stderr("Draining")
    stateless_model.unblock_requests()

    assert draining_worker.wait_for_exit() == 0
    assert store.get_run(first_run_id).status == "approved"  # it kept its position in the queue
    assert store.get_run(second_run_id).status == "queued"


def test_cancel_frees_the_slot_and_retry_resumes_the_run(
    cli, start_worker, stateless_model, model, submit_task, store
):
    stateless_model.blocked_step = "coder/1"
    worker = start_worker("--concurrency", 1)
    cancelled_id, unstarted_id = submit_task("a"), submit_task("b")
    wait_until(lambda: store.get_run(cancelled_id).tokens == 2200 and stateless_model.blocked_count)
    assert store.get_run(cancelled_id).stage == "code"
    store.cancel_run(unstarted_id)
    assert cli("cancel", cancelled_id).returncode == 0
    worker.wait_for_stderr("was cancelled")
    stateless_model.unblock_requests()
    model.add(Reply("No.", status=401))
    unauthorized_id = submit_task("c")
    assert store.wait_for_run(unauthorized_id).status == "interrupted"

    retried_runs = json.loads(cli("retry", "--interrupted", "--json").stdout)
    assert [run["run_id"] for run in retried_runs] == [unauthorized_id]
    assert cli("retry", cancelled_id).returncode == 0

    for run_id in (cancelled_id, unauthorized_id):
        assert store.wait_for_run(run_id).status == "approved"
    assert stateless_model.repeated_steps == ["coder/1"]
    assert "b" not in {task_name for task_name, _ in stateless_model.call_counts}


def test_repository_and_model_limits_apply_across_workers(
    postgres, start_worker, stateless_model, submit_task, store, tmp_path
):
    stateless_model.blocked_step = "planner/0"
    limits = {"max_runs_per_repo": 1, "max_runs_per_model": 2}
    for _ in range(2):
        start_worker("--concurrency", 4, separate_home=True, **limits)
    run_ids = [submit_task("a"), submit_task("b")]
    wait_until(lambda: stateless_model.blocked_count)
    run_ids += [submit_task(name, make_repo(tmp_path / name, SHELL_PROJECT)) for name in "cd"]

    wait_until(lambda: any("at its limit" in run.reason for run in store.list_runs()))

    assert store.count_runs_by_status() == {"running": 2, "queued": 2}
    same_repository_run = store.get_run(run_ids[1])
    assert (same_repository_run.status, same_repository_run.reason) == ("queued", "")
    stateless_model.unblock_requests()
    assert {store.wait_for_run(run_id).status for run_id in run_ids} == {"approved"}


def test_each_worker_obeys_its_own_concurrency(start_worker, stateless_model, submit_task, store):
    stateless_model.blocked_step = "planner/0"
    large_worker, small_worker = start_worker("--concurrency", 3), start_worker("--concurrency", 1)
    for name in "abcde":
        submit_task(name)
    wait_until(lambda: stateless_model.blocked_count == 4)
    worker_names = sorted(run.worker for run in store.list_runs(status="running"))
    assert worker_names == sorted([large_worker.name] * 3 + [small_worker.name])


def test_daily_budget_pauses_model_calls_without_losing_runs(
    start_worker, stateless_model, submit_task, store
):
    low_budget_worker = start_worker("--concurrency", 1, daily_budget_usd=0.007)
    run_ids = [submit_task("a"), submit_task("b")]
    low_budget_worker.wait_for_stderr("daily budget")
    low_budget_worker.send_signal(signal.SIGTERM)
    assert low_budget_worker.wait_for_exit() == 0
    assert stateless_model.call_counts.total() == 2
    assert store.count_runs_by_status() == {"queued": 2}

    start_worker(daily_budget_usd=1)

    assert {store.wait_for_run(run_id).status for run_id in run_ids} == {"approved"}
    assert stateless_model.repeated_steps == []
    assert store.get_total_spend() == pytest.approx(0.035)
