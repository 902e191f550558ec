"""Read a repository's documents from the base commit, so that a patch cannot change them."""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple, Self

from patchloop.text import decode_text
from patchloop.workspace.git import run_git, run_git_bytes
from patchloop.workspace.ignore_rules import is_secret_path
from patchloop.workspace.tree import WorkTree

MAX_DOCUMENT_BYTES = 1_000_000
_MAX_SYMLINK_DEPTH = 5
_SYMLINK_MODE = "120000"
_SEARCH_DIRECTORIES = (".github/", "", "docs/")  # in GitHub's order of precedence


class RepositoryDocument(NamedTuple):
    path: str
    text: str


class RepositoryDocuments:
    """The files of the base commit in the root directory, in `.github` and in `docs`."""

    def __init__(self, tree: WorkTree, paths: Sequence[str]) -> None:
        self._tree = tree
        self._paths = {path.lower(): path for path in paths}

    @classmethod
    async def load_from_base(cls, tree: WorkTree) -> Self:
        directories = [directory or "." for directory in _SEARCH_DIRECTORIES]
        arguments = ("-z", "--name-only", tree.base, "--", *directories)
        return cls(tree, (await run_git(tree.root, "ls-tree", *arguments)).split("\0"))

    async def find_document(self, stem: str) -> RepositoryDocument | None:
        """Return the first non-empty file with the lowercase `stem`, searching as GitHub does."""
        for directory in _SEARCH_DIRECTORIES:
            for suffix in (".md", ".rst", ".txt", ""):
                lowercase_path = f"{directory}{stem}{suffix}"
                if text := await self.read_file(lowercase_path):
                    return RepositoryDocument(self._paths[lowercase_path], text)
        return None

    async def read_file(self, lowercase_path: str) -> str | None:
        """Return the file's text. A symlink is followed only to a file in the same commit."""
        if not (path := self._paths.get(lowercase_path)):
            return None
        root, base = self._tree.root, self._tree.base
        for _ in range(_MAX_SYMLINK_DEPTH):
            arguments = ("--literal-pathspecs", "ls-tree", "--long", base, "--", path)
            entry = await run_git(root, *arguments)
            if not entry.startswith(("100", _SYMLINK_MODE)) or is_secret_path(path):
                break
            mode, _, blob_id, size = entry.split()[:4]
            if not size.isdigit() or int(size) > MAX_DOCUMENT_BYTES:
                break
            text = decode_text(await run_git_bytes(root, "cat-file", "blob", blob_id))
            if mode != _SYMLINK_MODE:
                return text.replace("\r\n", "\n")
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), text))
            if path.split("/")[0] in ("", ".", "..") or not path.isprintable():
                break
        return None
