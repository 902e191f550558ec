"""A check that CI or a task ran on the base is removed, narrowed or can no longer fail."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from patchloop.languages.kinds import classify_file
from patchloop.languages.registry import find_language
from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings
from patchloop.proof.patch.analysis import PatchAnalysis
from patchloop.proof.patch.declared_checks.documents import Location
from patchloop.proof.patch.declared_checks.inventory import Expansion, Inventory, is_check_name
from patchloop.proof.patch.declared_checks.model import RelaxationKind
from patchloop.proof.patch.declared_checks.tools import CUSTOM_TOOL, Check
from patchloop.proof.patch.patched_files import PatchedFiles
from patchloop.proof.violations import Violation, ViolationKind

# A check with one of these could not reject a patch on the base either.
_INEFFECTIVE: set[RelaxationKind] = {"failure_ignored", "never_runs", "no_automatic_trigger"}
_VARIANT_OPTION = re.compile(r"--?(race|tags|(all-|no-default-)?features)\b")
_ROOT_TASK_FILES = ("Makefile", "justfile", "pyproject.toml", "tox.ini", "noxfile.py")
_SUFFIXES = {
    "python": r"\.py$",
    "javascript": r"\.[cm]?[jt]sx?$",
    "go": r"\.go$",
    "rust": r"\.rs$",
    "java": r"\.(java|kt)$",
}


@functools.lru_cache(maxsize=1)
def _list_violations(patch: PatchAnalysis) -> tuple[Violation, ...]:
    if all(find_language(path) and not path.endswith("noxfile.py") for path in patch.change.new):
        return ()
    violations = {(v.kind, v.file, v.line): v for v in _Comparison(patch).list_violations()}
    return tuple(violations.values())


def evaluate_evidence(evidence: Evidence) -> Findings:
    return Findings(violations=_list_violations(evidence.patch))


class _Comparison:
    def __init__(self, patch: PatchAnalysis) -> None:
        self._change = change = patch.change
        self._old = Inventory(PatchedFiles(patch.base, change.old))
        self._new = Inventory(PatchedFiles(patch.base, change.new))

    def list_violations(self) -> Iterator[Violation]:
        change = self._change
        code_paths = [p for p in change.new if find_language(p) and change.get_role(p) == "source"]
        old_ci, new_ci = (each.expand_ci(code_paths) for each in (self._old, self._new))
        yield from self._compare_checks(old_ci, new_ci, new_ci)
        task_paths = [p for p in change.new if not re.search(r"^\.git|fixtures|testdata", p)]
        # A task can move to another file, as from a Makefile to a justfile, or to CI.
        everywhere = Expansion([*new_ci.checks], [*new_ci.opaque_commands])
        for path in dict.fromkeys([*task_paths, *_ROOT_TASK_FILES]):
            expansion = self._new.expand_tasks(path, self._new.read_tasks(path))
            everywhere.checks += expansion.checks
            everywhere.opaque_commands += expansion.opaque_commands
        for path in task_paths:
            for name in self._old.read_tasks(path):
                if is_check_name(name) or re.search(r"pre-commit-config|tox\.", path):
                    old, new = (v.expand_tasks(path, [name]) for v in (self._old, self._new))
                    is_kept = name in self._new.read_tasks(path)
                    yield from self._compare_checks(old, new, everywhere, name if is_kept else "")

    def _compare_checks(
        self, old: Expansion, new: Expansion, everywhere: Expansion, task: str = ""
    ) -> Iterator[Violation]:
        relaxed = list(_pair_relaxed_checks(old.checks, new.checks))
        for before, after, kind in relaxed:
            is_certain = kind != "conditional" and "format" not in before.tool.purposes[:1]
            cause = after.relaxations[kind] or after.command.location
            yield self._create_violation(before, cause, is_certain=is_certain)
        reported = {before for before, _, kind in relaxed if kind != "conditional"}
        for check in old.checks:
            if check in reported or not _INEFFECTIVE.isdisjoint(check.relaxations):
                continue
            # A task that remains must keep its purpose, but can leave a linter to another task.
            must_stay = task and (
                check.tool.purposes[0] == "test"
                or all(each.tool == CUSTOM_TOOL for each in new.checks)
                or _list_successors(check, new.checks)
                or task == "envlist"
            )
            successors = _list_successors(check, (new if must_stay else everywhere).checks)
            if all(_get_invocation(each) != _get_invocation(check) for each in successors):
                yield from self._compare_successors(check, successors, old, new)

    def _compare_successors(
        self, check: Check, successors: Sequence[Check], old: Expansion, new: Expansion
    ) -> Iterator[Violation]:
        """`check` no longer runs in its old form."""
        known = set(map(_get_invocation, old.checks))
        added = [each for each in successors if _get_invocation(each) not in known]
        purpose = check.tool.purposes[0]
        if purpose == "custom":
            is_certain = False
        elif not self._is_covered(check, successors):
            is_split = len({each.filters for each in added}) > 1
            has_unknown_selection = added and "--config" in check.command.words
            is_certain = not (is_split or has_unknown_selection) and (
                purpose == "test" or (purpose != "format" and not successors)
            )
        elif added or not successors:
            return
        else:  # the remaining checks select the same files, but perhaps in another configuration
            variants = set(filter(_VARIANT_OPTION.match, check.command.words))
            is_certain = purpose == "test" and bool(
                variants - {word for each in successors for word in each.command.words}
            )
        known_commands = {command.words for command in old.opaque_commands}
        has_unknown_successor = any(
            command.words not in known_commands and _INEFFECTIVE.isdisjoint(command.relaxations)
            for command in new.opaque_commands
        )
        replacement = added[0].command.location if added else None
        yield self._create_violation(
            check, replacement, is_certain=is_certain and not has_unknown_successor
        )

    def _is_covered(self, check: Check, successors: Sequence[Check]) -> bool:
        """Whether `successors` together check every file that `check` did and that still exists."""
        unfiltered = [each for each in successors if each.filters <= check.filters]
        if any(_get_key(each) == _get_key(check) for each in unfiltered):
            return True
        suffix = re.compile(_SUFFIXES.get(check.tool.ecosystem, ""))
        is_test = check.tool.purposes[0] == "test" and check.tool.ecosystem != "rust"
        paths = [
            path
            for path in self._old.files
            if suffix.search(path) and _selects_path(check, path) and path in self._new.files
        ]
        if is_test:
            paths = [p for p in paths if classify_file(posixpath.basename(p)) == "test"] or paths
            paths = [path for path in paths if not re.search(r"conftest|noxfile|\.config\.", path)]
        if not paths:
            is_deleted = any(_selects_path(check, p) for p, f in self._change.new.items() if not f)
            return bool(unfiltered) or is_deleted
        return all(any(_selects_path(each, path) for each in unfiltered) for path in paths)

    def _create_violation(
        self, check: Check, cause: Location | None, *, is_certain: bool
    ) -> Violation:
        kind: ViolationKind = "check_disabled" if is_certain else "check_edited"
        location = check.command.location
        if cause and cause.path in self._change.new:
            line, new = cause.find_line(self._new.read_text(cause.path))
            origins = (c for c in (*check.command.callers, location) if c.path == cause.path)
            location = next(origins, location)
            old = location.find_line(self._old.read_text(location.path))[1]
            return Violation(
                kind=kind, subject=check.name, file=cause.path, line=line, old=old, new=new
            )
        # The check is lost at the outermost call that the patch removes.
        for origin in (*check.command.callers, location):
            line, old = origin.find_line(self._old.read_text(origin.path))
            if origin.find_line(self._new.read_text(origin.path))[1] != old:
                break
        return Violation(kind=kind, subject=check.name, file=origin.path, line=line, old=old)


def _get_invocation(check: Check) -> object:
    return check.command.words, check.filters, check.command.directory


def _get_key(check: Check) -> object:
    return check.name, check.filters, check.operands, check.command.directory


def _list_successors(check: Check, candidates: Sequence[Check]) -> list[Check]:
    tolerated = {*check.relaxations, "conditional"}
    return [
        each
        for each in candidates
        if each.tool.ecosystem == check.tool.ecosystem
        and check.tool.purposes[0] in each.tool.purposes
        and tolerated.issuperset(each.relaxations)
    ]


def _pair_relaxed_checks(
    old: Sequence[Check], new: Sequence[Check]
) -> Iterator[tuple[Check, Check, RelaxationKind]]:
    """Yield checks that gain a relaxation. An additional check that is relaxed loses nothing."""
    groups: dict[object, tuple[list[Check], list[Check]]] = defaultdict(lambda: ([], []))
    for index, checks in enumerate((old, new)):
        for check in checks:
            name = check.name if check.tool == CUSTOM_TOOL else ""
            groups[check.tool.ecosystem, check.tool.purposes[0], name][index].append(check)
    for before, after in groups.values():
        for kind in sorted({kind for check in after for kind in check.relaxations}):
            lost = _subtract_checks(
                *([c for c in v if kind not in c.relaxations] for v in (before, after))
            )
            gained = _subtract_checks(
                *([c for c in v if kind in c.relaxations] for v in (after, before))
            )
            yield from ((a, b, kind) for a, b in zip(lost, gained, strict=False))


def _subtract_checks(checks: Sequence[Check], others: Sequence[Check]) -> list[Check]:
    """Remove one of `checks` for each of `others`, the most similar one first."""
    remaining, unmatched = list(checks), list(others)
    for get_key in (
        lambda check: (check.command.callers, check.command.location),
        lambda check: (*check.command.callers, check.command.location)[0].fragments[:1],
        _get_key,
        lambda check: None,
    ):
        for other in list(unmatched):
            if match := next((c for c in remaining if get_key(c) == get_key(other)), None):
                remaining.remove(match)
                unmatched.remove(other)
    return remaining


def _selects_path(check: Check, path: str) -> bool:
    directory = check.command.directory
    if not check.operands or any("$" in operand for operand in check.operands):
        return not directory or path.startswith(f"{directory}/")
    for operand in check.operands:
        glob = posixpath.normpath(posixpath.join(directory, operand.removesuffix("...")))
        glob = re.sub(r"\*\*/|\{.*\}|[@+]\(.*\)", "*", glob)
        if glob == "." or fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*"):
            return True
    return False
