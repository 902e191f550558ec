import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from tests.github.conftest import FIXED_FILES
from tests.support import script
from tests.support.github_events import build_label_event
from tests.support.repos import make_repo, write_files

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
SETUP_PYTHON_STEP, INSTALL_STEP, RUN_STEP = ACTION["runs"]["steps"]
DOCUMENTED_WORKFLOWS = re.findall(
    r"```yaml\n(.*?)```",
    (ROOT / "docs/action.md").read_text().replace("OWNER/patchloop@main", "./"),
    re.DOTALL,
)


class ActionResult(NamedTuple):
    exit_code: int
    outputs: dict
    summary: str


def run_actionlint(directory, workflows):
    actionlint = shutil.which("actionlint", path=ROOT / ".tools/actionlint")
    if not actionlint:
        pytest.skip("run scripts/tools/actionlint")
    files = {f".github/workflows/{index}.yml": text for index, text in enumerate(workflows)}
    make_repo(directory, files | {"action.yml": (ROOT / "action.yml").read_text()})
    process = subprocess.run([actionlint], cwd=directory, capture_output=True, text=True)
    return process.stdout + process.stderr


def run_step(step, env):
    command = ["bash", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


@pytest.fixture
def run_action(github, tmp_path):
    """Run the action's last step with a runner's environment variables."""

    def run_action(event, **input_overrides):
        event_name, payload = event
        inputs = {name: spec["default"] for name, spec in ACTION["inputs"].items()}
        inputs |= {"github-token": github.env["GITHUB_TOKEN"], **input_overrides}
        env = {"GITHUB_EVENT_NAME": event_name, "GITHUB_ACTION_PATH": str(ROOT)}
        for name, expression in RUN_STEP["env"].items():
            env[name] = inputs[re.fullmatch(r"\${{ inputs\.(\S+) }}", expression)[1]]
        files = {"EVENT_PATH": json.dumps(payload), "OUTPUT": "", "STEP_SUMMARY": ""}
        for name, text in files.items():
            (tmp_path / name).write_text(text)
            env[f"GITHUB_{name}"] = str(tmp_path / name)
        process = run_step(RUN_STEP, env)
        assert "Traceback" not in process.stderr, process.stderr
        print(process.stdout, process.stderr)
        output_lines = (tmp_path / "OUTPUT").read_text().splitlines()
        outputs = dict(line.split("=", 1) for line in output_lines)
        return ActionResult(process.returncode, outputs, (tmp_path / "STEP_SUMMARY").read_text())

    return run_action


@pytest.mark.slow
def test_actionlint_accepts_the_action_and_the_documented_workflows(tmp_path):
    assert len(DOCUMENTED_WORKFLOWS) == 2
    # actionlint does not check a composite action's steps, so they are also passed as a workflow.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    outputs = {name: output["value"] for name, output in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"], "outputs": outputs}
    workflow = yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"job": job}})
    assert run_actionlint(tmp_path, [*DOCUMENTED_WORKFLOWS, workflow]) == ""


@pytest.mark.slow
def test_actionlint_rejects_an_unknown_input(tmp_path):
    workflow = DOCUMENTED_WORKFLOWS[0].replace("fail-on", "fail-if")
    assert "fail-if" in run_actionlint(tmp_path, [workflow])


@pytest.mark.slow
def test_violation_is_annotated_after_workflow_commands_resume(repo, run_action, capsys):
    repo.push_commit("work", {"calc.py": FIXED_FILES["calc.py"]})
    payload = {
        "pull_request": repo.add_pull("Work", "work"),
        "repository": {"full_name": repo.name},
    }
    run_action(("pull_request", payload))
    output = capsys.readouterr().out
    resume_token = re.search(r"::stop-commands::(.*)", output)[1]
    stopped_output, resumed_output = output.split(f"::{resume_token}::\n")
    assert "UNPROVEN: " in stopped_output
    assert resumed_output.startswith("::error file=calc.py,line=1,")
    assert output.count("::error") == 1


def test_setup_python_installs_the_project_version_without_changing_the_environment():
    assert SETUP_PYTHON_STEP["with"] == {
        "python-version": (ROOT / ".python-version").read_text().strip(),
        "update-environment": False,
    }


def test_only_the_install_script_gets_the_action_python(tmp_path):
    scripts = {
        "scripts/install": "#!/bin/sh\ncommand -v python3.14\n",
        "scripts/tools/sandbox": '#!/bin/sh\necho "$PATH"\n',
    }
    write_files(tmp_path, scripts)
    for path in scripts:
        (tmp_path / path).chmod(0o755)
    (python_directory := tmp_path / "toolcache").mkdir()
    (python_directory / "python3.14").symlink_to(sys.executable)
    env = {
        "GITHUB_ACTION_PATH": str(tmp_path),
        "GITHUB_PATH": str(tmp_path / "github-path"),
        "GITHUB_ENV": str(tmp_path / "github-env"),
        "RUNNER_ENVIRONMENT": "self-hosted",
        "PYTHON_EXECUTABLE": str(python_directory / "python"),
    }
    process = run_step(INSTALL_STEP, env)
    assert process.stdout.splitlines() == [str(python_directory / "python3.14"), os.environ["PATH"]]
    assert not list(tmp_path.glob("github-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sender", "label_input"),
    [("triager", "patchloop"), ("tess", "fix-me")],
    ids=["sender without write access", "other label"],
)
def test_label_event_is_skipped(repo, run_action, model, sender, label_input):
    result = run_action(build_label_event(repo, 1, sender=sender), label=label_input)
    assert result == ActionResult(0, {"status": "skipped"}, "")
    assert (model.requests, repo.comments[1]) == ([], [])


@pytest.mark.slow
def test_label_from_a_writer_opens_a_draft(repo, run_action, model):
    edits = script.merge_tool_replies(script.FIX_REPLY, script.WRITE_TEST_REPLY)
    model.add(script.PLAN_REPLY, edits, "Done.", script.APPROVE_REPLY)
    exit_code, outputs, summary = run_action(build_label_event(repo, 1), args="--budget-usd '2'")
    assert (exit_code, outputs["status"], outputs["verdict"]) == (0, "approved", "proven")
    assert outputs["pr-url"] == repo.pulls[0]["html_url"]
    assert summary == Path(outputs["artifacts-dir"], "PR.md").read_text()
    assert outputs["pr-url"] in repo.comments[1][0]["body"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "inputs", "expected_exit_code", "expected_verdict"),
    [
        (FIXED_FILES["calc.py"], {}, 0, "unproven"),
        (FIXED_FILES["calc.py"], {"fail-on": "unproven"}, 1, "unproven"),
        (FIXED_FILES["calc.py"].replace("2 * a", "3 * a"), {}, 1, "broken"),
    ],
    ids=["unproven", "unproven in fail-on", "broken"],
)
def test_pull_request_job_fails_only_on_the_fail_on_verdicts(
    repo, run_action, source, inputs, expected_exit_code, expected_verdict
):
    repo.push_commit("work", {"calc.py": source})
    payload = {
        "pull_request": repo.add_pull("Work", "work"),
        "repository": {"full_name": repo.name},
    }
    exit_code, outputs, summary = run_action(("pull_request", payload), **inputs)
    assert (exit_code, outputs["verdict"]) == (expected_exit_code, expected_verdict)
    assert expected_verdict in summary.lower()
