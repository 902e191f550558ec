"""A conversation's full message history, and the compacted copy that is sent to the model."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from patchloop.workspace.process import truncate_middle

RECENT_RESULT_COUNT = 10  # tool results that are kept in full while the context allows it

_MIN_DROP_BATCH_CHARS = 24_000
_MIN_TRUNCATABLE_CHARS = 2_000
_CHARS_PER_MEDIA_ITEM = 4_000  # the estimated size of an image or a PDF
_REMOVED_OUTPUT = "[old output removed]"
_INTERRUPTED_RESULT = "The call was interrupted. It may or may not have taken effect."


class MessageHistory:
    """Old tool output is dropped in batches, because each change invalidates the prompt cache."""

    def __init__(self) -> None:
        self.messages: list[ModelMessage] = []
        self.char_count = 0  # of `request_messages`
        self._compacted: dict[int, ModelMessage] = {}  # by index in `messages`
        self._full_results: list[tuple[int, int]] = []  # index and size of each undropped result

    @property
    def request_messages(self) -> list[ModelMessage]:
        return list(self._compacted.values())

    def add_message(self, message: ModelMessage) -> None:
        index = len(self.messages)
        self.messages.append(message)
        self._set_compacted(index, message)
        results = [part for part in message.parts if isinstance(part, ToolReturnPart)]
        if size := sum(map(_count_chars, results)):
            self._full_results.append((index, size))

    def build_missing_results(self) -> list[ToolReturnPart]:
        """Build results for calls that a crash or an abort interrupted, as providers require."""
        answered_ids = set()
        for message in reversed(self.messages):
            if isinstance(message, ModelResponse):
                return [
                    ToolReturnPart(call.tool_name, _INTERRUPTED_RESULT, call.tool_call_id)
                    for call in message.tool_calls
                    if call.tool_call_id not in answered_ids
                ]
            answered_ids |= {
                part.tool_call_id for part in message.parts if isinstance(part, ToolReturnPart)
            }
        return []

    def drop_old_output(self) -> None:
        """Drop old tool output if it is larger than the recent output that must be cached again."""
        sizes = [size for _, size in self._full_results]
        old_chars, recent_chars = (
            sum(sizes[:-RECENT_RESULT_COUNT]),
            sum(sizes[-RECENT_RESULT_COUNT:]),
        )
        if old_chars >= max(_MIN_DROP_BATCH_CHARS, recent_chars):
            self._drop_output(RECENT_RESULT_COUNT)

    def shrink_to(self, max_chars: int) -> bool:
        """Remove the least useful text to approach `max_chars`. Return whether any was removed."""
        initial_chars = self.char_count
        for keep_count in (RECENT_RESULT_COUNT, RECENT_RESULT_COUNT // 2, 1):
            if self.char_count > max_chars:
                self._drop_output(keep_count)
            self._drop_steps(keep_count, max_chars)
        while self.char_count > max_chars and self._halve_largest_text():
            pass
        return self.char_count < initial_chars

    def iterate_transcript(self) -> Iterator[dict[str, Any]]:
        for message in self.messages:
            if isinstance(message, ModelResponse):
                calls = [
                    {"name": call.tool_name, "arguments": call.args_as_dict()}
                    for call in message.tool_calls
                ]
                yield {"role": "assistant", "text": message.text or "", "tool_calls": calls}
                continue
            for part in message.parts:
                if isinstance(part, ToolReturnPart):
                    yield {"role": "tool", "tool": part.tool_name, "text": _get_text(part.content)}
                elif isinstance(part, UserPromptPart):
                    yield {"role": "user", "text": _get_text(part.content)}

    def _drop_output(self, keep_count: int) -> None:
        """Replace all but the last `keep_count` tool results with a placeholder, unless short."""
        for index, size in self._full_results[:-keep_count]:
            if index in self._compacted and size > 10 * len(_REMOVED_OUTPUT):
                parts: list[Any] = list(self._compacted[index].parts)
                for part_index, part in enumerate(parts):
                    if part.part_kind == "tool-return":
                        parts[part_index] = replace(part, content=_REMOVED_OUTPUT)
                self._set_compacted(index, _build_request(parts))
        del self._full_results[:-keep_count]

    def _drop_steps(self, keep_count: int, max_chars: int) -> None:
        """Drop the oldest responses with their tool results. User prompts are kept."""
        response_indexes = [
            index
            for index, message in self._compacted.items()
            if isinstance(message, ModelResponse)
        ]
        boundaries = response_indexes[: max(len(response_indexes) - keep_count + 1, 0)]
        for start, end in pairwise(boundaries):
            if self.char_count <= max_chars:
                return
            for index in self._compacted.keys() & range(start, end):
                parts = self._compacted[index].parts
                user_parts = [part for part in parts if isinstance(part, UserPromptPart)]
                self._set_compacted(index, _build_request(user_parts))

    def _halve_largest_text(self) -> bool:
        """Halve the largest prompt or tool result. Return False if none is large enough."""
        size, message_index, part_index, text = max(
            (
                (len(text := _get_text(part.content)), message_index, part_index, text)
                for message_index, message in self._compacted.items()
                for part_index, part in enumerate(message.parts)
                if isinstance(part, UserPromptPart | ToolReturnPart)
            ),
            default=(0, 0, 0, ""),
        )
        if size <= _MIN_TRUNCATABLE_CHARS:
            return False
        parts: list[Any] = list(self._compacted[message_index].parts)
        text, media = truncate_middle(text, size // 2), _get_media(parts[part_index].content)
        parts[part_index] = replace(parts[part_index], content=[text, *media] if media else text)
        self._set_compacted(message_index, _build_request(parts))
        return True

    def _set_compacted(self, index: int, message: ModelMessage | None) -> None:
        """Set the compacted form of `messages[index]`. None removes it from requests."""
        if previous := self._compacted.get(index):
            self.char_count -= sum(map(_count_chars, previous.parts))
        if message:
            self._compacted[index] = message
            self.char_count += sum(map(_count_chars, message.parts))
        else:
            del self._compacted[index]


def _build_request(parts: list[Any]) -> ModelRequest | None:
    return ModelRequest(parts) if parts else None


def _count_chars(part: Any) -> int:
    if isinstance(part, ToolCallPart):
        return len(str(part.args))
    content = part.content if isinstance(getattr(part, "content", None), str | list) else ""
    return len(_get_text(content)) + _CHARS_PER_MEDIA_ITEM * len(_get_media(content))


def _get_media(content: Any) -> list[BinaryContent]:
    if isinstance(content, str):
        return []
    return [item for item in content if not isinstance(item, str)]


def _get_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(item for item in content if isinstance(item, str))
