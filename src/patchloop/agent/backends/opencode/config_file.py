"""Loads, edits and saves `opencode.json`."""

import copy
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from patchloop.agent.backends.opencode.config_rules import build_permission_table, parse_policy
from patchloop.agent.backends.opencode.schemas import JsonObject
from patchloop.agent.policy import Policy
from patchloop.errors import PatchloopError
from patchloop.mcp import McpServer
from patchloop.text import read_text_file
from patchloop.workspace.atomic import write_atomically

SCHEMA_URL = "https://opencode.ai/config.json"
MAX_FILE_BYTES = 1_000_000

_VARIABLE_PATTERN = re.compile(r"\{(env|file):([^}]+)\}")
_FIELD_TYPES: dict[str, type] = {
    "model": str,
    "small_model": str,
    "mcp": dict,
    "provider": dict,
    "providers": dict,
    "agent": dict,
    "tools": dict,
    "permissions": list,
    "enabled_providers": list,
    # The fields of an MCP server:
    "url": str,
    "cwd": str,
    "environment": dict,
    "headers": dict,
    "enabled": bool,
    "disabled": bool,
}
_TYPE_NAMES = {str: "a string", dict: "an object", list: "a list", bool: "true or false"}
_REPLACED_MCP_FIELDS = ("command", "environment", "cwd", "url", "headers", "disabled")


class OpenCodeConfigFile:
    """`data` holds the whole file in its order, including keys that patchloop does not know."""

    def __init__(
        self,
        data: Mapping[str, Any] | None = None,
        *,
        model: str | None = None,
        small_model: str | None = None,
        policy: Policy | None = None,
        mcp: Iterable[McpServer] = (),
    ) -> None:
        self.data: JsonObject = (
            {"$schema": SCHEMA_URL} if data is None else copy.deepcopy(dict(data))
        )
        self.path: Path | None = None
        if model:
            self.model = model
        if small_model:
            self.small_model = small_model
        if type_error := _find_type_error(self.data):
            raise PatchloopError(type_error)
        for name, agent in (self.data.get("agent") or {}).items():
            if not isinstance(agent, dict) or not isinstance(agent.get("tools") or {}, dict):
                raise PatchloopError(f"The agent `{name}` and its `tools` must be objects.")
        if policy:
            self.policy = policy
        for server in mcp:
            self.add_mcp(server)

    @classmethod
    def load(cls, path: str | Path = ".") -> Self:
        """Load a file, or a directory's `opencode.jsonc` or `opencode.json`."""
        config_path = _resolve_config_path(path)
        try:
            if config_path.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"it is over {MAX_FILE_BYTES:,} bytes")
            data = _parse_jsonc(read_text_file(config_path).strip() or "{}")
            if not isinstance(data, dict):
                raise ValueError("it must contain one JSON object")
            config = cls(data)
        except FileNotFoundError:
            raise PatchloopError(
                f"There is no {config_path}. Give the path of the file or of its directory."
            ) from None
        except (OSError, ValueError, RecursionError, PatchloopError) as error:
            cause = str(error).replace("<string>:", "line ").rstrip(".")
            raise PatchloopError(f"Cannot read {config_path}: {cause}. Correct it.") from error
        config.path = config_path
        return config

    def save(self, path: str | Path | None = None) -> Path:
        """Write plain JSON atomically. A file with comments is first copied to `.bak`."""
        config_path = _resolve_config_path(path or self.path or ".").resolve()
        try:
            text = json.dumps(self.data, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
            if config_path.exists() and not _is_plain_json(config_path):
                shutil.copy(config_path, f"{config_path}.bak")
            # `backslashreplace` writes a lone surrogate as its JSON escape.
            write_atomically(config_path, text.encode(errors="backslashreplace"))
        except (OSError, ValueError, TypeError) as error:
            raise PatchloopError(f"Cannot save {config_path}: {error}. It is unchanged.") from error
        return config_path

    @property
    def model(self) -> str | None:
        return self._expand_variables(self.data.get("model")) or None

    @model.setter
    def model(self, model: str) -> None:
        self.data["model"] = model

    @property
    def small_model(self) -> str | None:
        return self._expand_variables(self.data.get("small_model")) or None

    @small_model.setter
    def small_model(self, model: str) -> None:
        self.data["small_model"] = model

    @property
    def provider_names(self) -> set[str]:
        return {*(self.data.get("provider") or ()), *(self.data.get("providers") or ())}

    @property
    def policy(self) -> Policy | None:
        """None if the file has no permission rules."""
        return parse_policy(self.expand_data(), list(self._mcp_entries))

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self.data["permission"] = build_permission_table(policy, self.data.get("permission"))

    @property
    def mcp(self) -> list[McpServer]:
        return list(self._parse_mcp_servers())

    def add_mcp(self, server: McpServer) -> None:
        """Add or replace the server. Fields of its entry that patchloop does not set are kept."""
        fields: JsonObject
        if server.command:
            fields = {
                "type": "local",
                "command": list(server.command),
                "environment": dict(server.env),
                "cwd": str(server.cwd or ""),
            }
        elif server.url:
            fields = {"type": "remote", "url": server.url, "headers": dict(server.headers)}
        else:
            raise PatchloopError(
                f"MCP server `{server.name}` needs a command or a URL to be saved."
            )
        self.data["mcp"] = self.data.get("mcp") or {}
        previous_entry = self._mcp_entries.get(server.name, {})
        entry = {
            key: value for key, value in previous_entry.items() if key not in _REPLACED_MCP_FIELDS
        }
        entry |= {key: value for key, value in fields.items() if value}
        if self._mcp_entries is self.data["mcp"]:
            entry["enabled"] = server.enabled
        else:
            entry["disabled"] = not server.enabled
        self._mcp_entries[server.name] = entry

    def remove_mcp(self, name: str) -> None:
        if self._mcp_entries.pop(name, None) is None:
            raise PatchloopError(f"There is no MCP server `{name}`. See `config.mcp`.")

    def expand_data(self) -> JsonObject:
        """Return a copy of `data` with `{env:NAME}` and `{file:path}` expanded."""
        return dict(self._expand_variables(self.data))

    @property
    def _mcp_entries(self) -> JsonObject:
        """The table `mcp`, or `mcp.servers` in the format of 2.x."""
        table = self.data.get("mcp")
        if not isinstance(table, dict):
            return {}
        nested_table = table.get("servers")
        is_nested = isinstance(nested_table, dict) and "type" not in nested_table
        return table["servers"] if is_nested else table

    @property
    def _base_directory(self) -> Path:
        return self.path.parent if self.path else Path.cwd()

    def _parse_mcp_servers(self) -> Iterator[McpServer]:
        for name, raw_entry in self._mcp_entries.items():
            if not isinstance(raw_entry, dict) or _find_type_error(raw_entry):
                raise PatchloopError(
                    f"MCP server `{name}` has a value of the wrong type. Correct it."
                )
            enabled = (
                raw_entry.get("enabled") is not False and raw_entry.get("disabled") is not True
            )
            if not enabled and not raw_entry.keys() & {"command", "url"}:
                continue  # The entry only disables a server that another file defines.
            entry = self._expand_variables(raw_entry) if enabled else raw_entry
            has_cwd = entry.get("command") and (entry.get("cwd") or self.path)
            yield McpServer(
                name,
                command=entry.get("command") or (),
                env=entry.get("environment") or {},
                cwd=self._base_directory / (entry.get("cwd") or "") if has_cwd else None,
                url=entry.get("url"),
                headers=entry.get("headers") or {},
                enabled=enabled,
                timeout=_parse_timeout_seconds(name, entry.get("timeout")),
            )

    def _expand_variables(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._expand_variables(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expand_variables(item) for item in value]
        if isinstance(value, str):
            return _VARIABLE_PATTERN.sub(self._resolve_variable, value)
        return value

    def _resolve_variable(self, match: re.Match[str]) -> str:
        source, name = match.groups()
        if source == "env":
            return os.environ.get(name, "")
        try:
            return read_text_file(self._base_directory / Path(name).expanduser()).strip()
        except (OSError, ValueError) as error:
            raise PatchloopError(f"Cannot expand {match[0]}: {error}. Correct it.") from error


def _find_type_error(table: JsonObject) -> str | None:
    for key, expected_type in _FIELD_TYPES.items():
        if table.get(key) is not None and not isinstance(table[key], expected_type):
            return f"`{key}` must be {_TYPE_NAMES[expected_type]}."
    return None


def _parse_timeout_seconds(server_name: str, timeout: Any) -> float:
    """`timeout` is in milliseconds. In 2.x it can be an object with a value for each phase."""
    milliseconds = timeout.get("execution") if isinstance(timeout, dict) else timeout
    try:
        return McpServer.timeout if milliseconds is None else float(milliseconds) / 1000
    except TypeError, ValueError, OverflowError:
        raise PatchloopError(
            f"The `timeout` of MCP server `{server_name}` must be a number of milliseconds."
        ) from None


def _resolve_config_path(file_or_directory: str | Path) -> Path:
    path = Path(file_or_directory).expanduser().absolute()
    if not path.is_dir():
        return path
    jsonc_path = path / "opencode.jsonc"
    return jsonc_path if jsonc_path.exists() else path / "opencode.json"


def _parse_jsonc(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        import json5  # about 100 times slower than `json`

        return json5.loads(text)


def _is_plain_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return False
    return True
