"""Store what a run produces: journal entries, artifacts, timeline entries and cost."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from patchloop.errors import BudgetExceeded
from patchloop.events import Emit, Event, Notice, Spent, StageStarted, ToolFinished, ToolStarted
from patchloop.journal import JournalEntry
from patchloop.runs.artifacts import serialize_artifact
from patchloop.runs.database import (
    artifacts,
    build_today_expression,
    journal_entries,
    list_blob_names,
    read_blob,
    runs,
    spend,
    upsert_row,
    write_blob,
)
from patchloop.runs.lease import RunLease
from patchloop.runs.liveness import HEARTBEAT_INTERVAL_SECONDS
from patchloop.runs.queries import read_journal_entry, read_request, read_run, read_timeline
from patchloop.runs.record import RunRequest, TimelineKind, encode_json, is_reply_key, sanitize_line
from patchloop.runs.transitions import NewTimelineEntry, append_timeline_entries, update_run
from patchloop.settings import Settings
from patchloop.workspace.atomic import write_atomically

type ModelCallHook = Callable[[RunRecorder], Awaitable[None]]


def format_tool_call(call: ToolStarted) -> str:
    """Return the tool's name and main argument, such as `edit calc.py`."""
    names = ("command", "pattern", "path", "url")
    argument = next((call.arguments[name] for name in names if name in call.arguments), "")
    return f"{call.name} {argument}"


class RunRecorder:
    """Implements `Journal`. Journal entries are stored at once; all else is buffered for `flush`.

    Call `load_state` before any other method.
    """

    def __init__(
        self,
        lease: RunLease,
        settings: Settings,
        emit: Emit,
        before_model_call: ModelCallHook | None = None,
    ) -> None:
        self.lease = lease
        self.run_id = lease.run_id
        self.settings = settings
        self.request = RunRequest(repo="")
        self.journal_keys: set[str] = set()
        self.stage_changed = asyncio.Event()
        self._artifacts_directory = settings.artifacts / lease.run_id
        self._emit = emit
        self._before_model_call = before_model_call
        self._flush_requested = asyncio.Event()
        self._flush_lock = asyncio.Lock()
        self._pending_columns: dict[str, Any] = {}
        self._pending_timeline: list[NewTimelineEntry] = []
        self._pending_artifacts: dict[str, bytes] = {}
        self._previous_timeline: Counter[tuple[TimelineKind, str]] = Counter()
        self._token_count = 0
        self._priced_usd = 0.0

    async def load_state(self) -> None:
        """Load the state of earlier attempts, and copy their artifacts to this host."""
        await self.lease.database.execute_with_retry(self._read_state)

    async def load_entry(self, key: str) -> JournalEntry | None:
        if key in self.journal_keys:
            entry: JournalEntry = await self.lease.database.execute_with_retry(
                read_journal_entry, self.run_id, key
            )
            return entry
        if is_reply_key(key) and self.request.replay:
            raise BudgetExceeded(
                f"The replay diverged from the recorded run, which has no reply `{key}`. "
                "Replay it with the same task and commit, or run without --replay."
            )
        if is_reply_key(key) and self._before_model_call:
            await self._before_model_call(self)
        return None

    async def save_entry(self, key: str, entry: JournalEntry) -> None:
        content = self.settings.redact_secrets(encode_json(entry).decode()).encode()
        await self.lease.execute_write(write_blob, journal_entries, self.run_id, key, content)
        self.journal_keys.add(key)

    def save_artifact(self, name: str, value: object) -> None:
        """Buffer an artifact for the next `flush`."""
        self._pending_artifacts[name] = serialize_artifact(value, self.settings)
        self._flush_requested.set()

    def write_artifact(self, connection: sa.Connection, name: str, content: bytes) -> None:
        """Write an artifact now, to the database and to the artifacts directory."""
        write_blob(connection, artifacts, self.run_id, name, content)
        write_atomically(self._artifacts_directory / name, content)

    def set_columns(self, **columns: Any) -> None:
        """Buffer an update of the run's row for the next `flush`."""
        self._pending_columns |= columns

    def handle_event(self, event: Event) -> None:
        """Record `event`, and forward it to `emit`."""
        match event:
            case StageStarted(name=name, detail=detail):
                event = StageStarted(self.sanitize_text(name), self.sanitize_text(detail))
                self._append_unless_repeated("stage", f"{name}: {detail}" if detail else name)
                self.set_columns(stage=event.name, tool="")
                self._flush_requested.set()
            case ToolStarted():
                tool_call = self.sanitize_text(format_tool_call(event), 160)
                self.set_columns(tool=tool_call)
                self._pending_timeline.append((time.time(), "tool", tool_call))
                self._flush_requested.set()
            case ToolFinished():
                self.set_columns(tool="")
            case Notice(text=text):
                event = Notice(self.sanitize_text(text))
                self._append_unless_repeated("notice", text)
            # A resumed run counts up from zero again, so ignore totals below the stored one.
            case Spent(total=total) if total.tokens >= self._token_count:
                self._token_count = total.tokens
                self.set_columns(tokens=total.tokens)
                self._flush_requested.set()
                if not self.request.replay:  # a replay costs nothing
                    self._priced_usd = total.priced_usd
                    self.set_columns(cost_usd=total.cost_usd)
        if not (self.request.replay and isinstance(event, Spent)):
            self._emit(event)

    def sanitize_text(self, text: str, max_length: int = 2000) -> str:
        return sanitize_line(self.settings.redact_secrets(text), max_length)

    async def flush_periodically(self) -> None:
        """Flush on request and at each heartbeat interval, until cancelled or `LeaseLost`."""
        while True:
            await self.flush()
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_INTERVAL_SECONDS):
                    await self._flush_requested.wait()

    async def flush(self) -> None:
        """Write all buffered changes in one transaction, which is also the run's heartbeat."""
        async with self._flush_lock:
            self._flush_requested.clear()
            columns, self._pending_columns = self._pending_columns, {}
            timeline, self._pending_timeline = self._pending_timeline, []
            artifact_contents, self._pending_artifacts = self._pending_artifacts, {}

            def write_changes(connection: sa.Connection) -> None:
                if timeline:
                    append_timeline_entries(connection, self.run_id, timeline)
                for name, content in artifact_contents.items():
                    self.write_artifact(connection, name, content)
                if "cost_usd" in columns:
                    _record_spend(connection, self.run_id, self._priced_usd)

            await self.lease.execute_write(write_changes, **columns)
            if "stage" in columns:
                self.stage_changed.set()

    def _read_state(self, connection: sa.Connection) -> None:
        self.request = read_request(connection, self.run_id)
        self.journal_keys = set(list_blob_names(connection, journal_entries, self.run_id))
        self._token_count = read_run(connection, self.run_id).tokens
        timeline = read_timeline(connection, self.run_id)
        self._previous_timeline = Counter((entry.kind, entry.text) for entry in timeline)
        self._artifacts_directory.mkdir(parents=True, exist_ok=True)
        for name in list_blob_names(connection, artifacts, self.run_id):
            content = read_blob(connection, artifacts, self.run_id, name)
            write_atomically(self._artifacts_directory / name, content or b"")

    def _append_unless_repeated(self, kind: TimelineKind, text: str) -> None:
        """Skip entries of earlier attempts, whose events a resumed run emits again."""
        text = self.sanitize_text(text)
        if self._previous_timeline[kind, text]:
            self._previous_timeline[kind, text] -= 1
        else:
            self._pending_timeline.append((time.time(), kind, text))


def _record_spend(connection: sa.Connection, run_id: str, total_usd: float) -> None:
    """Add the increase in the run's `total_usd` to today's spend. Idempotent."""
    query = sa.select(runs.c.priced_usd).where(runs.c.run_id == run_id)
    if (added_usd := total_usd - connection.execute(query).scalar_one()) > 0:
        update_run(connection, run_id, priced_usd=total_usd)
        row = {"day": build_today_expression(connection), "usd": added_usd}
        upsert_row(connection, spend, row, usd=spend.c.usd + added_usd)
