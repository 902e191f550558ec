import subprocess
import sys

import pytest
from click.testing import CliRunner

import patchloop
from patchloop.cli import COMMANDS, main

PUBLIC_NAMES = {
    *("Agent", "Session", "File", "Policy", "function_tool", "Settings", "McpServer"),
    *("OpenCode", "OpenCodeConfig", "Action", "Event", "Reply", "Usage"),
    *("Loop", "Result", "Review", "Task", "ProofOptions", "locate", "verify"),
    *("PatchloopError", "Aborted", "BackendUnavailable", "BudgetExceeded", "ModelError"),
}


def test_all_lists_exactly_the_public_names():
    assert set(patchloop.__all__) == PUBLIC_NAMES


def test_every_export_is_importable():
    for name in patchloop.__all__:
        assert getattr(patchloop, name) is not None


@pytest.mark.parametrize("module", ["patchloop", "patchloop.cli", "patchloop.agent.backends"])
def test_import_loads_no_heavy_library(module):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"asyncio", "dbos", "mcp", "openai", "pydantic", "rich"} & set(loaded_modules)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.slow
def test_command_has_help(command):
    assert f"Usage: main {command}" in CliRunner().invoke(main, [command, "--help"]).output
