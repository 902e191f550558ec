"""The `Backend` implementation, which owns the model clients and the session store."""

import uuid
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
from patchloop.agent.backends.builtin.store import SessionHeader, SessionStore
from patchloop.errors import PatchloopError
from patchloop.mcp import Toolbox
from patchloop.models import names
from patchloop.models.pool import ModelClientPool
from patchloop.settings import Settings


class BuiltinBackend:
    def bind_agent(self, settings: Settings, mcp: Toolbox) -> None:
        self._settings = settings
        self._mcp = mcp
        self._store = SessionStore(settings.home / "sessions")
        self._client_pool = ModelClientPool(settings)

    def has_model_settings(self) -> bool:
        return False  # it uses the model settings that all back ends share

    def validate_model(self, model: str | None, tier: names.Tier) -> None:
        names.validate_model(model or names.choose_model(self._settings, tier), self._settings)

    async def open_conversation(self, config: SessionConfig, resume: str | None) -> Conversation:
        # This imports pydantic-ai, which listing sessions and validating models do not need.
        from patchloop.agent.backends.builtin.conversation import BuiltinConversation

        if config.agent_name:
            raise PatchloopError("The built-in back end has no named agents. Omit `agent`.")
        header = self._build_header(config, resume)
        if config.persistent:
            self._store.save_header(header)
        return BuiltinConversation(
            config,
            header,
            settings=self._settings,
            mcp=self._mcp,
            store=self._store,
            client_pool=self._client_pool,
        )

    async def list_sessions(self, directory: Path | None) -> list[SessionInfo]:
        return [info for info in self._store.list_sessions() if directory in (None, info.folder)]

    async def get_session(self, session_id: str) -> SessionInfo:
        return self._store.load_header(session_id).info

    async def delete_session(self, session_id: str) -> None:
        self._store.delete_session(session_id)

    async def list_agents(self) -> list[str]:
        return []

    async def get_capabilities(self) -> Capabilities:
        return Capabilities()

    async def check_availability(self, model: str | None = None) -> Availability:
        try:
            client = await self._client_pool.get_client(model, "strong")
            await client.check_connection()
        except PatchloopError as error:
            return Availability(False, str(error))
        return Availability(True)

    async def aclose(self) -> None:
        await self._client_pool.aclose()

    def _build_header(self, config: SessionConfig, resume: str | None) -> SessionHeader:
        """Apply `config` to the stored header of the session `resume`, or to a new header."""
        if resume:
            base = self._store.load_header(resume)
        else:
            session_id, now = str(uuid.uuid4()), datetime.now(UTC)
            base = SessionHeader(
                SessionInfo(id=session_id, title="", folder=config.directory, updated=now)
            )
        info = replace(
            base.info,
            title=config.title or base.info.title,
            folder=config.directory,
            model=config.model or base.info.model,
            budget_usd=config.budget.max_usd,
            read_only=config.permission_checker.read_only,
        )
        return SessionHeader(info, config.system_prompt or base.system)
