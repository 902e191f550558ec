"""The other tests rely on the fake server to detect deviations from GitHub's API."""

import pytest

from patchloop.errors import PatchloopError
from patchloop.github.client import GitHubClient
from patchloop.settings import Settings


@pytest.fixture
async def client(repo):
    async with GitHubClient(Settings.load()) as client:
        yield client


async def test_invalid_query_parameter_is_a_violation(github, client):
    with pytest.raises(PatchloopError):
        await client.get_resource("/repos/acme/calc/pulls", list, state="merged")
    assert "'merged' is not one of" in github.violations.pop()


async def test_unknown_body_field_is_a_violation(github, client):
    with pytest.raises(PatchloopError):
        await client.create_resource("/repos/acme/calc/issues/1/comments", dict, {"text": "Hi"})
    assert "unknown field text" in github.violations.pop()


async def test_invalid_response_is_a_violation(github, repo, client):
    repo.issues[1]["title"] = 5
    with pytest.raises(PatchloopError):
        await client.get_resource("/repos/acme/calc/issues/1", dict)
    assert "5 is not of type 'string'" in github.violations.pop()
