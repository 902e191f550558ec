"""The neural network that orders the candidates. `scripts/train_locate.py` trains its weights."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import msgspec

from patchloop.context.candidates import CandidateSet
from patchloop.context.roles import FileRole
from patchloop.context.scores import Scores

WEIGHTS_PATH = Path(__file__).with_name("ranker.json")
_NON_CODE_PENALTY = 0.1


class Ranker(msgspec.Struct):
    """One ReLU layer plus a linear term. A row has a weight for each feature, then a bias."""

    signals: list[str]
    direct: list[float]  # the row of the linear term
    hidden: list[list[float]]  # a row for each hidden unit
    output: list[float]  # a weight for each hidden unit

    def predict_probabilities(self, candidates: CandidateSet) -> Scores:
        """Return the probability that each candidate is the file to change. They sum to 1."""
        rows = build_features(candidates, self.signals)
        logits = [self._compute_logit([*row, 1.0]) for row in rows]
        roles = [candidates.index.roles[file_id] for file_id in candidates.file_ids]
        return dict(zip(candidates.file_ids, convert_to_probabilities(logits, roles), strict=True))

    def _compute_logit(self, row: Sequence[float]) -> float:
        activations = [max(math.sumprod(unit, row), 0) for unit in self.hidden]
        return math.sumprod(self.direct, row) + math.sumprod(self.output, activations)


@functools.cache
def load_ranker() -> Ranker:
    return msgspec.json.decode(WEIGHTS_PATH.read_bytes(), type=Ranker)


def build_features(candidates: CandidateSet, signals: Sequence[str]) -> list[list[float]]:
    """Return a row per candidate: each signal's logarithm, and its ratio to the best code file."""
    file_ids, roles = candidates.file_ids, candidates.index.roles
    reference_ids = [each for each in file_ids if roles[each] is FileRole.CODE] or file_ids
    rows: list[list[float]] = [[] for _ in file_ids]
    for name in signals:
        values = candidates.signals[name]
        maximum = max((values.get(file_id, 0) for file_id in reference_ids), default=0) + 0.05
        for row, file_id in zip(rows, file_ids, strict=True):
            value = values.get(file_id, 0)
            row += (math.log1p(value), min(value / maximum, 2))
    return rows


def convert_to_probabilities(logits: Sequence[float], roles: Sequence[FileRole]) -> list[float]:
    """Apply softmax. If the best file is code, other code ranks above its tests and documents."""
    if not logits:
        return []
    max_logit = max(logits)
    non_code_factor = _NON_CODE_PENALTY if roles[logits.index(max_logit)] is FileRole.CODE else 1
    odds = [
        math.exp(logit - max_logit) * (1 if role is FileRole.CODE else non_code_factor)
        for logit, role in zip(logits, roles, strict=True)
    ]
    total = sum(odds)
    return [value / total for value in odds]
