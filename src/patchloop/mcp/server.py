"""The definition of an MCP server: its transport, risk level and limits."""

import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlsplit

from patchloop.errors import PatchloopError
from patchloop.events import Risk

MAX_MESSAGE_BYTES = 16 * 2**20
MESSAGE_TOO_LARGE = (
    f"it sent a message of more than {MAX_MESSAGE_BYTES // 2**20} MiB. Request less data"
)

_SECRET_NAME = re.compile(r"(?i)key|token|secret|pass|auth|credential|cookie|header|dsn|pat$")


@dataclass(frozen=True)
class McpServer:
    """A local server (`command`), a remote one (`url`) or an SDK `transport` object.

    With a URL, `transport` may be "http" or "sse"; if unset, both are tried in that order.
    `parallel` is true for all tools, or lists the remote names of those safe to run concurrently.
    `options` are extra arguments for `connect`, used when an agent opens the connection.
    """

    name: str
    _: KW_ONLY
    command: Sequence[str] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: str | Path | None = None
    url: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    transport: Any = field(default=None, repr=False)
    enabled: bool = True
    risk: Risk = "privileged"
    parallel: bool | Collection[str] = False
    include_tools: Collection[str] | None = None
    exclude_tools: Collection[str] = ()
    timeout: float = 120
    connect_timeout: float = 20
    max_tools: int = 256
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        try:
            arguments = shlex.split(self.command) if isinstance(self.command, str) else self.command
            object.__setattr__(self, "command", tuple(map(os.fspath, arguments)))
            object.__setattr__(self, "env", {key: os.fspath(self.env[key]) for key in self.env})
            validation_error = self._find_validation_error()
        except (TypeError, ValueError) as error:
            validation_error = f"has a malformed value: {error}"
        if validation_error:
            raise PatchloopError(f"MCP server `{self.name}` {validation_error}.")

    def _find_validation_error(self) -> str | None:
        has_transport_object = self.transport is not None and not isinstance(self.transport, str)
        if not self.name or not self.name.strip():
            return "needs a name"
        if [bool(self.command), bool(self.url), has_transport_object].count(True) != 1:
            return "needs exactly one of a `command`, a `url` and a transport object"
        if not self.enabled:
            return None  # a disabled server's variables are not expanded
        if self.url and not re.fullmatch(r"(?i)https?://[^\s/]\S*", self.url):
            return "needs a `url` that starts with http:// or https:// and has no spaces"
        if self.url and urlsplit(self.url).port == 0:
            return "needs a port above 0"
        if isinstance(self.transport, str) and self.transport not in (
            ("http", "sse") if self.url else ("stdio",)
        ):
            return "needs `transport` to be http or sse with a `url`, or stdio with a `command`"
        if (self.env or self.cwd) and not self.command:
            return "has `env` or `cwd`, which require a `command`"
        if self.headers and not self.url:
            return "has `headers`, which require a `url`"
        for name, value in self.headers.items():
            if not re.fullmatch(r"[!-~]+( +[!-~]+)*|", value):
                return f"needs one line of ASCII, without surrounding spaces, for the header {name}"
        if self.risk not in get_args(Risk):
            return f"has the unknown risk {self.risk!r}: use read, write or privileged"
        for key in "parallel", "include_tools", "exclude_tools":
            if isinstance(getattr(self, key), str):
                return f"needs a list of tool names for `{key}`, not one string"
        if not (self.timeout > 0 and self.connect_timeout > 0 and self.max_tools > 0):
            return "needs `timeout`, `connect_timeout` and `max_tools` above 0"
        return None

    def includes_tool(self, remote_name: str) -> bool:
        is_included = self.include_tools is None or remote_name in self.include_tools
        return is_included and remote_name not in self.exclude_tools

    def allows_parallel_calls(self, remote_name: str) -> bool:
        return self.parallel if isinstance(self.parallel, bool) else remote_name in self.parallel

    def redact_secrets(self, text: str) -> str:
        """Replace the secrets from this server's configuration that occur in `text`."""
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text

    @cached_property
    def _secrets(self) -> list[str]:
        arguments = [part for argument in self.command for part in argument.split("=", 1)]
        flags = [(flag, value) for flag, value in pairwise(arguments) if flag.startswith("-")]
        query_parameters = re.findall(r"[?&]([^=&]+)=([^&#]+)", self.url or "")
        named_values = [*self.env.items(), *self.headers.items(), *flags, *query_parameters]
        secrets = {value for name, value in named_values if _SECRET_NAME.search(name)}
        secrets |= {value.rpartition(" ")[2] for value in secrets}  # the token after "Bearer"
        possible_urls = " ".join([self.url or "", *self.env.values(), *self.command])
        secrets |= {self.url or "", *re.findall(r"://[^/\s:@]*:([^/\s]+)@", possible_urls)}
        # A shorter value is probably a flag such as "true", and would match ordinary text.
        return sorted((value for value in secrets if len(value) >= 8), key=len, reverse=True)
