"""The protocols that a back end implements, and the data that it exchanges with `Agent`."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from patchloop.agent.budget import Budget
from patchloop.agent.permissions import PermissionChecker
from patchloop.agent.prompt import Prompt
from patchloop.agent.tool import AgentTool
from patchloop.events import Emit, Reply, Usage
from patchloop.journal import StepRunner
from patchloop.mcp import Toolbox
from patchloop.models.names import Tier
from patchloop.settings import Settings
from patchloop.workspace.sandbox import Sandbox


@dataclass(frozen=True, kw_only=True)
class SessionInfo:
    """The metadata of a stored session. The built-in store serializes these field names."""

    id: str
    title: str
    folder: Path
    updated: datetime
    model: str | None = None
    budget_usd: float | None = None
    read_only: bool = False
    usage: Usage = field(default_factory=Usage)  # of all turns, including child sessions


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    session_resume: bool = True
    token_usage: bool = True
    mcp_support: bool = True
    autonomous_mode: bool = True
    structured_output: bool = True
    images: bool = True
    temperature: bool = True
    function_tools: bool = True
    sandbox: bool = True  # the model's commands run in patchloop's sandbox
    agents: bool = False  # the back end has named agents to choose from


@dataclass(frozen=True)
class Availability:
    available: bool
    reason: str = ""
    version: str | None = None

    def __bool__(self) -> bool:
        return self.available


@dataclass(frozen=True, kw_only=True)
class SessionConfig:
    """The configuration of one session. On resume, a None field keeps its stored value."""

    directory: Path
    title: str | None
    system_prompt: str | None
    model: str | None
    tier: Tier  # selects the model if `model` is None
    agent_name: str | None  # one of the back end's named agents
    permission_checker: PermissionChecker
    function_tools: Sequence[AgentTool]
    get_sandbox: Callable[[], Awaitable[Sandbox]]  # may install dependencies, so call it lazily
    budget: Budget
    steps: StepRunner
    persistent: bool  # False for a loop's conversations, which are not stored as sessions
    tools_enabled: bool  # False for plain chat
    max_repeated_calls: int  # identical calls with identical results before `ModelStuck`


class Conversation(Protocol):
    @property
    def id(self) -> str: ...

    async def run_turn(self, prompt: Prompt, emit: Emit) -> Reply[Any]:
        """Run until the model replies, charging the budget. Cancellation stops the work."""

    async def get_transcript(self) -> list[dict[str, Any]]:
        """Return all messages: `role`, `text`, and `tool_calls` or `tool` if applicable."""

    async def aclose(self) -> None: ...


class Backend(Protocol):
    """To be selectable by name, a back end needs a line in `backend_registry.BACKENDS`."""

    def bind_agent(self, settings: Settings, mcp: Toolbox) -> None:
        """Called once by the owning agent. Must not start a process or open a connection."""

    def has_model_settings(self) -> bool:
        """Return whether the settings give this back end a model or a server of its own."""

    def validate_model(self, model: str | None, tier: Tier) -> None:
        """Raise if `model` could not be called. Must not make a network request."""

    async def open_conversation(
        self, config: SessionConfig, resume: str | None
    ) -> Conversation: ...

    async def list_sessions(self, directory: Path | None) -> list[SessionInfo]:
        """Return the stored sessions, newest first, optionally only those of `directory`."""

    async def get_session(self, session_id: str) -> SessionInfo: ...

    async def delete_session(self, session_id: str) -> None: ...

    async def list_agents(self) -> list[str]: ...

    async def get_capabilities(self) -> Capabilities: ...

    async def check_availability(self, model: str | None = None) -> Availability: ...

    async def aclose(self) -> None: ...
