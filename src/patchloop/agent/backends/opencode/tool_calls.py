"""Tracks the tool calls of one turn: emits their events and answers their permission requests."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn

from patchloop.agent.backends.opencode.api import OpenCodeApi
from patchloop.agent.backends.opencode.permissions import ToolCallAuthorizer
from patchloop.agent.backends.opencode.schemas import PermissionRequest, ToolCallState
from patchloop.agent.proxy.tasks import cancel_tasks, wait_until
from patchloop.agent.repeated_calls import RepeatedCallDetector
from patchloop.events import Emit, ToolFinished, ToolStarted

_CALL_LOOKUP_ATTEMPTS = 5
_CALL_EVENT_TIMEOUT = 1.0
_SIBLING_REQUEST_TIMEOUT = 0.5

type _CallKey = tuple[str, str]  # the message id and the call id


class ToolCallTracker:
    def __init__(
        self,
        authorizer: ToolCallAuthorizer,
        emit: Emit,
        create_consumed_marker: Callable[[], asyncio.Event],
    ) -> None:
        self.refusals: list[str] = []
        self._authorizer = authorizer
        self._emit = emit
        self._create_consumed_marker = create_consumed_marker
        self._calls: dict[_CallKey, ToolCallState] = {}
        # Each is set once the consumer has received all events that precede the call.
        self._consumed_markers: dict[_CallKey, asyncio.Event] = {}
        self._decisions: dict[_CallKey, asyncio.Task[str | None]] = {}
        self._claimed_keys: set[_CallKey] = set()
        self._pending_requests: asyncio.Queue[PermissionRequest] = asyncio.Queue()
        self._seen_request_ids: set[str] = set()
        self._repeat_detector = RepeatedCallDetector(authorizer.config.max_repeated_calls)
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def has_running_tasks(self) -> bool:
        """Whether OpenCode is waiting for a permission decision or a tool result."""
        return bool(self._tasks)

    def record_call(self, call: ToolCallState) -> None:
        """Emit the start and the end of a call once each, although OpenCode repeats its events."""
        key, name = _get_call_key(call), self._authorizer.normalize_name(call)
        previous_state = self._calls.get(key)
        if previous_state is None:
            self._consumed_markers[key] = self._create_consumed_marker()
            self._emit(ToolStarted(call.id, name, self._authorizer.normalize_arguments(call)))
        elif previous_state.output is not None:
            return
        self._calls[key] = call
        if call.output is not None:
            if call.failed and key not in self._decisions:
                self._authorizer.report_withheld_call(call, self._emit)
            output = self._authorizer.files.settings.redact_secrets(call.output)
            self._emit(ToolFinished(call.id, name, output, call.failed))
            self._repeat_detector.record_call(name, call.input, call.output, failed=call.failed)
            self._repeat_detector.check_limit()

    def enqueue_request(self, request: PermissionRequest) -> None:
        if request.id not in self._seen_request_ids:
            self._seen_request_ids.add(request.id)
            self._pending_requests.put_nowait(request)

    def is_call_running(self, request: PermissionRequest) -> bool:
        call = self._calls.get((request.message_id, request.call_id))
        return call is not None and call.output is None

    async def answer_requests(
        self, api: OpenCodeApi, sync_messages: Callable[[], Awaitable[object]]
    ) -> NoReturn:
        """A rejection also rejects the session's other pending requests, so it is sent last."""
        rejections: list[tuple[PermissionRequest, str]] = []
        while True:
            if rejections:
                await self._wait_for_sibling_requests(rejections[0][0].message_id)
            if rejections and self._pending_requests.empty():
                refusals = [refusal for _, refusal in rejections]
                self.refusals += refusals
                for request, _ in rejections:
                    await api.send_permission_reply(request, "\n".join(dict.fromkeys(refusals)))
                rejections.clear()
            request = await self._pending_requests.get()
            if refusal := await self._authorize_request(request, sync_messages):
                rejections.append((request, refusal))
            else:
                await api.send_permission_reply(request, None)

    async def authorize_call(self, call: ToolCallState) -> str | None:
        """Return None if the call may run, or else the refusal message. Each is decided once."""
        key = _get_call_key(call)
        if key not in self._decisions:
            self._decisions[key] = self.start_task(self._decide_call(call))
        decision = self._decisions[key]
        await asyncio.wait([decision])  # Cancelling one waiter must not cancel the shared task.
        return decision.result()

    def is_allowed(self, call: ToolCallState) -> bool:
        decision = self._decisions.get(_get_call_key(call))
        if decision is None or not decision.done() or decision.cancelled():
            return False
        return decision.exception() is None and decision.result() is None

    def list_unclaimed_calls(self) -> list[ToolCallState]:
        """Return the running calls that no callback request has been matched with."""
        return [
            call
            for key, call in self._calls.items()
            if call.output is None and key not in self._claimed_keys
        ]

    def claim_call(self, call: ToolCallState) -> None:
        self._claimed_keys.add(_get_call_key(call))

    def start_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that `aclose` cancels."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def aclose(self) -> None:
        await cancel_tasks(*self._tasks, *self._decisions.values())

    async def _decide_call(self, call: ToolCallState) -> str | None:
        await self._consumed_markers[_get_call_key(call)].wait()
        return await self._authorizer.check_permission(call, self._emit)

    async def _authorize_request(
        self, request: PermissionRequest, sync_messages: Callable[[], Awaitable[object]]
    ) -> str | None:
        key = request.message_id, request.call_id
        for _ in range(_CALL_LOOKUP_ATTEMPTS):
            if call := await wait_until(lambda: self._calls.get(key), _CALL_EVENT_TIMEOUT):
                return await self.authorize_call(call)
            await sync_messages()
        return "This was refused: it belongs to no known tool call."

    async def _wait_for_sibling_requests(self, message_id: str) -> None:
        """Wait briefly for the other calls of the message to request permission too."""

        def is_ready() -> bool:
            has_undecided_call = any(
                call.message_id == message_id and call.output is None and key not in self._decisions
                for key, call in self._calls.items()
            )
            return not self._pending_requests.empty() or not has_undecided_call

        await wait_until(is_ready, _SIBLING_REQUEST_TIMEOUT)


def _get_call_key(call: ToolCallState) -> _CallKey:
    return call.message_id, call.id
