"""The nine `agentation_*` MCP tools.

The Agentation protocol fixes their names, arguments and result keys. Their docstrings are the
descriptions that a model reads.
"""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

from pydantic import Field

from patchloop.annotations.client import Client
from patchloop.annotations.schema import JsonObject, WatchRequest
from patchloop.errors import PatchloopError

MAX_LISTED_ITEMS = 100
MAX_FIELD_CHARS = 8000
# The protocol has these keys in every listed annotation, with null if they are unset.
_NULLABLE_FIELDS = ("url", "intent", "severity", "nearbyText", "reactComponents", "selectedText")

SessionId = Annotated[str, Field(description="A session's id: one page in one browser")]
AnnotationId = Annotated[str, Field(description="A note's id")]


class AnnotationTools:
    """With `required_project`, the tools reject a server that runs for another project."""

    def __init__(self, client: Client, required_project: Path | None = None) -> None:
        self._client = client
        self._required_project = required_project

    def list_tools(self) -> list[Callable[..., Awaitable[JsonObject]]]:
        return [
            getattr(self, name) for name in vars(AnnotationTools) if name.startswith("agentation_")
        ]

    async def agentation_list_sessions(self) -> JsonObject:
        """List the pages on which a toolbar has been opened, the newest first."""
        await self._check_project()
        sessions = await self._client.call("GET", "sessions")
        return {"sessions": sessions[:MAX_LISTED_ITEMS], "total": len(sessions)}

    async def agentation_get_session(self, sessionId: SessionId) -> JsonObject:
        """Read one page's notes, whatever their status, with their threads."""
        return dict(await self._client.call("GET", "sessions", sessionId, limit=MAX_LISTED_ITEMS))

    async def agentation_get_pending(self, sessionId: SessionId) -> JsonObject:
        """List one page's notes that wait for an agent, the most urgent first."""
        path = ("sessions", sessionId, "pending")
        listing = await self._client.call("GET", *path, limit=MAX_LISTED_ITEMS)
        return await self._format_listing(listing)

    async def agentation_get_all_pending(self) -> JsonObject:
        """List the notes of all pages that wait for an agent, the most urgent first."""
        await self._check_project()
        listing = await self._client.call("GET", "pending", limit=MAX_LISTED_ITEMS)
        return await self._format_listing(listing)

    async def agentation_acknowledge(self, annotationId: AnnotationId) -> JsonObject:
        """Show the person that you are working on a note. A note that you then leave alone for
        some minutes is pending again: call this once more to keep it."""
        await self._client.acknowledge(annotationId)
        return {"acknowledged": True, "annotationId": annotationId}

    async def agentation_resolve(
        self,
        annotationId: AnnotationId,
        summary: Annotated[str, Field(description="What you changed, for the person")] = "",
    ) -> JsonObject:
        """Close a note once you have made and checked the change."""
        await self._client.resolve(annotationId, summary)
        result: JsonObject = {"resolved": True, "annotationId": annotationId}
        if summary:
            result["summary"] = summary
        return result

    async def agentation_dismiss(
        self,
        annotationId: AnnotationId,
        reason: Annotated[str, Field(description="Why not, for the person")],
    ) -> JsonObject:
        """Close a note without acting on it."""
        await self._client.dismiss(annotationId, reason)
        return {"dismissed": True, "annotationId": annotationId, "reason": reason}

    async def agentation_reply(
        self,
        annotationId: AnnotationId,
        message: Annotated[str, Field(description="Plain text", min_length=1)],
    ) -> JsonObject:
        """Write in a note's thread. After a message with a question mark the note waits for the
        person; their answer brings it back to agentation_watch_annotations."""
        await self._client.reply(annotationId, message)
        return {"replied": True, "annotationId": annotationId, "message": message}

    async def agentation_watch_annotations(
        self,
        sessionId: Annotated[str, Field(description="Watch only this session")] = "",
        batchWindowSeconds: Annotated[
            float, Field(description="Wait this long for more after the first (up to 60)", ge=0)
        ] = 0,
        timeoutSeconds: Annotated[
            float, Field(description="Give up after this long (up to 300)", ge=0)
        ] = 120,
    ) -> JsonObject:
        """Wait for new notes and for answers. What you get, no other watcher gets. Acknowledge
        each note, then resolve it, dismiss it or ask; then watch again."""
        await self._check_project()
        request = WatchRequest(sessionId or None, batchWindowSeconds, timeoutSeconds)
        batch = await self._client.call("POST", "watch", body=request)
        session_ids = dict.fromkeys(annotation["sessionId"] for annotation in batch["annotations"])
        return await self._format_listing({**batch, "sessions": list(session_ids)})

    async def _check_project(self) -> None:
        if not self._required_project:
            return
        server_project = (await self._client.status()).get("folder")
        if server_project and Path(server_project) != self._required_project:
            raise PatchloopError(
                f"The server at {self._client.url} has the notes of {server_project}. "
                "Give this project its own with `patchloop connect --port 4748`, "
                "or name that port to share it."
            )

    async def _format_listing(self, listing: JsonObject) -> JsonObject:
        """Explain an empty listing. Otherwise add each picture's path and truncate long fields."""
        annotations = listing["annotations"]
        if not annotations:
            return listing | {"message": await self._explain_empty_listing()}
        pictures = [
            picture
            for annotation in annotations
            for owner in (annotation, *(annotation.get("thread") or ()))
            for picture in owner.get("pictures") or ()
        ]
        if pictures:
            store_directory = (await self._client.status())["storeFolder"]
            for picture in pictures:
                picture["file"] = store_directory + picture["url"]
        return listing | {"annotations": list(map(_format_annotation, annotations))}

    async def _explain_empty_listing(self) -> str:
        if await self._client.call("GET", "sessions", limit=1):
            return "No note is waiting."
        script_tag = f'<script src="{self._client.url}/toolbar.js"></script>'
        return f"No toolbar has connected. Add {script_tag}."


def _format_annotation(annotation: JsonObject) -> JsonObject:
    fields = {**dict.fromkeys(_NULLABLE_FIELDS), "kind": "feedback", "thread": [], **annotation}
    for name, value in fields.items():
        if name not in ("comment", "thread") and len(str(value)) > MAX_FIELD_CHARS:
            fields[name] = f"{str(value)[:MAX_FIELD_CHARS]}…"
    return fields
