import json

import pytest

from patchloop.evaluation.instances import EvaluationInstance
from patchloop.evaluation.scores import InstanceScore, ScoreStore
from tests.support.repos import ADD_TEST, CALC, commit_files, make_repo
from tests.support.script import (
    FIX_REPLY,
    WRITE_TEST_REPLY,
    get_tool_results,
    make_tool_reply,
    script_model_replies,
)

INSTANCE = {"instance_id": "a", "repo": "a/b", "base_commit": "c", "problem_statement": "d"}


@pytest.mark.slow
def test_mined_instance_is_scored_by_hidden_tests_and_can_be_rerun(cli, model, tmp_path):
    repo = make_repo(tmp_path / "calc", CALC)
    hidden_test = f"{ADD_TEST}    assert add(5, 5) == 10\n"
    fix = {"calc.py": CALC["calc.py"].replace("a - b", "a + b"), "tests/test_sum.py": hidden_test}
    commit_files(repo, fix, "add() subtracts")
    commit_files(repo, {"README.md": "No code"})

    list_commits = make_tool_reply("bash", command="git log --all --format=%s")
    script_model_replies(model, coder=[list_commits, FIX_REPLY, WRITE_TEST_REPLY])
    totals = json.loads(cli("eval", "--repo", repo, "--out", tmp_path / "mined", "--json").stdout)
    assert (totals["instances"], totals["fix_rate"], totals["false_claims"]) == (1, 1, 0)
    assert get_tool_results(model.requests[2]) == ["Start"]  # the reference fix is not visible
    prediction = json.loads((tmp_path / "mined/predictions.jsonl").read_text())
    assert set(prediction) == {"instance_id", "model_name_or_path", "model_patch"}
    assert "+    return a + b" in prediction["model_patch"]

    # Rerun the instance that was just mined, with a fix that passes only the model's own test.
    hard_coded_fix = make_tool_reply("edit", path="calc.py", old="a - b", new="3")
    script_model_replies(model, coder=[hard_coded_fix, WRITE_TEST_REPLY])
    instance = json.loads((tmp_path / "mined/instances.jsonl").read_text())
    unknown_commit_instance = instance | {"instance_id": "unknown", "base_commit": "f" * 40}
    (tmp_path / "tasks.json").write_text(json.dumps([unknown_commit_instance, instance]))
    arguments = ("eval", tmp_path / "tasks.json", "--out", tmp_path / "rerun")
    summary = cli(*arguments).stdout
    assert "Fixed 0 of 1 judged, of 1 run. False claims: 1." in summary
    assert "Could not check out 1." in summary
    request_count = len(model.requests)
    assert "False claims: 1." in cli(*arguments).stdout
    assert len(model.requests) == request_count


@pytest.mark.slow
@pytest.mark.parametrize("row", [{"instance_id": "a"}, INSTANCE | {"FAIL_TO_PASS": "[test_a"}])
def test_invalid_instance_is_reported_with_its_line(invoke_cli, model, tmp_path, row):
    (tmp_path / "tasks.jsonl").write_text(f"\n{json.dumps(row)}\n")
    result = invoke_cli("eval", tmp_path / "tasks.jsonl")
    assert result.exit_code == 2
    assert "line 2" in result.stderr


def test_instance_interrupted_before_its_result_has_one_prediction(tmp_path):
    def record_instance(instance_id):
        instance = EvaluationInstance(**INSTANCE | {"instance_id": instance_id})
        score = InstanceScore(instance_id=instance_id, status="failed", fixed=False)
        ScoreStore(tmp_path).record_score(instance, score, "model", b"")

    record_instance("ab")
    earlier_results = (tmp_path / "results.jsonl").read_text()
    record_instance("a")
    (tmp_path / "results.jsonl").write_text(earlier_results)
    record_instance("a")
    rows = (tmp_path / "predictions.jsonl").read_text().splitlines()
    assert [json.loads(row)["instance_id"] for row in rows] == ["ab", "a"]
