"""Decide which packages of a repository are suites, so that no test runs twice or never."""

import json
import posixpath
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from patchloop.languages.kinds import classify_file
from patchloop.proof.toolchains.node_scripts import (
    RUNNER,
    by_hand,
    has_test_script,
    list_runner_calls,
    read_manifest,
)
from patchloop.proof.toolchains.shell_steps import Step
from patchloop.proof.toolchains.suite import Layout, is_under

TEST_FILE = re.compile(
    r"([._-](test|spec)|(^|/)(test(-[^/]*)?|(__tests__|test)/.*))\.[cm]?[jt]sx?$"
)
RUNNER_CONFIG = re.compile(r"(^|/)((jest|vitest|vite)\.(config|workspace)|\.mocharc)\.\w+$")
_OPTION_WITH_VALUE = re.compile(
    r" (-[crRtugw]|--(config|import|require|loader|(test-)?reporter(-destination)?|timeout|ui"
    r"|env|environment|maxWorkers|project|exclude|ignore|extension|file)) \S+"
)
_SELECTS_FILES = re.compile(
    r"\b(roots?|rootDir|dir|include|exclude|test(Match|Regex)|\w+PathIgnorePatterns|spec)\b"
)


def find_test_packages(layout: Layout) -> list[str]:
    """List the directories of the packages that are suites, outer ones first."""
    tests = [p for p in layout.paths if TEST_FILE.search(p) and classify_file(p) == "test"]
    found: list[str] = []
    for directory in layout.folders_with("package.json"):
        manifest = read_manifest(layout.text(directory, "package.json"))
        own_tests = [path for path in tests if is_under(path, directory)]
        is_hub = "workspaces" in manifest or layout.text(directory, "pnpm-workspace.yaml")
        if not own_tests or (is_hub and not list_runner_calls(manifest)):
            continue
        answers = {
            _runs_tests(layout, outer, call, directory, own_tests)
            for outer in found
            if is_under(directory, outer)
            for call in _list_calls(layout, outer)
        }
        is_fixture = classify_file(f"{directory}/x") == "test"
        # A package with no test script can depend on the configuration of the outer runner.
        can_run_alone = has_test_script(manifest) or ("name" in manifest and None not in answers)
        if not answers or (True not in answers and can_run_alone and not is_fixture):
            found.append(directory)
    return found


def list_path_arguments(command: str) -> list[str]:
    """List the files, directories and globs that a runner call names."""
    runner = RUNNER.search(command)
    words = _OPTION_WITH_VALUE.sub("", command[runner.end() :] if runner else "").split()
    return [word.strip("'\"") for word in words if word[0] != "-" and word not in ("run", "watch")]


def _list_calls(layout: Layout, directory: str) -> list[Step]:
    manifest = read_manifest(layout.text(directory, "package.json"))
    command = by_hand(manifest).removesuffix(" --")
    return list_runner_calls(manifest, command) or [Step(command)]


def _runs_tests(
    layout: Layout, outer: str, call: Step, directory: str, tests: Sequence[str]
) -> bool | None:
    """Whether `call` in the package `outer` runs `tests`. None if its configuration decides."""
    if not (runner := RUNNER.search(call.command)) or call.changes_directory:
        return None
    is_node = runner[1] in ("node", "tsx")
    if arguments := list_path_arguments(call.command):
        patterns = [posixpath.normpath(posixpath.join(outer, each)) for each in arguments]
        if any(_matches_argument(test, pattern) for test in tests for pattern in patterns):
            return True
        return False if is_node or runner[1] == "mocha" else None  # the others match substrings
    if is_node:  # it skips `*.spec.js` and `__tests__`
        return any(re.search(r"(^|[._/-])test[./-]", test) for test in tests)
    config = _read_runner_config(layout, outer, runner[1])
    if re.search(r"\b(projects|workspace|defineWorkspace)\b", config):
        top = re.escape(posixpath.relpath(directory, outer or ".").partition("/")[0])
        return True if re.search(rf"""["'/]{top}["'/]""", config) else None
    is_default = not _SELECTS_FILES.search(config) and " -c " not in call.command
    return True if is_default and runner[1] != "mocha" and "--config" not in call.command else None


def _matches_argument(path: str, pattern: str) -> bool:
    pattern = re.sub(r"\{[^}]*\}|[?+@]\([^)]*\)", "*", pattern)
    return pattern == "." or is_under(path, pattern) or PurePosixPath(path).full_match(pattern)


def _read_runner_config(layout: Layout, directory: str, runner: str) -> str:
    files = (
        f"{path}\n{text}"
        for path, text in layout.manifests.items()
        if RUNNER_CONFIG.search(path) and posixpath.dirname(path) == directory
    )
    section = read_manifest(layout.text(directory, "package.json")).get(runner)
    return "\n".join([json.dumps(section), *files])
