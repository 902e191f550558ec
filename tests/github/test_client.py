import socket
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from patchloop.errors import Interruption, PatchloopError
from patchloop.github import resolve_github_token
from patchloop.github.client import GitHubClient, resolve_api_url
from patchloop.github.schemas import GitHubIssue, GitHubPost
from patchloop.settings import Settings
from tests.support.github_server import TOKEN, GitHubServer

ISSUE_PATH = "/repos/acme/calc/issues/1"


async def get_issue(**setting_overrides):
    async with GitHubClient(replace(Settings.load(), **setting_overrides)) as client:
        return await client.get_resource(ISSUE_PATH, GitHubIssue)


async def read_all_pages():
    async with GitHubClient(Settings.load()) as client:
        return [page async for page in client.iterate_pages(ISSUE_PATH, dict)]


@pytest.mark.parametrize("status", [403, 429])
async def test_short_rate_limit_is_retried(github, repo, status, caplog):
    github.inject_fault("GET", status, headers={"Retry-After": "0"})
    assert (await get_issue()).title == "add() subtracts"
    assert "rate limit" in caplog.text


async def test_long_rate_limit_interrupts_without_retry(github):
    headers = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(time.time()) + 3000)}
    github.inject_fault("GET", 403, "API rate limit exceeded", headers=headers)
    with pytest.raises(Interruption, match=r"rate limit.*Try again in \d\d min"):
        await get_issue()
    assert len(github.calls) == 1


async def test_secondary_rate_limit_backs_off_exponentially(github, monkeypatch):
    delays = []

    async def record_delay(seconds):
        delays.append(seconds)

    monkeypatch.setattr("patchloop.github.client.asyncio", SimpleNamespace(sleep=record_delay))
    github.inject_fault("GET", 403, "You have exceeded a secondary rate limit.", times=9)
    with pytest.raises(Interruption, match="rate limit"):
        await get_issue()
    assert delays == [60, 120]


async def test_missing_permission_is_reported_without_retry(github):
    headers = {"X-Accepted-GitHub-Permissions": "issues=read"}
    github.inject_fault("GET", 403, "Not accessible", headers=headers)
    with pytest.raises(PatchloopError, match="a token that has issues=read") as caught:
        await get_issue()
    assert not isinstance(caught.value, Interruption)
    assert len(github.calls) == 1


async def test_server_error_is_retried_three_times(github, repo):
    github.inject_fault("GET", 502, times=3)
    assert (await get_issue()).number == 1


async def test_fourth_server_error_interrupts(github):
    github.inject_fault("GET", 503, times=4)
    with pytest.raises(Interruption, match="HTTP 503"):
        await get_issue()


async def test_connection_error_interrupts():
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        port = unlistening_socket.getsockname()[1]
        with pytest.raises(Interruption, match="Cannot reach"):
            await get_issue(github_api_url=f"http://127.0.0.1:{port}")


@pytest.mark.parametrize("token", ["ghp_wrong", "ghp_café", "ghp_a\nb"])
async def test_invalid_token_is_reported_without_its_value(github, token):
    with pytest.raises(PatchloopError, match="GITHUB_TOKEN") as caught:
        await get_issue(github_token=token)
    assert token not in str(caught.value)


async def test_response_with_another_schema_is_rejected(github):
    github.inject_fault("GET", 200, "Welcome to the hotel's network")
    with pytest.raises(PatchloopError, match="is not a GitHub API response"):
        await get_issue()


async def test_redirect_to_another_origin_is_not_followed(github, tmp_path):
    with GitHubServer(tmp_path) as other_server:
        github.inject_fault("GET", 301, headers={"Location": other_server.api_url + ISSUE_PATH})
        with pytest.raises(PatchloopError, match="another host"):
            await get_issue()
    assert other_server.calls == []


async def test_page_link_to_another_origin_is_not_followed(github, tmp_path):
    with GitHubServer(tmp_path) as other_server:
        link = f'<{other_server.api_url}{ISSUE_PATH}>; rel="next"'
        github.inject_fault("GET", 200, headers={"Link": link})
        with pytest.raises(PatchloopError, match="another host"):
            await read_all_pages()
    assert other_server.calls == []


async def test_redirect_loop_is_an_error(github):
    github.inject_fault("GET", 302, headers={"Location": github.api_url + ISSUE_PATH}, times=5)
    with pytest.raises(PatchloopError, match="redirect loop"):
        await get_issue()


async def test_pagination_loop_is_an_error(github):
    link = f'<{github.api_url}{ISSUE_PATH}>; rel="next"'
    github.inject_fault("GET", 200, headers={"Link": link}, times=1000)
    with pytest.raises(PatchloopError, match="over 100 pages"):
        await read_all_pages()


@pytest.mark.parametrize("comment_count", [0, 2, 3, 4, 7, 31])
async def test_last_items_are_read_from_the_last_pages(github, repo, comment_count):
    github.page_size = 3
    for index in range(comment_count):
        repo.add_comment(1, str(index))
    async with GitHubClient(Settings.load()) as client:
        comments = await client.list_last_items(f"{ISSUE_PATH}/comments", list[GitHubPost], 5)
    assert [int(comment.body) for comment in comments] == list(range(comment_count))[-5:]
    assert len(github.calls) <= 5


@pytest.mark.parametrize(
    ("server_url", "expected"),
    [
        ("https://github.com/", "https://api.github.com"),
        ("https://git.example.invalid", "https://git.example.invalid/api/v3"),
        ("https://acme.ghe.com", "https://api.acme.ghe.com"),
    ],
)
def test_api_url_is_derived_from_server_url(server_url, expected):
    assert resolve_api_url(Settings(github_server_url=server_url)) == expected


async def test_token_stays_unset_without_gh(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (await resolve_github_token(Settings())).github_token is None


@pytest.mark.parametrize(
    ("settings_fields", "expected"),
    [
        ({}, TOKEN),
        ({"github_token": "configured"}, "configured"),
        ({"github_server_url": "https://git.example.invalid"}, None),
    ],
    ids=["unset", "configured", "other host"],
)
async def test_gh_supplies_only_a_missing_token_for_its_host(
    tmp_path, monkeypatch, settings_fields, expected
):
    monkeypatch.setenv("PATH", str(tmp_path))
    gh = tmp_path / "gh"
    gh.write_text(f'#!/bin/sh\n[ "$*" = "auth token --hostname github.com" ] && echo {TOKEN}\n')
    gh.chmod(0o755)
    assert (await resolve_github_token(Settings(**settings_fields))).github_token == expected
