"""`patchloop run --backend opencode`, with each major version as `opencode` on the PATH."""

import json
import os

import pytest

from tests.support.opencode import (
    STEP_COST_USD,
    BackendHarness,
    find_opencode_executable,
    find_process_ids,
)
from tests.support.repos import make_repo
from tests.support.runs import SHELL_ADD_TEST, SHELL_PROJECT

pytestmark = pytest.mark.slow

PLAN = {"summary": "add subtracts", "steps": [{"description": "Fix add"}]}
REVIEW = {"decision": "approve", "comments": [], "checklist": {"tests": True}}


@pytest.mark.parametrize("major_version", [1, 2])
def test_run_stops_at_its_budget_then_resumes_and_replays(
    cli, model, settings, tmp_path, major_version
):
    harness = BackendHarness(f"started-{major_version}", model, settings)
    harness.script_replies(
        json.dumps(PLAN),
        harness.build_edit_call("calc.sh", "a - b", "a + b"),
        harness.build_write_call("tests/check_add.sh", SHELL_ADD_TEST),
        harness.build_bash_call("sh tests/run.sh && echo passed"),
        "Fixed.",
        json.dumps(REVIEW),
    )
    repo = make_repo(tmp_path / "calc", SHELL_PROJECT)
    (temp_directory := tmp_path / "temp").mkdir()
    base_env = {**os.environ, "TMPDIR": str(temp_directory)}
    bin_directory = find_opencode_executable(major_version).parent
    opencode_env = base_env | {"PATH": f"{bin_directory}{os.pathsep}{base_env['PATH']}"}
    run_command = ["run", "--repo", repo, "--task", "add subtracts", "--backend", "opencode"]

    process = cli(*run_command, "--budget-usd", 1.5 * STEP_COST_USD, "--json", env=opencode_env)
    stopped = json.loads(process.stdout)
    assert (stopped["status"], len(model.requests)) == ("over_budget", 2)

    resume_command = ["resume", "--run-id", stopped["run_id"], "--budget-usd", 1]
    process = cli(*resume_command, "--json", env=opencode_env)
    resumed = json.loads(process.stdout)
    assert (process.returncode, resumed["status"], resumed["verdict"]) == (0, "approved", "proven")
    assert resumed["cost_usd"] == pytest.approx(6 * STEP_COST_USD)
    assert "passed" in model.requests[4].last_text
    for read_only_request in (model.requests[0], model.requests[-1]):
        assert not {"edit", "write", "bash", "shell"} & set(read_only_request.tool_names)
    assert not find_process_ids(temp_directory)
    assert not list(temp_directory.glob("patchloop-opencode-*"))

    process = cli(*run_command, "--replay", resumed["artifacts_dir"], "--json", env=base_env)
    assert (json.loads(process.stdout)["verdict"], len(model.requests)) == ("proven", 6)
