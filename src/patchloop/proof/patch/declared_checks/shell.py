"""List the commands of a shell script, and mark those whose failure does not fail the script."""

import functools
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from patchloop.languages.nodes import get_field_text, get_text, list_children, walk_nodes
from patchloop.proof.patch.declared_checks.documents import Location
from patchloop.proof.patch.declared_checks.model import Command, Relaxations
from patchloop.text import encode_text

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

_IGNORED: Relaxations = {"failure_ignored": None}
_NEVER: Relaxations = {"never_runs": None}
_SUCCESS = re.compile(r"(/usr)?(/bin/)?true|:|(exit|return) 0")
_CANNOT_FAIL = re.compile(rf"(?s){_SUCCESS.pattern}|(echo|printf|cat|sleep|touch)\b.*")
_FALSE = re.compile(r"false|! true|\[+ (0 (-eq|==?) 1|1 (-eq|==?) 0) \]+")
_FAILURE = re.compile(r"\b(exit|return) +[^0\s]|^(false|die|fail\w*)\b|^\w+=")
_OUTPUT_FILTER = re.compile(r"(tee|cat|tail|head|sed|sort|true)\b|:")
_SEQUENCES = ("program", "compound_statement", "subshell", "do_group", "else_clause")
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
_MAX_COMMANDS, _MAX_WORD_LENGTH = 5_000, 10_000


def parse_script(
    script: str,
    location: Location,
    *,
    errexit: bool = False,
    pipefail: bool = False,
    environment: Mapping[str, str] | None = None,
) -> list[Command]:
    """`errexit` and `pipefail` are the options with which the shell starts."""
    walker = _ScriptWalker(script, location, errexit, pipefail, dict(environment or {}))
    try:
        walker.visit_node(_create_parser().parse(encode_text(script)).root_node, {})
    except RecursionError:
        return walker.commands
    return walker.commands


def split_words(text: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\\n", " "))
    except ValueError:
        return text.split()


@functools.cache
def _create_parser() -> Parser:
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))


class _ScriptWalker:
    def __init__(
        self,
        script: str,
        location: Location,
        errexit: bool,
        pipefail: bool,
        variables: dict[str, str],
    ) -> None:
        self.commands: list[Command] = []
        self._location, self._variables = location, variables
        self._errexit, self._pipefail = errexit, pipefail
        self._reads_status = bool(re.search(r"\$\?|PIPESTATUS|LASTEXITCODE|\bwait\b", script))
        self._inherited: Relaxations = {}  # from `set +e` or a trap
        self._functions: dict[str, Node] = {}
        self._directory = ""

    def visit_node(self, node: Node, relaxations: Relaxations) -> None:
        children = list_children(node)
        match node.type:
            case "command":
                self._visit_command(node, relaxations)
            case "function_definition":
                self._functions[get_field_text(node, "name")] = children[-1]
            case "list" if len(children) == 2:
                self._visit_list(node, children[0], children[1], relaxations)
            case "pipeline":
                is_masked = not (self._pipefail or self._reads_status) and _OUTPUT_FILTER.match(
                    get_text(children[-1])
                )
                for child in children:
                    self.visit_node(child, {**relaxations, **(_IGNORED if is_masked else {})})
            case "if_statement" if children:
                self._visit_conditional(children[0], children[1:], relaxations)
            case "negated_command" if not relaxations and node.parent and _is_sequence(node.parent):
                self.visit_node(children[0], _IGNORED)
            case kind if kind in _SEQUENCES:
                directory = self._directory
                self._visit_sequence(children, relaxations)
                self._directory = directory if kind == "subshell" else self._directory
            case _:
                if node.type == "variable_assignment":
                    value = self._expand_variables(get_field_text(node, "value"))
                    self._variables[get_field_text(node, "name")] = " ".join(split_words(value))
                for child in children:
                    self.visit_node(child, relaxations)

    def _visit_sequence(self, statements: Sequence[Node], relaxations: Relaxations) -> None:
        for statement, following in zip(statements, [*statements[1:], None], strict=False):
            is_overridden = following and (
                not self._errexit
                or (
                    following.start_point.row == statement.end_point.row
                    and _SUCCESS.fullmatch(get_text(following))
                )
            )
            is_background = statement.next_sibling and statement.next_sibling.type == "&"
            is_ignored = (is_overridden or is_background) and not (
                self._reads_status or _exits_on_failure(statement)
            )
            self.visit_node(statement, {**relaxations, **(_IGNORED if is_ignored else {})})
            if re.fullmatch(r"(exit|return)( 0)?", get_text(statement)):
                relaxations = {**relaxations, "never_runs": self._locate_node(statement)}

    def _visit_list(self, node: Node, left: Node, right: Node, relaxations: Relaxations) -> None:
        is_or = any(child.type == "||" for child in node.children)
        is_masked = is_or and _cannot_fail(right)
        is_dead = (_SUCCESS if is_or else _FALSE).fullmatch(get_text(left)) or (
            get_text(left) == "exit 0"
        )
        self.visit_node(left, {**relaxations, **(_IGNORED if is_masked else {})})
        self.visit_node(right, {**relaxations, **(_NEVER if is_dead else {})})

    def _visit_conditional(
        self, condition: Node, body: Sequence[Node], relaxations: Relaxations
    ) -> None:
        can_fail = any(_FAILURE.search(get_text(statement)) for statement in body)
        self.visit_node(condition, {**relaxations, **({} if can_fail else _IGNORED)})
        is_dead = _FALSE.fullmatch(get_text(condition))
        guard: Relaxations = {
            "never_runs" if is_dead else "conditional": self._locate_node(condition)
        }
        branches = [each for each in body if each.type.endswith("_clause")]
        self._visit_sequence([s for s in body if s not in branches], {**relaxations, **guard})
        for branch in branches:
            self.visit_node(branch, relaxations)

    def _visit_command(self, node: Node, relaxations: Relaxations) -> None:
        for substitution in _list_substitutions(node):
            self.visit_node(substitution, relaxations)
        parts = [node.child_by_field_name("name"), *node.children_by_field_name("argument")]
        words = split_words(self._expand_variables(" ".join(map(get_text, parts))))
        if not words or len(self.commands) > _MAX_COMMANDS:
            return
        if body := self._functions.pop(words[0], None):  # removed meanwhile, to end recursion
            self.visit_node(body, relaxations)
            self._functions[words[0]] = body
        self._apply_builtin(node, words)
        assignments = (c for c in node.children if c.type == "variable_assignment")
        environment = self._variables | {
            get_field_text(each, "name"): get_field_text(each, "value").strip("\"'")
            for each in assignments
        }
        relaxations = {**relaxations, **self._inherited}
        self.commands.append(
            Command(
                tuple(words), self._locate_node(node), relaxations, environment, self._directory
            )
        )

    def _apply_builtin(self, node: Node, words: list[str]) -> None:
        text = " ".join(words)
        if words[0] == "cd" and words[1:]:
            self._directory = posixpath.join(self._directory, words[1])
        elif words[0] == "set":
            self._pipefail = not re.search(r"\+o pipefail", text) and (
                self._pipefail or "pipefail" in text
            )
            if re.search(r" -\w*e|-o errexit", text):
                self._errexit, self._inherited = True, {}
            elif re.search(r" \+\w*e|\+o errexit", text) and not self._reads_status:
                self._inherited = {"failure_ignored": self._locate_node(node)}
        elif re.fullmatch(r"trap .*exit 0 (ERR|EXIT).*", text):
            self._inherited = {"failure_ignored": self._locate_node(node)}

    def _expand_variables(self, text: str) -> str:
        expanded = _VARIABLE.sub(lambda m: self._variables.get(m[1] or m[2], m[0]), text)
        return expanded[:_MAX_WORD_LENGTH]

    def _locate_node(self, node: Node) -> Location:
        first_line = get_text(node).partition("\n")[0].strip()
        return Location(self._location.path, (*self._location.fragments, first_line))


def _is_sequence(node: Node) -> bool:
    return node.type in _SEQUENCES


def _cannot_fail(node: Node) -> bool:
    commands = [get_text(each) for each in walk_nodes(node) if each.type == "command"]
    records_status = any(each.type == "variable_assignment" for each in walk_nodes(node))
    return not records_status and all(map(_CANNOT_FAIL.fullmatch, commands))


def _exits_on_failure(statement: Node) -> bool:
    is_compound = statement.type != "command"
    return is_compound and bool(re.search(r"\bexit\b(?! 0)|\|\| *\w+=", get_text(statement)))


def _list_substitutions(node: Node) -> Iterator[Node]:
    for child in list_children(node):
        if child.type == "command_substitution":
            yield child
        else:
            yield from _list_substitutions(child)
