import os
from dataclasses import replace

import pytest

from patchloop.errors import PatchloopError
from patchloop.workspace.apply import apply_patch_atomically
from patchloop.workspace.repository import Repository, clone_repository, clone_working_directory
from patchloop.workspace.transaction import PatchConflictError
from tests.support.repos import CALC, commit_files, make_repo, run_git, write_files


@pytest.fixture
def origin(tmp_path):
    return make_repo(tmp_path / "origin", CALC)


@pytest.fixture
def dirty_origin(origin):
    changes = {"calc.py": "staged = 1\n", "new.py": "", "pyproject.toml": None, ".env": "K=1"}
    write_files(origin, changes)
    run_git(origin, "add", "calc.py")
    return origin


def read_git_state(repo):
    return run_git(repo, "status", "--porcelain"), run_git(repo, "count-objects")


async def test_clone_excludes_uncommitted_work(dirty_origin, tmp_path, settings):
    git_state = read_git_state(dirty_origin)
    tree = await clone_repository(Repository(str(dirty_origin)), tmp_path / "clone", settings)
    assert (tree.root / "calc.py").read_text() == CALC["calc.py"]
    assert await tree.create_patch() == b""
    assert read_git_state(dirty_origin) == git_state


async def test_working_directory_clone_includes_uncommitted_work(dirty_origin, tmp_path):
    git_state = read_git_state(dirty_origin)
    tree = await clone_working_directory(dirty_origin, tmp_path / "clone")
    assert run_git(tree.root, "ls-files").split() == ["calc.py", "new.py", "tests/test_calc.py"]
    assert (tree.root / "calc.py").read_text() == "staged = 1\n"
    assert await tree.create_patch() == b""
    assert read_git_state(dirty_origin) == git_state


async def test_untracked_directory_is_cloned_and_patched_once(origin, tmp_path):
    directory = origin / "untracked"
    write_files(directory, {"a.py": "x = 1\r\n"})
    tree = await clone_working_directory(directory, tmp_path / "clone")
    write_files(tree.root, {"a.py": "x = 2\r\n"})
    patch = await tree.create_patch()
    apply_patch_atomically(directory, patch)
    assert (directory / "a.py").read_bytes() == b"x = 2\r\n"
    with pytest.raises(PatchConflictError, match="no longer applies"):
        apply_patch_atomically(directory, patch)


async def test_second_clone_updates_the_existing_mirror(origin, tmp_path, settings):
    repository = Repository.parse_location(origin.as_uri(), settings)
    await clone_repository(repository, tmp_path / "first", settings)
    [mirror] = (settings.caches / "mirrors").glob("*.git")
    (mirror / "marker").touch()
    os.utime(mirror.with_suffix(".lock"), (0, 0))
    run_git(origin, "checkout", "-b", "trunk")
    head = commit_files(origin, {"new.py": ""})
    assert (await clone_repository(repository, tmp_path / "second", settings)).base == head
    assert (mirror / "marker").exists()
    assert mirror.with_suffix(".lock").stat().st_mtime > 0  # `prune` reads it as the last use


async def test_allow_list_is_checked_before_cloning(tmp_path, settings):
    settings = replace(settings, allowed_repos=("Acme/*",), github_server_url=tmp_path.as_uri())
    Repository.parse_location("acme/app", settings).check_allowed(settings)
    repository = Repository.parse_location("other/app", settings)
    with pytest.raises(PatchloopError, match="PATCHLOOP_ALLOWED_REPOS"):
        await clone_repository(repository, tmp_path / "clone", settings)
    assert not settings.home.exists()


@pytest.mark.parametrize(
    "text",
    [
        "a/b",
        "a/b.git",
        "https://github.com/a/b/",
        "https://u:p@github.com/a/b.git",
        "git@github.com:a/b.git",
    ],
)
def test_github_location_is_parsed_without_credentials(text, settings):
    repository = Repository.parse_location(text, settings)
    assert repository.name == "a/b"
    assert "u:p" not in repr(repository)


@pytest.mark.parametrize(
    "text", ["", "x" * 5000, "~nobody-at-all/x", "https://u:secret@[/x", "https://a/\0"], ids=len
)
def test_invalid_location_is_rejected_without_credentials(text, settings):
    with pytest.raises(PatchloopError, match="There is no repository") as caught:
        Repository.parse_location(text, settings)
    assert "secret" not in str(caught.value)
