"""The rules that decide whether a tool call is allowed, asked about or denied, on any back end."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, get_args
from urllib.parse import unquote, urlsplit

from patchloop.errors import PatchloopError
from patchloop.events import Action, Risk

type Decision = Literal["allow", "ask", "deny"]

_DECISIONS: tuple[Decision, ...] = ("allow", "ask", "deny")  # in order of increasing strictness
_RISKS = get_args(Risk)
_TOOLS = ("edit", "bash", "webfetch", "mcp", "function")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Rules have the form `tool` or `tool:pattern`, where `*` matches any text.

    `deny` takes precedence over `ask`, and `ask` over `allow`. The default decision is "ask".
    """

    allow: Sequence[str] = ()
    ask: Sequence[str] = ()
    deny: Sequence[str] = ()
    max_risk: Risk = "privileged"  # MCP tools with a higher risk are denied

    def __post_init__(self) -> None:
        for decision in _DECISIONS:
            rules = getattr(self, decision)
            object.__setattr__(self, decision, (rules,) if isinstance(rules, str) else tuple(rules))
        for rule in (*self.allow, *self.ask, *self.deny):
            if not isinstance(rule, str) or rule.partition(":")[0].strip() not in (*_TOOLS, "*"):
                raise PatchloopError(
                    f"`{rule}` is not a policy rule. Start it with one of {', '.join(_TOOLS)}, "
                    "as in `bash:go test *`."
                )
        if self.max_risk not in _RISKS:
            raise PatchloopError(f"`max_risk` must be one of {', '.join(_RISKS)}.")

    def decide(self, action: Action) -> Decision:
        if action.tool == "read":
            return "allow"
        if action.tool == "mcp" and _RISKS.index(action.risk) > _RISKS.index(self.max_risk):
            return "deny"
        if action.tool == "bash":
            return self._decide_command_line(action.subject)
        default: Decision = "allow" if action.tool == "function" else "ask"
        return self._match_rules(action.tool, action.subject) or default

    def may_allow_tool(self, tool: str, *, has_ask_handler: bool) -> bool:
        """Return whether any call of `tool` could be allowed."""
        if "*" in self._get_patterns("deny", tool):
            return False
        return has_ask_handler or bool(self._get_patterns("allow", tool))

    def has_rule_for_host(self, url: str) -> bool:
        """Return whether a rule matches `url` with an explicit host, as a private address needs."""
        patterns = self._get_patterns("allow", "webfetch") + self._get_patterns("ask", "webfetch")
        return any(
            not pattern.split("://")[-1].startswith("*") and _match_url(pattern, url)
            for pattern in patterns
        )

    def _get_patterns(self, decision: Decision, tool: str) -> list[str]:
        rules = [rule.partition(":") for rule in getattr(self, decision)]
        patterns = [
            pattern.strip() or "*" for name, _, pattern in rules if name.strip() in (tool, "*")
        ]
        if decision == "ask" and tool != "function":
            # A blanket ask only restates the default, so it must not override a specific allow.
            allows_all = "*" in self._get_patterns("allow", tool)
            return [pattern for pattern in patterns if allows_all or pattern != "*"]
        return patterns

    def _get_restricting_patterns(self, tool: str) -> list[str]:
        return self._get_patterns("deny", tool) + self._get_patterns("ask", tool)

    def _match_rules(self, tool: str, subject: str) -> Decision | None:
        """Return the strictest decision of the rules that match, or None if none does."""
        for decision in reversed(_DECISIONS):
            patterns = self._get_patterns(decision, tool)
            if any(_match_subject(tool, pattern, subject) for pattern in patterns):
                return decision
        return None

    def _decide_command_line(self, source: str) -> Decision:
        """Return the strictest decision for the commands and the redirections in `source`."""
        if "*" in self._get_patterns("deny", "bash"):
            return "deny"
        allows_any_command = "*" in self._get_patterns("allow", "bash")
        allows_any_edit = "*" in self._get_patterns("allow", "edit")
        restricted_commands = self._get_restricting_patterns("bash")
        restricted_paths = self._get_restricting_patterns("edit")
        if allows_any_command and not restricted_commands and not restricted_paths:
            return "allow"

        # The default policy returns above, and so never loads tree-sitter.
        from patchloop.agent.shell_parser import UNKNOWN, analyze_command_line

        analysis = analyze_command_line(source)
        decisions = [self._match_rules("bash", command) or "ask" for command in analysis.commands]
        for command in analysis.effective_commands:
            decisions.append(self._match_rules("bash", command) or "allow")
            prefix, unknown_marker, _ = command.partition(UNKNOWN)
            if unknown_marker and any(
                _may_match_prefix(pattern, prefix) for pattern in restricted_commands
            ):
                decisions.append("ask")

        changes_directory = any(
            command.startswith(("cd ", "pushd ")) for command in analysis.effective_commands
        )
        restricts_writes = bool(restricted_paths) or not (allows_any_command or allows_any_edit)
        for path in map(posixpath.normpath, analysis.redirection_targets):
            default: Decision = "allow" if allows_any_command else "ask"
            decisions.append(self._match_rules("edit", path) or default)
            is_path_unknown = UNKNOWN in path or path.startswith(("/", "..")) or changes_directory
            if is_path_unknown and restricts_writes:
                decisions.append("ask")

        is_unresolved = not analysis.is_resolved or not analysis.commands
        if is_unresolved and (restricted_commands or not allows_any_command):
            decisions.append("ask")
        return max(decisions, key=_DECISIONS.index, default="allow")


DEFAULT_POLICY = Policy(allow=["edit", "bash", "mcp"], deny=["webfetch"])


def _match_subject(tool: str, pattern: str, subject: str) -> bool:
    if tool == "webfetch" and pattern != "*":
        return _match_url(pattern, subject)
    if tool == "bash":
        pattern = " ".join(pattern.split())
        return _match_glob(pattern, subject) or _match_glob(pattern.removesuffix(" *"), subject)
    if tool == "edit":  # a directory pattern also matches everything under it
        pattern = posixpath.normpath(pattern).lstrip("/")
        return (
            pattern in ("", ".")
            or _match_glob(pattern, subject)
            or _match_glob(f"{pattern}/*", subject)
        )
    if tool == "mcp" and "/" not in pattern:
        pattern += "/*"
    return _match_glob(pattern, subject)


def _match_url(pattern: str, url: str) -> bool:
    """Match scheme, host and path separately, so that a `*` in the host cannot match the path."""
    scheme_pattern, _, remainder = pattern.rpartition("://")
    host_pattern, _, path_pattern = remainder.partition("/")
    try:
        target = urlsplit(url)
        port = target.port or (443 if target.scheme == "https" else 80)
    except ValueError:
        return False
    host = (target.hostname or "").rstrip(".")
    host = f"[{host}]" if ":" in host else host
    path = posixpath.normpath(f"/{unquote(target.path).lstrip('/')}")[1:]
    return (
        _match_glob(scheme_pattern or "*", target.scheme)
        and any(_match_glob(host_pattern.lower(), form) for form in (host, f"{host}:{port}"))
        and any(_match_glob(path_pattern or "*", form) for form in (path, f"{path}/"))
    )


def _match_glob(pattern: str, text: str) -> bool:
    """Match with `*` as the only wildcard."""
    return fnmatchcase(text, re.sub(r"([\[?])", r"[\1]", pattern))


def _may_match_prefix(pattern: str, prefix: str) -> bool:
    """Return whether some command that starts with `prefix` could match `pattern`."""
    literal_start, wildcard, _ = pattern.partition("*")
    return literal_start.startswith(prefix) or (bool(wildcard) and prefix.startswith(literal_start))
