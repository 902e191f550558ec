"""What a patch does to each existing test, as far as syntax shows it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from patchloop.languages.model import ParsedFile
from patchloop.languages.nodes import walk_nodes
from patchloop.languages.registry import find_language, parse_file
from patchloop.proof.patch.change import Change, Files
from patchloop.proof.patch.class_hierarchy import ClassHierarchy
from patchloop.proof.patch.context_files import (
    changes_support_code,
    list_data_names,
    select_context_files,
)
from patchloop.proof.patch.matching import AssertionMatch, MatchKind, match_assertions
from patchloop.proof.patch.source_changes import SourceChanges, is_opaque_code
from patchloop.proof.patch.tracer import trace_tests
from patchloop.proof.patch.traces import Assertion, TestTrace
from patchloop.text import decode_text

_WORD = re.compile(rb"\w+")


@dataclass(frozen=True, eq=False)
class TestEdit:
    """One test of the base, and where its assertions are now."""

    __test__ = False

    old: TestTrace
    matches: tuple[AssertionMatch, ...]
    successors: tuple[TestTrace, ...]
    is_context_changed: bool  # the statements, guards or imports around its assertions differ
    lost_literals: frozenset[str]  # of its set-up
    follows_source: bool  # it uses a name or a signature that the patch changes
    reads_changed_data: bool

    @property
    def is_intact(self) -> bool:
        return not self.is_context_changed and all(match.kind == "intact" for match in self.matches)

    @property
    def is_unchanged(self) -> bool:
        """Whether even its name and its text are the same."""
        forms = {
            (trace.key, trace.site and trace.site.node.text)
            for trace in (self.old, *self.successors)
        }
        return self.is_intact and len(forms) == 1

    def list_matches(self, *kinds: MatchKind) -> list[AssertionMatch]:
        return [match for match in self.matches if match.kind in kinds]


@dataclass(frozen=True, eq=False)
class TestChanges:
    __test__ = False

    edits: tuple[TestEdit, ...] = ()
    new_traces: tuple[TestTrace, ...] = ()
    unparsable_paths: tuple[str, ...] = ()  # edited test code that cannot be analysed
    data_paths: tuple[str, ...] = ()  # edited golden files, fixtures and other data
    has_opaque_edits: bool = False  # to test code in a language that has no module
    only_adds_tests: bool = True  # and helpers for them; nothing that runs for an existing test
    matched: frozenset[Assertion] = field(default_factory=frozenset)

    def list_added_assertions(self, trace: TestTrace) -> list[Assertion]:
        return [assertion for assertion in trace.assertions if assertion not in self.matched]


def analyze_tests(change: Change, base: Mapping[str, bytes], source: SourceChanges) -> TestChanges:
    paths = [p for p in change.new if find_language(p) and _may_hold_tests(change, p)]
    others = [p for p in change.test_paths if change.is_test(p) and not find_language(p)]
    data_paths = [
        p for p in others if change.old[p] and not (_is_settings_file(p) or is_opaque_code(p))
    ]
    context = [
        file
        for p in select_context_files(change, base, paths, data_paths)
        if (file := parse_file(p, base[p], is_test=True))
    ]
    old_files, new_files = (_parse_all(change, files, paths) for files in (change.old, change.new))
    old, new = trace_tests([*old_files, *context]), trace_tests([*new_files, *context])
    used_names = Counter(w for file in (*old_files, *context) for w in _WORD.findall(file.source))
    old_traces = [
        trace
        for trace in old.traces
        if trace.kind != "helper"
        or (trace.key not in old.called_helpers and _is_used(trace, used_names))
    ]
    matches = match_assertions(
        old_traces,
        new.traces,
        source,
        ClassHierarchy(base).is_subclass,
        _list_literals(change, others),
    )
    by_trace: dict[TestTrace, list[AssertionMatch]] = defaultdict(list)
    for match in matches:
        by_trace[match.old.trace].append(match)
    namesakes: dict[object, list[TestTrace]] = defaultdict(list)
    for trace in new.traces:
        namesakes[trace.key].append(trace)
    shrunk = [path for path in data_paths if _loses_content(change, path)]
    edits = tuple(
        _create_edit(trace, by_trace[trace], namesakes[trace.key][:1], source, shrunk)
        for trace in old_traces
    )
    damaged = {file.path for file in old_files if _is_unparsed_code_edited(change, file)}
    return TestChanges(
        edits=edits,
        new_traces=tuple(new.traces),
        unparsable_paths=tuple(
            sorted(
                p
                for p in old.unparsable_paths | new.unparsable_paths | damaged
                if change.old.get(p)
            )
        ),
        data_paths=tuple(data_paths),
        has_opaque_edits=any(map(is_opaque_code, others)),
        only_adds_tests=not others
        and all(e.is_intact for e in edits)
        and not any(changes_support_code(change, p) for p in paths),
        matched=frozenset(match.new for match in matches if match.new),
    )


def _create_edit(
    old: TestTrace,
    matches: list[AssertionMatch],
    namesakes: list[TestTrace],
    source: SourceChanges,
    data_paths: list[str],
) -> TestEdit:
    successors = tuple(dict.fromkeys(m.new.trace for m in matches if m.new)) or tuple(namesakes)
    effects = {effect for trace in successors for effect in trace.effects}
    imports = {name: module for trace in successors for name, module in trace.imports.items()}
    is_same_context = (
        bool(successors)
        and all(
            (m.old.guards, m.old.history) == (m.new.guards, m.new.history) for m in matches if m.new
        )
        and effects.issuperset(old.effects)
        and all(trace.exits <= old.exits for trace in successors)
        and all(imports.get(name, module) == module for name, module in old.imports.items())
    )
    lost_literals: set[str] = set()
    follows_source = False
    if not is_same_context or any(match.kind != "intact" for match in matches):
        kept = set().union(*(trace.collect_literals() for trace in successors))
        superseded = set().union(
            *(m.old.expected_literals for m in matches if m.kind == "changed_expectation")
        )
        lost_literals = old.collect_literals() - kept - superseded - source.removed_words
        words = old.collect_names() | old.collect_literals() | set(old.imports.values())
        follows_source = not words.isdisjoint(source.removed_words | source.changed_signatures)
        moved_targets = {text for text in lost_literals if _is_moved_target(text, kept, source)}
        lost_literals -= moved_targets
        follows_source |= bool(moved_targets)
    strings = " ".join(old.collect_literals()) if data_paths else ""
    reads_data = any(name in strings for path in data_paths for name in list_data_names(path))
    return TestEdit(
        old,
        tuple(matches),
        successors,
        not is_same_context,
        frozenset(lost_literals),
        follows_source,
        reads_data,
    )


def _is_moved_target(old: str, new_literals: set[str], source: SourceChanges) -> bool:
    """Whether a dotted path, as in `patch("shop.time")`, follows a move or rename in the source."""
    if not re.fullmatch(r'"\w+(\.\w+)+', old):
        return False
    old_parts, changed = set(old[1:].split(".")), source.added_words | source.removed_words
    candidates = (set(new[1:].split(".")) for new in new_literals if new.startswith('"'))
    return any(parts & old_parts and (parts ^ old_parts) & changed for parts in candidates)


def _may_hold_tests(change: Change, path: str) -> bool:
    if change.is_test(path):
        return not re.search(r"(^|/)(testdata|_*fixtures_*)/.*\.(go|rs|java)$", path)
    versions = filter(None, (change.old[path], change.new[path]))
    return any(re.search(rb">>>|```|#\[\S*test", file.data) for file in versions)


def _parse_all(change: Change, files: Files, paths: Iterable[str]) -> list[ParsedFile]:
    parsed = (
        parse_file(p, file.data, is_test=change.is_test(p)) for p in paths if (file := files[p])
    )
    return list(filter(None, parsed))


def _is_settings_file(path: str) -> bool:
    return bool(re.search(r"(^|/)(\.?pytest\.\w+|tox\.ini|\.\w+rc(\.\w+)?)$", path))


def _is_used(helper: TestTrace, word_counts: Counter[bytes]) -> bool:
    """A function that nothing names is dead code, unless the runner calls it as a hook."""
    name = (helper.name or "").rpartition(".")[2].partition("/")[0]
    is_hook = helper.path.endswith("conftest.py") or not name
    return is_hook or word_counts[name.encode()] > 1


def _is_unparsed_code_edited(change: Change, old: ParsedFile) -> bool:
    """Whether the patch edits a statement that our grammar rejects. It can hold an assertion."""
    new = change.new[old.path]
    for node in walk_nodes(old.root, lambda node: not node.has_error) if old.has_errors else ():
        is_innermost = not any(child.has_error for child in node.named_children)
        if (
            old.is_test
            and (node.is_error or is_innermost)
            and not (new and (node.text or b"") in new.data)
        ):
            return True
    return False


def _loses_content(change: Change, path: str) -> bool:
    old, new = (
        Counter(_WORD.findall(f.data) if f else ()) for f in (change.old[path], change.new[path])
    )
    return bool(old - new)


def _list_literals(change: Change, paths: Iterable[str]) -> frozenset[str]:
    texts = (decode_text(file.data) for path in paths if (file := change.new[path]))
    values = (v for text in texts for v in re.findall(r'(?<=")[^"\n]*(?=")|-?[\w.]+', text))
    return frozenset(form for value in values for form in (value, f'"{value}'))
