"""Read the tasks of package.json, Makefiles, justfiles, tox, nox, pre-commit and shell scripts."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from patchloop.languages.nodes import (
    get_field_text,
    get_text,
    list_ancestors,
    list_children,
    walk_nodes,
)
from patchloop.languages.syntax import parse_source
from patchloop.proof.patch.declared_checks.documents import (
    Location,
    as_list,
    as_mapping,
    as_text,
    list_entries,
    parse_document,
    scan_entries,
)
from patchloop.proof.patch.declared_checks.model import (
    CALL_EXTERNAL,
    CALL_TASK,
    Command,
    Relaxations,
    Tasks,
    relax_commands,
)
from patchloop.proof.patch.declared_checks.shell import parse_script
from patchloop.text import encode_text

type TaskReader = Callable[[str, str], Tasks]

_MAKE_ASSIGNMENT = re.compile(r"(?m)^(?:export +)?([\w-]+) *([:?+]*)= *(.*)")
_MAKE_RULE = re.compile(
    r"(?!\$\(\w+ |ifn?eq)@?([^\s#:=][^:=#]*?)(?:\w+=\S+ *)*::?(?!=)([^#;]*)(?:;(.*))?(?:#.*)?"
)
_MAKE_VARIABLE = re.compile(r"(?<!\$)\$[({]([\w-]+)[)}]|\{\{ *(\w+) *\}\}")
_SHEBANG = re.compile(r"#!.*\b(ba|z|da)?sh\b(.*)")
_MAX_LINE_LENGTH = 10_000


def find_task_reader(path: str, text: str) -> TaskReader | None:
    name = posixpath.basename(path)
    readers = (read for pattern, read in _READERS.items() if re.fullmatch(pattern, name))
    return next(readers, _read_shell_script if _SHEBANG.match(text) else None)


def _read_shell_script(path: str, text: str) -> Tasks:
    shebang = _SHEBANG.match(text)
    errexit = bool(shebang and re.search(r"-\w*e", shebang[2]))
    return {posixpath.basename(path): parse_script(text, Location(path, ()), errexit=errexit)}


def _read_package_scripts(path: str, text: str) -> Tasks:
    document = parse_document(path, text)
    pairs = re.findall(r'"([^"]+)"\s*:\s*"((?:\\.|[^"\\])*)"', text)
    scripts = dict(pairs) if document is None else as_mapping(document.get("scripts"))
    tasks: Tasks = {}
    for name, script in scripts.items():
        location = Location(path, ("scripts", f'"{name}"'))
        hooks = [hook for hook in (f"pre{name}", f"post{name}") if hook in scripts]
        tasks[name] = [
            *(replace(c, location=location) for c in parse_script(as_text(script), location)),
            *(Command((CALL_TASK, path, hook), location) for hook in hooks),
        ]
    return tasks


def _read_make_targets(path: str, text: str) -> Tasks:
    """A justfile has nearly the same syntax. The task with an empty name is the default one."""
    text = re.sub(r"\\\n\s*", " ", text)
    variables = {"MAKE": "make"}
    for name, operator, value in _MAKE_ASSIGNMENT.findall(text):
        variables[name] = f"{variables.get(name, '')} {value}" if operator == "+" else value

    def expand_variables(line: str) -> str:
        for _ in range(3):
            line = _MAKE_VARIABLE.sub(lambda m: variables.get(m[1] or m[2], "$VARIABLE"), line)
            line = line[:_MAX_LINE_LENGTH]
        return line.replace("$$", "$")

    tasks: Tasks = defaultdict(list)
    targets: list[str] = []
    ignored = re.search(r"(?m)^\.IGNORE *:(.*)|^MAKEFLAGS.* (?:-i|--ignore-errors)\b()", text)
    indentation = "\t" if "justfile" not in path.lower() else (" ", "\t")
    for line in text.split("\n"):
        recipe = line.strip() if line.startswith(indentation) else ""
        if not recipe and (rule := _MAKE_RULE.fullmatch(line)):
            targets, recipe = expand_variables(rule[1]).split(), (rule[3] or "").strip()
            for target in targets:
                location = Location(path, (line.strip(),))
                prerequisites = expand_variables(rule[2]).split()
                tasks[target] += (Command((CALL_TASK, path, p), location) for p in prerequisites)
        for target in targets if recipe else ():
            script = recipe.lstrip("@+- ")
            location = Location(path, (f"{target}:", script.split(" ")[0], script))
            is_ignored = "-" in recipe.removesuffix(script) or (
                ignored and target in ((ignored[1] or "").split() or [target])
            )
            errexit = bool(re.search(r"(?m)^\.SHELLFLAGS.*-\w*e", text))
            commands = parse_script(
                expand_variables(script), location, errexit=errexit, pipefail="pipefail" in text
            )
            tasks[target] += relax_commands(
                (replace(command, location=location) for command in commands),
                {"failure_ignored": None} if is_ignored else {},
            )
    default = variables.get(".DEFAULT_GOAL") or next((t for t in tasks if t[0] != "."), "")
    return {**tasks, "": tasks.get(default, [])}


def _read_tox_environments(path: str, text: str) -> Tasks:
    tasks: Tasks = defaultdict(list)
    entries = [e for e in scan_entries(text) if len(e.keys) == 2 and "testenv" in e.keys[0]]
    tolerant = {
        e.keys[0] for e in entries if e.keys[1] == "ignore_outcome" and e.value.lower() == "true"
    }
    for (section, key), value in entries:
        if key.startswith("commands"):
            line = re.sub(r"^[\w!,{}.-]+: +", "", value)  # a condition on factors
            script = re.sub(r"\{posargs:?([^{}]*)\}", r"\1", line.lstrip("- "))
            script = re.sub(r"\{[^{}]*\}", "$VARIABLE", script.replace("{envpython}", "python"))
            location = Location(path, (f"[{section}]", value))
            relaxations: Relaxations = (
                {"failure_ignored": Location(path, (f"[{section}]", "ignore_outcome"))}
                if tolerant & {section, "testenv"}
                else {"failure_ignored": None}
                if line.startswith("-")
                else {}
            )
            commands = (replace(c, location=location) for c in parse_script(script, location))
            tasks[section.partition(":")[2] or "testenv"] += relax_commands(commands, relaxations)
    for keys, value in scan_entries(text):
        if keys[-1:] in (("envlist",), ("env_list",)):
            tasks["envlist"] += (
                Command(
                    (CALL_TASK, path, name if name in tasks else "testenv"), Location(path, keys)
                )
                for name in filter(None, re.split(r"[,\s]+", re.sub(r"\{.*?\}", "", value)))
            )
    return dict(tasks)


def _read_toml_tasks(path: str, text: str) -> Tasks:
    """Read the tables of tox, Hatch, PDM, Poe and similar task runners."""
    tasks: Tasks = defaultdict(list)
    for name, environment in _list_tox_tables(path, text):
        location = Location(path, (name, "commands"))
        for command in as_list(as_mapping(environment).get("commands")):
            words = [as_text(word) for word in as_list(command) if as_text(word)]
            is_ignored = words[:1] == ["-"] or environment.get("ignore_outcome") is True
            tasks[name].append(
                Command(
                    tuple(word for word in words if word != "-"),
                    Location(path, (*location.fragments, *words[:1])),
                    {"failure_ignored": None} if is_ignored else {},
                )
            )
    for keys, value in list_entries(path, text):
        if match := re.match(r"tool\.\S*?\b(?:scripts|tasks)\.([^.]+)", ".".join(keys)):
            script = re.sub(r"\{args:?([^{}]*)\}", r"\1", value.lstrip("- "))
            commands = parse_script(script, Location(path, keys[-2:]))
            is_ignored = value.startswith("- ")
            tasks[match[1]] += relax_commands(
                commands, {"failure_ignored": None} if is_ignored else {}
            )

    def resolve_call(command: Command, caller: str) -> Command:
        callee = command.words[0] if command.words else caller
        is_call = callee in tasks and callee != caller
        return replace(command, words=(CALL_TASK, path, callee)) if is_call else command

    return {name: [resolve_call(c, name) for c in commands] for name, commands in tasks.items()}


def _list_tox_tables(path: str, text: str) -> Iterator[tuple[str, dict[str, object]]]:
    tox = parse_document(path, text) or {}
    if not path.endswith("tox.toml"):
        tox = as_mapping(as_mapping(tox.get("tool")).get("tox"))
    yield "testenv", as_mapping(tox.get("env_run_base"))
    yield from ((name, as_mapping(table)) for name, table in as_mapping(tox.get("env")).items())


def _read_nox_sessions(path: str, text: str) -> Tasks:
    tree = parse_source(path, encode_text(text))
    tasks: Tasks = defaultdict(list)
    for call in walk_nodes(tree.root_node) if tree else ():
        if call.type != "call":
            continue
        ancestors = list(list_ancestors(call))
        functions = (get_field_text(n, "name") for n in ancestors if "function_def" in n.type)
        name, callee = next(functions, ""), get_field_text(call, "function")
        arguments = list_children(call.child_by_field_name("arguments"))
        location = Location(path, (f"def {name}", get_text(call).partition("\n")[0]))
        if callee.endswith((".run", ".run_always")):
            words = tuple(
                get_text(each).strip("\"'") if each.type == "string" else "$VARIABLE"
                for each in arguments
                if each.type != "keyword_argument"
            )
            is_ignored = re.search(r"success_codes=.*[1-9]", get_text(call)) or any(
                re.match(r"(?s)try:.*except(?!.*raise)|with \S*suppress", get_text(node))
                for node in ancestors[:-1]
            )
            tasks[name].append(
                Command(words, location, {"failure_ignored": None} if is_ignored else {})
            )
        elif callee.endswith(".skip") and sum(node.type == "block" for node in ancestors) == 1:
            tasks[name].append(Command(("exit",), location))
        elif callee.isidentifier():
            tasks[name].append(Command((CALL_TASK, path, callee), location))
    return {
        name: commands
        for name, commands in tasks.items()
        if all(command.words != ("exit",) for command in commands)
    }


def _read_pre_commit_hooks(path: str, text: str) -> Tasks:
    document = parse_document(path, text)
    identifiers = [{"id": name} for name in re.findall(r"(?m)^[\s-]*id: *(\S+)", text)]
    repositories = as_list(document.get("repos")) if document else [{"hooks": identifiers}]
    tasks: Tasks = defaultdict(list)
    for repository in map(as_mapping, repositories):
        for hook in map(as_mapping, as_list(repository.get("hooks"))):
            name, entry = as_text(hook.get("id")), as_text(hook.get("entry"))
            location = Location(path, (f"id: {name}",))
            arguments = [as_text(argument) for argument in as_list(hook.get("args"))]
            commands = parse_script(" ".join([entry, *arguments]), location) if entry else []
            commands = commands or [Command((CALL_EXTERNAL, name, *arguments), location)]
            is_disabled = (
                hook.get("stages") == ["manual"]
                or hook.get("files") == "^$"
                or any(
                    each.get("exclude") in (".*", "^.*$", ".") for each in (hook, document or {})
                )
            )
            tasks[name] += relax_commands(commands, {"never_runs": None} if is_disabled else {})
    return dict(tasks)


_READERS: dict[str, TaskReader] = {
    r"package\.json": _read_package_scripts,
    r"(GNUm|[Mm])akefile|.*\.mk|\.?[Jj]ustfile": _read_make_targets,
    r"tox\.ini|setup\.cfg": _read_tox_environments,
    r"(tox|pyproject)\.toml": _read_toml_tasks,
    r"noxfile\.py": _read_nox_sessions,
    r"\.pre-commit-config\.ya?ml": _read_pre_commit_hooks,
    r".*\.(ba)?sh": _read_shell_script,
}
