"""Share one client, and so one connection pool, among all callers of a model."""

import asyncio
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from patchloop.models import names
from patchloop.settings import Settings

if TYPE_CHECKING:
    from patchloop.models.client import ModelClient


class ModelClientPool:
    """Creates each client on first use, so that a replay needs no API key and no provider SDK."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._clients: dict[str, ModelClient] = {}
        self._exit_stack = AsyncExitStack()
        self._creation_lock = asyncio.Lock()

    async def get_client(self, model: str | None, tier: names.Tier) -> ModelClient:
        """Return the client for `model`, or for the default model of `tier` if it is None."""
        from patchloop.models.client import ModelClient

        name = model or names.choose_model(self._settings, tier)
        async with self._creation_lock:
            if name not in self._clients:
                client = ModelClient(name, self._settings)
                self._clients[name] = await self._exit_stack.enter_async_context(client)
        return self._clients[name]

    async def aclose(self) -> None:
        self._clients.clear()
        await self._exit_stack.aclose()
