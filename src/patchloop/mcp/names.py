"""Tool names that every model provider accepts."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass

from patchloop.errors import PatchloopError

MAX_NAME_LENGTH = 64
MAX_PREFIX_LENGTH = MAX_NAME_LENGTH - 2


def sanitize_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


@dataclass(frozen=True)
class ToolNameMapper:
    prefix: str | None = None
    mapper: Callable[[str], str] = sanitize_name

    def __post_init__(self) -> None:
        if self.prefix is None:
            return
        if not _is_valid_name(self.prefix) or len(self.prefix) > MAX_PREFIX_LENGTH:
            raise PatchloopError(
                f"The prefix {self.prefix!r} must be 1 to {MAX_PREFIX_LENGTH} letters, "
                "digits, _ or -."
            )

    def map_name(self, remote_name: str) -> str:
        """Return the name that the model sees. A name that is too long gets a hash suffix."""
        name = self.mapper(remote_name)
        if not _is_valid_name(name):
            raise ValueError(f"it maps to {name!r}, but only letters, digits, _ and - are valid")
        if self.prefix:
            name = f"{self.prefix}_{name}"
        if len(name) > MAX_NAME_LENGTH:
            name = f"{name[: MAX_NAME_LENGTH - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        return name


def _is_valid_name(name: object) -> bool:
    return isinstance(name, str) and name != "" and sanitize_name(name) == name
