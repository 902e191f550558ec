"""Converts between a `Policy` and the permission rules of `opencode.json`.

In OpenCode the last matching rule wins, and the default is allow. In a `Policy` deny overrides
ask, ask overrides allow, and the default is ask. Where no exact conversion exists, the result is
stricter than the input.
"""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from patchloop.agent.backends.opencode.schemas import JsonObject, PermissionRule
from patchloop.agent.policy import Policy
from patchloop.errors import PatchloopError
from patchloop.mcp.names import sanitize_name

POLICY_TOOLS = ("edit", "bash", "webfetch")  # named alike in a `Policy` and in OpenCode's rules

_EFFECTS = ("allow", "ask", "deny")
_TOOL_ALIASES = {"shell": "bash", "write": "edit", "patch": "edit"}
_ANY_MCP_TOOL = "*_*"


def parse_policy(config: JsonObject, mcp_server_names: Sequence[str]) -> Policy | None:
    """Return None if `config` has no permission rules."""
    if not (rules := list(_parse_rules(config))):
        return None
    rules_by_effect: dict[str, list[str]] = {effect: [] for effect in _EFFECTS}
    for tool in POLICY_TOOLS:
        tool_rules = [
            (rule.pattern, rule.effect) for rule in rules if fnmatchcase(tool, rule.permission)
        ]
        _add_policy_rules(rules_by_effect, f"{tool}:", tool_rules)
    for server_name in mcp_server_names:
        prefix, server_rules = f"{sanitize_name(server_name)}_", []
        for rule in rules:
            if rule.permission.startswith(prefix):
                server_rules.append((rule.permission.removeprefix(prefix), rule.effect))
            elif rule.permission.endswith("*") and fnmatchcase(prefix, rule.permission):
                server_rules.append(("*", rule.effect))
        _add_policy_rules(rules_by_effect, f"mcp:{server_name}/", server_rules)
    return Policy(
        allow=rules_by_effect["allow"], ask=rules_by_effect["ask"], deny=rules_by_effect["deny"]
    )


def build_permission_table(policy: Policy, previous_table: object) -> JsonObject:
    """Return the value of `permission`, keeping the rules of `previous_table` for other tools."""
    tool_tables, mcp_table = _convert_policy_rules(policy)
    if isinstance(previous_table, dict):
        other_rules = dict(previous_table)
    else:
        other_rules = {"*": previous_table} if previous_table else {}
    for key in (*tool_tables, *mcp_table, _ANY_MCP_TOOL):
        other_rules.pop(key, None)
    # The most general rules come first, because the last match wins.
    defaults = {"*": other_rules.pop("*")} if "*" in other_rules else {}
    if mcp_table.get(_ANY_MCP_TOOL) != "deny":
        defaults[_ANY_MCP_TOOL] = mcp_table.pop(_ANY_MCP_TOOL, "ask")
    if defaults.get(_ANY_MCP_TOOL) == "allow":  # That pattern also matches these two permissions.
        defaults |= {"external_directory": "ask", "doom_loop": "ask"}
    tool_rules = {
        tool: table["*"] if len(table) == 1 else table for tool, table in tool_tables.items()
    }
    return defaults | other_rules | mcp_table | tool_rules


def _convert_policy_rules(policy: Policy) -> tuple[dict[str, dict[str, str]], dict[str, str]]:
    """Return a table from pattern to effect for each of `POLICY_TOOLS`, and one for MCP tools."""
    if policy.max_risk != "privileged":
        raise PatchloopError("opencode.json cannot represent `max_risk`. Deny the tools by name.")
    tool_tables = {tool: {"*": "ask"} for tool in POLICY_TOOLS}
    mcp_table: dict[str, str] = {}
    for effect in _EFFECTS:
        for rule in getattr(policy, effect):
            name, _, pattern = (part.strip() for part in rule.partition(":"))
            pattern = pattern or "*"
            if name == "function" or (name == "webfetch" and pattern != "*"):
                raise PatchloopError(f"opencode.json cannot represent `{rule}`. Remove that rule.")
            if name in ("mcp", "*"):
                server_name, _, mcp_tool = pattern.partition("/")
                _append_rule(mcp_table, f"{server_name}_{mcp_tool or '*'}", effect)
            for tool, table in tool_tables.items():
                repeats_default = (pattern, effect) == ("*", "ask") and table["*"] != "allow"
                if name in (tool, "*") and not repeats_default:
                    _append_rule(table, pattern, effect)
    return tool_tables, mcp_table


def _append_rule(table: dict[str, str], pattern: str, effect: str) -> None:
    """Put the rule last, where it takes precedence, and remove the rules that it shadows."""
    if pattern == "*":
        table.clear()
    table.pop(pattern, None)
    table[pattern] = effect


def _add_policy_rules(
    rules_by_effect: dict[str, list[str]], prefix: str, rules: Sequence[tuple[str, str]]
) -> None:
    table = {"*": "allow"}
    for pattern, effect in rules:
        _append_rule(table, pattern.replace("?", "*") if effect != "allow" else pattern, effect)
    if table["*"] == "ask" or (table["*"] == "deny" and {*table.values()} != {"deny"}):
        del table["*"]  # In a policy it would override its exceptions. The default, ask, applies.
    for pattern, effect in table.items():
        rules_by_effect[effect].append(f"{prefix}{pattern}".removesuffix(":*"))


def _parse_rules(config: JsonObject) -> Iterator[PermissionRule]:
    for tool, is_enabled in (config.get("tools") or {}).items():
        yield _parse_rule(tool, "*", "allow" if is_enabled else "deny")
    table = config.get("permission") or {}
    for tool, value in (table if isinstance(table, dict) else {"*": table}).items():
        for pattern, effect in (value if isinstance(value, dict) else {"*": value}).items():
            yield _parse_rule(tool, pattern, effect)
    for rule in config.get("permissions") or ():
        fields = rule if isinstance(rule, dict) else {}
        yield _parse_rule(fields.get("action"), fields.get("resource"), fields.get("effect"))


def _parse_rule(tool: Any, pattern: Any, effect: Any) -> PermissionRule:
    """Reject an invalid rule: 2.x would drop it silently, and then allow the call."""
    if effect not in _EFFECTS or not isinstance(tool, str) or not isinstance(pattern, str):
        raise PatchloopError(
            f"The permission {effect!r} for `{tool}` is unknown. Use allow, ask or deny."
        )
    return PermissionRule(_TOOL_ALIASES.get(tool, tool), pattern, effect)
