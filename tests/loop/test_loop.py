import pytest

from patchloop import Agent, Loop, PatchloopError, Review
from patchloop.settings import get_config_directory
from tests.support.model_server import Reply
from tests.support.repos import ADD_TEST, run_git, write_files
from tests.support.script import (
    APPROVE_REPLY,
    FIX_REPLY,
    WRITE_TEST_REPLY,
    get_request_role,
    get_role_requests,
    make_tool_reply,
    script_model_replies,
)

pytestmark = pytest.mark.slow

DECLINE_REPLY = make_tool_reply("answer", summary="", decline_reason="A question.")


async def test_fix_round_and_review_round_produce_an_applicable_patch(model, repo, run_loop):
    write_files(repo, {"notes.txt": "uncommitted"})
    rename = make_tool_reply("edit", path="tests/test_add.py", old="test_add", new="test_sum")
    comments = ["Call it test_sum."]
    request_changes = make_tool_reply("answer", decision="request_changes", comments=comments)
    script_model_replies(
        model,
        coder=[FIX_REPLY, "Fixed.", WRITE_TEST_REPLY, "Tested.", rename, "Renamed."],
        reviewer=[request_changes, APPROVE_REPLY],
    )

    result = await run_loop()

    assert (result.status, result.fix_rounds, result.implementation) == ("approved", 2, "Renamed.")
    assert result.tokens == 1100 * len(model.requests)
    [plan_request] = get_role_requests(model, "planner")
    coder_requests = get_role_requests(model, "coder")
    review_requests = get_role_requests(model, "reviewer")
    assert all(text in plan_request.last_text for text in ("the till", "Keep the name", "a - b"))
    assert "unproven" in coder_requests[2].last_text
    assert "Call it test_sum." in coder_requests[4].last_text
    for request in (plan_request, *review_requests):
        assert request.tool_names == ["read", "search", "answer"]
        assert [message["role"] for message in request.messages] == ["system", "user"]
    assert all(text in review_requests[1].last_text for text in ("+    return a + b", "proven"))
    assert run_git(repo, "status", "--porcelain") == "?? notes.txt"
    result.apply()
    assert "a + b" in (repo / "calc.py").read_text()


async def test_planner_can_decline_but_cannot_edit(model, run_loop):
    script_model_replies(model, planner=[FIX_REPLY, DECLINE_REPLY], coder=[])
    result = await run_loop()
    assert (result.status, result.reason, result.patch) == ("declined", "A question.", b"")
    assert "denied" in model.requests[1].last_text
    assert len(model.requests) == 2


async def test_patch_is_reviewed_after_the_last_fix_round(model, run_loop):
    script_model_replies(model, coder=[])
    result = await run_loop(max_fixes=2)
    roles = [get_request_role(request) for request in model.requests]
    assert roles == ["planner", "coder", "coder", "coder", "reviewer"]
    assert (result.status, result.reason) == ("failed", "No file was changed.")


async def test_exceeded_budget_keeps_the_patch(model, run_loop):
    script_model_replies(model, coder=[FIX_REPLY, WRITE_TEST_REPLY])
    result = await run_loop(budget_usd=0.005)
    assert result.status == "over_budget"
    assert "+    return a + b" in result.diff


async def test_docs_change_needs_no_test(model, run_loop):
    write_readme = make_tool_reply("write", path="README.md", content="# calc\n")
    script_model_replies(model, coder=[write_readme])
    assert (await run_loop()).approved


async def test_require_checks_accepts_an_unproven_patch_once_check_passes(model, run_loop):
    script_model_replies(model, coder=[FIX_REPLY])
    check_outputs = ["The page logs an error.", None]

    async def check_page(tree):
        return check_outputs.pop(0)

    result = await run_loop(require="checks", check=check_page)
    assert (result.status, result.verdict, result.fix_rounds) == ("approved", "unproven", 1)


async def test_new_lint_finding_fails_the_result(model, repo, run_loop):
    write_files(repo, {"ruff.toml": '[lint]\nselect = ["F"]\n'})
    test_text = f"import os\n{ADD_TEST}"
    write_test = make_tool_reply("write", path="tests/test_add.py", content=test_text)
    script_model_replies(model, coder=[FIX_REPLY, write_test])
    result = await run_loop(max_fixes=0)
    assert (result.status, result.verdict) == ("failed", "proven")
    assert "tests/test_add.py:1" in get_role_requests(model, "reviewer")[0].last_text


async def test_hooks_run_in_an_existing_session(model, repo):
    model.add("Hello.", "def valid(): ...", FIX_REPLY, "def valid(): # checked")
    published_results, fix_seen_by_check = [], []

    def review_result(result):
        return Review.of("checked" in result.implementation, "Check errors.", score=80)

    def check_tree(tree):
        fix_seen_by_check.append("a + b" in (tree.root / "calc.py").read_text())

    async with Agent() as agent, agent.session(repo) as session:
        await session.ask("Remember the number 7")
        loop = Loop(agent, check=check_tree, review=review_result, pr=published_results.append)
        result = await loop.run("add() subtracts", session=session)

    assert fix_seen_by_check == [False, True]
    assert (result.approved, result.review.score, result.proof) == (True, 80, None)
    [published_result] = published_results
    assert published_result.implementation == "def valid(): # checked"
    assert "number 7" in str(model.requests[-1].messages)
    assert "Check errors." in model.requests[2].last_text
    assert "a + b" in (repo / "calc.py").read_text()
    assert "+    return a + b" in result.diff
    with pytest.raises(PatchloopError, match="nothing to apply"):
        result.apply()


async def test_rejected_result_stops_at_max_fixes_and_is_not_published(model, run_loop):
    script_model_replies(model, coder=[])
    result = await run_loop(require="review", max_fixes=2, review=lambda _: False, pr=pytest.fail)
    assert (result.status, len(get_role_requests(model, "coder"))) == ("failed", 3)


async def test_unknown_hook_tool_is_reported_before_any_model_call(model, run_loop):
    with pytest.raises(PatchloopError, match="missing_tool"):
        await run_loop(require="review", pr="missing_tool")
    assert model.requests == []


async def test_model_error_carries_the_partial_result(model, run_loop):
    script_model_replies(model, coder=[FIX_REPLY, Reply(status=401)])
    with pytest.raises(PatchloopError) as error_info:
        await run_loop(require="review")
    assert "+    return a + b" in error_info.value.result.diff


async def test_publish_hook_error_carries_the_approved_result(model, run_loop):
    script_model_replies(model, coder=[FIX_REPLY])
    with pytest.raises(ZeroDivisionError) as error_info:
        await run_loop(require="review", pr=lambda result: 1 / 0)
    assert error_info.value.result.approved


async def test_user_prompt_overrides_the_shipped_prompt(model, run_loop):
    write_files(get_config_directory(), {"prompts/plan.md": "Plan {{ task.title }} in French."})
    script_model_replies(model, planner=[DECLINE_REPLY], coder=[])
    await run_loop()
    assert model.requests[0].last_text == "Plan add() subtracts in French."
