"""The checks that a project runs besides its tests. A source of checks is one function."""

from collections.abc import Callable, Iterable

from patchloop.proof.project_checks import go_packages, makefile, package_scripts, syntax
from patchloop.proof.project_checks.model import Check, Project

_SOURCES: tuple[Callable[[Project], Iterable[Check]], ...] = (
    syntax.find_checks,
    go_packages.find_checks,
    package_scripts.find_checks,
    makefile.find_checks,
)


def find_checks(project: Project) -> tuple[Check, ...]:
    return tuple(dict.fromkeys(check for source in _SOURCES for check in source(project)))
