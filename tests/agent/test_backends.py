"""A new back end needs only its own package and one entry in the registry."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from patchloop import Agent, PatchloopError
from patchloop.agent.backend_registry import BACKENDS
from tests.support.repos import make_repo
from tests.support.runs import SHELL_PROJECT

SAMPLES_DIRECTORY = Path(__file__).parent / "samples"
REGISTRY_ENTRY = {"scripted": "scripted_backend:ScriptedBackend"}


async def test_agent_uses_a_registered_backend_by_name(monkeypatch):
    monkeypatch.syspath_prepend(SAMPLES_DIRECTORY)
    monkeypatch.setitem(BACKENDS, "scripted", REGISTRY_ENTRY["scripted"])
    async with Agent(backend="scripted") as agent:
        reply = await agent.ask("Hello")
    assert (reply.text, reply.model) == ("Done.", "scripted")


@pytest.mark.slow
def test_run_command_uses_a_registered_backend_by_name(tmp_path):
    repo = make_repo(tmp_path / "repo", SHELL_PROJECT)
    program = f"""
import sys
from patchloop.agent.backend_registry import BACKENDS
sys.path.append({str(SAMPLES_DIRECTORY)!r})
BACKENDS.update({REGISTRY_ENTRY!r})
from patchloop.cli import main
main()
"""
    arguments = ["run", "--repo", repo, "--task", "add() subtracts", "--backend", "scripted"]
    process = subprocess.run(
        [sys.executable, "-c", program, *arguments, "--json"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    run = json.loads(process.stdout)
    assert (run["status"], run["verdict"]) == ("approved", "proven")


def test_unknown_backend_name_lists_the_choices():
    with pytest.raises(PatchloopError, match=r"`nope`\. Choose from builtin, opencode"):
        Agent(backend="nope")


@pytest.mark.slow
def test_importing_the_agent_loads_no_backend():
    program = "import sys; from patchloop import Agent; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "patchloop.agent.backend_registry" in loaded_modules
    assert [name for name in loaded_modules if name.startswith("patchloop.agent.backends.")] == []
