"""A private clone, and its changes against the base commit."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from patchloop.errors import PatchloopError
from patchloop.workspace.git import GitError, run_git, run_git_bytes
from patchloop.workspace.ignore_rules import CACHE_DIRECTORIES, should_ignore_file

_EXCLUDE_CACHE_OPTIONS = [f"--exclude={directory}" for directory in CACHE_DIRECTORIES]
_COMMIT_IDENTITY = {
    f"GIT_{role}_{attribute}": value
    for role in ("AUTHOR", "COMMITTER")
    for attribute, value in [
        ("NAME", "patchloop"),
        ("EMAIL", "patchloop@localhost"),
        ("DATE", "2000-01-01T00:00:00Z"),  # fixed, so that equal trees give equal commit ids
    ]
}


@dataclass
class WorkTree:
    """Untrusted commands write to `root`, so only git's plumbing commands read it.

    Changes are staged in a separate index. The default index stays at `base`, so that the
    model's `git diff` shows all of its changes.
    """

    root: Path
    base: str
    ignored_paths: list[str] = field(default_factory=list)  # skipped by the last `write_tree`

    @classmethod
    async def checkout_base(cls, root: Path, base: str, branch: str | None = None) -> WorkTree:
        """Check out `base` in a clone that has no files yet."""
        await run_git(root, "checkout", "-qf", *(["-B", branch] if branch else ["--detach"]), base)
        return cls(root, base)

    async def clone_base(self, root: Path) -> WorkTree:
        """Create a separate clone at `root`, with `base` checked out."""
        await clone_without_checkout(self.root, root)
        return await WorkTree.checkout_base(root, self.base)

    async def write_tree(self, directory: Path | None = None) -> str:
        """Store the files of `directory` (default: `root`) as a git tree, and return its id."""
        env = await self._prepare_index(directory)
        directory = directory or self.root
        listing = await run_git(
            directory,
            *("ls-files", "-z", "-t", "--modified", "--others", "--exclude-standard"),
            *_EXCLUDE_CACHE_OPTIONS,
            env=env,
        )
        paths, self.ignored_paths = [], []
        for entry in filter(None, listing.split("\0")):
            status, _, path = entry.partition(" ")
            if status == "?" and should_ignore_file(directory, path):
                self.ignored_paths.append(path)
            elif not (directory / path / ".git").exists():  # a submodule keeps its base commit
                paths.append(path)
        if paths:
            command = ("update-index", "-z", "--add", "--remove", "--replace", "--stdin")
            await run_git(directory, *command, stdin=os.fsencode("\0".join(paths) + "\0"), env=env)
        return await run_git(directory, "write-tree", env=env)

    async def diff_tree(self, tree: str, paths: Sequence[str] = ()) -> bytes:
        """Return the patch from `base` to a tree or commit, limited to `paths` if given."""
        pathspecs = [f":(literal){path}" for path in paths]
        command = ("diff-tree", "-r", "-p", "-M", "--binary", "--no-ext-diff", "--no-textconv")
        return await run_git_bytes(self.root, *command, self.base, tree, "--", *pathspecs)

    async def list_changed_paths(self, tree: str) -> Sequence[str]:
        names = await run_git(self.root, "diff-tree", "-r", "-z", "--name-only", self.base, tree)
        return names.split("\0")[:-1]

    async def create_patch(self) -> bytes:
        """Return the patch from `base` to the current files, without ignored files."""
        return await self.diff_tree(await self.write_tree())

    async def write_patched_tree(self, patch: bytes) -> str:
        """Return the id of the tree of `base` with `patch` applied. No file is changed."""
        try:
            return await self.apply_to_tree(self.base, patch)
        except GitError as error:
            raise PatchloopError(
                f"The patch does not apply to {self.base[:10]} ({error.reason}). "
                "Recreate it with `git diff`, or specify its base commit with --base."
            ) from error

    async def apply_to_tree(self, tree: str, patch: bytes, *apply_options: str) -> str:
        """Apply `patch` to `tree` in a temporary index. Return the new id or raise `GitError`."""
        index = self.root / ".git" / f"patchloop-{os.urandom(8).hex()}"
        env = {"GIT_INDEX_FILE": str(index)}
        try:
            await run_git(self.root, "read-tree", tree, env=env)
            if patch.strip():
                command = ("apply", "--cached", "--whitespace=nowarn", *apply_options)
                await run_git(self.root, *command, stdin=patch, env=env)
            return await run_git(self.root, "write-tree", env=env)
        finally:
            index.unlink(missing_ok=True)

    async def checkout_tree(self, tree: str) -> None:
        """Reset the files to `tree`. Files in .gitignore and cache directories are kept."""
        env = await self._prepare_index()
        await run_git(self.root, "read-tree", "--reset", "-u", tree, env=env)
        await run_git(self.root, "clean", "-ffdq", *_EXCLUDE_CACHE_OPTIONS, env=env)

    async def reset_to_patch(self, patch: bytes) -> None:
        """Reset the files to `base` with `patch` applied."""
        await self.checkout_tree(await self.write_patched_tree(patch))

    async def merge_patch(self, ancestor_patch: bytes, other_patch: bytes) -> Sequence[str]:
        """Merge the changes from `ancestor_patch` to `other_patch`. Return the conflicted paths."""
        current_tree = await self.write_tree()
        ancestor = await self.commit_tree(await self.write_patched_tree(ancestor_patch))
        ours = await self.commit_tree(current_tree)
        theirs = await self.commit_tree(await self.write_patched_tree(other_patch))
        env = await self._prepare_index()
        await run_git(self.root, "update-index", "-q", "--refresh", env=env)
        try:
            await run_git(self.root, "merge-recursive", ancestor, "--", ours, theirs, env=env)
        except GitError:
            unmerged = await run_git(self.root, "ls-files", "-z", "--unmerged", env=env)
            if not unmerged:
                raise
            await run_git(self.root, "read-tree", "--reset", current_tree, env=env)
            return sorted({entry.partition("\t")[2] for entry in unmerged.split("\0") if entry})
        return []

    async def commit_tree(self, tree: str, *parents: str) -> str:
        """Create a commit that is on no branch, and return its id."""
        parent_options = [argument for parent in parents for argument in ("-p", parent)]
        return await run_git(
            self.root, "commit-tree", *parent_options, "-m", "Snapshot", tree, env=_COMMIT_IDENTITY
        )

    async def _prepare_index(self, directory: Path | None = None) -> dict[str, str]:
        """Return the variables that select the separate index for `directory` or `root`."""
        git_directory = self.root / ".git"
        index = git_directory / ("patchloop-outside" if directory else "patchloop-index")
        env = {
            "GIT_DIR": str(git_directory),
            "GIT_WORK_TREE": str(directory or self.root),
            "GIT_INDEX_FILE": str(index),
        }
        index.with_suffix(".lock").unlink(missing_ok=True)  # stale, from a killed run
        if directory:
            await run_git(self.root, "read-tree", self.base, env=env)
        elif not index.exists():
            shutil.copy2(git_directory / "index", index)
        return env


async def clone_without_checkout(origin: Path, root: Path) -> None:
    """Replace `root` with a clone of the local repository `origin`. Git hard-links the objects."""
    shutil.rmtree(root, ignore_errors=True)
    root.parent.mkdir(parents=True, exist_ok=True)
    options = ("-q", "--no-checkout", "--template=", "--origin", "origin")
    await run_git(root.parent, "clone", *options, "--", origin, root, as_user=True)
