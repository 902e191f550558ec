"""Structured output: the JSON schema sent to the model, and validation of its reply."""

import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError, create_model

from patchloop.agent.tool import strip_schema_titles
from patchloop.errors import ModelStuck, PatchloopError

MAX_OUTPUT_ATTEMPTS = 3

_MAX_JSON_CANDIDATES = 100  # object start positions that are tried in one reply
_MAX_REPORTED_ERRORS = 8


class OutputSchema:
    """The `output` type of a turn, which the model returns through the `answer` tool."""

    def __init__(self, output_type: Any) -> None:
        self.name: str = getattr(output_type, "__name__", str(output_type))
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(output_type)
            schema = _inline_root_reference(self._adapter.json_schema())
        except PydanticUserError as error:
            raise PatchloopError(
                f"{self.name} has no JSON schema. Use a pydantic model, a dataclass or plain types."
            ) from error
        self._is_wrapped = schema.get("type") != "object"
        if self._is_wrapped:  # a tool's parameters must be an object
            self._adapter = TypeAdapter(create_model("Answer", value=(output_type, ...)))
            schema = _inline_root_reference(self._adapter.json_schema())
        self.json_schema: dict[str, Any] = {"properties": {}} | strip_schema_titles(schema)

    def parse_output(self, text: str) -> Any:
        """Parse `text`, which must be only JSON, with or without a code fence.

        Raises ValueError with a message for the model.
        """
        fence_match = re.fullmatch(r"```(?:json)?(.*)```", text.strip(), re.DOTALL)
        try:
            value = self._adapter.validate_json(fence_match[1] if fence_match else text)
        except ValidationError as error:
            raise ValueError(format_validation_error(error)) from error
        return value.value if self._is_wrapped else value

    def extract_json(self, text: str, *, allow_bare_object: bool) -> str:
        """Return the valid output that a small model embedded in prose, or else `text` itself.

        A candidate is an `answer` call written as text or, with `allow_bare_object`, any valid
        object. Two different candidates are ambiguous, since one may be a quotation.
        """
        decoder = json.JSONDecoder(strict=False)
        candidates, parsed_end = set(), 0
        for opening in islice(re.finditer(r'\{\s*"', text), _MAX_JSON_CANDIDATES):
            if opening.start() < parsed_end:
                continue
            with suppress(ValueError, RecursionError):
                value, parsed_end = decoder.raw_decode(text, opening.start())
                is_answer_call = value.get("name") == "answer" and "arguments" in value
                if is_answer_call or allow_bare_object:
                    candidate = json.dumps(value["arguments"] if is_answer_call else value)
                    self.parse_output(candidate)
                    candidates.add(candidate)
        return candidates.pop() if len(candidates) == 1 else text

    def build_failure(self, error: Exception) -> ModelStuck:
        """Return the exception to raise when the last attempt has failed with `error`."""
        return ModelStuck(
            f"The model gave no valid {self.name} in {MAX_OUTPUT_ATTEMPTS} attempts ({error}). "
            "Try a stronger model."
        )


def format_validation_error(error: ValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, detail['loc'])) or 'input'}: {detail['msg']}"
        for detail in error.errors(include_url=False)[:_MAX_REPORTED_ERRORS]
    )


def _inline_root_reference(schema: dict[str, Any]) -> dict[str, Any]:
    """Replace a root `$ref`, which pydantic generates for a recursive type, with its target."""
    if "$ref" not in schema:
        return schema
    return {"$defs": schema["$defs"], **schema["$defs"][schema["$ref"].rpartition("/")[2]]}
