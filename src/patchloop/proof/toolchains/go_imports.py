"""Which Go packages a change can affect. A package that may look outside itself always is."""

import os
import re
from collections import defaultdict
from pathlib import Path

from patchloop.proof.patch.change import Change
from patchloop.proof.toolchains.suite import is_under, text_of
from patchloop.text import decode_text

_MIN_PACKAGES = 4  # with fewer, all of them run, and the report is complete
_STARTS_OR_LOADS = re.compile(
    r'"(os/exec|plugin|go/(build|importer|parser)|golang\.org/x/tools/[^"]*|[^"]*/testscript)"'
    r"|\b(StartProcess|ForkExec|syscall\.Exec)\b|go:linkname|\bimport \"C\""
)
_LEAVES_FOLDER = re.compile(r'["`/]\.\.["`/]|\b(Getwd|Chdir|runtime\.Caller|filepath\.Abs)\(')
_READS_FILES = re.compile(r'"(os|io/ioutil|path/filepath|embed)"')


def affected_packages(root: Path, folder: str, module: str, change: Change) -> set[str] | None:
    """Folders of packages, from the repository's top. None if it may be any of them."""
    if not all(path.endswith(".go") and is_under(path, folder) for path in change.new):
        return None
    texts = {
        str(Path(parent, name).relative_to(root)): text_of(Path(parent, name))
        for parent, _, names in os.walk(root / folder)
        for name in names
        if name.endswith(".go")
    }
    texts |= {path: decode_text(file.data) for path, file in change.new.items() if file}
    is_aside = re.compile(r"(^|/)(testdata/|vendor/|[_.])").search
    nested = [str(file.parent.relative_to(root)) for file in (root / folder).glob("*/**/go.mod")]
    if any(is_aside(path) or any(is_under(path, n) for n in nested) for path in change.new):
        return None
    own_import = re.compile(rf'["`]{re.escape(module)}(/[^"`]*)?["`]')
    above = {str(parent) for path in change.new for parent in Path(path).parents}
    importers: dict[str, set[tuple[str, bool]]] = defaultdict(set)
    tested, reached = set(), set()
    for path, text in texts.items():
        if is_aside(path) or any(is_under(path, other) for other in nested):
            continue
        package, is_test = str(Path(path).parent), path.endswith("_test.go")
        tested |= {package} if is_test else set()
        for rest in own_import.findall(text):
            importers[os.path.normpath(f"{folder or '.'}/{rest}")].add((package, is_test))
        looks_out = _LEAVES_FOLDER.search(text) or package in above
        if (
            path in change.new
            or _STARTS_OR_LOADS.search(text)
            or (looks_out and _READS_FILES.search(text))
        ):
            reached.add((package, is_test))
    reached |= {(str(Path(path).parent), path.endswith("_test.go")) for path in change.new}
    pending = list(reached)
    for package, is_test in pending:
        if not is_test:  # nothing imports a package's tests
            pending += importers[package] - reached
            reached |= importers[package]
    affected = {package for package, _ in reached} & tested
    return affected if len(tested) >= _MIN_PACKAGES and set() < affected < tested else None
