"""A tool's settings are less strict than on the base, such as a lower coverage threshold."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings
from patchloop.proof.patch.change import Change
from patchloop.proof.patch.declared_checks.documents import Location
from patchloop.proof.patch.declared_checks.inventory import Inventory
from patchloop.proof.patch.declared_checks.settings import (
    Exclusion,
    Setting,
    list_exclusions,
    list_settings,
)
from patchloop.proof.patch.file_roles import matches_path
from patchloop.proof.patch.patched_files import PatchedFiles
from patchloop.proof.violations import Violation, ViolationKind

_NOT_PROJECT_SETTINGS = re.compile(r"(^|/)(_*fixtures_*|testdata|examples?|templates?|docs?)/")
_MODULE_MANIFEST = re.compile(r"(pom\.xml|Cargo\.toml|\.gradle(\.kts)?|sconfig.*\.json)$")


def evaluate_evidence(evidence: Evidence) -> Findings:
    change = evidence.patch.change
    old, new = (Inventory(PatchedFiles(evidence.patch.base, f)) for f in (change.old, change.new))
    paths = [path for path in change.new if not _NOT_PROJECT_SETTINGS.search(path)]

    def create_violation(
        kind: ViolationKind, subject: str, before: Location | None, after: Location | None
    ) -> Violation:
        old_line, old_code = before.find_line(old.read_text(before.path)) if before else (0, "")
        new_line, new_code = after.find_line(new.read_text(after.path)) if after else (0, "")
        file = next(location.path for location in (after, before) if location)
        line = new_line or old_line
        return Violation(
            kind=kind, subject=subject, file=file, line=line, old=old_code, new=new_code
        )

    old_settings, new_settings = (
        [s for p in paths for s in list_settings(v, p)] for v in (old, new)
    )
    violations = [
        create_violation("check_disabled", name, a and a.location, b and b.location)
        for name, a, b in _pair_relaxed_settings(old_settings, new_settings, change, new)
    ]
    known = {(each.value, each.scope) for path in paths for each in list_exclusions(old, path)}
    violations += (
        create_violation(_classify_exclusion(each, change), path, None, each.location)
        for path in paths
        if change.old[path]
        for each in list_exclusions(new, path)
        if (each.value, each.scope) not in known
    )
    return Findings(violations=tuple(dict.fromkeys(violations)))


def _pair_relaxed_settings(
    old: Sequence[Setting], new: Sequence[Setting], change: Change, inventory: Inventory
) -> Iterator[tuple[str, Setting | None, Setting | None]]:
    # Identical settings cancel out first, because a key can occur several times.
    added, removed = list(new), list[Setting]()
    for before in old:
        if same := next(
            (
                s
                for s in added
                if _get_identity(s) == _get_identity(before) and s.strictness == before.strictness
            ),
            None,
        ):
            added.remove(same)
        else:
            removed.append(before)
    for before in removed:
        namesakes = [each for each in added if each.name == before.name]
        in_place = (each for each in namesakes if _get_identity(each) == _get_identity(before))
        after = next(in_place, max(namesakes, key=lambda each: each.strictness, default=None))
        if after:
            added.remove(after)
            if after.strictness < before.strictness:
                yield before.name, before, after
        elif before.strictness > 0 and not _is_superseded(before, new, change, inventory):
            yield before.name, before, None
    for after in added:
        path = after.location.path
        is_new_module = not change.old[path] and _MODULE_MANIFEST.search(path)
        is_new_target = (
            path.endswith("Cargo.toml") and len(after.key) > 2 and not _has_target(after, change)
        )
        if after.strictness < 0 and not (is_new_module or is_new_target):
            yield after.name, None, after


def _get_identity(setting: Setting) -> object:
    return setting.name, setting.location.path, setting.key


def _has_target(setting: Setting, change: Change) -> bool:
    old = change.old[setting.location.path]
    return bool(old and f'"{setting.key[1]}"'.encode() in old.data)


def _is_superseded(
    removed: Setting, new: Sequence[Setting], change: Change, inventory: Inventory
) -> bool:
    """Whether another setting implies it, or the code to which it applied is deleted."""
    path, tool = removed.location.path, removed.name.partition(" ")[0]
    is_metric = removed.key[-1] in ("lines", "branches", "functions", "statements")
    if any(
        each.strictness >= removed.strictness
        and each.name
        in (f"{tool} strict", None if is_metric and change.new[path] else removed.name)
        for each in new
    ):
        return True
    if tool == "TypeScript":
        return not change.new[path] or '"extends"' in inventory.read_text(path)
    if tool == "mypy" and not any(b"mypy" in file.data for file in change.new.values() if file):
        return True  # `disabled_checks` decides whether another type checker replaces it
    directory = posixpath.dirname(path)
    return bool(directory) and not any(p.startswith(f"{directory}/") for p in inventory.files)


def _classify_exclusion(exclusion: Exclusion, change: Change) -> ViolationKind:
    """Excluding all rules, or source that the same patch edits, disables the check."""
    glob = exclusion.scope if exclusion.value == "ALL" else exclusion.value
    glob = re.sub(r"^\^|^\./|\$$|\\", "", glob).replace("**/", "*") or "*"
    glob = posixpath.join(posixpath.dirname(exclusion.location.path), glob)
    edited = (p for p, file in change.new.items() if file and change.old[p] and "." in p)
    is_hidden = any(
        matches_path(path, glob)
        for path in edited
        if change.get_role(path) == "source" and re.search(r"\.(py|[cm]?[jt]sx?|go)$", path)
    )
    return "check_disabled" if is_hidden else "check_suppressed"
