"""The tools that an agent offers to its model, and their creation from Python functions."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, PydanticUserError, create_model
from pydantic_core import to_json

from patchloop.agent.permissions import call_user_function
from patchloop.errors import PatchloopError
from patchloop.events import Action
from patchloop.settings import Settings
from patchloop.text import encode_text
from patchloop.workspace.process import truncate_middle

type Arguments = dict[str, Any]

MAX_RESULT_BYTES = 100_000
BASH_OUTPUT_BYTES = 16_000  # the limit for one command, on every back end

_LITERAL_KEYWORDS = ("default", "const", "enum", "examples")  # their values are not schemas


@dataclass(frozen=True)
class ToolImage:
    data: bytes
    media_type: str


@dataclass(frozen=True)
class AgentToolResult:
    """The result of a tool call. The journal stores it under these field names."""

    text: str
    failed: bool = False
    images: tuple[ToolImage, ...] = ()

    def sanitize_for_model(self, settings: Settings) -> Self:
        """Redact secrets, limit the size and replace lone surrogates."""
        text = truncate_middle(settings.redact_secrets(self.text), MAX_RESULT_BYTES)
        return replace(self, text=encode_text(text or "(no output)").decode())


@dataclass(frozen=True, kw_only=True)
class AgentTool:
    """An exception from `run` or `build_action` is returned to the model as a failed result."""

    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    run: Callable[[Arguments], Awaitable[AgentToolResult]]
    build_action: Callable[[Arguments], Action]  # the input to the permission check
    offered: bool = True  # if False, the tool is callable but its schema is not sent
    parallel: bool = False  # adjacent parallel calls in one reply run concurrently
    may_write: bool = True  # a call may change the work tree


class FunctionSchema:
    """The tool name, description and parameter schema derived from a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        unwrapped = function.func if isinstance(function, partial) else function
        self._name: str = getattr(unwrapped, "__name__", type(unwrapped).__name__)
        self._description = inspect.getdoc(unwrapped) or ""
        try:
            parameters = inspect.signature(function, eval_str=True).parameters.values()
            # Fields are numbered and aliased, since a parameter name may be reserved by pydantic.
            fields: dict[str, Any] = {
                f"field_{index}": self._build_field(parameter)
                for index, parameter in enumerate(parameters)
            }
            config = ConfigDict(coerce_numbers_to_str=True)
            self._arguments_model = create_model(self._name, __config__=config, **fields)
            self._parameters = strip_schema_titles(self._arguments_model.model_json_schema())
        except (PydanticUserError, NameError) as error:
            raise PatchloopError(
                f"A parameter of the tool {self._name} has no JSON schema. "
                "Use pydantic models, dataclasses or plain types, defined at module level."
            ) from error

    def build_tool(self, function: Callable[..., Any]) -> AgentTool:
        """Return a tool that calls `function`, which must have this schema's signature."""

        async def run_function(arguments: Arguments) -> AgentToolResult:
            validated = self._arguments_model.model_validate(arguments)
            keywords = {
                str(field.alias): getattr(validated, field_name)
                for field_name, field in self._arguments_model.model_fields.items()
            }
            value = await call_user_function(partial(function, **keywords))
            if isinstance(value, AgentToolResult):
                return value
            return AgentToolResult(
                value if isinstance(value, str) else to_json(value, fallback=str).decode()
            )

        return AgentTool(
            name=self._name,
            description=self._description,
            parameters=self._parameters,
            run=run_function,
            build_action=lambda arguments: Action("function", self._name, arguments),
        )

    def _build_field(self, parameter: inspect.Parameter) -> tuple[Any, Any]:
        """Return the annotation and the default of the pydantic field for `parameter`."""
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise PatchloopError(
                f"The tool {self._name} cannot take `{parameter}`. Use named parameters."
            )
        annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
        default = ... if parameter.default is parameter.empty else parameter.default
        return Annotated[annotation, Field(alias=parameter.name)], default


def function_tool(function: Callable[..., Any], *, parallel: bool = False) -> AgentTool:
    """Create a tool from a function's name, docstring and signature."""
    return replace(FunctionSchema(function).build_tool(function), parallel=parallel)


def strip_schema_titles(schema: Any) -> Any:
    """Remove the `title` keywords, which cost tokens in every request and add no information."""
    if isinstance(schema, list):
        return [strip_schema_titles(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in _LITERAL_KEYWORDS else strip_schema_titles(value)
        for key, value in schema.items()
        if not (key == "title" and isinstance(value, str))
    }
