"""Limits on the cost, tokens and number of model calls, and the usage so far."""

import math
from dataclasses import dataclass, field
from typing import Self

from patchloop.errors import BudgetExceeded, PatchloopError
from patchloop.events import Emit, Notice, Spent, Usage
from patchloop.settings import Settings


@dataclass
class Budget:
    """Sessions that share an instance share its limits."""

    max_usd: float = Settings.budget_usd
    max_tokens: int = Settings.max_tokens
    max_steps: int = Settings.max_steps
    spent: Usage = field(default_factory=Usage)

    def __post_init__(self) -> None:
        if math.isnan(self.max_usd) or self.max_usd < 0:
            raise PatchloopError(
                f"`budget_usd` must be a non-negative number of dollars, not {self.max_usd}."
            )

    @classmethod
    def from_settings(cls, settings: Settings, max_usd: float | None = None) -> Self:
        max_usd = settings.budget_usd if max_usd is None else max_usd
        return cls(max_usd, settings.max_tokens, settings.max_steps)

    @property
    def remaining_usd(self) -> float:
        return round(self.max_usd - self.spent.priced_usd, 8)

    def add_usage(self, usage: Usage, emit: Emit, *, replayed: bool = False) -> None:
        if usage.unpriced_steps and not self.spent.unpriced_steps and not replayed:
            emit(Notice(f"The model's price is unknown, so the cap is {self.max_tokens:,} tokens."))
        self.spent += usage
        emit(Spent(usage, self.spent))

    def check_limits(self) -> None:
        """Raise `BudgetExceeded` if no further model call is allowed."""
        if self.remaining_usd <= 0:
            raise BudgetExceeded(
                f"The budget of ${self.max_usd:g} is spent (${self.spent.priced_usd:.4g}). "
                "Raise it to continue."
            )
        if self.spent.tokens >= self.max_tokens:
            raise BudgetExceeded(
                f"The cap of {self.max_tokens:,} tokens is reached. Raise PATCHLOOP_MAX_TOKENS."
            )
        if self.spent.steps >= self.max_steps:
            raise BudgetExceeded(
                f"The cap of {self.max_steps} model calls is reached. Raise PATCHLOOP_MAX_STEPS."
            )
