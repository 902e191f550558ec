import uuid
from dataclasses import dataclass

import pytest

from patchloop.github import client, create_ports
from patchloop.loop.description import render_description
from patchloop.loop.result import Result
from patchloop.loop.task import Task
from patchloop.proof.results import Proof
from patchloop.runs.ports import Assignment, PublishContext
from patchloop.runs.record import RunRequest
from patchloop.settings import Settings
from patchloop.workspace.repository import Repository, clone_repository
from tests.support.github_server import github  # noqa: F401
from tests.support.repos import ADD_TEST, CALC, write_files

FIXED_FILES = {
    "calc.py": CALC["calc.py"].replace("a - b", "a + b"),
    "tests/test_add.py": ADD_TEST,
}


@pytest.fixture(autouse=True)
def no_retry_delay(monkeypatch):
    monkeypatch.setattr(client, "RETRY_DELAYS", (0, 0, 0))


@pytest.fixture(autouse=True)
def git_config_file(tmp_path, monkeypatch):
    path = tmp_path / "gitconfig"
    path.write_text("[user]\nname = Zoë User\nemail = zoe@example.invalid\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(path))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    return path


@pytest.fixture
def repo(github):  # noqa: F811
    repo = github.add_repo("acme/calc", default_branch="trunk")
    repo.add_issue("add() subtracts", "1 + 2 gives -1.")
    return repo


@pytest.fixture
def fetch_assignment():
    """Fetch issue 1, unless `options` have an `issue` or a `pull_request`."""

    async def fetch_assignment(repo="acme/calc", **options):
        if "pull_request" not in options:
            options.setdefault("issue", 1)
        source = create_ports(Settings.load()).source
        return await source.fetch_assignment(RunRequest(repo=repo, **options))

    return fetch_assignment


@dataclass
class UnpublishedRun:
    """Settings are loaded on each call, so a test can change the environment in between."""

    context: PublishContext
    result: Result

    async def check_publishable(self):
        await create_ports(Settings.load()).publisher.check_publishable(self.context)

    async def publish_result(self):
        publisher = create_ports(Settings.load()).publisher
        description = render_description(self.result)
        return await publisher.publish_result(self.context, self.result, description)


@pytest.fixture
def make_run(tmp_path):
    """Make an `UnpublishedRun` whose patch writes `files`. `options` are for `RunRequest`."""

    async def keep_lease():
        pass

    async def make_run(
        files=FIXED_FILES, *, status="approved", confirm_lease=keep_lease, **options
    ):
        if not options.keys() & {"text", "pull_request"}:
            options["issue"] = 1
        request = RunRequest(**{"repo": "acme/calc", **options})
        settings, run_id = Settings.load(), str(uuid.uuid4())
        if request.text:
            repository = Repository.parse_location(request.repo, settings)
            task = Task.from_text(request.text)
            assignment = Assignment(task=task, repository=repository, base=request.base)
        else:
            assignment = await create_ports(settings).source.fetch_assignment(request)
        tree = await clone_repository(
            assignment.repository, tmp_path / run_id, settings, base=assignment.base
        )
        await tree.reset_to_patch(assignment.start)
        write_files(tree.root, files)
        proof = Proof(verdict="proven" if status == "approved" else "unproven", reason="Scripted.")
        patch = await tree.create_patch()
        context = PublishContext(
            run_id=run_id,
            request=request,
            assignment=assignment,
            branch=assignment.branch or "agent/fix",
            tree=tree,
            confirm_lease=confirm_lease,
        )
        result = Result(task=assignment.task, status=status, reason="", patch=patch, proof=proof)
        return UnpublishedRun(context, result)

    return make_run


@pytest.fixture
def publish_run(make_run):
    """Call `make_run`, and publish the run."""

    async def publish_run(*args, **options):
        run = await make_run(*args, **options)
        return await run.publish_result()

    return publish_run
