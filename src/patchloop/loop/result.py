"""The outcome of running a loop on a task."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from patchloop.errors import PatchloopError
from patchloop.events import Usage
from patchloop.loop.answers import Plan, Review
from patchloop.loop.task import Task
from patchloop.proof.results import Lint, Proof, Verdict
from patchloop.text import decode_text
from patchloop.workspace.apply import apply_patch_atomically

Status = Literal["approved", "unproven", "failed", "declined", "over_budget"]


@dataclass(frozen=True, kw_only=True)
class Result:
    task: Task
    status: Status
    reason: str  # one sentence that explains `status`
    patch: bytes = b""  # the whole change against the base
    implementation: str = ""  # the coder's final message
    plan: Plan | None = None
    proof: Proof | None = None
    lint: Lint | None = None
    review: Review | None = None
    fix_rounds: int = 0
    usage: Usage = field(default_factory=Usage)
    folder: Path | None = None  # the user's directory, if the loop worked in a copy of it
    pr: Any = None  # the return value of the `pr` hook

    def apply(self) -> None:
        """Apply the patch to `folder` atomically, whether or not it is approved."""
        if self.folder is None:
            raise PatchloopError("This loop did not work in a copy, so there is nothing to apply.")
        if self.patch:
            apply_patch_atomically(self.folder, self.patch)

    @property
    def diff(self) -> str:
        return decode_text(self.patch)

    @property
    def approved(self) -> bool:
        return self.status == "approved"

    @property
    def verdict(self) -> Verdict | None:
        return self.proof.verdict if self.proof else None

    @property
    def cost_usd(self) -> float | None:
        return self.usage.cost_usd

    @property
    def tokens(self) -> int:
        return self.usage.tokens
