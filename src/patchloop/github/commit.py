"""Create the commit to publish, with the user's git identity and signing configuration."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from patchloop.github.client import GitHubClient, fetch_or_default
from patchloop.github.schemas import GitHubUser
from patchloop.loop.description import format_title
from patchloop.loop.result import Result
from patchloop.runs.ports import PublishContext
from patchloop.text import encode_text
from patchloop.workspace.git import GitError, run_git

RUN_TRAILER = "Patchloop-Run"  # the id of the run that created the commit
ANSWERS_TRAILER = "Patchloop-Answers"  # the keys of the review comments that it addresses


async def create_commit(
    github: GitHubClient,
    context: PublishContext,
    result: Result,
    tree_sha: str,
    parents: Sequence[str],
    comment_keys: Sequence[str] = (),
) -> str:
    """Return the SHA of a new commit in `context.tree`. No ref is updated."""
    issue_number, root = result.task.number, context.tree.root
    trailers = [f"{RUN_TRAILER}: {context.run_id}"]
    if comment_keys:
        trailers.append(f"{ANSWERS_TRAILER}: {' '.join(comment_keys)}")
    paragraphs = [
        format_title(result),
        f"Fixes #{issue_number}" if issue_number and result.approved else "",
        "\n".join(trailers),
    ]
    message = encode_text("\n\n".join(filter(None, paragraphs)) + "\n")
    options = [argument for parent in parents for argument in ("-p", parent)]
    signing_query = ("config", "--type=bool", "--default=false", "commit.gpgSign")
    if await run_git(root, *signing_query, as_user=True) == "true":
        options.append("-S")
    name, email = await _read_git_identity(context) or await _fetch_token_identity(github)
    env = {
        "GIT_AUTHOR_NAME": name,
        "GIT_AUTHOR_EMAIL": email,
        "GIT_COMMITTER_NAME": name,
        "GIT_COMMITTER_EMAIL": email,
    }
    command = ("-c", "i18n.commitEncoding=UTF-8", "commit-tree", *options, tree_sha)
    return await run_git(root, *command, stdin=message, env=env, as_user=True)


async def read_trailers(root: Path, trailer_key: str, revision_range: str) -> list[str]:
    """Return one value per commit, which is empty if the commit lacks the trailer."""
    log_format = f"--format=%(trailers:key={trailer_key},valueonly,separator=%x20)%x00"
    *values, _ = (await run_git(root, "log", log_format, revision_range)).split("\0")
    return [value.strip() for value in values]


async def _read_git_identity(context: PublishContext) -> tuple[str, str] | None:
    """Return the configured name and email, including a local checkout's own configuration."""
    repository = context.assignment.repository
    directory = Path(repository.location) if repository.is_local else context.tree.root
    # Without `useConfigOnly`, git derives an identity from the login and the hostname.
    command = ("-c", "user.useConfigOnly=true", "var", "GIT_AUTHOR_IDENT")
    try:
        identity = await run_git(directory, *command, as_user=True)
    except GitError:
        return None
    name, _, remainder = identity.partition(" <")
    return name, remainder.partition(">")[0]


async def _fetch_token_identity(github: GitHubClient) -> tuple[str, str]:
    host = urlsplit(github.settings.github_server_url).hostname or "localhost"
    user = await fetch_or_default(github.get_resource("/user", GitHubUser), None)
    if user is None:  # a GitHub App's token has no user
        return "patchloop", "patchloop@localhost"
    return user.login, f"{user.id}+{user.login}@users.noreply.{host}"
