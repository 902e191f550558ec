"""Check out an instance without its reference fix, and evaluate patches with its hidden tests."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from patchloop.errors import Interruption, PatchloopError
from patchloop.evaluation.instances import EvaluationInstance
from patchloop.languages.kinds import classify_file
from patchloop.proof import Proof, ProofOptions, verify
from patchloop.settings import Settings
from patchloop.workspace.git import run_git
from patchloop.workspace.repository import Repository, open_local_repository, resolve_commit
from patchloop.workspace.tree import WorkTree


@dataclass(frozen=True)
class InstanceEvaluator:
    instance: EvaluationInstance
    tree: WorkTree
    settings: Settings
    options: ProofOptions
    isolated: bool
    required_tests: frozenset[str] = frozenset()  # empty if the tests are inconclusive here
    allowed_failures: frozenset[str] = frozenset()  # tests that the reference fix breaks too

    @classmethod
    async def prepare_checkout(
        cls,
        instance: EvaluationInstance,
        repository: Repository,
        root: Path,
        settings: Settings,
        options: ProofOptions,
        *,
        isolated: bool,
    ) -> Self:
        """Check out the instance's base commit in `root`, and determine the required tests."""
        tree = await _checkout_commit(repository, instance.base_commit, root, settings)
        options = replace(options, accept_test_changes=("*",))
        evaluator = cls(instance, tree, settings, options, isolated)
        if not instance.patch:
            return replace(evaluator, required_tests=frozenset(instance.FAIL_TO_PASS))
        # Proving the reference fix gives the test names as this machine's runner reports them.
        reference_proof = await evaluator._run_hidden_tests(instance.patch.encode())
        if reference_proof is None:
            return evaluator
        return replace(
            evaluator,
            required_tests=frozenset(reference_proof.fail_to_pass),
            allowed_failures=frozenset(reference_proof.pass_to_fail),
        )

    async def evaluate_patch(self, patch: bytes) -> bool | None:
        """Return whether `patch` fixes the instance, or None if there are no required tests."""
        if not self.required_tests:
            return None
        proof = await self._run_hidden_tests(patch) if patch else None
        return (
            proof is not None
            and self.required_tests.issubset(proof.fail_to_pass)
            and self.allowed_failures.issuperset(proof.pass_to_fail)
        )

    async def _run_hidden_tests(self, patch: bytes) -> Proof | None:
        """Return None if `patch` does not apply or the project cannot be set up."""
        try:
            return await verify(
                self.tree.root,
                base=self.tree.base,
                patch=await self._substitute_hidden_tests(patch),
                options=self.options,
                settings=self.settings,
                isolated=self.isolated,
            )
        except Interruption:
            raise
        except PatchloopError:
            return None

    async def _substitute_hidden_tests(self, patch: bytes) -> bytes:
        """Return `patch` with the instance's test patch in place of its own test changes."""
        tree = self.tree
        patched_tree_id = await tree.write_patched_tree(patch)
        tests_tree_id = await tree.write_patched_tree(self.instance.test_patch.encode())
        hidden_paths = set(await tree.list_changed_paths(tests_tree_id))
        source_paths = [
            path
            for path in await tree.list_changed_paths(patched_tree_id)
            if classify_file(path) != "test" and path not in hidden_paths
        ]
        source_patch = await tree.diff_tree(patched_tree_id, source_paths) if source_paths else b""
        return source_patch + await tree.diff_tree(tests_tree_id)


async def _checkout_commit(
    repository: Repository, revision: str, root: Path, settings: Settings
) -> WorkTree:
    """Replace `root` with a repository that has `revision` and no later commit."""
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir(parents=True)
    await run_git(root, "init", "-q", "--template=")
    token = settings.github_token
    async with open_local_repository(repository, settings, base=revision, token=token) as origin:
        commit = await resolve_commit(origin, revision)
        # A clone would include later commits, and therefore the reference fix.
        await run_git(root, "fetch", "-q", "--no-tags", "--update-shallow", origin, commit)
    await run_git(root, "remote", "add", "origin", repository.location)  # selects the skill
    return await WorkTree.checkout_base(root, commit, "main")
