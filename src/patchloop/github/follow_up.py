"""Build a task from a pull request's unaddressed review comments and failing checks."""

from collections.abc import Sequence

import msgspec

from patchloop.errors import PatchloopError
from patchloop.github.client import GitHubClient, fetch_or_default
from patchloop.github.commit import ANSWERS_TRAILER, read_trailers
from patchloop.github.markdown import MARKER_PREFIX
from patchloop.github.permissions import has_write_access
from patchloop.github.schemas import (
    CheckRun,
    CheckRunAnnotation,
    CheckRunPage,
    CombinedCommitStatus,
    GitHubPost,
    PullRequest,
    PullRequestReview,
    ReviewComment,
)
from patchloop.github.urls import build_hosted_repository, fetch_repository
from patchloop.loop.task import Task
from patchloop.runs.ports import Assignment
from patchloop.runs.record import RunRequest
from patchloop.workspace.git import run_git
from patchloop.workspace.process import truncate_middle
from patchloop.workspace.repository import open_local_repository, resolve_commit
from patchloop.workspace.tree import WorkTree

MAX_COMMENTS = 50
MAX_CHECKS = 10
MAX_FEEDBACK_BYTES = 4000  # per comment or check
_FAILURE_STATES = ("failure", "timed_out", "error")


class FollowUpTarget(msgspec.Struct, frozen=True):
    """The pull request to update. It is stored with the run, in `Assignment.notes`."""

    number: int
    url: str
    head_sha: str = msgspec.field(name="head")  # the commit that the run started from
    head_repo: str
    comment_keys: list[str] = msgspec.field(name="answers")  # the comments that the run addresses


async def fetch_follow_up(github: GitHubClient, repo_name: str, request: RunRequest) -> Assignment:
    """Start from the pull request's diff against the merge base, so that all of it is proven."""
    if request.base or request.patch is not None:
        raise PatchloopError(
            "A pull request has its own base and patch. Omit --base and --patch-file."
        )
    settings = github.settings
    repo_name = (await fetch_repository(github, repo_name)).full_name
    pull = await github.get_resource(
        f"/repos/{repo_name}/pulls/{request.pull_request}", PullRequest
    )
    if pull.state != "open" and not request.force:
        raise PatchloopError(f"{pull.html_url} is closed. Add --force to work on it anyway.")

    repository = build_hosted_repository(repo_name, settings)
    head_revision = pull.head.sha or pull.head.ref
    async with open_local_repository(
        repository, settings, base=head_revision, token=settings.github_token
    ) as mirror:
        head_sha = await resolve_commit(mirror, head_revision)
        target_sha = await resolve_commit(mirror, pull.base.ref or "HEAD")
        merge_base = await run_git(mirror, "merge-base", target_sha, head_sha)
        start_patch = await WorkTree(mirror, merge_base).diff_tree(head_sha)
        trailers = await read_trailers(mirror, ANSWERS_TRAILER, f"{merge_base}..{head_sha}")
    addressed_keys = set(" ".join(trailers).split())

    comments = await _fetch_trusted_comments(github, repo_name, pull.number)
    pending_keys = [key for key in comments if key not in addressed_keys][:MAX_COMMENTS]
    failing_checks = await _fetch_failing_checks(github, repo_name, head_sha)
    if not pending_keys and not failing_checks:
        raise PatchloopError(
            f"{pull.html_url} has no failing check and no new review comment from a maintainer. "
            "Add a comment that says what should change, then run again."
        )

    context = [
        f"The pull request, whose change is already in the code: {pull.title}",
        truncate_middle(pull.visible_text, 2 * MAX_FEEDBACK_BYTES),
    ]
    if addressed_comments := [text for key, text in comments.items() if key in addressed_keys]:
        context += ["Comments that earlier commits answered:", *addressed_comments[-MAX_COMMENTS:]]
    task = Task(
        f"Address the feedback on pull request {pull.number}",
        "\n\n".join([*(comments[key] for key in pending_keys), *failing_checks]),
        context="\n\n".join(filter(None, context)),
        url=pull.html_url,
    )
    head_repo = (pull.head.repo and pull.head.repo.full_name) or repo_name
    target = FollowUpTarget(pull.number, pull.html_url, head_sha, head_repo, pending_keys)
    return Assignment(
        task=task,
        repository=repository,
        base=merge_base,
        branch=pull.head.ref,
        start=start_patch,
        notes=msgspec.to_builtins(target),
    )


async def _fetch_trusted_comments(
    github: GitHubClient, repo_name: str, pull_number: int
) -> dict[str, str]:
    """Return the formatted comments of maintainers and review apps, by a stable key."""
    pull_path = f"/repos/{repo_name}/pulls/{pull_number}"
    issue_path = f"/repos/{repo_name}/issues/{pull_number}"
    reviews = await fetch_or_default(
        github.list_items(f"{pull_path}/reviews", list[PullRequestReview]), []
    )
    line_comments = await github.list_items(f"{pull_path}/comments", list[ReviewComment])
    issue_comments = await fetch_or_default(
        github.list_items(f"{issue_path}/comments", list[GitHubPost]), []
    )
    inactive_review_ids = {
        review.id for review in reviews if review.state.upper() in ("PENDING", "DISMISSED")
    }
    posts: list[tuple[str, GitHubPost]] = [
        ("review", review)
        for review in reviews
        if review.state.upper() != "APPROVED" and review.id not in inactive_review_ids
    ]
    posts += [
        ("line", comment)
        for comment in line_comments
        if comment.pull_request_review_id not in inactive_review_ids
    ]
    posts += [
        ("comment", comment)
        for comment in issue_comments
        if not comment.is_from_bot and not comment.has_marker(MARKER_PREFIX)
    ]
    trusted_authors = await _find_trusted_authors(github, repo_name, [post for _, post in posts])
    return {
        f"{kind}-{post.id}": f"{post.author} wrote{_format_location(post)}:\n"
        + truncate_middle(post.visible_text, MAX_FEEDBACK_BYTES)
        for kind, post in posts
        if post.author in trusted_authors and post.visible_text.lower() not in ("", "/patchloop")
    }


async def _find_trusted_authors(
    github: GitHubClient, repo_name: str, posts: Sequence[GitHubPost]
) -> set[str]:
    """Anyone can comment on a public pull request, but only these authors may direct a push."""
    trusted = {post.author for post in posts if post.is_from_maintainer or post.is_from_bot}
    # `author_association` does not show a private organization membership, so query the others.
    associations = {
        post.author: post.author_association for post in posts if post.author not in trusted
    }
    for author, association in associations.items():
        can_write = await fetch_or_default(has_write_access(github, repo_name, author), False)
        if can_write or association is None:  # None: the server does not send this field
            trusted.add(author)
    return trusted


def _format_location(post: GitHubPost) -> str:
    if not isinstance(post, ReviewComment):
        return ""
    location = f" on {post.path}"
    if post.line:
        location += f":{post.line}"
    elif post.original_line:
        location += f":{post.original_line} (which has changed since)"
    if hunk_lines := post.diff_hunk.splitlines():  # the hunk ends at the commented line
        location += f", at `{hunk_lines[-1][1:].strip()[:200]}`"
    return location


async def _fetch_failing_checks(github: GitHubClient, repo_name: str, sha: str) -> list[str]:
    """Return one formatted report per failing check run or commit status."""
    commit_path = f"/repos/{repo_name}/commits/{sha}"

    async def list_failing_check_runs() -> list[CheckRun]:
        return [
            check_run
            async for page in github.iterate_pages(f"{commit_path}/check-runs", CheckRunPage)
            for check_run in page.check_runs
            if check_run.conclusion in _FAILURE_STATES
        ]

    check_runs = await fetch_or_default(list_failing_check_runs(), [])
    combined_status = await fetch_or_default(
        github.get_resource(f"{commit_path}/status", CombinedCommitStatus, per_page=100),
        CombinedCommitStatus(),
    )
    statuses = [status for status in combined_status.statuses if status.state in _FAILURE_STATES]
    reports = [
        (check_run.name, await _fetch_check_output(github, repo_name, check_run))
        for check_run in check_runs[:MAX_CHECKS]
    ]
    reports += [(status.context, status.description or "") for status in statuses[:MAX_CHECKS]]
    return [
        f"The check `{name}` fails.\n{truncate_middle(output, MAX_FEEDBACK_BYTES)}".strip()
        for name, output in reports
    ]


async def _fetch_check_output(github: GitHubClient, repo_name: str, check_run: CheckRun) -> str:
    if not (output := check_run.output):
        return ""
    lines = [output.title, output.summary]
    if output.annotations_count:
        path = f"/repos/{repo_name}/check-runs/{check_run.id}/annotations"
        request = github.get_resource(path, list[CheckRunAnnotation])
        lines += [
            f"{annotation.path}:{annotation.start_line}: {annotation.message}"
            for annotation in await fetch_or_default(request, [])
        ]
    return "\n".join(filter(None, [*lines, output.text]))
