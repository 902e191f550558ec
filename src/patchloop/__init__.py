"""From an issue to a proven patch. Each export is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from patchloop.agent import Agent, File, Policy, Session
    from patchloop.agent.backends.opencode import OpenCode, OpenCodeConfig
    from patchloop.agent.tool import function_tool
    from patchloop.context import locate
    from patchloop.errors import (
        Aborted,
        BackendUnavailable,
        BudgetExceeded,
        ModelError,
        PatchloopError,
    )
    from patchloop.events import Action, Event, Reply, Usage
    from patchloop.loop import Loop, Result, Review, Task
    from patchloop.mcp import McpServer
    from patchloop.proof import ProofOptions, verify
    from patchloop.settings import Settings

_EXPORTS_BY_MODULE = {
    "agent": ["Agent", "File", "Policy", "Session"],
    "agent.backends.opencode": ["OpenCode", "OpenCodeConfig"],
    "agent.tool": ["function_tool"],
    "context": ["locate"],
    "errors": ["Aborted", "BackendUnavailable", "BudgetExceeded", "ModelError", "PatchloopError"],
    "events": ["Action", "Event", "Reply", "Usage"],
    "loop": ["Loop", "Result", "Review", "Task"],
    "mcp": ["McpServer"],
    "proof": ["ProofOptions", "verify"],
    "settings": ["Settings"],
}

__all__ = [
    "Aborted",
    "Action",
    "Agent",
    "BackendUnavailable",
    "BudgetExceeded",
    "Event",
    "File",
    "Loop",
    "McpServer",
    "ModelError",
    "OpenCode",
    "OpenCodeConfig",
    "PatchloopError",
    "Policy",
    "ProofOptions",
    "Reply",
    "Result",
    "Review",
    "Session",
    "Settings",
    "Task",
    "Usage",
    "function_tool",
    "locate",
    "verify",
]


def __getattr__(name: str) -> object:
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
