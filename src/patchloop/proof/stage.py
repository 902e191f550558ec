"""Put a side of a patch on stage: in the base's slot, or in one with a set-up of its own."""

import asyncio
from contextlib import ExitStack

from patchloop.errors import Interruption, PatchloopError
from patchloop.languages.kinds import classify_file
from patchloop.proof.patch.change import BASE, SUBMODULE, Change, Files, Side
from patchloop.proof.slot import Slot
from patchloop.proof.survey import feeds_setup
from patchloop.workspace import snapshot
from patchloop.workspace.tree import WorkTree

_COMPILED = (".c", ".cc", ".cpp", ".h", ".hpp", ".java", ".kt", ".cs", ".ts", ".tsx")


class SetupBroken(Exception):
    """A side cannot be set up, though the base can."""


class Stage:
    """What a patch has set up is never saved for another run."""

    def __init__(self, base: Slot, tree: WorkTree, stack: ExitStack) -> None:
        self.base, self._tree = base, tree
        self._folder = base.folder / "private"
        self._private: Slot | None = None
        self._inputs: Files = {}
        self._replaced: Files = {}  # the base's own versions of what the private slot holds
        stack.callback(snapshot.remove_path, self._folder)

    async def reset(self) -> None:
        if self._private:
            await self._private.reset()

    async def show(self, change: Change, side: Side) -> Slot:
        """A slot whose checkout is `side`."""
        base = self.base
        source = (change.old_tests_on_new_source if side.new_source else BASE).files
        inputs = {path: file for path, file in source if feeds_setup(path, base.suites)}
        inputs |= {path: file for path, file in side.files if file and file.mode == SUBMODULE}
        if base.builds():
            inputs |= {
                path: file
                for path, file in side.files
                if classify_file(path) == "source" or path.endswith(_COMPILED)
            }
        if not inputs:
            await base.show(dict(side.files))
            return base
        if not self._private or self._inputs != inputs:
            self._private = None  # in case set-up fails
            self._private = await self._set_up(dict(side.files))
            self._inputs, self._replaced = inputs, change.old
        await self._private.show({**self._replaced, **dict(side.files)})
        return self._private

    async def _set_up(self, files: Files) -> Slot:
        base, slot = (
            self.base,
            Slot(
                self._folder,
                self._folder / "downloads",
                self.base.probe_directory,
                self.base.recipe,
            ),
        )
        await asyncio.to_thread(snapshot.remove_path, self._folder)
        await asyncio.to_thread(snapshot.copy_directory, base.place.downloads, slot.place.downloads)
        await asyncio.to_thread(
            snapshot.copy_directory, base.build.backup_directory, slot.place.build
        )
        try:
            await slot.set_up(self._tree, base.ready, "private", files)
        except Interruption:
            raise
        except PatchloopError as error:
            raise SetupBroken(error) from error
        for failure in slot.failures.values():
            raise SetupBroken(failure)
        return slot
