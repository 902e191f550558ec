"""JSON responses, including errors and streamed lists of annotations."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from msgspec.json import encode
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute

from patchloop.annotations.schema import JsonObject, Refused


class MsgspecResponse(Response):
    """Encodes structs, and includes the stored JSON in a `msgspec.Raw` without parsing it."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


def build_error_response(error: Refused, headers: Mapping[str, str] | None = None) -> Response:
    return MsgspecResponse({"error": str(error)}, error.status, headers)


def build_listing_response(fields: JsonObject, pages: Iterable[list[bytes]]) -> Response:
    """Stream `{**fields, "annotations": [...]}`, holding one page in memory at a time."""

    # Neither msgspec nor `json` encodes an array from an iterator.
    async def generate_chunks() -> AsyncIterator[bytes]:
        members = b"".join(
            b"%b:%b," % (encode(key), encode(value)) for key, value in fields.items()
        )
        yield b'{%b"annotations":[' % members
        for index, page in enumerate(filter(None, pages)):
            yield (b"," if index else b"") + b",".join(page)
            await asyncio.sleep(0)  # let other requests run
        yield b"]}"

    return StreamingResponse(
        generate_chunks(), headers={"Cache-Control": "no-cache"}, media_type="application/json"
    )


def create_app_with_json_errors(routes: Iterable[BaseRoute]) -> Starlette:
    """Errors are `{"error": text}`. As in the Agentation protocol, a wrong method is a 404."""
    app = Starlette(
        routes=list(routes),
        exception_handlers={
            Refused: _handle_refusal,
            ClientDisconnect: _handle_disconnect,
            404: _handle_unknown_route,
            405: _handle_unknown_route,
        },
    )
    app.router.redirect_slashes = False
    return app


async def _handle_refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, Refused)
    return build_error_response(error)


async def _handle_disconnect(request: Request, error: Exception) -> Response:
    return build_error_response(Refused(400, "The connection closed before the body was complete."))


async def _handle_unknown_route(request: Request, error: Exception) -> Response:
    message = f"No route matches {request.method} {request.scope['path'][:200]!r}."
    return build_error_response(Refused(404, message))
