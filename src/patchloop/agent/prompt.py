"""The input of one turn: text, attachments and sampling options."""

import asyncio
import mimetypes
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from patchloop.agent.structured_output import OutputSchema
from patchloop.errors import PatchloopError
from patchloop.workspace.text import decode_for_editing

MAX_ATTACHMENT_BYTES = 20_000_000
_BINARY_MEDIA_TYPES = {"image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"}


@dataclass(frozen=True)
class File:
    """An attachment given by its content: text, an image or a PDF."""

    name: str
    content: str | bytes
    media_type: str | None = None

    @classmethod
    def from_path(cls, path: Path) -> Self:
        if not path.is_file():
            raise PatchloopError(f"Cannot attach {path}: there is no such file.")
        with path.open("rb") as stream:
            return cls(path.name, stream.read(MAX_ATTACHMENT_BYTES + 1))

    def __post_init__(self) -> None:
        if len(self.content) > MAX_ATTACHMENT_BYTES:
            raise PatchloopError(
                f"{self.name} exceeds {MAX_ATTACHMENT_BYTES:,} bytes. Attach a smaller file."
            )
        if not self.binary_media_type and b"\0" in self.data[:8000]:
            raise PatchloopError(f"Cannot attach {self.name}. Attach text, an image or a PDF.")

    @property
    def data(self) -> bytes:
        return self.content.encode() if isinstance(self.content, str) else self.content

    @property
    def binary_media_type(self) -> str | None:
        """The media type of an image or a PDF; None for text."""
        media_type = self.media_type or mimetypes.guess_type(self.name)[0]
        return media_type if media_type in _BINARY_MEDIA_TYPES else None

    @property
    def prompt_text(self) -> str:
        return f'<file name="{self.name}">\n{decode_for_editing(self.data)}\n</file>'


@dataclass(frozen=True, kw_only=True)
class Prompt:
    text: str  # includes the context and the text attachments
    media: tuple[File, ...] = ()  # images and PDFs
    output_schema: OutputSchema | None = None  # the required type of the reply
    temperature: float | None = None
    model: str | None = None
    max_tokens: int | None = None  # for each reply of the turn
    stop: tuple[str, ...] = ()
    create_consumed_marker: Callable[[], asyncio.Event]  # see `EventQueue`

    def truncate_at_stop(self, reply: str) -> str:
        """Apply the stop sequences locally, because not every model supports them."""
        return min([reply, *(reply.partition(stop)[0] for stop in self.stop)], key=len)
