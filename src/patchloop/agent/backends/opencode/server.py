"""One running OpenCode server, either started by patchloop or attached to."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any, cast

from patchloop.agent.backends.opencode.api import OpenCodeApi
from patchloop.agent.backends.opencode.api_v1 import OpenCodeApiV1
from patchloop.agent.backends.opencode.api_v2 import OpenCodeApiV2
from patchloop.agent.backends.opencode.client import OpenCodeClient
from patchloop.agent.backends.opencode.schemas import SCHEMA_ERRORS
from patchloop.agent.proxy.process import AgentProcess
from patchloop.errors import BackendUnavailable, PatchloopError


@dataclass(eq=False)
class OpenCodeServer:
    client: OpenCodeClient
    process: AgentProcess | None = None  # None for an attached server
    configured_models: frozenset[str] = frozenset()  # the proxied models in its config
    hidden_paths: Sequence[Path] = ()
    version: str = ""  # set by `detect_version`

    @property
    def is_v1(self) -> bool:
        return self.version.startswith("1.")

    async def detect_version(self) -> None:
        """Set `version`. On any failure, close the server and raise."""
        try:
            self.version = await self.client.fetch_version()
            if not self.version.startswith(("1.", "2.")):
                raise PatchloopError(f"OpenCode {self.version} is not supported. Use 1.x or 2.x.")
        except BaseException:
            await self.aclose()
            raise

    async def needs_restart(self) -> bool:
        """Return whether this is a started server that has exited or no longer responds."""
        if self.process is None:
            return False
        if self.process.is_running and self.client.is_unresponsive:
            with suppress(BackendUnavailable):
                await self.client.fetch_version()  # A response resets `is_unresponsive`.
        return self.client.is_unresponsive or not self.process.is_running

    def create_api(self, directory: str = "") -> OpenCodeApi:
        """An empty `directory` means the server's working directory."""
        api_class = OpenCodeApiV1 if self.is_v1 else OpenCodeApiV2
        return cast(OpenCodeApi, _SchemaCheckedApi(api_class(self.client, directory), self))

    async def aclose(self) -> None:
        try:
            await self.client.aclose()
        finally:
            if self.process:
                await self.process.aclose()


@dataclass
class _SchemaCheckedApi:
    """Wraps each coroutine method, so that a response of an unexpected structure has one error."""

    api: OpenCodeApi
    server: OpenCodeServer

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.api, name)
        return self._wrap_method(attribute) if iscoroutinefunction(attribute) else attribute

    def _wrap_method(self, method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        @wraps(method)
        async def call_method(*args: Any, **kwargs: Any) -> Any:
            try:
                return await method(*args, **kwargs)
            except SCHEMA_ERRORS as error:
                raise BackendUnavailable(
                    f"OpenCode {self.server.version} at {self.server.client.url} sent JSON with an "
                    f"unexpected structure ({method.__name__}: {error!r}). Use 1.19 or 2.2."
                ) from error

        return call_method
