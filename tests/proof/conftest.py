import shutil

import pytest

from patchloop.proof import ProofOptions, verify
from patchloop.proof.queries import suite_runs
from tests.support.repos import commit_files, make_repo, run_git, write_files


class Project:
    """A repository on which a test proves one patch after another."""

    def __init__(self, root, files):
        self.root = make_repo(root, files)

    def commit(self, files):
        commit_files(self.root, files)

    async def prove(self, files, *, isolated=True, **options):
        run_git(self.root, "reset", "--quiet", "--hard")
        run_git(self.root, "clean", "--quiet", "-fd")
        write_files(self.root, files)
        return await verify(self.root, options=ProofOptions(**options), isolated=isolated)


@pytest.fixture
def project(tmp_path):
    def create_project(files, needs=None):
        if needs and not shutil.which(needs):
            pytest.skip(f"{needs} is not installed")
        return Project(tmp_path / "project", files)

    return create_project


@pytest.fixture(autouse=True)
def force_test_selection(monkeypatch):
    """Treat even these small suites as large ones, of which only some tests run."""
    monkeypatch.setattr(suite_runs, "SMALL_SUITE_TESTS", 0)


@pytest.fixture
def small_suite(monkeypatch, force_test_selection):
    monkeypatch.setattr(suite_runs, "SMALL_SUITE_TESTS", 100)
