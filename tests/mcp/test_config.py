import json
from pathlib import Path

import pytest

from patchloop.errors import PatchloopError
from patchloop.mcp import McpServer, load_servers
from patchloop.settings import Settings, get_config_directory
from tests.support.repos import write_files

URL = "http://127.0.0.1:1/mcp"


def load_from_files(files):
    write_files(get_config_directory(), files)
    return load_servers(Settings.load())


def load_one_server(table):
    [server] = load_from_files({"mcp.json": json.dumps({"mcpServers": {"a": table}})})
    return server


def test_later_config_file_overrides_by_name(tmp_path, monkeypatch, settings):
    custom_tables = {"c": {"command": "custom"}}
    write_files(tmp_path, {"custom.json": json.dumps({"servers": custom_tables})})
    monkeypatch.setenv("PATCHLOOP_MCP_CONFIG", str(tmp_path / "custom.json"))
    servers = load_from_files(
        {
            "mcp.json": json.dumps({"mcpServers": {name: {"command": "json"} for name in "abc"}}),
            "config.toml": f'[mcp_servers.b]\nurl = "{URL}"\nrisk = "read"\nparallel = ["x"]\n',
        }
    )
    assert servers == [
        McpServer("a", command=["json"], cwd=settings.home / "mcp"),
        McpServer("b", url=URL, risk="read", parallel=["x"]),
        McpServer("c", command=["custom"], cwd=tmp_path),
    ]
    assert servers[0].cwd.is_dir()


def test_current_directory_is_not_read(settings):
    servers = json.dumps({"mcpServers": {"a": {"command": "a"}}})
    write_files(Path.cwd(), {".mcp.json": servers, "mcp.json": servers})
    assert load_servers(settings) == []


@pytest.mark.parametrize(
    ("table", "field", "expected"),
    [
        ({"command": "a b", "args": ["c d", 80]}, "command", ("a b", "c d", "80")),
        ({"command": "npx -y 'a b'"}, "command", ("npx", "-y", "a b")),
        ({"type": "local", "command": ["a", "~/b"]}, "command", ("a", str(Path.home() / "b"))),
        ({"command": "a", "env": {"A": 1, "B": True}}, "env", {"A": "1", "B": "true"}),
        ({"command": "a", "env": {"A": "${SET}/${env:SET}"}}, "env", {"A": "x/x"}),
        ({"command": "a", "environment": {"A": "${UNSET:-y}"}}, "env", {"A": "y"}),
        ({"command": "${UNSET}", "disabled": True, "autoApprove": []}, "enabled", False),
        ({"url": "${UNSET}", "enabled": False}, "enabled", False),
        ({"Command": "a", "Risk": "Read"}, "risk", "read"),
        ({"command": "a", "url": None, "maxTools": 300}, "max_tools", 300),
        ({"command": "a", "legacy": True}, "options", {"mode": "legacy"}),
        ({"command": "a", "disabledTools": ["b"]}, "exclude_tools", ["b"]),
        ({"command": "a", "includeTools": []}, "include_tools", []),
        ({"type": "streamable-http", "url": URL}, "transport", "http"),
        ({"type": "SSE", "serverUrl": URL}, "transport", "sse"),
        ({"url": URL, "env": {"A": "b"}, "args": []}, "url", URL),
        ({"url": URL, "headers": {"A": "Bearer ${SET}"}}, "headers", {"A": "Bearer x"}),
    ],
)
def test_other_clients_formats_are_accepted(table, field, expected, monkeypatch):
    monkeypatch.setenv("SET", "x")
    assert getattr(load_one_server(table), field) == expected


def test_bom_comments_and_trailing_commas_are_accepted():
    text = '\ufeff// mine\r\n{"mcpServers": {"é": {"command": "a",},},}\r\n\r\n'
    assert [server.name for server in load_from_files({"mcp.json": text})] == ["é"]


def test_blank_file_has_no_servers():
    assert load_from_files({"mcp.json": "\n"}) == []


@pytest.mark.parametrize(
    ("file_name", "text", "expected_error"),
    [
        ("mcp.json", "{oops", "UTF-8 JSON"),
        ("mcp.json", "{}".encode("utf-16"), "UTF-8 JSON"),
        ("mcp.json", "[]", "must look like"),
        ("mcp.json", '{"mcpServers": {"a": {"command": "a"}, "a": {}}}', "Duplicate"),
        ("mcp.json", '{"mcpServers": {"a": 3}}', "`a` has an invalid value"),
        ("mcp.json", '{"mcpServers": {"a": {"command": "${UNSET}"}}}', "variable UNSET"),
        ("config.toml", '[mcp_servers.a]\ncommand = "a"\nrsik = "read"', "rsik"),
        ("config.toml", '[mcp_servers.a]\nargs = ["a"]', "`a` needs exactly one"),
    ],
)
def test_invalid_file_is_reported_with_its_path(file_name, text, expected_error):
    with pytest.raises(PatchloopError, match=expected_error) as caught:
        load_from_files({file_name: text})
    assert str(get_config_directory() / file_name) in str(caught.value)
