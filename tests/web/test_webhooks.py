import json
from dataclasses import replace
from urllib.parse import urlencode

import httpx2
import pytest
from starlette.applications import Starlette

from patchloop.github import client
from patchloop.runs import RunStore
from patchloop.settings import Settings
from patchloop.web import webhooks
from tests.support.github_events import (
    build_comment_event,
    build_label_event,
    build_review_event,
    build_signed_headers,
)
from tests.support.github_schema import build_webhook_payload
from tests.support.github_server import github  # noqa: F401

pytestmark = pytest.mark.slow

SECRET = "It's a Secret to Everybody"  # from the example in GitHub's documentation
NOT_OUR_PULL_REQUEST = "No patchloop run opened this pull request."


@pytest.fixture(autouse=True)
def webhook_settings(monkeypatch):
    monkeypatch.setenv("PATCHLOOP_WEBHOOK_SECRET", SECRET)
    monkeypatch.setenv("PATCHLOOP_ALLOWED_REPOS", "Acme/*")
    monkeypatch.setattr(client, "RETRY_DELAYS", (0,))


@pytest.fixture
def repo(github):  # noqa: F811
    repo = github.add_repo("acme/calc", roles={"tess": "write", "triager": "read"})
    repo.add_issue("add() subtracts")
    return repo


@pytest.fixture
def runs(repo):
    with RunStore(Settings.load()) as runs:
        yield runs


async def post_webhook(body, headers, **setting_overrides):
    with RunStore(replace(Settings.load(), **setting_overrides)) as runs:
        transport = httpx2.ASGITransport(Starlette(routes=webhooks.create_routes(runs)))
        async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            return await http.post("/webhooks/github", content=body, headers=headers)


async def deliver_event(event, delivery_id=None, **setting_overrides):
    event_name, payload = event
    body = json.dumps(payload).encode()
    headers = build_signed_headers(event_name, body, SECRET, delivery_id)
    return await post_webhook(body, headers, **setting_overrides)


def replace_payload_fields(event, **fields):
    event_name, payload = event
    return event_name, payload | fields


async def test_label_queues_a_run_that_publishes_and_reports(repo, runs):
    response = await deliver_event(build_label_event(repo, 1, "PatchLoop"))
    assert response.status_code == 202
    request = await runs.get_request(response.json()["run_id"])
    assert (request.issue, request.create_pr, request.report_progress) == (1, True, True)


async def test_second_event_for_an_active_issue_returns_the_same_run(repo):
    first = await deliver_event(build_label_event(repo, 1))
    second = await deliver_event(build_comment_event(repo, 1, "/patchloop"))
    assert second.json()["run_id"] == first.json()["run_id"]


async def test_only_a_new_delivery_id_starts_a_run_after_cancellation(repo, runs):
    event = build_label_event(repo, 1)
    run_id = (await deliver_event(event, "delivery-1")).json()["run_id"]
    await runs.cancel_run(run_id)
    assert (await deliver_event(event, "delivery-1")).json()["run_id"] == run_id
    assert (await runs.get_run(run_id)).status == "interrupted"
    assert (await deliver_event(event, "delivery-2")).json()["run_id"] != run_id


@pytest.mark.parametrize(
    ("text", "expected_run_count"),
    [
        ("/patchloop", 1),
        ("\r\n /Patchloop\r\nmind floats", 1),
        ("/patchloops", 0),
        ("> /patchloop", 0),
        ("Try /patchloop", 0),
    ],
)
async def test_comment_must_start_with_the_command(repo, runs, text, expected_run_count):
    await deliver_event(build_comment_event(repo, 1, text))
    assert len(await runs.list_runs()) == expected_run_count


async def test_command_on_a_pull_request_queues_a_follow_up(repo, runs):
    repo.add_pull("Work", "work")
    response = await deliver_event(build_comment_event(repo, 2, "/patchloop"))
    request = await runs.get_request(response.json()["run_id"])
    assert (request.issue, request.pull_request) == (None, 2)


async def test_review_of_a_foreign_pull_request_is_ignored(repo):
    response = await deliver_event(build_review_event(repo, repo.add_pull("Work", "work")))
    assert response.json() == {"ignored": NOT_OUR_PULL_REQUEST}


@pytest.mark.parametrize(
    "build_event",
    [
        lambda repo: build_label_event(repo, 1, "bug"),
        lambda repo: build_label_event(repo, repo.add_issue("Done", state="closed")["number"]),
        lambda repo: replace_payload_fields(
            build_comment_event(repo, 1, "/patchloop"), action="edited"
        ),
        lambda repo: build_review_event(repo, repo.add_pull("Work", "work"), "approved"),
        lambda repo: ("ping", {"zen": "Keep it logically awesome."}),
    ],
    ids=["other label", "closed issue", "edited comment", "approving review", "ping"],
)
async def test_irrelevant_event_is_ignored(repo, runs, build_event):
    response = await deliver_event(build_event(repo))
    assert response.status_code == 200
    assert response.json() == {"ignored": "This event does not start a run."}
    assert (repo.server.calls, await runs.list_runs()) == ([], [])


@pytest.mark.parametrize("allowed_repos", [(), ("other/*",)])
async def test_repository_outside_the_allowlist_is_ignored(repo, runs, allowed_repos):
    response = await deliver_event(build_label_event(repo, 1), allowed_repos=allowed_repos)
    assert "ALLOWED_REPOS" in response.json()["ignored"]
    assert (repo.server.calls, await runs.list_runs()) == ([], [])


async def test_sender_without_write_access_is_ignored(repo, runs):
    response = await deliver_event(build_label_event(repo, 1, sender="triager"))
    assert "no write access" in response.json()["ignored"]
    assert await runs.list_runs() == []


async def test_sender_unknown_to_the_permission_endpoint_is_ignored(repo, runs):
    repo.server.inject_fault("/permission", 404)
    response = await deliver_event(build_comment_event(repo, 1, "/patchloop", "a[bot]"))
    assert "no write access" in response.json()["ignored"]
    assert await runs.list_runs() == []


async def test_forbidden_permission_check_returns_500(repo, runs):
    repo.server.inject_fault("/permission", 403)
    assert (await deliver_event(build_label_event(repo, 1))).status_code == 500
    assert await runs.list_runs() == []


async def test_complete_openapi_payloads_are_parsed(repo, runs):
    repo.add_issue("Another")
    pull = {"number": 3, "html_url": f"{repo.url}/pull/3", "state": "open"}
    responses = []
    for event_name, payload in [
        build_label_event(repo, 1),
        build_comment_event(repo, 2, "/patchloop"),
        build_review_event(repo, pull),
    ]:
        schema_name = f"{event_name.replace('_', '-')}-{payload['action']}"
        complete_payload = build_webhook_payload(schema_name, payload)
        responses.append(await deliver_event((event_name, complete_payload)))
    assert [run.issue for run in await runs.list_runs()] == [2, 1]
    assert responses[2].json() == {"ignored": NOT_OUR_PULL_REQUEST}


async def test_signature_from_github_documentation_is_accepted():
    signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    headers = {"X-Hub-Signature-256": signature, "X-GitHub-Event": "ping"}
    assert (await post_webhook(b"Hello, World!", headers)).status_code == 200


@pytest.mark.parametrize(
    "build_headers",
    [
        lambda body: {},
        lambda body: build_signed_headers("issues", body, "other"),
        lambda body: build_signed_headers("issues", body + b" ", SECRET),
        lambda body: {"X-Hub-Signature-256": "é".encode()},
    ],
    ids=["missing", "other secret", "other body", "not ASCII"],
)
async def test_invalid_signature_returns_401(repo, runs, build_headers):
    _, payload = build_label_event(repo, 1)
    body = json.dumps(payload).encode()
    assert (await post_webhook(body, build_headers(body))).status_code == 401
    assert await runs.list_runs() == []


async def test_unset_secret_returns_403(repo, runs):
    _, payload = build_label_event(repo, 1)
    body = json.dumps(payload).encode()
    headers = build_signed_headers("issues", body, "")
    assert (await post_webhook(body, headers, webhook_secret=None)).status_code == 403
    assert await runs.list_runs() == []


async def test_form_encoded_payload_is_accepted(repo):
    event_name, payload = build_comment_event(repo, 1, "/patchloop é+")
    body = urlencode({"payload": json.dumps(payload)}).encode()
    response = await post_webhook(body, build_signed_headers(event_name, body, SECRET))
    assert response.status_code == 202


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"[]", id="array"),
        pytest.param(b"\xff", id="not UTF-8"),
        pytest.param(b"{}", id="missing fields"),
        pytest.param(b'{"repository": {"full_name": "../x"}, "sender": {}}', id="invalid name"),
        pytest.param(b'{"a":' * 9999, id="deeply nested"),
    ],
)
async def test_malformed_body_returns_400(body):
    response = await post_webhook(body, build_signed_headers("issues", body, SECRET))
    assert response.status_code == 400


@pytest.mark.parametrize(
    "fields",
    [{"repository": {"full_name": "acme/.."}}, {"sender": {"login": ""}}, {"issue": {"number": 0}}],
)
async def test_invalid_identifier_returns_400_without_an_api_call(repo, fields):
    response = await deliver_event(replace_payload_fields(build_label_event(repo, 1), **fields))
    assert (response.status_code, repo.server.calls) == (400, [])


async def test_oversized_body_returns_413():
    assert (await post_webhook(b" " * (webhooks.MAX_BODY_BYTES + 1), {})).status_code == 413


async def test_failed_delivery_can_be_redelivered(repo):
    repo.server.inject_fault("/permission", 503, times=2)
    assert (await deliver_event(build_label_event(repo, 1), "delivery-1")).status_code == 503
    assert (await deliver_event(build_label_event(repo, 1), "delivery-1")).status_code == 202


async def test_slow_delivery_is_processed_after_the_response(repo, runs, monkeypatch):
    monkeypatch.setattr(webhooks, "RESPONSE_TIMEOUT", 0)
    assert list((await deliver_event(build_label_event(repo, 1))).json()) == ["pending"]
    assert [run.status for run in await runs.list_runs()] == ["queued"]
