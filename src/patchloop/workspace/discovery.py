"""Find the git repository that contains a directory."""

from pathlib import Path
from typing import NamedTuple

from patchloop.errors import PatchloopError
from patchloop.workspace.git import GitError, run_git_sync


class RepositoryPaths(NamedTuple):
    root: Path  # the top of the work tree; for a bare repository, its git directory
    git_directory: Path  # shared by all linked work trees
    is_bare: bool


class RepositoryNotFoundError(PatchloopError):
    """The directory is not in a git repository that the user can read."""


def find_repository(directory: Path) -> RepositoryPaths:
    """Raise `RepositoryNotFoundError` if `directory` is not in a repository."""
    is_bare, git_directory = _run_rev_parse(
        directory, "--is-bare-repository", "--git-common-dir"
    ).split("\n", 1)
    root = git_directory if is_bare == "true" else _run_rev_parse(directory, "--show-toplevel")
    return RepositoryPaths(Path(root), Path(git_directory), is_bare == "true")


def _run_rev_parse(directory: Path, *options: str) -> str:
    try:
        # The user's configuration applies, because it holds `safe.directory`.
        return run_git_sync(
            directory, "rev-parse", "--path-format=absolute", *options, as_user=True
        )
    except GitError as error:
        raise RepositoryNotFoundError(
            f"{directory} is not a usable git repository ({error.reason}). "
            "Name one, or run `git init` there and commit."
        ) from error
