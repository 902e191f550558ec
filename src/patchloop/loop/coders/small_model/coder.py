"""Decide when to stop offering tools to a model, and run the fix search from then on."""

from dataclasses import dataclass, field, replace
from functools import partial

from patchloop.agent.permissions import PermissionChecker
from patchloop.events import Emit, Notice, StageStarted
from patchloop.loop.artifacts import SaveArtifact
from patchloop.loop.coders.protocol import Coder, CodingRequest, CodingResult
from patchloop.loop.coders.small_model.detection import contains_code, is_small_model, is_tiny_model
from patchloop.loop.coders.small_model.editor import TreeEditor
from patchloop.loop.coders.small_model.generator import CodeGenerator
from patchloop.loop.coders.small_model.prompt_files import PromptFiles
from patchloop.loop.coders.small_model.search import FixSearch
from patchloop.loop.coders.small_model.suspects import rank_suspects
from patchloop.loop.judging import Require
from patchloop.loop.prompting import PromptRenderer
from patchloop.loop.proving import JournaledProver
from patchloop.loop.sessions import SessionFactory
from patchloop.settings import Settings
from patchloop.workspace.files import FileAccess
from patchloop.workspace.tree import WorkTree


@dataclass
class SmallModelCoder:
    """Delegates to `fallback` until the model turns out too small, then handles every round."""

    fallback: Coder
    sessions: SessionFactory
    prompts: PromptRenderer
    prover: JournaledProver
    permission_checker: PermissionChecker
    settings: Settings
    require: Require
    emit: Emit
    save_artifact: SaveArtifact
    _search: FixSearch | None = field(default=None, init=False)
    _coder_model: str | None = field(default=None, init=False)  # from the fallback's last reply

    async def write_patch(self, request: CodingRequest, tree: WorkTree) -> CodingResult:
        if is_tiny_model(request.planner_model):
            request = replace(request, step_groups=())  # its steps never run in parallel
        if not request.context_paths or self.require == "review":  # no files or no proof
            return await self.fallback.write_patch(request, tree)
        if self._search or self._should_skip_tools(request):
            if request.is_first_round:
                self.emit(StageStarted("code"))
            return CodingResult(await self._run_search(request, tree))
        result = await self.fallback.write_patch(request, tree)
        if reply := result.reply:
            self._coder_model = reply.model
            if contains_code(reply.text) and await tree.create_patch() == request.current_patch:
                return CodingResult(await self._run_search(request, tree) or result.summary)
        return result

    def _should_skip_tools(self, request: CodingRequest) -> bool:
        if request.problem is None:
            return is_tiny_model(request.planner_model)
        # A patch that reached the reviewer shows that the model can use tools.
        return request.problem.kind != "review" and is_small_model(self._coder_model)

    async def _run_search(self, request: CodingRequest, tree: WorkTree) -> str:
        if self._search is None:
            self.emit(Notice("The model is too weak for tools, so it is asked for plain code."))
            self._search = await self._create_search(request, tree)
        return await self._search.run_round(request.problem.message if request.problem else None)

    async def _create_search(self, request: CodingRequest, tree: WorkTree) -> FixSearch:
        await tree.reset_to_patch(request.start_patch)
        files = PromptFiles.read_files(tree.root, request.context_paths)
        get_sandbox = partial(self.sessions.get_sandbox, tree)
        file_access = FileAccess(tree.root.resolve(), self.settings, get_sandbox)
        return FixSearch(
            generator=CodeGenerator(self.sessions, self.prompts, files, self.emit),
            editor=TreeEditor(
                tree, request.start_patch, self.permission_checker, file_access, self.emit
            ),
            prover=self.prover,
            sources=files.sources,
            suspects=rank_suspects(request.task.text, files.sources),
            needs_test=self.require == "proof",
            save_artifact=self.save_artifact,
        )
