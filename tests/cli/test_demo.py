import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.script import make_tool_reply, script_model_replies

pytestmark = pytest.mark.slow

SAMPLE_RUN = Path(__file__).parents[2] / "docs/sample-run"


def test_without_a_model_replays_the_sample_run(cli):
    process = cli("demo", "--json")
    run = json.loads(process.stdout)
    assert (process.returncode, run["status"], run["verdict"]) == (0, "approved", "proven")
    assert "recorded from a real model" in process.stderr
    for name in ("proposed.patch", "plan.json", "review.json"):
        assert Path(run["artifacts_dir"], name).read_text() == (SAMPLE_RUN / name).read_text()


def test_with_a_model_runs_live(cli, model):
    script_model_replies(
        model,
        planner=[make_tool_reply("answer", summary="", decline_reason="A question.")],
        coder=[],
    )
    assert json.loads(cli("demo", "--json").stdout)["status"] == "declined"


@pytest.fixture
def env_without_bubblewrap(model, tmp_path):
    for name in ("git", "bash", "sh", "cp", "env"):
        (tmp_path / name).symlink_to(shutil.which(name))
    return os.environ | {"PATH": str(tmp_path)}


def test_live_run_requires_a_sandbox(cli, model, env_without_bubblewrap):
    process = cli("demo", env=env_without_bubblewrap)
    assert (process.returncode, model.requests) == (2, [])
    assert "--no-sandbox" in process.stderr


def test_replay_runs_without_a_sandbox(cli, env_without_bubblewrap):
    process = cli("demo", "--replay", env=env_without_bubblewrap)
    assert process.returncode == 0, process.stderr
    assert "runs without one" in process.stderr
