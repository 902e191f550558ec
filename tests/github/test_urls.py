from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from patchloop.errors import PatchloopError
from patchloop.github import parse_url
from patchloop.runs.record import RunRequest
from patchloop.settings import Settings
from patchloop.workspace.repository import Repository

ENTERPRISE_URL = "https://git.example.invalid"
URL_FRAGMENTS = ["https://", "acme/calc", "/issues/7", "/pull/7", "a" * 300, *"0[]@:/?#.~\0"]


@pytest.mark.parametrize(
    "url",
    [
        "https://github.com/acme/calc.js/issues/12",
        " https://www.GitHub.com/acme/calc.js/issues/12/\r\n",
        "http://github.com/acme/calc.js/issues/12#issuecomment-5",
        "github.com/acme/calc.js/issues/12?q=a/b/issues/3",
        "https://me:secret@github.com/acme/calc.js/issues/12",
    ],
)
def test_issue_url_variants_are_parsed(url):
    assert parse_url(url, Settings()) == RunRequest(repo="acme/calc.js", issue=12)


@pytest.mark.parametrize("suffix", ["", "/files", "/files/1a2b..3c4d#r1", "#pullrequestreview-9"])
def test_pull_request_url_variants_are_parsed(suffix):
    request = parse_url(f"https://github.com/acme/calc/pull/3{suffix}", Settings())
    assert request == RunRequest(repo="acme/calc", pull_request=3)


@pytest.mark.parametrize(
    "text",
    ["", "acme/calc", "https://github.com/acme/calc/issues/0", "https://github.com/a/b/issues/1x"],
)
def test_invalid_url_is_rejected(text):
    with pytest.raises(PatchloopError, match="not the URL of an issue"):
        parse_url(text, Settings())


def test_url_on_the_enterprise_server_is_accepted():
    settings = Settings(github_server_url=ENTERPRISE_URL)
    assert parse_url(f"{ENTERPRISE_URL}/a/b/issues/1", settings).repo == "a/b"


@pytest.mark.parametrize(
    ("configured_url", "other_url"),
    [(ENTERPRISE_URL, "https://github.com"), ("https://github.com", ENTERPRISE_URL)],
)
def test_url_on_another_server_is_rejected(configured_url, other_url):
    with pytest.raises(PatchloopError, match="GITHUB_SERVER_URL"):
        parse_url(f"{other_url}/a/b/issues/1", Settings(github_server_url=configured_url))


def test_local_directory_with_the_repository_name_is_not_used():
    Path("acme/calc").mkdir(parents=True)
    request = parse_url("https://github.com/acme/calc/issues/1", Settings())
    assert Repository.parse_location(request.repo, Settings()).name == "acme/calc"


@given(
    st.sampled_from(["", "https://github.com/", "https://github.com/acme/calc/issues/"]),
    st.lists(st.sampled_from(URL_FRAGMENTS) | st.text(max_size=3), max_size=6).map("".join),
)
@example("https://github.com/", "acme/calc/pull/7")
def test_arbitrary_text_is_parsed_or_rejected_with_a_hint(prefix, suffix):
    try:
        request = parse_url(prefix + suffix, Settings())
    except PatchloopError as error:
        assert "--repo" in str(error) or "GITHUB_SERVER_URL" in str(error)
    else:
        assert request.number > 0
