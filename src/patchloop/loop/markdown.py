"""Format untrusted text as GitHub Markdown that cannot mention users, close issues or hide text."""

import re
from collections.abc import Sequence

CLOSING_KEYWORD = r"(?:close[sd]?|fix(?:e[sd])?|resolve[sd]?)"

_MAX_LIST_ITEMS = 20
_MAX_CODE_SPAN_CHARS = 180
_MAX_COMMAND_CHARS = 4000
_ZERO_WIDTH_SPACE = "\u200b"  # GitHub matches no user name, issue number or HTML tag across it
# A URL, which is left unchanged, or the start of a mention, an issue number or an HTML entity.
_URL_OR_REFERENCE = re.compile(
    r"(?P<url>https?://[\w.-]+/[\w./%=?#-]*)|(?<![a-z0-9])@(?=\S)|(?:#|gh\\?-)(?=\d)|&(?=#?\w+;)",
    re.IGNORECASE | re.ASCII,
)
_ISSUE_URL = re.compile(r"(issues|pull)\W+\d", re.IGNORECASE)


def escape_github_references(text: str, *, in_code: bool = False) -> str:
    """Insert zero-width spaces, so that `text` mentions no user and links or closes no issue."""
    text = text.replace("\0", "")
    text = _URL_OR_REFERENCE.sub(lambda match: match["url"] or match[0] + _ZERO_WIDTH_SPACE, text)
    if _ISSUE_URL.search(text):  # the URL stays a link, so break the closing keywords instead
        return _break_after(rf"(?i)(?={CLOSING_KEYWORD}(?![a-z]))\w", text)
    if in_code:
        return text
    # A trailing keyword could combine with an issue URL that follows `text`.
    return _break_after(rf"(?i)\b(?={CLOSING_KEYWORD}\W*\Z)\w", text)


def escape_html_and_images(text: str) -> str:
    """HTML can hide or imitate later text, and an image reveals its viewers to its host."""
    return _break_after(r"<(?=[A-Za-z/!?])|!(?=\[)", text)


def format_inline_text(text: str, limit: int = 400) -> str:
    """Return `text` as one escaped line of at most `limit` characters."""
    return truncate_text(_escape_text(" ".join(text.split())[: limit + 1]), limit)


def format_quote(text: str, limit: int) -> str:
    """Return a block quote, which contains any heading or unclosed code fence in `text`."""
    lines = _escape_text(text.strip()[: limit + 1]).splitlines()
    return truncate_text("\n".join(f"> {line}".rstrip() for line in lines), limit)


def format_code_span(text: str) -> str:
    text = " ".join(text.split())[: _MAX_CODE_SPAN_CHARS + 1].replace("`", "'")
    return f"`{truncate_text(escape_github_references(text, in_code=True), _MAX_CODE_SPAN_CHARS)}`"


def format_code_block(text: str, limit: int) -> str:
    broken_fence = f"``{_ZERO_WIDTH_SPACE}`{_ZERO_WIDTH_SPACE}"
    text = truncate_text(text.strip(), limit).replace("```", broken_fence)
    return f"````\n{text}\n````"


def format_commands(commands: Sequence[str]) -> str:
    """Return a code block that can be pasted into a shell.

    GitHub ignores mentions in code, so the commands are escaped only if they would close an issue.
    """
    text = truncate_text("\n".join(commands), _MAX_COMMAND_CHARS)
    if re.search(rf"(?i){CLOSING_KEYWORD}:?\s+\S*(#|gh-|issues/|pull/)\d", text):
        text = escape_github_references(text)
    return format_code_block(text, _MAX_COMMAND_CHARS)


def format_bullets(items: Sequence[str]) -> str:
    omitted_count = len(items) - _MAX_LIST_ITEMS
    overflow = [f"and {omitted_count:,} more"] if omitted_count > 0 else []
    return "\n".join(f"- {item}" for item in [*items[:_MAX_LIST_ITEMS], *overflow])


def truncate_text(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1].rstrip() + "…"


def _escape_text(text: str) -> str:
    return escape_html_and_images(escape_github_references(text))


def _break_after(pattern: str, text: str) -> str:
    """Insert a zero-width space after each match of `pattern`."""
    return re.sub(pattern, rf"\g<0>{_ZERO_WIDTH_SPACE}", text)
