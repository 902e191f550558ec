"""Static analysis of a bash command line: the commands it runs and the files it redirects to."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import PurePosixPath

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from patchloop.text import encode_text

UNKNOWN = "\0"  # a placeholder for text that is known only at run time
MAX_CHARS = 100_000
MAX_DEPTH = 100
MAX_WRAPPER_ARGUMENTS = 64  # of a wrapper such as `env`; any of them may be the program

_PARSER = Parser(Language(tree_sitter_bash.language()))
_STRUCTURE_NODE_TYPES = {
    *("program", "list", "pipeline", "subshell", "compound_statement", "negated_command"),
    *("if_statement", "elif_clause", "else_clause", "while_statement", "do_group", "comment"),
    *("command_substitution", "process_substitution", "heredoc_start", "heredoc_end"),
    "file_descriptor",
}
_WORD_NODE_TYPES = {
    *("word", "number", "string", "raw_string", "concatenation", "simple_expansion"),
    *("expansion", "command_substitution", "process_substitution", "ansi_c_string"),
}
_INTERPRETERS = {"sh", "bash", "dash", "zsh", "ksh", "eval", "source", "trap", "alias", "coproc"}
_WRAPPERS = {"env", "sudo", "doas", "command", "builtin", "exec", "nohup", "nice", "time", "find"}
_WRAPPERS |= {"timeout", "xargs", "setsid", "stdbuf", "watch", "busybox", "flock", "ionice"}
_NON_FILE_TARGETS = {"/dev/null", "/dev/stdout", "/dev/stderr"}


def analyze_command_line(source: str, depth: int = 0) -> ShellAnalysis:
    analysis = ShellAnalysis()
    analysis.parse_source(source, depth)
    return analysis


@dataclass
class ShellAnalysis:
    commands: list[str] = field(default_factory=list)  # as written, with quotes removed
    effective_commands: list[str] = field(default_factory=list)  # `rm` for `env /bin/rm`
    redirection_targets: list[str] = field(default_factory=list)  # files that are written
    is_resolved: bool = True  # False if the lists above may be incomplete

    def parse_source(self, source: str, depth: int) -> None:
        # Unlike the grammar, bash joins continued lines inside a word, and treats CR, VT and FF
        # as word characters.
        if len(source) > MAX_CHARS or re.search(r"\S\\\n\S|[\0\r\v\f]", source):
            self.is_resolved = False
        root = _PARSER.parse(encode_text(source[:MAX_CHARS])).root_node
        self.is_resolved &= not root.has_error
        self._visit_node(root, depth)

    def _visit_node(self, node: Node, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.is_resolved = False
            return
        match node.type:
            case "command":
                self._visit_command(node, depth)
            case "file_redirect":
                self._visit_redirection(node, depth)
            case "heredoc_body":
                is_quoted = node.parent is not None and any(
                    child.type == "heredoc_start" and _get_node_text(child)[0] in "'\"\\"
                    for child in node.parent.children
                )
                if not is_quoted and re.search(r"[`$]", _get_node_text(node)):
                    self.is_resolved = False
                    self._visit_children(node, depth)
            case "heredoc_redirect":
                self.is_resolved &= not node.children_by_field_name("argument")
                self.is_resolved &= _is_plain_heredoc(_get_node_text(node))
                self._visit_children(node, depth)
            case node_type if (
                node_type in _WORD_NODE_TYPES and node_type not in _STRUCTURE_NODE_TYPES
            ):
                self._evaluate_word(node, depth)
            case node_type:
                is_supported = node_type in _STRUCTURE_NODE_TYPES or node_type in (
                    "redirected_statement",
                    "herestring_redirect",
                )
                self.is_resolved &= is_supported and not _get_node_text(node).startswith("((")
                self._visit_children(node, depth)

    def _visit_children(self, node: Node, depth: int) -> None:
        for child in node.named_children:
            self._visit_node(child, depth + 1)

    def _visit_command(self, node: Node, depth: int) -> None:
        assignments, words = [], []
        for child in node.named_children:
            if child.type == "variable_assignment":
                value = child.child_by_field_name("value")
                name = _get_node_text(child).partition("=")[0]
                assignments.append(f"{name}={self._evaluate_word(value, depth) if value else ''}")
            elif child.type.endswith("_redirect"):
                self._visit_node(child, depth + 1)
            else:
                word = child.named_children[0] if child.type == "command_name" else child
                words.append(self._evaluate_word(word, depth))
        self.commands.append(" ".join(assignments + words))
        is_wrapper = words and PurePosixPath(words[0]).name in _WRAPPERS
        for index, name in enumerate(words[: MAX_WRAPPER_ARGUMENTS if is_wrapper else 1]):
            if self._record_program(PurePosixPath(name).name, words[index + 1 :], depth):
                break
        self.is_resolved &= bool(words) and UNKNOWN not in words[0] and words[0] != "."
        self.is_resolved &= not is_wrapper or len(words) <= MAX_WRAPPER_ARGUMENTS
        # Bash joins adjacent words and ends a command at a newline. The grammar may do neither.
        source = node.text or b""
        for left, right in pairwise(node.children):
            separator = source[left.end_byte - node.start_byte : right.start_byte - node.start_byte]
            is_adjacent = not separator and not right.type.endswith("_redirect")
            self.is_resolved &= not is_adjacent and b"\n" not in separator.replace(b"\\\n", b"")

    def _record_program(self, name: str, arguments: list[str], depth: int) -> bool:
        """Return whether the program interprets `arguments` as a script, and analyse it if so."""
        self.effective_commands.append(" ".join([name, *arguments]))
        splits_string = name == "env" and any(
            word.startswith(("-S", "--split")) for word in arguments
        )
        if is_interpreter := splits_string or name in _INTERPRETERS:
            self.is_resolved = False
            script = " ".join(word for word in arguments if not word.startswith("-"))
            nested = analyze_command_line(script.replace(UNKNOWN, ""), depth + 10)
            self.effective_commands += nested.commands + nested.effective_commands
        return is_interpreter

    def _visit_redirection(self, node: Node, depth: int) -> None:
        targets = [
            self._evaluate_word(word, depth) for word in node.children_by_field_name("destination")
        ]
        operator = next((child.type for child in node.children if not child.is_named), "")
        # In `a > f b`, the grammar parses `b` as a second target, but bash as an argument.
        self.is_resolved &= len(targets) <= 1 and not any("/dev/tcp" in word for word in targets)
        for target in targets[:1]:
            duplicates_descriptor = operator.endswith("&") and target.rstrip("-").isdigit()
            if ">" in operator and not duplicates_descriptor and target not in _NON_FILE_TARGETS:
                self.redirection_targets.append(target)

    def _evaluate_word(self, node: Node, depth: int) -> str:
        """Return the word's value, with `UNKNOWN` in place of each expansion."""
        text = _get_node_text(node)
        if depth > MAX_DEPTH:
            self.is_resolved = False
            return UNKNOWN
        match node.type:
            case "raw_string":
                return text[1:-1]
            case "word" | "number" | "string_content" if "`" not in text:
                if node.type == "string_content":
                    return re.sub(r'\\([$"\\])', r"\1", text)
                self.is_resolved &= "\n" not in text
                return re.sub(
                    r"\\(.)|([*?\[{~])", lambda match: match[1] or UNKNOWN + match[2], text
                )
            case "string" | "concatenation":
                parts = [child for child in node.children if child.type != '"']
                return "".join(
                    self._evaluate_word(part, depth + 1) if part.is_named else part.type
                    for part in parts
                )
            case "command_substitution" | "process_substitution":
                # The grammar joins `a``b` into one command, and misses bash's second unquoting.
                if text.endswith("`") and (text.count("`") > 2 or re.search(r"[\\\n]", text)):
                    self.is_resolved = False
                self._visit_node(node, depth + 1)
            case "simple_expansion":
                pass
            case "expansion" if re.fullmatch(r"\$\{\w+\}", text):
                pass
            case _:
                self.is_resolved = False
                self._visit_children(node, depth)
        return UNKNOWN


def _is_plain_heredoc(text: str) -> bool:
    """Return whether the grammar ends the heredoc where bash does, at its first delimiter."""
    first_line, *lines = text.split("\n")
    opening = re.match(r"""\d*<<-?\s*(?:\\|(['"]))?([\w-]+)(?(1)\1)(\s|$)""", first_line)
    if opening is None or first_line.rstrip().endswith(("|", "&", "\\")):
        return False
    return [line.strip() for line in lines].count(opening[2]) == 1


def _get_node_text(node: Node) -> str:
    # Not `decode_text`, which drops a leading U+FEFF: to bash, that is part of the word.
    return (node.text or b"").decode(errors="replace")
