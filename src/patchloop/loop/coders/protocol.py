"""The interface between the loop and a coder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from patchloop.events import Reply
from patchloop.loop.answers import Step
from patchloop.loop.judging import Problem
from patchloop.loop.task import Task
from patchloop.workspace.tree import WorkTree


@dataclass(frozen=True, kw_only=True)
class CodingRequest:
    task: Task
    start_patch: bytes  # the change that existed before the run
    current_patch: bytes  # the change so far, including `start_patch`
    problem: Problem | None = None  # what to fix; None in the first round
    step_groups: Sequence[Sequence[Step]] = ()  # see `Plan.group_steps`
    context_paths: Sequence[str] = ()  # the files of the context bundle, most relevant first
    planner_model: str | None = None

    @property
    def is_first_round(self) -> bool:
        return self.problem is None


@dataclass(frozen=True)
class CodingResult:
    summary: str  # the model's description of the change
    reply: Reply[None] | None = None  # the final reply, if a single session wrote the change


class Coder(Protocol):
    async def write_patch(self, request: CodingRequest, tree: WorkTree) -> CodingResult:
        """Edit the files in `tree`. Called for the first round, and again for each fix round.

        A resumed run replays the journal by position. So, given the same replies, a coder must
        open the same session names and call the prover in the same order.
        """
