"""Translates OpenCode's tool calls into actions, and checks them with the `PermissionChecker`.

The patterns in OpenCode's own permission requests are ignored.
"""

import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import httpx2

from patchloop.agent.backend import SessionConfig
from patchloop.agent.backends.opencode.config_rules import POLICY_TOOLS
from patchloop.agent.backends.opencode.schemas import JsonObject, ToolCallState
from patchloop.agent.proxy.paths import PathMap
from patchloop.agent.tool import AgentTool
from patchloop.agent.webfetch import resolve_permitted_address
from patchloop.errors import PatchloopError
from patchloop.events import Action, Emit, Permission
from patchloop.workspace.edits import Refused
from patchloop.workspace.files import FileAccess

_NORMALIZED_TOOL_NAMES = {
    "shell": "bash",
    "grep": "search",
    "subagent": "task",
    "patch": "apply_patch",
}
_NORMALIZED_ARGUMENT_NAMES = {"filePath": "path", "oldString": "old", "newString": "new"}
_EDIT_TOOLS = ("edit", "write", "apply_patch", "multiedit")
_READ_TOOLS = ("read", "search", "glob", "list", "lsp")
_TOOLS_WITHOUT_ACTIONS = ("task", "todowrite", "todoread", "skill")
_PATCH_PATH_PATTERN = re.compile(
    r"^\s*\*\*\* (?:(?:Add|Update|Delete) File|Move to):(.*)$", re.MULTILINE
)
_FILE_MENTION_PATTERN = re.compile(r"(?<![\w`])@(\.?[^\s`,.]*(?:\.[^\s`,.]+)*)", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class ToolCallAuthorizer:
    config: SessionConfig
    files: FileAccess
    path_map: PathMap
    uses_sandbox: bool
    session_ids: Collection[str] = ()  # a live view of the turn's session and its descendants
    bridged_tools: Mapping[str, AgentTool] = field(default_factory=dict)  # by OpenCode's names
    external_servers: Sequence[str] = ()  # an attached server's own MCP servers
    hidden_paths: Sequence[Path] = ()  # what the server's process cannot see
    allowed_subagents: Sequence[str] | None = None  # None allows all

    def normalize_name(self, call: ToolCallState) -> str:
        """Return the tool's name on the built-in back end."""
        if call.name in self.bridged_tools:
            return self.bridged_tools[call.name].name
        return _NORMALIZED_TOOL_NAMES.get(call.name, call.name)

    def normalize_arguments(self, call: ToolCallState) -> JsonObject:
        """Return the arguments with the built-in back end's names, and with host paths."""
        has_paths = self.normalize_name(call) in (*_EDIT_TOOLS, *_READ_TOOLS, "bash")
        if call.name in self.bridged_tools or not has_paths:
            return call.input
        arguments = {
            _NORMALIZED_ARGUMENT_NAMES.get(key, key): value for key, value in call.input.items()
        }
        for key in arguments.keys() & {"path", "workdir"}:
            arguments[key] = self.path_map.to_host_path(str(arguments[key] or "."))
        return arguments

    def build_command_line(self, call: ToolCallState) -> str:
        """Return the command line for a shell that starts in the session's directory."""
        arguments = self.normalize_arguments(call)
        workdir = self._resolve_relative_path(arguments.get("workdir", "."))
        command = str(arguments.get("command", ""))
        return command if workdir == "." else f"cd {shlex.quote(f'./{workdir}')}; {command}"

    async def check_permission(self, call: ToolCallState, emit: Emit) -> str | None:
        """Return None if the call may run, or else the refusal message for the model."""
        try:
            actions = self._build_actions(call)
            await self._validate_call(call, actions)
        except (PatchloopError, ValueError, OSError) as error:
            return str(error)
        for action in actions:
            if refusal := await self.config.permission_checker.check_permission(action, emit):
                return refusal
        name = self.normalize_name(call)
        if name == "bash" and self.uses_sandbox:
            await self.config.get_sandbox()  # It can be slow, and no command timeout runs yet.
        if name == "webfetch":
            return await self._check_fetch_address(actions[0].subject)
        return None

    def report_withheld_call(self, call: ToolCallState, emit: Emit) -> None:
        """Emit a denial if the policy withheld the tool. OpenCode sends no request for those."""
        try:
            [action, *_] = self._build_actions(call)
        except PatchloopError, ValueError, OSError:
            return
        checker = self.config.permission_checker
        if call.name in self.bridged_tools:
            is_withheld = not checker.may_allow_action(action)
        else:
            is_withheld = action.tool in POLICY_TOOLS and not checker.may_allow_tool(action.tool)
        if is_withheld:
            emit(Permission(action, allowed=False))

    def _build_actions(self, call: ToolCallState) -> list[Action]:
        name, arguments = self.normalize_name(call), self.normalize_arguments(call)
        if call.name in self.bridged_tools:
            return [self.bridged_tools[call.name].build_action(arguments)]
        if name in _EDIT_TOOLS:
            return [
                Action("edit", self._resolve_relative_path(path), arguments, "write")
                for path in self._list_edited_paths(name, arguments)
            ]
        if name in _READ_TOOLS:
            path = self._resolve_relative_path(arguments.get("path", "."))
            return [Action("read", path, arguments, "read")]
        if name == "bash":
            return [Action("bash", self.build_command_line(call), arguments)]
        if name == "webfetch":
            return [Action("webfetch", str(arguments.get("url", "")), arguments, "read")]
        if name in _TOOLS_WITHOUT_ACTIONS:
            return []
        candidates = [server for server in self.external_servers if name.startswith(f"{server}_")]
        server = max(candidates, key=len, default="opencode")
        return [Action("mcp", f"{server}/{name.removeprefix(f'{server}_')}", arguments)]

    def _list_edited_paths(self, tool_name: str, arguments: JsonObject) -> list[str]:
        patch_paths = _PATCH_PATH_PATTERN.findall(str(arguments.get("patchText", "")))
        if tool_name == "apply_patch" and patch_paths:
            return [self.path_map.to_host_path(path.strip()) for path in patch_paths]
        return [arguments.get("path", ".")]

    async def _validate_call(self, call: ToolCallState, actions: Sequence[Action]) -> None:
        """Raise `Refused` for a call that no policy can allow."""
        if call.name in self.bridged_tools:
            return
        # The session rules deny these, but one is offered anyway: it uses the `edit` permission.
        if call.name.startswith(("opencode_", "browser_")):
            raise Refused("This tool is off.")
        if call.input.get("background"):  # Its completion would start another turn.
            raise Refused("Nothing may run in the background. Call it again without that.")
        if self.normalize_name(call) == "task":
            self._validate_subagent_call(call.input)
        for action in actions:
            if action.tool == "edit":
                path = await self.files.resolve_writable_path(action.subject)
            elif action.tool == "read":
                path = await self.files.resolve_readable_path(action.subject)
            else:
                continue
            if any(path.is_relative_to(hidden_path) for hidden_path in self.hidden_paths):
                raise Refused(f"{action.subject} is hidden from this tool. Use the shell.")

    def _validate_subagent_call(self, arguments: JsonObject) -> None:
        allowed_subagents = self.allowed_subagents
        if (
            allowed_subagents is not None
            and arguments.get("subagent_type") not in allowed_subagents
        ):
            raise Refused("This subagent cannot be held to the policy. Do the work yourself.")
        resumed_id = str(arguments.get("task_id") or arguments.get("sessionID"))
        if resumed_id.startswith("ses") and resumed_id not in self.session_ids:
            raise Refused(f"{resumed_id} is no subagent of this session. Start a new one.")
        # 1.x attaches each file that the prompt mentions with `@`, even outside the directory.
        root = self.files.root
        for name in filter(None, _FILE_MENTION_PATTERN.findall(str(arguments.get("prompt", "")))):
            exists = any(os.path.lexists(parent / name) for parent in (root, *root.parents))
            if exists or name.startswith(("~", "/")) or ".." in name:
                raise Refused(f"Write {name} without the @, and the subagent can read it.")

    async def _check_fetch_address(self, url: str) -> str | None:
        """Return a refusal message if `url` resolves to an address that is not permitted."""
        try:
            await resolve_permitted_address(httpx2.URL(url), self.config.permission_checker)
        except (Refused, httpx2.InvalidURL, ValueError, OSError) as error:
            return f"Cannot fetch {url}: {error}"
        return None

    def _resolve_relative_path(self, path: str) -> str:
        """OpenCode resolves `..` before symbolic links, and expands `~` to its own home."""
        if path.startswith("~"):
            raise Refused(f"{path} is outside the working folder. Give a path relative to it.")
        return self.files.resolve_relative_path(os.path.normpath(path))
