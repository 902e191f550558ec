"""Detect a model that cannot use tools, from its name or from its reply."""

import math
import re

_MAX_TINY_BILLIONS = 4
_MAX_SMALL_BILLIONS = 8
_PARAMETER_COUNT = re.compile(r"(?<![\d.a-z])(\d+(?:\.\d+)?)b\b")
_TOOL_CALL_AS_TEXT = re.compile(r'"name":\s*"(edit|write|read|bash|search)"')


def is_tiny_model(model: str | None) -> bool:
    """A tiny model is never offered tools."""
    return _parse_parameter_billions(model) <= _MAX_TINY_BILLIONS


def is_small_model(model: str | None) -> bool:
    """A small model gets one attempt with tools."""
    return _parse_parameter_billions(model) <= _MAX_SMALL_BILLIONS


def contains_code(reply: str) -> bool:
    """Return whether `reply` has a code block or a tool call written as text."""
    return "```" in reply or _TOOL_CALL_AS_TEXT.search(reply) is not None


def _parse_parameter_billions(model: str | None) -> float:
    """Return 7 for `qwen2.5-coder:7b`, and infinity for a name with no parameter count."""
    match = _PARAMETER_COUNT.search((model or "").lower())
    return float(match[1]) if match else math.inf
