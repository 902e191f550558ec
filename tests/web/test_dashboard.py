"""The dashboard's routes, called in-process. `test_dashboard_server.py` uses the real server."""

import time
import uuid

import httpx2
import pytest
from starlette.applications import Starlette

from patchloop.runs import RunStore
from patchloop.runs.database import SECONDS_PER_DAY, spend
from patchloop.settings import Settings
from patchloop.web.dashboard.routing import build_routes
from patchloop.web.dashboard.run_details import render_standalone_page
from tests.support.proofs import create_rejected_proof
from tests.support.repos import make_repo
from tests.support.runs import HTML_INJECTION, SHELL_PROJECT, insert_run, parse_metrics


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("PATCHLOOP_DAILY_BUDGET_USD", "40")
    with RunStore(Settings.load()) as store:
        yield store


@pytest.fixture
async def client(store):
    transport = httpx2.ASGITransport(Starlette(routes=build_routes(store)))
    options = {"base_url": "http://127.0.0.1", "follow_redirects": True}
    async with httpx2.AsyncClient(transport=transport, **options) as client:
        yield client


@pytest.fixture
def local_repo(tmp_path):
    return str(make_repo(tmp_path / "calc", SHELL_PROJECT))


@pytest.fixture
def oldest_run_id(store):
    """Store 54 runs, of which the oldest is 10 days old, and the spend of three days."""
    now = time.time()
    run_id = insert_run(
        store.database, repo="acme/old", status="failed", created_at=now - 10 * SECONDS_PER_DAY
    )
    for status in ["approved"] * 39 + ["unproven"] * 12 + ["declined", "interrupted"]:
        insert_run(store.database, status=status)
    rows = [
        {"day": now // SECONDS_PER_DAY - age_days, "usd": usd}
        for age_days, usd in [(1, 1.25), (10, 2), (200, 4)]
    ]
    store.database.execute_sync(lambda connection: connection.execute(spend.insert(), rows))
    return run_id


async def fetch_text(client, path):
    return (await client.get(path)).raise_for_status().text


def count_listed_runs(html):
    return html.count('class="title"')


async def count_queued_runs(store):
    return len(await store.list_runs(status="queued"))


async def test_overview_is_paginated(client, oldest_run_id):
    first_page = await fetch_text(client, "/")
    assert count_listed_runs(first_page) == 50
    assert oldest_run_id not in first_page
    next_path = first_page.partition('rel="next" href="')[2].partition('"')[0]
    second_page = await fetch_text(client, next_path)
    assert count_listed_runs(second_page) == 4
    assert oldest_run_id in second_page
    assert "Older" not in second_page


async def test_overview_is_filtered_by_status_and_repository(client, oldest_run_id):
    for query, expected_count in [("status=unproven", 12), ("repo=ACME/old", 1), ("status=x", 50)]:
        assert count_listed_runs(await fetch_text(client, f"/?{query}")) == expected_count


async def test_overview_totals_cover_the_selected_period(client, oldest_run_id):
    html = await fetch_text(client, "/")
    assert "<strong>75%</strong>" in html
    assert "39 of 52 attempts" in html
    assert "$3.25" in html
    assert "39 of 51 attempts" in await fetch_text(client, "/?days=7")


async def test_metrics_match_the_database(client, oldest_run_id):
    metrics = parse_metrics(await fetch_text(client, "/metrics"))
    assert [metrics["patchloop_runs", status] for status in ("approved", "queued")] == [39, 0]
    assert {key[0]: value for key, value in metrics.items() if len(key) == 1} == {
        "patchloop_spend_usd_total": 7.25,
        "patchloop_spend_today_usd": 0,
        "patchloop_daily_budget_usd": 40,
        "patchloop_workers": 0,
        "patchloop_worker_slots": 0,
        "patchloop_worker_slots_busy": 0,
    }


async def test_unknown_run_or_artifact_is_404(client, store):
    run_id = insert_run(store.database, status="failed")
    for path in (f"/runs/{uuid.uuid4()}", "/runs/%00", f"/runs/{run_id}/artifacts/none"):
        assert (await client.get(path)).status_code == 404


@pytest.mark.parametrize(
    ("form", "expected_error"),
    [
        ({"task": "Fix it"}, "Enter a repository"),
        ({"repo": "acme/calc"}, "Enter a task"),
        ({"repo": "no such thing", "task": HTML_INJECTION}, "<code>no such thing</code>"),
        ({"repo": "acme/calc", "task": "0"}, "no issue 0"),
        ({"repo": "acme/calc#1", "budget_usd": "nan"}, "must be a number"),
        ({"repo": "https://github.com/a/b/issues/1", "task": "x"}, "Leave the task empty"),
    ],
)
async def test_invalid_form_is_shown_again_with_the_error(client, store, form, expected_error):
    response = await client.post("/new", data=form)
    assert response.status_code == 400
    assert expected_error in response.text
    assert f'value="{form.get("repo", "")}"' in response.text
    assert HTML_INJECTION not in response.text
    assert await count_queued_runs(store) == 0


async def test_create_pr_is_rejected_for_a_local_repository(client, store, local_repo):
    response = await client.post("/new", data={"repo": local_repo, "task": "x", "create_pr": "on"})
    assert response.status_code == 400
    assert "is not a repository on" in response.text
    assert await count_queued_runs(store) == 0


async def test_oversized_form_is_413(client):
    response = await client.post("/new", data={"repo": "a/b", "task": "x" * 2**20})
    assert response.status_code == 413


async def test_issue_reference_and_issue_number_submit_the_same_run(client, store):
    first_response = await client.post("/new", data={"repo": " acme/calc#7 "})
    second_response = await client.post("/new", data={"repo": "acme/calc", "task": 7})
    [run] = await store.list_runs(status="queued")
    assert first_response.url.path == second_response.url.path == f"/runs/{run.run_id}"


async def test_task_text_is_normalized(client, store, local_repo):
    for task in ("\ufeffCafé\r\n\r\nBody\r\n", "Café\n\nBody"):
        await client.post("/new", data={"repo": local_repo, "task": task})
    [run] = await store.list_runs(status="queued")
    assert (await store.get_request(run.run_id)).text == "Café\n\nBody"


@pytest.mark.parametrize(
    ("status", "is_local", "action", "expected_error"),
    [
        ("approved", True, "publish", "is not a repository on"),
        ("approved", True, "cancel", "already stopped"),
        ("unproven", False, "publish", "--allow-unproven"),
    ],
)
async def test_rejected_action_is_409(
    client, store, local_repo, status, is_local, action, expected_error
):
    repo = local_repo if is_local else "acme/calc"
    run_id = insert_run(store.database, repo=repo, status=status)
    response = await client.post(f"/runs/{run_id}/{action}")
    assert response.status_code == 409
    assert expected_error in response.text
    assert await count_queued_runs(store) == 0


async def test_over_budget_run_resumes_with_the_suggested_budget(client, store):
    run_id = insert_run(store.database, status="over_budget", cost_usd=5, priced_usd=5)
    assert 'value="10"' in await fetch_text(client, f"/runs/{run_id}")

    response = await client.post(f"/runs/{run_id}/resume", data={"budget_usd": "10"})

    assert response.url.path == f"/runs/{run_id}"
    assert (await store.get_run(run_id)).status == "queued"
    assert (await store.get_request(run_id)).budget_usd == 10


@pytest.mark.parametrize(("stage", "expects_checkboxes"), [("publish", True), ("code", False)])
async def test_publishing_options_are_offered_if_publishing_was_interrupted(
    client, store, stage, expects_checkboxes
):
    run_id = insert_run(store.database, status="interrupted", stage=stage)
    html = await fetch_text(client, f"/runs/{run_id}")
    for name in ("allow_github_changes", "allow_ready_pr"):
        assert (f'name="{name}"' in html) == expects_checkboxes


async def test_unproven_run_is_published_with_allow_unproven(client, store):
    run_id = insert_run(store.database, status="unproven")
    response = await client.post(f"/runs/{run_id}/publish", data={"allow_unproven": "on"})
    assert response.status_code == 200
    assert (await store.get_run(run_id)).status == "queued"


async def test_retry_of_a_failed_run_redirects_to_a_new_run(client, store):
    failed_run_id = insert_run(store.database, status="failed")
    response = await client.post(f"/runs/{failed_run_id}/retry")
    [new_run] = await store.list_runs(status="queued")
    assert new_run.run_id != failed_run_id
    assert response.url.path == f"/runs/{new_run.run_id}"


async def test_page_of_a_large_run_reports_what_it_omits(store):
    files = {
        "proposed.patch": b"diff --git a/a b/a\n@@ -0,0 +1,9000 @@\n" + b"+x\n" * 9000,
        "conversations/coder.json": [{"role": "assistant", "text": "x" * 20_000}] * 150,
    }
    timeline = [("tool", "read a")] * 3000
    run_id = insert_run(store.database, files=files, timeline=timeline, status="failed")

    html = await render_standalone_page(store, run_id[:8])

    assert f"7,501 more lines. <code>patchloop show {run_id[:8]} --artifact proposed.patch" in html
    assert "50 more messages" in html
    assert "3,000 steps, the last 50 shown" in html
    assert len(html) < 2_500_000


async def test_run_page_shows_violations_as_text(client, store):
    proof = create_rejected_proof("assertion_weakened", old="x == 3", new=HTML_INJECTION)
    run_id = insert_run(store.database, status="failed", files={"proof.json": proof})
    page = await fetch_text(client, f"/runs/{run_id}")
    for expected in ("1 violation", "tests/test_a.py:9", "- x == 3", "Restore it."):
        assert expected in page
    assert "<i class=injected>" not in page
