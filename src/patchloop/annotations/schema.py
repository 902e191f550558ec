"""The JSON objects of the annotation protocol. Their snake_case fields are camelCase in JSON."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from patchloop.errors import PatchloopError

type JsonObject = dict[str, Any]
Status = Literal["pending", "acknowledged", "resolved", "dismissed"]
Intent = Literal["fix", "change", "question", "approve"]
Severity = Literal["blocking", "important", "suggestion"]
Role = Literal["human", "agent"]
Text = Annotated[str, Meta(max_length=100_000)]
NonBlankText = Annotated[str, Meta(max_length=100_000, pattern=r"\S")]
ShortText = Annotated[str, Meta(max_length=200)]
UnixMilliseconds = Annotated[int, Meta(ge=0, le=2**53)]

# A lower rank is more urgent. The Agentation toolbar sends no severity for ordinary annotations.
SEVERITY_RANKS: dict[str | None, int] = {"blocking": 0, "important": 1, None: 1, "suggestion": 2}


class Refused(PatchloopError):
    """The annotation server rejected the request. `status` is the HTTP status code."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class WireStruct(Struct, rename="camel", omit_defaults=True):
    """The base class of the protocol's objects."""


class Rect(WireStruct):
    x: float
    y: float
    width: float
    height: float


class Picture(WireStruct):
    url: Annotated[str, Meta(pattern=r"^/pictures/[0-9a-f]{32}\.(png|jpeg|webp)\Z")]
    label: ShortText = ""


class Message(WireStruct):
    role: Role
    content: NonBlankText
    id: ShortText | None = None
    timestamp: UnixMilliseconds | None = None
    question: bool | None = None  # the agent awaits an answer; default: `content` has a `?`
    pictures: Annotated[list[Picture], Meta(max_length=8)] = []


class ChangeSummary(WireStruct):
    """The latest change that hands-free mode applied for an annotation, which Undo reverts."""

    files: list[str]


class Annotation(WireStruct):
    """The known fields. The server stores and returns unknown fields unchanged."""

    comment: Text
    element: Text
    element_path: Text
    x: float
    y: float
    timestamp: UnixMilliseconds
    id: ShortText = ""
    session_id: str | None = None
    url: Text | None = None
    status: Status | None = None
    intent: Intent | None = None
    severity: Severity | None = None
    kind: Literal["feedback", "placement", "rearrange"] | None = None
    bounding_box: Rect | None = None
    element_bounding_boxes: list[Rect] | None = None
    selected_text: Text | None = None
    nearby_text: Text | None = None
    nearby_elements: Text | None = None
    full_path: Text | None = None
    css_classes: Text | None = None
    computed_styles: Text | None = None
    accessibility: Text | None = None
    react_components: Text | None = None
    components: Text | None = None  # the Vue or Svelte component hierarchy
    source_file: Text | None = None
    attributes: dict[str, str] | None = None
    is_fixed: bool | None = None
    is_multi_select: bool | None = None
    viewport: Rect | None = None
    color_scheme: Literal["light", "dark"] | None = None
    frame: JsonObject | None = None
    placement: JsonObject | None = None
    rearrange: JsonObject | None = None
    pictures: Annotated[list[Picture], Meta(max_length=8)] | None = None
    thread: list[Message] | None = None
    author_id: ShortText | None = None
    created_at: str | None = None
    updated_at: str | None = None
    resolved_at: str | None = None
    resolved_by: Role | None = None
    progress: Text | None = None
    change: ChangeSummary | None = None


class SessionRequest(WireStruct):
    url: NonBlankText
    project_id: ShortText | None = None
    reuse: bool = False  # return the page's first session, if one exists


class Session(WireStruct):
    id: str
    url: str
    status: str
    created_at: str
    project_id: str | None = None
    annotations: list[Annotation] = []


class WatchRequest(WireStruct):
    session_id: str | None = None
    batch_window_seconds: Annotated[float, Meta(ge=0)] = 0
    timeout_seconds: Annotated[float, Meta(ge=0)] = 120
    lease_seconds: Annotated[float, Meta(gt=0, le=86_400)] | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 20


class Event(WireStruct):
    type: str
    session_id: str
    payload: JsonObject
    sequence: int
    timestamp: str


def sort_by_priority(annotations: Iterable[Annotation]) -> list[Annotation]:
    """Sort by severity (blocking, important, suggestion), then oldest first."""
    return sorted(
        annotations,
        key=lambda annotation: (SEVERITY_RANKS[annotation.severity], annotation.timestamp),
    )


def validate_as[T](value: object, target_type: type[T]) -> T:
    """Convert decoded JSON to `target_type`, or raise a 400 that names the invalid field."""
    try:
        return msgspec.convert(value, target_type)
    except msgspec.ValidationError as error:
        raise Refused(400, f"{error}.".replace("`$.", "`")) from error
