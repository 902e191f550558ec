"""`Agent`: one interface to a coding agent, whichever back end runs it."""

from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack, get_args
from weakref import WeakSet

from patchloop.agent.backend import Availability, Backend, Capabilities, SessionConfig, SessionInfo
from patchloop.agent.backend_registry import DEFAULT_BACKEND, create_backend
from patchloop.agent.budget import Budget
from patchloop.agent.permissions import BeforeTool, OnAsk, PermissionChecker
from patchloop.agent.policy import DEFAULT_POLICY, Policy
from patchloop.agent.session import EventHandler, PromptOptions, Session, collect_reply
from patchloop.agent.tool import AgentTool, function_tool
from patchloop.errors import PatchloopError
from patchloop.events import Event, Reply
from patchloop.journal import StepRunner
from patchloop.mcp import McpServer, Toolbox
from patchloop.models.names import Tier
from patchloop.settings import Settings
from patchloop.workspace.sandbox import Sandbox

_EVENT_KINDS = [event.__dataclass_fields__["kind"].default for event in get_args(Event)]
_RESERVED_TOOL_NAMES = {"read", "search", "edit", "write", "bash", "webfetch", "answer"}
_MAX_REPEATED_CALLS = 25


class Agent:
    """A coding agent. `async with` connects its MCP servers and releases its resources on exit.

    `model` is `provider/name`, for both tiers unless `fast_model` is given; the default comes
    from the settings. `backend` is an instance or a registered name. With `sandbox=False`, the
    model's commands run with the current user's permissions.
    """

    def __init__(
        self,
        model: str | None = None,
        *,
        fast_model: str | None = None,
        policy: Policy | None = None,
        mcp: Iterable[McpServer] = (),
        tools: Iterable[Callable[..., Any] | AgentTool] = (),
        backend: Backend | str | None = None,
        on_ask: OnAsk | None = None,
        before_tool: BeforeTool | None = None,
        on_event: EventHandler | Iterable[EventHandler] = (),
        sandbox: bool = True,
        settings: Settings | None = None,
    ) -> None:
        self.settings = settings or Settings.load()
        self.models: dict[Tier, str | None] = {"strong": model, "fast": fast_model or model}
        self.permission_checker = PermissionChecker(policy or DEFAULT_POLICY, on_ask, before_tool)
        self.sandbox = sandbox
        self.mcp = Toolbox(mcp)
        backend = backend or DEFAULT_BACKEND
        self.backend = create_backend(backend) if isinstance(backend, str) else backend
        self.backend.bind_agent(self.settings, self.mcp)
        self.handlers = [on_event] if callable(on_event) else list(on_event)
        self._function_tools = _build_function_tools(tools)
        self._sessions: WeakSet[Session] = WeakSet()

    async def __aenter__(self) -> Self:
        await self.mcp.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.mcp.aclose)
            stack.push_async_callback(self.backend.aclose)
            for session in list(self._sessions):
                stack.push_async_callback(session.close)

    def on(self, kind: str, handler: Callable[[Any], object]) -> None:
        """Call `handler`, sync or async, with each event of one kind, such as "text"."""
        if kind not in _EVENT_KINDS:
            raise PatchloopError(
                f"Unknown event kind `{kind}`. Choose from {', '.join(_EVENT_KINDS)}."
            )
        self.handlers.append(lambda event: handler(event) if event.kind == kind else None)

    def validate_models(self) -> None:
        """Raise if a tier has no model or no API key. Makes no network request."""
        for tier, model in self.models.items():
            self.backend.validate_model(model, tier)

    def session(
        self,
        folder: str | Path | None = None,
        *,
        title: str | None = None,
        system: str | None = None,
        model: str | None = None,
        budget_usd: float | None = None,
        resume: str | None = None,
        agent: str | None = None,
        read_only: bool | None = None,
    ) -> Session:
        """Start a session in `folder` (default: "."), or resume the one whose id is `resume`."""

        async def get_config() -> SessionConfig:
            stored = await self.backend.get_session(resume) if resume is not None else None
            defaults = self.build_session_config(folder or (stored.folder if stored else "."))
            max_usd = stored.budget_usd if stored and budget_usd is None else budget_usd
            budget = Budget.from_settings(self.settings, max_usd)
            if stored:
                budget.spent = stored.usage
            is_read_only = stored.read_only if stored and read_only is None else read_only
            return replace(
                defaults,
                title=title,
                system_prompt=system,
                model=model or (None if stored and stored.model else defaults.model),
                agent_name=agent,
                permission_checker=replace(self.permission_checker, read_only=bool(is_read_only)),
                budget=budget,
            )

        return self._track_session(Session(self.backend, get_config, self.handlers, resume))

    def build_session_config(self, folder: str | Path, tier: Tier = "strong") -> SessionConfig:
        """Return the default configuration for a session in `folder`."""
        root = Path(folder).expanduser().resolve()
        if not root.is_dir():
            raise PatchloopError(f"`folder` must be an existing directory, and {root} is not.")

        async def get_sandbox() -> Sandbox:
            return Sandbox.create_for_checkout(root, self.settings, isolated=self.sandbox)

        return SessionConfig(
            directory=root,
            title=None,
            system_prompt=None,
            model=self.models[tier],
            tier=tier,
            agent_name=None,
            permission_checker=self.permission_checker,
            function_tools=self._function_tools,
            get_sandbox=get_sandbox,
            budget=Budget.from_settings(self.settings),
            steps=StepRunner(),
            persistent=True,
            tools_enabled=True,
            max_repeated_calls=_MAX_REPEATED_CALLS,
        )

    def create_session(
        self, config: SessionConfig, handlers: Sequence[EventHandler] = ()
    ) -> Session:
        """Create a session from a complete `config`, as `Loop` does."""

        async def get_config() -> SessionConfig:
            return config

        return self._track_session(Session(self.backend, get_config, [*self.handlers, *handlers]))

    async def ask(
        self,
        text: str,
        folder: str | Path = ".",
        *,
        output: Any = None,
        budget_usd: float | None = None,
        **options: Unpack[PromptOptions],
    ) -> Reply[Any]:
        """Run one turn in a temporary session."""
        events = self.stream(text, folder, output=output, budget_usd=budget_usd, **options)
        return await collect_reply(events)

    async def stream(
        self,
        text: str,
        folder: str | Path = ".",
        *,
        output: Any = None,
        budget_usd: float | None = None,
        **options: Unpack[PromptOptions],
    ) -> AsyncGenerator[Event]:
        """Run one turn in a temporary session, and yield its events."""
        budget = Budget.from_settings(self.settings, budget_usd)
        config = replace(self.build_session_config(folder), budget=budget, persistent=False)
        async with (
            self.create_session(config) as session,
            aclosing(session.stream(text, output=output, **options)) as events,
        ):
            async for event in events:
                yield event

    async def sessions(self, folder: str | Path | None = None) -> list[SessionInfo]:
        """List the stored sessions, newest first."""
        return await self.backend.list_sessions(
            Path(folder).expanduser().resolve() if folder else None
        )

    async def get_session(self, session_id: str) -> SessionInfo:
        return await self.backend.get_session(session_id)

    async def delete_session(self, session_id: str) -> None:
        await self.backend.delete_session(session_id)

    async def agents(self) -> list[str]:
        """List the back end's named agents, for `session(agent=…)`."""
        return await self.backend.list_agents()

    async def capabilities(self) -> Capabilities:
        return await self.backend.get_capabilities()

    async def availability(self) -> Availability:
        """Send a request to the server to check whether a turn could run now."""
        return await self.backend.check_availability(self.models["strong"])

    def _track_session(self, session: Session) -> Session:
        self._sessions.add(session)
        return session


def _build_function_tools(functions: Iterable[Callable[..., Any] | AgentTool]) -> list[AgentTool]:
    tools = [item if isinstance(item, AgentTool) else function_tool(item) for item in functions]
    names = [tool.name for tool in tools]
    for name in names:
        if name in _RESERVED_TOOL_NAMES or names.count(name) > 1 or not name.isidentifier():
            raise PatchloopError(
                f"The tool name `{name}` is reserved, duplicated or not an identifier. "
                "Rename the function."
            )
    return tools
