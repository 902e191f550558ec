"""The exception hierarchy. Every message states the cause and the remedy."""

from typing import Any


class PatchloopError(Exception):
    """The base class. Raised directly for invalid arguments or input, or missing configuration."""

    result: Any = None  # the partial `Result`, if the error ended `Loop.run`


class Interruption(PatchloopError):
    """An external failure stopped the work, which can resume once the cause is fixed."""


class ModelError(Interruption):
    """The model was unreachable, rejected the request or returned no usable reply."""


class ModelStuck(ModelError):
    """The model repeats one tool call, or returns no reply of the requested output type."""


class BackendUnavailable(Interruption):
    """The agent's back end is unreachable or returned an invalid response."""


class BudgetExceeded(PatchloopError):
    """The limit on dollars, tokens or steps was reached."""


class Aborted(PatchloopError):
    """The turn was stopped by `Session.abort` or by closing the session."""
