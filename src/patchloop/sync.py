"""The blocking SDK. Its event loop runs in a separate thread, so it also works in a notebook."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import ExitStack, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, Concatenate, NoReturn, Self
from weakref import finalize

from anyio.from_thread import BlockingPortal, start_blocking_portal

import patchloop
from patchloop.agent import Agent as AsyncAgent
from patchloop.agent import Session as AsyncSession
from patchloop.errors import PatchloopError
from patchloop.events import Event
from patchloop.loop import Result, Task
from patchloop.mcp import Toolbox

__all__ = ["Agent", "Loop", "Session", "locate", "verify"]


def _run_in_portal[T](portal: BlockingPortal, function: Callable[[], Awaitable[T]]) -> T:
    try:
        future = portal.start_task_soon(function)
    except RuntimeError as error:
        raise PatchloopError(
            "The agent is closed, or it was called from one of its own event handlers."
        ) from error
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C, cancel the task instead of leaving it running


class _SyncFacade:
    """Wraps an async object. Attributes that a subclass does not define are delegated to it."""

    def __init__(self, wrapped: Any, portal: BlockingPortal) -> None:
        self._wrapped = wrapped
        self._portal = portal

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)


def _wrap_coroutine[**P, T](
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[_SyncFacade, P], T]:
    @wraps(method)
    def wrapper(self: _SyncFacade, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _run_in_portal(self._portal, partial(method, self._wrapped, *args, **kwargs))

    return wrapper


def _wrap_stream[**P](
    method: Callable[Concatenate[Any, P], AsyncGenerator[Event]],
) -> Callable[Concatenate[_SyncFacade, P], Generator[Event]]:
    @wraps(method)
    def wrapper(self: _SyncFacade, /, *args: P.args, **kwargs: P.kwargs) -> Generator[Event]:
        events = method(self._wrapped, *args, **kwargs)

        async def get_next_event() -> Event | None:
            return await anext(events, None)

        try:
            while event := _run_in_portal(self._portal, get_next_event):
                yield event
        finally:
            # Closing the agent, or Ctrl-C, may have ended the generator already.
            with suppress(PatchloopError, RuntimeError):
                _run_in_portal(self._portal, events.aclose)

    return wrapper


def _wrap_export(name: str) -> Callable[..., Any]:
    """Wrap the async function `patchloop.<name>`, which is imported at the first call."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with start_blocking_portal() as portal:
            return _run_in_portal(portal, partial(getattr(patchloop, name), *args, **kwargs))

    return wrapper


locate = _wrap_export("locate")
verify = _wrap_export("verify")


class Session(_SyncFacade):
    ask = _wrap_coroutine(AsyncSession.ask)
    stream = _wrap_stream(AsyncSession.stream)
    transcript = _wrap_coroutine(AsyncSession.transcript)
    abort = _wrap_coroutine(AsyncSession.abort)
    close = _wrap_coroutine(AsyncSession.close)
    delete = _wrap_coroutine(AsyncSession.delete)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class SyncToolbox(_SyncFacade):
    add = _wrap_coroutine(Toolbox.add)
    remove = _wrap_coroutine(Toolbox.remove)
    tools = _wrap_coroutine(Toolbox.tools)
    call = _wrap_coroutine(Toolbox.call)
    find_tool = _wrap_coroutine(Toolbox.find_tool)

    def client(self, name: str) -> NoReturn:
        raise PatchloopError("MCP clients are async only. Use `patchloop.Agent` to get one.")


class Agent(_SyncFacade):
    """Takes the arguments of `patchloop.Agent`. Handlers run in its event loop's thread."""

    ask = _wrap_coroutine(AsyncAgent.ask)
    stream = _wrap_stream(AsyncAgent.stream)
    sessions = _wrap_coroutine(AsyncAgent.sessions)
    get_session = _wrap_coroutine(AsyncAgent.get_session)
    delete_session = _wrap_coroutine(AsyncAgent.delete_session)
    agents = _wrap_coroutine(AsyncAgent.agents)
    capabilities = _wrap_coroutine(AsyncAgent.capabilities)
    availability = _wrap_coroutine(AsyncAgent.availability)

    def __init__(self, model: str | AsyncAgent | None = None, **options: Any) -> None:
        agent = model if isinstance(model, AsyncAgent) else AsyncAgent(model, **options)
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(portal.wrap_async_context_manager(agent))
            # Runs at interpreter exit unless `close` is called first.
            self._finalizer = finalize(portal, stack.pop_all().close)
        super().__init__(agent, portal)
        self.mcp = SyncToolbox(agent.mcp, portal)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()

    def session(self, folder: str | Path | None = None, **options: Any) -> Session:
        """Open a session. Takes the arguments of `patchloop.Agent.session`."""
        return Session(
            _run_in_portal(self._portal, self._wrapped.session(folder, **options).open),
            self._portal,
        )


class Loop(_SyncFacade):
    """Takes the arguments of `patchloop.Loop`."""

    def __init__(self, agent: Agent, **options: Any) -> None:
        super().__init__(patchloop.Loop(agent._wrapped, **options), agent._portal)

    def run(
        self,
        task: Task | str,
        folder: str | Path | None = None,
        *,
        session: Session | None = None,
        **options: Any,
    ) -> Result:
        async_session = session._wrapped if session else None
        loop: patchloop.Loop = self._wrapped
        return _run_in_portal(
            self._portal, partial(loop.run, task, folder, session=async_session, **options)
        )
