"""Find the suites of a repository."""

import re
from collections.abc import Sequence

from patchloop.proof.toolchains.cargo import Cargo
from patchloop.proof.toolchains.command import Command
from patchloop.proof.toolchains.go import Go
from patchloop.proof.toolchains.maven import Maven
from patchloop.proof.toolchains.node import Node
from patchloop.proof.toolchains.python import Python
from patchloop.proof.toolchains.suite import Layout, Suite

_ASIDE = re.compile(
    r"(^|/)(\.[^/]*|test[-_]?data|_*fixtures_*|_?examples?|samples?|vendor|third[-_]party"
    r"|node_modules|docs?|website|templates?|bench(es|marks?)?|fuzz|playgrounds?)/"
)
_CALLS: dict[type[Suite], str] = {
    Python: r"\bpy\.?test\b",
    Go: r"\bgo +test\b",
    Cargo: r"\bcargo +(\+\S+ +)?test\b",
    Maven: r"\bmvn\b",
    Node: r"\b(jest|vitest|mocha|npm|pnpm|yarn)\b|\b(node|tsx)\b.* --test\b",
}
_MANIFESTS = {Python: "pyproject.toml", Go: "go.mod", Cargo: "Cargo.toml", Node: "package.json"}


def detect(*layouts: Layout) -> list[Suite]:
    """Every suite that has tests in any layout. With none, the toolchain of the last one's top."""
    suites: list[Suite] = []
    for whole in layouts:
        layout = Layout(
            [path for path in whole.paths if not _ASIDE.search(path)],
            {path: text for path, text in whole.manifests.items() if not _ASIDE.search(path)},
        )
        for toolchain in (Python, Go, Cargo, Node, Maven):
            known = {suite.folder for suite in suites if type(suite) is toolchain}
            suites += [suite for suite in toolchain.detect(layout) if suite.folder not in known]
    suites = suites or [kind() for kind, name in _MANIFESTS.items() if name in layout.manifests]
    if not suites and any(path.endswith(".py") for path in layout.paths):
        return [Python()]
    return suites


def for_command(command: str, junit: str | None, detected: list[Suite]) -> Suite:
    """The suite that gets the most out of the user's own test command."""
    called = [kind for kind, call in _CALLS.items() if re.search(call, command)]
    if junit:
        return Command(command=command, junit=junit, called=tuple(called))
    # Where pytest is installed in a subfolder only, the top has no environment to speak of.
    is_apart = called == [Python] and any(type(s) is Python and s.folder for s in detected)
    if len(called) == 1 and not is_apart and not re.search(r"[;&|\n]", command):
        return called[0](command=command)
    # Such as `make test`: listen to each runner that it may call.
    kinds = dict.fromkeys([*called, *map(type, detected)])
    inner = tuple(kind(command=command) for kind in kinds)
    return Command(command=command, called=tuple(called), inner=inner)


def needed_for(given: Suite, detected: list[Suite]) -> list[Suite]:
    """The detected suites whose set-up the user's command may rely on."""
    if isinstance(given, Command):
        return [*detected, *(kind() for kind in given.called if kind not in map(type, detected))]
    return [suite for suite in detected if type(suite) is type(given) and suite.folder]


def from_makefile(layout: Layout, detected: Sequence[Suite] = ()) -> list[Suite]:
    target = re.search(r"(?m)^(test|tests|check) *:(?!=)", layout.text("", "Makefile"))
    return [for_command(f"make {target[1]}", None, list(detected))] if target else []
