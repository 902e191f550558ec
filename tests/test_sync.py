import subprocess
import sys

import pytest

from patchloop import ModelError
from patchloop.sync import Agent, Loop
from tests.support.model_server import Reply
from tests.support.repos import CALC, make_repo
from tests.support.script import FIX_REPLY, make_tool_reply, script_model_replies


async def test_blocking_calls_work_inside_a_running_event_loop(model, tmp_path):
    model.add("One")
    with Agent() as agent, agent.session(tmp_path) as session:
        assert session.ask("First").text == "One"
        assert [info.id for info in agent.sessions()] == [session.id]


def test_session_continues_after_a_stream_is_abandoned(model, tmp_path):
    model.add(make_tool_reply("bash", command="sleep 600"), "Two")
    with Agent() as agent, agent.session(tmp_path) as session:
        for event in session.stream("First"):
            if event.kind == "tool_start":
                break
        assert [event.kind for event in session.stream("Second")] == ["text", "usage", "done"]


def test_model_error_is_raised_in_the_calling_thread(model, tmp_path):
    model.add(Reply(status=401))
    with Agent() as agent, agent.session(tmp_path) as session, pytest.raises(ModelError):
        session.ask("First")


@pytest.mark.slow
def test_loop_review_callback_can_call_the_agent(model, tmp_path):
    script_model_replies(model, coder=[FIX_REPLY])
    with Agent() as agent:
        loop = Loop(agent, require="review", review=lambda _: agent.ask("Good?").text == "Done.")
        result = loop.run("Fix add", make_repo(tmp_path, CALC))
    assert result.approved
    result.apply()
    assert "a + b" in (tmp_path / "calc.py").read_text()


@pytest.mark.slow
def test_process_exits_without_closing_its_agent(model):
    model.add("Hi")
    program = "from patchloop.sync import Agent; agent = Agent(); print(agent.ask('Hello').text)"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (process.stdout, process.stderr) == (b"Hi\n", b"")
