"""The routes of the Agentation protocol, and patchloop's additions to them."""

import asyncio
import time

from msgspec import Raw
from msgspec.json import decode, encode
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Scope

from patchloop.annotations.http.event_stream import build_event_stream_response
from patchloop.annotations.http.requests import (
    get_media_type,
    get_query_integer,
    get_session_filter,
    parse_non_negative_integer,
    read_body,
    read_json_as,
    read_json_object,
    wait_for_disconnect,
)
from patchloop.annotations.http.responses import (
    MsgspecResponse,
    build_listing_response,
    create_app_with_json_errors,
)
from patchloop.annotations.schema import (
    Message,
    NonBlankText,
    Refused,
    SessionRequest,
    Text,
    WatchRequest,
    WireStruct,
)
from patchloop.annotations.store.annotation_store import AnnotationStore, SessionFilter
from patchloop.annotations.store.changes import undo_latest_change
from patchloop.annotations.store.database import EventRecord, format_timestamp
from patchloop.annotations.store.lifecycle import AnnotationUpdate, build_closing_update
from patchloop.annotations.store.pictures import MAX_PICTURE_BYTES, read_picture, save_picture
from patchloop.annotations.store.subscriptions import watch_annotations
from patchloop.annotations.toolbar import build_gzipped_toolbar_script, build_toolbar_script

# Agentation's layout mode sends the whole annotation, so PATCH ignores the other fields.
_EDITABLE_FIELDS = {
    "attributes",
    "comment",
    "frame",
    "intent",
    "placement",
    "rearrange",
    "resolvedBy",
    "severity",
    "sourceFile",
    "status",
    "thread",
    "x",
    "y",
}


class _ResolveRequest(WireStruct):
    summary: Text | None = None


class _DismissRequest(WireStruct):
    reason: NonBlankText


class _ActionRequest(WireStruct):
    output: NonBlankText


class AnnotationApi:
    """`app` serves the routes. It has no access control; `patchloop.web` adds that."""

    def __init__(self, store: AnnotationStore, url: str, mode: str) -> None:
        self.store = store
        self.url = url
        self._mode = mode
        self._start_time = time.monotonic()
        endpoints = [
            ("GET", "/health", self._get_health),
            ("GET", "/status", self._get_status),
            ("GET", "/toolbar.js", self._get_toolbar_script),
            ("GET", "/sessions", self._list_sessions),
            ("POST", "/sessions", self._open_session),
            ("GET", "/sessions/{session_id}", self._get_session),
            ("POST", "/sessions/{session_id}/annotations", self._create_annotation),
            ("GET", "/sessions/{session_id}/pending", self._list_pending),
            ("GET", "/sessions/{session_id}/events", self._stream_events),
            ("POST", "/sessions/{session_id}/action", self._publish_action),
            ("GET", "/pending", self._list_pending),
            ("GET", "/events", self._stream_events),
            ("POST", "/watch", self._watch_annotations),
            ("GET", "/annotations/{annotation_id}", self._get_annotation),
            ("PATCH", "/annotations/{annotation_id}", self._edit_annotation),
            ("DELETE", "/annotations/{annotation_id}", self._delete_annotation),
            ("POST", "/annotations/{annotation_id}/thread", self._add_message),
            ("POST", "/annotations/{annotation_id}/acknowledge", self._acknowledge_annotation),
            ("POST", "/annotations/{annotation_id}/resolve", self._resolve_annotation),
            ("POST", "/annotations/{annotation_id}/dismiss", self._dismiss_annotation),
            ("POST", "/annotations/{annotation_id}/undo", self._undo_change),
            ("POST", "/pictures", self._upload_picture),
            ("GET", "/pictures/{filename}", self._get_picture),
        ]
        self.app = create_app_with_json_errors(
            Route(path, endpoint, methods=[method]) for method, path, endpoint in endpoints
        )

    def matches_path(self, scope: Scope) -> bool:
        """Return whether a route has the request's path, with any method."""
        return any(route.matches(scope)[0] != Match.NONE for route in self.app.routes)

    async def _get_health(self, request: Request) -> Response:
        return MsgspecResponse({"status": "ok", "mode": "local"})

    async def _get_status(self, request: Request) -> Response:
        listeners = list(self.store.listeners)
        return MsgspecResponse(
            {
                "mode": "local",
                "uptime": round(time.monotonic() - self._start_time, 3),
                "webhooksConfigured": False,
                "webhookCount": 0,
                "activeListeners": len(listeners),
                "agentListeners": sum(listener.is_agent for listener in listeners),
                "agentMode": self._mode,
                "folder": self.store.project_directory,
                "storeFolder": str(self.store.directory),
            }
        )

    async def _get_toolbar_script(self, request: Request) -> Response:
        # With a stale copy, the toolbar still works on a page reloaded during server downtime.
        headers = {"Cache-Control": "private, max-age=0, stale-while-revalidate=604800"}
        script = build_toolbar_script()
        if "gzip" in request.headers.get("accept-encoding", ""):
            script = build_gzipped_toolbar_script()
            headers["Content-Encoding"] = "gzip"
        return Response(script, headers=headers, media_type="text/javascript")

    async def _list_sessions(self, request: Request) -> Response:
        limit = get_query_integer(request, "limit")
        sessions = await self.store.list_sessions(get_session_filter(request), limit)
        return MsgspecResponse([Raw(session) for session in sessions])

    async def _open_session(self, request: Request) -> Response:
        session = await self.store.open_session(await read_json_as(request, SessionRequest))
        return MsgspecResponse(Raw(session), 201)

    async def _get_session(self, request: Request) -> Response:
        session_id = request.path_params["session_id"]
        session = decode(self.store.get_session(session_id))
        versions = await self.store.list_versions(
            SessionFilter(session_id), pending_only=False, order="timestamp"
        )
        if (limit := get_query_integer(request, "limit")) is not None:
            session["total"] = len(versions)
            versions = versions[-limit:] if limit else []
        return build_listing_response(session, self.store.read_annotation_pages(versions))

    async def _create_annotation(self, request: Request) -> Response:
        fields = await read_json_object(request)
        annotation = await self.store.create_annotation(request.path_params["session_id"], fields)
        return MsgspecResponse(Raw(annotation), 201)

    async def _list_pending(self, request: Request) -> Response:
        limit, offset = get_query_integer(request, "limit"), get_query_integer(request, "offset")
        all_versions = await self.store.list_versions(
            get_session_filter(request),
            pending_only=True,
            order="creation" if limit is None else "priority",
        )
        versions = all_versions[offset:][:limit]
        counts = {"count": len(versions)}
        if limit is not None:
            counts["total"] = len(all_versions)
        return build_listing_response(counts, self.store.read_annotation_pages(versions))

    async def _stream_events(self, request: Request) -> Response:
        session_filter = get_session_filter(request)
        if session_filter.session_id:
            self.store.get_session(session_filter.session_id)
        last_event_id = request.headers.get("last-event-id")
        return build_event_stream_response(
            self.store,
            session_filter,
            is_agent=request.query_params.get("agent") == "true",
            last_event_id=parse_non_negative_integer("Last-Event-ID", last_event_id),
        )

    async def _watch_annotations(self, request: Request) -> Response:
        watch_request = await read_json_as(request, WatchRequest)
        project = get_session_filter(request).project
        watch = asyncio.create_task(watch_annotations(self.store, watch_request, project))
        # A client that has disconnected must not claim annotations.
        disconnect = asyncio.create_task(wait_for_disconnect(request))
        try:
            await asyncio.wait([watch, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            disconnect.cancel()
        if not watch.done():
            raise ClientDisconnect
        annotations = [Raw(body) for body in watch.result()]
        return MsgspecResponse(
            {"timeout": not annotations, "count": len(annotations), "annotations": annotations}
        )

    async def _publish_action(self, request: Request) -> Response:
        session_id = request.path_params["session_id"]
        self.store.get_session(session_id)
        action = await read_json_as(request, _ActionRequest)
        annotations = await self.store.list_annotations(
            SessionFilter(session_id), pending_only=True
        )
        timestamp = format_timestamp(time.time())
        payload = {
            "sessionId": session_id,
            "timestamp": timestamp,
            "annotations": [Raw(body) for body in annotations],
            "output": action.output,
        }
        event = EventRecord(0, "action.requested", session_id, timestamp, encode(payload))
        self.store.listeners.publish_events([event])
        listeners = self.store.listeners.find_listeners(session_id)
        agent_count = sum(listener.is_agent for listener in listeners)
        return MsgspecResponse(
            {
                "success": True,
                "annotationCount": len(annotations),
                "delivered": {"sseListeners": agent_count, "webhooks": 0, "total": agent_count},
            }
        )

    async def _get_annotation(self, request: Request) -> Response:
        return MsgspecResponse(Raw(self.store.get_annotation(request.path_params["annotation_id"])))

    async def _edit_annotation(self, request: Request) -> Response:
        body = await read_json_object(request)
        fields = {key: value for key, value in body.items() if key in _EDITABLE_FIELDS}
        return await self._update_annotation(request, AnnotationUpdate(fields))

    async def _delete_annotation(self, request: Request) -> Response:
        annotation_id = request.path_params["annotation_id"]
        await self.store.delete_annotation(annotation_id)
        return MsgspecResponse({"deleted": True, "annotationId": annotation_id})

    async def _add_message(self, request: Request) -> Response:
        update = AnnotationUpdate(message=await read_json_as(request, Message))
        return await self._update_annotation(request, update, status_code=201)

    async def _acknowledge_annotation(self, request: Request) -> Response:
        await read_json_object(request)  # only to reject an invalid body
        return await self._update_annotation(request, AnnotationUpdate({"status": "acknowledged"}))

    async def _resolve_annotation(self, request: Request) -> Response:
        summary = (await read_json_as(request, _ResolveRequest)).summary
        return await self._update_annotation(request, build_closing_update("resolved", summary))

    async def _dismiss_annotation(self, request: Request) -> Response:
        reason = (await read_json_as(request, _DismissRequest)).reason
        return await self._update_annotation(request, build_closing_update("dismissed", reason))

    async def _undo_change(self, request: Request) -> Response:
        await read_json_object(request)  # only to reject an invalid body
        annotation = await undo_latest_change(self.store, request.path_params["annotation_id"])
        return MsgspecResponse(Raw(annotation))

    async def _upload_picture(self, request: Request) -> Response:
        if not get_media_type(request).startswith("image/"):
            raise Refused(415, "`Content-Type` must be image/png, image/jpeg or image/webp.")
        data = await read_body(request, MAX_PICTURE_BYTES)
        picture = await asyncio.to_thread(save_picture, self.store.directory, data)
        return MsgspecResponse(picture, 201)

    async def _get_picture(self, request: Request) -> Response:
        filename = request.path_params["filename"]
        headers = {
            "Cache-Control": "private, max-age=31536000, immutable",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Vary": "Origin",
        }
        data = read_picture(self.store.directory, filename)
        return Response(data, headers=headers, media_type=f"image/{filename.partition('.')[2]}")

    async def _update_annotation(
        self, request: Request, update: AnnotationUpdate, status_code: int = 200
    ) -> Response:
        annotation_id = request.path_params["annotation_id"]
        annotation = await self.store.update_annotation(annotation_id, update)
        return MsgspecResponse(Raw(annotation), status_code)
