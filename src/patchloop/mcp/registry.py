"""Atomic, versioned snapshots of the tools of several sources."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, get_args

from patchloop.errors import PatchloopError
from patchloop.events import Risk
from patchloop.mcp.errors import McpError
from patchloop.mcp.tool import McpTool


class Signal:
    """An auto-reset event: one `wait` consumes any number of `set` calls."""

    def __init__(self) -> None:
        self.count = 0  # of `set` calls; a registry reads it, and so does not consume the signal
        self._event = asyncio.Event()

    @property
    def pending(self) -> bool:
        return self._event.is_set()

    def set(self) -> None:
        self.count += 1
        self._event.set()

    async def wait(self) -> None:
        await self._event.wait()
        self._event.clear()


class ToolSource(Protocol):
    """The part of a client that a registry uses. An optional `risk` attribute is read too."""

    @property
    def changed(self) -> Signal: ...

    async def tools(self) -> Sequence[McpTool]: ...


@dataclass(frozen=True, slots=True)
class RegistryEntry:
    server: str
    risk: Risk
    tool: McpTool

    @property
    def name(self) -> str:
        return self.tool.name

    @property
    def parallel(self) -> bool:
        return self.tool.parallel

    @property
    def qualified_name(self) -> str:
        """`server/tool`, which policy rules match."""
        return f"{self.server}/{self.tool.remote_name}"


@dataclass(frozen=True, slots=True)
class RegistrySnapshot:
    version: int = 0
    entries: tuple[RegistryEntry, ...] = ()

    def find(self, name: str) -> RegistryEntry:
        """Find an entry by `name` or `qualified_name`, or else by a unique `remote_name`."""
        matches = [entry for entry in self.entries if name in (entry.name, entry.qualified_name)]
        matches = matches or [entry for entry in self.entries if name == entry.tool.remote_name]
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = ", ".join(entry.qualified_name for entry in matches)
            raise PatchloopError(f"Several MCP tools are named `{name}`. Use one of: {choices}.")
        raise PatchloopError(f"No connected MCP server has a tool `{name}`.")

    def replace_entries(self, entries: Iterable[RegistryEntry]) -> RegistrySnapshot:
        """Return the next version with `entries`, or `self` if its entries are equivalent."""
        entries_by_name: dict[str, RegistryEntry] = {}
        for entry in entries:
            if (existing := entries_by_name.setdefault(entry.name, entry)) is not entry:
                raise McpError(
                    entry.server,
                    f"has a tool named `{entry.name}`, which conflicts with "
                    f"{existing.qualified_name}. Give one of the servers another name or prefix.",
                )
        sorted_entries = tuple(entries_by_name[name] for name in sorted(entries_by_name))
        is_unchanged = len(sorted_entries) == len(self.entries) and all(
            map(_is_equivalent, sorted_entries, self.entries, strict=True)
        )
        if self.version and is_unchanged:
            return self
        return RegistrySnapshot(self.version + 1, sorted_entries)


def _is_equivalent(new: RegistryEntry, old: RegistryEntry) -> bool:
    def get_metadata(entry: RegistryEntry) -> object:
        tool = entry.tool
        return entry.qualified_name, entry.risk, tool.name, tool.parallel, tool.description

    # Unlike `schema_json`, `parameters` compares equal regardless of key order.
    return new == old or (
        get_metadata(new) == get_metadata(old) and new.tool.parameters == old.tool.parameters
    )


class Registry:
    """Pull-based: it starts no task, owns no connection and never reconnects."""

    def __init__(
        self, sources: Mapping[str, ToolSource], *, risks: Mapping[str, Risk] | None = None
    ) -> None:
        self.changed = Signal()
        self._sources = dict(sources)
        self._risks: dict[str, Any] = {
            source_id: getattr(source, "risk", "privileged")
            for source_id, source in sources.items()
        }
        self._risks.update(risks or {})
        for source_id, risk in self._risks.items():
            if not source_id.strip() or not hasattr(sources.get(source_id), "tools"):
                raise PatchloopError(
                    f"The source {source_id!r} needs a non-empty id and a `tools` method."
                )
            if risk not in get_args(Risk):
                raise PatchloopError(
                    f"The risk of `{source_id}` must be read, write or privileged."
                )
        self._snapshot = RegistrySnapshot()
        self._handled_signal_counts = [0] * len(sources)
        self._lock = asyncio.Lock()

    def snapshot(self) -> RegistrySnapshot:
        return self._snapshot

    async def refresh(self) -> RegistrySnapshot:
        """List every source. An error leaves the snapshot and the pending signals unchanged."""
        async with self._lock:
            return await self._refresh_snapshot()

    async def refresh_changed(self) -> tuple[RegistrySnapshot, bool]:
        """Refresh if a source has signalled since the last refresh. Also return whether it did."""
        async with self._lock:
            if self._get_signal_counts() == self._handled_signal_counts:
                return self._snapshot, False
            return await self._refresh_snapshot(), True

    def _get_signal_counts(self) -> list[int]:
        return [source.changed.count for source in self._sources.values()]

    async def _refresh_snapshot(self) -> RegistrySnapshot:
        # Read the counts first, so that a change during the listing stays pending.
        signal_counts = self._get_signal_counts()
        entries = [
            RegistryEntry(source_id, self._risks[source_id], tool)
            for source_id, source in self._sources.items()
            for tool in await source.tools()
        ]
        snapshot = self._snapshot.replace_entries(entries)
        self._handled_signal_counts = signal_counts
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            self.changed.set()
        return snapshot
