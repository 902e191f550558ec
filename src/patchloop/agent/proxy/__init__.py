"""What every back end that drives an external agent process needs.

- `process` starts the agent in a temporary home directory and guarantees that it exits.
- `endpoint` is the authenticated HTTP server that the agent calls back. Its routes come from:
  - `tool_bridge`, which serves patchloop's tools over MCP;
  - `command_bridge`, which runs the agent's shell commands and searches, forwarded by `relay`;
  - `model_proxy`, which forwards model requests, so that the agent never holds an API key.
- `metering` charges the agent's model calls to the budget.
- `paths` translates paths for an agent that runs in a container.
"""
