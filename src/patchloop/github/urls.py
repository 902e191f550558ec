"""Resolve URLs and local checkouts to repositories, issues and pull requests on GitHub."""

import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from patchloop.errors import PatchloopError
from patchloop.github.client import GitHubClient, GitHubRequestError
from patchloop.github.schemas import GitHubRepository
from patchloop.runs.record import RunRequest
from patchloop.settings import Settings
from patchloop.workspace.git import GitError, run_git, strip_credentials
from patchloop.workspace.repository import Repository, parse_github_name

_ISSUE_OR_PULL_URL = re.compile(
    r"(?P<server>.+?)/(?P<repo_name>[\w-][\w.-]{0,99}/[\w.-]{1,100})"
    r"/(?P<kind>issues|pull)/(?P<number>[1-9]\d{0,9})"
    r"(/(files|commits|checks|changes)\b[\w./]*|/)?([?#].*)?",
    re.IGNORECASE | re.ASCII,
)


def parse_url(url: str, settings: Settings) -> RunRequest:
    """Convert the browser URL of an issue or a pull request to a run request."""
    url = strip_credentials(url.strip())
    server_url = settings.github_server_url.rstrip("/")
    if not (match := _ISSUE_OR_PULL_URL.fullmatch(url)):
        raise PatchloopError(
            f"`{url}` is not the URL of an issue or a pull request. "
            f"Pass one like {server_url}/OWNER/NAME/issues/1, or use --repo with --task."
        )
    accepted_servers = {_normalize_server_url(server_url)}
    # A server on loopback counts as a proxy for github.com. Any other has its own repositories.
    if urlsplit(server_url).hostname in (None, "localhost", "127.0.0.1", "::1"):
        accepted_servers.add("github.com")
    if _normalize_server_url(match["server"]) not in accepted_servers:
        raise PatchloopError(
            f"{url} is not on {server_url}. For GitHub Enterprise, set GITHUB_SERVER_URL."
        )
    location = disambiguate_repository_name(match["repo_name"], settings)
    if match["kind"].lower() == "pull":
        return RunRequest(repo=location, pull_request=int(match["number"]))
    return RunRequest(repo=location, issue=int(match["number"]))


def disambiguate_repository_name(repo_name: str, settings: Settings) -> str:
    """Return `repo_name`, or its clone URL if a local directory is also named `owner/name`."""
    if Path(repo_name).is_dir():
        return build_hosted_repository(repo_name, settings).location
    return repo_name


def extract_repository_name(html_url: str) -> str | None:
    """Return the `owner/name` in the URL of an issue or a pull request."""
    match = _ISSUE_OR_PULL_URL.fullmatch(html_url)
    return match["repo_name"] if match else None


async def resolve_repository_name(repository: Repository, settings: Settings) -> str:
    """Return `owner/name`. For a local checkout, it comes from the `origin` remote."""
    repository.check_allowed(settings)
    repo_name = repository.name
    if repository.is_local:
        # The URL as configured, then as `insteadOf` rewrites it: either may be the GitHub URL.
        for command in (("config", "remote.origin.url"), ("remote", "get-url", "origin")):
            with suppress(GitError):
                origin_url = await run_git(Path(repository.location), *command, as_user=True)
                repo_name = repo_name or parse_github_name(strip_credentials(origin_url), settings)
    if not repo_name:
        subject = f"The `origin` of {repository}" if repository.is_local else repository
        raise PatchloopError(
            f"{subject} is not a repository on {settings.github_server_url}. "
            "Use a repository on that server, or set GITHUB_SERVER_URL."
        )
    return repo_name


def build_hosted_repository(repo_name: str, settings: Settings) -> Repository:
    """Unlike `Repository.parse_location`, never interpret `repo_name` as a local path."""
    return Repository(f"{settings.github_server_url.rstrip('/')}/{repo_name}.git", repo_name)


def resolve_moved_repository(new_name: str, settings: Settings) -> Repository:
    """Return the target of a redirect, which must also be in `settings.allowed_repos`."""
    repository = build_hosted_repository(new_name, settings)
    try:
        repository.check_allowed(settings)
    except PatchloopError as error:
        raise PatchloopError(f"The repository or issue has moved to {new_name}. {error}") from error
    return repository


async def fetch_repository(github: GitHubClient, repo_name: str) -> GitHubRepository:
    """Fetch a repository's metadata. After a rename, `full_name` is the new name."""
    try:
        repo, was_redirected = await github.get_resource_with_redirect(
            f"/repos/{repo_name}", GitHubRepository
        )
    except GitHubRequestError as error:
        if error.status_code != 404:
            raise
        raise PatchloopError(
            f"There is no repository {repo_name}. "
            "Check the name, and set GITHUB_TOKEN if it is private."
        ) from error
    if was_redirected and repo.full_name:
        resolve_moved_repository(repo.full_name, github.settings)
    else:
        repo.full_name = repo_name
    return repo


def _normalize_server_url(url: str) -> str:
    return re.sub(r"^(https?://)?(www\.)?", "", url.lower())
