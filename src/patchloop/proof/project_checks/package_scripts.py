"""The steps of a package's test script that its suite does not run."""

import posixpath
from collections.abc import Iterator

from patchloop.proof.project_checks.model import Check, Project
from patchloop.proof.project_checks.steps import (
    attach_replacements,
    find_skip_reason,
    has_effect,
    is_check,
    is_prerequisite,
    join_scripts,
)
from patchloop.proof.toolchains.node import Node
from patchloop.proof.toolchains.node_scripts import (
    DELEGATION,
    Manifest,
    has_test_script,
    is_build_step,
    list_steps,
    read_manifest,
)
from patchloop.proof.toolchains.shell_steps import Step, is_linter
from patchloop.proof.toolchains.suite import is_under


def find_checks(project: Project) -> Iterator[Check]:
    nodes = [suite for suite in project.suites if isinstance(suite, Node)]
    suites = [suite for suite in nodes if suite.command == project.test_command]
    is_workspace = (
        "workspaces" in _read_manifest(project, "") or "pnpm-workspace.yaml" in project.base
    )
    # The root of a workspace is installed with its packages, even if it has no tests.
    has_bare_root = suites and is_workspace and all(suite.folder for suite in suites)
    for suite in [Node(), *suites] if has_bare_root else suites:
        old, new = (
            list(_list_checks(project, suite, _read_manifest(project, suite.folder, is_patched)))
            for is_patched in (False, True)
        )
        yield from attach_replacements(project, suite.folder, old, new)


def _read_manifest(project: Project, directory: str, is_patched: bool = False) -> Manifest:
    path = posixpath.join(directory, "package.json")
    return read_manifest(project.read_file(path, is_patched=is_patched))


def _list_checks(project: Project, suite: Node, manifest: Manifest) -> Iterator[Check]:
    if not (suite.command or has_test_script(manifest)):
        return
    steps = list_steps(manifest, suite.command or "npm test")
    is_suite = suite in project.suites
    # With no runner call, the suite runs the whole script except for its linters.
    is_run_whole = is_suite and not any(each.is_runner_call for each in steps)
    if is_run_whole and all(is_linter(each.step.command) for each in steps):
        return
    prerequisites: list[str] = []
    for each in steps:
        step, command = each.step, each.step.command
        if each.is_runner_call or not has_effect(command) or _repeats_suites(project, suite, step):
            continue
        skip_reason = find_skip_reason(project, suite.folder, command)
        is_build = is_build_step(manifest, command)
        is_run_by_suite = not is_linter(command) if is_run_whole else is_suite and is_build
        if is_check(step) and not is_run_by_suite:
            name = f"cd {suite.folder} && {step.script}" if suite.folder else step.script
            yield Check(name, suite, join_scripts(prerequisites, step.script), skip_reason)
        if is_prerequisite(command) and not skip_reason:
            prerequisites.append(step.script)


def _repeats_suites(project: Project, suite: Node, step: Step) -> bool:
    """Whether `step` only runs the test scripts of packages that are suites of their own."""
    is_delegation = DELEGATION.search(step.command) or step.changes_directory
    if not is_delegation or "test" not in step.command.split():
        return False
    manifests = (path for path in project.base if posixpath.basename(path) == "package.json")
    nested = {posixpath.dirname(path) for path in manifests if is_under(path, suite.folder)}
    tested = {
        directory
        for directory in nested - {suite.folder}
        if has_test_script(_read_manifest(project, directory))
    }
    suites = {each.folder for each in project.suites if isinstance(each, Node)}
    return bool(tested) and tested <= suites
