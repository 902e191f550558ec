"""One turn: sends prompts, follows the session and its subagents, and aborts them on failure."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, Self

from patchloop.agent.backends.opencode.api import (
    OpenCodeApi,
    ServerEventParser,
    list_descendant_sessions,
)
from patchloop.agent.backends.opencode.client import OpenCodeResponseError
from patchloop.agent.backends.opencode.models import from_server_model_name
from patchloop.agent.backends.opencode.permissions import ToolCallAuthorizer
from patchloop.agent.backends.opencode.schemas import (
    SCHEMA_ERRORS,
    ChildSessionCreated,
    JsonObject,
    OutputDelta,
    PermissionRequest,
    PromptRequest,
    RetryScheduled,
    ServerEvent,
    SessionErrorReported,
    SessionIdle,
    SessionMessage,
    StepFinished,
    ToolCallState,
)
from patchloop.agent.backends.opencode.tool_calls import ToolCallTracker
from patchloop.agent.prompt import Prompt
from patchloop.agent.proxy.metering import UsageMeter
from patchloop.agent.proxy.tasks import cancel_tasks, wait_until
from patchloop.errors import Aborted, BackendUnavailable, ModelError, PatchloopError
from patchloop.events import Emit, Notice, ReasoningDelta, TextDelta
from patchloop.models import MAX_RETRY_WAIT

MAX_RECONNECTS = 3
CLEANUP_TIMEOUT = 15.0
_IDLE_EVENT_TIMEOUT = 5.0

logger = logging.getLogger("patchloop.opencode")


class FinalText(NamedTuple):
    text: str
    truncated: bool  # by the output token limit


class OpenCodeTurn:
    """`last_message_ids` maps the session and each descendant to its last message before the turn.

    The turn adds the child sessions that are created while it runs.
    """

    def __init__(
        self,
        api: OpenCodeApi,
        session_id: str,
        last_message_ids: dict[str, str | None],
        *,
        prompt: Prompt,
        model: str | None,
        authorizer: ToolCallAuthorizer,
        meter: UsageMeter,
        inactivity_timeout: float,
        emit: Emit,
    ) -> None:
        self.prompt = prompt
        self.model = model
        self.authorizer = authorizer
        self.meter = meter
        self.tool_calls = ToolCallTracker(authorizer, emit, prompt.create_consumed_marker)
        self.inactivity_timeout = inactivity_timeout
        self.retry_count = 0
        self._api = api
        self._session_id = session_id
        self._last_message_ids = last_message_ids
        self._emit = emit
        self._budget = authorizer.config.budget
        self._settings = authorizer.files.settings
        self._last_activity_time = time.monotonic()
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._background_tasks: list[asyncio.Task[None]] = []
        self._stream_connected = asyncio.Event()
        self._session_idle = asyncio.Event()
        self._reported_error: str | None = None
        self._is_aborting = False
        self._has_missed_events = False
        self._emitted_text: dict[str, str] = {}  # by message id
        self._fully_emitted_ids: set[str] = set()

    async def __aenter__(self) -> Self:
        coroutines = (
            self._consume_events(),
            self._enforce_inactivity_timeout(),
            self.tool_calls.answer_requests(self._api, self._sync_messages),
        )
        self._background_tasks = [
            asyncio.create_task(self._capture_failure(coroutine)) for coroutine in coroutines
        ]
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await cancel_tasks(*self._background_tasks)
        await self.tool_calls.aclose()
        self.meter.abort_pending_calls()

    async def send_prompt(self, request: PromptRequest) -> FinalText:
        while self._was_ended_by_refusal(messages := await self._run_prompt(request)):
            refusals = "\n".join(dict.fromkeys(self.tool_calls.refusals))
            continuation = f"{refusals}\nOther calls of that reply may not have run. Go on."
            request = replace(request, text=continuation, media=())
        return self._extract_final_text(messages)

    def has_session(self, session_id: str) -> bool:
        return session_id in self._last_message_ids

    async def authorize_model_call(self, session_id: str) -> bool:
        """Return whether a model call may start, after charging the session's previous one."""
        self.record_activity()
        try:
            if not await self.meter.wait_until_charged(session_id):
                await self._sync_messages()
            self._budget.check_limits()
        except PatchloopError as error:
            self.set_failure(error)
        return self._is_active

    def record_activity(self) -> None:
        self._last_activity_time = time.monotonic()

    def set_failure(self, error: Exception) -> None:
        """Make `send_prompt` abort the session and raise `error`. The first failure wins."""
        if not self._failure.done():
            self._failure.set_result(error)

    @property
    def _is_active(self) -> bool:
        return not self._failure.done() and not self._is_aborting

    async def _run_prompt(self, request: PromptRequest) -> list[SessionMessage]:
        """Return the messages that the prompt added to the session."""
        self._budget.check_limits()
        await self._wait_unless_failed(asyncio.create_task(self._stream_connected.wait()))
        self._session_idle.clear()
        self._reported_error = None
        self.tool_calls.refusals.clear()
        prompt_task = asyncio.create_task(self._api.run_prompt(self._session_id, request))
        try:
            await self._wait_unless_failed(prompt_task, cancel=False)
            # Prefer the remaining stream events: unlike stored messages, they are incremental.
            with suppress(TimeoutError):
                timeout = 0 if self._has_missed_events else _IDLE_EVENT_TIMEOUT
                await asyncio.wait_for(self._session_idle.wait(), timeout)
            messages = await self._sync_messages()
        except BaseException as error:
            await self._abort_session(prompt_task)
            # For an unknown model 1.x responds with 500, and gives the reason only in an event.
            is_server_error = isinstance(error, OpenCodeResponseError) and error.status_code == 500
            if is_server_error and self._reported_error:
                raise self._build_model_error(self._reported_error) from error
            raise
        if messages:
            self._last_message_ids[self._session_id] = messages[-1].id
        return messages

    async def _wait_unless_failed(self, task: asyncio.Task[Any], *, cancel: bool = True) -> None:
        """Wait for `task`, or raise the turn's failure. With `cancel`, `task` ends either way."""
        try:
            await asyncio.wait([task, self._failure], return_when=asyncio.FIRST_COMPLETED)
            if self._failure.done():
                raise self._failure.result()
            task.result()
        finally:
            if cancel:
                await cancel_tasks(task)

    async def _abort_session(self, prompt_task: asyncio.Task[None]) -> None:
        """Closing the connection would not stop the server, so the abort must be explicit.

        It can arrive before the prompt does, so it is repeated until `prompt_task` ends.
        """
        self._is_aborting = True
        try:
            with suppress(PatchloopError, TimeoutError):
                async with asyncio.timeout(CLEANUP_TIMEOUT):
                    await self._api.abort_session(self._session_id)
                    while not await wait_until(prompt_task.done, 0.2):
                        await self._api.abort_session(self._session_id)
                    if isinstance(prompt_task.exception(), OpenCodeResponseError):
                        await wait_until(lambda: self._reported_error, 1)
                    await self._sync_messages()
        finally:
            await cancel_tasks(prompt_task)

    def _was_ended_by_refusal(self, messages: list[SessionMessage]) -> bool:
        """Several simultaneous refusals end OpenCode's turn, but must not end this one."""
        replies = [message for message in messages if message.role == "assistant"]
        if not (self.tool_calls.refusals and replies and replies[-1].tool_calls):
            return False
        return messages[-1].is_aborted or not messages[-1].error

    def _extract_final_text(self, messages: list[SessionMessage]) -> FinalText:
        replies = [message for message in messages if message.role == "assistant"]
        last_message = messages[-1] if messages else SessionMessage("", "other")
        if (last_message.is_aborted or last_message.error) and self._failure.done():
            raise self._failure.result()
        if last_message.is_aborted:
            raise Aborted("The turn was aborted by another client of the OpenCode server.")
        if last_message.error or not replies:
            cause = last_message.error or self._reported_error or "it returned no reply"
            raise self._build_model_error(cause)
        final_reply = replies.pop()
        if final_reply.finish_reason == "content-filter":
            raise self._build_model_error(
                "a content filter blocked the reply", "Reword the prompt or use another model."
            )
        text = final_reply.text
        while replies and replies[-1].finish_reason == "length":  # 2.x continues in a new message.
            text = replies.pop().text + text
        return FinalText(text, truncated=final_reply.finish_reason == "length")

    def _build_model_error(
        self, cause: str, remedy: str = "Check the model's name, its API key and its server."
    ) -> ModelError:
        cause = self._settings.redact_secrets(cause)
        return ModelError(f"{self.model or 'The model'}, through OpenCode: {cause}. {remedy}")

    async def _capture_failure(self, coroutine: Coroutine[Any, Any, None]) -> None:
        try:
            await coroutine
        except Exception as error:
            self.set_failure(error)

    async def _enforce_inactivity_timeout(self) -> NoReturn:
        while (idle_time := time.monotonic() - self._last_activity_time) < self.inactivity_timeout:
            await asyncio.sleep(min(self.inactivity_timeout - idle_time, 1))
            if self.tool_calls.has_running_tasks:
                self.record_activity()
        raise BackendUnavailable(
            f"OpenCode and its model showed no activity for {self.inactivity_timeout:g} s, so the "
            "turn was aborted. Check both, or increase `timeout`."
        )

    async def _consume_events(self) -> NoReturn:
        parser, disconnect_count = self._api.create_event_parser(), 0
        while True:
            try:
                async with self._api.open_event_stream() as events:
                    if self._has_missed_events:
                        await self._recover_missed_events()
                    self._stream_connected.set()
                    async for event in events:
                        disconnect_count = 0
                        self._handle_raw_event(parser, event)
            except BackendUnavailable as error:
                if not self._stream_connected.is_set():
                    raise
                disconnect_count += 1
                if disconnect_count > MAX_RECONNECTS or await self._is_server_frozen():
                    raise BackendUnavailable(
                        f"The event stream was disconnected. {error}"
                    ) from error
                self._has_missed_events = True
                await asyncio.sleep(0.1 * disconnect_count)

    async def _recover_missed_events(self) -> None:
        await self._sync_messages()
        for request in await self._api.list_permission_requests():
            if self.tool_calls.is_call_running(request):  # 1.x also lists those of aborted turns.
                self.tool_calls.enqueue_request(request)

    async def _is_server_frozen(self) -> bool:
        """A frozen server still accepts connections, so each reconnection would time out."""
        try:
            with suppress(BackendUnavailable):
                await asyncio.wait_for(self._api.is_session_busy(self._session_id), CLEANUP_TIMEOUT)
        except TimeoutError:
            return True
        return False

    def _handle_raw_event(self, parser: ServerEventParser, raw_event: JsonObject) -> None:
        try:
            events = list(parser.parse_event(raw_event))
        except SCHEMA_ERRORS:
            logger.debug("skipped an event with an unexpected structure: %.200s", raw_event)
            return
        for event in events:
            if self.has_session(event.session_id):
                self.record_activity()
                self._handle_event(event)

    def _handle_event(self, event: ServerEvent) -> None:
        try:
            match event:
                case OutputDelta():
                    self._emit_delta(event)
                    self.meter.record_output(event.session_id, event.message_id, event.text)
                case ToolCallState():
                    self.tool_calls.record_call(event)
                case PermissionRequest() if self._is_active:
                    self.tool_calls.enqueue_request(event)
                case StepFinished():
                    self._handle_finished_step(event)
                case ChildSessionCreated():
                    self._last_message_ids.setdefault(event.child_id, None)
                case RetryScheduled():
                    self._handle_retry(event)
                case SessionErrorReported():
                    self._reported_error = self._reported_error or event.cause
                case SessionIdle() if event.session_id == self._session_id:
                    self._session_idle.set()
        except PatchloopError as error:
            self.set_failure(error)

    def _emit_delta(self, delta: OutputDelta) -> None:
        if (
            delta.session_id != self._session_id
            or delta.message_id in self._fully_emitted_ids
            or self._has_missed_events
        ):
            return
        if delta.kind == "text":
            emitted_text = self._emitted_text.get(delta.message_id, "")
            self._emitted_text[delta.message_id] = emitted_text + delta.text
            self._emit(TextDelta(delta.text))
        elif delta.kind == "reasoning":
            self._emit(ReasoningDelta(delta.text))

    def _handle_finished_step(self, step: StepFinished) -> None:
        self.retry_count = 0
        self.meter.finish_call(
            step.session_id,
            step.message_id,
            step.usage,
            model=from_server_model_name(step.model, self.model),
            has_next_call=step.has_next_step,
        )
        if step.has_next_step:
            self._budget.check_limits()

    def _handle_retry(self, retry: RetryScheduled) -> None:
        self.retry_count = retry.attempt
        self.meter.abort_call(retry.session_id)
        if (delay := retry.retry_at - time.time()) > MAX_RETRY_WAIT:
            remedy = f"It asks for a wait of {delay / 60:,.0f} minutes; try again then."
            raise self._build_model_error(retry.cause, remedy)
        if retry.attempt > self._settings.llm_max_retries:
            remedy = f"Gave up after {retry.attempt} attempts; check the server and try again."
            raise self._build_model_error(retry.cause, remedy)
        notice = f"{retry.cause}. OpenCode is trying again."
        self._emit(Notice(self._settings.redact_secrets(notice)))

    async def _sync_messages(self) -> list[SessionMessage]:
        """Process what the stored messages contain but no event has delivered.

        Return the new messages of the turn's own session.
        """
        if self._has_missed_events or self._is_aborting:
            for descendant in await list_descendant_sessions(self._api, self._session_id):
                self._last_message_ids.setdefault(descendant.id, None)
        new_messages = {
            session_id: await self._fetch_new_messages(session_id)
            for session_id in list(self._last_message_ids)
        }
        for session_id, messages in new_messages.items():
            for message in messages:
                if session_id == self._session_id and message.role == "assistant" and message.step:
                    self._emit_remaining_text(message)
                for call in message.tool_calls:
                    self._handle_event(call)
                if message.step:
                    self._handle_event(message.step)
        return new_messages[self._session_id]

    def _emit_remaining_text(self, message: SessionMessage) -> None:
        if message.id in self._fully_emitted_ids:
            return
        self._fully_emitted_ids.add(message.id)
        emitted_text = self._emitted_text.pop(message.id, "")
        if message.text != emitted_text and message.text.startswith(emitted_text):
            self._emit(TextDelta(message.text.removeprefix(emitted_text)))

    async def _fetch_new_messages(self, session_id: str) -> list[SessionMessage]:
        limit = 16
        while True:
            messages = await self._api.list_messages(session_id, limit)
            for index, message in enumerate(messages):
                if message.id == self._last_message_ids[session_id]:
                    return messages[index + 1 :]
            if len(messages) < limit:
                return messages
            limit *= 16
