"""The rows of the benchmark table: a measured value, the peer's value and a target."""

import operator
from dataclasses import dataclass

COMPARISONS = {"≤": operator.le, "<": operator.lt, "≥": operator.ge, "=": operator.eq}
TABLE_HEADER = "| What | Ours | Peer | Ratio | Target | Result |\n" + "| --- " * 6 + "|"


@dataclass(frozen=True)
class Target:
    comparison: str
    bound: float
    relative_to_peer: bool = False  # the bound is a multiple of the peer's value


@dataclass(frozen=True)
class Row:
    label: str
    unit: str
    value: float
    target: Target
    peer: str = ""
    peer_value: float | None = None

    @property
    def ok(self):
        scale = self.peer_value if self.target.relative_to_peer else 1
        return COMPARISONS[self.target.comparison](self.value, self.target.bound * scale)

    def __str__(self):
        target = self.target
        bound = (
            f"{target.bound:.2g} of the peer's"
            if target.relative_to_peer
            else self._format_value(target.bound)
        )
        return _format_table_row(
            self.label,
            self._format_value(self.value),
            f"{self.peer}: {self._format_value(self.peer_value)}" if self.peer else "",
            f"{self.value / self.peer_value:.2f}" if self.peer_value else "",
            f"{target.comparison} {bound}",
            "met" if self.ok else "**missed**",
        )

    def _format_value(self, value):
        return f"{value:{',.0f' if value >= 100 else '.3g'}} {self.unit}".strip()


@dataclass(frozen=True)
class UnmeasuredRow:
    label: str
    reason: str
    ok: bool = True

    def __str__(self):
        return _format_table_row(self.label, "", "", "", "", self.reason)


def _format_table_row(*cells):
    return f"| {' | '.join(cells)} |"
