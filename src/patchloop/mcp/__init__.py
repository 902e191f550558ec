"""Tools from Model Context Protocol servers. The `mcp` package is imported on first connection."""

from patchloop.mcp.client import McpClient, connect
from patchloop.mcp.config import load_servers
from patchloop.mcp.errors import McpError, ToolError
from patchloop.mcp.registry import Registry, RegistryEntry, RegistrySnapshot, Signal, ToolSource
from patchloop.mcp.results import McpToolResult, Media
from patchloop.mcp.server import McpServer
from patchloop.mcp.tool import McpProgress, McpTool
from patchloop.mcp.toolbox import McpServerStatus, Toolbox

__all__ = [
    "McpClient",
    "McpError",
    "McpProgress",
    "McpServer",
    "McpServerStatus",
    "McpTool",
    "McpToolResult",
    "Media",
    "Registry",
    "RegistryEntry",
    "RegistrySnapshot",
    "Signal",
    "ToolError",
    "ToolSource",
    "Toolbox",
    "connect",
    "load_servers",
]
