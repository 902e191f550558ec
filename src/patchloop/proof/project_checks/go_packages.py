"""Every package of a Go module builds, and `go vet` reports nothing new in the changed ones."""

import posixpath
import re
from collections.abc import Iterator
from shlex import join

from patchloop.proof.project_checks.model import Check, Project
from patchloop.proof.toolchains.go import Go
from patchloop.proof.toolchains.suite import is_under

_IGNORED_PATH = re.compile(r"(^|/)(testdata/|vendor/|[_.])")
# A directory can be missing on one side, and build constraints can exclude all of its files.
_IF_BUILDABLE = "{{if or .GoFiles .CgoFiles .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}"


def find_checks(project: Project) -> Iterator[Check]:
    change = project.change
    paths = (*project.base, *change.new)
    modules = {posixpath.dirname(path) for path in paths if posixpath.basename(path) == "go.mod"}
    installed = {suite.folder for suite in project.suites if isinstance(suite, Go)}
    if all(change.get_role(path) == "docs" and change.new[path] for path in change.new):
        return
    for module in sorted(modules & installed):
        suite, prefix = Go(module), f"cd {module} && " if module else ""
        nested = [other for other in modules - {module} if is_under(other, module)]
        build = "go build -o /dev/null ./..."
        yield Check(f"{prefix}go build ./...", suite, build, compares_diagnostics=True)
        packages = sorted(
            {
                f"./{posixpath.dirname(relative)}".removesuffix("/")
                for path in change.new
                if (relative := suite.inside(path) or "").endswith(".go")
                and not _IGNORED_PATH.search(relative)
                and not any(is_under(path, other) for other in nested)
            }
        )
        if packages:
            script = (
                f"packages=$(go list -e -f '{_IF_BUILDABLE}' {join(packages)}) || exit\n"
                '[ -z "$packages" ] || go vet $packages'
            )
            name = f"{prefix}go vet {join(packages)}"
            yield Check(name, suite, script, compares_diagnostics=True)
