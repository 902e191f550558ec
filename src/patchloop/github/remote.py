"""Git operations between a run's clone and a repository on GitHub. No push is ever forced."""

import re
from dataclasses import dataclass
from pathlib import Path

from patchloop.errors import Interruption
from patchloop.github.urls import build_hosted_repository
from patchloop.settings import Settings
from patchloop.workspace.git import GitError, build_token_env, run_git

_AUTHENTICATION_FAILURE = re.compile(
    r"(?i)error: 40[13]|denied|authentication failed|could not read username"
)


@dataclass(frozen=True)
class GitRemote:
    repo_name: str
    clone_directory: Path
    settings: Settings

    async def list_branches(self) -> tuple[dict[str, str], str]:
        """Return the SHA of each branch by name, and the name of the default branch."""
        output = await self._run_git(("ls-remote", "--symref"), "HEAD", "refs/heads/*")
        default_branch = re.search(r"^ref: refs/heads/(\S+)\tHEAD$", output, re.MULTILINE)
        heads = re.findall(r"^(\w+)\trefs/heads/(.+)$", output, re.MULTILINE)
        return {branch: sha for sha, branch in heads}, default_branch[1] if default_branch else ""

    async def fetch_branch(self, branch: str) -> str:
        """Fetch `branch` and return its SHA."""
        command = ("fetch", "-q", "--no-tags", "--no-recurse-submodules")
        await self._run_git(command, f"+refs/heads/{branch}:refs/patchloop/remote")
        return await run_git(self.clone_directory, "rev-parse", "refs/patchloop/remote")

    async def push_commit(self, sha: str, branch: str, *, dry_run: bool = False) -> None:
        options = ["--dry-run"] if dry_run else []
        command = ("push", "--no-follow-tags", "--recurse-submodules=no", *options)
        await self._run_git(command, f"{sha}:refs/heads/{branch}")

    async def _run_git(self, command: tuple[str, ...], *refspecs: str) -> str:
        url = build_hosted_repository(self.repo_name, self.settings).location
        env = build_token_env(url, self.settings.github_token)
        try:
            return await run_git(
                self.clone_directory, *command, "--", url, *refspecs, env=env, as_user=True
            )
        except GitError as error:
            remote_lines = re.findall(r"^(?:remote:| ! )\s*(\S.*?)\s*$", error.stderr, re.MULTILINE)
            reason = "; ".join(remote_lines[:4]) or error.reason
            hint = (
                "Set GITHUB_TOKEN to a token with contents=write on that repository."
                if _AUTHENTICATION_FAILURE.search(error.stderr)
                else "Fix the cause and try again."
            )
            raise Interruption(
                f"git {command[0]} failed on {self.repo_name} ({reason}). {hint}"
            ) from error
