"""Evaluate the rules that need no test run on files in memory."""

from patchloop.proof.evidence import Evidence
from patchloop.proof.patch.analysis import analyze_patch
from patchloop.proof.patch.change import Change, File
from patchloop.proof.patch.file_roles import assign_roles


def list_violations(rule, base, changed):
    """`changed` maps a path to its new text, or to `None` if the file is deleted."""
    encoded = {path: text.encode() for path, text in base.items()}
    old = {path: File(encoded[path]) if path in base else None for path in changed}
    new = {path: None if text is None else File(text.encode()) for path, text in changed.items()}
    patch = analyze_patch(assign_roles(Change(old, new), encoded, ()), encoded)
    return rule.evaluate_evidence(Evidence(patch)).violations


def list_kinds(rule, base, changed):
    return sorted({violation.kind for violation in list_violations(rule, base, changed)})


def replace_text(base, path, old, new):
    assert old in base[path]
    return {path: base[path].replace(old, new, 1)}
