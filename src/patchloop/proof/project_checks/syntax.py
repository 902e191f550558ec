"""Changed code still parses. Our parsers select the files; the project's toolchain decides."""

import posixpath
import re
from collections.abc import Iterator
from shlex import join, quote

from patchloop.languages.kinds import classify_file
from patchloop.languages.validity import find_syntax_problem
from patchloop.proof.patch.change import Change
from patchloop.proof.project_checks.model import Check, Project
from patchloop.proof.toolchains.go import Go
from patchloop.proof.toolchains.node import Node
from patchloop.proof.toolchains.python import Python
from patchloop.proof.toolchains.suite import Suite, is_under

_TOOLCHAINS: dict[str, type[Suite]] = {
    ".py": Python,
    ".go": Go,
    **dict.fromkeys((".js", ".mjs", ".cjs"), Node),
}
# Such files can be invalid on purpose, or until they are rendered.
_SAMPLE_PATH = re.compile(
    r"(^|/)_*(test[-_]?data|fixtures?|templates?|snippets?|samples?|vendor)_*/|\{\{"
)
_PYTHON_SCRIPT = """import sys
try: compile(open(sys.argv[1], "rb").read(), sys.argv[1], "exec", dont_inherit=True)
except SyntaxError as error: sys.exit(f"{sys.argv[1]}:{error.lineno}: {error.msg}")"""
_REGULAR_FILE_MODES = (0o100644, 0o100755)


def list_parsed_paths(change: Change) -> list[str]:
    """List the changed files that have to parse, which fixtures and templates do not."""
    return [
        path
        for path, file in change.new.items()
        if file
        and file.mode in _REGULAR_FILE_MODES
        and not _SAMPLE_PATH.search(path)
        and (not change.is_test(path) or classify_file(posixpath.basename(path)) == "test")
    ]


def find_checks(project: Project) -> Iterator[Check]:
    for path in list_parsed_paths(project.change):
        toolchain = _TOOLCHAINS.get(posixpath.splitext(path)[1])
        suites = [s for s in project.suites if type(s) is toolchain and is_under(path, s.folder)]
        if not suites or not find_syntax_problem(path, project.read_file(path, is_patched=True)):
            continue
        suite = max(suites, key=lambda each: len(each.folder))
        if isinstance(suite, Node) and _uses_babel(project, path):
            continue
        file = f"./{posixpath.relpath(path, suite.folder or '.')}"
        script = f"[ ! -f {quote(file)} ] || {_create_parser_command(suite)} {quote(file)}"
        yield Check(f"syntax of {path}", suite, script, parsed_file=path)


def _create_parser_command(suite: Suite) -> str:
    if isinstance(suite, Python):
        return join(["python", "-I", "-S", "-c", _PYTHON_SCRIPT])
    return '>/dev/null "$(go env GOROOT)/bin/gofmt"' if isinstance(suite, Go) else "node --check"


def _uses_babel(project: Project, path: str) -> bool:
    """Babel accepts syntax that Node rejects, such as Flow's types."""
    return any(
        is_under(path, posixpath.dirname(other))
        and (not other.endswith("package.json") or b'"babel":' in project.base[other])
        for other in project.base
        if re.search(
            r"(^|/)(\.babelrc[.\w]*|babel\.config\.\w+|\.flowconfig|package\.json)$", other
        )
    )
