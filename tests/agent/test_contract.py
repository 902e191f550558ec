"""The contract that every back end must meet: built-in, OpenCode 1.x and OpenCode 2.x."""

import asyncio
import base64
import json
import random
import subprocess
import sys
from contextlib import aclosing
from dataclasses import replace

import pytest
from pydantic import BaseModel

from patchloop import (
    Aborted,
    BudgetExceeded,
    File,
    McpServer,
    ModelError,
    PatchloopError,
    Policy,
)
from patchloop.errors import ModelStuck
from patchloop.journal import StepRunner
from tests.support.model_server import Reply, ToolCall, Usage
from tests.support.opencode import (
    STARTED_KINDS,
    STEP_COST_USD,
    create_harness_fixtures,
    find_process_ids,
)
from tests.support.polling import wait_until_async
from tests.support.repos import make_repo, write_files

BACKEND_KINDS = ["builtin", *(pytest.param(kind, marks=pytest.mark.slow) for kind in STARTED_KINDS)]
anyio_backend, shared_harness, harness = create_harness_fixtures(BACKEND_KINDS)

PIXEL_PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


class Risks(BaseModel):
    count: int


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "prøject 100%", {"a.txt": "one\n", ".gitignore": ".env\n"})


def make_unique_sleep_command():
    """Return a long `sleep` command, and text that occurs only in its /proc/PID/cmdline."""
    seconds = f"600.{random.SystemRandom().randrange(10**9)}"
    return f"sleep {seconds}", f"sleep\0{seconds}"


async def collect_events(stream):
    return [event async for event in stream]


def filter_events(events, kind):
    return [event for event in events if event.kind == kind]


async def test_turn_edits_its_directory_and_emits_events_for_each_step(harness, repo):
    first_reply = Reply("Looking.", [harness.build_read_call("a.txt")], reasoning="Where to begin?")
    final_text = "Changed \u2028 it, and ünïcode too."
    harness.script_replies(
        first_reply,
        harness.build_edit_call("a.txt", "one", "two"),
        harness.build_bash_call("cat a.txt; exit 3"),
        final_text,
    )
    handled_events = []
    async with harness.create_agent(on_event=handled_events.append) as agent:
        events = await collect_events(agent.stream("Change it", repo))

    reply = events[-1].reply
    assert (reply.text, reply.tokens, reply.usage.steps) == (final_text, 4400, 4)
    assert reply.cost_usd == pytest.approx(4 * STEP_COST_USD)
    assert (repo / "a.txt").read_text() == "two\n"
    assert handled_events == events
    assert "".join(event.text for event in filter_events(events, "text")) == f"Looking.{final_text}"
    assert "".join(event.text for event in filter_events(events, "reasoning")) == "Where to begin?"
    assert [(event.name, event.arguments) for event in filter_events(events, "tool_start")] == [
        ("read", {"path": "a.txt"}),
        ("edit", {"path": "a.txt", "old": "one", "new": "two"}),
        ("bash", {"command": "cat a.txt; exit 3"}),
    ]
    tool_end_events = filter_events(events, "tool_end")
    assert [event.failed for event in tool_end_events] == [False, False, True]
    assert "two" in tool_end_events[-1].output
    assert filter_events(events, "usage")[-1].total == reply.usage
    assert len(harness.model.requests) == 4


async def test_sessions_are_stored_listed_and_deleted(harness, repo):
    harness.script_replies("First answer.", "Second answer.")
    async with harness.create_agent() as agent:
        async with agent.session(repo, title="Review", system="Speak Dutch.") as session:
            await session.ask("First question")
            messages = [
                (message["role"], message["text"]) for message in await session.transcript()
            ][1:]
        await agent.ask("Not kept", repo)
        [info] = await agent.sessions(repo)

        assert messages == [("user", "First question"), ("assistant", "First answer.")]
        assert "Speak Dutch." in harness.get_request_text(0)
        assert (info.id, info.title, info.folder) == (session.id, "Review", repo)
        assert info.usage.cost_usd == pytest.approx(STEP_COST_USD)
        assert await agent.get_session(session.id) == info
        assert info in await agent.sessions()
        await agent.delete_session(session.id)
        assert await agent.sessions(repo) == []
        for unknown_id in (session.id, "../../x"):
            with pytest.raises(PatchloopError, match="There is no session"):
                await agent.session(resume=unknown_id)


@pytest.mark.slow
async def test_another_process_resumes_with_history_system_prompt_and_cost(harness, repo):
    harness.script_replies("Noted.", "It was 41.", "Still 41.")
    backend_name = "opencode" if harness.major_version else "builtin"
    code = (
        "import asyncio, sys; from patchloop import Agent\n"
        "async def main():\n"
        f"    async with Agent(backend={backend_name!r}) as agent:\n"
        "        session = await agent.session(resume=sys.argv[1])\n"
        "        print((await session.ask('Which?')).text, session.cost_usd, session.folder)\n"
        "asyncio.run(main())"
    )
    async with harness.create_agent() as agent, agent.session(repo, system="Be terse.") as session:
        await session.ask("Remember 41")
        command = [sys.executable, "-W", "error", "-c", code, session.id]
        process = await asyncio.to_thread(
            subprocess.run, command, env=harness.build_environment(), capture_output=True, text=True
        )
        await session.ask("And now?")

        assert (process.stdout, process.stderr) == (f"It was 41. {2 * STEP_COST_USD} {repo}\n", "")
        assert all(
            text in harness.get_request_text(1) for text in ("Remember 41", "Noted.", "Be terse.")
        )
        assert "It was 41." in harness.get_request_text(2)
        assert session.cost_usd == pytest.approx(3 * STEP_COST_USD)
        assert (await agent.get_session(session.id)).title == "Remember 41"


async def test_files_images_and_context_reach_the_model(harness, repo):
    harness.script_replies("Seen.")
    files = ["a.txt", File("b.go", "package {env:HOME}")]
    async with harness.create_agent() as agent:
        await agent.ask(
            "Look", repo, files=files, images=[File("p.png", PIXEL_PNG)], context="Hurry"
        )

    expected_texts = ("one", "package {env:HOME}", "Hurry", "data:image/png;base64,")
    assert [text for text in expected_texts if text not in harness.get_request_text()] == []


async def test_model_override_applies_to_one_turn(harness, repo):
    harness.script_replies("a", "b", "c")
    async with harness.create_agent() as agent, agent.session(repo) as session:
        await session.ask("1")
        mini_reply = await session.ask("2", model=harness.qualify_model_name("gpt-4o-mini"))
        await session.ask("3")

    default_model, override_model, last_model = (
        request.body["model"] for request in harness.model.requests
    )
    assert (override_model, last_model) == ("gpt-4o-mini", default_model)
    assert (
        mini_reply.cost_usd is None
        if harness.server
        else mini_reply.cost_usd == pytest.approx(0.00021)
    )


async def test_unpriced_model_has_unknown_cost(harness, repo):
    harness.script_replies("a")
    async with harness.create_agent(harness.qualify_model_name("nameless")) as agent:
        reply = await agent.ask("1", repo)
    assert (reply.cost_usd, reply.tokens) == (None, 1100)


async def test_temperature_and_max_tokens_are_sent_or_rejected(harness, repo):
    harness.script_replies("a")
    async with harness.create_agent() as agent:
        if (await agent.capabilities()).temperature:
            await agent.ask("1", repo, temperature=0.25, max_tokens=77)
            body = harness.model.requests[0].body
            assert body["temperature"] == 0.25
            assert body.get("max_tokens", body.get("max_completion_tokens")) == 77
        else:
            with pytest.raises(PatchloopError, match="temperature"):
                await agent.ask("1", repo, temperature=0.25)
            assert harness.model.requests == []


async def test_invalid_structured_output_is_retried_up_to_the_limit(harness, repo):
    harness.script_replies('{"count": "many"}', '```json\n{"count": 3}\n```', Reply("No.", times=3))
    async with harness.create_agent() as agent, agent.session(repo) as session:
        reply = await session.ask("Count the risks", output=Risks)
        assert (reply.output, reply.usage.steps) == (Risks(count=3), 2)
        with pytest.raises(ModelStuck, match="no valid Risks in 3 attempts"):
            await session.ask("Again", output=Risks)
        assert len(await session.transcript()) > 6


async def test_policy_checks_every_command_and_deny_takes_precedence(harness, repo):
    policy = Policy(allow=["bash:touch *", "bash:echo *"], deny=["bash:touch denied*"])
    lines = [
        "touch fine && echo ok",
        "echo a; touch denied1",
        "echo $(touch denied2)",
        "echo a | tee unlisted",
        "echo a > redirected",
        "sh -c 'touch denied3'",
    ]
    harness.script_replies(*map(harness.build_bash_call, lines), "Done.")
    async with harness.create_agent(policy=policy) as agent:
        events = await collect_events(agent.stream("Go", repo))

    assert {path.name for path in repo.iterdir()} == {".git", ".gitignore", "a.txt", "fine"}
    permissions = [
        (event.action.subject, event.allowed) for event in filter_events(events, "permission")
    ]
    assert permissions == [(line, False) for line in lines[1:]]
    assert "denied by the policy" in harness.model.requests[2].last_text
    assert events[-1].reply.text == "Done."


async def test_on_ask_is_called_for_every_ask(harness, repo):
    asked_actions, answers = [], iter([True, False, True])

    async def on_ask(action):
        asked_actions.append(str(action))
        return next(answers)

    add = harness.build_bash_call("echo x | tee -a log")
    harness.script_replies(add, add, harness.build_write_call(repo / "src/b.txt", "b"), "Done.")
    async with harness.create_agent(policy=Policy(), on_ask=on_ask) as agent:
        await agent.ask("Go", repo)

    assert asked_actions == ["bash:echo x | tee -a log"] * 2 + ["edit:src/b.txt"]
    assert ((repo / "log").read_text(), (repo / "src/b.txt").read_text()) == ("x\n", "b")


async def test_refused_calls_do_not_block_other_calls_in_the_reply(harness, repo):
    policy = Policy(allow=["edit:ok*"])
    harness.script_replies(
        [harness.build_write_call(name, "x") for name in ("no1", "ok1", "no2", "ok2")], "Done."
    )
    async with harness.create_agent(policy=policy) as agent:
        assert (await agent.ask("Go", repo)).text == "Done."
    assert sorted(path.name for path in repo.glob("??[12]")) == ["ok1", "ok2"]
    assert "not permitted" in harness.get_request_text()


async def test_on_ask_exception_ends_the_turn(harness, repo):
    harness.script_replies(harness.build_bash_call("touch made"))
    async with harness.create_agent(policy=Policy(), on_ask=lambda action: {}["missing"]) as agent:
        with pytest.raises(KeyError, match="missing"):
            await agent.ask("Go", repo)
    assert not (repo / "made").exists()


async def test_read_only_session_cannot_write(harness, repo):
    harness.script_replies(
        harness.build_write_call("b.txt", "b"),
        harness.build_bash_call("touch c"),
        harness.build_search_call("one"),
        "Done.",
    )
    async with harness.create_agent() as agent, agent.session(repo, read_only=True) as session:
        events = await collect_events(session.stream("Go"))

    offered = set(harness.model.requests[0].tool_names)
    assert not offered & {"write", "edit", "bash", "shell", "webfetch", "question", "execute"}
    assert not (repo / "b.txt").exists() and not (repo / "c").exists()
    assert [event.action.tool for event in filter_events(events, "permission")] == ["edit", "bash"]
    assert "a.txt" in harness.model.requests[-1].last_text


async def test_file_tools_refuse_outside_paths_and_secret_files(harness, repo, tmp_path):
    write_files(tmp_path, {"outside/private.txt": "hunter2"})
    write_files(repo, {".env": "KEY=hunter2"})
    (repo / "link").symlink_to(tmp_path / "outside")
    reads = map(
        harness.build_read_call, [".env", "link/private.txt", tmp_path / "outside/private.txt"]
    )
    writes = [
        harness.build_write_call(name, "x")
        for name in ("link/new", "../new", ".git/hooks/pre-commit")
    ]
    harness.script_replies(*reads, *writes, harness.build_search_call("KEY", path=".env"), "Done.")
    async with harness.create_agent() as agent:
        events = await collect_events(agent.stream("Go", repo))

    assert [event.failed for event in filter_events(events, "tool_end")] == [True] * 7
    assert "hunter2" not in harness.get_request_text()
    assert not list(tmp_path.rglob("new")) and not (repo / ".git/hooks/pre-commit").exists()


@pytest.mark.parametrize(
    ("rule", "is_fetched"), [("webfetch", False), ("webfetch:127.0.0.1", True)]
)
async def test_webfetch_reaches_a_private_host_only_if_a_rule_names_it(
    harness, repo, rule, is_fetched
):
    url = f"{harness.model.base_url}/models"
    harness.script_replies(ToolCall("webfetch", {"url": url, "format": "text"}), "Done.")
    async with harness.create_agent(policy=Policy(allow=[rule])) as agent:
        await agent.ask("Go", repo)
    assert ("owned_by" in harness.model.requests[-1].last_text) is is_fetched


async def test_python_functions_are_tools(harness, repo):
    calls = []

    def add(a: int, b: int = 2) -> int:
        """Add two numbers."""
        calls.append((a, b))
        return a + b

    async def raise_error() -> str:
        raise RuntimeError("tool failed")

    def secret() -> None:
        calls.append("secret")

    parallel_calls = [
        harness.build_function_call("add", a=40),
        harness.build_function_call("add", a=1, b=1),
    ]
    harness.script_replies(
        parallel_calls,
        harness.build_function_call("raise_error"),
        harness.build_function_call("secret"),
        "Done.",
    )
    policy = Policy(deny=["function:secret"])
    async with harness.create_agent(tools=[add, raise_error, secret], policy=policy) as agent:
        events = await collect_events(agent.stream("Go", repo))

    tool_end_events = sorted(filter_events(events, "tool_end"), key=lambda event: event.id)
    assert [(event.name, event.output) for event in tool_end_events[:2]] == [
        ("add", "42"),
        ("add", "2"),
    ]
    assert tool_end_events[2].failed and "tool failed" in tool_end_events[2].output
    assert tool_end_events[3].failed and sorted(calls) == [(1, 1), (40, 2)]
    offered = json.dumps(harness.model.requests[0].body["tools"])
    assert "Add two numbers." in offered and 'secret"' not in offered


@pytest.mark.slow
async def test_mcp_servers_are_added_checked_by_the_policy_and_removed(harness, repo):
    from mcp.server.mcpserver import MCPServer

    docs_server, wipe_calls = MCPServer("docs"), []
    docs_server.add_tool(lambda word: f"{word} means hello", name="look_up")
    docs_server.add_tool(lambda: wipe_calls.append(True), name="wipe")
    harness.script_replies(
        ToolCall("docs_look_up", {"word": "hoi"}), ToolCall("docs_wipe"), "Done.", "Bye."
    )
    disabled_server = McpServer("off", command=["false"], enabled=False)
    policy = Policy(allow=["mcp:docs/*"], deny=["mcp:docs/wipe"])
    async with (
        harness.create_agent(mcp=[disabled_server], policy=policy) as agent,
        agent.session(repo) as session,
    ):
        await agent.mcp.add(McpServer("docs", transport=docs_server))
        states = {name: status.state for name, status in agent.mcp.status().items()}
        await session.ask("Go")
        await agent.mcp.remove("docs")
        await session.ask("And now?")

    first_request, second_request, *_, last_request = harness.model.requests
    assert states == {"off": "disabled", "docs": "connected"}
    assert [name for name in first_request.tool_names if name.startswith("docs")] == [
        "docs_look_up"
    ]
    assert "hoi means hello" in second_request.last_text and not wipe_calls
    assert "docs_look_up" not in last_request.tool_names


async def test_exhausted_budget_stops_the_current_and_the_next_turn(harness, repo):
    harness.model.default = lambda request: Reply(
        tool_calls=[harness.build_bash_call(f"echo x >> {request.number}")]
    )
    async with (
        harness.create_agent() as agent,
        agent.session(repo, budget_usd=2.5 * STEP_COST_USD) as session,
    ):
        with pytest.raises(BudgetExceeded):
            await session.ask("Go on for ever")
        request_count = len(harness.model.requests)
        with pytest.raises(BudgetExceeded):
            await session.ask("More")

        # An attached server may start one more request before it receives the abort.
        assert request_count == len(harness.model.requests) <= (4 if harness.server else 3)
        assert session.cost_usd >= 3 * STEP_COST_USD - 1e-9
        assert (await agent.get_session(session.id)).usage == session.usage


async def test_budget_truncates_a_streaming_reply(harness, repo):
    harness.script_replies(Reply("word " * 200_000, chunk_size=500, chunk_delay=0.05))
    async with harness.create_agent(
        harness.qualify_model_name("scripted" if harness.server else "gpt-4o")
    ) as agent:
        session = await agent.session(repo, budget_usd=0.004)
        with pytest.raises(BudgetExceeded):
            await session.ask("Talk")
    assert 0.004 <= session.cost_usd < 0.5


async def test_cached_tokens_are_counted_once(harness, repo):
    harness.script_replies(
        Reply("a", usage=Usage(prompt=1000, completion=100, cached=600, reasoning=30))
    )
    async with harness.create_agent() as agent:
        usage = (await agent.ask("1", repo)).usage
    assert (usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) == (1000, 600, 100)


@pytest.mark.parametrize("stop_method", ["abort", "cancel", "close_stream"])
async def test_stopping_a_turn_kills_its_command_and_keeps_the_session_usable(
    harness, repo, stop_method
):
    command, process_marker = make_unique_sleep_command()
    harness.script_replies(harness.build_bash_call(command), "Back again.")
    async with harness.create_agent() as agent, agent.session(repo) as session:
        if stop_method == "close_stream":
            async with aclosing(session.stream("Sleep")) as events:
                async for event in events:
                    if event.kind == "tool_start":
                        await wait_until_async(lambda: find_process_ids(process_marker))
                        break
        else:
            turn = asyncio.create_task(session.ask("Sleep"))
            await wait_until_async(lambda: find_process_ids(process_marker))
            if stop_method == "abort":
                await session.abort()
            else:
                turn.cancel()
            with pytest.raises(Aborted if stop_method == "abort" else asyncio.CancelledError):
                await turn
        await wait_until_async(lambda: not find_process_ids(process_marker))
        assert (await session.ask("Hello?")).text == "Back again."
    assert len(harness.model.requests) == 2


async def test_concurrent_turns_do_not_interleave(harness, repo):
    def select_reply(request):
        text = request.last_text
        if request.messages[-1]["role"] == "tool":
            return Reply(text.strip())
        return Reply(tool_calls=[harness.build_bash_call(f"echo {text.split()[-1]}")])

    harness.model.default = select_reply
    async with (
        harness.create_agent() as agent,
        agent.session(repo) as session_one,
        agent.session(repo) as session_two,
    ):
        replies = await asyncio.gather(
            session_one.ask("say a"), session_one.ask("say b"), session_two.ask("say c")
        )
    assert [(reply.text, reply.usage.steps) for reply in replies] == [("a", 2), ("b", 2), ("c", 2)]


async def test_model_error_is_raised_and_the_prompt_is_sent_once(harness, repo):
    harness.script_replies(Reply("Incorrect API key provided", status=401), "Fine now.")
    errors = []
    async with harness.create_agent() as agent, agent.session(repo) as session:
        agent.on("error", errors.append)
        with pytest.raises(ModelError, match="401, Incorrect API key"):
            await session.ask("The only question")
        assert (len(errors), len(harness.model.requests)) == (1, 1)
        assert (await session.ask("Next")).text == "Fine now."
    assert harness.get_request_text().count("The only question") == 1


async def test_reply_excludes_text_from_a_failed_attempt(harness, repo):
    harness.script_replies(
        Reply("A wrong start that breaks off", drop_after=2), "The whole answer."
    )
    async with harness.create_agent() as agent:
        events = await collect_events(agent.stream("Go", repo))
    assert events[-1].reply.text == "The whole answer."
    assert len(filter_events(events, "notice")) == 1


async def test_retries_stop_at_llm_max_retries(harness, repo):
    harness.model.default = Reply("Out of order", status=500, headers={"retry-after-ms": "10"})
    settings = (
        harness.settings if harness.shared_backend else replace(harness.settings, llm_max_retries=1)
    )
    async with harness.create_agent(settings=settings) as agent:
        with pytest.raises(
            ModelError, match=rf"Out of order.*{settings.llm_max_retries + 1} attempts"
        ):
            await agent.ask("Go", repo)


async def test_long_retry_after_fails_immediately(harness, repo):
    harness.script_replies(Reply("Slow down", status=429, headers={"Retry-After": "86400"}))
    async with harness.create_agent() as agent:
        with pytest.raises(ModelError, match="asks for a wait of"):
            await agent.ask("Go", repo)


async def test_content_filter_raises_model_error(harness, repo):
    harness.model.default = Reply("Well, ", finish_reason="content_filter")
    async with harness.create_agent() as agent:
        with pytest.raises(ModelError, match=r"filter|blocked"):
            await agent.ask("Go", repo)


@pytest.mark.slow
async def test_unconsumed_stream_runs_no_tools(harness, repo):
    harness.script_replies(Reply("Writing.", [harness.build_write_call("late.txt", "x")]), "Done.")
    async with harness.create_agent() as agent, aclosing(agent.stream("Go", repo)) as stream:
        await anext(stream)
        await asyncio.sleep(0.5)  # a non-event cannot be awaited; a slow machine cannot fail this
        assert not (repo / "late.txt").exists()
        await collect_events(stream)
    assert (repo / "late.txt").exists()


async def test_repeated_calls_raise_model_stuck(harness, repo):
    harness.model.default = Reply(tool_calls=[harness.build_read_call("a.txt")])
    async with harness.create_agent() as agent:
        session = await agent.create_session(
            replace(agent.build_session_config(repo), max_repeated_calls=4, persistent=False)
        )
        with pytest.raises(ModelStuck, match="same call"):
            await session.ask("Go")
    assert len(harness.model.requests) <= 5


async def test_replay_makes_no_request_and_restores_the_history(harness, repo):
    class InMemoryJournal(dict):
        async def load_entry(self, key):
            return self.get(key)

        async def save_entry(self, key, entry):
            self[key] = json.loads(json.dumps(entry))

    journal = InMemoryJournal()
    harness.script_replies(harness.build_read_call("a.txt"), '{"count": 7}', "Seven.")

    async def run_session(*questions):
        async with harness.create_agent() as agent:
            config = replace(
                agent.build_session_config(repo), steps=StepRunner(journal), persistent=False
            )
            async with agent.create_session(config) as session:
                first_reply = await session.ask("Count the pears", output=Risks)
                for question in questions:
                    await session.ask(question)
            return first_reply, config.budget.spent.steps

    (live, _), (replayed, steps) = await run_session(), await run_session("How many?")
    assert (replayed, steps, len(harness.model.requests)) == (live, 3, 3)
    assert (
        "Count the pears" in harness.get_request_text()
        and 'count\\": 7' in harness.get_request_text()
    )


async def test_plain_chat_offers_no_tools(harness, repo):
    harness.script_replies("Hello.")
    async with harness.create_agent() as agent:
        config = replace(agent.build_session_config(repo), tools_enabled=False, persistent=False)
        assert (await agent.create_session(config).ask("Hi")).text == "Hello."
    assert harness.model.requests[0].tool_names == []


async def test_availability_check_makes_no_model_request(harness):
    async with harness.create_agent() as agent:
        assert await agent.availability()
    assert harness.model.requests == []


@pytest.mark.parametrize(
    ("make_call", "expected_message"),
    [
        (lambda agent, repo: agent.session(repo / "missing"), "existing directory"),
        (lambda agent, repo: agent.session(repo, agent="nobody"), "agent"),
        (lambda agent, repo: agent.ask("Hi", repo, model="gpt-4o"), "gpt-4o"),
    ],
    ids=["missing directory", "unknown agent", "model without provider"],
)
async def test_invalid_argument_is_reported_and_leaves_no_session(
    harness, repo, make_call, expected_message
):
    async with harness.create_agent() as agent:
        with pytest.raises(PatchloopError, match=expected_message):
            await make_call(agent, repo)
        assert await agent.sessions(repo) == []
    assert harness.model.requests == []
