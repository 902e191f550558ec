"""The HTTP client for an OpenCode server. It never retries a request, and accepts only JSON."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import httpx2

from patchloop.agent.backends.opencode.schemas import JsonObject, format_error_cause
from patchloop.errors import BackendUnavailable, PatchloopError

REQUEST_TIMEOUT = 60.0
EVENT_READ_TIMEOUT = 35.0  # longer than two heartbeat intervals
_CONNECT_TIMEOUT = 10.0
_VERSION_TIMEOUT = 20.0
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


class OpenCodeResponseError(BackendUnavailable):
    """The server responded with an error status or an unusable body."""

    def __init__(self, message: str, status_code: int) -> None:
        super().__init__(message)
        self.status_code = status_code


class OpenCodeClient:
    """`remedy` is appended to the message of each connection error."""

    def __init__(
        self,
        url: str,
        password: str | None,
        username: str = "opencode",
        remedy: str = "Check that `opencode serve` is running at that URL.",
    ) -> None:
        parts = urlsplit(url)
        self.url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
        self.is_unresponsive = False  # whether the last request got no response
        self._remedy = remedy
        password = password or unquote(parts.password or "")
        self._http = httpx2.AsyncClient(
            base_url=self.url,
            auth=(unquote(parts.username or username), password) if password else None,
            trust_env=parts.hostname not in _LOOPBACK_HOSTS,  # Never use a proxy for loopback.
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def fetch_version(self) -> str:
        """Try the routes of 2.x and 1.x. Each version answers the other's with 200 and HTML."""
        for path in ("/api/info", "/global/health"):
            try:
                info = await self.send_request("GET", path, timeout=_VERSION_TIMEOUT)
            except OpenCodeResponseError as error:
                if error.status_code in (401, 403):
                    raise
                problem = str(error)
            else:
                if isinstance(info, dict) and isinstance(info.get("version"), str):
                    return str(info["version"])
                problem = f"{self.url} reports no version, so it is not OpenCode. Check the URL."
        raise BackendUnavailable(problem)

    async def send_request(
        self,
        method: str,
        path: str,
        body: JsonObject | None = None,
        *,
        directory: str | None = None,
        timeout: float | None = REQUEST_TIMEOUT,
        **query: Any,
    ) -> Any:
        """Return the decoded JSON response. Fields of `body` that are None are omitted."""
        with self._translate_transport_errors():
            response = await self._http.request(
                method,
                path,
                json=body and {key: value for key, value in body.items() if value is not None},
                params=query or None,
                headers=_build_directory_header(directory),
                timeout=httpx2.Timeout(REQUEST_TIMEOUT, connect=_CONNECT_TIMEOUT, read=timeout),
            )
        self._validate_response(response, "application/json")
        try:
            return None if response.status_code == 204 else response.json()
        except ValueError as error:
            message = f"{self.url} sent invalid JSON. {self._remedy}"
            raise OpenCodeResponseError(message, response.status_code) from error

    @asynccontextmanager
    async def open_event_stream(
        self, path: str, directory: str
    ) -> AsyncIterator[AsyncIterator[JsonObject]]:
        """Enter after the first event, `server.connected`. The end of the stream is an error."""
        with self._translate_transport_errors():
            async with self._http.sse(
                path,
                headers=_build_directory_header(directory),
                timeout=httpx2.Timeout(_CONNECT_TIMEOUT, read=EVENT_READ_TIMEOUT),
                max_event_size=None,  # An event can contain a whole attachment.
            ) as event_source:
                if not event_source.response.is_success:
                    await event_source.response.aread()
                self._validate_response(event_source.response, "text/event-stream")
                events = _decode_events(event_source)
                await anext(events)
                yield events

    @contextmanager
    def _translate_transport_errors(self) -> Iterator[None]:
        if self._http.is_closed:
            raise BackendUnavailable(
                f"The connection to OpenCode at {self.url} is closed. {self._remedy}"
            )
        try:
            yield
        except httpx2.HTTPError as error:
            self.is_unresponsive = True
            if isinstance(error, httpx2.ConnectError):
                problem = f"Cannot connect to OpenCode at {self.url} ({error})"
            elif isinstance(error, httpx2.TimeoutException):
                problem = f"The request to OpenCode at {self.url} timed out"
            else:
                cause = format_error_cause(error) or "closed by the server"
                problem = f"The connection to OpenCode at {self.url} was lost ({cause})"
            raise BackendUnavailable(f"{problem}. {self._remedy}") from error

    def _validate_response(self, response: httpx2.Response, expected_content_type: str) -> None:
        self.is_unresponsive = False
        status_code = response.status_code
        content_type = response.headers.get("content-type", "no content type")
        route = f"{response.request.method} {response.request.url.path}"
        if status_code in (401, 403):
            raise OpenCodeResponseError(
                f"OpenCode at {self.url} rejected the password (HTTP {status_code}). "
                "Set OPENCODE_API_KEY, or `api_key`, to its OPENCODE_SERVER_PASSWORD.",
                status_code,
            )
        if not response.is_success:
            raise OpenCodeResponseError(
                f"OpenCode at {self.url} responded to {route} with "
                f"{_format_error_response(response)}. See its log.",
                status_code,
            )
        if status_code != 204 and not content_type.startswith(expected_content_type):
            actual_format = "HTML" if "html" in content_type else content_type
            raise OpenCodeResponseError(
                f"{self.url} responded to {route} with {actual_format} instead of JSON. "
                "Check that the URL points directly to OpenCode 1.x or 2.x.",
                status_code,
            )


@contextmanager
def translate_status(status_code: int, replacement: PatchloopError | None) -> Iterator[None]:
    """Raise `replacement` for a response with `status_code`, or ignore that response if None."""
    try:
        yield
    except OpenCodeResponseError as error:
        if error.status_code != status_code:
            raise
        if replacement:
            raise replacement from error


async def _decode_events(event_source: httpx2.EventSource) -> AsyncIterator[JsonObject]:
    async for event in event_source:
        if not event.data:
            continue
        try:
            yield json.loads(event.data)
        except ValueError as error:
            raise httpx2.ReadError("an event is not valid JSON") from error
    raise httpx2.ReadError("the event stream ended")


def _build_directory_header(directory: str | None) -> dict[str, str]:
    return {"x-opencode-directory": quote(directory)} if directory else {}


def _format_error_response(response: httpx2.Response) -> str:
    try:
        body = response.json()
        message = body.get("message") or body["data"].get("message") or json.dumps(body)
    except ValueError, AttributeError, KeyError:
        message = response.reason_phrase
    return format_error_cause(message, response.status_code)
