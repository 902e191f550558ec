"""Read the `--issue-file` of `run`, `submit` and `locate`."""

from typing import BinaryIO

import click

from patchloop.errors import PatchloopError
from patchloop.text import decode_text, strip_ansi

MAX_ISSUE_BYTES = 20_000_000
_MAX_INVALID_FRACTION = 0.2


def read_issue(file: BinaryIO) -> str:
    """Replace NUL and invalid bytes, which a pasted log can contain, unless they are frequent."""
    data = file.read(MAX_ISSUE_BYTES + 1)
    if len(data) > MAX_ISSUE_BYTES:
        raise PatchloopError(f"The issue is over {MAX_ISSUE_BYTES // 10**6} MB. Shorten its logs.")
    text = decode_text(data).replace("\0", "\ufffd")
    invalid_count = text.count("\ufffd") - data.count("\ufffd".encode())
    if invalid_count > _MAX_INVALID_FRACTION * len(text):
        raise PatchloopError("The issue file is not UTF-8 text. Save it as UTF-8.")
    if invalid_count:
        click.echo(
            f"Invalid bytes in the issue, replaced with \ufffd: {invalid_count:,}.", err=True
        )
    return strip_ansi(text)
