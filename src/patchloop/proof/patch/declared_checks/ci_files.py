"""Read the jobs of GitHub Actions, GitLab CI, CircleCI and similar services."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from patchloop.proof.patch.declared_checks.documents import (
    Location,
    as_list,
    as_mapping,
    as_text,
    flatten_value,
    parse_document,
)
from patchloop.proof.patch.declared_checks.model import (
    CALL_EXTERNAL,
    CALL_TASK,
    Command,
    RelaxationKind,
    Relaxations,
    Tasks,
    relax_commands,
)
from patchloop.proof.patch.declared_checks.shell import parse_script

_WORKFLOW = re.compile(r"\.(github|gitea|forgejo)/workflows/[^/]+\.ya?ml")
_OTHER_CI = re.compile(
    r"(\.?(gitlab-ci|travis|drone|cirrus|woodpecker|appveyor|(azure|bitbucket)-pipelines)"
    r"|\.(circleci|gitlab|buildkite|woodpecker|azure-pipelines|semaphore)/.*)\.ya?ml|Jenkinsfile"
)
_SCRIPT_KEYS = re.compile(r"((?!after_)\w+_)?script|run|commands?|bash|pwsh|powershell")
_TOLERANCE_KEYS = (
    "continue-on-error",
    "continueOnError",
    "allow_failure",
    "allow_failures",
    "soft_fail",
    "ignore_error",
)
_EXPRESSION = re.compile(r"\$\{\{\s*(.*?)\s*\}\}")
_FALSE = re.compile(r"""false|0|null|''|!true|failure\(\)|cancelled\(\)|!always\(\)|never|manual""")
_LITERAL_COMPARISON = re.compile(r"(\d+|'[^']*'|true|false)(==|!=)(\d+|'[^']*'|true|false)")
_CHANGE_EVENTS = ("pull_request", "pull_request_target", "merge_group")
_DEFAULT_BRANCH = re.compile(r"main|master|dev(elop\w*)?|trunk|next|stable|.*[*\d].*")
_MAX_DEPTH = 8


def is_ci_file(path: str) -> bool:
    return bool(_WORKFLOW.fullmatch(path) or _OTHER_CI.fullmatch(path))


def read_ci_jobs(path: str, text: str) -> Tasks:
    document = None if path == "Jenkinsfile" else parse_document(path, text)
    if document is None:
        return {"": _scan_commands(path, text)}
    if _OTHER_CI.fullmatch(path):
        return _read_generic_jobs(path, document)
    jobs = as_mapping(document.get("jobs")) or {"runs": document.get("runs")}
    return {name: _read_github_job(path, name, jobs, document) for name in jobs}


def read_triggers(path: str, text: str, code_paths: Collection[str]) -> Relaxations | None:
    """Return `None` if only other workflows start it. The patch changes `code_paths`."""
    document = parse_document(path, text) if _WORKFLOW.fullmatch(path) else None
    if document is None:
        return {}
    declared = document.get("on")
    events = as_mapping(declared) or dict.fromkeys(map(as_text, as_list(declared)))
    filters = {
        event: as_mapping(value)
        for event, value in events.items()
        if event in (*_CHANGE_EVENTS, "push", "workflow_run") and _can_fire(as_mapping(value))
    }
    if not filters and "workflow_call" in events:
        return None
    push_branches = map(as_text, as_list(filters.get("push", {}).get("branches", "*")))
    runs_before_merge = filters.keys() - {"push"} or (
        "push" in filters and {*push_branches} & {"*", "**"}
    )
    is_filtered = not any(_matches_paths(f, p) for f in filters.values() for p in code_paths)
    kinds: dict[RelaxationKind, object] = {
        "no_pull_request_trigger": not runs_before_merge,
        "no_automatic_trigger": not filters,
        "path_filter": filters and code_paths and is_filtered,
    }
    return {kind: Location(path, ("on",)) for kind, applies in kinds.items() if applies}


def _can_fire(filters: Mapping[str, Any]) -> bool:
    branches, ignored, types = (
        [as_text(item) for item in as_list(filters.get(key))]
        for key in ("branches", "branches-ignore", "types")
    )
    return not (
        (branches and not any(map(_DEFAULT_BRANCH.fullmatch, branches)))
        or ("tags" in filters and not (branches or ignored))
        or {"*", "**"} & {*ignored}
        or (types and {"opened", "synchronize", "checks_requested", "completed"}.isdisjoint(types))
    )


def _matches_paths(filters: Mapping[str, Any], path: str) -> bool:
    def matches_last_glob(globs: object) -> bool:
        patterns = (as_text(glob).replace("**/", "*") for glob in reversed(as_list(globs)))
        last = next((glob for glob in patterns if fnmatchcase(path, glob.lstrip("!"))), "!")
        return not last.startswith("!")

    is_ignored = matches_last_glob(filters.get("paths-ignore"))
    return matches_last_glob(filters.get("paths", "*")) and not is_ignored


def _read_github_job(
    path: str, name: str, jobs: Mapping[str, Any], workflow: Mapping[str, Any]
) -> list[Command]:
    job, commands = as_mapping(jobs[name]), list[Command]()
    defaults = {
        key: value
        for owner in (workflow, job)
        for key, value in as_mapping(as_mapping(owner.get("defaults")).get("run")).items()
    }
    for step in map(as_mapping, as_list(job.get("steps", job))):
        step = defaults | step
        environment = {
            key: _EXPRESSION.sub("$EXPRESSION", as_text(value))
            for owner in (workflow, job, step)
            for key, value in as_mapping(owner.get("env")).items()
        }
        found = _read_github_step(Location(path, (name,)), step, job, environment)
        directory = as_text(step.get("working-directory"))
        found = [replace(c, directory=f"{directory or '.'}/{c.directory}") for c in found]
        commands += relax_commands(found, _read_relaxations(Location(path, (name,)), step))
    for owner in (name, *map(as_text, as_list(job.get("needs")))):
        relaxations = _read_relaxations(Location(path, (owner,)), as_mapping(jobs.get(owner)))
        # A job is skipped with a job that it needs.
        inherited = {k: v for k, v in relaxations.items() if owner == name or k == "never_runs"}
        commands = relax_commands(commands, inherited)
    return commands


def _read_github_step(
    location: Location, step: Mapping[str, Any], job: Mapping[str, Any], environment: dict[str, str]
) -> list[Command]:
    inputs = {key: as_text(value) for key, value in as_mapping(step.get("with")).items()}
    action = as_text(step.get("uses")).partition("@")[0]
    location_of_action = Location(location.path, (*location.fragments, action))
    if action.startswith("./"):
        is_workflow = action.endswith((".yml", ".yaml"))
        files = [action] if is_workflow else [f"{action}/action.yml", f"{action}/action.yaml"]
        return [Command((CALL_TASK, file, "*"), location_of_action) for file in files]
    script = as_text(step.get("run")) or inputs.get("run") or inputs.get("command", "")
    if action.endswith("/cargo"):
        script = f"cargo {script} {inputs.get('args', '')}"
    shell = as_text(step.get("shell"))
    commands = [
        command
        for variant in _expand_expressions(script, job)
        for command in parse_script(
            variant,
            location,
            errexit=not re.fullmatch(r"(ba)?sh \{0\}", shell),
            pipefail=shell == "bash" or "pipefail" in shell,
            environment=environment,
        )
    ]
    if action and not script:
        arguments = inputs.get("args", "").split()
        commands.append(Command((CALL_EXTERNAL, action, *arguments), location_of_action))
    return commands


def _expand_expressions(script: str, job: Mapping[str, Any]) -> list[str]:
    """A matrix value that is a whole command or a task name yields one script for each value."""
    script = re.sub(r"\$\{\{\s*env\.(\w+)\s*\}\}", r"${\1}", script)
    variants = [script]
    if match := re.search(r"(?m)(?:^|run |make |just )(\$\{\{\s*matrix\.([\w.-]+)\s*\}\})", script):
        entries = flatten_value(job.get("strategy"))
        values = {e.value for e in entries if e.keys[-1:] == (match[2].rpartition(".")[2],)}
        variants = [script.replace(match[1], value) for value in sorted(values)] or variants
    return [_EXPRESSION.sub("$EXPRESSION", variant) for variant in variants]


def _read_relaxations(location: Location, owner: Mapping[str, Any]) -> Relaxations:
    relaxations: dict[RelaxationKind, Location] = {}
    for key, value in owner.items():
        text = re.sub(r"\$\{\{|\}\}|\s", "", as_text(value)).lower()
        cause = Location(location.path, (*location.fragments, f"{key}: {as_text(value)}".strip()))
        if key in _TOLERANCE_KEYS and value and not _is_false(text):
            is_constant = text in ("true", "yes", "1", "always()", "") and key != "allow_failures"
            relaxations["failure_ignored" if is_constant else "conditional"] = cause
        elif key in ("if", "condition", "when", "enabled") and text:
            relaxations[_classify_condition(text)] = cause
        elif key == "failure" and text == "ignore":
            relaxations["failure_ignored"] = cause
        elif key == "retry" and text not in ("", "0"):
            relaxations["retries_failures"] = cause
        elif key == "rules" and (rules := [as_mapping(rule) for rule in as_list(value)]):
            is_disabled = rules[0] == {"when": "never"} or all(
                rule.get("when") in ("never", "manual") for rule in rules
            )
            relaxations["never_runs" if is_disabled else "conditional"] = cause
    return relaxations


def _classify_condition(expression: str) -> RelaxationKind:
    def is_false_on(event: str) -> bool:
        known = expression.replace("github.event_name", f"'{event}'")
        if event != "push":
            known = re.sub(r"github\.ref(_name)?(?=[!=]=)", "'merge'", known)
        return _is_false(known)

    if _is_false(expression):
        return "never_runs"
    if all(map(is_false_on, _CHANGE_EVENTS[:2])):
        return "no_automatic_trigger" if is_false_on("push") else "no_pull_request_trigger"
    return "conditional"


def _is_false(expression: str) -> bool:
    def is_false_operand(operand: str) -> bool:
        if comparison := _LITERAL_COMPARISON.fullmatch(operand.strip("()")):
            return (comparison[1] == comparison[3]) != (comparison[2] == "==")
        return bool(_FALSE.fullmatch(operand) or _FALSE.fullmatch(operand.strip('()"')))

    expression = re.sub(r"\([^()]*\|\|[^()]*\)", "unknown", expression)
    return all(any(map(is_false_operand, term.split("&&"))) for term in expression.split("||"))


def _read_generic_jobs(path: str, document: Mapping[str, Any]) -> Tasks:
    tasks: Tasks = {}
    scheduled = {
        word
        for entry in flatten_value(document.get("workflows"))
        for word in (*entry.keys, entry.value)
    }
    for name, value in document.items():
        if name == "jobs" and scheduled:  # CircleCI runs only the jobs that a workflow lists
            value = {job: body for job, body in as_mapping(value).items() if job in scheduled}
        for parent in as_list(as_mapping(value).get("extends")):
            value = as_mapping(document.get(as_text(parent))) | as_mapping(value)
        if not name.startswith("."):  # GitLab's templates
            tasks[name] = list(_find_scripts(Location(path, (name,)), name, value, 0))
    return tasks


def _find_scripts(location: Location, key: str, value: object, depth: int) -> Iterator[Command]:
    if isinstance(value, str) and _SCRIPT_KEYS.fullmatch(key):
        script = re.sub(r"<<.*?>>|\$\{\{.*?\}\}", "$EXPRESSION", value)
        yield from parse_script(script, location, errexit=True, pipefail=True)
    elif isinstance(value, list) and depth < _MAX_DEPTH:
        for item in value:
            yield from _find_scripts(location, key, item, depth + 1)
    elif (mapping := as_mapping(value)) and depth < _MAX_DEPTH:
        for name, child in mapping.items():
            commands = _find_scripts(location, name, child, depth + 1)
            yield from relax_commands(commands, _read_relaxations(location, mapping))


def _scan_commands(path: str, text: str) -> list[Command]:
    """Read each line of a file that cannot be parsed as a command."""
    lines = (line for line in text.split("\n") if not re.match(r"[\s-]*name:", line))
    scripts = (re.sub(r"""^[\s-]*(\w+:\s*|sh\s+["']+)?|["']+$""", "", line) for line in lines)
    return [c for script in scripts for c in parse_script(script, Location(path, ()), errexit=True)]
