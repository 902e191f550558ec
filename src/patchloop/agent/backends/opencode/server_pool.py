"""The attached server or the started ones, and the directories that are open on them."""

import asyncio
import secrets
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from patchloop.agent.backends.opencode.callbacks import CallbackDispatcher
from patchloop.agent.backends.opencode.client import OpenCodeClient
from patchloop.agent.backends.opencode.directory import DirectoryContext
from patchloop.agent.backends.opencode.executable import OpenCodeExecutable
from patchloop.agent.backends.opencode.models import ModelSelector, build_provider_configs
from patchloop.agent.backends.opencode.options import OpenCodeOptions
from patchloop.agent.backends.opencode.server import OpenCodeServer
from patchloop.agent.backends.opencode.server_config import build_server_config
from patchloop.agent.proxy.process import AgentProcess
from patchloop.errors import BackendUnavailable
from patchloop.settings import Settings
from patchloop.workspace.locks import hold_lock_async

_RESTART_REMEDY = "The server that patchloop started has stopped. The next call starts another."

# Each hidden path with its inode: a mount does not cover a file that has since been replaced.
type _ServerKey = tuple[tuple[Path, int], ...]


class OpenCodeServerPool:
    """All directories share one server, except those with files that must be hidden from 1.x."""

    def __init__(self, options: OpenCodeOptions, settings: Settings, models: ModelSelector) -> None:
        self.callbacks = CallbackDispatcher(options, settings)
        self.directories: dict[tuple[OpenCodeServer, str], DirectoryContext] = {}
        self._options = options
        self._settings = settings
        self._models = models
        self._executable: OpenCodeExecutable | None = None
        self._servers: dict[_ServerKey, OpenCodeServer] = {}
        self._last_released: DirectoryContext | None = None
        self._lock = asyncio.Lock()

    async def get_default_server(self) -> OpenCodeServer:
        """Return the server for requests that concern no directory."""
        async with self._lock:
            return await self._get_server(None)

    async def acquire_directory(self, directory: Path, owner: object) -> DirectoryContext:
        async with self._lock:
            server = await self._get_server(directory)
            server_path = self._options.path_map.to_server_path(directory)
            if (context := self.directories.get((server, server_path))) is None:
                api = server.create_api(server_path)
                if not server.process:
                    await api.validate_directory()
                context = DirectoryContext(server, api, await api.list_agents())
                self.directories[server, server_path] = context
            context.owners.add(owner)
            return context

    async def release_directory(self, context: DirectoryContext, owner: object) -> None:
        """A started server keeps the last released directory open, as it is often used next."""
        async with self._lock:
            context.owners.discard(owner)
            if context.owners or context is self._last_released:
                return
            evicted: DirectoryContext | None = context
            if context.server.process:
                evicted, self._last_released = self._last_released, context
            if evicted and not evicted.owners:
                await self._close_directory(evicted)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.callbacks.aclose)
            for server in self._servers.values():
                stack.push_async_callback(server.aclose)

    async def _close_directory(self, context: DirectoryContext) -> None:
        server = context.server
        self.directories.pop((server, context.api.directory), None)
        is_in_use = any(other.server is server for other in self.directories.values())
        if server.hidden_paths and not is_in_use:
            await self._close_server(server)
        elif not server.client.is_unresponsive:
            with suppress(BackendUnavailable):
                await context.release_resources()

    async def _close_server(self, server: OpenCodeServer) -> None:
        self._servers = {key: other for key, other in self._servers.items() if other is not server}
        self.directories = {
            key: context
            for key, context in self.directories.items()
            if context.server is not server
        }
        await server.aclose()

    async def _get_server(self, directory: Path | None) -> OpenCodeServer:
        hidden_paths: tuple[Path, ...] = ()
        if self._options.starts_server and directory:
            executable = await self._get_executable()
            hidden_paths = await executable.find_autoloaded_paths(directory)
        key = tuple((path, path.stat().st_ino) for path in hidden_paths)
        if (server := self._servers.get(key)) and await server.needs_restart():
            await self._close_server(server)
        if key not in self._servers:
            self._servers[key] = await self._connect_server(hidden_paths)
        return self._servers[key]

    async def _get_executable(self) -> OpenCodeExecutable:
        if self._executable is None:
            self._executable = await OpenCodeExecutable.from_command(self._options.command)
        return self._executable

    async def _connect_server(self, hidden_paths: tuple[Path, ...]) -> OpenCodeServer:
        if url := self._options.url:
            client = OpenCodeClient(url, self._options.api_key, self._options.username)
            server = OpenCodeServer(client)
            await server.detect_version()
            return server
        executable = await self._get_executable()
        try:
            return await self._start_server(executable, hidden_paths)
        except BackendUnavailable:  # OpenCode is known to hang at start-up occasionally.
            return await self._start_server(executable, hidden_paths)

    async def _start_server(
        self, executable: OpenCodeExecutable, hidden_paths: tuple[Path, ...]
    ) -> OpenCodeServer:
        endpoint_url, endpoint = self.callbacks.start_endpoint(), self.callbacks.endpoint
        models = frozenset(self._models.proxied_models)
        providers = build_provider_configs(models, self._settings, endpoint_url, endpoint.token)
        config = build_server_config(self._options.config, providers, executable.major_version)
        password = secrets.token_urlsafe(32)
        data_directory = self._settings.home / "opencode" / str(executable.major_version)
        data_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        # Servers that start concurrently would each try to initialize the same database.
        async with hold_lock_async(data_directory / "starting"):
            process = AgentProcess("opencode")
            try:
                url = await executable.start_server(
                    process,
                    config=config,
                    data_directory=data_directory,
                    password=password,
                    env=self._options.env,
                    endpoint=endpoint,
                    hidden_paths=hidden_paths,
                )
            except BaseException:
                await process.aclose()
                raise
            client = OpenCodeClient(url, password, remedy=_RESTART_REMEDY)
            server = OpenCodeServer(client, process, models, hidden_paths)
            await server.detect_version()
            return server
