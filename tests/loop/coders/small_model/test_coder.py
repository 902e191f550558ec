import pytest

from patchloop import Policy
from patchloop.loop.coders.small_model.detection import is_small_model
from tests.support.model_server import Reply
from tests.support.script import APPROVE_REPLY, PLAN_REPLY, get_request_role, get_role_requests

CORRECT_FIX = "def add(a, b):\n    return a + b"
HARD_CODED_FIX = "def add(a, b):\n    return 3"
TINY_MODEL = "openai/coder-3b"


def script_small_model(model, fixes, assertions, *, reply_with_tools="```\n\n```"):
    """Script a model that never calls a tool when it codes. The last of each list repeats."""
    fix_queue = list(fixes)
    test_queue = [f"def test_add():\n    assert {assertion}" for assertion in assertions]

    def reply_to_request(request):
        if (role := get_request_role(request)) != "coder":
            return PLAN_REPLY if role == "planner" else APPROVE_REPLY
        if request.tool_names:
            return Reply(reply_with_tools)
        queue = test_queue if "one new test" in request.last_text else fix_queue
        code = queue.pop(0) if len(queue) > 1 else queue[0]
        return Reply(f"Here:\n```\n{code}\n```\nThat is all.")

    model.default = reply_to_request


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("smollm3-3b", True),
        ("qwen2.5-coder:7B", True),
        ("qwen3-235b-a3b", False),
        ("gpt-4o", False),
    ],
)
def test_model_size_is_parsed_from_the_name(name, expected):
    assert is_small_model(name) is expected


@pytest.mark.slow
async def test_fix_that_passes_two_independent_tests_is_chosen(model, run_loop):
    script_small_model(model, [HARD_CODED_FIX, CORRECT_FIX], ["add(1, 2) == 3", "add(2, 2) == 4"])
    result = await run_loop()
    assert (result.status, result.verdict) == ("approved", "proven")
    assert "+    return a + b" in result.diff


@pytest.mark.slow
async def test_policy_applies_to_spliced_code(model, run_loop):
    script_small_model(model, [CORRECT_FIX], ["add(1, 2) == 3"])
    result = await run_loop(policy=Policy(deny=["edit"]), max_fixes=0)
    assert (result.status, result.patch) == ("failed", b"")


@pytest.mark.slow
async def test_fix_generated_once_with_one_passing_test_is_unproven(model, run_loop):
    script_small_model(model, [HARD_CODED_FIX, "No idea."], ["add(1, 2) == 3", "True"])
    assert (await run_loop(max_fixes=0)).status == "unproven"


@pytest.mark.slow
async def test_tiny_model_is_never_offered_edit_tools(model, run_loop):
    script_small_model(model, [CORRECT_FIX], ["add(1, 2) == 3"])
    assert (await run_loop(model_name=TINY_MODEL)).approved
    assert not any("edit" in request.tool_names for request in model.requests)


@pytest.mark.slow
async def test_small_model_is_offered_tools_until_its_first_fix_round(model, run_loop):
    script_small_model(model, [CORRECT_FIX], [], reply_with_tools="Done.")
    result = await run_loop(model_name="openai/coder-7b", require="checks")
    assert (result.status, result.fix_rounds) == ("approved", 1)
    requests = get_role_requests(model, "coder")
    assert [bool(request.tool_names) for request in requests] == [True, False]


@pytest.mark.slow
async def test_exceeded_budget_keeps_the_best_fix(model, run_loop, monkeypatch):
    monkeypatch.setenv("PATCHLOOP_MAX_STEPS", "4")  # a plan, a test, a fix and another test
    script_small_model(model, [CORRECT_FIX], ["add(1, 2) == 3", "add(2, 2) == 4"])
    result = await run_loop(model_name=TINY_MODEL)
    assert result.status == "over_budget"
    assert "+    return a + b" in result.diff
