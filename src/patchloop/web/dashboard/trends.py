"""The data for the plots of fix rate and spend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from patchloop.runs import DailyTotals, RunStatus

# Excludes declined runs, which had nothing to fix, and interrupted ones, which have no outcome yet.
_ATTEMPT_STATUSES: tuple[RunStatus, ...] = ("approved", "unproven", "failed", "over_budget")


@dataclass(frozen=True)
class Trends:
    days: Sequence[DailyTotals]

    @property
    def approved_count(self) -> int:
        return sum(day.runs.get("approved", 0) for day in self.days)

    @property
    def attempt_count(self) -> int:
        return sum(day.runs.get(status, 0) for day in self.days for status in _ATTEMPT_STATUSES)

    @property
    def fix_rate(self) -> float | None:
        return self.approved_count / self.attempt_count if self.attempt_count else None

    @property
    def spend_usd(self) -> float:
        return sum(day.cost_usd for day in self.days)

    @property
    def daily_trends(self) -> list[Trends]:
        return [Trends([day]) for day in self.days]

    @property
    def spend_axis_max(self) -> float:
        """The highest daily spend, rounded up to a value that makes a readable tick label."""
        max_usd = max(0.02, *(day.cost_usd for day in self.days))
        magnitude: float = 10 ** math.floor(math.log10(max_usd))
        candidates = (factor * magnitude for factor in (1, 2, 4, 6, 8, 10, 20))
        return next(candidate for candidate in candidates if candidate >= max_usd)
