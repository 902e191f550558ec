"""Conversions between bytes and text. None of them raises on invalid input."""

from collections.abc import Iterator
from pathlib import Path

import click


def read_text_file(path: Path) -> str:
    """Read a user's file as UTF-8, with no BOM and with LF line endings."""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def read_text_lines(path: Path) -> Iterator[str]:
    """`read_text_file`, one line at a time."""
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        yield from stream


def decode_text(data: bytes | bytearray) -> str:
    """Decode process output or a blob as UTF-8. An invalid byte becomes U+FFFD."""
    return data.decode("utf-8-sig", errors="replace")


def encode_text(text: str) -> bytes:
    """Encode as UTF-8. A lone surrogate becomes `?`."""
    return text.encode(errors="replace")


def strip_ansi(text: str) -> str:
    """Remove ANSI escape sequences, such as colours."""
    return click.unstyle(text)
