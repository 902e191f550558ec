"""The state of one directory on one server. OpenCode keeps agents and MCP servers per directory."""

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from patchloop.agent.backends.opencode.api import OpenCodeApi
from patchloop.agent.backends.opencode.callbacks import CallbackDispatcher
from patchloop.agent.backends.opencode.schemas import AgentDefinition, McpConnectionState
from patchloop.agent.backends.opencode.server import OpenCodeServer
from patchloop.agent.proxy.metering import TokenPrice
from patchloop.agent.proxy.tool_bridge import ToolDeclaration
from patchloop.agent.tool import AgentTool
from patchloop.errors import PatchloopError

_FUNCTION_SERVER_NAME = "patchloop"  # the MCP server under which OpenCode sees Python functions
_MISSING_SERVER = McpConnectionState("missing")
_MCP_POLL_INTERVAL = 0.05
_MAX_MCP_POLLS = 600


class ToolRegistration(NamedTuple):
    bridged_tools: dict[str, AgentTool]  # patchloop's tools, by their names in OpenCode
    external_servers: list[str]  # the MCP servers that OpenCode connects to by itself


class DirectoryContext:
    def __init__(
        self, server: OpenCodeServer, api: OpenCodeApi, agents: Sequence[AgentDefinition]
    ) -> None:
        self.server = server
        self.api = api
        self.agents = agents
        self.owners: set[object] = set()  # the conversations that use the directory
        self._name_suffix = secrets.token_hex(4)
        self._server_names: dict[str, str] = {}  # from the preferred name to the registered one
        self._declarations: dict[str, dict[str, ToolDeclaration]] = {}  # by server, then tool
        self._url_paths: dict[str, str] = {}  # by server
        self._ready_servers: set[str] = set()
        self._prices: dict[str | None, TokenPrice] = {}
        self._registration_lock = asyncio.Lock()

    @property
    def registered_tool_names(self) -> list[str]:
        """Every session in the directory sees these tools, unless its rules deny them."""
        return [
            f"{server}_{tool}" for server, tools in self._declarations.items() for tool in tools
        ]

    def get_agent(self, name: str | None) -> AgentDefinition:
        """None selects the default agent."""
        for agent in self.agents:
            if agent.name == name or (name is None and agent.is_primary):
                return agent
        agent_names = ", ".join(agent.name for agent in self.agents)
        raise PatchloopError(f"OpenCode has no agent `{name}`. Choose from {agent_names}.")

    async def get_price(self, model: str | None) -> TokenPrice:
        """Return the server's price, to estimate the cost of calls that it does not report."""
        if model not in self._prices:
            name = model or await self.api.get_default_model() or ""
            self._prices[model] = (await self.api.get_prices()).get(name, TokenPrice())
        return self._prices[model]

    async def register_tools(
        self,
        function_tools: Sequence[AgentTool],
        mcp_tools: Sequence[AgentTool],
        callbacks: CallbackDispatcher,
    ) -> ToolRegistration:
        """Connect OpenCode to the tool bridge for each of these tools that is offered."""
        named_tools = [(_FUNCTION_SERVER_NAME, tool.name, tool) for tool in function_tools]
        named_tools += [(*_split_mcp_tool_name(tool.name), tool) for tool in mcp_tools]
        async with self._registration_lock:
            may_have_servers = named_tools or not self.server.process
            states = await self._wait_for_mcp_servers() if may_have_servers else {}
            connected_servers = {name for name in states if states[name].status == "connected"}
            bridged_tools, stale_servers = {}, set()
            for preferred_name, tool_name, tool in named_tools:
                server_name = self._choose_server_name(preferred_name, states)
                bridged_tools[f"{server_name}_{tool_name}"] = tool
                if not tool.offered:
                    continue
                declarations = self._declarations.setdefault(server_name, {})
                declaration = ToolDeclaration(tool.description, tool.parameters)
                if (
                    declarations.get(tool_name) != declaration
                    or server_name not in connected_servers
                ):
                    stale_servers.add(server_name)
                declarations[tool_name] = declaration
            for server_name in stale_servers:
                await self._connect_mcp_server(server_name, callbacks)
            if not self.server.is_v1 and (stale_servers or connected_servers - self._ready_servers):
                await self._wait_for_tool_refresh()
            self._ready_servers = connected_servers | stale_servers
        external_servers = [name for name in states if name not in self._declarations]
        return ToolRegistration(bridged_tools, external_servers)

    async def release_resources(self) -> None:
        """On an attached server, other clients may use the directory, so it stays open."""
        if self.server.process:
            await self.api.release_directory()
            return
        for server_name in self._declarations:
            await self.api.remove_mcp_server(server_name)

    def _choose_server_name(
        self, preferred_name: str, states: Mapping[str, McpConnectionState]
    ) -> str:
        is_taken = preferred_name in states and states[preferred_name].status != "disabled"
        name = f"{preferred_name}-{self._name_suffix}" if is_taken else preferred_name
        return self._server_names.setdefault(preferred_name, name)

    async def _wait_for_mcp_servers(self) -> dict[str, McpConnectionState]:
        """2.x would start a turn without the servers that are still connecting."""
        for _ in range(_MAX_MCP_POLLS):
            states = await self.api.list_mcp_servers()
            if all(state.status != "pending" for state in states.values()):
                break
            await asyncio.sleep(_MCP_POLL_INTERVAL)
        return states

    async def _wait_for_tool_refresh(self) -> None:
        """2.x offers an MCP server's tools 100 ms after it connects, and sends no event for it."""
        for _ in range(2):  # A response shows that the event loop of a busy server has run too.
            await self.api.list_mcp_servers()
            await asyncio.sleep(0.2)

    async def _connect_mcp_server(self, name: str, callbacks: CallbackDispatcher) -> None:
        if name not in self._url_paths:
            self._url_paths[name] = callbacks.tool_bridge.publish_server(
                name, self._declarations[name]
            )
        url = callbacks.start_endpoint() + self._url_paths[name]
        # This request succeeds even if the server cannot connect to `url`.
        await self.api.add_mcp_server(name, url, callbacks.endpoint.token)
        state = (await self._wait_for_mcp_servers()).get(name, _MISSING_SERVER)
        if state.status != "connected":
            raise PatchloopError(
                "The OpenCode server cannot reach this process for its tools "
                f"({state.error or state.status}). Set `callback_url`, such as "
                "http://host.docker.internal:4748, or configure the MCP servers in that server's "
                "own opencode.json."
            )


def _split_mcp_tool_name(name: str) -> tuple[str, str]:
    """OpenCode joins the server and tool names with `_`, so the model sees `name` unchanged."""
    server_name, _, tool_name = name.partition("_")
    return (server_name, tool_name) if server_name and tool_name else (_FUNCTION_SERVER_NAME, name)
