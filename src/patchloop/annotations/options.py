"""The options of `patchloop serve` that control the server's own agent."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from patchloop.errors import PatchloopError

MODES = ("manual", "hands-free", "critique", "self-driving")


@dataclass(frozen=True, kw_only=True)
class AutofixOptions:
    mode: str = "manual"
    project_directory: Path | None = None
    urls: tuple[str, ...] = ()
    rounds: int = 3
    preview_command: str | None = None
    sandbox: bool = True

    def __post_init__(self) -> None:
        if self.fixer_enabled and not self.project_directory:
            raise PatchloopError(
                f"--mode {self.mode} edits a project. Pass its directory with --repo."
            )
        if self.urls and not self.critic_enabled:
            raise PatchloopError("--url requires --mode critique or --mode self-driving.")
        for url in self.urls:
            if not _is_http_url(url):
                raise PatchloopError(
                    f"--url `{url}` is not an HTTP URL. Example: http://localhost:5173/."
                )

    @property
    def fixer_enabled(self) -> bool:
        return self.mode in ("hands-free", "self-driving")

    @property
    def critic_enabled(self) -> bool:
        return self.mode in ("critique", "self-driving")


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
