import asyncio
import json
import shutil
import subprocess
import sys
from contextlib import aclosing
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from patchloop import Agent, BudgetExceeded, ModelError, PatchloopError, Policy, function_tool
from patchloop.agent.session import collect_reply
from tests.support.model_server import Reply, ToolCall, Usage
from tests.support.repos import CALC, make_repo, write_files
from tests.support.script import get_tool_results, make_tool_reply, merge_tool_replies


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "repo", CALC)


@pytest.fixture
def events():
    return []


@pytest.fixture
async def agent(model, events):
    async with Agent(on_event=events.append) as agent:
        yield agent


def assert_every_call_has_one_result(request):
    call_ids = [
        call["id"] for message in request.messages for call in message.get("tool_calls") or []
    ]
    assert call_ids == [
        message["tool_call_id"] for message in request.messages if message["role"] == "tool"
    ]


@pytest.mark.parametrize(
    ("invalid_reply", "expected_hint"),
    [
        (make_tool_reply("cat", path="calc.py"), "The tools are: read, search, edit, write, bash."),
        (
            make_tool_reply("edit", path="calc.py", old="a"),
            "new: Field required. Call edit(path, old, new).",
        ),
        (Reply(tool_calls=[ToolCall("read", '{"path": "ca')]), "Call read(path, start?, end?)."),
        (Reply(tool_calls=[ToolCall("read", "[1]")]), "not a valid JSON object"),
        (Reply(tool_calls=[ToolCall("write", '{"pa')], finish_reason="length"), "cut off"),
        (make_tool_reply("read", path="/etc/passwd"), "outside the working folder"),
        (make_tool_reply("read", path="calc.py", start="1", end=1, why="unknown"), "def add"),
        (make_tool_reply("webfetch", url="http://127.0.0.1:1/"), "denied by the policy"),
    ],
)
async def test_invalid_tool_call_returns_a_hint(model, agent, repo, invalid_reply, expected_hint):
    model.add(invalid_reply, "Done.")
    assert (await agent.ask("Go", repo)).text == "Done."
    assert expected_hint in model.requests[1].last_text
    [sent_call] = model.requests[1].messages[-2]["tool_calls"]
    assert isinstance(json.loads(sent_call["function"]["arguments"]), dict)


@pytest.mark.slow
async def test_repeated_call_gets_a_warning_and_then_fails(model, agent, repo):
    model.default = make_tool_reply("read", path="calc.py")
    with pytest.raises(ModelError, match="same call"):
        await agent.ask("Go", repo)
    assert "same call before" not in model.requests[1].last_text
    assert "same call before" in model.requests[2].last_text


async def test_bash_has_no_api_key_and_bounded_output(model, agent, repo):
    model.add(
        make_tool_reply("bash", command="env; head -c 5000000 /dev/zero | tr '\\0' x; echo FAIL"),
        "Ok",
    )
    await agent.ask("Go", repo)
    [output] = get_tool_results(model.requests[1])
    assert "OPENAI" not in output
    assert output.endswith("FAIL")
    assert len(output) < 17_000


async def test_api_key_in_a_file_is_redacted(model, agent, repo):
    write_files(repo, {"notes.txt": f"key: {agent.settings.openai_api_key}"})
    model.add(make_tool_reply("read", path="notes.txt"), "Ok")
    await agent.ask("Go", repo, files=["notes.txt"])
    assert agent.settings.openai_api_key not in json.dumps(model.requests[1].body)


@pytest.mark.slow
async def test_old_output_is_dropped_in_batches_and_the_last_ten_results_are_kept(
    model, agent, repo
):
    write_files(repo, {"big.txt": "".join(f"{'word ' * 8}{index}\n" for index in range(4000))})
    model.add(
        *(
            make_tool_reply("read", path="big.txt", start=index, end=index + 99)
            for index in range(1, 4000, 100)
        ),
        "Ok",
    )
    await agent.ask("Go", repo)
    requests = model.requests
    for request in requests:
        assert all("word" in result for result in get_tool_results(request)[-10:])
        assert sum("word" in result for result in get_tool_results(request)) <= 21
    cache_invalidations = [
        after.messages[: len(before.messages)] != before.messages
        for before, after in pairwise(requests)
    ]
    assert 1 <= sum(cache_invalidations) <= 3


@pytest.mark.parametrize("code", ["context_length_exceeded", None])
async def test_context_overflow_shrinks_the_history(model, agent, repo, code):
    write_files(repo, {"big.txt": "word word word\n" * 500})
    reads = [make_tool_reply("read", path="big.txt", start=index) for index in (1, 2)]
    overflow_reply = Reply(
        "the request exceeds the available context size", status=400, error_code=code
    )
    model.add(merge_tool_replies(*reads), overflow_reply, "Done.")
    assert (await agent.ask("Go", repo)).text == "Done."
    rejected_request, accepted_request = model.requests[1:]
    assert len(str(accepted_request.body)) < len(str(rejected_request.body)) - 4000
    assert_every_call_has_one_result(accepted_request)


@pytest.mark.slow
async def test_old_steps_are_dropped_before_the_prompt_is_truncated(model, repo, monkeypatch):
    monkeypatch.setenv("PATCHLOOP_CONTEXT_TOKENS", "10000")
    model.add(
        *(make_tool_reply("write", path=f"{index}.txt", content="x" * 5000) for index in range(12)),
        "Done.",
    )
    async with Agent() as agent:
        await agent.ask(task := "Write them. " * 500, repo)
    for request in model.requests:
        assert request.messages[1]["content"] == task
        assert len(str(request.messages)) < 32_000
        assert_every_call_has_one_result(request)


async def test_context_overflow_is_raised_if_the_history_cannot_shrink(model, agent, repo):
    model.default = Reply("too long", status=400, error_code="context_length_exceeded")
    with pytest.raises(ModelError, match="exceeds its context"):
        await agent.ask("Go", repo)
    assert len(model.requests) == 1


async def test_interrupted_calls_get_results_on_resume(model, agent, repo):
    model.add(
        merge_tool_replies(
            make_tool_reply("read", path="calc.py"), make_tool_reply("bash", command="sleep 600")
        ),
        "Back.",
    )
    async with agent.session(repo) as session:
        async for event in session.stream("Go"):
            if event.kind == "tool_start" and event.name == "bash":
                break
        await session.abort()
    async with agent.session(resume=session.id) as resumed_session:
        assert (await resumed_session.ask("Go on")).text == "Back."
    assert_every_call_has_one_result(model.requests[-1])


async def test_malformed_replies_count_against_the_budget(model, agent, repo):
    one_dollar_usage = Usage(prompt=0, completion=100_000)
    model.default = Reply(tool_calls=[ToolCall("read", "{")], usage=one_dollar_usage)
    async with agent.session(repo, budget_usd=2.5) as session:
        with pytest.raises(BudgetExceeded):
            await session.ask("Go")
    assert len(model.requests) == 3
    async with agent.session(resume=session.id) as resumed_session:
        assert resumed_session.cost_usd == pytest.approx(3, abs=0.01)
        with pytest.raises(BudgetExceeded):
            await resumed_session.ask("Go")
    assert len(model.requests) == 3


async def test_budget_truncates_a_long_reply(model, agent, repo, events):
    model.add(Reply("word " * 40_000, chunk_size=500))
    with pytest.raises(BudgetExceeded):
        await agent.ask("Go", repo, budget_usd=0.01)
    assert sum(len(event.text) for event in events if event.kind == "text") < 10_000


async def test_token_limit_applies_to_an_unpriced_model(model, repo, monkeypatch, events):
    monkeypatch.setenv("PATCHLOOP_MAX_TOKENS", "2000")
    model.default = Reply("Hi")
    async with Agent("openai/homemade", on_event=events.append) as agent:
        session = await agent.session(repo)
        assert (await session.ask("One")).cost_usd is None
        await session.ask("Two")
        with pytest.raises(BudgetExceeded, match="2,000 tokens"):
            await session.ask("Three")
    assert ["price is unknown" in event.text for event in events if event.kind == "notice"] == [
        True
    ]


class Risks(BaseModel):
    title: str
    count: int


async def test_server_enforces_the_schema_after_invalid_output(model, agent, repo):
    model.add("Three, I think.", make_tool_reply("answer", title="t"), '{"title": "t", "count": 3}')
    assert (await agent.ask("Count", repo, output=Risks)).output == Risks(title="t", count=3)
    assert "count: Field required" in model.requests[2].last_text
    schema = model.requests[2].body["response_format"]["json_schema"]["schema"]
    assert list(schema["properties"]) == ["title", "count"]


@pytest.mark.parametrize(
    ("text", "request_count"),
    [
        ('Answer:\n{"name": "answer", "arguments": {"title": "t", "count": 3}}\nThat is all.', 1),
        ('The file says {"title": "quoted", "count": 1}, which I doubt.', 2),
    ],
)
async def test_answer_call_in_prose_is_accepted_but_a_quoted_object_is_not(
    model, agent, text, request_count
):
    model.add(text, '{"title": "t", "count": 3}')
    assert (await agent.ask("Count", output=Risks)).output == Risks(title="t", count=3)
    assert len(model.requests) == request_count


@pytest.mark.parametrize(
    ("output_type", "arguments", "expected"),
    [(dict[str, int], {"a": 1}, {"a": 1}), (list[int], {"value": [1, 2]}, [1, 2])],
)
async def test_output_can_be_a_plain_type(model, agent, output_type, arguments, expected):
    model.add(make_tool_reply("answer", **arguments))
    assert (await agent.ask("Count", output=output_type)).output == expected


@pytest.mark.parametrize(
    ("on_ask", "expected_tools"), [(None, ["bash"]), (lambda _: True, ["edit", "write", "bash"])]
)
async def test_only_tools_that_could_be_allowed_are_offered(model, on_ask, expected_tools):
    model.add("Ok")
    async with Agent(policy=Policy(allow=["bash:ls"], deny=["webfetch"]), on_ask=on_ask) as agent:
        await agent.ask("Go")
    assert model.requests[0].tool_names == ["read", "search", *expected_tools]


async def test_parallel_functions_run_concurrently_and_errors_reach_the_model(model, repo):
    barrier = asyncio.Barrier(2)

    async def wait_at_barrier(name: str) -> dict:
        """Wait for the other call."""
        await barrier.wait()
        return {"name": name}

    def raise_error():
        raise KeyError("nope")

    model.add(
        merge_tool_replies(
            make_tool_reply("wait_at_barrier", name="a"),
            make_tool_reply("wait_at_barrier", name="b"),
            make_tool_reply("raise_error"),
        ),
        "Ok",
    )
    async with Agent(tools=[function_tool(wait_at_barrier, parallel=True), raise_error]) as agent:
        await agent.ask("Go", repo)
    assert get_tool_results(model.requests[1]) == [
        '{"name":"a"}',
        '{"name":"b"}',
        "KeyError: 'nope'",
    ]


async def test_partial_log_line_loses_no_other_message(model, agent, repo, settings):
    model.add("One", "Two", "Three")
    session = await agent.session(repo)
    await session.ask("First")
    with (settings.home / "sessions" / f"{session.id}.jsonl").open("ab") as file:
        file.write(b'[{"parts": [')
    await (await agent.session(resume=session.id)).ask("Second")
    await session.ask("Third")
    contents = [message["content"] for message in model.requests[-1].messages[1:]]
    assert contents == ["First", "One", "Second", "Two", "Third"]
    assert session.usage.steps == 3


async def test_new_turn_cancels_an_abandoned_stream(model, agent, repo):
    model.add(make_tool_reply("write", path="late.txt", content="x"), "Second")
    session = await agent.session(repo)
    stream = session.stream("First")
    await anext(stream)
    assert (await session.ask("Again")).text == "Second"
    assert not (repo / "late.txt").exists()


async def test_model_and_read_only_survive_a_resume(model, repo):
    model.add("Ok")
    async with Agent("openai/gpt-4o") as agent:
        session = await agent.session(repo, read_only=True, model="openai/gpt-4o-mini")
        await (await agent.session(resume=session.id)).ask("Go")
    assert model.requests[0].body["model"] == "gpt-4o-mini"
    assert model.requests[0].tool_names == ["read", "search"]


async def test_reply_that_reaches_max_tokens_is_marked_truncated(model, agent):
    model.add(Reply("cut of", finish_reason="length"))
    assert (await agent.ask("Go", max_tokens=3)).truncated


async def test_stored_session_allows_one_turn_at_a_time(model, agent, repo):
    model.add(make_tool_reply("read", path="calc.py"), "One", "Two")
    session = await agent.session(repo)
    other_session = await agent.session(resume=session.id)
    async with aclosing(session.stream("First")) as stream:
        await anext(stream)
        with pytest.raises(PatchloopError, match="in a turn elsewhere"):
            await other_session.ask("Second")
        assert (await collect_reply(stream)).text == "One"
    assert (await other_session.ask("Second")).text == "Two"


async def test_deleting_a_session_removes_all_its_files(model, agent, settings):
    model.add("One")
    session = await agent.session()
    await session.ask("First")
    await session.delete()
    assert list((settings.home / "sessions").iterdir()) == []


async def test_partial_function_with_annotated_parameters_is_a_tool(model, repo):
    def scale_number(factor: int, json: Annotated[int, Field(description="A number")] = 1):
        return factor * json

    model.add(make_tool_reply("scale_number", json=4), "Ok")
    async with Agent(tools=[partial(scale_number, 2)]) as agent:
        await agent.ask("Go", repo)
    assert get_tool_results(model.requests[1]) == ["8"]
    assert "A number" in str(model.requests[0].body["tools"])


def test_function_with_variadic_parameters_is_rejected():
    with pytest.raises(PatchloopError, match="named parameters"):
        function_tool(lambda **options: None)


@pytest.mark.parametrize(
    ("make_call", "expected_message"),
    [
        (lambda agent: agent.ask("Go", "missing"), "existing directory"),
        (lambda agent: agent.ask(" "), "prompt is empty"),
        (lambda agent: agent.ask("Go", files=["missing.txt"]), "no such file"),
        (lambda agent: agent.ask("Go", model="gpt-4o"), "openai/NAME"),
        (lambda agent: agent.ask("Go", model="anthropic/claude"), "ANTHROPIC_API_KEY"),
        (lambda agent: agent.session(resume="../x"), "no session"),
        (lambda agent: agent.session(agent="plan"), "no named agents"),
    ],
)
async def test_invalid_argument_is_reported(agent, make_call, expected_message):
    with pytest.raises(PatchloopError, match=expected_message):
        await make_call(agent)


@pytest.mark.slow
def test_spans_are_exported_with_a_tracer_provider(model, repo):
    model.add(make_tool_reply("read", path="calc.py"), "Ok")
    program = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from patchloop.sync import Agent
provider = TracerProvider()
exporter = export.ConsoleSpanExporter(formatter=lambda span: span.name + "\\n")
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
Agent().ask("Go")
"""
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=repo, capture_output=True, text=True
    )
    assert process.stderr == ""
    chat_span = "chat openai/gpt-4o"
    assert process.stdout.splitlines() == [
        chat_span,
        "execute_tool read",
        chat_span,
        "invoke_agent patchloop",
    ]


async def test_session_stored_in_format_1_resumes(model, agent, repo, settings):
    shutil.copytree(Path(__file__).parent / "samples/format-1", settings.home / "sessions")
    [info] = await agent.sessions()
    assert (info.title, info.usage.tokens, info.budget_usd) == ("A first look", 2200, 2)
    model.add("Seven.")
    await (await agent.session(repo, resume=info.id)).ask("Again?")
    [request] = model.requests
    assert "Be brief." in request.system
    assert get_tool_results(request) == ["1\tseven"]
    assert request.messages[-2]["content"] == "It says seven."
