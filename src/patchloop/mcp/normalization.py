"""Normalize responses before the SDK validates them: it rejects a whole response for one field."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

from mcp import types
from mcp.shared.message import SessionMessage

_KNOWN_CONTENT_TYPES = ("text", "image", "audio", "resource", "resource_link")


@asynccontextmanager
async def normalize_responses(
    transport: AbstractAsyncContextManager[tuple[Any, Any]], on_end: Callable[[], None]
) -> AsyncIterator[tuple[Any, Any]]:
    """Wrap an SDK transport. `on_end` is called when its read stream ends or fails."""
    async with transport as (read_stream, write_stream):
        yield _NormalizingStream(read_stream, on_end), write_stream


class _NormalizingStream:
    def __init__(self, stream: Any, on_end: Callable[[], None]) -> None:
        self._stream = stream
        self._on_end = on_end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionMessage | Exception:
        try:
            item: SessionMessage | Exception = await anext(self._stream)
        except Exception:
            self._on_end()
            raise
        if isinstance(item, SessionMessage) and isinstance(item.message, types.JSONRPCResponse):
            _normalize_content(item.message.result)
            if error_message := _normalize_input_schemas(item.message.result):
                error = types.ErrorData(code=types.PARSE_ERROR, message=error_message)
                item.message = types.JSONRPCError(jsonrpc="2.0", id=item.message.id, error=error)
        return item

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stream.aclose()


def _normalize_content(result: dict[str, Any]) -> None:
    """Add a missing `content` list, and convert blocks of an unknown type to JSON text."""
    if "structuredContent" in result or "isError" in result:
        result.setdefault("content", [])
    if isinstance(content := result.get("content"), list):
        for index, block in enumerate(content):
            if not isinstance(block, dict) or block.get("type") not in _KNOWN_CONTENT_TYPES:
                content[index] = {"type": "text", "text": json.dumps(block, ensure_ascii=False)}


def _normalize_input_schemas(result: dict[str, Any]) -> str | None:
    """Add `"type": "object"`, which servers omit beside `anyOf`. Return any error message."""
    if isinstance(tools := result.get("tools"), list):
        for tool in tools:
            if not isinstance(tool, dict):
                continue
            schema = tool.get("inputSchema")
            if not isinstance(schema, dict) or schema.setdefault("type", "object") != "object":
                return f"the input schema of {tool.get('name')!r} is missing or not an object"
    return None
