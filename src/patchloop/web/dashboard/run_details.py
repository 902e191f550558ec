"""Load the template variables of a run's page from its row, timeline and artifacts."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from patchloop.runs import Run, RunStore, TimelineEntry
from patchloop.web.dashboard import conversations
from patchloop.web.dashboard.diffs import parse_patch
from patchloop.web.dashboard.rendering import render_template

MAX_STAGES = 200
MAX_STEPS_PER_STAGE = 50

_PATCH_ARTIFACT = "proposed.patch"
_JSON_ARTIFACTS = {  # by their names in the templates
    "task": "issue_context.json",
    "plan": "plan.json",
    "proof": "proof.json",
    "tests": "test_result.json",
    "lint": "lint_result.json",
    "review": "review.json",
}


@dataclass
class TimelineStage:
    """A stage or status entry, with the tool calls and notices that follow it."""

    entry: TimelineEntry
    duration_seconds: float | None = None
    steps: deque[TimelineEntry] = field(default_factory=lambda: deque(maxlen=MAX_STEPS_PER_STAGE))
    step_count: int = 0


async def render_standalone_page(store: RunStore, run_id: str) -> str:
    """Render a run's page as one file, with no script, form or link to a server."""
    return render_template("run", standalone=True, **await load_run_details(store, run_id))


async def load_run_details(
    store: RunStore, run_id: str, client_version: str | None = None
) -> dict[str, Any]:
    """If `client_version` is the current `version`, skip the artifacts: `results` is None."""
    run = await store.get_run(run_id)
    timeline, request, artifact_names, workers = await asyncio.gather(
        store.get_timeline(run.run_id),
        store.get_request(run.run_id),
        store.list_artifact_names(run.run_id),
        store.list_workers(),
    )
    stages = _group_by_stage(run, timeline)
    version = f"{run.status}-{len(stages)}-{len(artifact_names)}"
    results = None
    if client_version != version:
        results = await _load_results(store, run.run_id, artifact_names)
    return {
        "run": run,
        "request": request,
        "stages": stages[-MAX_STAGES:],
        "omitted_stage_count": len(stages[:-MAX_STAGES]),
        "duration_seconds": sum(
            stage.duration_seconds or 0 for stage in stages if stage.entry.kind == "stage"
        ),
        "suggested_budget": await store.suggest_budget(run.run_id) if run.resumable else None,
        "artifact_names": artifact_names,
        "workers": workers,
        "version": version,
        "results": results,
    }


def _group_by_stage(run: Run, timeline: Sequence[TimelineEntry]) -> list[TimelineStage]:
    stages: list[TimelineStage] = []
    for entry in timeline:
        if entry.kind in ("stage", "status") or not stages:
            if stages:
                stages[-1].duration_seconds = max(0, entry.at - stages[-1].entry.at)
            stages.append(TimelineStage(entry))
        else:
            stages[-1].steps.append(entry)
            stages[-1].step_count += 1
    if stages and run.active:
        stages[-1].duration_seconds = max(0, time.time() - stages[-1].entry.at)
    return stages


async def _load_results(
    store: RunStore, run_id: str, artifact_names: Sequence[str]
) -> dict[str, Any]:
    shown_names = {*_JSON_ARTIFACTS.values(), _PATCH_ARTIFACT}
    artifacts = {
        name: await store.read_artifact(run_id, name) or b""
        for name in artifact_names
        if name in shown_names or name.startswith(conversations.ARTIFACT_PREFIX)
    }
    return await asyncio.to_thread(_parse_results, artifacts)


def _parse_results(artifacts: Mapping[str, bytes]) -> dict[str, Any]:
    return {
        **{key: json.loads(artifacts.get(name, "null")) for key, name in _JSON_ARTIFACTS.items()},
        "conversations": conversations.parse_conversations(artifacts),
        "diff": parse_patch(artifacts.get(_PATCH_ARTIFACT, b"")),
    }
