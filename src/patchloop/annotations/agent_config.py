"""Register `patchloop mcp` in the project-level configuration files of other agents."""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import json5

from patchloop.errors import PatchloopError
from patchloop.languages.syntax import parse_source

# For each agent, the first existing file is used, or else the last one is created.
CONFIG_FILES = {
    "opencode": ("opencode.jsonc", "opencode.json"),
    "claude": (".mcp.json",),
    "cursor": (".cursor/mcp.json",),
}
_SERVER_NAME = "patchloop"
_OPENCODE_TIMEOUT_MS = 400_000  # longer than the longest watch
_INDENT = "  "


def find_config_file(agent: str, directory: Path) -> Path:
    paths = [directory / name for name in CONFIG_FILES[agent]]
    return next((path for path in paths if path.exists()), paths[-1])


def build_launch_command() -> list[str]:
    """Avoid an absolute path if possible, so that a team can share the configuration file."""
    executable = shutil.which("patchloop")
    # An editor does not activate a virtual environment, so it would not find an executable there.
    if executable and not (Path(executable).parent.parent / "pyvenv.cfg").exists():
        return ["patchloop", "mcp"]
    return [sys.executable, "-P", "-m", "patchloop", "mcp"]


def render_connected_config(agent: str, path: Path, command: Sequence[str]) -> str | None:
    """Return the file's text with patchloop's entry, or None if the entry is up to date."""
    key_path, current_entry = _read_server_entry(agent, path)
    if agent == "opencode":
        entry = {"type": "local", "command": list(command), "timeout": _OPENCODE_TIMEOUT_MS}
    else:
        entry = {"type": "stdio", "command": command[0], "args": list(command[1:])}
    if isinstance(current_entry, dict) and "command" in current_entry:
        entry = current_entry | entry
    if entry == current_entry:
        return None
    return _set_jsonc_value(_read_config_text(path), key_path, entry)


def is_connected(agent: str, directory: Path) -> bool:
    _, entry = _read_server_entry(agent, find_config_file(agent, directory))
    return entry is not None


def _read_config_text(path: Path) -> str:
    """Preserve line endings and a BOM. Both json5 and tree-sitter treat them as whitespace."""
    text = path.read_bytes().decode() if path.exists() else ""
    return text if text.strip("\ufeff \t\r\n") else "{}\n"


def _read_server_entry(agent: str, path: Path) -> tuple[list[str], Any]:
    """Return the key path of patchloop's entry, and its current value or None."""
    try:
        config = json5.loads(_read_config_text(path), allow_duplicate_keys=False)
    except (ValueError, RecursionError) as error:
        raise PatchloopError(f"{path} is not valid UTF-8 JSON: {error}. Fix it first.") from error
    key_path = ["mcp" if agent == "opencode" else "mcpServers"]
    servers = config.get(key_path[0], {}) if isinstance(config, dict) else None
    if agent == "opencode" and isinstance(servers, dict) and "servers" in servers:  # OpenCode 2
        key_path, servers = [*key_path, "servers"], servers["servers"]
    if not isinstance(servers, dict):
        raise PatchloopError(f"`{'.'.join(key_path)}` in {path} must be an object. Fix it first.")
    return [*key_path, _SERVER_NAME], servers.get(_SERVER_NAME)


def _set_jsonc_value(text: str, key_path: Sequence[str], value: object) -> str:
    """Set one value and preserve the user's comments and formatting, which json5 would drop."""
    source = f"({text}\n)".encode()  # in parentheses, it parses as a JavaScript expression
    tree = parse_source("config.js", source)
    assert tree
    expression = tree.root_node.children[0].children[0]
    node = next(child for child in expression.children if child.type == "object")
    for depth, key in enumerate(key_path):
        value_nodes = {
            (pair.children[0].text or b"").decode().strip("\"'"): pair.children[-1]
            for pair in node.children
            if pair.type == "pair"
        }
        if key not in value_nodes:
            for nested_key in reversed(key_path[depth + 1 :]):
                value = {nested_key: value}
            member = f'"{key}": {_format_json(value, depth + 1)}'
            suffix = "," if value_nodes else "\n" + _INDENT * depth
            replacement = f"\n{_INDENT * (depth + 1)}{member}{suffix}"
            start = end = node.start_byte + 1
            break
        node = value_nodes[key]
    else:
        replacement = _format_json(value, len(key_path))
        start, end = node.start_byte, node.end_byte
    if "\r\n" in text:
        replacement = replacement.replace("\n", "\r\n")
    return source[1:start].decode() + replacement + source[end:-2].decode()


def _format_json(value: object, depth: int) -> str:
    text = json.dumps(value, indent=_INDENT, ensure_ascii=False)
    return text.replace("\n", "\n" + _INDENT * depth)
