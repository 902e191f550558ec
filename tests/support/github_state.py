"""A repository on the fake GitHub server: its state and its REST routes."""

import itertools
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.repos import commit_files, run_git

ROUTES = {("GET", "/user"): lambda server, call: {"login": server.login, "id": 7}}
_id_counter = itertools.count(1000)


def register_route(method, path=""):
    """Decorate the handler for a `path` below `/repos/{owner}/{repo}`."""
    return lambda handler: ROUTES.setdefault((method, "/repos/{owner}/{repo}" + path), handler)


class HttpErrorResponse(Exception):
    def __init__(self, status, message, *errors, headers=()):
        self.status, self.headers = status, dict(headers)
        details = [error if isinstance(error, dict) else {"message": error} for error in errors]
        self.body = {"message": message, "errors": details}


def _create_list_dict():
    return defaultdict(list)


def _build_post(body, user, association="MEMBER", **fields):
    author = user and {"login": user, "type": "Bot" if user.endswith("[bot]") else "User"}
    return dict(
        id=next(_id_counter), body=body, user=author, author_association=association, **fields
    )


@dataclass(eq=False)
class FakeRepository:
    server: object
    name: str
    path: Path  # the bare repository
    default_branch: str = "main"
    private: bool = False
    can_push: bool = True  # the token's owner has write access
    token_can_push: bool = True  # the API reports the owner's permissions, not the token's
    drafts: bool = True  # whether draft pull requests are supported
    extra_fields: dict = field(default_factory=dict)  # of the repository's API response
    invalid_field: str = ""  # if set, creating a pull request fails validation on this field
    fork_not_found_count: int = 0  # the `not_found_count` of a new fork
    not_found_count: int = 0  # how many GET requests return 404 before the repository is ready
    roles: dict = field(default_factory=lambda: {"tess": "admin"})  # default: read
    issues: dict = field(default_factory=dict)  # by number, as are the next four
    comments: dict = field(default_factory=_create_list_dict)
    timeline: dict = field(default_factory=_create_list_dict)
    reviews: dict = field(default_factory=_create_list_dict)
    review_comments: dict = field(default_factory=_create_list_dict)
    pulls: list = field(default_factory=list)
    check_runs: list = field(default_factory=list)
    annotations: dict = field(default_factory=_create_list_dict)
    statuses: list = field(default_factory=list)

    @classmethod
    def clone_from(cls, server, name, source, **options):
        path = server.directory / f"{next(_id_counter)}.git"
        run_git(server.directory, "clone", "--quiet", "--bare", source, path)
        server.repos[name.lower()] = repo = cls(server, name, path, **options)
        return repo

    @property
    def url(self):
        return f"{self.server.url}/{self.name}"

    @property
    def branches(self):
        """The SHA of each branch, by name."""
        output = run_git(self.path, "branch", "--format=%(refname:lstrip=2) %(objectname)")
        return dict(line.split() for line in output.splitlines())

    def read_file(self, revision, path):
        return run_git(self.path, "show", f"{revision}:{path}")

    def push_commit(self, branch, files, message="Change", *, start=None):
        """Commit as another user. A new branch starts at `start` or at the default branch."""
        checkout = Path(tempfile.mkdtemp(dir=self.server.directory))
        start = self.branches.get(branch) or start or self.branches[self.default_branch]
        run_git(checkout, "clone", "--quiet", self.path, ".")
        run_git(checkout, "checkout", "--quiet", "--detach", start)
        sha = commit_files(checkout, files, message)
        run_git(checkout, "push", "--quiet", "origin", f"HEAD:refs/heads/{branch}")
        return sha

    def add_issue(self, title, body=None, *, labels=(), user="reporter", **fields):
        number = len(self.issues) + 1
        self.issues[number] = _build_post(body, user, "NONE", title=title, number=number) | {
            "state": "open",
            "html_url": f"{self.url}/issues/{number}",
            "labels": [{"name": label} for label in labels],
            **fields,
        }
        return self.issues[number]

    def add_comment(self, number, body, user="tess", association="MEMBER"):
        self.comments[number].append(_build_post(body, user, association))
        return self.comments[number][-1]

    def add_pull(self, title, branch, *, body="", head_repo=None, base=None, draft=False):
        issue = self.add_issue(title, body, user=self.server.login)
        url = issue["html_url"] = f"{self.url}/pull/{issue['number']}"
        issue["pull_request"] = {"html_url": url}
        head_name = (head_repo or self).name
        pull = {key: issue[key] for key in ("number", "title", "body", "state", "html_url", "user")}
        pull["head"] = {"ref": branch, "repo": {"full_name": head_name}}
        pull["base"] = {"ref": base or self.default_branch, "repo": {"full_name": self.name}}
        self.pulls.append(pull | {"draft": draft})
        return self._sync_pull(self.pulls[-1])

    def add_review(self, number, body, *, state="CHANGES_REQUESTED", user="tess", **fields):
        self.reviews[number].append(_build_post(body, user, state=state, **fields))
        return self.reviews[number][-1]

    def add_review_comment(self, number, body, path, line, *, user="tess", **fields):
        self.review_comments[number].append(_build_post(body, user, path=path, line=line, **fields))
        return self.review_comments[number][-1]

    def add_check(self, sha, name, conclusion, summary=None, annotations=()):
        output = {"summary": summary, "annotations_count": len(annotations)}
        run = {"id": next(_id_counter), "head_sha": sha, "name": name, "status": "completed"}
        self.check_runs.append(run | {"conclusion": conclusion, "output": output})
        self.annotations[run["id"]] = list(annotations)

    def _sync_pull(self, pull):
        """Update an open pull request to the tip of its branch, as GitHub does."""
        name = pull["head"]["repo"] and pull["head"]["repo"]["full_name"].lower()
        source = self.server.repos.get(name)
        sha = source and pull["state"] == "open" and source.branches.get(pull["head"]["ref"])
        if sha and sha != pull["head"].get("sha"):
            run_git(
                self.path, "fetch", "-q", source.path, f"+{sha}:refs/pull/{pull['number']}/head"
            )
            pull["head"]["sha"] = sha
            pull["base"]["sha"] = self.branches[pull["base"]["ref"]]
        return pull

    @register_route("GET")
    def get_repo(self, call):
        if self.not_found_count > 0 and call.method == "GET":
            self.not_found_count -= 1
            raise HttpErrorResponse(404, "Not Found")
        return {
            "full_name": self.name,
            "default_branch": self.default_branch,
            "private": self.private,
            "permissions": {"admin": False, "pull": True, "push": self.can_push},
            **self.extra_fields,
        }

    @register_route("POST", "/forks")
    def create_fork(self, call):
        # GitHub adds a suffix if the user already has a repository of that name.
        name = f"{self.server.login}/{self.name.partition('/')[2]}-1"
        options = {
            "default_branch": self.default_branch,
            "not_found_count": self.fork_not_found_count,
        }
        fork = self.server.repos.get(name) or FakeRepository.clone_from(
            self.server, name, self.path, **options
        )
        return fork.get_repo(call)

    @register_route("GET", "/collaborators/{username}/permission")
    def get_permission(self, call, login):
        return {"permission": self.roles.get(login, "read")}

    @register_route("GET", "/issues")
    def list_issues(self, call):
        required_labels = set(filter(None, call.query.get("labels", "").lower().split(",")))
        issues = [
            issue
            for issue in self.issues.values()
            if call.query.get("state", "open") in ("all", issue["state"])
            and required_labels <= {label["name"].lower() for label in issue["labels"]}
        ]
        return issues if call.query.get("direction") == "asc" else issues[::-1]

    @register_route("GET", "/issues/{issue_number}")
    def get_issue(self, call, number):
        if number not in self.issues:
            raise HttpErrorResponse(404, "Not Found")
        return self.issues[number]

    @register_route("GET", "/issues/{issue_number}/comments")
    def list_comments(self, call, number):
        return self.comments[number]

    @register_route("POST", "/issues/{issue_number}/comments")
    def create_comment(self, call, number):
        return self.add_comment(number, call.body["body"], self.server.login)

    @register_route("PATCH", "/issues/comments/{comment_id}")
    def edit_comment(self, call, comment_id):
        for comment in itertools.chain(*self.comments.values()):
            if comment["id"] == comment_id:
                comment.update(call.body)
                return comment
        raise HttpErrorResponse(404, "Not Found")

    @register_route("GET", "/issues/{issue_number}/timeline")
    def list_timeline(self, call, number):
        return self.timeline[number]

    @register_route("GET", "/pulls")
    def list_pulls(self, call):
        return [
            self._sync_pull(pull)
            for pull in reversed(self.pulls)
            if call.query.get("state", "open") in ("all", pull["state"])
            and call.query.get("head") in (None, _get_head_label(pull))
        ]

    @register_route("POST", "/pulls")
    def create_pull(self, call):
        fields = call.body
        if self.invalid_field:
            raise HttpErrorResponse(
                422, "Validation Failed", {"field": self.invalid_field, "code": "invalid"}
            )
        owner, _, branch = fields["head"].rpartition(":")
        owner = owner or self.name.partition("/")[0]
        sources = [self, *self.server.repos.values()]
        source = next((repo for repo in sources if repo.name.startswith(f"{owner}/")), None)
        validations = {
            "head is invalid": not source or branch not in source.branches,
            "base is invalid": fields["base"] not in self.branches,
            "body is too long (maximum is 65536 characters)": len(fields["body"]) > 65_536,
            "title is too long (maximum is 256 characters)": len(fields["title"]) > 256,
            "Draft pull requests are not supported in this repository.": fields.get("draft")
            and not self.drafts,
            f"A pull request already exists for {owner}:{branch}.": any(
                pull["state"] == "open" and _get_head_label(pull) == f"{owner}:{branch}"
                for pull in self.pulls
            ),
        }
        if errors := [message for message, has_failed in validations.items() if has_failed]:
            raise HttpErrorResponse(422, "Validation Failed", *errors)
        options = {
            "body": fields["body"],
            "base": fields["base"],
            "draft": fields.get("draft", False),
        }
        return self.add_pull(fields["title"], branch, head_repo=source, **options)

    @register_route("GET", "/pulls/{pull_number}")
    def get_pull(self, call, number):
        for pull in self.pulls:
            if pull["number"] == number:
                return self._sync_pull(pull)
        raise HttpErrorResponse(404, "Not Found")

    @register_route("PATCH", "/pulls/{pull_number}")
    def edit_pull(self, call, number):
        pull = self.get_pull(call, number)
        pull.update(call.body)
        return pull

    @register_route("GET", "/pulls/{pull_number}/reviews")
    def list_reviews(self, call, number):
        return self.reviews[number]

    @register_route("GET", "/pulls/{pull_number}/comments")
    def list_review_comments(self, call, number):
        return self.review_comments[number]

    @register_route("GET", "/commits/{ref}/check-runs")
    def list_check_runs(self, call, sha):
        runs = [run for run in self.check_runs if run["head_sha"] == sha]
        return {"total_count": len(runs), "check_runs": runs}

    @register_route("GET", "/check-runs/{check_run_id}/annotations")
    def list_annotations(self, call, run_id):
        return self.annotations[run_id]

    @register_route("GET", "/commits/{ref}/status")
    def get_status(self, call, sha):
        return {"statuses": self.statuses}


def _get_head_label(pull):
    owner = (pull["head"]["repo"] or {"full_name": ""})["full_name"].partition("/")[0]
    return f"{owner}:{pull['head']['ref']}"
