"""Apply a patch to a user's checkout: all of it or nothing.

`git apply` deletes every file before it writes the new ones, and has no rollback. It therefore
runs on copies in a temporary directory, and a transaction writes the results to the checkout.
"""

import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from patchloop.errors import Interruption
from patchloop.workspace.git import GitError, run_git_sync
from patchloop.workspace.transaction import (
    FileContent,
    FileWriteError,
    PatchConflictError,
    get_file_mode,
    resolve_child_path,
    write_files_atomically,
)


def apply_patch_atomically(directory: Path, patch: bytes) -> None:
    """Apply `patch` to the files in `directory`. The git index is not changed.

    Raise `PatchConflictError` if the patch does not apply, and `FileWriteError` if I/O fails.
    """
    try:
        with TemporaryDirectory(prefix="patchloop-apply-") as staging_directory:
            changes = _compute_changes(directory.absolute(), patch, Path(staging_directory))
    except GitError as error:
        raise PatchConflictError(
            f"The patch no longer applies to {directory} ({error.reason}), so nothing was changed. "
            "Run the task again, or merge `result.patch` manually."
        ) from error
    except (OSError, Interruption) as error:
        raise FileWriteError(
            f"Cannot prepare the patch for {directory} in a temporary directory, "
            f"so nothing was changed: {error}"
        ) from error
    write_files_atomically(directory, changes)


def _compute_changes(
    directory: Path, patch: bytes, staging_directory: Path
) -> dict[str, FileContent | None]:
    """Return the new content of each file that `patch` changes, or None if it is deleted."""
    env = {"GIT_CEILING_DIRECTORIES": str(staging_directory.parent)}
    names = _list_patched_paths(patch, staging_directory, env)
    # Attributes such as `eol=crlf`, and the repository's filters, convert the patched files.
    attribute_files = {str(p / ".gitattributes") for name in names for p in Path(name).parents}
    _copy_paths(directory, staging_directory, [*names, *attribute_files])
    if (directory / ".git").exists():
        env |= {"GIT_DIR": str(directory / ".git"), "GIT_WORK_TREE": str(staging_directory)}
    old_contents = {name: _read_content(staging_directory, name) for name in names}
    command = ("-c", "core.autocrlf=false", "apply", "--whitespace=nowarn")
    run_git_sync(staging_directory, *command, stdin=patch, env=env)
    new_contents = {name: _read_content(staging_directory, name) for name in sorted(names)}
    return {name: new for name, new in new_contents.items() if new != old_contents[name]}


def _list_patched_paths(patch: bytes, cwd: Path, env: dict[str, str]) -> set[str]:
    """Ask git, which alone parses quoted names exactly as the later `git apply` does."""
    # `--numstat` prints only the target of a rename; with `--reverse`, only its source.
    listing = "".join(
        run_git_sync(cwd, "apply", "--numstat", "-z", *options, stdin=patch, env=env)
        for options in ([], ["--reverse"])
    )
    return {entry.split("\t", 2)[2] for entry in listing.split("\0") if entry}


def _copy_paths(source_root: Path, target_root: Path, names: Iterable[str]) -> None:
    for name in names:
        source, target = resolve_child_path(source_root, name), target_root / name
        mode = get_file_mode(source_root, source)
        if stat.S_ISDIR(mode):
            target.mkdir(parents=True, exist_ok=True)
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target, follow_symlinks=False)


def _read_content(root: Path, name: str) -> FileContent | None:
    path = root / name
    mode = get_file_mode(root, path)
    if stat.S_ISLNK(mode):
        return FileContent(os.readlink(os.fsencode(path)), "symlink")  # noqa: PTH115 (exact bytes)
    if stat.S_ISREG(mode):
        return FileContent(path.read_bytes(), "executable" if mode & stat.S_IXUSR else "regular")
    return None
