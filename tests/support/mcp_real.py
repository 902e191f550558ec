"""Third-party MCP servers, installed by `scripts/tools/mcp-servers`."""

import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.support.polling import wait_until

MCP_TOOLS_DIRECTORY = Path(__file__).parents[2] / ".tools" / "mcp"

# server-everything has no host option, and would otherwise listen on every interface.
_BIND_TO_LOOPBACK = """
import net from "node:net";
const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (port, callback) {
    return listen.call(this, Number(port), "127.0.0.1", callback);
};
"""


def find_program(name):
    """Return the path of an installed server, or skip the test."""
    for directory in "node_modules/.bin", "bin":
        if (path := MCP_TOOLS_DIRECTORY / directory / name).exists():
            return str(path)
    pytest.skip(f"{name} is missing: run scripts/tools/mcp-servers")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_http_server(*command, port=None):
    """Run a server that reads its port from PORT. Yield its base URL and its process."""
    port = port or find_free_port()
    env = {
        "PATH": os.environ["PATH"],
        "PORT": str(port),
        "NODE_OPTIONS": f"--import=data:text/javascript,{quote(_BIND_TO_LOOPBACK)}",
    }
    with subprocess.Popen(
        command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(lambda: process.poll() is not None or _is_listening(port))
            assert process.returncode is None, f"{command} exited with {process.returncode}"
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
