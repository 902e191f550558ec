"""Build a task from an issue, its newest comments, and the commits and PRs that reference it."""

from pathlib import Path

from patchloop.errors import PatchloopError
from patchloop.github.client import GitHubClient, GitHubRequestError, fetch_or_default
from patchloop.github.follow_up import fetch_follow_up
from patchloop.github.markdown import MARKER_PREFIX
from patchloop.github.schemas import GitHubIssue, GitHubPost, IssueTimelineEvent
from patchloop.github.urls import (
    extract_repository_name,
    fetch_repository,
    resolve_moved_repository,
    resolve_repository_name,
)
from patchloop.loop.task import Task
from patchloop.runs.ports import Assignment
from patchloop.runs.record import RunRequest
from patchloop.settings import Settings
from patchloop.text import decode_text
from patchloop.workspace.git import run_git_bytes
from patchloop.workspace.process import truncate_middle
from patchloop.workspace.repository import Repository, open_local_repository, resolve_commit

MAX_COMMENT_BYTES = 4000
MAX_REFERENCING_COMMITS = 10
MAX_REFERENCES = 20
MAX_TIMELINE_EVENTS = 300


class GitHubSource:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def fetch_assignment(self, request: RunRequest) -> Assignment:
        repository = Repository.parse_location(request.repo, self._settings)
        repo_name = await resolve_repository_name(repository, self._settings)
        async with GitHubClient(self._settings) as github:
            if request.pull_request:
                return await fetch_follow_up(github, repo_name, request)
            issue, was_redirected = await _fetch_issue(github, repo_name, request)
            if was_redirected:
                repository, repo_name = await _resolve_moved_issue(
                    github, repository, repo_name, issue
                )
            sections = [
                await _fetch_comments(github, repo_name, issue.number),
                await _fetch_references(github, repo_name, issue.number, repository, request.base),
            ]
        task = Task(
            issue.title.strip(),
            issue.visible_text,
            context="\n\n".join(filter(None, sections)),
            number=issue.number,
            url=issue.html_url or None,
        )
        return Assignment(task=task, repository=repository, base=request.base)


async def list_labelled_issues(location: str, label: str, settings: Settings) -> list[int]:
    """Return the numbers of the open issues that have `label`, oldest first."""
    if not label.strip():
        raise PatchloopError("The label is empty. Pass the name of a label.")
    repository = Repository.parse_location(location, settings)
    repo_name = await resolve_repository_name(repository, settings)
    async with GitHubClient(settings) as github:
        repo = await fetch_repository(github, repo_name)
        issues = await github.list_items(
            f"/repos/{repo.full_name}/issues", list[GitHubIssue], labels=label.strip(), state="open"
        )
    return sorted({issue.number for issue in issues if issue.pull_request is None})


async def _fetch_issue(
    github: GitHubClient, repo_name: str, request: RunRequest
) -> tuple[GitHubIssue, bool]:
    """Return the issue, and whether the request was redirected."""
    reference = f"{repo_name}#{request.issue}"
    try:
        issue, was_redirected = await github.get_resource_with_redirect(
            f"/repos/{repo_name}/issues/{request.issue}", GitHubIssue
        )
    except GitHubRequestError as error:
        if error.status_code == 410:
            raise PatchloopError(
                f"Issue {reference} was deleted, or the repository has issues disabled. "
                "Use --task instead."
            ) from error
        if error.status_code == 404:
            raise PatchloopError(
                f"Issue {reference} was not found. Check the name and the number, "
                "and that GITHUB_TOKEN can read the repository if it is private."
            ) from error
        raise
    if issue.pull_request is not None:
        raise PatchloopError(
            f"{reference} is a pull request, not an issue. To address its review, run "
            f"`patchloop run {github.settings.github_server_url}/{repo_name}/pull/{request.issue}`."
        )
    if issue.state == "closed" and not request.force:
        reason = f" as {issue.state_reason.replace('_', ' ')}" if issue.state_reason else ""
        raise PatchloopError(
            f"Issue {reference} is closed{reason}. Add --force to work on it anyway."
        )
    return issue, was_redirected


async def _resolve_moved_issue(
    github: GitHubClient, repository: Repository, old_name: str, issue: GitHubIssue
) -> tuple[Repository, str]:
    """Return the repository and its name after a repository rename or an issue transfer."""
    new_name = (
        extract_repository_name(issue.html_url)
        or (await fetch_repository(github, old_name)).full_name
    )
    if not repository.is_local:
        return resolve_moved_repository(new_name, github.settings), new_name
    # A local checkout is still the right code after a rename, but not after a transfer.
    _, was_renamed = await github.get_resource_with_redirect(f"/repos/{old_name}", dict)
    if was_renamed:
        return repository, new_name
    raise PatchloopError(f"The issue has moved to another repository. Run {issue.html_url}.")


async def _fetch_comments(github: GitHubClient, repo_name: str, issue_number: int) -> str:
    """Return the prompt section with the newest comments, or "" if there are none."""
    if not (limit := github.settings.max_issue_comments):
        return ""
    # Fetch twice the limit, because patchloop's own status comments are then filtered out.
    path = f"/repos/{repo_name}/issues/{issue_number}/comments"
    comments = [
        _format_comment(comment)
        for comment in await github.list_last_items(path, list[GitHubPost], 2 * limit)
        if comment.visible_text and not comment.has_marker(MARKER_PREFIX)
    ]
    if not comments:
        return ""
    return "\n\n".join(["The newest comments, oldest first:", *comments[-limit:]])


def _format_comment(comment: GitHubPost) -> str:
    author = f"{comment.author} (maintainer)" if comment.is_from_maintainer else comment.author
    return f"{author} wrote:\n{truncate_middle(comment.visible_text, MAX_COMMENT_BYTES)}"


async def _fetch_references(
    github: GitHubClient,
    repo_name: str,
    issue_number: int,
    repository: Repository,
    base: str | None,
) -> str:
    """Return the prompt section with the commits and pull requests that reference the issue.

    It lets the planner decline an issue that is fixed but still open.
    """
    settings = github.settings
    async with open_local_repository(
        repository, settings, base=base, token=settings.github_token
    ) as directory:
        commits = await _find_referencing_commits(directory, base, repo_name, issue_number)
    references = [
        f"commit {sha[:10]}, which this code includes: {subject}"
        for sha, subject in commits.items()
    ]
    path = f"/repos/{repo_name}/issues/{issue_number}/timeline"
    request = github.list_last_items(path, list[IssueTimelineEvent], MAX_TIMELINE_EVENTS)
    for event in reversed(await fetch_or_default(request, [])):
        if event.commit_id and event.commit_id not in commits:
            references.append(f"commit {event.commit_id[:10]}, which this code may not include")
        elif event.source and (pull := event.source.issue) and pull.pull_request is not None:
            state = "merged" if pull.pull_request.merged_at else pull.state
            pull_name = f"{extract_repository_name(pull.html_url) or ''}#{pull.number}"
            references.append(f"pull request {pull_name} ({state}): {pull.title}")
    if not references:
        return ""
    bullets = [f"- {reference[:300]}" for reference in dict.fromkeys(references)][:MAX_REFERENCES]
    return "\n".join(["These already cite the issue. Check whether they solved it:", *bullets])


async def _find_referencing_commits(
    directory: Path, base: str | None, repo_name: str, issue_number: int
) -> dict[str, str]:
    """Return the subject, by SHA, of each commit up to `base` that references the issue."""
    pattern = f"((^|[^[:alnum:]&])(#|gh-)|{repo_name}(#|/issues/)){issue_number}($|[^[:alnum:]])"
    options = (
        "--extended-regexp",
        "--regexp-ignore-case",
        f"--grep={pattern}",
        f"--max-count={MAX_REFERENCING_COMMITS}",
        "--no-show-signature",
        "--format=%H %s",
    )
    base_sha = await resolve_commit(directory, base or "HEAD")
    output = await run_git_bytes(directory, "log", *options, base_sha, "--", as_user=True)
    return {line[:40]: line[41:] for line in decode_text(output).split("\n") if line}
