"""A tool of an MCP server, and the arguments and progress of a call to it."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from patchloop.errors import PatchloopError
from patchloop.mcp.results import McpToolResult

type McpArguments = Mapping[str, Any] | str | None


@dataclass(frozen=True, slots=True)
class McpProgress:
    remote_name: str
    progress: float
    total: float | None = None
    message: str | None = None

    def __str__(self) -> str:
        total = f"/{self.total:.15g}" if self.total else ""
        return self.message or f"{self.progress:.15g}{total}"


type ProgressHandler = Callable[[McpProgress], object]
type SendToolCall = Callable[
    [str, dict[str, Any], float | None, ProgressHandler | None], Awaitable[McpToolResult]
]


@dataclass(frozen=True, slots=True)
class McpTool:
    """`name` is for the model, `remote_name` for the server. Only the user sets `parallel`."""

    name: str
    remote_name: str
    description: str
    schema_json: str = field(repr=False)
    send: SendToolCall = field(repr=False, compare=False)
    parallel: bool = False

    @property
    def parameters(self) -> dict[str, Any]:
        """The arguments' JSON Schema. Each access returns a copy, so snapshots are immutable."""
        schema: dict[str, Any] = json.loads(self.schema_json)
        return schema

    async def call(
        self,
        arguments: McpArguments = None,
        *,
        timeout: float | None = None,
        on_progress: ProgressHandler | None = None,
    ) -> McpToolResult:
        """Raise `ToolError` if the tool reports a failure, and `McpError` if the server fails."""
        parsed_arguments = parse_arguments(arguments, self.name)
        return await self.send(self.remote_name, parsed_arguments, timeout, on_progress)


def parse_arguments(arguments: McpArguments, tool_name: str) -> dict[str, Any]:
    """Convert a mapping, its JSON text or None to a dict."""
    message = "The arguments of `{}` must be a JSON object: {}."
    if arguments is None:
        return {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise PatchloopError(message.format(tool_name, error)) from error
    if not isinstance(arguments, Mapping):
        raise PatchloopError(message.format(tool_name, f"got {type(arguments).__name__}"))
    return dict(arguments)
