import pytest

from patchloop.journal import StepRunner
from patchloop.workspace.tree import WorkTree
from tests.support.repos import make_repo, run_git


class InMemoryJournal(dict):
    async def load_entry(self, key):
        return self.get(key)

    async def save_entry(self, key, entry):
        self[key] = entry


@pytest.fixture
def tree(tmp_path):
    root = make_repo(tmp_path / "repo", {"a.txt": "old"})
    return WorkTree(root, run_git(root, "rev-parse", "HEAD").strip())


@pytest.fixture
async def journal(tree):
    """Holds three tool steps that leave the same patch."""

    async def write_file():
        return (tree.root / "a.txt").write_text("new")

    journal = InMemoryJournal()
    runner = StepRunner(journal, tree=tree)
    for _ in range(3):
        await runner.run_step("tool", int, write_file, may_write=True)
    return journal


async def test_unchanged_patch_is_stored_once(journal):
    assert ["tree" in entry for entry in journal.values()] == [True, False, False]
    assert journal["run/tool/3"] == {"value": 3, "tree_of": "run/tool/1"}


async def test_replay_restores_the_patch_at_each_step(journal, tree):
    runner = StepRunner(journal, tree=tree)
    for _ in range(3):
        (tree.root / "a.txt").write_text("other")
        assert await runner.run_step("tool", int, None, may_write=True) == 3
        assert (tree.root / "a.txt").read_text() == "new"
