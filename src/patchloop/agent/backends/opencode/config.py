"""The public `OpenCodeConfig`: the configuration file, plus a factory for an `Agent`."""

import copy
from typing import Any

from patchloop.agent.agent import Agent
from patchloop.agent.backends.opencode.backend import OpenCode
from patchloop.agent.backends.opencode.config_file import OpenCodeConfigFile


class OpenCodeConfig(OpenCodeConfigFile):
    """An `opencode.json`. `data` holds the whole file in its order, including unknown keys."""

    def agent(self, **options: Any) -> Agent:
        """Create an agent with the file's models, permission rules and MCP servers.

        `options` are the arguments of `Agent`. Unless they include `backend`, the agent starts
        OpenCode with the remaining keys of the file.
        """
        for name in {"model", "policy", "mcp"} - options.keys():
            options[name] = getattr(self, name)
        options.setdefault("fast_model", self.small_model)
        if "backend" not in options:
            server_config = copy.copy(self)
            server_config.data = {key: value for key, value in self.data.items() if key != "mcp"}
            options["backend"] = OpenCode(config=server_config)
        return Agent(**options)
