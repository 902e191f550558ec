"""Version-independent types for OpenCode's sessions, messages and events."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from patchloop.agent.prompt import File
from patchloop.events import Usage

type JsonObject = dict[str, Any]

# What the parsers raise for JSON of an unexpected structure.
SCHEMA_ERRORS = (KeyError, TypeError, AttributeError, ValueError)


class PermissionRule(NamedTuple):
    """Uses the permission names of 1.x. The last matching rule wins."""

    permission: str
    pattern: str
    effect: str


@dataclass(frozen=True)
class AgentDefinition:
    """One of OpenCode's named agents, such as `build` or `plan`."""

    name: str
    is_primary: bool
    rules: Sequence[PermissionRule]


@dataclass(frozen=True, kw_only=True)
class ServerSession:
    """A session as the server stores it. `usage` excludes its child sessions."""

    id: str
    parent_id: str | None
    title: str
    directory: str
    updated_at: float
    model: str | None
    agent_name: str | None
    usage: Usage
    metadata: JsonObject
    rules: Sequence[PermissionRule]


@dataclass(frozen=True)
class OutputDelta:
    session_id: str
    message_id: str
    text: str
    kind: Literal["text", "reasoning", "arguments"]


@dataclass(frozen=True)
class ToolCallState:
    """`id` is unique only within a message: some models reuse it in later messages."""

    session_id: str
    message_id: str
    id: str
    name: str
    input: JsonObject
    output: str | None = None  # None while the call is running
    failed: bool = False


@dataclass(frozen=True)
class StepFinished:
    """A model call has finished."""

    session_id: str
    message_id: str
    model: str | None
    usage: Usage
    has_next_step: bool = False


@dataclass(frozen=True)
class PermissionRequest:
    session_id: str
    message_id: str
    call_id: str
    id: str


@dataclass(frozen=True)
class ChildSessionCreated:
    session_id: str  # of the parent
    child_id: str


@dataclass(frozen=True)
class RetryScheduled:
    session_id: str
    attempt: int
    cause: str
    retry_at: float  # Unix time on the server's clock


@dataclass(frozen=True)
class SessionErrorReported:
    """An error that does not necessarily end the turn."""

    session_id: str
    cause: str


@dataclass(frozen=True)
class SessionIdle:
    session_id: str


type ServerEvent = (
    OutputDelta
    | ToolCallState
    | StepFinished
    | PermissionRequest
    | ChildSessionCreated
    | RetryScheduled
    | SessionErrorReported
    | SessionIdle
)


@dataclass(frozen=True)
class SessionMessage:
    id: str
    role: Literal["user", "assistant", "other"]
    text: str = ""
    tool_calls: Sequence[ToolCallState] = ()
    step: StepFinished | None = None
    finish_reason: str | None = None
    error: str | None = None
    is_aborted: bool = False
    ends_turn: bool = False


@dataclass(frozen=True, kw_only=True)
class PromptRequest:
    text: str
    media: Sequence[File] = ()
    model: str | None
    agent_name: str
    system_prompt: str | None


class McpConnectionState(NamedTuple):
    status: str  # such as "pending", "connected", "failed" or "disabled"
    error: str | None = None


def parse_session(
    session: JsonObject, directory: str, rules: Sequence[PermissionRule]
) -> ServerSession:
    return ServerSession(
        id=session["id"],
        parent_id=session.get("parentID"),
        title=session.get("title") or "",
        directory=directory,
        updated_at=session["time"]["updated"] / 1000,
        model=parse_model_name(session.get("model")),
        agent_name=session.get("agent"),
        usage=parse_usage(session),
        metadata=session.get("metadata") or {},
        rules=rules,
    )


def parse_usage(data: JsonObject) -> Usage:
    """OpenCode's `input` excludes cached tokens, and its `output` excludes reasoning tokens."""
    tokens = data.get("tokens") or {}
    cache = tokens.get("cache") or {}
    cache_read_tokens, cache_write_tokens = int(cache.get("read", 0)), int(cache.get("write", 0))
    return Usage(
        input_tokens=int(tokens.get("input", 0)) + cache_read_tokens + cache_write_tokens,
        output_tokens=int(tokens.get("output", 0) + tokens.get("reasoning", 0)),
        cache_read_tokens=cache_read_tokens,
        cache_write_tokens=cache_write_tokens,
        priced_usd=float(data.get("cost") or 0),
    )


def parse_model_name(model: JsonObject | None) -> str | None:
    return f"{model['providerID']}/{model.get('modelID') or model['id']}" if model else None


def parse_mcp_state(state: JsonObject) -> McpConnectionState:
    return McpConnectionState(state["status"], state.get("error"))


def format_error_cause(message: object, status_code: object = None) -> str:
    """Shorten `message`, and remove its JavaScript stack trace."""
    text = str(message).strip().partition("\n    at ")[0][:400].rstrip(".")
    return f"HTTP {status_code}, {text}" if status_code else text
