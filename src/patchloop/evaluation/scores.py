"""The output files of an evaluation, and its totals."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from patchloop.errors import PatchloopError
from patchloop.evaluation.instances import EvaluationInstance
from patchloop.text import decode_text
from patchloop.workspace.atomic import write_atomically


@dataclass(frozen=True, kw_only=True)
class InstanceScore:
    instance_id: str
    status: str  # the run's status, or "error"
    fixed: bool | None  # None if the hidden tests are inconclusive on this machine
    run_id: str | None = None
    reason: str = ""
    cost_usd: float | None = 0.0
    tokens: int = 0
    seconds: float = 0.0

    @property
    def is_false_claim(self) -> bool:
        return self.status == "approved" and self.fixed is False


class ScoreStore:
    """Loads the scores already in `output_directory`, so that a stopped evaluation can resume."""

    def __init__(self, output_directory: Path) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        self._instances_path = output_directory / "instances.jsonl"
        self._predictions_path = output_directory.resolve() / "predictions.jsonl"
        self._results_path = output_directory / "results.jsonl"
        lines = _read_lines(self._results_path)
        try:
            scores = [msgspec.json.decode(line, type=InstanceScore) for line in lines]
        except msgspec.DecodeError as error:
            raise PatchloopError(
                f"{self._results_path} is damaged ({error}). Repair it, or pass another --out."
            ) from error
        self.scores_by_id = {score.instance_id: score for score in scores}

    def record_score(
        self, instance: EvaluationInstance, score: InstanceScore, model: str, patch: bytes
    ) -> None:
        prediction = {
            "instance_id": instance.instance_id,
            "model_name_or_path": f"patchloop__{model}",
            "model_patch": decode_text(patch),
        }
        _upsert_row(self._instances_path, asdict(instance))
        _upsert_row(self._predictions_path, prediction)
        # Written last, because an instance counts as complete once it has a result.
        _upsert_row(self._results_path, asdict(score))
        self.scores_by_id[instance.instance_id] = score

    def compute_totals(self) -> dict[str, Any]:
        scores = self.scores_by_id.values()
        outcomes = [score.fixed for score in scores if score.fixed is not None]
        costs = [score.cost_usd for score in scores]
        return {
            "instances": len(scores),
            "judged": len(outcomes),
            "fixed": sum(outcomes),
            "fix_rate": sum(outcomes) / len(outcomes) if outcomes else None,
            "false_claims": sum(score.is_false_claim for score in scores),
            "cost_usd": None if None in costs else round(sum(filter(None, costs)), 6),
            "tokens": sum(score.tokens for score in scores),
            "predictions": str(self._predictions_path),
        }


def _read_lines(path: Path) -> list[bytes]:
    return list(filter(bytes.strip, path.read_bytes().splitlines())) if path.exists() else []


def _upsert_row(path: Path, row: dict[str, Any]) -> None:
    """Append `row` to a JSON Lines file, and remove earlier rows with its `instance_id`."""
    lines = [line for line in _read_lines(path) if _parse_instance_id(line) != row["instance_id"]]
    write_atomically(path, b"\n".join([*lines, json.dumps(row).encode(), b""]))


def _parse_instance_id(line: bytes) -> object:
    try:
        return json.loads(line)["instance_id"]
    except ValueError, KeyError, TypeError:
        return None
