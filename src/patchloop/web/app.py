"""The server's ASGI app. It dispatches to the annotation API, the MCP endpoint and the pages."""

import asyncio
from importlib import import_module

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from patchloop.annotations.http.routes import AnnotationApi
from patchloop.settings import Settings

_SHUTDOWN_GRACE_SECONDS = 1


class ServerApp:
    def __init__(self, settings: Settings, annotation_api: AnnotationApi) -> None:
        self._annotation_api = annotation_api
        self._mcp_app = _LazyApp("patchloop.web.tools", settings, annotation_api)
        self._pages_app = _LazyApp("patchloop.web.pages", settings, annotation_api)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._annotation_api.matches_path(scope):
            await self._annotation_api.app(scope, receive, send)
        elif scope["path"] == "/mcp":
            await self._mcp_app(scope, receive, send)
        else:
            await self._pages_app(scope, receive, send)

    async def close(self) -> None:
        await asyncio.gather(self._mcp_app.close(), self._pages_app.close())


class _LazyApp:
    """Imports a module on the first request, and serves the app that its `open_app` yields.

    The MCP SDK and the run queue take seconds to import, and many servers never use them.
    """

    def __init__(self, module_name: str, settings: Settings, annotation_api: AnnotationApi) -> None:
        self._module_name = module_name
        self._settings = settings
        self._annotation_api = annotation_api
        self._app_future: asyncio.Future[ASGIApp] | None = None
        self._lifespan_task: asyncio.Task[None] | None = None
        self._request_timeouts: set[asyncio.Timeout] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_response_open = False

        async def send_and_track(message: Message) -> None:
            nonlocal is_response_open
            is_response_open = message.get("more_body", message["type"] == "http.response.start")
            await send(message)

        try:
            async with asyncio.timeout(None) as timeout:  # `close` sets the deadline
                self._request_timeouts.add(timeout)
                app = await self._load_app()
                await app(scope, receive, send_and_track)
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            self._request_timeouts.discard(timeout)
        if is_response_open:
            await send({"type": "http.response.body", "body": b""})

    async def close(self) -> None:
        """Stop the app, and give its requests a deadline because a stream never ends by itself."""
        deadline = asyncio.get_running_loop().time() + _SHUTDOWN_GRACE_SECONDS
        for timeout in self._request_timeouts:
            timeout.reschedule(deadline)
        if self._lifespan_task:
            self._lifespan_task.cancel()
            await asyncio.wait([self._lifespan_task])

    async def _load_app(self) -> ASGIApp:
        if self._app_future is None:
            self._app_future = asyncio.get_running_loop().create_future()
            self._lifespan_task = asyncio.create_task(self._run_lifespan(self._app_future))
        return await asyncio.shield(self._app_future)

    async def _run_lifespan(self, app_future: asyncio.Future[ASGIApp]) -> None:
        """Keep the app open until cancelled. After an error, the next request loads it again."""
        try:
            module = await asyncio.to_thread(import_module, self._module_name)
            async with module.open_app(self._settings, self._annotation_api) as app:
                app_future.set_result(app)
                await asyncio.Event().wait()
        except Exception as error:
            self._app_future = None
            if not app_future.done():
                app_future.set_exception(error)
