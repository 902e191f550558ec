"""Shell completion for run ids, artifact names and directories."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem

from patchloop.errors import PatchloopError

if TYPE_CHECKING:
    from patchloop.runs import RunStore

_MAX_RUN_IDS = 50


def complete_run_ids(
    ctx: click.Context, param: click.Parameter, incomplete: str
) -> list[CompletionItem]:
    return [
        CompletionItem(run.run_id, help=f"{run.status}  {run.title or run.repo}")
        for run in _query_run_store(
            lambda runs: runs.list_runs(id_prefix=incomplete, limit=_MAX_RUN_IDS)
        )
    ]


def complete_artifact_names(
    ctx: click.Context, param: click.Parameter, incomplete: str
) -> list[str]:
    # While an option lacks its value, click leaves the arguments before it unparsed.
    run_id = ctx.params.get("run_id") or next(iter(ctx.args), "")
    names = _query_run_store(lambda runs: runs.list_artifact_names(run_id))
    return [name for name in names if name.startswith(incomplete)]


def complete_directories(
    ctx: click.Context, param: click.Parameter, incomplete: str
) -> list[CompletionItem]:
    return [CompletionItem(incomplete, type="dir")]


def _query_run_store[T](query: Callable[[RunStore], Awaitable[list[T]]]) -> list[T]:
    """Return an empty list on an error, whose message would corrupt the user's command line."""
    import asyncio

    from patchloop.runs import RunStore
    from patchloop.settings import Settings

    async def run_query() -> list[T]:
        with RunStore(Settings.load()) as runs:
            return await query(runs)

    try:
        return asyncio.run(run_query())
    except PatchloopError, OSError:
        return []
