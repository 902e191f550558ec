import shutil

import pytest

from patchloop.workspace.repository import Repository, clone_repository
from tests.support.repos import CALC, commit_files, make_repo, run_git, write_files


@pytest.fixture
def origin(tmp_path):
    return make_repo(tmp_path / "origin", CALC)


@pytest.fixture
async def tree(origin, tmp_path, settings):
    repository = Repository(str(origin))
    return await clone_repository(repository, tmp_path / "clone", settings, branch="agent/x")


async def list_changes(tree):
    return await tree.list_changed_paths(await tree.write_tree())


async def reset_and_edit(tree, old, new):
    """Return the patch that replaces `old` with `new` in calc.py, and leave it applied."""
    await tree.reset_to_patch(b"")
    write_files(tree.root, {"calc.py": CALC["calc.py"].replace(old, new)})
    return await tree.create_patch()


async def test_build_output_and_secrets_are_ignored(tree):
    shutil.copy("/bin/true", tree.root / "app")
    write_files(tree.root, {"__pycache__/calc.pyc": b"\0", "coverage.out": "mode", ".env": "KEY=1"})
    write_files(tree.root, {"new.py": "x = 1\n", "testdata/expected.out": b"\0\1"})
    assert await list_changes(tree) == ["new.py", "testdata/expected.out"]
    assert tree.ignored_paths == [".env", "app", "coverage.out"]


async def test_reset_to_patch_discards_later_changes(tree):
    write_files(tree.root, {"calc.py": None, "calc/__init__.py": "x = 1\n", "logo.png": b"\x89\0"})
    patch = await tree.create_patch()
    write_files(tree.root, {"later.py": "", "tests/test_calc.py": None, "logo.png": b"\0"})
    await tree.reset_to_patch(patch)
    assert await tree.create_patch() == patch
    await tree.reset_to_patch(b"")
    assert run_git(tree.root, "status", "--porcelain") == ""


async def test_nested_repository_is_excluded_from_the_patch(tree):
    make_repo(tree.root / "nested", {"a.py": ""})
    assert await list_changes(tree) == []


async def test_submodule_files_and_commit_are_excluded_from_the_patch(origin, tmp_path, settings):
    for name in ("edited", "moved"):
        make_repo(origin / name, {"a.py": ""})
    commit_files(origin, {})
    tree = await clone_repository(Repository(str(origin)), tmp_path / "clone", settings)
    write_files(tree.root, {"edited/a.py": "x = 1\n"})
    make_repo(tree.root / "moved", {"b.py": ""})
    assert await list_changes(tree) == []


async def test_merge_combines_independent_changes(tree):
    other_patch = await reset_and_edit(tree, "2 * a", "a + a")
    await reset_and_edit(tree, "a - b", "a + b")
    assert await tree.merge_patch(b"", other_patch) == []
    expected = CALC["calc.py"].replace("2 * a", "a + a").replace("a - b", "a + b")
    assert (tree.root / "calc.py").read_text() == expected


async def test_merge_marks_conflict_and_keeps_earlier_merge(tree):
    conflicting_patch = await reset_and_edit(tree, "a - b", "b + a")
    independent_patch = await reset_and_edit(tree, "2 * a", "a + a")
    await reset_and_edit(tree, "a - b", "a + b")
    await tree.merge_patch(b"", independent_patch)
    assert await tree.merge_patch(b"", conflicting_patch) == ["calc.py"]
    patch = (await tree.create_patch()).decode()
    assert all(part in patch for part in ("a + a", "+<<<<<<< ", "a + b", "b + a"))
