"""`patchloop connect`."""

import json
from pathlib import Path

import json5
import pytest

from tests.support.repos import write_files

pytestmark = pytest.mark.slow

CLAUDE_CONFIG = '{"mcpServers": {"patchloop": {"command": "old", "env": {"A": "1"}}}, "b": 1}'


def test_invalid_config_of_one_agent_changes_no_file(cli):
    write_files(Path(), {".mcp.json": CLAUDE_CONFIG, ".cursor/mcp.json": "[]"})
    process = cli("connect")
    assert process.returncode == 2
    assert ".cursor/mcp.json" in process.stderr
    assert Path(".mcp.json").read_text() == CLAUDE_CONFIG


def test_comments_bom_and_line_endings_are_preserved(cli):
    original = '\ufeff// Größe\r\n{\r\n  "mcp": {\r\n    "docs": {}, // ours\r\n  },\r\n}\r\n'
    write_files(Path(), {"opencode.jsonc": original})
    assert cli("connect", "OpenCode").returncode == 0
    text = Path("opencode.jsonc").read_bytes().decode()
    assert all(line in text for line in original.splitlines())
    assert text.count("\n") == text.count("\r\n")
    assert list(json5.loads(text[1:])["mcp"]) == ["patchloop", "docs"]


def test_existing_entry_keeps_its_other_keys(cli):
    write_files(Path(), {".mcp.json": CLAUDE_CONFIG})
    assert cli("connect", "claude").returncode == 0
    entry = json.loads(Path(".mcp.json").read_text())["mcpServers"]["patchloop"]
    assert (entry["args"][-1], entry["env"]) == ("mcp", {"A": "1"})


def test_second_run_reports_that_nothing_changed(cli):
    assert cli("connect", "opencode", "claude").returncode == 0
    assert cli("connect", "opencode", "claude").stdout.count("already") == 2
