"""List and read the searchable files of a checkout, including uncommitted ones."""

import asyncio
import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from patchloop.errors import PatchloopError
from patchloop.workspace.discovery import find_repository
from patchloop.workspace.git import run_git_bytes
from patchloop.workspace.ignore_rules import CACHE_DIRECTORIES, is_secret_path

MAX_FILE_BYTES = 1_000_000
MAX_FILES = 500_000
_EXCLUDED_PATH = re.compile(
    r"(^|/)(_?vendor(ed)?|third[_-]?party|node_modules|bower_components|dist|\.yarn)/"
    r"|[.-](min|bundle|generated|pb|gen)\.\w+$|_pb2(_grpc)?\.pyi?$|(^|/)go\.sum$|-lock\.\w+$"
    r"|\.(lock|map|snap|mo|pyc|png|jpe?g|gif|webp|ico|pdf|woff2?|ttf|eot|zip|gz|jar|so|wasm)$",
    re.IGNORECASE,
)
_GENERATED_HEADER = re.compile(
    rb"^\W{1,8}(@generated\b|(code |this file (is|was) )?(auto-?|automatically )?generated\b"
    rb".{0,200}do not (edit|modify))",
    re.IGNORECASE | re.MULTILINE,
)
_EXCLUDING_ATTRIBUTES = ("linguist-generated", "linguist-vendored")


class FileVersion(NamedTuple):
    path: str
    blob_id: str

    @property
    def key(self) -> str:
        """The document key, which is the same in every commit and clone."""
        return f"{self.blob_id} {self.path}"

    @classmethod
    def from_key(cls, key: str) -> Self:
        blob_id, _, path = key.partition(" ")
        return cls(path, blob_id)


@dataclass(frozen=True)
class CheckoutSnapshot:
    root: Path
    head: str | None  # None before the first commit
    staged_listing: bytes  # the output of `git ls-files -z --stage -t`
    # The blob id of each modified or untracked path; None if it is deleted or not searchable.
    modified_blobs: dict[str, str | None] = field(default_factory=dict)
    shallow_depth: str = ""  # the commit count of a shallow clone, as git prints it

    @classmethod
    async def from_directory(cls, directory: Path) -> Self:
        """Snapshot the checkout that contains `directory`."""
        if not directory.is_dir():
            raise PatchloopError(f"{directory} is not a directory. Give the path of a checkout.")
        repository = await asyncio.to_thread(find_repository, directory)
        if repository.is_bare:
            raise PatchloopError(f"{directory} is a bare repository. Give the path of a checkout.")
        root = repository.root
        exclusions = [f"--exclude={name}" for name in CACHE_DIRECTORIES]
        head_state, staged_listing, modified_listing, untracked_listing = await asyncio.gather(
            query_git(root, "rev-parse", "--is-shallow-repository", "--revs-only", "HEAD^{commit}"),
            query_git(root, "ls-files", "-z", "--stage", "-t"),
            query_git(root, "ls-files", "-z", "--modified"),
            query_git(root, "ls-files", "-z", "--others", "--exclude-standard", *exclusions),
        )
        modified_paths = os.fsdecode(modified_listing + untracked_listing).split("\0")[:-1]
        if len(modified_paths) + staged_listing.count(b"\0") > MAX_FILES:
            raise PatchloopError(f"{root} has over {MAX_FILES:,} files. Add some to .gitignore.")
        modified_blobs = await asyncio.to_thread(
            lambda: {path: _compute_blob_id(root, path) for path in modified_paths}
        )
        is_shallow, _, head = head_state.decode().strip().partition("\n")
        shallow_depth = b""
        if head and is_shallow == "true":
            shallow_depth = await query_git(root, "rev-list", "--count", head, "--")
        return cls(root, head or None, staged_listing, modified_blobs, shallow_depth.decode())

    @property
    def fingerprint(self) -> str:
        state = f"{self.head} {self.modified_blobs!a}{self.shallow_depth}".encode()
        return hashlib.sha1(self.staged_listing + state, usedforsecurity=False).hexdigest()

    async def list_files(self) -> list[FileVersion]:
        """Return the files sorted by path, without symbolic links, submodules and secrets."""
        entries = (line.partition("\t") for line in os.fsdecode(self.staged_listing).split("\0"))
        staged_blobs = {
            path: metadata.split()[2]
            for metadata, _, path in entries
            if metadata.startswith("H 100")  # a regular file that is checked out
        }
        files = [
            FileVersion(path, blob_id)
            for path, blob_id in sorted((staged_blobs | self.modified_blobs).items())
            if blob_id and not _EXCLUDED_PATH.search(path) and not is_secret_path(path)
        ]
        excluded_paths = await self._find_excluded_by_attributes([file.path for file in files])
        return [file for file in files if file.path not in excluded_paths]

    async def read_sizes(self, files: Sequence[FileVersion]) -> list[int | None]:
        """Return each file's size in bytes, or None if its content is missing."""
        headers = iter((await self._run_cat_file("--batch-check", files)).splitlines())
        return [
            _get_file_size(self.root / file.path)
            if file.path in self.modified_blobs
            else _parse_blob_size(next(headers))
            for file in files
        ]

    async def read_contents(self, files: Sequence[FileVersion]) -> list[bytes]:
        """Unmodified files are read from git, so their content always matches their blob id."""
        output = await self._run_cat_file("--batch", files)
        offset, contents = 0, []
        for file in files:
            if file.path in self.modified_blobs:
                contents.append(read_regular_file(self.root, file.path) or b"")
                continue
            start = output.index(b"\n", offset) + 1
            size = _parse_blob_size(output[offset:start])
            contents.append(output[start : start + (size or 0)])
            offset = start if size is None else start + size + 1
        return contents

    async def _find_excluded_by_attributes(self, paths: Sequence[str]) -> set[str]:
        if not any(path.endswith(".gitattributes") for path in paths):
            return set()
        arguments = ("check-attr", "-z", "--stdin", *_EXCLUDING_ATTRIBUTES)
        output = await query_git(self.root, *arguments, stdin=os.fsencode("\0".join(paths)))
        fields = os.fsdecode(output).split("\0")  # path, attribute, value, path, ...
        values = zip(fields[::3], fields[2::3], strict=False)
        return {path for path, value in values if value in ("set", "true")}

    async def _run_cat_file(self, mode: str, files: Sequence[FileVersion]) -> bytes:
        blob_ids = [file.blob_id for file in files if file.path not in self.modified_blobs]
        if not blob_ids:
            return b""
        stdin = "".join(f"{blob_id}\n" for blob_id in blob_ids).encode()
        return await query_git(self.root, "cat-file", mode, "--buffer", stdin=stdin)


async def query_git(root: Path, *args: str, stdin: bytes = b"") -> bytes:
    """Run git with the user's ignore rules and `safe.directory`, and without lazy fetching."""
    return await run_git_bytes(
        root, *args, stdin=stdin, env={"GIT_NO_LAZY_FETCH": "1"}, as_user=True
    )


def read_regular_file(root: Path, path: str) -> bytes | None:
    """Return None unless `path` is a regular file within `MAX_FILE_BYTES`, with no link in it."""
    file = root / path
    with suppress(OSError):
        if os.path.realpath(file) == str(file) and file.is_file():
            return file.read_bytes() if file.stat().st_size <= MAX_FILE_BYTES else None
    return None


def is_indexable(content: bytes) -> bool:
    """Whether `content` is neither binary, minified nor marked as generated."""
    is_binary = b"\0" in content[:8000]
    is_minified = len(content) > 10_000 and len(content) > 500 * (content.count(b"\n") + 1)
    return not (is_binary or is_minified or _GENERATED_HEADER.search(content[:1500]))


def _compute_blob_id(root: Path, path: str) -> str | None:
    if _EXCLUDED_PATH.search(path) or (content := read_regular_file(root, path)) is None:
        return None
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


def _get_file_size(file: Path) -> int | None:
    with suppress(OSError):
        return file.stat().st_size
    return None


def _parse_blob_size(header: bytes) -> int | None:
    """Parse a header line of `git cat-file`. Return None for a missing object."""
    last_field = header.split()[-1]
    return int(last_field) if last_field.isdigit() else None
