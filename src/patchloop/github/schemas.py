"""The fields that patchloop reads from GitHub's responses.

Most have a default, because older servers and restricted tokens omit fields.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

from patchloop.github.markdown import strip_html_comments
from patchloop.text import encode_text

IssueNumber = Annotated[int, Meta(ge=1, lt=2**31)]


class GitHubUser(Struct):
    id: int = 0
    login: str = "ghost"  # GitHub's login for a deleted account
    type: str = "User"


class RepositoryPermissions(Struct):
    pull: bool = True
    push: bool = True


class CollaboratorPermission(Struct):
    permission: str = "none"


class GitHubRepository(Struct):
    full_name: str = ""
    default_branch: str = ""
    permissions: RepositoryPermissions | None = None  # absent for some tokens
    archived: bool = False
    allow_forking: bool = True
    has_pull_requests: bool = True
    pull_request_creation_policy: str = "all"

    @property
    def is_read_only(self) -> bool:
        """An app's token always gets `pull: false, push: false`, which means unknown."""
        return bool(self.permissions and self.permissions.pull and not self.permissions.push)

    @property
    def pull_request_restriction(self) -> str | None:
        """The reason why this token cannot open a pull request, if there is one."""
        if not self.has_pull_requests:
            return "has pull requests turned off"
        if self.is_read_only and self.pull_request_creation_policy == "collaborators_only":
            return "accepts pull requests from collaborators only"
        if self.is_read_only and not self.allow_forking:
            return "cannot be forked, and you have no write access"
        return None


class GitHubPost(Struct, kw_only=True):
    """An issue comment, and the base class of issues, pull requests and reviews."""

    id: int = 0
    body: str | None = None
    user: GitHubUser | None = None
    author_association: str | None = None

    @property
    def author(self) -> str:
        return (self.user or GitHubUser()).login

    @property
    def visible_text(self) -> str:
        """`body` without hidden text, such as the hints in an issue template."""
        body = encode_text(self.body or "").decode().replace("\r\n", "\n")
        return strip_html_comments(body).strip()

    @property
    def is_from_maintainer(self) -> bool:
        return self.author_association in ("OWNER", "MEMBER", "COLLABORATOR")

    @property
    def is_from_bot(self) -> bool:
        return (self.user or GitHubUser()).type == "Bot"

    def has_marker(self, marker: str) -> bool:
        return marker in (self.body or "")


class PullRequestLink(Struct):
    merged_at: str | None = None


class GitHubIssue(GitHubPost, kw_only=True):
    number: IssueNumber
    title: str = ""
    state: str = "open"
    state_reason: str | None = None
    html_url: str = ""
    pull_request: PullRequestLink | None = None  # set if this issue is a pull request


class PullRequestBranch(Struct):
    ref: str = ""
    sha: str = ""
    repo: GitHubRepository | None = None


class PullRequest(GitHubPost, kw_only=True):
    number: IssueNumber
    html_url: str
    title: str = ""
    state: str = "open"
    head: PullRequestBranch = field(default_factory=PullRequestBranch)
    base: PullRequestBranch = field(default_factory=PullRequestBranch)


class PullRequestReview(GitHubPost, kw_only=True):
    state: str = ""


class ReviewComment(GitHubPost, kw_only=True):
    path: str = ""
    line: int | None = None
    original_line: int | None = None
    diff_hunk: str = ""
    pull_request_review_id: int | None = None


class CrossReferenceSource(Struct):
    issue: GitHubIssue | None = None


class IssueTimelineEvent(Struct):
    event: str | None = None
    commit_id: str | None = None
    source: CrossReferenceSource | None = None


class CheckRunOutput(Struct):
    title: str | None = None
    summary: str | None = None
    text: str | None = None
    annotations_count: int = 0


class CheckRun(Struct):
    id: int = 0
    name: str = ""
    conclusion: str | None = None
    output: CheckRunOutput | None = None


class CheckRunPage(Struct):
    check_runs: list[CheckRun] = []


class CheckRunAnnotation(Struct):
    path: str = ""
    start_line: int = 0
    message: str | None = None


class CommitStatus(Struct):
    state: str = ""
    context: str = ""
    description: str | None = None


class CombinedCommitStatus(Struct):
    statuses: list[CommitStatus] = []
