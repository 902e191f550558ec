"""Follow CI jobs and tasks through the scripts that they call, down to the checks."""

import functools
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import pairwise

from patchloop.proof.patch.declared_checks.ci_files import is_ci_file, read_ci_jobs, read_triggers
from patchloop.proof.patch.declared_checks.documents import normalize_text
from patchloop.proof.patch.declared_checks.model import (
    CALL_EXTERNAL,
    CALL_TASK,
    Command,
    Relaxations,
    Tasks,
    relax_commands,
)
from patchloop.proof.patch.declared_checks.shell import parse_script
from patchloop.proof.patch.declared_checks.task_files import find_task_reader
from patchloop.proof.patch.declared_checks.tools import (
    CUSTOM_TOOL,
    Check,
    find_tool,
    normalize_program,
    recognize_check,
)

_WRAPPER = re.compile(
    r"(uv|poetry|pdm|pipenv|hatch|pixi|rye|conda|rustup|docker|mise)|uvx|pipx|p?npx|bunx|coverage"
    r"|(python|pypy)[\d.]*|py|env|time|timeout|sudo|exec|nice|xargs|xvfb-run|cross-env|dotenv|nyc"
    r"|c8|node|tsx|(ba|z)?sh|source|\.|bundle|retry|\$.*|go"
)
_INSTALLATION = re.compile(r"install|add|pip|sync|get|build|pull|remove|i|ci")
_PACKAGE_MANAGERS = ("npm", "pnpm", "yarn", "bun")
_SCRIPT_RUNNERS = (
    "npm-run-all",
    "npm-run-all2",
    "run-s",
    "run-p",
    "concurrently",
    "turbo",
    "nx",
    "lerna",
)
_TASK_FILES = {
    "make": ("GNUmakefile", "Makefile", "makefile"),
    "just": ("justfile", "Justfile", ".justfile"),
    "tox": ("tox.ini", "tox.toml", "pyproject.toml", "setup.cfg"),
    "nox": ("noxfile.py",),
    **dict.fromkeys(("poe", "task"), ("pyproject.toml",)),
    **dict.fromkeys(("pre-commit", "prek"), (".pre-commit-config.yaml", ".pre-commit-config.yml")),
}
_VALUE_OPTIONS = ("--with", "--group", "--extra", "--from", "--only-group", "--package")
_CHECK_WORD = re.compile(r"(?i)(?<![a-z])(tests?|lint\w*|check\w*|verify|ci|typ(es?|ing))(?![a-z])")
_MAX_COMMANDS = 20_000

type _CallStack = tuple[tuple[str, str], ...]  # the path and the name of each task


@dataclass
class Expansion:
    checks: list[Check] = field(default_factory=list)
    opaque_commands: list[Command] = field(default_factory=list)  # these can run any check
    command_count: int = 0


class Inventory:
    """The checks of one version of a repository."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self._tasks: dict[str, Tasks] = {}

    def read_text(self, path: str) -> str:
        return normalize_text(self.files.get(path, b""))

    def read_tasks(self, path: str) -> Tasks:
        if path not in self._tasks:
            self._tasks[path] = _parse_tasks(path, self.read_text(path))
        return self._tasks[path]

    def expand_ci(self, code_paths: Collection[str]) -> Expansion:
        """The patch changes `code_paths`."""
        expansion = Expansion()
        for path in sorted(filter(is_ci_file, self.files)):
            if (triggers := read_triggers(path, self.read_text(path), code_paths)) is not None:
                for commands in self.read_tasks(path).values():
                    for command in relax_commands(commands, triggers):
                        self._expand_command(_move_command(command, ""), expansion, ())
        return expansion

    def expand_tasks(self, path: str, names: Collection[str]) -> Expansion:
        expansion = Expansion()
        for name in names:
            for command in self.read_tasks(path).get(name, ()):
                moved = _move_command(command, _get_working_directory(path, ""))
                self._expand_command(moved, expansion, ((path, name),))
        return expansion

    def _expand_command(self, command: Command, expansion: Expansion, stack: _CallStack) -> None:
        expansion.command_count += 1
        if expansion.command_count > _MAX_COMMANDS or not command.words or len(stack) > 20:
            return
        if command.words[0] == "echo" and (printed := " ".join(command.words[1:]).split()):
            relaxations: Relaxations = {**command.relaxations, "never_runs": None}
            command = replace(command, words=tuple(printed), relaxations=relaxations)
        command = replace(command, words=self._unwrap_command(command))
        words, check_count = command.words, len(expansion.checks)
        if _is_inline_script(words):
            for inner in parse_script(words[2], command.location, errexit="e" in words[1]):
                self._expand_command(
                    _inherit_context(inner, command), expansion, (*stack, ("", ""))
                )
        elif check := recognize_check(command):
            expansion.checks.append(check)
        elif callees := list(self._resolve_calls(command)):
            for path, name in callees:
                if (path, name) not in stack:
                    self._expand_call(command, expansion, (*stack, (path, name)))
            # A script can inspect the output of a check whose exit status it ignores.
            inherited = _locate_relaxations(command).items()
            is_understood = any(
                all(
                    item in inherited or item[0] == "conditional"
                    for item in each.relaxations.items()
                )
                for each in expansion.checks[check_count:]
            )
            if not is_understood and words[0] != CALL_TASK:
                _add_custom_check(command, expansion)
        elif self._is_opaque(command):
            expansion.opaque_commands.append(command)
            _add_custom_check(command, expansion)

    def _expand_call(self, call: Command, expansion: Expansion, stack: _CallStack) -> None:
        path, name = stack[-1]
        commands, arguments = self.read_tasks(path)[name], _list_forwarded_arguments(call.words)
        caller = replace(call, directory=_get_working_directory(path, call.directory))
        for command in commands:
            if command is commands[-1] and command.words[:1] != (CALL_TASK,):
                command = replace(command, words=(*command.words, *arguments))
            self._expand_command(_inherit_context(command, caller), expansion, stack)

    def _unwrap_command(self, command: Command) -> tuple[str, ...]:
        """Remove prefixes such as `uv run` and `python -m`."""
        words = command.words
        program = normalize_program(words[0])
        is_package_binary = program in _PACKAGE_MANAGERS and not any(self._resolve_calls(command))
        if _is_inline_script(words) or find_tool(words):
            return words
        if not (_WRAPPER.fullmatch(program) or is_package_binary):
            return words
        for index in range(1, len(words)):
            rest, name = words[index:], normalize_program(words[index])
            if _INSTALLATION.fullmatch(name) and "/" not in rest[0]:
                break
            is_runner = name in (*_TASK_FILES, *_PACKAGE_MANAGERS, *_SCRIPT_RUNNERS)
            is_script = _join_path(command.directory, rest[0]) in self.files
            is_shell = _is_inline_script(rest)
            if words[index - 1] not in _VALUE_OPTIONS and (
                is_runner
                or is_shell
                or find_tool(rest)
                or (is_script and words[index - 1][0] != "-")
            ):
                return rest
        return words

    def _resolve_calls(self, command: Command) -> Iterator[tuple[str, str]]:
        """Yield the path and the name of each task that `command` runs."""
        words, directory = command.words, command.directory
        if words[0] == CALL_EXTERNAL:
            words = ("pre-commit",) if re.search(r"pre-commit/action|prek", words[1]) else ("",)
        program = normalize_program(words[0])
        operands = [word for word in words[1:] if not word.startswith("-")]
        for option, value in pairwise(words):
            if option in ("-C", "--prefix", "--cwd", "--dir"):
                directory = _join_path(directory, value)
                operands = [operand for operand in operands if operand != value]
        paths = [_join_path(directory, name) for name in _TASK_FILES.get(program, ())]
        globs = operands
        if program == CALL_TASK:
            paths, globs = [posixpath.normpath(words[1])], [words[2]]
        elif program in (*_PACKAGE_MANAGERS, *_SCRIPT_RUNNERS):
            paths, globs = self._resolve_package_scripts(program, words, operands, directory)
        elif program in ("make", "just"):
            globs = [operand for operand in operands if "=" not in operand] or [""]
        elif program in ("tox", "nox", "pre-commit", "prek"):
            globs = self._select_sessions(program, command, paths)
        elif program in ("hatch", "pdm", "pixi"):
            paths = [_join_path(directory, "pyproject.toml")]
            globs = [operand.rpartition(":")[2] for operand in operands]
        elif not paths:
            script = re.sub(r"^\$[^/]*/", "", words[0])
            near_caller = posixpath.dirname(command.location.path)
            paths = [_join_path(parent, script) for parent in (directory, near_caller)]
            paths, globs = [path for path in paths if path in self.files][:1], ["*"]
        skipped = command.environment.get("SKIP", "").split(",") if "pre" in program else []
        for path in paths:
            for name in self.read_tasks(path):
                if name not in skipped and any(fnmatchcase(name, glob) for glob in globs):
                    yield path, name

    def _resolve_package_scripts(
        self, program: str, words: Sequence[str], operands: list[str], directory: str
    ) -> tuple[list[str], list[str]]:
        is_recursive = program in ("turbo", "nx", "lerna") or any(
            re.match(r"-r$|-w|-F|--(recursive|filter|workspace)|workspace", word) for word in words
        )
        names = [re.sub(r"^(npm|pnpm|yarn|bun)(:| (run )?)", "", word) for word in operands]
        names = ["test" if name == "t" else name for name in names if name[:3] != "run"]
        if program in _PACKAGE_MANAGERS and not is_recursive:
            is_installation = operands[:1] in (["ci"], ["install"])
            names = [] if is_installation else names[:1]
        if is_recursive:
            return sorted(p for p in self.files if p.endswith("/package.json")), names
        return [_join_path(directory, "package.json")], names

    def _select_sessions(self, program: str, command: Command, paths: list[str]) -> list[str]:
        text = " ".join(command.words)
        if "install" in command.words or "--notest" in command.words:
            return []
        selected = re.search(r" (?:-[es]|--sessions?|run(?= \w))[ =]?([\w,.$-]+)", text)
        known = {name for path in paths for name in self.read_tasks(path)}
        if not selected and "envlist" in known and "TOXENV" not in command.environment:
            return ["envlist"]
        if not selected or "$" in selected[1]:
            return ["*"]
        default = "testenv" if program == "tox" else "*"
        return [name if name in known else default for name in selected[1].split(",")]

    def _is_opaque(self, command: Command) -> bool:
        words = command.words
        program = normalize_program(words[0])
        if program == CALL_EXTERNAL:
            return "/.github/workflows/" in words[1] or bool(
                _CHECK_WORD.search(words[1].replace("checkout", ""))
            )
        is_inert = re.fullmatch(
            r"echo|printf|true|:|exit|test|cd|mkdir|rm|cp|mv|cat|ls|git|touch|chmod|grep|<task>",
            program,
        )
        is_script = _join_path(command.directory, words[0]) in self.files
        is_installation = any(word in ("install", "add", "sync", "-c", "-e") for word in words[1:3])
        names_check = any(_CHECK_WORD.search(word) for word in words[:4] if word != "ci")
        return not (is_inert or is_installation) and (is_script or names_check)


@functools.lru_cache(maxsize=128)  # both versions share most files
def _parse_tasks(path: str, text: str) -> Tasks:
    is_ci = is_ci_file(path) or re.search(r"(^|/)action\.ya?ml$", path)
    read = read_ci_jobs if is_ci else find_task_reader(path, text)
    return read(path, text) if read and text else {}


def is_check_name(name: str) -> bool:
    """Whether a task with this name is meant to check the project without changing it."""
    is_interactive = re.search(r"(?i)fix|update|watch|debug|write|dev|clean|setup|install", name)
    return not is_interactive and bool(
        _CHECK_WORD.search(name)
        or re.search(r"typecheck|^(vet|clippy|mypy|ruff|flake8|eslint|tsc|cov(er(age)?)?)$", name)
    )


def _add_custom_check(command: Command, expansion: Expansion) -> None:
    words = [word for word in command.words[:3] if word not in ("ci", CALL_EXTERNAL)]
    if any(is_check_name(posixpath.basename(word)) for word in words if word[:1] != "-"):
        name = " ".join(words)
        check = Check(name, CUSTOM_TOOL, command, command.relaxations, frozenset(), ())
        expansion.checks.append(check)


def _is_inline_script(words: Sequence[str]) -> bool:
    return words[0] in ("sh", "bash") and len(words) > 2 and bool(re.fullmatch(r"-\w*c", words[1]))


def _list_forwarded_arguments(words: tuple[str, ...]) -> tuple[str, ...]:
    if "--" in words:
        return words[words.index("--") + 1 :]
    return words[2:] if words[0] in ("yarn", "pnpm") and words[1:2] == ("test",) else ()


def _get_working_directory(path: str, caller_directory: str) -> str:
    """A shell script or an action runs in the directory of its caller."""
    has_own = re.search(r"(?i)(package\.json|makefile|justfile|\.ini|\.toml|noxfile\.py)$", path)
    return posixpath.dirname(path) if has_own else caller_directory


def _locate_relaxations(command: Command) -> Relaxations:
    return {kind: cause or command.location for kind, cause in command.relaxations.items()}


def _inherit_context(command: Command, caller: Command) -> Command:
    inherited = dict(_locate_relaxations(caller))
    if caller.words[0] == "make" and {"-i", "--ignore-errors", "-n"} & {*caller.words}:
        inherited["failure_ignored"] = caller.location
    return replace(
        _move_command(command, caller.directory),
        relaxations={**inherited, **command.relaxations},
        environment={**caller.environment, **command.environment},
        callers=(*caller.callers, caller.location),
    )


def _move_command(command: Command, directory: str) -> Command:
    return replace(command, directory=_join_path(directory, command.directory))


def _join_path(directory: str, path: str) -> str:
    """A `path` with a variable in it leaves the directory unchanged."""
    joined = posixpath.normpath(directory if "$" in path else posixpath.join(directory, path))
    return "" if joined == "." else joined
