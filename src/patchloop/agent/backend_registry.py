"""To add a back end, implement `Backend` in a package in `backends` and list it here."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from patchloop.errors import PatchloopError

if TYPE_CHECKING:
    from patchloop.agent.backend import Backend

DEFAULT_BACKEND = "builtin"

# Each value is `module:class`. The module is imported when the back end is first created.
BACKENDS = {
    "builtin": "patchloop.agent.backends.builtin.backend:BuiltinBackend",
    "opencode": "patchloop.agent.backends.opencode:OpenCode",
}


def create_backend(name: str) -> Backend:
    """Create the back end that is registered as `name`, with its default options."""
    if name not in BACKENDS:
        raise PatchloopError(f"Unknown back end `{name}`. Choose from {', '.join(BACKENDS)}.")
    backend: Backend = resolve_name(BACKENDS[name])()
    return backend
