"""Analyse a patch that is given as two dictionaries of files."""

from patchloop.proof.patch.analysis import analyze_patch
from patchloop.proof.patch.change import Change, File
from patchloop.proof.patch.file_roles import assign_roles


def analyze_files(old, new, **globs):
    base = {path: text.encode() for path, text in old.items()}
    paths = sorted(path for path in {*old, *new} if old.get(path) != new.get(path))
    versions = (
        {path: File(files[path].encode()) if path in files else None for path in paths}
        for files in (old, new)
    )
    return analyze_patch(assign_roles(Change(*versions), base, [], **globs), base)
