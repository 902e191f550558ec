"""The checks of `patchloop doctor` for each component between the page and the agent."""

from pathlib import Path
from typing import NamedTuple

from patchloop.annotations.agent_config import CONFIG_FILES, is_connected
from patchloop.annotations.autofix.browser import open_browser
from patchloop.annotations.client import Client
from patchloop.annotations.schema import Session
from patchloop.errors import PatchloopError
from patchloop.settings import Settings


class AnnotationCheck(NamedTuple):
    passed: bool
    name: str
    detail: str  # the remedy, if the check failed


async def run_checks(settings: Settings) -> list[AnnotationCheck]:
    return [
        *await _check_server(settings),
        _check_agent_configs(Path.cwd()),
        await _check_browser(settings),
    ]


async def _check_server(settings: Settings) -> list[AnnotationCheck]:
    try:
        async with Client(settings.server_url, token=settings.server_token) as client:
            status, sessions = await client.status(), await client.list_sessions()
    except PatchloopError as error:
        return [AnnotationCheck(False, "annotation server", str(error))]
    detail = f"{client.url}, {status.get('agentMode', 'manual')} mode"
    if status.get("folder"):
        detail += f", for {status['folder']}"
    return [
        AnnotationCheck(True, "annotation server", detail),
        _check_toolbar(client.url, sessions),
        await _check_mcp_tools(settings),
    ]


def _check_toolbar(server_url: str, sessions: list[Session]) -> AnnotationCheck:
    if sessions:
        page_url = sessions[0].url.partition("?")[0]
        return AnnotationCheck(True, "toolbar", f"has connected from {page_url}")
    script_tag = f'<script src="{server_url}/toolbar.js"></script>'
    return AnnotationCheck(False, "toolbar", f"None has connected. Add {script_tag} to your page.")


async def _check_mcp_tools(settings: Settings) -> AnnotationCheck:
    from patchloop.mcp import McpServer, connect

    token = settings.server_token
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    url = f"{settings.server_url.rstrip('/')}/mcp"
    try:
        async with connect(McpServer("patchloop", url=url, headers=headers)) as client:
            tools = {tool.remote_name: tool for tool in await client.tools()}
            await tools["agentation_list_sessions"].call({})
    except (PatchloopError, KeyError) as error:
        detail = f"A tool call to {url} failed ({error}). Restart the server."
        return AnnotationCheck(False, "MCP tools", detail)
    return AnnotationCheck(True, "MCP tools", f"{len(tools)} at {url}")


def _check_agent_configs(directory: Path) -> AnnotationCheck:
    try:
        agents = [agent for agent in CONFIG_FILES if is_connected(agent, directory)]
    except PatchloopError as error:
        return AnnotationCheck(False, "outside agents", str(error))
    remedy = "None is configured in this directory. For manual mode, run `patchloop connect`."
    return AnnotationCheck(bool(agents), "outside agents", ", ".join(agents) or remedy)


async def _check_browser(settings: Settings) -> AnnotationCheck:
    try:
        async with open_browser(settings, settings.server_url):
            return AnnotationCheck(True, "browser", "Chromium starts, for pictures and critique")
    except PatchloopError as error:
        return AnnotationCheck(False, "browser", str(error))
