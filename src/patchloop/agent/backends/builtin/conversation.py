"""The agent loop: request a response, execute its tool calls, and repeat until a final reply."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from importlib.resources import files
from typing import Any, BinaryIO

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.tools import ToolDefinition

from patchloop.agent.backend import SessionConfig
from patchloop.agent.backends.builtin.history import MessageHistory
from patchloop.agent.backends.builtin.store import SessionHeader, SessionStore
from patchloop.agent.backends.builtin.tool_executor import ToolExecutor, parse_call_arguments
from patchloop.agent.backends.builtin.tools import build_builtin_tools
from patchloop.agent.mcp_tools import build_mcp_tools
from patchloop.agent.prompt import Prompt
from patchloop.agent.structured_output import MAX_OUTPUT_ATTEMPTS, OutputSchema
from patchloop.agent.tool import AgentTool, AgentToolResult
from patchloop.agent.tracing import start_span
from patchloop.errors import ModelError
from patchloop.events import Emit, Notice, Reply, Usage
from patchloop.mcp import Toolbox
from patchloop.models.client import CompletionRequest, UsageCallback
from patchloop.models.failures import ContextOverflow
from patchloop.models.pool import ModelClientPool
from patchloop.settings import Settings

SYSTEM_PROMPT = files(__package__).joinpath("system.md").read_text(encoding="utf-8")

_MAX_CONTINUATIONS = 2
_MAX_TITLE_CHARS = 60
_USAGE_SAVE_INTERVAL = timedelta(seconds=1)  # a kill loses at most this much recorded usage
_TRUNCATION_NOTICE = "The conversation was too long for the model, so older text was cut."


@dataclass(frozen=True)
class RecordedResponse:
    """A model call, which the journal stores under these field names."""

    response: dict[str, Any] | None  # None if the call failed or exceeded the budget
    usage: Usage


@dataclass
class TurnState:
    prompt: Prompt
    executor: ToolExecutor
    emit: Emit
    usage: Usage = field(default_factory=Usage)
    model_name: str | None = None
    retry_count: int = 0  # replies that were truncated or not of the output type
    replied_in_prose: bool = False  # the last invalid reply did not call `answer`

    @cached_property
    def tool_definitions(self) -> list[ToolDefinition]:
        definitions = [
            _define_tool(tool.name, tool.description, tool.parameters)
            for tool in self.executor.offered_tools
        ]
        if output_schema := self.prompt.output_schema:
            description = "Give your final reply. This ends your turn."
            definitions.append(_define_tool("answer", description, output_schema.json_schema))
        return definitions

    @cached_property
    def tool_definition_chars(self) -> int:
        return sum(
            len(f"{tool.description}{tool.parameters_json_schema}")
            for tool in self.tool_definitions
        )

    async def wait_for_consumer(self) -> None:
        await self.prompt.create_consumed_marker().wait()


class BuiltinConversation:
    def __init__(
        self,
        config: SessionConfig,
        header: SessionHeader,
        *,
        settings: Settings,
        mcp: Toolbox,
        store: SessionStore,
        client_pool: ModelClientPool,
    ) -> None:
        self._config = config
        self._header = header
        self._settings = settings
        self._mcp = mcp
        self._store = store
        self._client_pool = client_pool
        self._history = MessageHistory()
        self._log_offset = 0  # bytes of the message log that are in `_history`
        self._log_writer: BinaryIO | None = None

    @property
    def id(self) -> str:
        return self._header.info.id

    async def run_turn(self, prompt: Prompt, emit: Emit) -> Reply[Any]:
        executor = ToolExecutor(await self._build_tools(emit), self._config, self._settings, emit)
        turn = TurnState(prompt, executor, emit)
        with self._persist_turn(prompt):
            self._add_prompt(prompt)
            while (reply := await self._run_step(turn)) is None:
                executor.repeat_detector.check_limit()
            return reply

    async def get_transcript(self) -> list[dict[str, Any]]:
        self._load_new_messages()
        system_message = {"role": "system", "text": self._system_prompt}
        return [system_message, *self._history.iterate_transcript()]

    async def aclose(self) -> None:
        """Do nothing, since no resource stays open between turns."""

    @property
    def _system_prompt(self) -> str:
        parts = [SYSTEM_PROMPT if self._config.tools_enabled else None, self._header.system]
        return "\n".join(filter(None, parts)) or "You are a helpful assistant."

    async def _build_tools(self, emit: Emit) -> list[AgentTool]:
        if not self._config.tools_enabled:
            return []
        checker = self._config.permission_checker
        function_tools = [
            replace(tool, offered=checker.may_allow_action(tool.build_action({})))
            for tool in self._config.function_tools
        ]
        return [
            *build_builtin_tools(self._config, self._settings, emit),
            *function_tools,
            *await build_mcp_tools(self._mcp, checker, emit),
        ]

    async def _run_step(self, turn: TurnState) -> Reply[Any] | None:
        """Handle one model response. Return the final reply, or None if the turn continues."""
        response = await self._get_response(turn)
        self._add_message(_sanitize_response(response))
        turn.model_name = response.model_name
        output_schema, text = turn.prompt.output_schema, response.text or ""
        is_truncated = response.finish_reason == "length"
        answer_calls = [
            call for call in response.tool_calls if output_schema and call.tool_name == "answer"
        ]
        tool_calls = [call for call in response.tool_calls if call not in answer_calls]

        await turn.wait_for_consumer()
        async for call, result in turn.executor.execute_calls(tool_calls, is_truncated):
            self._add_tool_result(call, result)
            await turn.wait_for_consumer()

        if output_schema and (answer_calls or not tool_calls):
            return self._parse_structured_reply(turn, output_schema, answer_calls, text)
        if tool_calls:
            return None
        if is_truncated and not turn.prompt.max_tokens and turn.retry_count < _MAX_CONTINUATIONS:
            turn.retry_count += 1
            self._add_user_text("Your reply was cut off at the length limit. Go on, more briefly.")
            return None
        text = turn.prompt.truncate_at_stop(text)
        return Reply(text, None, turn.usage, turn.model_name, truncated=is_truncated)

    def _parse_structured_reply(
        self, turn: TurnState, schema: OutputSchema, answer_calls: list[ToolCallPart], text: str
    ) -> Reply[Any] | None:
        """Return the reply if its output is valid. Otherwise ask for another and return None."""
        if answer_calls:
            output_json = json.dumps(parse_call_arguments(answer_calls[-1]))
        else:
            # Without tools, the model has read no file from which it could be quoting an object.
            output_json = schema.extract_json(
                text, allow_bare_object=not self._config.tools_enabled
            )
        try:
            output = schema.parse_output(output_json)
        except ValueError as error:
            turn.retry_count += 1
            turn.replied_in_prose = not answer_calls
            rejection = AgentToolResult(f"Not accepted: {error}. Call `answer` again.")
            for call in answer_calls:
                self._add_tool_result(call, rejection)
            if turn.retry_count >= MAX_OUTPUT_ATTEMPTS:
                raise schema.build_failure(error) from error
            if not answer_calls:
                self._add_user_text(
                    "Give your reply by calling the `answer` tool, or as JSON alone."
                )
            return None
        for call in answer_calls:
            self._add_tool_result(call, AgentToolResult("Accepted."))
        return Reply(text, output, turn.usage, turn.model_name)

    async def _get_response(self, turn: TurnState) -> ModelResponse:
        """Run model steps until one has a response. A replay skips the failures it recorded."""
        while True:
            await turn.wait_for_consumer()
            if serialized := await self._run_model_step(turn):
                [response] = ModelMessagesTypeAdapter.validate_python([serialized])
                assert isinstance(response, ModelResponse)
                return response

    async def _run_model_step(self, turn: TurnState) -> dict[str, Any] | None:
        """Replay or make one model call, charge its usage, and return its serialized response."""
        is_replayed = True
        failure: ModelError | None = None

        async def call_model() -> RecordedResponse:
            nonlocal is_replayed, failure
            is_replayed = False
            self._config.budget.check_limits()
            usages: list[Usage] = []
            try:
                response = await self._request_response(turn, usages.append)
            except ModelError as error:
                if not usages:
                    raise
                response, failure = None, error  # raised after the journal has recorded the cost
            except asyncio.CancelledError:
                if usages:
                    self._charge_usage(turn, sum(usages, Usage()))
                raise
            return RecordedResponse(_serialize_response(response), sum(usages, Usage()))

        recorded = await self._config.steps.run_step("model", RecordedResponse, call_model)
        self._charge_usage(turn, recorded.usage, replayed=is_replayed)
        if failure:
            raise failure
        return recorded.response

    async def _request_response(
        self, turn: TurnState, on_usage: UsageCallback
    ) -> ModelResponse | None:
        """Send the history to the model, shrinking it until it fits the context."""
        prompt, history = turn.prompt, self._history
        model = prompt.model or self._header.info.model
        client = await self._client_pool.get_client(model, self._config.tier)
        fixed_chars = len(self._system_prompt) + turn.tool_definition_chars
        max_history_chars = await client.get_max_request_chars(turn.emit) - fixed_chars
        history.drop_old_output()
        if history.char_count > max_history_chars and history.shrink_to(max_history_chars * 2 // 3):
            turn.emit(Notice(_TRUNCATION_NOTICE))
        system_message = ModelRequest([SystemPromptPart(self._system_prompt)])
        while True:
            request = CompletionRequest(
                messages=[system_message, *history.request_messages],
                char_count=fixed_chars + history.char_count,
                tools=turn.tool_definitions,
                output_schema=self._select_enforced_schema(turn, client.api),
                temperature=prompt.temperature,
                max_tokens=prompt.max_tokens,
                stop=prompt.stop,
                max_output_usd=self._config.budget.remaining_usd,
            )
            try:
                with start_span("chat", client.name):
                    return await client.request_response(request, turn.emit, on_usage)
            except ContextOverflow:
                if not history.shrink_to(history.char_count * 2 // 3):
                    raise
                turn.emit(Notice(_TRUNCATION_NOTICE))

    def _select_enforced_schema(self, turn: TurnState, api: str) -> dict[str, Any] | None:
        """Return a schema for the server to enforce, in case the model cannot call `answer`."""
        if turn.prompt.output_schema is None or api == "messages":
            return None
        should_enforce = (
            not self._config.tools_enabled
            or turn.retry_count == MAX_OUTPUT_ATTEMPTS - 1
            or (turn.replied_in_prose and api == "chat")
        )
        return turn.prompt.output_schema.json_schema if should_enforce else None

    def _charge_usage(self, turn: TurnState, usage: Usage, *, replayed: bool = False) -> None:
        turn.usage += usage
        self._config.budget.add_usage(usage, turn.emit, replayed=replayed)
        if datetime.now(UTC) - self._header.info.updated > _USAGE_SAVE_INTERVAL:
            self._save_header(usage=self._config.budget.spent)

    def _add_prompt(self, prompt: Prompt) -> None:
        text = self._settings.redact_secrets(prompt.text)
        media = [
            BinaryContent(file.data, media_type=file.binary_media_type or "")
            for file in prompt.media
        ]
        user_part = UserPromptPart([*filter(None, [text]), *media] if media else text)
        self._add_message(ModelRequest([*self._history.build_missing_results(), user_part]))

    def _add_user_text(self, text: str) -> None:
        self._add_message(ModelRequest([UserPromptPart(text)]))

    def _add_tool_result(self, call: ToolCallPart, result: AgentToolResult) -> None:
        images = [BinaryContent(image.data, media_type=image.media_type) for image in result.images]
        content = [result.text, *images] if images else result.text
        self._add_message(
            ModelRequest([ToolReturnPart(call.tool_name, content, call.tool_call_id)])
        )

    def _add_message(self, message: ModelMessage) -> None:
        self._history.add_message(message)
        if self._log_writer:
            line = ModelMessagesTypeAdapter.dump_json([message]) + b"\n"
            self._log_offset += self._log_writer.write(line)

    @contextmanager
    def _persist_turn(self, prompt: Prompt) -> Iterator[None]:
        """Lock a persistent session, and store the messages and the usage of one turn."""
        if not self._config.persistent:
            yield
            return
        info = self._store.load_header(self.id).info
        with self._store.open_writer(self.id) as writer:
            self._load_new_messages()
            writer.truncate(self._log_offset)  # removes a partial line left by a crash
            self._config.budget.spent = info.usage  # another process may have run a turn
            title = info.title or prompt.text.strip()[:_MAX_TITLE_CHARS]
            self._save_header(usage=info.usage, title=title)
            self._log_writer = writer
            try:
                yield
            finally:
                self._log_writer = None
                self._save_header(usage=self._config.budget.spent)

    def _load_new_messages(self) -> None:
        if self._config.persistent:
            data = self._store.read_complete_lines(self.id, self._log_offset)
            for line in data.splitlines():
                self._history.add_message(*ModelMessagesTypeAdapter.validate_json(line))
            self._log_offset += len(data)

    def _save_header(self, **changes: Any) -> None:
        if self._config.persistent:
            self._header.info = replace(self._header.info, updated=datetime.now(UTC), **changes)
            self._store.save_header(self._header)


def _define_tool(name: str, description: str, parameters: dict[str, Any]) -> ToolDefinition:
    return ToolDefinition(
        name=name, description=description, parameters_json_schema=parameters, strict=False
    )


def _serialize_response(response: ModelResponse | None) -> dict[str, Any] | None:
    return ModelMessagesTypeAdapter.dump_python([response], mode="json")[0] if response else None


def _sanitize_response(response: ModelResponse) -> ModelResponse:
    """Remove what servers reject in a history: invalid JSON, blank text and lone thinking parts."""
    if not (response.text or "").strip() and not response.tool_calls:
        return replace(response, parts=[TextPart("(no reply)")])
    parts = [
        replace(part, args=json.dumps(parse_call_arguments(part) or {}))
        if isinstance(part, ToolCallPart)
        else part
        for part in response.parts
        if not isinstance(part, TextPart) or part.content.strip()
    ]
    return replace(response, parts=parts)
