"""The MCP servers of one agent. A failure of one server never affects the others."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self

from patchloop.errors import PatchloopError
from patchloop.mcp.client import McpClient, connect
from patchloop.mcp.errors import McpError
from patchloop.mcp.names import MAX_PREFIX_LENGTH, sanitize_name
from patchloop.mcp.registry import Registry, RegistryEntry, RegistrySnapshot
from patchloop.mcp.results import McpToolResult
from patchloop.mcp.server import McpServer
from patchloop.mcp.tool import McpArguments, ProgressHandler

logger = logging.getLogger("patchloop.mcp")


@dataclass(frozen=True, slots=True)
class McpServerStatus:
    """A connected server has an `error` if its last refresh failed. It keeps its previous tools."""

    state: Literal["disabled", "disconnected", "connected", "unreachable", "failed"]
    tools: int = 0
    error: str | None = None


@dataclass
class _ManagedServer:
    server: McpServer
    client: McpClient | None = None
    registry: Registry | None = None  # set once the tools were listed
    error: McpError | None = None
    is_closed: bool = False
    refresh_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    call_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def entries(self) -> tuple[RegistryEntry, ...]:
        if self.registry and self.client and self.client.connected:
            return self.registry.snapshot().entries
        return ()

    @property
    def status(self) -> McpServerStatus:
        if not self.server.enabled:
            return McpServerStatus("disabled")
        error = (self.client and self.client.failure) or self.error
        if self.registry and self.client and self.client.connected:
            if self.client.unreachable:
                error = McpError(self.server.name, "cannot be reached. Check that it is running.")
                return McpServerStatus("unreachable", len(self.entries), str(error))
            return McpServerStatus("connected", len(self.entries), str(error) if error else None)
        if error:
            return McpServerStatus("failed", error=str(error))
        return McpServerStatus("disconnected")

    async def refresh_tools(self) -> None:
        """Connect if necessary, or list the tools again if the server has signalled a change."""
        async with self.refresh_lock:
            try:
                if self.registry and self.client and self.client.connected:
                    await self.registry.refresh_changed()
                    self.error = None
                elif self._should_connect():
                    await self._connect_client()
            except McpError as error:
                self.error = error

    def _should_connect(self) -> bool:
        # A remote server loses its sessions when it restarts, and then expects a new one.
        was_connected_remotely = bool(self.server.url and self.registry)
        return not self.is_closed and (
            self.status.state == "disconnected" or was_connected_remotely
        )

    async def _connect_client(self) -> None:
        prefix = sanitize_name(self.server.name)[:MAX_PREFIX_LENGTH]
        client = connect(self.server, **{"prefix": prefix, **self.server.options})
        previous_client, self.client = self.client, client
        registry = Registry({self.server.name: client})
        try:
            if previous_client:
                await previous_client.aclose()
            await client
            await registry.refresh()
        except BaseException:
            await client.aclose()
            raise
        self.registry, self.error = registry, None

    async def aclose(self) -> None:
        self.is_closed = True
        if self.client:
            await self.client.aclose()


class Toolbox:
    """Connects on entry or on first use. It reconnects only to a remote server that was lost."""

    def __init__(self, servers: Iterable[McpServer] = ()) -> None:
        self._servers: dict[str, _ManagedServer] = {}
        self._snapshot = RegistrySnapshot()
        self._logged_errors: dict[str, str | None] = {}
        for server in servers:
            self._register_server(server)

    async def __aenter__(self) -> Self:
        try:
            await self.tools()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        closing = self._servers
        self._servers = {name: _ManagedServer(managed.server) for name, managed in closing.items()}
        # Set before the first `await`: a `refresh_tools` task may already be scheduled.
        for managed in closing.values():
            managed.is_closed = True
        await asyncio.gather(*(managed.aclose() for managed in closing.values()))

    async def add(self, server: McpServer) -> McpServerStatus:
        """Connect now, for use from the next turn. On failure, raise and do not keep `server`."""
        managed = self._register_server(server)
        try:
            await managed.refresh_tools()
            await self._rebuild_snapshot()
            if managed.error:
                raise managed.error
        except BaseException:
            if self._servers.get(server.name) is managed:
                await self.remove(server.name)
            raise
        return managed.status

    async def remove(self, name: str) -> None:
        managed = self._get_server(name)
        del self._servers[name]
        await managed.aclose()

    def list(self) -> list[McpServer]:
        return [managed.server for managed in self._servers.values()]

    def status(self) -> dict[str, McpServerStatus]:
        return {name: managed.status for name, managed in self._servers.items()}

    async def client(self, name: str) -> McpClient:
        """Return one server's client, for its prompts, resources and completions."""
        managed = self._get_server(name)
        await managed.refresh_tools()
        if managed.client is None or managed.status.state not in ("connected", "unreachable"):
            raise PatchloopError(managed.status.error or f"MCP server `{name}` is disabled.")
        return managed.client

    async def tools(self) -> RegistrySnapshot:
        """Return the tools for one turn, from every connected server."""
        await asyncio.gather(*(managed.refresh_tools() for managed in self._servers.values()))
        await self._rebuild_snapshot()
        for name, status in self.status().items():
            if status.error and status.error != self._logged_errors.get(name):
                logger.warning("%s", status.error)
            self._logged_errors[name] = status.error
        return self._snapshot

    async def call(
        self,
        tool: RegistryEntry | str,
        arguments: McpArguments = None,
        *,
        timeout: float | None = None,
        on_progress: ProgressHandler | None = None,
    ) -> McpToolResult:
        """Call a tool by its entry, its name or `server/tool`. The policy is not checked."""
        entry = await self.find_tool(tool) if isinstance(tool, str) else tool
        if entry.parallel or (managed := self._servers.get(entry.server)) is None:
            return await entry.tool.call(arguments, timeout=timeout, on_progress=on_progress)
        async with managed.call_lock:
            return await entry.tool.call(arguments, timeout=timeout, on_progress=on_progress)

    async def find_tool(self, name: str) -> RegistryEntry:
        snapshot = await self.tools()
        try:
            return snapshot.find(name)
        except PatchloopError as error:
            server_errors = [status.error for status in self.status().values() if status.error]
            raise PatchloopError("\n".join([str(error), *server_errors])) from None

    def _register_server(self, server: McpServer) -> _ManagedServer:
        if server.name in self._servers:
            raise PatchloopError(
                f"An MCP server named `{server.name}` already exists. "
                "Remove it or use another name."
            )
        managed = self._servers[server.name] = _ManagedServer(server)
        return managed

    def _get_server(self, name: str) -> _ManagedServer:
        if name not in self._servers:
            known_names = ", ".join(self._servers) or "none"
            raise PatchloopError(f"There is no MCP server `{name}`. Known servers: {known_names}.")
        return self._servers[name]

    async def _rebuild_snapshot(self) -> None:
        """Merge all servers' tools. If two servers share a tool name, close the later one."""
        while True:
            entries = [entry for managed in self._servers.values() for entry in managed.entries]
            try:
                snapshot = self._snapshot.replace_entries(entries)
            except McpError as error:
                managed = self._servers[error.server]
                managed.error, managed.registry = error, None
                await managed.aclose()
                continue
            # After a reconnect the entries are equivalent, but the old ones call a closed client.
            senders = {entry.tool.send for entry in entries}
            if senders != {entry.tool.send for entry in snapshot.entries}:
                snapshot = RegistrySnapshot(snapshot.version).replace_entries(entries)
            self._snapshot = snapshot
            return
