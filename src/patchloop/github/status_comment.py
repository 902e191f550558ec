"""Report a run's progress in one comment on its issue, which is edited at each stage."""

from patchloop.github.client import GitHubClient, GitHubRequestError
from patchloop.github.markdown import build_marker
from patchloop.github.schemas import GitHubPost
from patchloop.github.urls import extract_repository_name, resolve_repository_name
from patchloop.loop.markdown import format_inline_text
from patchloop.runs.record import Run, RunRequest
from patchloop.settings import Settings
from patchloop.workspace.repository import Repository

_STATUS_PHRASES = {
    "queued": "has queued this",
    "running": "is working on this",
    "interrupted": "was stopped. Its operator can resume the run",
    "approved": "has a change that is **approved**",
    "unproven": "has a change, but it is **unproven**",
    "failed": "**failed** to solve this",
    "declined": "**declined** this",
    "over_budget": "stopped at its **budget**",
}


class StatusCommentReporter:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Without this cache, each stage would read all of the issue's comments.
        self._comments_by_run_id: dict[str, GitHubPost] = {}

    async def report_progress(self, request: RunRequest, run: Run) -> None:
        if not (issue_number := run.issue or request.number):
            return
        repo_name = extract_repository_name(run.url or "") or await resolve_repository_name(
            Repository.parse_location(request.repo, self._settings), self._settings
        )
        cached_comment = self._comments_by_run_id.pop(run.run_id, None)
        if not run.active:  # another worker may have finished the run and edited the comment
            cached_comment = None
        marker = build_marker("status", run.run_id)
        async with GitHubClient(self._settings) as github:
            comment = await upsert_comment(
                github, repo_name, issue_number, marker, _format_status(run), cached_comment
            )
        if run.active:
            self._comments_by_run_id[run.run_id] = comment


async def upsert_comment(
    github: GitHubClient,
    repo_name: str,
    issue_number: int,
    marker: str,
    text: str,
    cached_comment: GitHubPost | None = None,
) -> GitHubPost:
    """Edit the comment that contains `marker`, or create it."""
    path = f"/repos/{repo_name}/issues/{issue_number}/comments"
    body = github.settings.redact_secrets(f"{text}\n\n{marker}")

    async def find_comment() -> GitHubPost | None:
        # Take the first match: a later one is a reply that quotes it.
        comments = await github.list_items(path, list[GitHubPost])
        return next((comment for comment in comments if comment.has_marker(marker)), None)

    comment = cached_comment or await find_comment()
    if comment and comment.body != body:
        try:
            await github.update_resource(
                f"/repos/{repo_name}/issues/comments/{comment.id}", body=body
            )
        except GitHubRequestError as error:
            if error.status_code != 404:
                raise
            comment = None  # it was deleted
    if not comment:
        comment = await github.create_resource(path, GitHubPost, {"body": body}, find_comment)
    return GitHubPost(id=comment.id, body=body)


def _format_status(run: Run) -> str:
    stage = f": {format_inline_text(run.stage)}" if run.status == "running" and run.stage else ""
    # The comment is public, and an interruption's reason concerns the operator's machine and keys.
    hide_reason = run.active or run.status == "interrupted"
    cost = "unknown" if run.cost_usd is None else f"${run.cost_usd:.2f}"
    paragraphs = [
        f"patchloop {_STATUS_PHRASES[run.status]}{stage}.",
        "" if hide_reason else format_inline_text(run.reason, 1000),
        f"Pull request: {run.pr_url}" if run.pr_url else "",
        f"Run `{run.run_id}`. Cost: {cost}.",
    ]
    return "\n\n".join(filter(None, paragraphs))
