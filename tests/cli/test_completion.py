"""Shell completion in a real bash, enabled with the documented `eval` line."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from patchloop.runs import RunStore, database

pytestmark = pytest.mark.slow

SCRIPT = """eval "$(_PATCHLOOP_COMPLETE=bash_source patchloop)"
COMP_WORDS=(patchloop {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
_patchloop_completion patchloop; echo "${{COMPREPLY[@]}}"
"""


def run_completion(*words, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-c", SCRIPT.format(words=shlex.join(words))]
    env = os.environ | {"PATH": path} | variables
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "Error" not in process.stderr
    return process


def list_completions(*words, **variables):
    return run_completion(*words, **variables).stdout.split()


@pytest.fixture
def run_id(invoke_cli):
    result = invoke_cli("submit", "--repo", "acme/calc", "--issue", 1, "--json")
    return json.loads(result.stdout)["run_id"]


def test_completes_commands_without_importing_them():
    process = run_completion("r", PYTHONPROFILEIMPORTTIME="1")
    assert process.stdout.split() == ["run", "resume", "runs", "retry"]
    assert "sqlalchemy" not in process.stderr


def test_completes_option_names():
    assert list_completions("run", "--cr") == ["--create-pr"]


def test_completes_option_choices():
    assert list_completions("serve", "--mode", "h") == ["hands-free"]


def test_completes_run_ids(run_id):
    assert list_completions("resume", "--run-id", run_id[:2]) == [run_id]


def test_completes_artifact_names(run_id, settings):
    def write_artifact(connection):
        database.write_blob(connection, database.artifacts, run_id, "PR.md", b"")

    with RunStore(settings) as runs:
        runs.database.execute_sync(write_artifact)
    assert list_completions("show", run_id[:8], "--artifact", "P") == ["PR.md"]


def test_invalid_setting_gives_no_completions(run_id):
    assert list_completions("cancel", "", PATCHLOOP_BUDGET_USD="invalid") == []
