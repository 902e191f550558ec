"""The lifecycle of the SDK's client.

It runs in a dedicated task, because anyio requires one task to both enter and exit its context.
"""

import asyncio
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import anyio
import mcp
from anyio.abc import TaskStatus
from mcp import types
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import MCPError, RequestTimeoutError, SessionNotFoundError
from pydantic import ValidationError

from patchloop.mcp.errors import McpError
from patchloop.mcp.normalization import normalize_responses
from patchloop.mcp.registry import Signal
from patchloop.mcp.remote import RemoteTransport
from patchloop.mcp.server import McpServer
from patchloop.mcp.stdio import StdioTransport

CLOSE_TIMEOUT = 3  # seconds
RESUBSCRIBE_DELAY = 1  # seconds


class McpConnection:
    def __init__(
        self,
        server: McpServer,
        client_name: str,
        client_version: str,
        sdk_options: Mapping[str, Any],
    ) -> None:
        self.server = server
        self.tools_changed = Signal()
        self.failure: McpError | None = None
        self._sdk_options: dict[str, Any] = {
            "client_info": types.Implementation(name=client_name, version=client_version),
            "read_timeout_seconds": server.timeout,
            # The tool has already run, and a model can use a result that violates its schema.
            "validate_tool_results": False,
            **sdk_options,
            "message_handler": self._handle_message,
        }
        self._auth = self._sdk_options.pop("auth", None)
        self._user_message_handler = sdk_options.get("message_handler")
        self._transport: StdioTransport | RemoteTransport | None = None
        self._session: mcp.Client | None = None
        self._task: asyncio.Task[None] | None = None
        self._cancel_scope: anyio.CancelScope | None = None
        self._startup_finished = asyncio.Event()  # set on success and on failure
        self._close_requested = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self._session is not None and not self._close_requested.is_set()

    @property
    def is_unreachable(self) -> bool:
        return isinstance(self._transport, RemoteTransport) and self._transport.is_unreachable

    def get_session(self) -> mcp.Client:
        """Return the SDK's client, or raise `McpError` if the connection is not open."""
        if self._session is None or self._close_requested.is_set():
            detail = self.failure.detail if self.failure else "is not connected."
            raise McpError(self.server.name, detail)
        return self._session

    async def open(self) -> None:
        if self._task is None and not self._close_requested.is_set():
            deadline = anyio.current_time() + self.server.connect_timeout
            self._cancel_scope = anyio.CancelScope(deadline=deadline)
            self._task = asyncio.create_task(
                self._run_connection(self._cancel_scope), name=f"mcp {self.server.name}"
            )
        try:
            await self._startup_finished.wait()
        except asyncio.CancelledError:
            self._request_close()  # waiting for the shutdown would exceed the caller's deadline
            raise
        self.get_session()  # raises if the startup failed

    async def aclose(self) -> None:
        self._request_close()
        if self._task is None:
            self._startup_finished.set()
        else:
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self._task])

    def build_error(self, detail: str) -> McpError:
        """Build an error from `detail` and the transport's diagnostics."""
        diagnostics = self._transport.format_diagnostics() if self._transport else ""
        return McpError(self.server.name, detail + diagnostics)

    def translate_error(self, summary: str, error: BaseException) -> McpError:
        """Convert an SDK error to `McpError`. An expired session also closes the connection."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, McpError):
            return error
        reason = self.server.redact_secrets(_describe_error(error))[:1000].rstrip(".")
        failure = self.build_error(f"{summary}: {reason}.")
        if isinstance(error, SessionNotFoundError):
            self._request_close(failure)
        return failure

    def is_tools_unsupported_error(self, error: Exception) -> bool:
        """Whether `error` from `tools/list` only means that the server has no tools capability."""
        is_unknown_method = isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND
        return is_unknown_method and self.get_session().server_capabilities.tools is None

    def _request_close(self, failure: McpError | None = None) -> None:
        if self._close_requested.is_set():
            return
        self.failure = failure
        self._close_requested.set()
        if self._cancel_scope:
            timeout = CLOSE_TIMEOUT if self._session else 0
            self._cancel_scope.deadline = anyio.current_time() + timeout

    async def _run_connection(self, cancel_scope: anyio.CancelScope) -> None:
        failure = None
        try:
            with cancel_scope:
                for transport, mode in self._iterate_transports():
                    self._transport = transport
                    try:
                        await self._run_session(cancel_scope, mode)
                        return
                    except Exception as error:
                        summary = "lost its connection" if self._session else "did not start"
                        # For a URL, the first error is more useful than the SSE fallback's.
                        if failure is None or isinstance(transport, StdioTransport):
                            failure = self.translate_error(summary, error)
                        if self._session:
                            return
            if cancel_scope.cancelled_caught:
                failure = self.build_error(
                    f"did not respond within {self.server.connect_timeout:g} s of starting. "
                    "Check that it is an MCP server, or increase its `connect_timeout`."
                )
        finally:
            self._request_close(failure)
            self._startup_finished.set()

    def _iterate_transports(self) -> Iterator[tuple[StdioTransport | RemoteTransport | None, str]]:
        """Yield a transport and its protocol mode, then a fallback if that one has failed.

        The transport is None if the user passed an SDK object as `server.transport`.
        """
        server, mode = self.server, self._sdk_options.get("mode", "auto")
        if server.command:
            stdio = StdioTransport(server)
            yield stdio, mode
            # Some older servers exit on the request that probes for the newer protocol.
            if stdio.closed_by_server and "mode" not in self._sdk_options:
                yield StdioTransport(server), "legacy"
        elif server.url:
            if server.transport != "sse":
                http = RemoteTransport(server, self._auth, use_sse=False)
                yield http, mode
                if server.transport or http.last_status_code not in (400, 404, 405):
                    return
            sse_mode = self._sdk_options.get("mode", "legacy")
            yield RemoteTransport(server, self._auth, use_sse=True), sse_mode
        else:
            yield None, mode

    async def _run_session(self, cancel_scope: anyio.CancelScope, mode: str) -> None:
        """Open a session, and keep it open until a close is requested."""
        target = self._transport.open_streams() if self._transport else self.server.transport
        if isinstance(target, mcp.StdioServerParameters):
            target = mcp.stdio_client(target)
        if hasattr(target, "__aenter__"):
            target = normalize_responses(target, self._handle_stream_end)
        async with (
            mcp.Client(target, **{**self._sdk_options, "mode": mode}) as session,
            anyio.create_task_group() as task_group,
        ):
            await task_group.start(self._subscribe_to_tool_changes, session)
            if not self._close_requested.is_set():
                cancel_scope.deadline = math.inf
                self._session = session
                self._startup_finished.set()
                await self._close_requested.wait()
            task_group.cancel_scope.cancel()

    async def _subscribe_to_tool_changes(
        self, session: mcp.Client, task_status: TaskStatus[None]
    ) -> None:
        """Since protocol 2026-07-28, a server notifies only the clients that subscribe."""
        capability = session.server_capabilities.tools
        has_subscribed = False
        with suppress(ListenNotSupportedError):
            while capability and capability.list_changed:
                with suppress(MCPError, SubscriptionLost, TimeoutError):
                    async with session.listen(tools_list_changed=True) as notifications:
                        if has_subscribed:
                            self.tools_changed.set()  # a notification may have been missed
                        else:
                            has_subscribed = True
                            task_status.started()
                        async for _ in notifications:
                            self.tools_changed.set()
                if not has_subscribed:
                    break
                await anyio.sleep(RESUBSCRIBE_DELAY)
        if not has_subscribed:
            task_status.started()

    async def _handle_message(self, message: Any) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.tools_changed.set()
        if self._user_message_handler:
            await self._user_message_handler(message)

    def _handle_stream_end(self) -> None:
        if self._session:
            self._request_close(self.build_error("closed its connection."))


def _describe_error(error: BaseException) -> str:
    if isinstance(error, RequestTimeoutError):
        return "the request timed out and was cancelled. Increase `timeout` if the server is slow"
    if isinstance(error, TimeoutError):
        return "the request timed out. Increase `connect_timeout` if the server is slow"
    if isinstance(error, ValidationError):
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, first_error["loc"]))
        return f"its response is malformed at {location}: {first_error['msg']}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.strerror}: {error.filename}. Check its `command` and `cwd`"
    if isinstance(error, MCPError) and error.__cause__:
        return _describe_error(error.__cause__)
    return str(error).partition("\n")[0] or type(error).__name__
