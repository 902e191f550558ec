"""Convert a run's `conversations/NAME.json` artifacts to the messages that its page shows."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

ARTIFACT_PREFIX = "conversations/"
MAX_MESSAGE_CHARS = 20_000
MAX_TOTAL_CHARS = 2_000_000  # divided evenly among a run's conversations


@dataclass
class MessageView:
    """A message, or a tool call with its result in `text`."""

    role: str
    text: str
    tool: str = ""
    arguments: dict[str, str] = field(default_factory=dict)


@dataclass
class ConversationView:
    name: str
    messages: list[MessageView] = field(default_factory=list)
    omitted_count: int = 0


def parse_conversations(artifacts: Mapping[str, bytes]) -> list[ConversationView]:
    """Return the planner's conversation, then the coders', then the reviewers'."""
    names = [name for name in artifacts if name.startswith(ARTIFACT_PREFIX)]
    names.sort(key=lambda name: ("planner" not in name, "reviewer" in name, len(name), name))
    return [
        build_conversation(
            name.removeprefix(ARTIFACT_PREFIX).removesuffix(".json"),
            json.loads(artifacts[name]),
            MAX_TOTAL_CHARS // len(names),
        )
        for name in names
    ]


def build_conversation(
    name: str, transcript: Sequence[Mapping[str, Any]], max_chars: int
) -> ConversationView:
    """Pair each tool call with its result. Omit the entries after the first `max_chars`."""
    conversation = ConversationView(name)
    pending_calls: list[MessageView] = []
    char_count = 0
    for index, entry in enumerate(transcript):
        if char_count >= max_chars:
            conversation.omitted_count = len(transcript) - index
            break
        text = _truncate_middle(entry.get("text") or "")
        message = MessageView(entry["role"], text, entry.get("tool", ""))
        if call := next((call for call in pending_calls if call.tool == message.tool), None):
            call.text = text
            pending_calls = [other for other in pending_calls if other is not call]
        elif text:
            conversation.messages.append(message)
        char_count += len(text)
        if entry["role"] == "assistant":
            pending_calls = [_build_tool_call(call) for call in entry.get("tool_calls", ())]
            conversation.messages += pending_calls
            for call in pending_calls:
                char_count += sum(map(len, call.arguments.values()))
    return conversation


def _build_tool_call(call: Mapping[str, Any]) -> MessageView:
    arguments = call["arguments"]
    if not isinstance(arguments, dict):
        arguments = {"arguments": arguments}
    formatted_arguments = {name: _format_argument(value) for name, value in arguments.items()}
    return MessageView("tool", "", call["name"], formatted_arguments)


def _format_argument(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    return _truncate_middle(text)


def _truncate_middle(text: str) -> str:
    """Keep the end too, which has a prompt's question or a command's summary."""
    if (omitted_count := len(text) - MAX_MESSAGE_CHARS) <= 0:
        return text
    half = MAX_MESSAGE_CHARS // 2
    return f"{text[:half]}\n\n… {omitted_count:,} characters omitted …\n\n{text[-half:]}"
