"""The coders that run several sessions at once: parallel steps and best-of-N."""

import threading

import pytest

from tests.support.model_server import Reply
from tests.support.script import (
    APPROVE_REPLY,
    FIX_REPLY,
    WRITE_TEST_REPLY,
    get_request_role,
    get_role_requests,
    make_tool_reply,
    merge_tool_replies,
)

pytestmark = pytest.mark.slow

TWO_STEP_PLAN_REPLY = make_tool_reply(
    "answer",
    summary="Two parts",
    steps=[{"description": name, "files": ["calc.py"], "depends_on": []} for name in "AB"],
)
FIX_AND_TEST_REPLY = merge_tool_replies(FIX_REPLY, WRITE_TEST_REPLY)
REFACTOR_REPLY = make_tool_reply("edit", path="calc.py", old="2 * a", new="a + a")
CONFLICTING_REPLY = make_tool_reply("edit", path="calc.py", old="a - b", new="b + a")


def script_concurrent_coders(model, first_replies, *, integrator_replies=(), redo_reply=None):
    """Give each coder the first of `first_replies` whose key is in its prompt.

    No coder gets a reply until all have sent a request, which verifies that they are concurrent.
    """
    barrier = threading.Barrier(len(first_replies), timeout=60)
    integrator_queue = list(integrator_replies)

    def reply_to_request(request):
        role, prompt = get_request_role(request), request.last_text
        if role != "coder":
            return TWO_STEP_PLAN_REPLY if role == "planner" else APPROVE_REPLY
        if "could not merge" in prompt and integrator_queue:
            return integrator_queue.pop(0)
        if "in the files already" in prompt and redo_reply:
            return redo_reply
        matching_replies = [reply for key, reply in first_replies.items() if key in prompt]
        if len(request.messages) > 2 or not matching_replies:
            return Reply("Done.")
        barrier.wait()
        return matching_replies[0]

    model.default = reply_to_request


def make_candidate_reply(expression, assertion):
    test_text = f"from calc import add\n\n\ndef test_add():\n    assert {assertion}\n"
    return merge_tool_replies(
        make_tool_reply("edit", path="calc.py", old="a - b", new=expression),
        make_tool_reply("write", path="tests/test_add.py", content=test_text),
    )


async def test_independent_steps_run_concurrently_and_are_merged(model, run_loop):
    script_concurrent_coders(model, {"one: A": FIX_AND_TEST_REPLY, "one: B": REFACTOR_REPLY})
    result = await run_loop()
    assert result.approved
    assert all(line in result.diff for line in ("+    return a + b", "+    return a + a"))
    assert len(get_role_requests(model, "coder")) == 4


async def test_model_resolves_a_merge_conflict(model, run_loop):
    resolve = make_tool_reply("bash", command="sed -i '/^[<=>]\\{7\\}/d; /b + a/d' calc.py")
    script_concurrent_coders(
        model,
        {"one: A": FIX_AND_TEST_REPLY, "one: B": CONFLICTING_REPLY},
        integrator_replies=[Reply("Looks fine."), resolve],
    )
    result = await run_loop()
    assert result.approved
    assert "<<<<" not in result.diff


async def test_step_with_an_unresolved_conflict_is_coded_again(model, run_loop):
    first_replies = {"one: A": FIX_REPLY, "one: B": CONFLICTING_REPLY}
    script_concurrent_coders(model, first_replies, redo_reply=REFACTOR_REPLY)
    result = await run_loop(require="review")
    added_lines = [line for line in result.diff.splitlines() if line.startswith("+ ")]
    assert added_lines == ["+    return a + b", "+    return a + a"]


async def test_candidate_that_passes_most_other_tests_is_chosen(model, run_loop):
    first_replies = {
        "Reproduce the fault": make_candidate_reply("(\n        a + b\n    )", "add(2, 2) == 4"),
        "callers too": make_candidate_reply("a + b", "add(5, 1) == 6"),
        "Resolve the issue": make_candidate_reply("3", "add(1, 2) == 3"),
    }
    script_concurrent_coders(model, first_replies)
    result = await run_loop(candidates=3)
    assert result.approved
    assert "+    return a + b" in result.diff
