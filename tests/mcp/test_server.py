import subprocess
import sys
from pathlib import Path

import pytest

from patchloop.errors import PatchloopError
from patchloop.mcp import McpServer

URL = "http://127.0.0.1:1/mcp"


@pytest.mark.slow
def test_defining_servers_does_not_import_the_sdk():
    code = "import sys, patchloop.mcp as m; m.Toolbox([m.McpServer('a', command='b')]).status()"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'mcp' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({}, "exactly one"),
        ({"command": ["a"], "url": URL}, "exactly one"),
        ({"command": "a 'b"}, "malformed"),
        ({"command": ["a", 1]}, "malformed"),
        ({"url": "localhost:80"}, "http://"),
        ({"url": "http://localhost:x/"}, "malformed"),
        ({"url": URL, "transport": "ws"}, "transport"),
        ({"url": URL, "env": {"A": "b"}}, "env"),
        ({"url": URL, "headers": {"A": "b\r\nC: d"}}, "header A"),
        ({"command": ["a"], "headers": {"A": "b"}}, "headers"),
        ({"url": URL, "risk": "low"}, "risk"),
        ({"url": URL, "parallel": "echo"}, "parallel"),
        ({"url": URL, "timeout": 0}, "above 0"),
    ],
)
def test_invalid_definition_is_reported_with_the_server_name(options, expected_error):
    with pytest.raises(PatchloopError, match=f"`docs` .*{expected_error}"):
        McpServer("docs", **options)


@pytest.mark.parametrize("command", ["run 'b c'", ["run", Path("b c")]])
def test_command_is_normalized_to_a_tuple_of_strings(command):
    assert McpServer("a", command=command).command == ("run", "b c")


def test_local_server_redacts_only_secret_values():
    server = McpServer(
        "a",
        command=["run", "--api-key", "secret-one", "--token=secret-two", "/some/directory"],
        env={"GITHUB_PAT": "secret-three", "DB": "pg://me:secret-four@db/x", "MODE": "production"},
    )
    text = "secret-one secret-two secret-three secret-four production /some/directory"
    assert server.redact_secrets(text) == "[secret] " * 4 + "production /some/directory"
    assert "secret" not in repr(server)


def test_remote_server_redacts_query_and_header_secrets():
    server = McpServer("a", url=f"{URL}?key=secret-one", headers={"Authorization": "A secret-two"})
    assert server.redact_secrets("secret-one secret-two") == "[secret] [secret]"
    assert "secret" not in repr(server)
