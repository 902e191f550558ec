"""Make one streamed model request, and retry it after a transient failure."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

from pydantic_ai import exceptions as ai_errors
from pydantic_ai.direct import model_request_stream
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelResponse,
    ModelResponseStreamEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPart,
    ToolCallPartDelta,
)
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from patchloop.errors import ModelError
from patchloop.events import Emit, Notice, ReasoningDelta, TextDelta, Usage
from patchloop.models import failures, names, ollama
from patchloop.models.prices import CHARS_PER_TOKEN, PRICE_CHECK_INTERVAL_CHARS, add_price
from patchloop.models.providers import build_model
from patchloop.settings import Settings

type UsageCallback = Callable[[Usage], None]

_CHARS_PER_CODE_TOKEN = 3
_MAX_OPENAI_STOP_SEQUENCES = 4
# Newer Claude models reject a thinking block if anything before it has changed, which happens when
# old tool output is dropped or a turn has different tools.
_DROP_STALE_THINKING = {
    "type": "adaptive",
    "block_binding": {"prefix_mismatch_behavior": "drop_block"},
}


@dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    messages: Sequence[ModelMessage]
    char_count: int  # the approximate size of `messages` and `tools`
    tools: Sequence[ToolDefinition] = ()
    output_schema: dict[str, Any] | None = None  # enforced by the server; `tools` is then not sent
    temperature: float | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()  # sent only to models that support stop sequences
    max_output_usd: float = math.inf  # the stream is closed when its output costs more


class ModelClient:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self._settings = settings
        self._model = build_model(name, settings)
        self._provider_name, self._model_name = names.split_model_name(name)
        self._endpoint = names.get_endpoint(self._provider_name, settings)
        self.api = self._endpoint.api
        self._max_output_tokens: int | None = settings.max_output_tokens
        self._ollama_context_tokens: int | None = None

    async def __aenter__(self) -> Self:
        await self._model.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._model.__aexit__(None, None, None)

    async def check_connection(self) -> None:
        """Raise `ModelError` unless the server responds and accepts the API key. Uses no tokens."""
        sdk_client = self._model.client  # type: ignore[attr-defined]
        try:
            await sdk_client.with_options(max_retries=0).models.list(timeout=10)
        except Exception as error:  # the SDKs have no common base exception
            if getattr(error, "status_code", None) in (404, 405):
                return  # the server is up, but does not implement the model list
            cause = failures.format_cause(error, self._settings)
            raise ModelError(
                f"{self.name} at {self._endpoint.display_url}: {cause}. "
                "Check the server and the key."
            ) from error

    async def get_max_request_chars(self, emit: Emit) -> int:
        """Return the largest request size that leaves space in the context for the reply."""
        if self._provider_name == "ollama" and not self._ollama_context_tokens:
            length = await ollama.fetch_context_length(self._model_name, self._settings)
            if length and length < ollama.MIN_RECOMMENDED_CONTEXT_TOKENS:
                problem = f"{self.name} has a context of only {length:,} tokens."
                emit(Notice(f"{problem} {ollama.SMALL_CONTEXT_REMEDY}"))
            self._ollama_context_tokens = length
        max_tokens = self._settings.context_tokens
        if window := self._ollama_context_tokens or self._model.context_window:
            reply_tokens = min(window // 4, self._settings.max_output_tokens)
            max_tokens = min(max_tokens, window - reply_tokens)
        return max_tokens * _CHARS_PER_CODE_TOKEN

    async def request_response(
        self, request: CompletionRequest, emit: Emit, on_usage: UsageCallback
    ) -> ModelResponse | None:
        """Return the response, or None if it exceeded `request.max_output_usd`.

        `on_usage` is called for every attempt that opened a stream, including failed attempts.
        """
        context_tokens = self._ollama_context_tokens
        if context_tokens and request.char_count > context_tokens * _CHARS_PER_CODE_TOKEN:
            raise failures.ContextOverflow(
                f"The prompt exceeds the {context_tokens:,} tokens of {self.name}. "
                + ollama.SMALL_CONTEXT_REMEDY
            )
        attempt = 0
        while True:
            uses_default_limit = bool(self._max_output_tokens) and not request.max_tokens
            try:
                with failures.translate_malformed_response(self.name):
                    return await self._stream_response(request, emit, on_usage)
            except (ai_errors.AgentRunError, ai_errors.UserError) as error:
                if uses_default_limit and failures.is_output_limit_error(error):
                    self._max_output_tokens = None  # the server applies the model's lower limit
                    continue
                delay = failures.get_retry_delay(error, attempt, self.name, self._settings)
                cause = failures.format_cause(error, self._settings)
                emit(Notice(f"{self.name}: {cause}. Trying again in {delay:g} s."))
            await asyncio.sleep(delay)
            attempt += 1

    async def _stream_response(
        self, request: CompletionRequest, emit: Emit, on_usage: UsageCallback
    ) -> ModelResponse | None:
        output_chars = price_check_count = 0
        async with model_request_stream(
            self._model,
            request.messages,
            model_settings=self._build_model_settings(request),
            model_request_parameters=_build_request_parameters(request),
        ) as stream:
            try:
                async for event in stream:
                    output_chars += _emit_delta(event, emit)
                    if output_chars // PRICE_CHECK_INTERVAL_CHARS > price_check_count:
                        price_check_count = output_chars // PRICE_CHECK_INTERVAL_CHARS
                        if self._estimate_output_usd(output_chars) > request.max_output_usd:
                            return None
            finally:
                response = stream.get()
                on_usage(self._compute_usage(request, response, output_chars))
        self._validate_response(response)
        return response

    def _validate_response(self, response: ModelResponse) -> None:
        details = response.provider_details or {}
        if response.finish_reason == "content_filter":
            reason = details.get("refusal") or "a content filter blocked the reply"
            raise ai_errors.ContentFilterError(reason)
        # A chat completion whose stream closed early is reported as complete, with no usage and no
        # finish reason.
        closed_early = response.usage.unmeasured_requests and not details.get("finish_reason")
        if response.state != "complete" or response.finish_reason == "error" or closed_early:
            raise ai_errors.ModelConnectionError(self.name, "the response stream ended early")
        # Content that cannot be serialized, such as a lone surrogate, would break later requests.
        serialized = ModelMessagesTypeAdapter.dump_json([response], warnings=False)
        ModelMessagesTypeAdapter.validate_json(serialized)

    def _build_model_settings(self, request: CompletionRequest) -> ModelSettings:
        profile: Any = self._model.profile
        options: dict[str, Any] = {
            "timeout": self._settings.llm_timeout,
            "cache": True,
            "max_retries": 0,  # `request_response` retries, with notices and usage accounting
        }
        if limits := [limit for limit in (request.max_tokens, self._max_output_tokens) if limit]:
            options["max_tokens"] = min(limits)
        if request.temperature is not None and _supports_temperature(profile):
            options["temperature"] = request.temperature
        if request.stop and self.api == "chat" and not profile.get("openai_supports_reasoning"):
            options["stop_sequences"] = list(request.stop[:_MAX_OPENAI_STOP_SEQUENCES])
        if profile.get("anthropic_binds_thinking_blocks"):
            options["anthropic_thinking"] = _DROP_STALE_THINKING
        return cast(ModelSettings, options)

    def _estimate_output_usd(self, output_chars: int) -> float:
        usage = Usage(output_tokens=output_chars // CHARS_PER_TOKEN)
        return add_price(self.name, usage, self._settings).priced_usd

    def _compute_usage(
        self, request: CompletionRequest, response: ModelResponse, output_chars: int
    ) -> Usage:
        """Return the reported usage, estimating missing counts: such a call is still billed."""
        reported = response.usage
        input_tokens = reported.input_tokens or request.char_count // CHARS_PER_TOKEN
        output_tokens = reported.output_tokens
        if response.state != "complete" or not output_tokens:
            output_tokens = max(output_tokens, output_chars // CHARS_PER_TOKEN)
        usage = Usage(
            input_tokens, output_tokens, reported.cache_read_tokens, reported.cache_write_tokens
        )
        return add_price(self.name, usage, self._settings)


def _supports_temperature(profile: Any) -> bool:
    """Return False for reasoning models that reject sampling parameters."""
    if profile.get("openai_supports_reasoning") and profile.get("thinking_enabled_by_default"):
        return False
    return not profile.get("anthropic_disallows_sampling_settings")


def _build_request_parameters(request: CompletionRequest) -> ModelRequestParameters:
    if request.output_schema is None:
        return ModelRequestParameters(function_tools=list(request.tools))
    output_object = OutputObjectDefinition(request.output_schema, name="answer")
    return ModelRequestParameters(output_mode="native", output_object=output_object)


def _emit_delta(event: ModelResponseStreamEvent, emit: Emit) -> int:
    """Emit the text or reasoning in `event`, and return the number of generated characters."""
    match event.part if isinstance(event, PartStartEvent) else getattr(event, "delta", None):
        case TextPart(content=text) | TextPartDelta(content_delta=text) if text:
            emit(TextDelta(text))
        case ThinkingPart(content=text) | ThinkingPartDelta(content_delta=text) if text:
            emit(ReasoningDelta(text))
        case ToolCallPart(args=arguments) | ToolCallPartDelta(args_delta=arguments):
            text = str(arguments or "")
        case _:
            text = ""
    return len(text)
