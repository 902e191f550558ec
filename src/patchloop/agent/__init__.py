"""Agents, their sessions and their permissions.

The exports are imported on first use, so that `--help` and shell completion can read the registry
in `backends` without importing pydantic.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from patchloop.agent.agent import Agent
    from patchloop.agent.policy import Policy
    from patchloop.agent.prompt import File
    from patchloop.agent.session import Session

__all__ = ["Agent", "File", "Policy", "Session"]

_MODULE_BY_EXPORT = {"Agent": "agent", "File": "prompt", "Policy": "policy", "Session": "session"}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)
