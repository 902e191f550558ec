"""Measure the overhead of an MCP call beside pydantic-ai's, and the bytes that tool search saves.

The clients call the same server in short alternating rounds, and each figure is the median over the
rounds. CPU time is the client's only, and varies less than wall time on a busy machine.
"""

import asyncio
import itertools
import json
import logging
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import mcp

from patchloop.agent.mcp_tools import build_mcp_tools
from patchloop.agent.permissions import PermissionChecker
from patchloop.agent.policy import DEFAULT_POLICY
from patchloop.mcp import McpServer, Toolbox, connect

sys.path.append(str(Path(__file__).parents[1]))
from benchmarks.peers import PeerInstaller
from tests.support import mcp_modern
from tests.support.mcp_fake import make_fake_server
from tests.support.mcp_real import MCP_TOOLS_DIRECTORY, run_http_server

ROUND_COUNT = 30
CALLS_PER_ROUND = 30
BASELINE_CLIENT = "official client"
CASES = {"typed result": ("echo", {"text": "hello"}), "plain text": ("generate_text", {"size": 5})}
STDIO_SERVER = McpServer("s", command=[sys.executable, mcp_modern.__file__])


def install_peer(installer):
    logging.disable(logging.WARNING)
    sys.path.append(str(installer.install_mcp_wrapper()))


async def connect_clients(stack, server):
    """Return each client's function that calls a tool, by the client's name."""
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai.mcp import MCPToolset

    command, *args = server.command or [None]
    target = server.url or mcp.StdioServerParameters(command=command, args=args)
    sdk_client = await stack.enter_async_context(mcp.Client(target))
    peer_client = MCPToolset(
        server.url or StdioTransport(command, args, keep_alive=False), init_timeout=60
    )
    await stack.enter_async_context(peer_client)
    await sdk_client.list_tools()
    await peer_client.list_tools()
    toolbox = await stack.enter_async_context(Toolbox([server]))
    client = await toolbox.client(server.name)
    tools = {tool.remote_name: tool for tool in await client.tools()}
    agent_tools = {tool.name: tool for tool in await build_agent_tools(toolbox)}
    return {
        BASELINE_CLIENT: sdk_client.call_tool,
        "pydantic-ai": peer_client.direct_call_tool,
        "patchloop": lambda name, arguments: tools[name].call(arguments),
        "patchloop, as an agent's tool": (
            lambda name, arguments: agent_tools[f"s_{name}"].run(arguments)
        ),
    }


async def build_agent_tools(toolbox):
    return await build_mcp_tools(toolbox, PermissionChecker(DEFAULT_POLICY))


async def measure_round(call_tool):
    """Return the CPU time and the wall time per call, in milliseconds."""
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    for _ in range(CALLS_PER_ROUND):
        await call_tool()
    return {
        "cpu": (time.process_time() - cpu_start) * 1000 / CALLS_PER_ROUND,
        "wall": (time.perf_counter() - wall_start) * 1000 / CALLS_PER_ROUND,
    }


def summarize_rounds(rounds, baseline_rounds, clock):
    """Return the median time, and the median difference from the baseline in the same round."""
    differences = [
        timing[clock] - baseline[clock]
        for timing, baseline in zip(rounds, baseline_rounds, strict=True)
    ]
    return statistics.median(timing[clock] for timing in rounds), statistics.median(differences)


async def compare_clients(transport_name, server):
    """Print a table per case. Return each client's CPU overhead in milliseconds, by case."""
    cpu_overheads = {case: {} for case in CASES}
    async with AsyncExitStack() as stack:
        clients = await connect_clients(stack, server)
        for case, arguments in CASES.items():
            rounds = {name: [] for name in clients}
            for _ in range(ROUND_COUNT):
                for name, call_tool in clients.items():
                    rounds[name].append(await measure_round(partial(call_tool, *arguments)))
            print(f"\n{f'{transport_name}, {case} (ms a call)':36}    CPU   added    wall   added")
            baseline = rounds[BASELINE_CLIENT]
            for name in clients:
                cpu, cpu_overhead = summarize_rounds(rounds[name], baseline, "cpu")
                wall, wall_overhead = summarize_rounds(rounds[name], baseline, "wall")
                cpu_overheads[case][name] = cpu_overhead
                print(f"{name:36}{cpu:7.3f} {cpu_overhead:+7.3f} {wall:7.3f} {wall_overhead:+7.3f}")
    return cpu_overheads


def count_definition_bytes(tools):
    return len(json.dumps([[tool.name, tool.description, tool.parameters] for tool in tools]))


async def measure_tool_list_size():
    """Use 250 tools, made by repeating those of the reference filesystem server."""
    program = MCP_TOOLS_DIRECTORY / "node_modules" / ".bin" / "mcp-server-filesystem"
    if not program.exists():
        print("\nRun scripts/tools/mcp-servers for the size of the tool list.")
        return
    async with connect(McpServer("files", command=[program, MCP_TOOLS_DIRECTORY])) as client:
        templates = await client.tools()
    definitions = [
        {
            "name": f"{tool.name}{index}",
            "description": tool.description,
            "inputSchema": tool.parameters,
        }
        for index, tool in zip(range(250), itertools.cycle(templates), strict=False)
    ]
    servers = [
        make_fake_server(f"s{index}", script={"tools": definitions[index::5]}) for index in range(5)
    ]
    async with Toolbox(servers) as toolbox:
        tools = await build_agent_tools(toolbox)
    search_bytes = count_definition_bytes(tool for tool in tools if tool.offered)
    full_bytes = count_definition_bytes(tool for tool in tools if not tool.offered)
    print(
        f"\n250 tools: {full_bytes:,} bytes in full, "
        f"{search_bytes:,} with tool search ({search_bytes / full_bytes:.1%})"
    )


async def main():
    await compare_clients("stdio", STDIO_SERVER)
    with run_http_server(*STDIO_SERVER.command, "http") as (base_url, _):
        await compare_clients("HTTP", McpServer("s", url=f"{base_url}/json/mcp"))
    await measure_tool_list_size()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        install_peer(PeerInstaller(Path(directory)))
        asyncio.run(main())
