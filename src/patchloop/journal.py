"""Run each step once. Resumed work replays the recorded results, then continues live."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, Protocol

import msgspec

type JournalEntry = dict[str, Any]
type StepKind = Literal["model", "tool", "stage"]


class Journal(Protocol):
    """Stores JSON entries under keys of the form `conversation/kind/number`."""

    async def load_entry(self, key: str) -> JournalEntry | None: ...

    async def save_entry(self, key: str, entry: JournalEntry) -> None:
        """Return only when the entry is durable."""


class RestorableTree(Protocol):
    """A work tree whose state can be saved as a patch against its base commit."""

    async def create_patch(self) -> bytes: ...

    async def reset_to_patch(self, patch: bytes) -> None: ...


class StepRunner:
    """Runs the steps of one conversation, numbered sequentially within each kind.

    An entry is `{"value": …}`, plus `"tree"` (a base64 patch against the base commit) if the step
    may have changed the work tree. Both are in one entry so that they are saved atomically. If the
    patch equals the last one saved, `"tree_of"` holds the key of that entry instead.
    """

    def __init__(
        self, journal: Journal | None = None, name: str = "run", tree: RestorableTree | None = None
    ) -> None:
        self.journal = journal
        self.name = name
        self._tree = tree
        self._step_counts: dict[StepKind, int] = {}
        self._last_patch: bytes | None = None
        self._last_patch_key = ""

    def for_conversation(self, name: str, tree: RestorableTree | None = None) -> StepRunner:
        """Return a runner on the same journal, with its own key prefix and step numbers."""
        return StepRunner(self.journal, name, tree or self._tree)

    async def run_step[T](
        self,
        kind: StepKind,
        result_type: type[T],
        action: Callable[[], Awaitable[T]],
        *,
        may_write: bool = False,
    ) -> T:
        """Return the recorded result of this step, or else run `action` and record its result.

        With `may_write`, the work tree is recorded and restored too.
        """
        if self.journal is None:
            return await action()
        self._step_counts[kind] = step_number = self._step_counts.get(kind, 0) + 1
        key = f"{self.name}/{kind}/{step_number}"
        if (entry := await self.journal.load_entry(key)) is not None:
            await self._restore_tree(entry)
            return msgspec.convert(entry["value"], result_type)
        value = await action()
        entry = {"value": value}
        if may_write and self._tree:
            patch = await self._tree.create_patch()
            if patch == self._last_patch:
                entry["tree_of"] = self._last_patch_key
            else:
                entry["tree"] = patch
        await self.journal.save_entry(key, msgspec.to_builtins(entry))
        if "tree" in entry:
            self._last_patch_key, self._last_patch = key, entry["tree"]
        return value

    async def _restore_tree(self, entry: JournalEntry) -> None:
        if self.journal and "tree_of" in entry:
            entry = await self.journal.load_entry(entry["tree_of"]) or {}
        if self._tree and "tree" in entry:
            await self._tree.reset_to_patch(msgspec.convert(entry["tree"], bytes))
