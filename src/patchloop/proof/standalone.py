"""The proof alone, on anyone's patch."""

import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from patchloop.errors import PatchloopError
from patchloop.events import Emit, ignore_event
from patchloop.proof.options import ProofOptions
from patchloop.proof.prover import Prover
from patchloop.proof.results import Names, Proof
from patchloop.settings import Settings
from patchloop.workspace.discovery import find_repository
from patchloop.workspace.git import GitError, run_git
from patchloop.workspace.patches import normalize_patch, read_patch_file
from patchloop.workspace.repository import Repository, inherit_excludes, resolve_commit
from patchloop.workspace.tree import WorkTree, clone_without_checkout

_DEFAULT_BRANCHES = ("origin/HEAD", "main", "master", "origin/main", "origin/master", "trunk")


async def verify(
    repo: str | Path = ".",
    *,
    base: str | None = None,
    head: str | None = None,
    patch: bytes | Path | None = None,
    options: ProofOptions | None = None,
    settings: Settings | None = None,
    isolated: bool = True,
    emit: Emit = ignore_event,
) -> Proof:
    """Prove the commit `head`, or `patch`, or else the working tree. `repo` is never written to.

    A commit or the working tree is compared with its merge base with `base`, which defaults to
    the default branch. A patch is applied to `base`.
    """
    if head is not None and patch is not None:
        raise PatchloopError("Pass --head or --patch-file, not both.")
    if not os.path.isdir(directory := os.path.expanduser(repo)):  # noqa: PTH111, PTH112 (never raise)
        raise PatchloopError(f"{repo} is not a directory. Pass the path of a git repository.")
    settings = settings or Settings.load()
    origin = find_repository(Path(directory)).root
    tip = await resolve_commit(origin, head or "HEAD")
    settings.workspaces.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix="verify-", dir=settings.workspaces
    ) as temporary_directory:
        root = Path(temporary_directory).resolve() / "repo"
        await clone_without_checkout(origin, root)
        if (root / ".git/shallow").exists():  # such a clone has only what its branches reach
            commits = [
                tip,
                await resolve_commit(origin, base or await _find_default_branch(origin)),
            ]
            await run_git(root, "fetch", "-q", "--update-shallow", "origin", *commits, as_user=True)
        left_out: Names = ()
        if patch is not None:
            tree, diff = await _load_patch(origin, root, base, tip, patch)
        else:
            tree = WorkTree(root, await _find_merge_base(origin, base, tip))
            tree_id, left_out = (tip, ()) if head else await _write_working_tree(origin, root, tip)
            diff = await tree.diff_tree(tree_id)
        repository = Repository(str(origin))
        async with Prover(
            tree, repository, settings, options, isolated=isolated, emit=emit
        ) as prover:
            proof = await prover.prove(diff)
    head_name = "patch" if patch is not None else tip if head else "working tree"
    return replace(proof, scope=replace(proof.scope, head=head_name, left_out=left_out))


async def _load_patch(
    origin: Path, root: Path, base: str | None, tip: str, patch: bytes | Path
) -> tuple[WorkTree, bytes]:
    """A patch has no history, so it goes on the first of these commits that it applies to."""
    commits = [await resolve_commit(origin, base or await _find_default_branch(origin))]
    with suppress(PatchloopError):
        commits.insert(1 if base else 0, await _find_merge_base(origin, base, tip))
    # A FIFO can be read only once.
    data = read_patch_file(patch) if isinstance(patch, Path) and patch.is_fifo() else patch
    errors = []
    for commit in dict.fromkeys(commits if base else [*commits, tip]):
        try:
            return (tree := WorkTree(root, commit)), await normalize_patch(tree, data)
        except PatchloopError as error:
            errors.append(error)
    raise errors[0]


async def _write_working_tree(origin: Path, root: Path, tip: str) -> tuple[str, Names]:
    """Return the id of the tree, and the changed paths that are not in it."""
    if await run_git(origin, "rev-parse", "--is-bare-repository", as_user=True) == "true":
        return tip, ()
    await inherit_excludes(origin, root)
    committed = WorkTree(root, tip)
    tree_id = await committed.write_tree(origin)
    return tree_id, tuple(
        sorted({*committed.ignored_paths, *await _list_changed_submodules(origin)})
    )


async def _list_changed_submodules(origin: Path) -> list[str]:
    if not (origin / ".gitmodules").exists():
        return []
    command = ("--no-optional-locks", "status", "--porcelain=v2", "-z", "--no-renames", "-uno")
    entries = (await run_git(origin, *command, as_user=True)).split("\0")
    records = (entry.split(" ", 8) for entry in entries if entry.startswith("1 "))
    return [path for _, _, submodule_state, *_, path in records if submodule_state.startswith("S")]


async def _find_merge_base(origin: Path, base: str | None, tip: str) -> str:
    name = base or await _find_default_branch(origin)
    try:
        return await run_git(
            origin, "merge-base", await resolve_commit(origin, name), tip, as_user=True
        )
    except GitError as error:
        raise PatchloopError(
            f"`{name}` has no commit in common with the change. "
            "Name another with --base, or fetch the history with `git fetch --unshallow`."
        ) from error


async def _find_default_branch(origin: Path) -> str:
    for name in _DEFAULT_BRANCHES:
        with suppress(PatchloopError):
            await resolve_commit(origin, name)
            return name
    return "HEAD"
