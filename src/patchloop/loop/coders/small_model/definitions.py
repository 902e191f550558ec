"""Extract, compare and abbreviate the definitions in a source file."""

import re
import textwrap
from collections.abc import Sequence

from patchloop.languages.outline import Definition, extract_outline

_DOCSTRING_OR_COMMENT = re.compile(r'""".*?"""|(?:^|\s)(?:#|//) [^\n]*', re.DOTALL)
# What follows a definition's first line without being its body: a `def` after a decorator,
# and a one-line docstring.
_FUNCTION_HEADER = re.compile(r'\s*(def .*\n)?(\s*""".*?"""\n)?')


def list_definitions(path: str, text: str) -> Sequence[Definition]:
    return extract_outline(path, text.encode()).definitions


def get_definition_code(definition: Definition, text: str) -> str:
    """Return the lines of `definition` in `text`, dedented."""
    return textwrap.dedent("\n".join(text.split("\n")[definition.start - 1 : definition.end]))


def extract_functions(path: str, text: str) -> dict[str, str]:
    """Return the code of each function, by qualified name."""
    return {
        definition.full_name: get_definition_code(definition, text)
        for definition in list_definitions(path, text)
        if definition.kind == "function"
    }


def normalize_code(code: str) -> str:
    """Remove differences in comments, docstrings, quote style, tabs and blank lines."""
    lines = _DOCSTRING_OR_COMMENT.sub("", code).replace("'", '"').expandtabs(4).split("\n")
    return "\n".join(line.rstrip() for line in lines if line.strip())


def is_equivalent_code(code: str, other_code: str) -> bool:
    return normalize_code(code) == normalize_code(other_code)


def elide_function_bodies(path: str, text: str, function_name: str | None = None) -> str:
    """Replace the body of `function_name`, or of every function but `__init__`, with `...`.

    A small model copies a bug that its prompt shows.
    """
    lines = text.split("\n")
    for definition in reversed(list_definitions(path, text)):
        if function_name:
            is_selected = definition.name == function_name.rpartition(".")[2]
        else:
            is_selected = definition.name != "__init__"
        if is_selected and definition.kind == "function" and definition.end > definition.start:
            body = slice(definition.start, definition.end)
            lines[body] = _elide_body(lines[body])
    return "\n".join(lines)


def _elide_body(body_lines: list[str]) -> list[str]:
    header = _FUNCTION_HEADER.match("\n".join(body_lines) + "\n")
    header_lines = header[0].rstrip().split("\n") if header and header[0].strip() else []
    indent = re.sub(r"\S.*", "", body_lines[0])
    closing_lines = [body_lines[-1]] if body_lines[-1].strip() == "}" else []
    return [*header_lines, f"{indent}...", *closing_lines]
