"""Execute the tool calls of one turn. An invalid call becomes a failed result for the model."""

import asyncio
import errno
import json
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from itertools import groupby

from pydantic import ValidationError
from pydantic_ai.messages import ToolCallPart

from patchloop.agent.backend import SessionConfig
from patchloop.agent.repeated_calls import RepeatedCallDetector
from patchloop.agent.structured_output import format_validation_error
from patchloop.agent.tool import AgentTool, AgentToolResult, Arguments
from patchloop.agent.tracing import start_span
from patchloop.errors import PatchloopError
from patchloop.events import Action, Emit, ToolFinished, ToolStarted
from patchloop.settings import Settings
from patchloop.workspace.edits import Refused

_REPEATED_CALL_WARNING = (
    "\n\nYou made this same call before, with the same result. Do something different."
)


def parse_call_arguments(call: ToolCallPart) -> Arguments | None:
    """Return the arguments, or None if they are not a JSON object."""
    if not isinstance(call.args, str):
        return call.args or {}
    try:
        arguments = json.loads(call.args or "{}", strict=False)  # allows raw newlines in strings
    except ValueError, RecursionError:
        return None
    return arguments if isinstance(arguments, dict) else None


class ToolExecutor:
    def __init__(
        self, tools: Sequence[AgentTool], config: SessionConfig, settings: Settings, emit: Emit
    ) -> None:
        # If two tools have the same name, the first is used.
        self._tools = {tool.name: tool for tool in reversed(tools)}
        self._config = config
        self._settings = settings
        self._emit = emit
        self.offered_tools = [
            tool for tool in tools if tool.offered and self._tools[tool.name] is tool
        ]
        self.repeat_detector = RepeatedCallDetector(config.max_repeated_calls)

    async def execute_calls(
        self, calls: Sequence[ToolCallPart], is_truncated: bool
    ) -> AsyncIterator[tuple[ToolCallPart, AgentToolResult]]:
        """Yield each call with its result, in order. Adjacent parallel calls run concurrently.

        `is_truncated` means that the response ended at the output token limit.
        """
        for is_parallel, group in groupby(calls, self._is_parallel):
            adjacent_calls = list(group)
            batches = [adjacent_calls] if is_parallel else [[call] for call in adjacent_calls]
            for batch in batches:
                # Not a TaskGroup, which would wrap the caller's exception in an ExceptionGroup.
                results = await asyncio.gather(
                    *(self._run_tool_step(call, is_truncated) for call in batch)
                )
                for call, result in zip(batch, results, strict=True):
                    yield call, self._warn_if_repeated(call, result)

    def _is_parallel(self, call: ToolCallPart) -> bool:
        return call.tool_name in self._tools and self._tools[call.tool_name].parallel

    async def _run_tool_step(self, call: ToolCallPart, is_truncated: bool) -> AgentToolResult:
        """Replay the call's recorded result, or execute the call and record it."""
        tool, arguments = self._tools.get(call.tool_name), parse_call_arguments(call)

        async def execute_call() -> AgentToolResult:
            self._emit(ToolStarted(call.tool_call_id, call.tool_name, arguments or {}))
            if tool is None:
                names = ", ".join(offered.name for offered in self.offered_tools) or "none"
                result = _build_failure(
                    f"There is no tool `{call.tool_name}`. The tools are: {names}."
                )
            elif arguments is None and is_truncated:
                result = _build_failure(
                    "The call was cut off at the length limit. Make smaller ones."
                )
            elif arguments is None:
                result = _build_failure(
                    f"The arguments are not a valid JSON object. {_format_usage(tool)}"
                )
            else:
                with start_span("execute_tool", tool.name):
                    result = await self._run_if_permitted(tool, arguments)
            result = result.sanitize_for_model(self._settings)
            self._emit(ToolFinished(call.tool_call_id, call.tool_name, result.text, result.failed))
            return result

        may_write = bool(tool and tool.may_write) and not self._config.permission_checker.read_only
        return await self._config.steps.run_step(
            "tool", AgentToolResult, execute_call, may_write=may_write
        )

    async def _run_if_permitted(self, tool: AgentTool, arguments: Arguments) -> AgentToolResult:
        try:
            action = tool.build_action(arguments)
        except (PatchloopError, ValueError, OSError) as error:
            return _build_failure(str(error))
        if refusal := await self._config.permission_checker.check_permission(action, self._emit):
            return _build_failure(refusal)
        try:
            return await tool.run(arguments)
        except ValidationError as error:
            problems = format_validation_error(error)
            return _build_failure(f"Wrong arguments: {problems}. {_format_usage(tool)}")
        except Refused as error:
            return _build_failure(str(error))
        except Exception as error:
            if _is_environment_error(error, action):
                raise
            return _build_failure(f"{type(error).__name__}: {error}")

    def _warn_if_repeated(self, call: ToolCallPart, result: AgentToolResult) -> AgentToolResult:
        is_repeated = self.repeat_detector.record_call(
            call.tool_name, call.args, result.text, failed=result.failed
        )
        return replace(result, text=result.text + _REPEATED_CALL_WARNING) if is_repeated else result


def _build_failure(text: str) -> AgentToolResult:
    return AgentToolResult(text, failed=True)


def _format_usage(tool: AgentTool) -> str:
    required = tool.parameters.get("required", ())
    names = [name + "?" * (name not in required) for name in tool.parameters.get("properties", ())]
    return f"Call {tool.name}({', '.join(names)})."


def _is_environment_error(error: Exception, action: Action) -> bool:
    """Return whether only the user can fix `error`: a full disk or an unavailable sandbox."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    # The sandbox also rejects a command that contains NUL, which the model can correct.
    return (
        action.tool == "bash" and isinstance(error, PatchloopError) and "\0" not in action.subject
    )
