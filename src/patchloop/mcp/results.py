"""A tool's result, as text and media."""

import json
from base64 import b64decode
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock


@dataclass(frozen=True, slots=True)
class Media:
    """Binary content: an image, audio or a file."""

    data: bytes = field(repr=False)
    media_type: str
    name: str = ""

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    def __str__(self) -> str:
        label = f"{'image' if self.is_image else 'file'} {self.name}".strip()
        return f"[{label}: {self.media_type}, {len(self.data):,} bytes]"


@dataclass(frozen=True, slots=True)
class McpToolResult:
    parts: tuple[str | Media, ...]
    structured: Any = None

    @property
    def text(self) -> str:
        return "\n".join([part for part in self.parts if isinstance(part, str)])

    @property
    def media(self) -> tuple[Media, ...]:
        return tuple(part for part in self.parts if isinstance(part, Media))


def parse_tool_result(result: CallToolResult) -> McpToolResult:
    structured = result.structured_content
    # If a server sends both, `content` already has the structured result as text.
    if not result.content and structured is not None:
        return McpToolResult((json.dumps(structured, ensure_ascii=False),), structured)
    return McpToolResult(tuple(map(_parse_content_block, result.content)), structured)


def _parse_content_block(block: ContentBlock) -> str | Media:
    if block.type == "text":
        return block.text
    if block.type == "image" or block.type == "audio":
        return Media(b64decode(block.data), block.mime_type.lower())
    if block.type == "resource":
        resource: Any = block.resource
        if hasattr(resource, "text"):
            return str(resource.text)
        media_type = resource.mime_type or "application/octet-stream"
        return Media(b64decode(resource.blob), media_type.lower(), resource.uri)
    return block.model_dump_json(by_alias=True, exclude_none=True)
