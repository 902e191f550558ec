"""The dashboard's Jinja filters. Templates use each under its function's name."""

import re
import time
from datetime import UTC, datetime
from urllib.parse import urlencode

from markupsafe import Markup

from patchloop.runs.record import format_usd
from patchloop.text import strip_ansi

# Group 1 is the content of a fenced code block, and group 2 that of inline code.
_CODE_SPAN = re.compile(r"^```[^\n`]*\n((?s:.*?))(?:^```[ \t]*$\n?|\Z)|`([^`\n]+)`", re.MULTILINE)
_FRAGMENT_TEMPLATES = (Markup("{}"), Markup("<pre>{}</pre>"), Markup("<code>{}</code>"))


def format_prose(text: str, max_length: int = 20_000) -> Markup:
    """Escape `text`, and mark up code in backticks. No other Markdown is rendered."""
    text = text[:max_length].replace("\r\n", "\n") + "…" * (len(text) > max_length)
    return Markup().join(
        _FRAGMENT_TEMPLATES[index % 3].format(fragment)
        for index, fragment in enumerate(_CODE_SPAN.split(text))
        if fragment
    )


def format_output(text: str, max_length: int = 8000) -> str:
    """Return the last `max_length` characters of a command's output, without ANSI sequences."""
    return "…" * (len(text) > max_length) + strip_ansi(text[-max_length:]).strip("\n")


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    if minutes:
        return f"{minutes} min {seconds} s"
    return f"{seconds} s" if seconds else "<1 s"


def parse_timestamp(timestamp: float | str) -> datetime:
    """Accept seconds since the epoch, as in runs, or ISO 8601, as in annotations."""
    if isinstance(timestamp, str):
        return datetime.fromisoformat(timestamp)
    return datetime.fromtimestamp(timestamp, UTC)


def format_age(timestamp: datetime) -> str:
    age_seconds = time.time() - timestamp.timestamp()
    for unit, unit_seconds in (("d", 86_400), ("h", 3600), ("min", 60)):
        if age_seconds >= unit_seconds:
            return f"{age_seconds // unit_seconds:.0f} {unit} ago"
    return "just now"


def format_number(number: int) -> str:
    return f"{number:,}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def build_overview_url(parameters: dict[str, object], **overrides: object) -> str:
    query = urlencode({name: value for name, value in (parameters | overrides).items() if value})
    return f"/?{query}" if query else "/"


TEMPLATE_FILTERS = {
    function.__name__: function
    for function in (
        build_overview_url,
        format_age,
        format_count,
        format_duration,
        format_number,
        format_output,
        format_prose,
        format_usd,
        parse_timestamp,
    )
}
