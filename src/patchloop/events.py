"""The events that agents and loops emit: a closed union of frozen dataclasses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens and cost of model calls. `input_tokens` includes cached tokens."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    steps: int = 0
    priced_usd: float = 0.0
    unpriced_steps: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def cost_usd(self) -> float | None:
        """The cost in dollars, or None if any model had no known price."""
        return None if self.unpriced_steps else round(self.priced_usd, 8)

    def __add__(self, other: Usage) -> Usage:
        return Usage(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))


@dataclass(frozen=True, slots=True)
class Reply[Output]:
    """The result of a turn. `usage` covers all its steps."""

    text: str
    output: Output
    usage: Usage
    model: str | None = None  # the name that the server reports
    truncated: bool = False  # the text ends at the output token limit

    @property
    def cost_usd(self) -> float | None:
        return self.usage.cost_usd

    @property
    def tokens(self) -> int:
        return self.usage.tokens


@dataclass(frozen=True, slots=True)
class TextDelta:
    text: str
    kind: Literal["text"] = "text"


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str
    kind: Literal["reasoning"] = "reasoning"


@dataclass(frozen=True, slots=True)
class ToolStarted:
    id: str
    name: str
    arguments: Mapping[str, Any]
    kind: Literal["tool_start"] = "tool_start"


@dataclass(frozen=True, slots=True)
class ToolFinished:
    id: str
    name: str
    output: str
    failed: bool = False
    kind: Literal["tool_end"] = "tool_end"


# In increasing order. Not a `type` statement, for which `get_args` would return `()`.
Risk = Literal["read", "write", "privileged"]


@dataclass(frozen=True, slots=True)
class Action:
    """A tool call as the input to a policy decision.

    `subject` is the command line for `bash`, the path for `read` and `edit`, the URL for
    `webfetch`, `server/tool` for `mcp` and the name of a Python `function`.
    """

    tool: Literal["read", "edit", "bash", "webfetch", "mcp", "function"]
    subject: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    risk: Risk = "privileged"

    def __str__(self) -> str:
        return f"{self.tool}:{self.subject}"


@dataclass(frozen=True, slots=True)
class Permission:
    """An action that the policy denied or asked about, and whether it was allowed."""

    action: Action
    allowed: bool
    kind: Literal["permission"] = "permission"


@dataclass(frozen=True, slots=True)
class Spent:
    """One model call's usage, and the total usage of its budget."""

    usage: Usage
    total: Usage
    kind: Literal["usage"] = "usage"


@dataclass(frozen=True, slots=True)
class Notice:
    """A message for the user, such as the delay before a retry."""

    text: str
    kind: Literal["notice"] = "notice"


@dataclass(frozen=True, slots=True)
class StageStarted:
    name: str
    detail: str = ""
    kind: Literal["stage"] = "stage"


@dataclass(frozen=True, slots=True)
class Failed:
    """The turn ended in an error, which is raised next."""

    error: Exception
    kind: Literal["error"] = "error"


@dataclass(frozen=True, slots=True)
class Done:
    reply: Reply[Any]
    kind: Literal["done"] = "done"


# Not a `type` statement, which would support neither `isinstance` nor `get_args`.
Event = (
    TextDelta
    | ReasoningDelta
    | ToolStarted
    | ToolFinished
    | Permission
    | Spent
    | Notice
    | StageStarted
    | Failed
    | Done
)
type Emit = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """Discard `event`. This is the default `Emit`."""
