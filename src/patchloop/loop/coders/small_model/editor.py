"""Write generated code to the work tree, with the same checks as the `write` tool."""

from dataclasses import dataclass

from patchloop.agent.permissions import PermissionChecker
from patchloop.events import Action, Emit, Notice
from patchloop.loop.coders.small_model.prompt_files import FileContents
from patchloop.workspace.edits import Refused
from patchloop.workspace.files import FileAccess
from patchloop.workspace.tree import WorkTree


@dataclass(frozen=True)
class TreeEditor:
    tree: WorkTree
    start_patch: bytes
    permission_checker: PermissionChecker
    file_access: FileAccess
    emit: Emit

    async def reset_to_files(self, files: FileContents) -> bytes:
        """Set the tree to `start_patch` plus `files`, and return its patch.

        If any write is refused, the tree is left at `start_patch`.
        """
        await self.tree.reset_to_patch(self.start_patch)
        try:
            for path, text in files.items():
                action = Action("edit", path, {"path": path, "content": text}, "write")
                if refusal := await self.permission_checker.check_permission(action, self.emit):
                    raise Refused(refusal)
                await self.file_access.write_file(path, text)
        except Refused as error:
            self.emit(Notice(str(error)))
            await self.tree.reset_to_patch(self.start_patch)
        return await self.tree.create_patch()
