"""Plan, code, prove, fix and review. `Loop` is imported lazily, because it imports the agent."""

from typing import TYPE_CHECKING

from patchloop.loop.answers import Plan, Review
from patchloop.loop.result import Result
from patchloop.loop.task import Task

if TYPE_CHECKING:
    from patchloop.loop.loop import Loop

__all__ = ["Loop", "Plan", "Result", "Review", "Task"]


def __getattr__(name: str) -> object:
    if name != "Loop":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from patchloop.loop.loop import Loop

    return Loop
