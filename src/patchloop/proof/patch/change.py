"""A patch split into source and tests, and the trees that combine a version of each."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from patchloop.languages.kinds import FileKind, classify_file
from patchloop.languages.model import Edit, ParsedFile, apply_edits
from patchloop.proof.patch.blend import blend_versions
from patchloop.workspace.git import run_git, run_git_bytes
from patchloop.workspace.tree import WorkTree

SUBMODULE = 0o160000  # the mode of a file whose data is the commit that it points to

type FileRole = FileKind | Literal["tooling"]  # CI settings, examples and benchmarks


class File(NamedTuple):
    data: bytes
    mode: int = 0o100644


type Files = Mapping[str, File | None]  # `None`: the file does not exist
type FileEdits = Mapping[ParsedFile, Sequence[Edit]]


@dataclass(frozen=True)
class Side:
    """The base with some files replaced. Sides that have the same files are equal."""

    files: frozenset[tuple[str, File | None]]
    new_source: bool = field(compare=False)
    label: str = field(compare=False)

    def replace_files(self, files: Files) -> Side:
        return Side(frozenset({**dict(self.files), **files}.items()), self.new_source, self.label)


BASE = Side(frozenset(), new_source=False, label="old tests on old source")


@dataclass(frozen=True, eq=False)
class Change:
    old: Files
    new: Files
    roles: Mapping[str, FileRole] = field(default_factory=dict)  # where the path misleads

    def get_role(self, path: str) -> FileRole:
        return self.roles.get(path) or classify_file(path)

    def is_test(self, path: str) -> bool:
        return self.get_role(path) == "test"

    @functools.cached_property
    def patched(self) -> Side:
        return self.create_side(new_tests=True, new_source=True)

    @functools.cached_property
    def new_tests_on_old_source(self) -> Side:
        return self.create_side(new_tests=True, new_source=False)

    @functools.cached_property
    def old_tests_on_new_source(self) -> Side:
        return self.create_side(new_tests=False, new_source=True)

    def create_side(
        self,
        *,
        new_tests: bool,
        new_source: bool,
        test_edits: FileEdits | None = None,
        source_edits: FileEdits | None = None,
        purpose: str = "",
    ) -> Side:
        """The edits apply to the chosen versions. `purpose` says why they are made."""
        tests, source = (dict(self.new if new else self.old) for new in (new_tests, new_source))
        for edited, other, file_edits in (
            (tests, source, test_edits),
            (source, tests, source_edits),
        ):
            for file, edits in (file_edits or {}).items():
                mode = 0o100755 if file.source.startswith(b"#!") else 0o100644
                original = edited.get(file.path) or File(file.source, mode)
                edited[file.path] = original._replace(data=apply_edits(file.source, edits))
                other.setdefault(file.path, original)
        files = {
            path: tests[path] if self.is_test(path) else _mix(path, source[path], tests[path])
            for path in tests
        }
        differing = frozenset(
            (path, file)
            for path, file in files.items()
            if path not in self.old or file != self.old[path]
        )
        label = f"{'new' if new_tests else 'old'} tests on {'new' if new_source else 'old'} source"
        return Side(differing, new_source, f"{label}, {purpose}" if purpose else label)

    @functools.cached_property
    def test_paths(self) -> list[str]:
        """The files in which tests or their configuration changed."""
        added_or_deleted = (path for path in self.new if not (self.old[path] and self.new[path]))
        rust_modules = (path for path in added_or_deleted if path.endswith(".rs"))
        return sorted({*dict(self.new_tests_on_old_source.files), *rust_modules})

    @property
    def needs_no_test(self) -> bool:
        roles = set(map(self.get_role, self.new))
        return bool(roles) and roles <= {"docs", "style", "image"}


def _mix(path: str, source: File | None, tests: File | None) -> File | None:
    if source is tests:
        return tests
    if source and tests:
        return File(blend_versions(path, source.data, tests.data), source.mode)
    return source


async def read_change(tree: WorkTree, patch: bytes) -> Change:
    patched_tree = await tree.write_patched_tree(patch)
    fields = (await run_git(tree.root, "diff-tree", "-r", "-z", tree.base, patched_tree)).split(
        "\0"
    )
    rows = dict(zip(fields[1::2], (row[1:].split() for row in fields[::2]), strict=False))
    blobs = await read_blobs(tree, {blob for row in rows.values() for blob in row[2:4]})

    def create_file(mode: int, blob: str) -> File | None:
        return File(blob.encode() if mode == SUBMODULE else blobs[blob], mode) if mode else None

    old, new = (
        {path: create_file(int(row[index], 8), row[index + 2]) for path, row in rows.items()}
        for index in (0, 1)
    )
    return Change(old, new)


async def read_blobs(tree: WorkTree, names: Collection[str]) -> dict[str, bytes]:
    """Read git objects by id. Missing objects are omitted."""
    if not names:
        return {}
    request = os.fsencode("\n".join(names))
    stream = await run_git_bytes(tree.root, "cat-file", "--batch", stdin=request)
    blobs, start = {}, 0
    for name in names:
        header = stream[start : stream.index(b"\n", start)]
        start += len(header) + 1
        if not header.endswith(b" missing"):
            size = int(header.split()[2])
            blobs[name] = stream[start : start + size]
            start += size + 1
    return blobs
