"""Publish a result as a commit, a push and a draft pull request.

Each step reads the current state on GitHub first, so any worker can repeat it after a crash.
"""

import asyncio
import itertools
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from patchloop.errors import Interruption, PatchloopError
from patchloop.github.client import GitHubClient, GitHubRequestError, fetch_or_default
from patchloop.github.commit import RUN_TRAILER, create_commit, read_trailers
from patchloop.github.follow_up import FollowUpTarget
from patchloop.github.markdown import build_marker
from patchloop.github.pull_requests import PullRequestApi
from patchloop.github.remote import GitRemote
from patchloop.github.schemas import GitHubRepository, PullRequest
from patchloop.github.status_comment import upsert_comment
from patchloop.github.urls import fetch_repository, resolve_repository_name
from patchloop.loop.description import render_description
from patchloop.loop.result import Result
from patchloop.runs.ports import Publication, PublishContext
from patchloop.settings import Settings
from patchloop.workspace.git import run_git

FORK_TIMEOUT = 300  # seconds


class GitHubPublisher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def check_publishable(self, context: PublishContext) -> None:
        async with GitHubClient(self._settings) as github:
            strategy = await _select_strategy(github, context)
            await strategy.check_publishable()

    async def publish_result(
        self, context: PublishContext, result: Result, description: str
    ) -> Publication:
        async with GitHubClient(self._settings) as github:
            try:
                strategy = await _select_strategy(github, context)
                return await strategy.publish_result(result, description)
            except GitHubRequestError as error:
                raise Interruption(str(error)) from error


async def _select_strategy(
    github: GitHubClient, context: PublishContext
) -> _NewPullRequestStrategy | _FollowUpStrategy:
    repo_name = await resolve_repository_name(context.assignment.repository, github.settings)
    if not github.settings.github_token:
        raise PatchloopError("Publishing needs a token. Set GITHUB_TOKEN, or run `gh auth login`.")
    repo = await fetch_repository(github, repo_name)
    if repo.archived:
        raise PatchloopError(f"{repo_name} is archived and accepts no pull request. Use --dry-run.")
    if notes := context.assignment.notes:
        return _FollowUpStrategy(github, context, repo, msgspec.convert(notes, FollowUpTarget))
    return _NewPullRequestStrategy(github, context, repo)


@dataclass
class _PublishStrategy:
    github: GitHubClient
    context: PublishContext
    repo: GitHubRepository

    def _get_remote(self, repo_name: str) -> GitRemote:
        return GitRemote(repo_name, self.context.tree.root, self.github.settings)

    async def _check_push_access(self, remote: GitRemote) -> None:
        """The API reports the user's permissions. Only a push tests the token's."""
        branch = f"patchloop-{self.context.run_id}"
        await remote.push_commit(self.context.tree.base, branch, dry_run=True)

    async def _write_publishable_tree(self, result: Result, parent_sha: str) -> str:
        """Return the SHA of the patched tree, after checking its changes from `parent_sha`."""
        tree, request = self.context.tree, self.context.request
        tree_sha = await tree.write_patched_tree(result.patch)
        changes = await run_git(tree.root, "diff-tree", "-z", "--name-only", parent_sha, tree_sha)
        if not changes:
            raise PatchloopError("The run changed nothing, so there is nothing to publish.")
        if ".github" in changes.lower().split("\0") and not request.allow_github_changes:
            raise Interruption(
                "The patch changes .github/, whose workflows run with the repository's secrets. "
                "Review it, then resume with --allow-github-changes to publish it."
            )
        return tree_sha

    async def _push_commit(self, remote: GitRemote, sha: str, branch: str) -> None:
        await self.context.confirm_lease()
        await remote.push_commit(sha, branch)

    async def _list_run_ids(self, start_sha: str, end_sha: str) -> list[str]:
        """Return the run id of each commit in a range, or "" if no run created the commit."""
        return await read_trailers(self.context.tree.root, RUN_TRAILER, f"{start_sha}..{end_sha}")


@dataclass
class _FollowUpStrategy(_PublishStrategy):
    """Add one commit and one comment to an existing pull request."""

    target: FollowUpTarget

    async def check_publishable(self) -> None:
        await self._check_push_access(await self._resolve_head_remote())

    async def publish_result(self, result: Result, description: str) -> Publication:
        context, target = self.context, self.target
        remote = await self._resolve_head_remote()
        tip_sha = await remote.fetch_branch(context.branch)
        if context.run_id not in await self._list_run_ids(context.tree.base, tip_sha):
            if tip_sha != target.head_sha:
                raise PatchloopError(
                    f"{context.branch} got new commits during the run, and the proof does not "
                    f"cover them. Run `patchloop run {target.url}` again."
                )
            tree_sha = await self._write_publishable_tree(result, tip_sha)
            commit_sha = await create_commit(
                self.github, context, result, tree_sha, [tip_sha], target.comment_keys
            )
            await self._push_commit(remote, commit_sha, context.branch)
        await context.confirm_lease()
        # `description` follows the repository's pull request template, which a comment omits.
        text, marker = render_description(result), build_marker("follow-up", context.run_id)
        await upsert_comment(self.github, self.repo.full_name, target.number, marker, text)
        return Publication(target.url, context.branch)

    async def _resolve_head_remote(self) -> GitRemote:
        remote, branch = self._get_remote(self.target.head_repo), self.context.branch
        branches, default_branch = await remote.list_branches()
        if branch == default_branch or branch not in branches:
            state = "the default branch" if branch == default_branch else "no longer a branch"
            raise PatchloopError(
                f"{branch} is {state} of {remote.repo_name}, so nothing is pushed to it. "
                "Use --dry-run, and apply the patch yourself."
            )
        return remote


class _NewPullRequestStrategy(_PublishStrategy):
    """Push a branch, to a fork if necessary, and open its pull request."""

    async def check_publishable(self) -> None:
        if restriction := self.repo.pull_request_restriction:
            raise PatchloopError(f"{self.repo.full_name} {restriction}. Use --dry-run.")
        await self._resolve_target_branch()
        if not self.repo.is_read_only:
            await self._check_push_access(self._get_remote(self.repo.full_name))

    async def publish_result(self, result: Result, description: str) -> Publication:
        context, root, base_sha = self.context, self.context.tree.root, self.context.tree.base
        tree_sha = await self._write_publishable_tree(result, base_sha)
        target_branch, target_sha = await self._resolve_target_branch()
        if self.repo.is_read_only:
            remote = await self._ensure_fork()
        else:
            remote = self._get_remote(self.repo.full_name)
        pull_api = PullRequestApi(self.github, self.repo.full_name, remote.repo_name, context)

        branches, default_branch = await remote.list_branches()
        for suffix in itertools.count(1):
            branch = context.branch if suffix == 1 else f"{context.branch}-{suffix}"
            pulls = await pull_api.list_for_branch(branch)
            if published := next((p for p in pulls if p.has_marker(pull_api.marker)), None):
                return Publication(published.html_url, branch)
            tip_sha = await remote.fetch_branch(branch) if branch in branches else None
            if branch not in (default_branch, target_branch) and (
                tip_sha is None
                or await self._can_reuse_branch(tip_sha, target_sha, tree_sha, pulls)
            ):
                break

        is_current = was_pushed = False
        parents = [base_sha]
        if tip_sha:
            is_current = await self._has_patch(tip_sha, tree_sha)
            was_pushed = context.run_id in await self._list_run_ids(target_sha, tip_sha)
            has_base = await _is_ancestor(root, base_sha, tip_sha)
            parents = [tip_sha] if has_base else [tip_sha, base_sha]
        if not is_current and not was_pushed:
            commit_sha = await create_commit(self.github, context, result, tree_sha, parents)
            await self._push_commit(remote, commit_sha, branch)

        title, _, body = description.removeprefix("# ").strip().partition("\n\n")
        commit_count = await run_git(root, "rev-list", "--count", f"{base_sha}..{target_sha}")
        if commit_count != "0":
            body += f"\n\nThe proof ran on {base_sha[:10]}. "
            body += f"Commits on the base branch since: {commit_count}."
        # If the branch has changed since this run's push, `body` no longer describes it.
        pull = await pull_api.open_pull_request(
            branch, target_branch, title, body, overwrite=is_current or not was_pushed
        )
        return Publication(pull.html_url, branch)

    async def _has_patch(self, tip_sha: str, tree_sha: str) -> bool:
        """Whether `tip_sha` has exactly the patched tree, and descends from the run's base."""
        root = self.context.tree.root
        if await run_git(root, "rev-parse", f"{tip_sha}^{{tree}}") != tree_sha:
            return False
        return await _is_ancestor(root, self.context.tree.base, tip_sha)

    async def _can_reuse_branch(
        self, tip_sha: str, target_sha: str, tree_sha: str, pulls: list[PullRequest]
    ) -> bool:
        """Whether an existing branch belongs to this run or to earlier runs on the same issue."""
        run_ids = await self._list_run_ids(target_sha, tip_sha)
        open_pull = next((pull for pull in pulls if pull.state == "open"), None)
        if self.context.run_id in run_ids:
            return True
        if pulls and not open_pull:
            return False  # the earlier pull request was merged or closed
        if await self._has_patch(tip_sha, tree_sha):
            return True
        if not self.context.assignment.task.number:
            return False  # a different task with the same branch name
        # The new commit replaces the tree, so every commit since the base must come from a run.
        if run_ids and all(await self._list_run_ids(self.context.tree.base, tip_sha)):
            return True
        if open_pull:
            raise Interruption(
                f"{open_pull.html_url} is already open for this issue, with commits that this "
                "patch would undo. Close it and resume, or pass its URL to `patchloop run`."
            )
        return False

    async def _resolve_target_branch(self) -> tuple[str, str]:
        """Return the name and SHA of the branch to merge into.

        It must contain the run's base, or the pull request would include unrelated commits.
        """
        remote, base_sha = self._get_remote(self.repo.full_name), self.context.tree.base
        branches, default_branch = await remote.list_branches()
        requested_base = self.context.request.base or ""
        branches_at_base = [branch for branch, sha in branches.items() if sha == base_sha]
        candidates = [
            requested_base.removeprefix("refs/heads/").removeprefix("origin/"),
            self.repo.default_branch or default_branch,
            *branches_at_base,
        ]
        for branch in candidates:
            if branch in branches_at_base:
                return branch, base_sha
            if branch in branches:
                tip_sha = await remote.fetch_branch(branch)
                if await _is_ancestor(remote.clone_directory, base_sha, tip_sha):
                    return branch, tip_sha
        raise Interruption(
            f"The run's base, {base_sha[:10]}, is not on the default branch of "
            f"{remote.repo_name}, so a pull request would include other commits too. "
            "Push them, or pass a branch with --base."
        )

    async def _ensure_fork(self) -> GitRemote:
        """Create a fork and wait until it is ready. GitHub returns an existing fork instead."""
        await self.context.confirm_lease()
        fork = await self.github.create_resource(
            f"/repos/{self.repo.full_name}/forks", GitHubRepository, {}
        )
        remote = self._get_remote(fork.full_name)
        poll_interval, deadline = 0.4, time.monotonic() + FORK_TIMEOUT
        while time.monotonic() < deadline:
            request = self.github.get_resource(f"/repos/{fork.full_name}", GitHubRepository)
            if await fetch_or_default(request, None):
                with suppress(Interruption):
                    await remote.list_branches()
                    return remote
            await asyncio.sleep(poll_interval)
            poll_interval = min(2 * poll_interval, 10)
        raise Interruption(
            f"The fork {fork.full_name} is not ready after {FORK_TIMEOUT} s. Try again later."
        )


async def _is_ancestor(root: Path, ancestor_sha: str, descendant_sha: str) -> bool:
    return not await run_git(root, "rev-list", "-1", ancestor_sha, f"^{descendant_sha}")
