"""How the loop hands its artifacts to the caller."""

from collections.abc import Callable
from typing import Any

import msgspec

type SaveArtifact = Callable[[str, Any], None]  # takes the file name and the content


def discard_artifact(name: str, content: object) -> None:
    """The `SaveArtifact` of a caller that stores nothing."""


def convert_to_builtins(value: object) -> Any:
    """Convert dataclasses and pydantic models to the types that JSON can represent."""
    return msgspec.to_builtins(value, enc_hook=lambda model: model.model_dump())
