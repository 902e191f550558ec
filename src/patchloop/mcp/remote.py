"""The SDK's streamable HTTP and SSE transports, with the user's headers and a size limit."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from patchloop.mcp.server import MAX_MESSAGE_BYTES, MESSAGE_TOO_LARGE, McpServer


class RemoteTransport:
    def __init__(self, server: McpServer, auth: httpx2.Auth | None, *, use_sse: bool) -> None:
        self.last_status_code: int | None = None
        self.is_unreachable = False  # whether the last request failed to connect
        self._server = server
        self._auth = auth
        self._use_sse = use_sse
        self._event_stream: _SizeLimitedStream | None = None

    @asynccontextmanager
    async def open_streams(self) -> AsyncIterator[tuple[Any, Any]]:
        url = self._server.url or ""
        # `_SizeLimitedStream` limits each line. This limits an event that has many lines.
        max_event_size = 2 * MAX_MESSAGE_BYTES
        if self._use_sse:
            async with sse_client(
                url,
                httpx_client_factory=self._create_http_client,
                max_sse_event_size=max_event_size,
            ) as streams:
                yield streams
            return
        async with (
            self._create_http_client() as http_client,
            streamable_http_client(
                url,
                http_client=http_client,
                max_sse_event_size=max_event_size,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def format_diagnostics(self) -> str:
        """Return the likely cause of a failure, as a suffix for an error message."""
        if self._event_stream and self._event_stream.limit_exceeded:
            return f" That is because {MESSAGE_TOO_LARGE}."
        if self.last_status_code is None:
            return " Check its `url`, and that it is running."
        if self.last_status_code < 400:
            return ""
        hint = "`headers`" if self.last_status_code in (401, 403) else "`url` and the server's log"
        return f" It responded with HTTP {self.last_status_code}: check its {hint}."

    def _create_http_client(self, *_: object, **__: object) -> httpx2.AsyncClient:
        return _ReachabilityTrackingClient(
            self,
            # Disable compression, so that the size limit also bounds the decoded message.
            headers={"Accept-Encoding": "identity", **self._server.headers},
            auth=self._auth,
            # Each MCP request has its own timeout, and an event stream may be idle for hours.
            timeout=httpx2.Timeout(self._server.connect_timeout, read=None),
            event_hooks={"response": [self._handle_response]},
        )

    async def _handle_response(self, response: httpx2.Response) -> None:
        # Streamable HTTP servers may reject GET and DELETE, so only a POST's status is relevant.
        if self._use_sse or response.request.method == "POST":
            self.last_status_code = response.status_code
        response.stream = _SizeLimitedStream(response)
        if self._use_sse and response.request.method == "GET":
            self._event_stream = response.stream


class _ReachabilityTrackingClient(httpx2.AsyncClient):
    def __init__(self, owner: RemoteTransport, **options: Any) -> None:
        super().__init__(**options)
        self._owner = owner

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        try:
            response = await super().send(request, **options)
        except httpx2.ConnectError, httpx2.ConnectTimeout:
            self._owner.is_unreachable = True
            raise
        self._owner.is_unreachable = False
        return response


class _SizeLimitedStream(httpx2.AsyncByteStream):
    """Limits a response body, or each line of an event stream, to `MAX_MESSAGE_BYTES`."""

    def __init__(self, response: httpx2.Response) -> None:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        self.limit_exceeded = False
        self._stream = response.stream
        self._is_sse = "text/event-stream" in response.headers.get("content-type", "").lower()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        byte_count = 0
        async for chunk in self._stream:
            byte_count += len(chunk)
            if byte_count > MAX_MESSAGE_BYTES:
                self.limit_exceeded = True
                raise (httpx2.SSEError if self._is_sse else httpx2.ReadError)(MESSAGE_TOO_LARGE)
            if self._is_sse and (newline_index := chunk.rfind(b"\n")) >= 0:
                byte_count = len(chunk) - newline_index
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
