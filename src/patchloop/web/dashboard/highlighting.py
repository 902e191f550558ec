"""Syntax highlighting with Pygments."""

import re
import time
from functools import cache, lru_cache
from pathlib import PurePosixPath

from pygments.lexer import Lexer
from pygments.lexers import find_lexer_class_for_filename

type Tokens = list[tuple[str, str]]  # one line, as pairs of CSS class and text

_CSS_CLASSES_BY_TOKEN_TYPE = {  # the first match applies
    "Comment": "comment",
    "Keyword.Constant": "value",
    "Keyword": "keyword",
    "Operator.Word": "keyword",
    "Literal.String": "string",
    "Literal.Number": "value",
    "Name.Builtin": "value",
    "Name.Attribute": "value",
    **dict.fromkeys(("Name.Function", "Name.Class", "Name.Decorator", "Name.Tag"), "name"),
    **dict.fromkeys(("Generic.Heading", "Generic.Subheading"), "name"),
}
# Matches code that starts inside a docstring, whose closing quotes would be lexed as opening ones.
_STARTS_IN_DOCSTRING = re.compile(r'(?:(?!"""|:\n).)*?(?:\.|\n +)"""\n', re.DOTALL)


def highlight_lines(path: str, lines: list[str], deadline: float) -> list[Tokens]:
    """Return the tokens of each line. After `deadline`, a `thread_time`, return plain text."""
    plain_lines = [[("", line)] for line in lines]
    if not lines or time.thread_time() > deadline:
        return plain_lines
    if not (lexer := _find_lexer(_normalize_file_name(path))):
        return plain_lines
    code = "\n".join(lines) + "\n"
    prefix = '"""\n' if lexer.name == "Python" and _STARTS_IN_DOCSTRING.match(code[:500]) else ""
    token_lines: list[Tokens] = [[]]
    for token_index, (_, token_type, text) in enumerate(
        lexer.get_tokens_unprocessed(prefix + code)
    ):
        if token_index % 16 == 0 and time.thread_time() > deadline:
            return plain_lines
        _append_token(token_lines, _get_css_class(token_type), text)
    token_lines = token_lines[prefix.count("\n") : -1]
    # Users approve the code that they see here, so reject output that differs from the input.
    is_lossless = ["".join(text for _, text in tokens) for tokens in token_lines] == lines
    return token_lines if is_lossless else plain_lines


def _append_token(token_lines: list[Tokens], css_class: str, text: str) -> None:
    """Split `text` at newlines, and merge adjacent tokens that have the same class."""
    for index, fragment in enumerate(text.split("\n")):
        if index:
            token_lines.append([])
        if (tokens := token_lines[-1]) and tokens[-1][0] == css_class:
            tokens[-1] = (css_class, tokens[-1][1] + fragment)
        elif fragment:
            tokens.append((css_class, fragment))


def _normalize_file_name(path: str) -> str:
    """Keep only the extension, if any, so that the slow lexer lookup can be cached."""
    file_path = PurePosixPath(path)
    return f"file{file_path.suffix.lower()}" if file_path.suffix else file_path.name


@lru_cache(256)
def _find_lexer(file_name: str) -> Lexer | None:
    lexer_class = find_lexer_class_for_filename(file_name)
    return lexer_class() if lexer_class else None


@cache
def _get_css_class(token_type: object) -> str:
    for type_name, css_class in _CSS_CLASSES_BY_TOKEN_TYPE.items():
        if f"Token.{type_name}" in str(token_type):
            return css_class
    return ""
