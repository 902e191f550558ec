"""Adapt MCP tools to the tools that an agent offers to its model."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from patchloop import mcp
from patchloop.agent.permissions import PermissionChecker
from patchloop.agent.tool import (
    AgentTool,
    AgentToolResult,
    Arguments,
    ToolImage,
    strip_schema_titles,
)
from patchloop.errors import PatchloopError
from patchloop.events import Action, Emit, Notice, ignore_event
from patchloop.mcp.schemas import PortableSchema, make_portable_schema
from patchloop.mcp.search import format_tool_overview, rank_tools
from patchloop.mcp.tool import parse_arguments
from patchloop.text import decode_text
from patchloop.workspace.process import truncate_middle

# Above either limit, the model gets `mcp_find` and `mcp_call` instead of every tool's schema.
MAX_OFFERED_TOOLS = 40
MAX_OFFERED_BYTES = 32_000

MAX_DESCRIPTION_BYTES = 4_000
MAX_TEXT_BYTES = 50_000
MAX_IMAGES = 8
MAX_IMAGE_BYTES = 3_750_000  # 5 MB in base64, which is Anthropic's limit

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_ANY_OBJECT_SCHEMA = {"type": "object", "properties": {}, "additionalProperties": True}
_MAX_MATCHES_WITH_SCHEMA = 5
_MAX_MATCHES_WITH_NAME_ONLY = 40
_PROGRESS_INTERVAL_SECONDS = 1


async def build_mcp_tools(
    toolbox: mcp.Toolbox, permission_checker: PermissionChecker, emit: Emit = ignore_event
) -> Sequence[AgentTool]:
    """Return the MCP tools for one turn. A tool that could never be allowed is not offered."""
    snapshot = await toolbox.tools()
    tools = {entry.name: _adapt_tool(entry, toolbox, emit) for entry in snapshot.entries}
    permitted_entries = [
        entry
        for entry in snapshot.entries
        if permission_checker.may_allow_action(tools[entry.name].build_action({}))
    ]
    total_size = sum(len(_format_declaration(tools[entry.name])) for entry in permitted_entries)
    if len(permitted_entries) <= MAX_OFFERED_TOOLS and total_size <= MAX_OFFERED_BYTES:
        offered_names = {entry.name for entry in permitted_entries}
        return [replace(tool, offered=tool.name in offered_names) for tool in tools.values()]
    find_tool = _build_find_tool(permitted_entries, tools, max_overview_size=total_size // 25)
    return [find_tool, _build_call_tool(snapshot, tools), *tools.values()]


@lru_cache(maxsize=1024)  # every turn converts the same schemas
def _convert_schema(schema_json: str) -> PortableSchema:
    try:
        return make_portable_schema(strip_schema_titles(json.loads(schema_json)))
    except RecursionError:  # the server still validates the arguments and reports errors
        return PortableSchema(_ANY_OBJECT_SCHEMA, {})


def _adapt_tool(entry: mcp.RegistryEntry, toolbox: mcp.Toolbox, emit: Emit) -> AgentTool:
    portable_schema = _convert_schema(entry.tool.schema_json)
    [server] = [server for server in toolbox.list() if server.name == entry.server]
    next_report_time = 0.0

    def report_progress(progress: mcp.McpProgress) -> None:
        nonlocal next_report_time
        if (now := time.monotonic()) >= next_report_time:
            next_report_time = now + _PROGRESS_INTERVAL_SECONDS
            emit(Notice(server.redact_secrets(f"{entry.qualified_name}: {progress}")[:300]))

    def build_action(arguments: Arguments) -> Action:
        arguments = portable_schema.restore_argument_names(arguments)
        return Action("mcp", entry.qualified_name, arguments, entry.risk)

    async def call_tool(arguments: Arguments) -> AgentToolResult:
        try:
            arguments = portable_schema.restore_argument_names(arguments)
            result = await toolbox.call(entry, arguments, on_progress=report_progress)
        except mcp.ToolError as error:
            return AgentToolResult(truncate_middle(error.text, MAX_TEXT_BYTES), failed=True)
        except mcp.McpError as error:
            emit(Notice(str(error)))
            return AgentToolResult(str(error), failed=True)
        return _convert_result(result, server)

    return AgentTool(
        name=entry.name,
        description=truncate_middle(entry.tool.description, MAX_DESCRIPTION_BYTES),
        parameters=portable_schema.schema,
        run=call_tool,
        build_action=build_action,
        offered=False,
        parallel=entry.parallel,
        may_write=entry.risk != "read",
    )


def _convert_result(result: mcp.McpToolResult, server: mcp.McpServer) -> AgentToolResult:
    lines: list[str] = []
    images: list[ToolImage] = []
    for part in result.parts:
        if isinstance(part, str):
            lines.append(part)
        elif part.media_type.startswith("text/") or part.media_type.endswith(("json", "xml")):
            lines += [str(part), decode_text(part.data)]
        elif part.media_type not in _IMAGE_TYPES:
            lines.append(f"{part} cannot be shown.")
        elif not 0 < len(part.data) <= MAX_IMAGE_BYTES or len(images) == MAX_IMAGES:
            lines.append(f"{part} is past the limits on images.")
        else:
            lines.append(str(part))
            images.append(ToolImage(part.data, part.media_type))
    text = truncate_middle(server.redact_secrets("\n".join(lines)), MAX_TEXT_BYTES)
    return AgentToolResult(text, images=tuple(images))


def _format_declaration(tool: AgentTool) -> str:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def _build_find_tool(
    entries: Sequence[mcp.RegistryEntry], tools: dict[str, AgentTool], max_overview_size: int
) -> AgentTool:
    """Return `mcp_find`, which searches `entries` and returns the best matches' schemas."""

    async def find_tools(arguments: Arguments) -> AgentToolResult:
        names = [entry.name for entry in rank_tools(entries, str(arguments.get("query") or ""))]
        if not names:
            return AgentToolResult(f"None fits. There are:\n{format_tool_overview(entries, 8_000)}")
        lines = [_format_declaration(tools[name]) for name in names[:_MAX_MATCHES_WITH_SCHEMA]]
        if other_names := names[_MAX_MATCHES_WITH_SCHEMA:]:
            listing = ", ".join(other_names[:_MAX_MATCHES_WITH_NAME_ONLY])
            lines.append(f"{len(other_names)} more, best first: {listing}")
        return AgentToolResult("\n".join(lines))

    return AgentTool(
        name="mcp_find",
        description="Get the parameters of further tools, by keywords or exact names.\n"
        + format_tool_overview(entries, max_overview_size),
        parameters={
            "type": "object",
            "properties": {"query": {"type": "string"}},
            "required": ["query"],
        },
        run=find_tools,
        build_action=lambda arguments: Action("read", "mcp_find", arguments, "read"),
        parallel=True,
        may_write=False,
    )


def _build_call_tool(snapshot: mcp.RegistrySnapshot, tools: dict[str, AgentTool]) -> AgentTool:
    """Return `mcp_call`, which delegates both the call and its permission check to a named tool."""

    def resolve_target(arguments: Arguments) -> tuple[AgentTool, Arguments]:
        try:
            tool = tools[snapshot.find(str(arguments.get("tool"))).name]
        except PatchloopError as error:
            raise PatchloopError(f"{error} Get its name from mcp_find.") from error
        # Some models put the target's arguments next to `tool` instead of under `arguments`.
        inline_arguments = {key: value for key, value in arguments.items() if key != "tool"}
        return tool, parse_arguments(arguments.get("arguments", inline_arguments), tool.name)

    def build_action(arguments: Arguments) -> Action:
        tool, tool_arguments = resolve_target(arguments)
        return tool.build_action(tool_arguments)

    async def call_target(arguments: Arguments) -> AgentToolResult:
        tool, tool_arguments = resolve_target(arguments)
        return await tool.run(tool_arguments)

    return AgentTool(
        name="mcp_call",
        description="Call a tool that mcp_find gave.",
        parameters={
            "type": "object",
            "properties": {"tool": {"type": "string"}, "arguments": _ANY_OBJECT_SCHEMA},
            "required": ["tool", "arguments"],
        },
        run=call_target,
        build_action=build_action,
        parallel=all(tool.parallel for tool in tools.values()),
        may_write=any(tool.may_write for tool in tools.values()),
    )
