"""The options of the `OpenCode` back end."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from patchloop.agent.backends.opencode.config_file import OpenCodeConfigFile
from patchloop.agent.proxy.paths import PathMap
from patchloop.errors import PatchloopError

_URL_PATTERN = re.compile(
    r"(?i)https?://(?:[^\s/@]*@)?(?:[\w.-]+|\[[\da-f:]+\])(?::(?P<port>\d+))?(?:/\S*)?"
)


@dataclass(frozen=True, kw_only=True)
class OpenCodeOptions:
    url: str | None
    api_key: str | None
    username: str
    path_map: PathMap
    callback_url: str | None
    command: str
    config: OpenCodeConfigFile
    env: Mapping[str, str]
    timeout: float

    @property
    def starts_server(self) -> bool:
        return not self.url


def validate_url(url: str) -> str:
    """Return `url` without surrounding whitespace. The error message omits its credentials."""
    match = _URL_PATTERN.fullmatch(url.strip())
    if not match or int(match["port"] or 0) > 65_535:
        raise PatchloopError(
            f"`{url.rpartition('@')[2]}` is not a valid server URL. "
            "Use the form http://127.0.0.1:4096."
        )
    return match[0]
