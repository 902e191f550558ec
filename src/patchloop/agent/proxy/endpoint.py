"""The HTTP server that an external agent calls for tools, commands and model requests.

It runs in the application's event loop, so it leaves signal handlers and log levels unchanged.
"""

import asyncio
import json
import logging
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import override

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import Message, Receive, Scope, Send

from patchloop.agent.proxy.tasks import cancel_tasks
from patchloop.errors import PatchloopError

MAX_BODY_BYTES = 256 * 2**20
_SHUTDOWN_TIMEOUT = 5


class ResponseAbortedError(Exception):
    """Raised after a response has started, to close the connection without completing it."""


class AsciiJsonResponse(Response):
    """Unlike Starlette's `JSONResponse`, accepts the lone surrogates that a model can produce."""

    media_type = "application/json"

    @override
    def render(self, content: object) -> bytes:
        return json.dumps(content).encode()


class CallbackEndpoint:
    """Serves `routes` to clients that send `token` as a bearer token or as `x-api-key`.

    A request handler is cancelled when its client disconnects or the endpoint closes.
    """

    def __init__(self, routes: Sequence[BaseRoute]) -> None:
        self.token = secrets.token_urlsafe(32)
        self.port = 0
        self._app = Starlette(routes=routes, max_body_size=MAX_BODY_BYTES)
        self._is_closing = asyncio.Event()
        self._server: uvicorn.Server | None = None
        self._server_task: asyncio.Task[None] | None = None

    @property
    def loopback_url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def start_listening(self, host: str = "127.0.0.1", port: int = 0) -> None:
        """Start the server in the running event loop, unless it has already been started."""
        if self._server:
            return
        # Bound here because uvicorn exits the process when it cannot bind.
        try:
            listener = socket.create_server((host, port))
        except OSError as error:
            raise PatchloopError(
                f"Cannot listen on port {port} for the agent's callbacks ({error.strerror}). "
                "Choose another port in `callback_url`."
            ) from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        config = uvicorn.Config(
            self._handle_request,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            # Without keep-alive, a request cannot race with the closing of an idle connection.
            headers=[("connection", "close")],
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT,
        )
        logging.getLogger("uvicorn.error").addFilter(_is_unexpected_error)
        self._server = _SignalFreeServer(config)
        self._server_task = asyncio.create_task(self._server.serve([listener]))

    async def aclose(self) -> None:
        self._is_closing.set()
        if self._server and self._server_task:
            self._server.should_exit = True
            await self._server_task

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._is_authorized(Headers(scope=scope)):
            await self._run_cancellable_handler(scope, receive, send)
        else:
            await Response(status_code=401)(scope, receive, send)

    def _is_authorized(self, headers: Headers) -> bool:
        token = headers.get("x-api-key") or headers.get("authorization", "").rpartition(" ")[2]
        return secrets.compare_digest(token.encode(), self.token.encode())

    async def _run_cancellable_handler(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the route. Neither uvicorn nor Starlette cancels it when its client disconnects."""
        request_messages: asyncio.Queue[Message] = asyncio.Queue()
        is_response_started = is_response_complete = False

        async def send_and_track(message: Message) -> None:
            nonlocal is_response_started, is_response_complete
            is_response_started = True
            is_response_complete = "status" not in message and not message.get("more_body")
            await send(message)

        async def receive_until_disconnect() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                request_messages.put_nowait(message)
            if is_response_complete:  # ASGI reports a disconnect then too; let the handler finish.
                request_messages.put_nowait(message)
                await asyncio.wait([handler])

        handler = asyncio.create_task(self._app(scope, request_messages.get, send_and_track))
        tasks = [
            handler,
            asyncio.create_task(receive_until_disconnect()),
            asyncio.create_task(self._is_closing.wait()),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_tasks(*tasks)
        if not handler.cancelled():
            handler.result()
        elif not is_response_started:
            await Response(status_code=503)(scope, receive, send)
        elif not is_response_complete:
            raise ResponseAbortedError


class _SignalFreeServer(uvicorn.Server):
    @override
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave SIGINT and SIGTERM to the application."""
        yield


def _is_unexpected_error(record: logging.LogRecord) -> bool:
    """In ASGI only an exception aborts a response, and uvicorn logs each with its traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], ResponseAbortedError))
