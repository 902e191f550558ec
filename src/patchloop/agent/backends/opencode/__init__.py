"""The back end for OpenCode 1.x and 2.x, and its configuration file, `opencode.json`."""

from patchloop.agent.backends.opencode.backend import OpenCode
from patchloop.agent.backends.opencode.config import OpenCodeConfig

__all__ = ["OpenCode", "OpenCodeConfig"]
