"""Start the fixer, the critic or both, depending on the mode."""

import asyncio
from collections.abc import Awaitable, Callable

from patchloop.agent import Agent
from patchloop.agent.budget import Budget
from patchloop.annotations.autofix.browser import open_browser
from patchloop.annotations.autofix.context import AutofixContext
from patchloop.annotations.autofix.critic import run_critic
from patchloop.annotations.autofix.fixer import run_fixer
from patchloop.annotations.options import AutofixOptions
from patchloop.annotations.store.annotation_store import AnnotationStore
from patchloop.mcp import load_servers
from patchloop.settings import Settings
from patchloop.workspace.repository import find_project_root
from patchloop.workspace.sandbox import detect_isolation


async def prepare_autofix(
    store: AnnotationStore, server_url: str, settings: Settings, options: AutofixOptions
) -> Callable[[], Awaitable[None]]:
    """Check the mode's prerequisites, and return a function that runs it until cancelled."""
    agent = Agent(settings=settings, mcp=load_servers(settings), sandbox=options.sandbox)
    agent.validate_models()
    if options.fixer_enabled and options.sandbox:
        detect_isolation()
    if options.critic_enabled:
        async with open_browser(settings, server_url):
            pass
    project_directory = options.project_directory and await find_project_root(
        options.project_directory
    )
    context = AutofixContext(store, server_url, agent, options, Budget.from_settings(settings))

    async def run_autofix() -> None:
        async with agent, asyncio.TaskGroup() as task_group:
            if options.critic_enabled:
                task_group.create_task(run_critic(context))
            if options.fixer_enabled and project_directory:
                task_group.create_task(run_fixer(context, project_directory))

    return run_autofix
