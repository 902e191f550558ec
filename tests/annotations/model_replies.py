"""Scripted model replies that change the test sites."""

from tests.support.model_server import Reply, ToolCall


def build_answer(**fields):
    return Reply(tool_calls=[ToolCall("answer", fields)])


def build_edit_replies(path, old, new):
    """Return a coder's two replies: the edit and its summary."""
    edit_call = ToolCall("edit", {"path": path, "old": old, "new": new})
    return [Reply(tool_calls=[edit_call]), f"Changed {path}."]


PLAN = build_answer(summary="Change the button.")
APPROVAL = build_answer(decision="approve")
PLAN_AND_EDIT_TO_GREEN = [PLAN, *build_edit_replies("style.css", "gray", "green")]
APPROVED_CHANGE_TO_GREEN = [*PLAN_AND_EDIT_TO_GREEN, APPROVAL]
