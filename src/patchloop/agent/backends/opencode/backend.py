"""The OpenCode back end: it attaches to a server at a URL, or starts and stops its own."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from patchloop.agent.backend import (
    Availability,
    Capabilities,
    Conversation,
    SessionConfig,
    SessionInfo,
)
from patchloop.agent.backends.opencode.api import OpenCodeApi, list_descendant_sessions
from patchloop.agent.backends.opencode.config_file import OpenCodeConfigFile
from patchloop.agent.backends.opencode.conversation import OpenCodeConversation, get_turn_lock_path
from patchloop.agent.backends.opencode.metadata import SessionMetadata, compute_total_usage
from patchloop.agent.backends.opencode.models import ModelSelector
from patchloop.agent.backends.opencode.options import OpenCodeOptions, validate_url
from patchloop.agent.backends.opencode.schemas import ServerSession
from patchloop.agent.backends.opencode.server_pool import OpenCodeServerPool
from patchloop.agent.policy import DEFAULT_POLICY
from patchloop.agent.proxy.paths import PathMap
from patchloop.errors import PatchloopError
from patchloop.mcp import Toolbox
from patchloop.models.names import Tier
from patchloop.settings import Settings


class OpenCode:
    """Attaches to `url` (default: OPENCODE_BASE_URL), or else starts a server on first use.

    For an attached server, `api_key` is its password, `path_map` maps host directories to server
    directories, and `callback_url` is where it reaches this process, if not on loopback.
    For a started server, `command` is the executable, `config` is an `OpenCodeConfig`, and `env`
    has additional environment variables.
    A turn is aborted after `timeout` seconds without activity.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        username: str = "opencode",
        path_map: Mapping[str | Path, str | Path] | None = None,
        callback_url: str | None = None,
        command: str | Path | None = None,
        config: OpenCodeConfigFile | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> None:
        self.options = OpenCodeOptions(
            url=url,
            api_key=api_key,
            username=username,
            path_map=PathMap(path_map or {}),
            callback_url=callback_url and validate_url(callback_url),
            command=str(command or ""),
            config=config or OpenCodeConfigFile(),
            env=env or {},
            timeout=timeout or 0,
        )
        self._attach_arguments = _list_given_arguments(
            api_key=api_key, path_map=path_map, callback_url=callback_url
        )
        self._start_arguments = _list_given_arguments(command=command, config=config, env=env)
        self._is_bound = False
        self._server_pool: OpenCodeServerPool | None = None

    def bind_agent(self, settings: Settings, mcp: Toolbox) -> None:
        if self._is_bound:
            raise PatchloopError(
                "This `OpenCode` belongs to another agent. Create one for each agent."
            )
        options = self.options
        url = options.url or (None if self._start_arguments else settings.opencode_base_url)
        if url and self._start_arguments:
            raise PatchloopError(
                f"`{self._start_arguments[0]}` is for an OpenCode server that patchloop starts. "
                "Omit `url`."
            )
        if not url and self._attach_arguments:
            raise PatchloopError(
                f"`{self._attach_arguments[0]}` is for an attached OpenCode server. Set `url`."
            )
        if {server.name for server in options.config.mcp} - {server.name for server in mcp.list()}:
            raise PatchloopError("The agent lacks the config's MCP servers. Use `config.agent()`.")
        self.options = replace(
            options,
            url=url and validate_url(url),
            api_key=options.api_key or settings.opencode_api_key,
            command=options.command or settings.opencode_command,
            timeout=options.timeout or settings.llm_timeout + 60,
        )
        self.settings = settings
        self.mcp = mcp
        self._models = ModelSelector(self.options, settings)
        self._is_bound = True

    def get_server_pool(self) -> OpenCodeServerPool:
        """Return the pool, which is created on first use and again after `aclose`."""
        if self._server_pool is None:
            self._server_pool = OpenCodeServerPool(self.options, self.settings, self._models)
        return self._server_pool

    def has_model_settings(self) -> bool:
        return bool(self.settings.opencode_model or self.settings.opencode_base_url)

    def validate_model(self, model: str | None, tier: Tier) -> None:
        self._models.validate_model(model, tier)

    async def open_conversation(self, config: SessionConfig, resume: str | None) -> Conversation:
        if self.options.config.policy and config.permission_checker.policy is DEFAULT_POLICY:
            raise PatchloopError("The agent lacks the config's rules. Use `config.agent()`.")
        # This registers the likely models before a server starts. An invalid one raises in its
        # turn instead, because a replayed conversation needs no model.
        for tier in ("fast", "strong"):
            for model in (config.model, None):
                with suppress(PatchloopError):
                    self.validate_model(model, tier)
        conversation = OpenCodeConversation(
            config,
            options=self.options,
            settings=self.settings,
            models=self._models,
            toolbox=self.mcp,
            get_server_pool=self.get_server_pool,
        )
        try:
            if resume:
                await conversation.resume_session(resume)
            elif config.persistent:
                await conversation.create_session()
        except BaseException:
            await conversation.aclose()
            raise
        return conversation

    async def list_sessions(self, directory: Path | None) -> list[SessionInfo]:
        sessions_by_parent: defaultdict[str | None, list[ServerSession]] = defaultdict(list)
        for session in await (await self._get_default_api()).list_all_sessions():
            sessions_by_parent[session.parent_id].append(session)

        def iterate_descendants(session: ServerSession) -> Iterator[ServerSession]:
            for child in sessions_by_parent[session.id]:
                yield child
                yield from iterate_descendants(child)

        server_directory = directory and self.options.path_map.to_server_path(directory)
        infos = []
        for session in sessions_by_parent[None]:
            if server_directory in (None, session.directory):
                with suppress(PatchloopError):  # An unreadable session must not hide the others.
                    descendants = list(iterate_descendants(session))
                    infos.append(self._build_session_info(session, descendants))
        return sorted(infos, key=lambda info: info.updated, reverse=True)

    async def get_session(self, session_id: str) -> SessionInfo:
        api = await self._get_default_api()
        session = await api.get_session(session_id)
        return self._build_session_info(session, await list_descendant_sessions(api, session_id))

    async def delete_session(self, session_id: str) -> None:
        await (await self._get_session_api(session_id)).delete_session(session_id)
        get_turn_lock_path(self.settings, session_id).unlink(missing_ok=True)

    async def abort(self, session_id: str) -> None:
        """Abort a turn that another client of an attached server started or left running."""
        await (await self._get_session_api(session_id)).abort_session(session_id)

    async def list_agents(self) -> list[str]:
        return [agent.name for agent in await (await self._get_default_api()).list_agents()]

    async def get_capabilities(self) -> Capabilities:
        starts_server = self.options.starts_server
        return Capabilities(temperature=starts_server, sandbox=starts_server, agents=True)

    async def check_availability(self, model: str | None = None) -> Availability:
        version = None
        try:
            # Register the model before the server starts, but report a server error first.
            with suppress(PatchloopError):
                self.validate_model(model, "strong")
            server = await self.get_server_pool().get_default_server()
            version = await server.client.fetch_version()
            self.validate_model(model, "strong")
            model = model or self._models.get_default_model("strong")
            if model and self._models.is_proxied(model):
                from patchloop.models.client import ModelClient  # slow to import

                async with ModelClient(model, self.settings) as client:
                    await client.check_connection()
        except PatchloopError as error:
            return Availability(False, str(error), version)
        return Availability(True, version=version)

    async def aclose(self) -> None:
        pool, self._server_pool = self._server_pool, None
        if pool:
            await pool.aclose()

    async def _get_default_api(self) -> OpenCodeApi:
        return (await self.get_server_pool().get_default_server()).create_api()

    async def _get_session_api(self, session_id: str) -> OpenCodeApi:
        """Raise for an unknown session. On a started server, do not open its directory."""
        server = await self.get_server_pool().get_default_server()
        session = await server.create_api().get_session(session_id)
        return server.create_api("" if server.process else session.directory)

    def _build_session_info(
        self, session: ServerSession, descendants: list[ServerSession]
    ) -> SessionInfo:
        metadata = SessionMetadata.from_session(session)
        return SessionInfo(
            id=session.id,
            title=session.title,
            folder=Path(self.options.path_map.to_host_path(session.directory)),
            updated=datetime.fromtimestamp(session.updated_at, UTC),
            model=metadata.model,
            budget_usd=metadata.budget_usd,
            read_only=metadata.read_only,
            usage=compute_total_usage(session, descendants, self.settings),
        )


def _list_given_arguments(**arguments: object) -> list[str]:
    return [name for name, value in arguments.items() if value]
