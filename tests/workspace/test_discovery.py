import pytest

from patchloop.errors import PatchloopError
from patchloop.workspace.discovery import RepositoryNotFoundError, find_repository
from tests.support.repos import make_repo, run_git


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "my répo", {"sub/a.txt": ""})


@pytest.mark.parametrize("subdirectory", [".", "sub"])
def test_finds_root_of_work_tree(repo, subdirectory):
    assert find_repository(repo / subdirectory) == (repo, repo / ".git", False)


def test_linked_work_tree_shares_the_git_directory(repo, tmp_path):
    run_git(repo, "worktree", "add", "--quiet", tmp_path / "linked")
    assert find_repository(tmp_path / "linked/sub") == (tmp_path / "linked", repo / ".git", False)


def test_root_of_bare_repository_is_its_git_directory(tmp_path):
    run_git(tmp_path, "init", "--quiet", "--bare", "bare.git")
    bare = tmp_path / "bare.git"
    assert find_repository(bare / "refs") == (bare, bare, True)


def test_ignores_git_dir_inherited_from_a_hook(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(make_repo(tmp_path / "other", {}) / ".git"))
    assert find_repository(repo / "sub") == (repo, repo / ".git", False)


@pytest.mark.parametrize("name", [".", "missing"])
def test_directory_outside_a_repository_is_rejected(tmp_path, name):
    with pytest.raises(RepositoryNotFoundError, match="run `git init`"):
        find_repository(tmp_path / name)


def test_missing_git_is_reported(repo, monkeypatch):
    monkeypatch.setenv("PATH", str(repo))
    with pytest.raises(PatchloopError, match="git is not installed"):
        find_repository(repo)
