"""Read and validate the parts of a request."""

import json
import re

import msgspec
from starlette.requests import Request

from patchloop.annotations.schema import JsonObject, Refused, validate_as
from patchloop.annotations.store.annotation_store import SessionFilter
from patchloop.text import encode_text

MAX_JSON_BYTES = 2**20
MAX_JSON_DEPTH = 32


def get_media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def get_session_filter(request: Request) -> SessionFilter:
    project = request.query_params.get("project") or request.query_params.get("domain")
    return SessionFilter(request.path_params.get("session_id"), project or None)


def get_query_integer(request: Request, name: str) -> int | None:
    return parse_non_negative_integer(name, request.query_params.get(name))


def parse_non_negative_integer(name: str, text: str | None) -> int | None:
    if text and not re.fullmatch(r"[0-9]{1,18}", text):
        raise Refused(400, f"`{name}` must be a non-negative integer.")
    return int(text) if text else None


async def read_body(request: Request, max_bytes: int) -> bytes:
    # Starlette's `max_body_size` responds in plain text, but the protocol's errors are JSON.
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise Refused(413, f"The request body exceeds {max_bytes:,} bytes.")
    return bytes(body)


async def read_json_object(request: Request) -> JsonObject:
    """An empty body counts as an empty object."""
    body = await read_body(request, MAX_JSON_BYTES)
    if not body:
        return {}
    if get_media_type(request) != "application/json":
        raise Refused(415, "`Content-Type` must be application/json.")
    return _parse_json_object(body)


async def read_json_as[T](request: Request, target_type: type[T]) -> T:
    return validate_as(await read_json_object(request), target_type)


async def wait_for_disconnect(request: Request) -> None:
    """Call this only after the body has been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _parse_json_object(body: bytes) -> JsonObject:
    depth_error = Refused(400, f"The request body is nested deeper than {MAX_JSON_DEPTH} levels.")
    try:
        # A toolbar that truncates text can split a surrogate pair. msgspec rejects the escaped
        # half, so `json` unescapes it first, and `encode_text` replaces it.
        unescaped = json.dumps(json.loads(body.decode().removeprefix("\ufeff")), ensure_ascii=False)
        value = msgspec.json.decode(encode_text(unescaped))
    except RecursionError as error:
        raise depth_error from error
    except (ValueError, msgspec.DecodeError) as error:
        raise Refused(400, f"The request body is not valid UTF-8 JSON: {error}.") from error
    if _exceeds_depth(value, MAX_JSON_DEPTH):
        raise depth_error
    if not isinstance(value, dict):
        raise Refused(400, "The request body must be a JSON object.")
    return value


def _exceeds_depth(value: object, max_depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return max_depth == 0 or any(_exceeds_depth(child, max_depth - 1) for child in children)
