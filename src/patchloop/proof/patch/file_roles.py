"""Decide by its use whether a changed file is source, a test, docs or tooling."""

import functools
import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from patchloop.languages.kinds import classify_file, is_dependency_manifest
from patchloop.languages.registry import find_language
from patchloop.proof.observations import Test
from patchloop.proof.patch.change import Change, FileRole
from patchloop.proof.patch.outline import parse_outline

_TOOLING = re.compile(
    r"^(\.(github|circleci|gitlab|devcontainer|vscode|changeset|husky)|docs?|_?examples?"
    r"|bench(es|marks?)?|changelog\.d|newsfragments)/"
    r"|(^|/)(\.(git|npm|docker|prettier|eslint)(ignore|attributes|-blame-ignore-revs)|\.editorconfig"
    r"|\.(pre-commit-config|readthedocs|travis|gitlab-ci|golangci|goreleaser|codecov)\.ya?ml|codecov\.ya?ml"
    r"|\.(eslint|prettier)rc[.\w]*|(eslint|prettier)\.config\.\w+|\.?(ruff|rustfmt|clippy|deny)\.toml"
    r"|\.flake8|\.?mypy\.ini|\.mailmap|CODEOWNERS|CITATION\.cff|mkdocs\.yml|renovate\.json)$"
)
_CONVENTIONAL_DOCS = re.compile(
    r"(?i)readme|licen[cs]e|change|history|news|contributing|notice|authors"
)
_DATA_SUFFIXES = (
    ".json",
    ".jsonl",
    ".yaml",
    ".yml",
    ".csv",
    ".tsv",
    ".txt",
    ".xml",
    ".expected",
    ".out",
    ".html",
    ".md",
)
# Directory names that a product also uses for its own packages, as in `django.test`.
_AMBIGUOUS_DIRECTORY = re.compile(r"test|fixtures|goldens?|e2e")
_SUPPORT_NAME = re.compile(r"test(ing)?[-_]?(util|helper|support|tool)")


def assign_roles(
    change: Change,
    base: Mapping[str, bytes],
    collected_tests: Iterable[Test],
    source_globs: Collection[str] = (),
    test_globs: Collection[str] = (),
) -> Change:
    """`collected_tests` are the tests of the base, where the runner can list them."""
    usage = _Usage(change, base, {(test.group, test.function) for test in collected_tests})
    roles: dict[str, FileRole] = {}
    for path in change.new:
        if any(matches_path(path, glob) for glob in test_globs):
            roles[path] = "test"
        elif any(matches_path(path, glob) for glob in source_globs):
            roles[path] = "source"
        else:
            roles[path] = usage.decide_role(path)
    return Change(change.old, change.new, roles)


def matches_path(path: str, glob: str) -> bool:
    """A glob that names a directory matches every file under it."""
    return fnmatchcase(path, glob) or fnmatchcase(path, f"{glob.rstrip('/')}/*")


class _Usage:
    def __init__(
        self, change: Change, base: Mapping[str, bytes], collected: set[tuple[str, str]]
    ) -> None:
        self._change, self._collected = change, collected
        new = {path: file.data for path, file in change.new.items() if file}
        self._files = ChainMap[str, bytes](new, base)  # type: ignore[arg-type]

    def decide_role(self, path: str) -> FileRole:
        kind, is_code = classify_file(path), bool(find_language(path))
        if is_dependency_manifest(path) and not _TOOLING.search(path):
            return kind
        if kind == "test":
            return "source" if is_code and self._is_shipped(path) else kind
        if is_code and self._is_test_code(path):
            return "test"
        if path.endswith(_DATA_SUFFIXES) and self._is_test_data(path):
            return "test"
        if kind == "docs":
            return "source" if self._is_read_by_source(path) else kind
        is_tooling = kind == "source" and _TOOLING.search(path)
        return (
            "tooling"
            if is_tooling and not (is_code and self._is_imported(path, "source"))
            else kind
        )

    @functools.cached_property
    def _code_paths(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {"source": [], "test": []}
        for path in filter(find_language, self._files):
            if not _TOOLING.search(path) and not is_dependency_manifest(path):
                paths.get(classify_file(path), []).append(path)
        return paths

    @functools.cached_property
    def _source_directories(self) -> set[PurePosixPath]:
        return {PurePosixPath(path).parent for path in self._code_paths["source"]}

    @functools.cache  # noqa: B019 (an instance lives for one call of `assign_roles`)
    def _list_quoted_words(self, path: str) -> frozenset[bytes]:
        strings = re.findall(rb"""["'`]([^"'`\n]{1,300})["'`]|//go:embed (.*)""", self._files[path])
        return frozenset(word for pair in strings for word in re.split(rb"[/\s]", b"".join(pair)))

    def _list_users(self, name: str, kind: str) -> list[str]:
        """List the files of `kind` that have `name` in a string."""
        word = name.encode(errors="surrogateescape")
        return [path for path in self._code_paths[kind] if word in self._list_quoted_words(path)]

    def _is_imported(self, path: str, kind: str) -> bool:
        file = PurePosixPath(path)
        is_package = file.stem in ("__init__", "index", "mod") or file.suffix == ".go"
        parts = (file.parent if is_package else file.with_suffix("")).parts[-2:]
        name = rb"[./]".join(re.escape(part.encode(errors="surrogateescape")) for part in parts)
        statement = re.compile(
            rb"(?m)(^\s*(from|import)\b.*|require\(.*|^\s*(\w+ )?\".*)\b" + name + rb"\b"
        )
        others = (
            p
            for p in self._code_paths[kind]
            if p != path and find_language(p) == find_language(path)
        )
        return any(statement.search(self._files[other]) for other in others)

    def _is_shipped(self, path: str) -> bool:
        file = PurePosixPath(path)
        if classify_file(file.name) == "test" or file.suffix == ".java":
            return False
        top = next(
            p
            for p in reversed(file.parents)
            if classify_file(f"{p}/x.txt") == "test" or p == file.parent
        )
        tests = (
            p for p in self._code_paths["test"] if classify_file(PurePosixPath(p).name) == "test"
        )
        if any(PurePosixPath(test).is_relative_to(top) for test in tests) or len(top.parts) < 2:
            return False
        is_package = (
            f"{top}/__init__.py" in self._files and f"{top.parent}/__init__.py" in self._files
        )
        return bool(is_package and _AMBIGUOUS_DIRECTORY.fullmatch(top.name)) or self._is_imported(
            path, "source"
        )

    def _is_test_code(self, path: str) -> bool:
        file = PurePosixPath(path)
        if (
            not file.parent.name
            and _SUPPORT_NAME.search(file.stem)
            and self._is_only_imported_by_tests(path)
        ):
            return True
        if old := self._change.old[path]:
            # A module's doctest has the module's name.
            names = {part.name for part in parse_outline(path, old.data)} - {
                PurePosixPath(path).stem
            }
            return any((path, name) in self._collected for name in names)
        # A new module that only imports a test framework's names is a helper of the tests.
        imports_framework = re.search(
            rb"(?m)^(from|import) (pytest|unittest)\b|[\"'](node:assert|node:test|vitest|chai)\b",
            self._files[path],
        )
        return bool(imports_framework) and self._is_only_imported_by_tests(path)

    def _is_only_imported_by_tests(self, path: str) -> bool:
        return self._is_imported(path, "test") and not self._is_imported(path, "source")

    def _is_test_data(self, path: str) -> bool:
        file = PurePosixPath(path)
        if _CONVENTIONAL_DOCS.match(file.name) or not (
            users := self._list_users(file.name, "test")
        ):
            return False
        if self._list_users(file.name, "source"):
            return False
        if any(PurePosixPath(user).parent == file.parent for user in users):
            return True
        # The product can compute the name of a file in its own directories.
        is_in_product = not self._source_directories.isdisjoint(file.parents[:-1])
        return not is_in_product and not (
            file.parent.name and self._list_users(file.parent.name, "source")
        )

    def _is_read_by_source(self, path: str) -> bool:
        file = PurePosixPath(path)
        if _CONVENTIONAL_DOCS.match(file.name):
            return False
        is_in_docs = _TOOLING.search(path) or not file.parent.name
        names = [file.name] if is_in_docs else [file.name, file.parent.name, f"*{file.suffix}"]
        return any(self._list_users(name, "source") for name in names)
