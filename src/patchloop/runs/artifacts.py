"""Serialization of a run's artifacts, and the recorded model replies that `--replay` reads."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec

from patchloop.agent.backend_registry import DEFAULT_BACKEND
from patchloop.errors import PatchloopError
from patchloop.journal import JournalEntry
from patchloop.loop.task import Task
from patchloop.runs.record import FORMAT_VERSION
from patchloop.settings import Settings

REPLIES_FILE = "replies.json"


@dataclass(frozen=True, kw_only=True)
class Recording:
    """The content of `replies.json`: a run's inputs, and its model replies by journal key."""

    format_version: int
    repo: str | None = None
    base: str | None = None
    task: Task | None = None
    backend: str = DEFAULT_BACKEND
    candidates: int = 1
    replies: dict[str, JournalEntry] = field(default_factory=dict)

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """`path` is an artifacts directory or a `replies.json` file."""
        replies_path = path / REPLIES_FILE if path.is_dir() else path
        try:
            recording = msgspec.convert(json.loads(replies_path.read_bytes()), cls)
        except (OSError, ValueError, RecursionError) as error:
            raise PatchloopError(
                f"Cannot replay {replies_path} ({getattr(error, 'strerror', error)}). "
                "Pass the artifacts directory of a run that has ended."
            ) from error
        if recording.format_version > FORMAT_VERSION:
            raise PatchloopError(
                f"A newer patchloop wrote {replies_path}: its format version is "
                f"{recording.format_version}, and this release reads {FORMAT_VERSION}. "
                "Upgrade patchloop."
            )
        return recording


def serialize_artifact(value: Any, settings: Settings) -> bytes:
    """Encode `value` with secrets redacted. Bytes, such as a patch, are returned unchanged."""
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        value = json.dumps(msgspec.to_builtins(value), indent=2, ensure_ascii=False) + "\n"
    return settings.redact_secrets(value).encode(errors="backslashreplace")
