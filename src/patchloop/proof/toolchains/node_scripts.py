"""Follow a package's scripts to their steps: test runners, builds and checks."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from patchloop.proof.toolchains.shell_steps import Step, is_linter, replace_steps, split_steps

RUNNER = re.compile(
    r"(?<![\w./-])(?:[\w./@-]*/)?(jest|vitest|mocha|(?:node|tsx)(?=.* --test\b))(?:\.js)?(?![\w/-])"
)
# A package manager or a task runner that runs the scripts of other packages.
DELEGATION = re.compile(
    r"\b(npm|pnpm|yarn)\b((?! -- ).)* "
    r"(--workspaces?|-ws?|-r|--recursive|--filter|-F|--prefix|-C|--dir|--cwd|workspaces?)\b"
    r"|\b(lerna|turbo|nx) "
)
_SCRIPT_CALL = re.compile(
    r"(?:(?:npm|pnpm|yarn)(?: -s| --silent)?(?: run(?:-script)?)?(?: -s| --silent)?|node --run) "
    r"([\w:.-]+)(?: -s| --silent)?(?: --(?= )|(?= |$))"
)
_BATCH = re.compile(r"""(?:npm-run-all2?|run-[sp]) (.*)|pnpm run ["']?/(.*)/["']?""")
_BUILD = re.compile(r"(npm|pnpm|yarn)( run)? (build|compile)\S*|tsc(?!.*--noEmit).*")
_WRAPPER = re.compile(r"\b(npx|pnpm( exec)?|yarn|c8|nyc) (--\S+ )*")
_COVERAGE_TOOL = re.compile(r"(?:npx )?(c8|nyc)(?= )")
_MAX_DEPTH = 5

Manifest = dict[str, Any]


class ScriptStep(NamedTuple):
    step: Step
    is_batched: bool  # `npm-run-all` or the like runs it, along with steps that it may need

    @property
    def is_runner_call(self) -> bool:
        command = self.step.command
        is_direct = not (self.is_batched or is_linter(command) or DELEGATION.search(command))
        return is_direct and bool(RUNNER.search(command))


def read_manifest(text: str) -> Manifest:
    with suppress(ValueError, RecursionError):
        if isinstance(manifest := json.loads(text), dict):
            return manifest
    return {}


def list_steps(manifest: Manifest, command: str = "npm test") -> list[ScriptStep]:
    """List what `command` runs, through nested scripts and their `pre` and `post` hooks."""
    return [leaf for step in split_steps(command) for leaf in _expand_step(manifest, step)]


def _expand_step(
    manifest: Manifest, step: Step, depth: int = _MAX_DEPTH, *, is_batched: bool = False
) -> Iterator[ScriptStep]:
    command = step.command
    call = _SCRIPT_CALL.search(command)
    if not depth or step.changes_directory or DELEGATION.search(command):
        yield ScriptStep(step, is_batched)
    elif names := _list_batched_scripts(manifest, command):
        for name in names:
            inner = step._replace(command=f"npm run {name}")
            yield from _expand_step(manifest, inner, depth - 1, is_batched=True)
    elif call and get_script(manifest, call[1]) and not is_build_step(manifest, command):
        prefix, arguments = command[: call.start()], command[call.end() :]
        is_optional = step.is_optional or bool(re.search(r"\|\| *(true|:|exit 0)$", arguments))
        for name in (f"pre{call[1]}", call[1], f"post{call[1]}"):
            steps = split_steps(get_script(manifest, name), step.context)
            for inner in steps:
                suffix = arguments if name == call[1] and inner is steps[-1] else ""
                whole = Step(
                    prefix + inner.command + suffix, inner.context, is_optional or inner.is_optional
                )
                yield from _expand_step(manifest, whole, depth - 1, is_batched=is_batched)
    else:
        yield ScriptStep(step, is_batched)


def _list_batched_scripts(manifest: Manifest, command: str) -> list[str]:
    if not (batch := _BATCH.fullmatch(command)):
        return []
    names = list(_get_scripts(manifest))
    if batch[2]:
        with suppress(re.error):
            return [name for name in names if re.search(batch[2], name)]
    patterns = [word.strip("'\"") for word in (batch[1] or "").split()]
    return [
        name
        for pattern in patterns
        for name in names
        if fnmatchcase(name, pattern) and ("**" in pattern or name.count(":") == pattern.count(":"))
    ]


def list_runner_calls(manifest: Manifest, command: str = "npm test") -> list[Step]:
    calls = (each.step for each in list_steps(manifest, command) if each.is_runner_call)
    return [call._replace(command=_WRAPPER.sub("", call.command)) for call in calls]


def is_build_step(manifest: Manifest, command: str) -> bool:
    """A script such as `build:test` that calls a test runner is no build."""
    call = _SCRIPT_CALL.search(command)
    is_test = call and RUNNER.search(get_script(manifest, call[1]))
    return bool(_BUILD.fullmatch(command)) and not is_test


def list_build_steps(manifest: Manifest) -> list[Step]:
    steps = (each.step for each in list_steps(manifest))
    return [step for step in steps if is_build_step(manifest, step.command)]


def remove_linters(manifest: Manifest, command: str) -> Manifest:
    """Return `manifest` without the linters that `command` runs, unless it runs nothing else."""
    commands = [each.step.command for each in list_steps(manifest, command)]
    linters = list(filter(is_linter, commands))
    if len(linters) in (0, len(commands)):
        return manifest

    def replace_command(text: str) -> str:
        return "true" if is_linter(text) and any(text in linter for linter in linters) else text

    scripts = _get_scripts(manifest).items()
    return manifest | {"scripts": {k: replace_steps(v, replace_command) for k, v in scripts}}


def relax_scripts(manifest: Manifest) -> Manifest:
    """Return `manifest` with scripts that no lint, type error or coverage threshold fails."""
    scripts = _get_scripts(manifest).items()
    relaxed = {name: replace_steps(script, relax_command) for name, script in scripts}
    return manifest | {"scripts": relaxed} if relaxed else manifest


def relax_command(command: str) -> str:
    if is_linter(command) or re.search(r"\b(c8|nyc) (check-coverage|report)\b", command):
        return "true"
    if re.match(r"tsc( |$)", command):
        return f"sh -c '\"$@\" || [ $? = 2 ]' sh {command}"  # 2: it emitted despite type errors
    if tool := _COVERAGE_TOOL.match(command):
        rest = re.sub(r" --(check-coverage(=true)?|100)(?= )", "", command[tool.end() :])
        return f"{tool[0]} --check-coverage=false{rest}"
    return command


def has_test_script(manifest: Manifest) -> bool:
    script = get_script(manifest, "test")
    return bool(script) and "no test specified" not in script


def by_hand(manifest: Manifest) -> str:
    """The command that a person would type, ready for the names of files."""
    if has_test_script(manifest):
        return "npm test --"
    declared = str([manifest.get("dependencies"), manifest.get("devDependencies")])
    runners = (f"npx {name}" for name in ("vitest", "jest", "mocha") if f"'{name}'" in declared)
    return next(runners, "node --test")


def get_script(manifest: Manifest, name: str) -> str:
    return _get_scripts(manifest).get(name, "")


def _get_scripts(manifest: Manifest) -> dict[str, str]:
    scripts = manifest.get("scripts")
    return {k: str(v) for k, v in scripts.items()} if isinstance(scripts, dict) else {}
