"""The artifacts that summarize a run: `run_meta.json`, `run.log` and `replies.json`."""

from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version

import msgspec
import sqlalchemy as sa

from patchloop.runs.artifacts import REPLIES_FILE, Recording, serialize_artifact
from patchloop.runs.pipeline import START_KEY, StartCheckpoint
from patchloop.runs.queries import (
    read_journal_entry,
    read_replies,
    read_request,
    read_run,
    read_timeline,
)
from patchloop.runs.record import FORMAT_VERSION
from patchloop.runs.recorder import RunRecorder


def write_run_metadata(connection: sa.Connection, recorder: RunRecorder) -> None:
    request = read_request(connection, recorder.run_id)
    metadata = {
        "format_version": FORMAT_VERSION,
        "patchloop": version("patchloop"),
        **asdict(read_run(connection, recorder.run_id)),
        "dry_run": not request.create_pr,
        "request": asdict(request) | {"patch": request.patch is not None},
    }
    content = serialize_artifact(metadata, recorder.settings)
    recorder.write_artifact(connection, "run_meta.json", content)


def write_final_artifacts(connection: sa.Connection, recorder: RunRecorder) -> None:
    """Write all three summaries. Call this when an attempt ends."""
    write_run_metadata(connection, recorder)
    values = {
        "run.log": _format_timeline(connection, recorder.run_id),
        REPLIES_FILE: _build_recording(connection, recorder.run_id),
    }
    for name, value in values.items():
        recorder.write_artifact(connection, name, serialize_artifact(value, recorder.settings))


def _format_timeline(connection: sa.Connection, run_id: str) -> str:
    return "".join(
        f"{datetime.fromtimestamp(entry.at, UTC):%Y-%m-%dT%H:%M:%SZ} {entry.kind:<6} {entry.text}\n"
        for entry in read_timeline(connection, run_id)
    )


def _build_recording(connection: sa.Connection, run_id: str) -> Recording:
    request = read_request(connection, run_id)
    start_entry = read_journal_entry(connection, run_id, START_KEY)
    checkpoint = msgspec.convert(start_entry, StartCheckpoint | None)
    return Recording(
        format_version=FORMAT_VERSION,
        repo=request.repo,
        base=checkpoint.base if checkpoint else None,
        task=checkpoint.assignment.task if checkpoint else None,
        backend=request.backend,
        candidates=request.candidates,
        replies=read_replies(connection, run_id),
    )
