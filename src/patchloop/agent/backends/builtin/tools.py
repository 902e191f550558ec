"""The built-in tools. Each function's name, signature and docstring is sent to the model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from patchloop.agent.backend import SessionConfig
from patchloop.agent.tool import (
    BASH_OUTPUT_BYTES,
    AgentTool,
    AgentToolResult,
    Arguments,
    FunctionSchema,
)
from patchloop.events import Action, Emit
from patchloop.settings import Settings
from patchloop.workspace.files import FileAccess

_schema_cache: dict[str, FunctionSchema] = {}  # slow to build, and identical in every turn


def build_builtin_tools(config: SessionConfig, settings: Settings, emit: Emit) -> list[AgentTool]:
    files = FileAccess(config.directory, settings, config.get_sandbox)

    async def read(path: str, start: int | None = None, end: int | None = None) -> str:
        """Read a file, optionally lines `start` to `end`, or list a folder."""
        return await files.read_file(path, start, end)

    async def search(pattern: str, path: str | None = None) -> str:
        """Find the lines that match a regular expression, in all files or under `path`."""
        return await files.search_files(pattern, path)

    async def edit(path: str, old: str, new: str) -> str:
        """Replace `old`, which must occur once in the file, with `new`."""
        return await files.edit_file(path, old, new)

    async def write(path: str, content: str) -> str:
        """Create a file, or replace all of it."""
        return await files.write_file(path, content)

    async def bash(command: str) -> AgentToolResult:
        """Run a command in a new shell in the working folder. There is no network or input."""
        sandbox = await config.get_sandbox()
        result = await sandbox.run_command(
            command, timeout=settings.command_timeout, output_limit=BASH_OUTPUT_BYTES
        )
        status_line = (
            f"[exit code {result.exit_code}]" if not result.ok or not result.output else ""
        )
        if result.timed_out:
            status_line = f"[timed out after {settings.command_timeout:g} s and was stopped]"
        return AgentToolResult(
            f"{result.output.rstrip()}\n{status_line}".strip("\n"), failed=not result.ok
        )

    async def webfetch(url: str) -> str:
        """Fetch a web page as text."""
        from patchloop.agent.webfetch import fetch_page

        return await fetch_page(url, config.permission_checker, emit)

    def build_read_action(arguments: Arguments) -> Action:
        return Action("read", str(arguments.get("path") or "."), arguments, "read")

    def build_edit_action(arguments: Arguments) -> Action:
        return Action(
            "edit", files.resolve_relative_path(str(arguments.get("path", ""))), arguments, "write"
        )

    def build_bash_action(arguments: Arguments) -> Action:
        return Action("bash", str(arguments.get("command", "")), arguments)

    def build_fetch_action(arguments: Arguments) -> Action:
        return Action("webfetch", str(arguments.get("url", "")), arguments, "read")

    def build_tool(
        function: Callable[..., Any], build_action: Callable[..., Action], **attributes: Any
    ) -> AgentTool:
        if (name := function.__name__) not in _schema_cache:
            _schema_cache[name] = FunctionSchema(function)
        return replace(
            _schema_cache[name].build_tool(function), build_action=build_action, **attributes
        )

    may_allow_tool = config.permission_checker.may_allow_tool
    return [
        build_tool(read, build_read_action, may_write=False),
        build_tool(search, build_read_action, may_write=False),
        build_tool(edit, build_edit_action, offered=may_allow_tool("edit")),
        build_tool(write, build_edit_action, offered=may_allow_tool("edit")),
        build_tool(bash, build_bash_action, offered=may_allow_tool("bash")),
        build_tool(
            webfetch, build_fetch_action, offered=may_allow_tool("webfetch"), may_write=False
        ),
    ]
