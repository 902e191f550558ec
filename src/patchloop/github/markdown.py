"""HTML comments in GitHub Markdown, which the rendered page does not show."""

import re

MARKER_PREFIX = "<!-- patchloop:"

_CODE_OR_HTML_COMMENT = re.compile(
    r"(?P<code>^ *(```|~~~).*?(^ *\2|\Z)|`[^`\n]+`|^(?: {4}|\t)[^\n]*)"
    # A comment that starts a line is a block: if it is never closed, it hides the remaining text.
    r"|^ {0,3}<!--.*?(?:-->|\Z)"
    # An inline comment is hidden only if it is closed within its paragraph.
    r"|(?P<inline><!--(?:(?!-->|\n\n).)*+)(?P<closed>-->)?",
    re.MULTILINE | re.DOTALL,
)


def build_marker(kind: str, run_id: str) -> str:
    """Build the HTML comment by which any worker finds a run's comment or pull request again."""
    return f"{MARKER_PREFIX}{kind} {run_id} -->"


def strip_html_comments(markdown: str) -> str:
    """Remove the HTML comments that GitHub hides. Those inside code are visible, and stay."""
    return _CODE_OR_HTML_COMMENT.sub(_get_visible_text, markdown)


def _get_visible_text(match: re.Match[str]) -> str:
    return "" if match["closed"] else match["code"] or match["inline"] or ""
