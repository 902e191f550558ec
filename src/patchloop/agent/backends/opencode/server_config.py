"""The configuration of a started server: the user's, with the overrides that patchloop needs."""

import json
from typing import Any

from patchloop.agent.backends.opencode.config_file import OpenCodeConfigFile
from patchloop.agent.backends.opencode.schemas import JsonObject

# These features would run programs outside the sandbox, or upload the conversation.
_DISABLED_FEATURES: JsonObject = {
    "autoupdate": False,
    "share": "disabled",
    "snapshot": False,
    "lsp": False,
    "formatter": False,
}
_KEYS_HANDLED_BY_AGENT = ("mcp", "model", "small_model")
_READ_ONLY_AGENTS = ("plan", "explore")


def build_server_config(
    user_config: OpenCodeConfigFile, providers: JsonObject, major_version: int
) -> JsonObject:
    config = {
        key: value
        for key, value in user_config.expand_data().items()
        if value is not None and key not in _KEYS_HANDLED_BY_AGENT
    }
    config |= _DISABLED_FEATURES
    config["provider"] = {**config.get("provider", {}), **providers}
    if "enabled_providers" in config:
        config["enabled_providers"] = [*config["enabled_providers"], *providers]
    if major_version >= 2:
        return config
    # In 1.x a subagent ignores the ask rules of its session, so the config needs `"*": "ask"`.
    # That rule overrides the denials of OpenCode's built-in agents, so those are restated.
    config.pop("permissions", None)
    agents: JsonObject = {name: {} for name in _READ_ONLY_AGENTS} | config.get("agent", {})
    config["agent"] = {
        name: _require_permission_requests(
            agent, {"edit": "deny"} if name in _READ_ONLY_AGENTS else {}
        )
        for name, agent in agents.items()
    }
    return _require_permission_requests(config, {"*": "ask"})


def serialize_server_config(config: JsonObject) -> str:
    """Escape `{env:` and `{file:`, so that OpenCode does not expand the values a second time."""
    return json.dumps(config).replace("{env:", "\\u007benv:").replace("{file:", "\\u007bfile:")


def _require_permission_requests(section: JsonObject, default_rules: JsonObject) -> JsonObject:
    """Return `section`, the whole config or one agent, with ask in place of each allow."""
    tools = section.get("tools") or {}
    rules = {tool: "deny" for tool, is_enabled in tools.items() if not is_enabled}
    table = section.get("permission") or {}
    rules |= _replace_allow_with_ask(table if isinstance(table, dict) else {"*": table})
    remaining_defaults = {key: value for key, value in default_rules.items() if key not in rules}
    return {**section, "permission": remaining_defaults | rules, "tools": {}}


def _replace_allow_with_ask(rules: Any) -> Any:
    if isinstance(rules, dict):
        return {key: _replace_allow_with_ask(value) for key, value in rules.items()}
    return "ask" if rules == "allow" else rules
