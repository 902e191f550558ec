"""The functions, declarations and files of the product that a patch changes."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from patchloop.languages.converter import Converter
from patchloop.languages.kinds import is_dependency_manifest
from patchloop.languages.model import Function, ParsedFile
from patchloop.languages.nodes import get_field_text, get_text, list_ancestors, walk_nodes
from patchloop.languages.registry import parse_file
from patchloop.proof.patch.change import SUBMODULE, Change, Files
from patchloop.proof.patch.coverage_settings import CoverageSettings
from patchloop.proof.patch.manifests import changes_product

if TYPE_CHECKING:
    from tree_sitter import Node

_OPAQUE_CODE = re.compile(
    r"\.(c|cc|cpp|cxx|h|hh|hpp|pyx|sh|bash|bats|rb|php|cs|kt|scala|swift|lua|pl|ex|vue|svelte|zig|dart)$"
)
_TYPE_DEFINITION = re.compile(r"(class|struct|enum|type|const|interface)_|\w+_signature")
_CONSTRUCTORS = ("__init__", "__new__", "constructor")
_REFERENCES = (
    "method_invocation",
    "scoped_identifier",
    "scoped_type_identifier",
    "keyword_argument",
)


@dataclass(frozen=True, eq=False)
class ChangedFunction:
    file: ParsedFile  # with the patch
    function: Function
    lines: frozenset[int]  # those that are added or changed


@dataclass(frozen=True)
class SourceChanges:
    functions: tuple[ChangedFunction, ...] = ()  # added or changed, unless excluded from coverage
    deleted_functions: tuple[ChangedFunction, ...] = ()  # as on the base
    opaque_paths: tuple[str, ...] = ()  # code in which we cannot find the functions
    changes_excluded_code: bool = False
    changes_declarations: bool = False  # constants, tables, types or data files; or deletes code
    changes_imports: bool = False  # or exports, or the location or order of declarations
    changes_dependencies: bool = False
    # Names that the source defines, and its string literals, which only one version has.
    added_words: frozenset[str] = frozenset()
    removed_words: frozenset[str] = frozenset()
    removed_definitions: frozenset[str] = frozenset()  # functions, classes and modules
    renamed_definitions: frozenset[str] = frozenset()  # their new names
    changed_signatures: frozenset[str] = frozenset()
    changed_results: frozenset[str] = frozenset()

    @property
    def changes_behaviour(self) -> bool:
        return bool(
            self.functions
            or self.opaque_paths
            or self.changes_excluded_code
            or self.changes_declarations
            or self.changes_imports
        )


class _Version:
    """The changed source files before or after the patch."""

    def __init__(self, files: Files, paths: Iterable[str]) -> None:
        existing = {path: file for path in paths if (file := files[path])}
        parsed = list(
            filter(None, (parse_file(path, file.data) for path, file in existing.items()))
        )
        self.paths = set(existing)
        self.files = {file.path: file for file in parsed}
        self.functions = [
            _Located(file, f) for file in parsed for f in file.language.list_functions(file)
        ]
        self.order = [d for file in parsed for d in file.language.digest_top_level(file)]
        self.declarations = Counter(self.order)
        self.imports = Counter(d for f in parsed for d in f.language.digest_imports(f))
        self.words = {word for file in parsed for word in _list_words(file)}
        self.definitions = {
            *(each.function.name for each in self.functions),
            *(name for file in parsed for name in _list_type_names(file)),
            *(PurePosixPath(path).stem for path in existing),
        }


class _Located(NamedTuple):
    file: ParsedFile
    function: Function


class _Pair(NamedTuple):
    old: _Located
    new: _Located

    @property
    def is_edited(self) -> bool:
        return self.old.function.digest != self.new.function.digest

    def differs_in(self, get_value: Callable[[Function], object]) -> bool:
        return get_value(self.old.function) != get_value(self.new.function)


def analyze_source(change: Change, coverage: CoverageSettings) -> SourceChanges:
    # A file that holds both source and tests is in this side only if its source part changed.
    changed_paths = sorted(dict(change.old_tests_on_new_source.files))
    sources = [path for path in changed_paths if change.get_role(path) == "source"]
    manifests = {p for p in sources if is_dependency_manifest(p) or _is_submodule(change, p)}
    paths = [path for path in sources if path not in manifests and not path.endswith(".pyi")]
    old, new = _Version(change.old, paths), _Version(change.new, paths)
    pairs, added = _pair_functions(old.functions, new.functions)
    edited = [*((None, each) for each in added), *(pair for pair in pairs if pair.is_edited)]
    functions = [
        ChangedFunction(*after, _find_changed_lines(after.function, before and before.function))
        for before, after in edited
        if _needs_coverage(before, after, coverage)
    ]
    moved = [pair for pair in pairs if not pair.is_edited]
    opaque = [path for path in paths if change.new[path] and _is_opaque(path, new.files.get(path))]
    changes_data = bool(set(paths).difference(old.files, new.files, opaque)) or any(
        changes_product(path, change.old[path], change.new[path]) for path in manifests
    )
    paired = {pair.old for pair in pairs}
    deleted = [each for each in old.functions if each not in paired]
    return SourceChanges(
        functions=tuple(sorted(functions, key=lambda f: (f.file.path, f.function.lines.start))),
        deleted_functions=tuple(ChangedFunction(*each, frozenset()) for each in deleted),
        opaque_paths=tuple(path for path in opaque if not coverage.excludes_path(path)),
        changes_excluded_code=len(functions) < len(edited) or bool(opaque),
        changes_declarations=changes_data or bool(deleted) or old.declarations != new.declarations,
        changes_imports=(old.imports, old.paths, old.order) != (new.imports, new.paths, new.order)
        or any(map(_is_relocated, moved)),
        changes_dependencies=bool(manifests),
        added_words=frozenset((new.words - old.words) | (new.definitions - old.definitions)),
        removed_words=frozenset((old.words - new.words) | (old.definitions - new.definitions)),
        removed_definitions=frozenset(old.definitions - new.definitions),
        renamed_definitions=frozenset(_list_new_names(moved) - old.definitions),
        changed_signatures=frozenset(
            _get_callable_name(pair.new.function)
            for pair in pairs
            if pair.differs_in(lambda f: f.signature)
        ),
        changed_results=frozenset(
            pair.new.function.name
            for pair in pairs
            if pair.differs_in(lambda f: get_field_text(f.node, "result"))
        ),
    )


def _pair_functions(old: list[_Located], new: list[_Located]) -> tuple[list[_Pair], list[_Located]]:
    """Pair functions that stay in place, then moved ones, then renamed ones. The rest are added."""
    pairs, unpaired = [], dict.fromkeys(old)
    for get_key in (
        lambda file, function: (file.path, function.qualified_name, function.digest),
        lambda file, function: (file.path, function.qualified_name, function.signature),
        lambda file, function: (file.path, function.qualified_name),
        lambda file, function: (function.name, function.digest),
        lambda file, function: function.digest,
    ):
        candidates: dict[object, list[_Located]] = defaultdict(list)
        for located in reversed(unpaired):
            candidates[get_key(*located)].append(located)
        remaining = []
        for located in new:
            if matching := candidates.get(get_key(*located)):
                del unpaired[matching[-1]]
                pairs.append(_Pair(matching.pop(), located))
            else:
                remaining.append(located)
        new = remaining
    return pairs, new


def _needs_coverage(before: _Located | None, after: _Located, coverage: CoverageSettings) -> bool:
    file, function = before or after
    is_excluded = coverage.excludes_path(after.file.path) or coverage.excludes_function(
        file, function, is_on_base=before is not None
    )
    return not (is_excluded or (function.is_stub and after.function.is_stub))


def _is_relocated(pair: _Pair) -> bool:
    return pair.old.file.path != pair.new.file.path or pair.differs_in(lambda f: f.qualified_name)


def _list_new_names(moved: list[_Pair]) -> set[str]:
    """List the names of the functions and modules to which unchanged code has moved."""
    relocated = [pair.new for pair in moved if _is_relocated(pair)]
    return {
        name
        for file, function in relocated
        for name in (function.name, PurePosixPath(file.path).stem)
    }


def _find_changed_lines(function: Function, before: Function | None) -> frozenset[int]:
    old_lines = Counter(map(str.strip, get_text(before.node).split("\n") if before else ()))
    changed = set()
    for number, line in zip(function.lines, get_text(function.node).split("\n"), strict=False):
        old_lines[line.strip()] -= 1
        if old_lines[line.strip()] < 0:
            changed.add(number)
    return frozenset(changed)


def _get_callable_name(function: Function) -> str:
    names = function.qualified_name.split(".")
    return names[-2] if function.name in _CONSTRUCTORS and len(names) > 1 else function.name


def _is_submodule(change: Change, path: str) -> bool:
    return any(file and file.mode == SUBMODULE for file in (change.old[path], change.new[path]))


def is_opaque_code(path: str) -> bool:
    """Whether `path` is code in a language that has no module."""
    return bool(_OPAQUE_CODE.search(path))


def _is_opaque(path: str, file: ParsedFile | None) -> bool:
    """A syntax error outside of all functions can hide a function."""
    if not file:
        return is_opaque_code(path)
    if not file.has_errors:
        return False
    bodies = {function.body for function in file.language.list_functions(file)}
    errors = (
        node for node in walk_nodes(file.root, lambda node: not node.has_error) if node.is_error
    )
    return any(bodies.isdisjoint(list_ancestors(error)) for error in errors)


def _list_type_names(file: ParsedFile) -> Iterator[str]:
    for node in walk_nodes(file.root, lambda node: node.type == "statement_block"):
        if _TYPE_DEFINITION.match(node.type) and (name := get_field_text(node, "name")):
            yield name


def _list_words(file: ParsedFile) -> Iterator[str]:
    converter = Converter()
    for node in walk_nodes(file.root):
        if node.type.endswith(("string", "string_literal")):
            yield converter.convert_plain_string(node).text
        elif node.type.endswith("identifier") and _is_definition(node):
            yield get_text(node)


def _is_definition(identifier: Node) -> bool:
    parent = identifier.parent
    if not parent or parent.type in _REFERENCES:
        return False
    if parent.type in ("attribute", "member_expression"):  # as in `self.size = …`
        return bool(
            parent.parent
            and parent.parent.child_by_field_name("left") == parent
            and not identifier.next_sibling
        )
    fields = ("name", "key", "pattern", *(["left"] if "assignment" in parent.type else []))
    return "parameter" in parent.type or any(
        parent.child_by_field_name(f) == identifier for f in fields
    )
