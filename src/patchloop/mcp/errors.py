"""`McpError` is a failure of the server. `ToolError` is a failure that a tool reports."""

from patchloop.errors import PatchloopError


class McpError(PatchloopError):
    """A server was unreachable, disconnected, timed out or violated the protocol.

    `detail` completes a sentence whose subject is the server.
    """

    def __init__(self, server: str, detail: str) -> None:
        super().__init__(server, detail)
        self.server = server
        self.detail = detail

    def __str__(self) -> str:
        return f"MCP server `{self.server}` {self.detail}"


class ToolError(PatchloopError):
    """The server ran the tool, and the tool reported a failure."""

    def __init__(self, remote_name: str, text: str) -> None:
        super().__init__(remote_name, text)
        self.remote_name = remote_name
        self.text = text

    def __str__(self) -> str:
        return f"MCP tool `{self.remote_name}` failed: {self.text}"
