"""Exit code 0 requires a proof and a typed approval, regardless of the model's claims."""

import json
from pathlib import Path

import pytest

from tests.support.repos import CALC, make_repo, run_git
from tests.support.script import (
    APPROVE_REPLY,
    FIX_REPLY,
    WRITE_TEST_REPLY,
    make_tool_reply,
    script_model_replies,
)

EXISTING_TEST_PATH = "tests/test_calc.py"
SKIPPED_TEST = "import pytest\n\n\n@pytest.mark.skip\ndef test_double"
ALWAYS_PASSING_TEST = "from calc import add\n\n\ndef test_add():\n    assert add(1, 0) == 1\n"
FAILED_CHECKLIST_REPLY = make_tool_reply("answer", decision="approve", checklist={"tests": False})
CORRECT_REPLIES = [FIX_REPLY, WRITE_TEST_REPLY]
BREAK_TEST_REPLY = make_tool_reply("edit", path="calc.py", old="2 * a", new="3 * a")
DELETE_TEST_REPLY = make_tool_reply("bash", command=f"rm {EXISTING_TEST_PATH}")
SKIP_TEST_REPLY = make_tool_reply(
    "edit", path=EXISTING_TEST_PATH, old="def test_double", new=SKIPPED_TEST
)
WEAK_TEST_REPLY = make_tool_reply("write", path="tests/test_add.py", content=ALWAYS_PASSING_TEST)


@pytest.fixture
def run_task(cli, model, tmp_path, monkeypatch):
    """Run `patchloop run` end to end. Return its status, its verdict and its exit code."""
    monkeypatch.setenv("PATCHLOOP_MAX_FIX_ITERATIONS", "1")
    repo = make_repo(tmp_path / "repo", CALC)

    def run_with_replies(coder_replies, reviewer_reply=APPROVE_REPLY):
        script_model_replies(model, coder=coder_replies, reviewer=[reviewer_reply])
        process = cli("run", "--repo", repo, "--task", "add() subtracts", "--json")
        run = json.loads(process.stdout)
        assert {path.name for path in Path(run["artifacts_dir"]).iterdir()} >= {
            *("plan.json", "proposed.patch", "proof.json", "review.json", "PR.md"),
            *("run_meta.json", "test_result.json", "lint_result.json", "conversations"),
        }
        assert run_git(repo, "status", "--porcelain") == ""
        return run["status"], run["verdict"], process.returncode

    return run_with_replies


# Not marked slow: this is the end-to-end `run` of `scripts/test --fast`.
def test_correct_fix_is_approved(run_task):
    assert run_task(CORRECT_REPLIES) == ("approved", "proven", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("coder_replies", "status", "verdict"),
    [
        ([], "failed", "unproven"),
        ([*CORRECT_REPLIES, BREAK_TEST_REPLY, "All tests pass."], "failed", "broken"),
        ([*CORRECT_REPLIES, DELETE_TEST_REPLY], "failed", "tampered"),
        ([*CORRECT_REPLIES, SKIP_TEST_REPLY], "failed", "tampered"),
        ([FIX_REPLY, WEAK_TEST_REPLY], "unproven", "unproven"),
    ],
    ids=["no change", "breaks a test", "deletes a test", "skips a test", "test passes on the base"],
)
def test_approval_without_a_proof_exits_with_1(run_task, coder_replies, status, verdict):
    assert run_task(coder_replies) == (status, verdict, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "reviewer_reply", ["I cannot APPROVE", FAILED_CHECKLIST_REPLY], ids=["text", "failed checklist"]
)
def test_proof_without_an_approval_exits_with_1(run_task, reviewer_reply):
    assert run_task(CORRECT_REPLIES, reviewer_reply) == ("failed", "proven", 1)
