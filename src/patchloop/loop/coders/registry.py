"""The list of coders. To add one, write its module and add an entry to `open_coder`."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from patchloop.agent import Session
from patchloop.agent.permissions import PermissionChecker
from patchloop.events import Emit
from patchloop.loop.artifacts import SaveArtifact
from patchloop.loop.coders.best_of_n import BestOfNCoder
from patchloop.loop.coders.parallel import ParallelCoder
from patchloop.loop.coders.pool import CoderPool
from patchloop.loop.coders.protocol import Coder
from patchloop.loop.coders.single import SingleCoder
from patchloop.loop.coders.small_model import SmallModelCoder
from patchloop.loop.judging import Require
from patchloop.loop.prompting import PromptRenderer
from patchloop.loop.proving import JournaledProver
from patchloop.loop.sessions import SessionFactory
from patchloop.settings import Settings


@asynccontextmanager
async def open_coder(
    *,
    sessions: SessionFactory,
    user_session: Session | None,
    prompts: PromptRenderer,
    prover: JournaledProver,
    permission_checker: PermissionChecker,
    settings: Settings,
    require: Require,
    candidate_count: int,
    emit: Emit,
    save_artifact: SaveArtifact,
) -> AsyncIterator[Coder]:
    """Yield the chain of all coders.

    Each coder handles the requests that it applies to, and passes the others to its `fallback`,
    which is the previous entry. So the last entry has the highest priority.
    """
    pool = CoderPool(sessions, settings.coder_max_workers, emit)
    merge_retries = settings.integrator_max_merge_retries
    async with AsyncExitStack() as exit_stack:
        coder: Coder = SingleCoder(sessions, prompts, emit, user_session, exit_stack)
        coder = ParallelCoder(coder, pool, sessions, prompts, merge_retries, emit)
        coder = SmallModelCoder(
            coder,
            sessions,
            prompts,
            prover,
            permission_checker,
            settings,
            require,
            emit,
            save_artifact,
        )
        coder = BestOfNCoder(coder, pool, prompts, prover, candidate_count, emit, save_artifact)
        yield coder
