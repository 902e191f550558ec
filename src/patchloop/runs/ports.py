"""The interfaces through which a run fetches its task and publishes its result.

`patchloop.github` implements them, and the CLI passes the implementations in.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from patchloop.loop.result import Result
from patchloop.loop.task import Task
from patchloop.runs.record import Run, RunRequest
from patchloop.workspace.repository import Repository
from patchloop.workspace.tree import WorkTree


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """A task and where to do it. Stored in the journal, so a resumed run does not refetch it."""

    task: Task
    repository: Repository  # differs from the request's if the repository was renamed
    base: str | None = None  # the revision to check out; by default, HEAD
    branch: str | None = None  # by default, `agent/issue-{N}-{slug}`
    start: bytes = b""  # a patch against `base` that the coder starts from
    notes: dict[str, Any] = field(default_factory=dict)  # JSON data for the publisher


@dataclass(frozen=True, kw_only=True)
class PublishContext:
    """The state of a run that a `Publisher` needs."""

    run_id: str
    request: RunRequest
    assignment: Assignment
    branch: str
    tree: WorkTree  # its files may be in any state; the patch applies to `tree.base`
    confirm_lease: Callable[[], Awaitable[None]]  # await before each write; raises `LeaseLost`


@dataclass(frozen=True)
class Publication:
    url: str
    branch: str


class AssignmentSource(Protocol):
    async def fetch_assignment(self, request: RunRequest) -> Assignment: ...


class Publisher(Protocol):
    """Both methods raise `Interruption` for an error after which the run can be resumed."""

    async def check_publishable(self, context: PublishContext, /) -> None:
        """Raise if publishing is certain to fail. Called before the first model call."""

    async def publish_result(
        self, context: PublishContext, result: Result, description: str, /
    ) -> Publication:
        """Must be idempotent, also across hosts. `description` is the content of PR.md."""


class ProgressReporter(Protocol):
    async def report_progress(self, request: RunRequest, run: Run) -> None:
        """Called when the stage or status changes. Calls never overlap.

        Intermediate states may be skipped, but the final one is always reported. Earlier calls may
        have been made on another host. A `PatchloopError` is logged and does not stop the run.
        """


@dataclass(frozen=True)
class RunPorts:
    source: AssignmentSource
    publisher: Publisher
    reporter: ProgressReporter | None = None
