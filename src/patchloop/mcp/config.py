"""Load the user's MCP servers from `config.toml` and from the common `mcpServers` JSON format."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from patchloop.errors import PatchloopError
from patchloop.mcp.server import McpServer
from patchloop.settings import Settings, get_config_directory
from patchloop.text import read_text_file

MAX_FILE_BYTES = 250_000

_ENV_REFERENCE = re.compile(r"\$\{(?:env:)?(?P<name>[^}]+?)(?::-(?P<default>[^}]*))?\}")
_TRANSPORT_ALIASES = {"local": "stdio", "remote": None, "streamablehttp": "http"}
# Passed to `McpServer` unchanged.
_PASS_THROUGH_FIELDS = (
    "parallel",
    "include_tools",
    "exclude_tools",
    "timeout",
    "connect_timeout",
    "max_tools",
)
# Field names by the result of `_normalize_key`, including other clients' names.
_KEY_ALIASES = {
    "type": "transport",
    "environment": "env",
    "serverurl": "url",
    "httpurl": "url",
    "connecttimeout": "connect_timeout",
    "maxtools": "max_tools",
    "includetools": "include_tools",
    "enabledtools": "include_tools",
    "excludetools": "exclude_tools",
    "disabledtools": "exclude_tools",
}


class _McpServerConfig(msgspec.Struct, forbid_unknown_fields=True):
    command: str | list[str] = []
    args: list[str | int | float] = []
    env: dict[str, str | bool | int | float] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    transport: str = ""
    enabled: bool = True
    disabled: bool = False
    risk: str | None = None
    parallel: bool | list[str] | None = None
    include_tools: list[str] | None = None
    exclude_tools: list[str] | None = None
    timeout: float | None = None
    connect_timeout: float | None = None
    max_tools: int | None = None
    legacy: bool = False


def load_servers(settings: Settings) -> list[McpServer]:
    """Read `mcp.json`, `config.toml` and `settings.mcp_config`. A later file overrides by name."""
    # Not the current directory, where `npx` and `python -m` would run the repository's code.
    neutral_cwd = settings.home / "mcp"
    json_path = get_config_directory() / "mcp.json"
    sources = [
        (json_path, _read_json_config(json_path) if json_path.exists() else {}, neutral_cwd),
        (get_config_directory() / "config.toml", settings.mcp_servers, neutral_cwd),
    ]
    if custom_path := settings.mcp_config:
        custom_cwd = neutral_cwd if custom_path == json_path else custom_path.parent
        sources.append((custom_path, _read_json_config(custom_path), custom_cwd))
    definitions = {
        name: (table, config_path, default_cwd)
        for config_path, tables, default_cwd in sources
        for name, table in tables.items()
    }
    servers = []
    for name, (table, config_path, default_cwd) in definitions.items():
        try:
            servers.append(_build_server(name, table, config_path, default_cwd))
        except PatchloopError as error:
            raise PatchloopError(f"{error} Correct it in {config_path}.") from error
    if any(server.cwd == neutral_cwd for server in servers):
        neutral_cwd.mkdir(parents=True, exist_ok=True)
    return servers


def _read_json_config(path: Path) -> dict[str, Any]:
    """Return the table of each server, by name."""
    import json5

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise PatchloopError(f"{path} is over {MAX_FILE_BYTES:,} bytes. Keep only the servers.")
        text = read_text_file(path)
        document = json5.loads(text if text.strip() else "{}", allow_duplicate_keys=False)
    except (OSError, ValueError, RecursionError) as error:
        raise PatchloopError(f"Cannot read {path} as UTF-8 JSON: {error}.") from error
    if document == {}:
        return {}
    if isinstance(document, dict):
        sections = {_normalize_key(key): value for key, value in document.items()}
        if isinstance(tables := sections.get("mcpservers", sections.get("servers")), dict):
            return tables
    raise PatchloopError(f'{path} must look like {{"mcpServers": {{"NAME": {{…}}}}}}.')


def _build_server(name: str, table: object, config_path: Path, default_cwd: Path) -> McpServer:
    # A JSON file may be shared with other clients, which have keys of their own.
    config = _parse_server_config(name, table, ignore_unknown_keys=config_path.suffix != ".toml")
    enabled = config.enabled and not config.disabled

    def expand_variables(value: object) -> str:
        text = str(value).lower() if isinstance(value, bool) else str(value)
        return _ENV_REFERENCE.sub(resolve_variable, text) if enabled else text

    def resolve_variable(match: re.Match[str]) -> str:
        value = os.environ.get(match["name"]) or match["default"]
        if value is None and match["name"] not in os.environ:
            raise PatchloopError(f"MCP server `{name}` uses the unset variable {match['name']}.")
        return value or ""

    def expand_path(value: object) -> str:
        # `Path` would collapse the `//` in an argument that is a URL.
        return os.path.expanduser(expand_variables(value))  # noqa: PTH111

    command, env, cwd = [], {}, None
    if config.command:
        command = [expand_path(argument) for argument in [*_split_command(config), *config.args]]
    if command:
        env = {key: expand_variables(value) for key, value in config.env.items()}
        cwd = default_cwd
    if config.cwd:
        cwd = config_path.parent / expand_path(config.cwd)
    transport = _normalize_key(config.transport)
    overrides = {
        key: value for key in _PASS_THROUGH_FIELDS if (value := getattr(config, key)) is not None
    }
    if config.risk is not None:
        overrides["risk"] = config.risk.strip().lower()
    return McpServer(
        name,
        command=command,
        env=env,
        cwd=cwd,
        url=expand_variables(config.url).strip() if config.url else None,
        headers={key: expand_variables(value).strip() for key, value in config.headers.items()},
        transport=_TRANSPORT_ALIASES.get(transport, transport or None),
        enabled=enabled,
        options={"mode": "legacy"} if config.legacy else {},
        **overrides,
    )


def _parse_server_config(
    name: str, table: object, *, ignore_unknown_keys: bool
) -> _McpServerConfig:
    if isinstance(table, Mapping):
        table = {
            _KEY_ALIASES.get(_normalize_key(key), _normalize_key(key)): value
            for key, value in table.items()
            if value is not None
        }
        if ignore_unknown_keys:
            known_keys = _McpServerConfig.__struct_fields__
            table = {key: value for key, value in table.items() if key in known_keys}
    try:
        return msgspec.convert(table, _McpServerConfig, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise PatchloopError(f"MCP server `{name}` has an invalid value. {error}.") from error


def _split_command(config: _McpServerConfig) -> list[str]:
    """Split a `command` string like a shell, unless there are `args` or it is an existing path."""
    if not isinstance(config.command, str):
        return config.command
    if config.args or Path(config.command).exists():
        return [config.command.strip()]
    try:
        return shlex.split(config.command)
    except ValueError as error:
        raise PatchloopError(f"An MCP server's `command` cannot be split: {error}.") from error


def _normalize_key(key: str) -> str:
    return re.sub(r"[-_\s]", "", key).lower()
