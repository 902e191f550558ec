"""Find probable syntax errors with the parsers that are bundled with patchloop.

These parsers can be older than the project's language version, so a result is only a hint.
"""

import warnings
from typing import NamedTuple

from patchloop.languages.syntax import parse_source
from patchloop.text import encode_text


class SyntaxProblem(NamedTuple):
    line_number: int | None  # 1-based
    reason: str = ""

    def format_message(self, source: str) -> str:
        """Return the line number, the reason and the text of that line of `source`."""
        if self.line_number is None:
            return self.reason
        lines = source.split("\n")
        line = lines[min(self.line_number, len(lines)) - 1].strip()[:200]
        return ": ".join(filter(None, [f"Line {self.line_number}", self.reason, line]))


def find_syntax_problem(path: str, source: str) -> SyntaxProblem | None:
    """Return the first probable syntax error, or None if there is none or no parser for `path`."""
    if path.endswith(".py"):  # tree-sitter's grammar accepts invalid indentation
        return _find_python_problem(source)
    tree = parse_source(path, encode_text(source))
    if tree is None or not tree.root_node.has_error:
        return None
    node = tree.root_node
    while child := next((child for child in node.children if child.has_error), None):
        node = child
    return SyntaxProblem(node.start_point.row + 1)


def _find_python_problem(source: str) -> SyntaxProblem | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "<edit>", "exec", dont_inherit=True)
    except SyntaxError as error:
        return SyntaxProblem(error.lineno, error.msg)
    except ValueError, RecursionError, MemoryError:
        return SyntaxProblem(None, "Python cannot parse it.")
    return None
