"""Decide which GitHub events start a run, for both webhooks and the Action."""

import re
from dataclasses import dataclass, replace

import msgspec

from patchloop.errors import PatchloopError
from patchloop.github.client import GitHubClient
from patchloop.github.permissions import has_write_access
from patchloop.github.schemas import (
    GitHubIssue,
    GitHubPost,
    GitHubRepository,
    GitHubUser,
    PullRequest,
    PullRequestReview,
)
from patchloop.github.urls import build_hosted_repository, disambiguate_repository_name
from patchloop.runs.record import RunRequest
from patchloop.settings import Settings

_SLASH_COMMAND = re.compile(r"/patchloop(\s|$)", re.IGNORECASE)
_REPOSITORY_NAME = re.compile(r"[\w-][\w.-]{0,99}/(?!\.\.?\Z)[\w.-]{1,100}", re.ASCII)


class _IssueLabel(msgspec.Struct):
    name: str


class _EventPayload(msgspec.Struct):
    repository: GitHubRepository
    sender: GitHubUser
    action: str = ""
    issue: GitHubIssue | None = None
    label: _IssueLabel | None = None
    comment: GitHubPost | None = None
    review: PullRequestReview | None = None
    pull_request: PullRequest | None = None


@dataclass(frozen=True)
class Trigger:
    repo_name: str
    request: RunRequest
    sender: str
    # Set for a review, which starts a run only if an earlier run opened this pull request.
    reviewed_pr_url: str | None = None

    def is_repository_allowed(self, settings: Settings) -> bool:
        """Unlike on the command line, an empty `settings.allowed_repos` allows no repository."""
        try:
            build_hosted_repository(self.repo_name, settings).check_allowed(settings)
        except PatchloopError:
            return False
        return bool(settings.allowed_repos)

    async def is_sender_authorized(self, settings: Settings) -> bool:
        """Require write access: labelling needs only triage access, and commenting needs none."""
        async with GitHubClient(settings) as github:
            return await has_write_access(github, self.repo_name, self.sender)


def parse_event(event_name: str, body: bytes, settings: Settings) -> Trigger | None:
    """Return the trigger for an event's JSON `body`, or None if the event starts no run."""
    if event_name not in ("issues", "issue_comment", "pull_request_review"):
        return None
    try:
        payload = msgspec.json.decode(body, type=_EventPayload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PatchloopError(f"The `{event_name}` payload is invalid: {error}.") from error
    repo_name, sender = payload.repository.full_name, payload.sender.login
    if not _REPOSITORY_NAME.fullmatch(repo_name):
        raise PatchloopError(f"The `{event_name}` payload has an invalid `repository.full_name`.")
    if not sender.strip("."):
        raise PatchloopError(f"The `{event_name}` payload has an invalid `sender.login`.")
    location = disambiguate_repository_name(repo_name, settings)
    request = RunRequest(repo=location, create_pr=True, report_progress=True)
    issue, pull, review = payload.issue, payload.pull_request, payload.review
    match event_name, payload.action:
        case "issues", "labeled" if payload.label:
            is_requested = payload.label.name.casefold() == settings.trigger_label.casefold()
        case "issue_comment", "created" if payload.comment:
            is_requested = bool(_SLASH_COMMAND.match(payload.comment.visible_text))
        case "pull_request_review", "submitted" if review and pull and pull.state == "open":
            if review.state.lower() not in ("changes_requested", "commented"):
                return None
            request = replace(request, pull_request=pull.number)
            return Trigger(repo_name, request, sender, pull.html_url)
        case _:
            return None
    if not (is_requested and issue and issue.state == "open"):
        return None
    if issue.pull_request is None:
        return Trigger(repo_name, replace(request, issue=issue.number), sender)
    return Trigger(repo_name, replace(request, pull_request=issue.number), sender)
