"""Over-approximate the set of tests whose code a patch changes."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from patchloop.languages.kinds import classify_file, is_dependency_manifest
from patchloop.proof.observations import EVERYTHING, NOTHING, Selection
from patchloop.proof.patch.change import Change
from patchloop.proof.patch.outline import Part, parse_outline
from patchloop.proof.toolchains.suite import Suite
from patchloop.text import decode_text

# Names that a runner calls implicitly.
_HOOK = re.compile(r"$|\*$|_$|__|init$|TestMain$|pytest|set_?up|tear_?down", re.IGNORECASE)
_ATTRIBUTE_ASSIGNMENT = re.compile(
    r"(?m)^[ \t]*(\w+)\.[\w.]+(?:\[.*\])?[ \t]*[-+|]?=(?!=)|(?<!\.)setattr\((\w+)"
)
_IMPORT_PATTERNS = {  # by suffix; the group contains the names that a file can import
    ".py": re.compile(r"(?m)^[ \t]*(?:from|import) ([^(\n]*(?:\([^()]*\))?)"),
    ".java": re.compile(r"(.+)"),
}
_RELATIVE_IMPORT = re.compile(r"['\"]\.\.?/(?:[\w.-]+/)*([\w.-]+?)(?:\.[cm]?[jt]sx?)?['\"]")


@dataclass(frozen=True)
class Reach:
    old: Selection = NOTHING  # among the tests of the base
    new: Selection = NOTHING

    def __or__(self, other: Reach) -> Reach:
        return Reach(self.old | other.old, self.new | other.new)


UNBOUNDED = Reach(EVERYTHING, EVERYTHING)


def compute_reach(change: Change, suite: Suite, base: Mapping[str, bytes]) -> Reach:
    if any(map(is_dependency_manifest, change.new)):
        return UNBOUNDED
    reaches, imported = [], _find_imported_files(change, base)
    test_files = dict(change.new_tests_on_old_source.files)
    for path in change.test_paths:
        group = suite.group_of(path)
        if group is None and suite.ignores(path):
            continue
        if group is None or path in imported:
            return UNBOUNDED
        versions = change.old[path], test_files.get(path, change.new[path])
        old, new = (parse_outline(path, file.data if file else b"") for file in versions)
        changed = set(old) ^ set(new)
        leaks_state = _may_leak_state(changed, new, path)
        if leaks_state and suite.one_process:
            return UNBOUNDED
        is_module = not change.is_test(path) and not all(versions)  # added or deleted source
        if (
            leaks_state
            or not (is_module or _affects_only_itself(changed, old, new))
            or not suite.selects_functions
        ):
            whole_group = Selection(groups=frozenset({group}))
            reaches.append(Reach(whole_group if old or suite.spans_files else NOTHING, whole_group))
        else:
            names = {(group, part.name) for part in changed if part.kind != "import"}
            old_names = names & {(group, part.name) for part in old}
            reaches.append(Reach(*(Selection(functions=frozenset(s)) for s in (old_names, names))))
    return Reach(NOTHING.union(r.old for r in reaches), NOTHING.union(r.new for r in reaches))


def _find_imported_files(change: Change, base: Mapping[str, bytes]) -> set[str]:
    """Find the changed test files that other test files import."""
    # A Go or Rust test file is visible only in its own group.
    changed = [p for p in change.test_paths if change.old[p] and not p.endswith((".go", ".rs"))]
    suffixes = tuple({Path(path).suffix for path in changed})
    used: set[str] = set()
    for other in (Path(p) for p in base if p.endswith(suffixes) and classify_file(p) == "test"):
        text = decode_text(base[str(other)])
        if pattern := _IMPORT_PATTERNS.get(other.suffix):
            names = re.findall(r"\w+", " ".join(pattern.findall(text)))
        else:
            names = _RELATIVE_IMPORT.findall(text)
        used |= set(names) - {other.stem}
    return {path for path in changed if Path(path).stem in used}


def _affects_only_itself(changed: set[Part], old: tuple[Part, ...], new: tuple[Part, ...]) -> bool:
    """Whether the parts in `changed` can affect no unchanged test."""
    unchanged = [part for part in old if part not in changed]
    if unchanged != [part for part in new if part not in changed]:  # their order changed
        return False
    before = set(old)
    used = {word for part in unchanged for word in part.words - {part.name}}
    for part in changed:
        is_old_helper = part.kind == "helper" and part in before  # other files may use it
        is_hook = part.kind != "test" and (_HOOK.match(part.name) or b"autouse" in part.text)
        is_class = part.kind == "helper" and part.span[0] == part.span[1]
        inherits = is_class and re.search(rb"\((?!(unittest\.)?TestCase\))", part.text)
        is_code = part.kind == "other" and not part.text.startswith(b"package ")
        if is_code or is_old_helper or inherits or part.name in used:
            return False
        if is_hook and part.kind != "other":
            return False
    return True


def _may_leak_state(changed: set[Part], new: tuple[Part, ...], path: str) -> bool:
    """Whether `changed` may modify global state that a run does not monitor."""
    imported = {part.name.rstrip(".") for part in new if part.kind == "import"}
    word_counts = Counter(word for part in new for word in part.words)
    is_go = path.endswith(".go")  # a run without the changed tests detects their state
    for part in changed:
        text = part.text.decode(errors="replace")
        is_call = part.kind == "other" and re.match(r"[\w.]+\(|(if|for|try)\b", text)
        is_assigned_call = part.kind == "helper" and re.match(r"(var )?\w+ *= *[\w.]+\(", text)
        if not part.scope and (
            is_call or (is_assigned_call and (is_go or word_counts[part.name] == 1))
        ):
            if not text.startswith(("if __name__", "if TYPE_CHECKING")):
                return True
        elif not is_go and any(
            imported & set(names) for names in _ATTRIBUTE_ASSIGNMENT.findall(text)
        ):
            return True
    return False
