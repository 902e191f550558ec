"""Which files of a repository must be hidden from OpenCode."""

import pytest

from patchloop.agent.backends.opencode.executable import OpenCodeExecutable
from tests.support.repos import run_git, write_files

OPENCODE_V1 = OpenCodeExecutable("opencode", major_version=1)


@pytest.fixture(autouse=True)
def config_files(repo):
    write_files(repo.parent, {"opencode.json": "{}"})
    write_files(repo, {"opencode.json": "{}", "app/.opencode/plugins/x.js": ""})


async def test_search_stops_at_the_repository_root(repo):
    paths = await OPENCODE_V1.find_autoloaded_paths(repo / "app")
    assert paths == (repo / "app/.opencode/plugins", repo / "opencode.json")


async def test_search_continues_from_a_nested_work_tree_to_the_main_checkout(repo):
    run_git(repo, "worktree", "add", "--detach", "linked")
    assert await OPENCODE_V1.find_autoloaded_paths(repo / "linked") == (repo / "opencode.json",)


async def test_search_covers_the_parents_outside_a_repository(tmp_path):
    (tmp_path / "plain").mkdir()
    paths = await OPENCODE_V1.find_autoloaded_paths(tmp_path / "plain")
    assert tmp_path / "opencode.json" in paths


async def test_nothing_is_hidden_from_version_2(repo):
    assert await OpenCodeExecutable("opencode", major_version=2).find_autoloaded_paths(repo) == ()
