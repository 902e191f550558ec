"""The rules that make OpenCode request permission for every tool call of a session."""

from collections.abc import Iterable, Sequence

from patchloop.agent.backend import SessionConfig
from patchloop.agent.backends.opencode.config_rules import POLICY_TOOLS
from patchloop.agent.backends.opencode.schemas import AgentDefinition, PermissionRule
from patchloop.agent.permissions import PermissionChecker

# These wait for user input, move the session, or reach the network without a permission request.
_ALWAYS_DENIED_TOOLS = (
    *("question", "plan_enter", "plan_exit", "opencode_*"),
    *("websearch", "codesearch", "execute", "browser"),
)


def build_session_rules(
    config: SessionConfig, agent: AgentDefinition, withheld_tools: Iterable[str]
) -> list[PermissionRule]:
    """A session's rules take precedence, so they restate the denials of the agent and server."""
    if not config.tools_enabled:
        return [PermissionRule("*", "*", "deny")]
    inherited_rules = [
        rule if rule.effect == "deny" else rule._replace(effect="ask") for rule in agent.rules
    ]
    checker = config.permission_checker
    forbidden_tools = [tool for tool in POLICY_TOOLS if not checker.may_allow_tool(tool)]
    denied_tools = (*_ALWAYS_DENIED_TOOLS, *forbidden_tools, *withheld_tools)
    return [
        PermissionRule("*", "*", "ask"),
        *inherited_rules,
        PermissionRule("doom_loop", "*", "allow"),  # `ToolCallTracker` detects repeated calls.
        *(PermissionRule(tool, "*", "deny") for tool in denied_tools),
    ]


def list_allowed_v1_subagents(
    checker: PermissionChecker, agents: Sequence[AgentDefinition], external_servers: Sequence[str]
) -> list[str] | None:
    """Return the agents on which the policy can be enforced, or None if it restricts nothing.

    In 1.x a subagent inherits only the denials of its session, and requests permission only
    where its own rules say so.
    """
    offered_tools = [tool for tool in POLICY_TOOLS if checker.may_allow_tool(tool)]
    if external_servers:
        offered_tools.append("mcp")
    if _allows_every_call(checker, offered_tools):
        return None
    return [
        agent.name
        for agent in agents
        if all(_always_requests_permission(agent, tool) for tool in offered_tools)
    ]


def _allows_every_call(checker: PermissionChecker, tools: Sequence[str]) -> bool:
    if checker.before_tool or "webfetch" in tools:  # The address of each fetch must be checked.
        return False
    policy = checker.policy
    restricted = {rule.partition(":")[0].strip() for rule in (*policy.ask, *policy.deny)}
    if checker.read_only or policy.max_risk != "privileged":
        restricted.add("mcp")
    allowed = {rule.replace(" ", "").removesuffix(":*") for rule in policy.allow}
    return all(allowed & {tool, "*"} and not restricted & {tool, "*"} for tool in tools)


def _always_requests_permission(agent: AgentDefinition, tool: str) -> bool:
    for rule in reversed(agent.rules):
        if rule.permission in (tool, "*") and (rule.effect == "allow" or rule.pattern == "*"):
            return rule.effect != "allow"
    return False
