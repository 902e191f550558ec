"""Notes that one run stores for later runs, in a Markdown file that the user may edit."""

import re
from collections.abc import Sequence
from pathlib import Path

from patchloop.settings import Settings
from patchloop.text import encode_text, read_text_file
from patchloop.workspace.atomic import write_atomically
from patchloop.workspace.locks import hold_lock
from patchloop.workspace.repository import Repository

MAX_NOTES = 20
MAX_NOTE_CHARS = 300
_RUN_MARKER = " <!-- run -->"
_HEADER = f"""<!-- patchloop notes, format 1. Every run in this repository reads this file.
Edit it freely. Runs keep their newest {MAX_NOTES} notes, which end in a `run` comment,
and never change another line. -->"""


def get_notes_path(repository: Repository, settings: Settings) -> Path:
    return settings.home / "notes" / f"{repository.cache_key}.md"


def read_notes(repository: Repository, settings: Settings) -> str:
    path = get_notes_path(repository, settings)
    return read_text_file(path) if path.is_file() else ""


def append_notes(repository: Repository, settings: Settings, notes: Sequence[str]) -> None:
    """Append one line per note and keep the newest `MAX_NOTES`. A duplicate moves to the end."""
    texts = (_sanitize_note(note, settings) for note in notes)
    new_lines = dict.fromkeys(f"- {text}{_RUN_MARKER}" for text in texts if text)
    if not new_lines:
        return
    path = get_notes_path(repository, settings).resolve()
    with hold_lock(path.with_suffix(".lock")):
        # `surrogateescape` preserves the user's lines even if they are not valid UTF-8.
        content = path.read_text("utf-8-sig", "surrogateescape") if path.is_file() else _HEADER
        old_lines = content.removesuffix("\n").split("\n")  # `splitlines` also splits at form feeds
        lines = [*(line for line in old_lines if line.rstrip() not in new_lines), *new_lines]
        expired_lines = [line for line in lines if line.rstrip().endswith(_RUN_MARKER)][:-MAX_NOTES]
        content = "".join(f"{line}\n" for line in lines if line not in expired_lines)
        write_atomically(path, content.encode(errors="surrogateescape"))


def _sanitize_note(note: str, settings: Settings) -> str:
    """Return one line with no secrets, HTML comment delimiters or lone surrogates."""
    text = encode_text(re.sub(r"<!--|-->", " ", settings.redact_secrets(note))).decode()
    return " ".join(text.split())[:MAX_NOTE_CHARS]
