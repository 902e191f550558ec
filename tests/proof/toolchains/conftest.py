import shutil

import pytest

from patchloop.proof import ProofOptions, verify
from patchloop.settings import Settings
from tests.support.repos import commit_files, make_repo, run_git, write_files


class WarmProject:
    """A repository whose environment and build cache last for all tests of a module."""

    def __init__(self, directory, files):
        self.root, self._home = make_repo(directory / "project", files), directory / "home"
        self._first_commit = run_git(self.root, "rev-parse", "HEAD")

    @property
    def settings(self):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("PATCHLOOP_HOME", str(self._home))
            return Settings.load()

    def reset_files(self, base_files=None):
        run_git(self.root, "reset", "--quiet", "--hard", self._first_commit)
        run_git(self.root, "clean", "--quiet", "-fd")
        if base_files:
            commit_files(self.root, base_files)

    async def prove_patch(self, files, *, base_files=None, **options):
        self.reset_files(base_files)
        write_files(self.root, files)
        return await verify(self.root, options=ProofOptions(**options), settings=self.settings)


@pytest.fixture(scope="module")
def create_warm_project(tmp_path_factory):
    def create_project(files, required_tool):
        if not shutil.which(required_tool):
            pytest.skip(f"{required_tool} is not installed")
        return WarmProject(tmp_path_factory.mktemp("warm"), files)

    return create_project
