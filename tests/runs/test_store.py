"""Submitting, querying, cancelling, resuming and publishing runs, without executing them."""

import asyncio
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloop.errors import PatchloopError
from patchloop.runs import RunRequest, RunStore, UnknownRun
from patchloop.runs.record import sanitize_line
from patchloop.runs.transitions import set_run_status
from patchloop.settings import Settings

ISSUE_REQUEST = RunRequest(repo="acme/calc", issue=7)
PR_URL = "https://example.invalid/pull/9"
on_each_database = pytest.mark.usefixtures("each_database")


def finish_run(store, run, status, **columns):
    store.database.execute_sync(
        lambda connection: set_run_status(connection, run.run_id, status, "Because.", **columns)
    )


@on_each_database
def test_submit_deduplicates_an_active_issue_across_repository_spellings(store):
    first_run = store.submit_run(ISSUE_REQUEST)
    for repo in ("Acme/Calc", "https://github.com/acme/calc", "git@github.com:acme/calc.git"):
        assert store.submit_run(replace(ISSUE_REQUEST, repo=repo)).run_id == first_run.run_id
    assert store.submit_run(replace(ISSUE_REQUEST, issue=8)).run_id != first_run.run_id


@on_each_database
def test_submit_creates_a_new_run_after_the_previous_one_finished(store):
    first_run = store.submit_run(ISSUE_REQUEST)
    finish_run(store, first_run, "failed")
    assert store.submit_run(ISSUE_REQUEST).run_id != first_run.run_id


@on_each_database
async def test_concurrent_submissions_create_one_run():
    with RunStore(Settings.load()) as first_store, RunStore(Settings.load()) as second_store:
        stores = [first_store, second_store] * 8
        runs = await asyncio.gather(*(store.submit_run(ISSUE_REQUEST) for store in stores))
        assert len({run.run_id for run in runs}) == len(await first_store.list_runs()) == 1


@on_each_database
def test_repeated_idempotency_key_returns_the_finished_run(store):
    run = store.submit_run(ISSUE_REQUEST, key="one")
    assert store.submit_run(ISSUE_REQUEST, key="two").run_id == run.run_id
    finish_run(store, run, "approved")
    for key in ("one", "two"):
        assert store.submit_run(ISSUE_REQUEST, key=key).status == "approved"


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"repo": "other/thing"}, "PATCHLOOP_ALLOWED_REPOS"),
        ({"repo": "https://me:password@github.com/acme/calc"}, "stores no password"),
        ({"repo": "no such thing"}, "no such thing"),
        ({"issue": None}, "needs exactly one of"),
        ({"issue": 2**40}, "no issue"),
        ({"issue": None, "text": " \n"}, "empty"),
    ],
)
def test_submit_rejects_an_invalid_request(store, monkeypatch, fields, expected_error):
    monkeypatch.setenv("PATCHLOOP_ALLOWED_REPOS", "acme/*")
    with pytest.raises(PatchloopError, match=expected_error):
        store.submit_run(replace(ISSUE_REQUEST, **fields))
    assert store.list_runs() == []


@on_each_database
def test_submit_sanitizes_the_title_and_preserves_the_text(store, repo):
    text = "Café \x1b[31m\0 \udcff <b>\nbody"
    run = store.submit_run(RunRequest(repo=str(repo), text=text))
    assert run.title == "Café [31m <b>"
    assert store.get_request(run.run_id).text == text


@pytest.fixture
def seven_runs(store, each_database):
    """Issues 1 to 7, alternating between two repositories. Only issue 1 is finished."""
    requests = [RunRequest(repo=f"acme/r{issue % 2}", issue=issue) for issue in range(1, 8)]
    runs = [store.submit_run(request) for request in requests]
    finish_run(store, runs[0], "approved", pr_url=PR_URL)
    return runs


def list_issues(store, **filters):
    return [run.issue for run in store.list_runs(**filters)]


def test_list_runs_paginates_newest_first(store, seven_runs):
    assert list_issues(store, limit=3) == [7, 6, 5]
    assert list_issues(store, limit=3, before=seven_runs[4].run_id) == [4, 3, 2]


def test_runs_are_filtered_by_repository_status_and_pull_request(store, seven_runs):
    assert list_issues(store, repo="ACME/r0") == [6, 4, 2]
    assert list_issues(store, repo="x' OR '1'='1\0") == []
    assert list_issues(store, status="approved") == [1]
    assert store.find_run(pr_url=PR_URL).issue == 1


def test_totals_count_runs_by_status(store, seven_runs):
    expected_counts = {"approved": 1, "queued": 6}
    assert store.count_runs_by_status() == expected_counts
    days = store.list_daily_totals(3)
    assert [day.runs for day in days if day.runs] == [expected_counts]
    assert len(days) == 3


@on_each_database
def test_get_run_accepts_only_an_id_prefix(store):
    run = store.submit_run(ISSUE_REQUEST)
    assert store.get_run(f" {run.run_id[:8].upper()}\n") == run
    for invalid_id in ("", "%", "____", "../..", "\0", run.run_id + "0"):
        with pytest.raises(UnknownRun):
            store.get_run(invalid_id)


@on_each_database
def test_retry_rejects_an_active_run(store):
    run = store.submit_run(ISSUE_REQUEST)
    with pytest.raises(PatchloopError, match="queued or running"):
        store.retry_run(run.run_id)


@on_each_database
def test_cancel_interrupts_a_run_only_once(store):
    run = store.submit_run(ISSUE_REQUEST)
    cancelled_run = store.cancel_run(run.run_id)
    assert (cancelled_run.status, cancelled_run.cancelled) == ("interrupted", True)
    with pytest.raises(PatchloopError, match="already stopped"):
        store.cancel_run(run.run_id)


@on_each_database
def test_retry_requeues_a_cancelled_run_with_a_new_budget(store):
    run = store.submit_run(ISSUE_REQUEST)
    store.cancel_run(run.run_id)

    assert store.retry_run(run.run_id, budget_usd=9).status == "queued"

    assert store.get_request(run.run_id).budget_usd == 9
    finish_run(store, run, "failed")
    timeline = store.get_timeline(run.run_id, after=2)
    assert [entry.text for entry in timeline] == ["queued", "failed: Because."]


@on_each_database
def test_failed_run_cannot_be_resumed_and_is_retried_as_a_new_run(store):
    run = store.submit_run(ISSUE_REQUEST)
    finish_run(store, run, "failed")
    with pytest.raises(PatchloopError, match="already finished"):
        store.resume_run(run.run_id)
    new_run = store.retry_run(run.run_id)
    assert new_run.run_id != run.run_id
    assert new_run.issue == 7


def test_resume_is_rejected_while_another_run_is_active_for_the_issue(store):
    old_run = store.submit_run(ISSUE_REQUEST)
    store.cancel_run(old_run.run_id)
    new_run = store.submit_run(ISSUE_REQUEST)
    with pytest.raises(PatchloopError, match=new_run.run_id):
        store.resume_run(old_run.run_id, budget_usd=9)
    assert store.get_request(old_run.run_id).budget_usd == 5


@pytest.mark.parametrize(
    ("status", "pr_url", "expected_error"),
    [
        ("failed", None, "already finished"),
        ("unproven", None, "--allow-unproven"),
        ("approved", PR_URL, "pull/9"),
    ],
)
def test_publish_rejects_a_failed_unproven_or_published_run(store, status, pr_url, expected_error):
    run = store.submit_run(ISSUE_REQUEST)
    finish_run(store, run, status, pr_url=pr_url)
    with pytest.raises(PatchloopError, match=expected_error):
        store.publish_run(run.run_id)


def test_publish_accepts_an_unproven_run_with_allow_unproven(store):
    run = store.submit_run(ISSUE_REQUEST)
    finish_run(store, run, "unproven")
    assert store.publish_run(run.run_id, allow_unproven=True).status == "queued"


@pytest.mark.parametrize(
    ("status", "cost_usd", "priced_usd", "expected_budget"),
    [
        ("over_budget", 5.004, 5.004, 10.01),
        ("over_budget", None, 5, 10),  # one of the models has no known price
        ("over_budget", 1, 1, None),  # stopped by the token or step limit
        ("interrupted", 5, 5, None),
    ],
)
def test_budget_is_suggested_only_at_the_dollar_limit(
    store, status, cost_usd, priced_usd, expected_budget
):
    run = store.submit_run(ISSUE_REQUEST)
    finish_run(store, run, status, cost_usd=cost_usd, priced_usd=priced_usd)
    assert store.suggest_budget(run.run_id) == expected_budget


@given(st.text(st.characters()), st.integers(1, 50))
def test_sanitize_line_returns_printable_text_within_max_length(text, max_length):
    line = sanitize_line(text, max_length)
    assert line.isprintable()
    assert len(line) <= max_length + 1
