from dataclasses import replace

import pytest

from patchloop.skills import load_skill
from patchloop.workspace.repository import Repository
from patchloop.workspace.tree import WorkTree
from tests.support.repos import make_repo, run_git


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "shop", {"a.py": ""})


@pytest.fixture
def load_repo_skill(repo, settings):
    """Load the skill of `repo`'s HEAD, as if it were cloned from `location`."""

    async def load_repo_skill(location=None, **setting_overrides):
        tree = WorkTree(repo, run_git(repo, "rev-parse", "HEAD"))
        repository = Repository.parse_location(location or str(repo), settings)
        return await load_skill(repository, tree, replace(settings, **setting_overrides))

    return load_repo_skill
