"""Helpers for scripting the replies of `ModelServer` and inspecting its requests."""

from tests.support.model_server import Reply, ToolCall
from tests.support.repos import ADD_TEST


def make_tool_reply(name, /, **arguments):
    return Reply(tool_calls=[ToolCall(name, arguments)])


def merge_tool_replies(*replies):
    """Return one reply that makes the tool calls of all `replies`."""
    return Reply(tool_calls=[call for reply in replies for call in reply.tool_calls])


def get_tool_results(request):
    return [message["content"] for message in request.messages if message["role"] == "tool"]


def get_request_role(request):
    """Return "planner", "reviewer" or "coder", according to the request's output schema."""
    tools = {tool["function"]["name"]: tool["function"] for tool in request.body.get("tools", [])}
    schema = request.body.get("response_format", {}).get("json_schema", {}).get("schema", {})
    fields = tools.get("answer", {}).get("parameters", schema).get("properties", {})
    return "planner" if "steps" in fields else "reviewer" if "decision" in fields else "coder"


PLAN_REPLY = make_tool_reply("answer", summary="add subtracts", steps=[{"description": "Fix add"}])
FIX_REPLY = make_tool_reply("edit", path="calc.py", old="a - b", new="a + b")
WRITE_TEST_REPLY = make_tool_reply("write", path="tests/test_add.py", content=ADD_TEST)
APPROVE_REPLY = make_tool_reply(
    "answer", decision="approve", comments=["Right."], checklist={"tests": True}
)


def script_model_replies(model, *, coder, planner=(PLAN_REPLY,), reviewer=(APPROVE_REPLY,)):
    """Queue replies for each role. The last reply repeats; the coder's last is always "Done."."""
    queues = {"planner": [*planner], "coder": [*coder, "Done."], "reviewer": [*reviewer]}

    def select_reply(request):
        queue = queues[get_request_role(request)]
        reply = queue.pop(0) if len(queue) > 1 else queue[0]
        return Reply(reply) if isinstance(reply, str) else reply

    model.default = select_reply


def get_role_requests(model, role):
    return [request for request in model.requests if get_request_role(request) == role]
