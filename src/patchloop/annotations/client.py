"""A typed client for the annotation server."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

import msgspec

from patchloop.annotations.origins import is_trusted
from patchloop.annotations.schema import (
    Annotation,
    Event,
    JsonObject,
    Refused,
    Role,
    Session,
    WatchRequest,
)
from patchloop.errors import Interruption, PatchloopError
from patchloop.settings import Settings

if TYPE_CHECKING:
    from httpx2 import AsyncBaseTransport, Response


class ServerDown(Interruption):
    """The annotation server does not respond."""


class Client:
    """The MCP tools as methods. Without `url`, the URL and the token come from the settings.

    `project` selects the sessions with that project id or `host:port`. If a connection is
    refused, `revive` is called to start the server, and the request is retried once.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        project: str | None = None,
        transport: AsyncBaseTransport | None = None,
        revive: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        import httpx2  # imported lazily, because the server imports this package without using it

        if url is None:
            settings = Settings.load()
            url, token = settings.server_url, token or settings.server_token
        if not url.startswith(("http://", "https://")):
            raise PatchloopError(f"`{url}` is not an HTTP URL. Example: http://127.0.0.1:4747.")
        self.url = url.rstrip("/")
        self._revive = revive
        self._http = httpx2.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            params={"project": project} if project else {},
            timeout=httpx2.Timeout(30, read=400),  # longer than the longest watch
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            transport=transport,
            trust_env=not is_trusted(url),  # an HTTP proxy cannot reach a loopback address
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def status(self) -> JsonObject:
        return dict(await self.call("GET", "status"))

    async def create_session(self, url: str, project_id: str | None = None) -> Session:
        body = {"url": url, "projectId": project_id}
        return msgspec.convert(await self.call("POST", "sessions", body=body), Session)

    async def list_sessions(self) -> list[Session]:
        return msgspec.convert(await self.call("GET", "sessions"), list[Session])

    async def get_session(self, session_id: str) -> Session:
        return msgspec.convert(await self.call("GET", "sessions", session_id), Session)

    async def get_pending(self, session_id: str) -> list[Annotation]:
        return _convert_annotations(await self.call("GET", "sessions", session_id, "pending"))

    async def get_all_pending(self) -> list[Annotation]:
        return _convert_annotations(await self.call("GET", "pending"))

    async def create(self, session_id: str, annotation: Annotation) -> Annotation:
        result = await self.call("POST", "sessions", session_id, "annotations", body=annotation)
        return msgspec.convert(result, Annotation)

    async def get(self, annotation_id: str) -> Annotation:
        return msgspec.convert(await self.call("GET", "annotations", annotation_id), Annotation)

    async def delete(self, annotation_id: str) -> None:
        await self.call("DELETE", "annotations", annotation_id)

    async def acknowledge(self, annotation_id: str) -> Annotation:
        """Mark the annotation as in progress, or renew its lease."""
        return await self._post_action(annotation_id, "acknowledge")

    async def resolve(self, annotation_id: str, summary: str | None = None) -> Annotation:
        return await self._post_action(annotation_id, "resolve", summary=summary)

    async def dismiss(self, annotation_id: str, reason: str) -> Annotation:
        return await self._post_action(annotation_id, "dismiss", reason=reason)

    async def reply(self, annotation_id: str, message: str, *, role: Role = "agent") -> Annotation:
        return await self._post_action(annotation_id, "thread", role=role, content=message)

    async def undo(self, annotation_id: str) -> Annotation:
        """Revert the latest change that hands-free mode applied for the annotation."""
        return await self._post_action(annotation_id, "undo")

    async def watch(
        self,
        session_id: str | None = None,
        *,
        batch_window_seconds: float = 0,
        timeout_seconds: float = 120,
        lease_seconds: float | None = None,
    ) -> list[Annotation]:
        """Wait for annotations and lease them, most urgent first. Return `[]` on a timeout."""
        request = WatchRequest(session_id, batch_window_seconds, timeout_seconds, lease_seconds)
        return _convert_annotations(await self.call("POST", "watch", body=request))

    async def events(
        self, session_id: str | None = None, *, after: int | None = None
    ) -> AsyncIterator[Event]:
        """Yield new events, or those after the sequence number `after`, until the server stops."""
        import httpx2

        segments = ["events"] if session_id is None else ["sessions", session_id, "events"]
        path = _build_path(*segments)
        headers = {} if after is None else {"Last-Event-ID": str(after)}
        try:
            # An `action.requested` event holds all pending annotations, so it has no size limit.
            async with self._http.sse(path, headers=headers, max_event_size=None) as source:
                if source.response.is_error:
                    await source.response.aread()
                    self._decode_response(source.response)
                async for event in source:
                    yield msgspec.json.decode(event.data, type=Event)
        except httpx2.TransportError as error:
            raise self._build_server_down_error() from error

    async def call(self, method: str, *path: str, body: object = None, **query: int) -> Any:
        """Call any route and return its decoded JSON, including unknown fields."""
        import httpx2

        request = self._http.build_request(
            method,
            _build_path(*path),
            content=None if body is None else msgspec.json.encode(body),
            headers={"Content-Type": "application/json"},
            params=query,
        )
        try:
            try:
                return self._decode_response(await self._http.send(request))
            except httpx2.ConnectError:
                if not self._revive:
                    raise
                await asyncio.shield(self._revive())
                return self._decode_response(await self._http.send(request))
        except httpx2.TransportError as error:
            raise self._build_server_down_error() from error

    async def _post_action(self, annotation_id: str, action: str, **body: object) -> Annotation:
        result = await self.call("POST", "annotations", annotation_id, action, body=body)
        return msgspec.convert(result, Annotation)

    def _decode_response(self, response: Response) -> Any:
        try:
            value = msgspec.json.decode(response.content)
            if response.is_success:
                return value
            raise Refused(response.status_code, str(value["error"]))
        except (msgspec.DecodeError, KeyError, TypeError) as error:
            remedy = "Stop the process that uses the port, or set PATCHLOOP_SERVER_URL."
            raise PatchloopError(f"{self.url} is not an annotation server. {remedy}") from error

    def _build_server_down_error(self) -> ServerDown:
        return ServerDown(f"No server responds at {self.url}. Start `patchloop serve`.")


def _build_path(*segments: str) -> str:
    """Quote each segment. Reject an id that cannot be represented as one path segment."""
    for segment in segments:
        if not segment.strip(".") or "/" in segment or len(segment) > 200:
            raise Refused(404, f"No session or note has the id {segment[:80]!r}.")
    return "".join(f"/{quote(segment, safe='')}" for segment in segments)


def _convert_annotations(result: JsonObject) -> list[Annotation]:
    return msgspec.convert(result["annotations"], list[Annotation])
