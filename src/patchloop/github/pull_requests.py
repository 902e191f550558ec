"""Find, open or update the pull request of a branch, without ever opening a duplicate."""

from dataclasses import dataclass

from patchloop.errors import Interruption
from patchloop.github.client import GitHubClient, GitHubRequestError
from patchloop.github.markdown import build_marker
from patchloop.github.schemas import PullRequest
from patchloop.runs.ports import PublishContext


@dataclass(frozen=True)
class PullRequestApi:
    github: GitHubClient
    repo_name: str
    head_repo_name: str  # `repo_name`, or a fork of it
    context: PublishContext

    @property
    def marker(self) -> str:
        return build_marker("run", self.context.run_id)

    async def list_for_branch(self, branch: str) -> list[PullRequest]:
        """List the open and closed pull requests whose head is `branch`."""
        pulls = await self.github.list_items(
            f"/repos/{self.repo_name}/pulls",
            list[PullRequest],
            head=self._qualify_branch(branch),
            state="all",
        )
        return [pull for pull in pulls if pull.head.ref in ("", branch)]

    async def open_pull_request(
        self, branch: str, base_branch: str, title: str, body: str, *, overwrite: bool
    ) -> PullRequest:
        """Open a draft, or return the open pull request. `overwrite` updates its title and body."""
        path = f"/repos/{self.repo_name}/pulls"
        content = {"title": title, "body": f"{body}\n\n{self.marker}"}

        async def find_open_pull() -> PullRequest | None:
            pulls = await self.list_for_branch(branch)
            return next((pull for pull in pulls if pull.state == "open"), None)

        if pull := await find_open_pull():
            if overwrite:
                await self.context.confirm_lease()
                await self.github.update_resource(f"{path}/{pull.number}", **content)
            return pull
        head = branch if self.head_repo_name == self.repo_name else self._qualify_branch(branch)
        for draft in (True, False) if self.context.request.allow_ready_pr else (True,):
            await self.context.confirm_lease()
            fields = {**content, "head": head, "base": base_branch, "draft": draft}
            try:
                return await self.github.create_resource(path, PullRequest, fields, find_open_pull)
            except GitHubRequestError as error:
                # GitHub has no error code for either case: only its message identifies them.
                if "already exists" in error.api_message and (pull := await find_open_pull()):
                    return pull
                if error.status_code != 422 or "draft" not in error.api_message.lower():
                    raise
        raise Interruption(
            f"{self.repo_name} does not support draft pull requests. The branch {branch} is "
            "pushed: resume with --allow-ready-pr to open a regular pull request."
        )

    def _qualify_branch(self, branch: str) -> str:
        """Return `owner:branch`."""
        return f"{self.head_repo_name.partition('/')[0]}:{branch}"
