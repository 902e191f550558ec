"""An attached OpenCode server, including authentication and connection failures."""

import asyncio
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from patchloop import Aborted, BackendUnavailable, ModelError, OpenCode, PatchloopError, Policy
from patchloop.agent.backends.opencode.api_v1 import OpenCodeApiV1
from patchloop.agent.backends.opencode.api_v2 import OpenCodeApiV2
from tests.agent import test_contract as contract
from tests.support.model_server import Reply, ToolCall
from tests.support.opencode import (
    ATTACHED_KINDS,
    PASSWORD,
    STEP_COST_USD,
    create_harness_fixtures,
    find_free_port,
)
from tests.support.opencode_tcp_proxy import open_tcp_proxy
from tests.support.polling import wait_until_async

pytestmark = pytest.mark.slow

anyio_backend, shared_harness, harness = create_harness_fixtures(
    ATTACHED_KINDS, permission={"bash": {"touch forbidden": "deny"}}
)

EVENT_ROUTE = "GET (/api)?/event"
PROMPT_ROUTE = "POST .*/(message|prompt)$"
BLOCKING_ROUTE = "POST .*/(message|wait)$"

# The contract tests that take another code path here, with no sandbox and no model proxy.
test_step_events = contract.test_turn_edits_its_directory_and_emits_events_for_each_step
test_resume = contract.test_another_process_resumes_with_history_system_prompt_and_cost
test_model_override = contract.test_model_override_applies_to_one_turn
test_temperature = contract.test_temperature_and_max_tokens_are_sent_or_rejected
test_policy = contract.test_policy_checks_every_command_and_deny_takes_precedence
test_file_tools = contract.test_file_tools_refuse_outside_paths_and_secret_files
test_budget = contract.test_exhausted_budget_stops_the_current_and_the_next_turn
test_budget_during_streaming = contract.test_budget_truncates_a_streaming_reply
test_stopping = contract.test_stopping_a_turn_kills_its_command_and_keeps_the_session_usable
test_model_error = contract.test_model_error_is_raised_and_the_prompt_is_sent_once


def create_foreign_session(harness, directory, metadata):
    """Create a session as another client, and return its id."""
    fields = {"title": "Foreign", "metadata": metadata}
    if harness.major_version == 1:
        return harness.server.send_request("POST", "/session", directory, **fields)["id"]
    fields["location"] = {"directory": str(directory)}
    return harness.server.send_request("POST", "/api/session", **fields)["data"]["id"]


async def create_api(agent, directory):
    server = await agent.backend.get_server_pool().get_default_server()
    return server.create_api(str(directory))


async def test_settings_select_the_server_and_its_version_is_detected(harness):
    url = f"{harness.server.url}/"
    settings = replace(harness.settings, opencode_base_url=url, opencode_api_key=PASSWORD)
    async with harness.create_agent(backend=OpenCode(), settings=settings) as agent:
        assert (await agent.availability()).version.startswith(f"{harness.major_version}.")
        assert not (await agent.capabilities()).sandbox


@pytest.mark.parametrize("api_key", ["wrong-password", None])
async def test_rejected_password_is_reported_without_its_value(harness, repo, api_key):
    async with harness.create_agent(backend=harness.create_backend(api_key=api_key)) as agent:
        assert "OPENCODE_API_KEY" in (await agent.availability()).reason
        with pytest.raises(BackendUnavailable, match=r"rejected the password \(HTTP 401") as caught:
            await agent.ask("Hi", repo)
    assert "wrong-password" not in str(caught.value)


async def test_url_with_a_wrong_path_reports_the_html_response(harness, repo):
    backend = harness.create_backend(url=f"{harness.server.url}/wrong")
    async with harness.create_agent(backend=backend) as agent:
        with pytest.raises(BackendUnavailable, match="HTML instead of JSON"):
            await agent.ask("Hi", repo)


async def test_unknown_model_raises_model_error(harness, repo):
    async with harness.create_agent("test/unknown-model") as agent:
        with pytest.raises(ModelError, match=r"through OpenCode: .*unknown-model"):
            await agent.ask("Hi", repo)


async def test_path_map_translates_in_both_directions(harness, tmp_path):
    host_app, server_app = tmp_path / "host/app", tmp_path / "server/app"
    for directory in (host_app, server_app):
        directory.mkdir(parents=True)
    (host_app / "note.txt").write_text("only on the host")
    harness.script_replies(harness.build_write_call(server_app / "src/b.txt", "b"), "Done.")
    backend = harness.create_backend(path_map={host_app.parent: server_app.parent})
    async with harness.create_agent(backend=backend, policy=Policy(allow=["edit:src/*"])) as agent:
        session = await agent.session(host_app)
        events = [event async for event in session.stream("Go", files=["note.txt"])]
        assert [info.folder for info in await agent.sessions(host_app)] == [host_app]
        assert (await agent.session(resume=session.id)).folder == host_app

    [tool_start] = [event for event in events if event.kind == "tool_start"]
    assert tool_start.arguments["path"] == str(host_app / "src/b.txt")
    assert (server_app / "src/b.txt").exists()
    assert "only on the host" in harness.get_request_text(0)


async def test_directory_missing_on_the_server_is_reported(harness, repo, tmp_path):
    backend = harness.create_backend(path_map={repo: tmp_path / "unmounted"})
    async with harness.create_agent(backend=backend) as agent:
        with pytest.raises(PatchloopError, match=f"server has no directory {tmp_path}/unmounted"):
            await agent.session(repo)


async def test_deny_rules_of_the_server_still_apply(harness, repo):
    harness.script_replies(
        harness.build_bash_call("touch forbidden"),
        harness.build_bash_call("touch allowed"),
        "Done.",
    )
    async with harness.create_agent() as agent:
        await agent.ask("Go", repo)
    assert not (repo / "forbidden").exists()
    assert (repo / "allowed").exists()


async def test_subagent_cost_is_included(harness, repo):
    harness.script_replies(harness.build_subagent_call(), "The subagent's reply.", "Done.")
    async with harness.create_agent() as agent, agent.session(repo) as session:
        assert (await session.ask("Go")).cost_usd == pytest.approx(3 * STEP_COST_USD)


async def test_subagent_cannot_bypass_the_policy(harness, repo):
    harness.script_replies(
        harness.build_subagent_call(),
        harness.build_bash_call("touch created"),
        Reply("Done.", times=2),
    )
    async with harness.create_agent(policy=Policy(allow=["bash:echo *"])) as agent:
        await agent.ask("Go", repo)
    assert not (repo / "created").exists()


async def test_foreign_session_resumes_with_its_history_cost_and_metadata(harness, repo):
    session_id = create_foreign_session(harness, repo, {"foreign_key": "value"})
    harness.script_replies("Noted.", "It was 41.")
    send_request = harness.server.send_request
    if harness.major_version == 1:
        session_path = f"/session/{session_id}"
        parts = [{"type": "text", "text": "Remember 41"}]
        send_request("POST", f"{session_path}/message", repo, parts=parts)
    else:
        session_path = f"/api/session/{session_id}"
        send_request("POST", f"{session_path}/prompt", text="Remember 41")
        send_request("POST", f"/api/experimental/session/{session_id}/wait")
    async with harness.create_agent() as agent, agent.session(resume=session_id) as session:
        reply = await session.ask("Which?")

    assert (reply.cost_usd, session.cost_usd) == pytest.approx((STEP_COST_USD, 2 * STEP_COST_USD))
    assert "Remember 41" in harness.get_request_text()
    response = send_request("GET", session_path, repo)
    assert response.get("data", response)["metadata"]["foreign_key"] == "value"


async def test_session_cannot_resume_in_another_directory(harness, repo):
    async with harness.create_agent() as agent, agent.session(repo) as session:
        with pytest.raises(PatchloopError, match="cannot change its directory"):
            await agent.session(repo.parent, resume=session.id)


async def test_metadata_format_1_opens_and_a_later_format_is_rejected(harness, repo):
    metadata = json.loads(Path(__file__).with_name("metadata-1.json").read_text())
    format_1_id = create_foreign_session(harness, repo, {"patchloop": metadata})
    format_2_id = create_foreign_session(harness, repo, {"patchloop": metadata | {"format": 2}})
    async with harness.create_agent() as agent:
        [info] = await agent.sessions(repo)
        with pytest.raises(PatchloopError, match="later patchloop"):
            await agent.session(resume=format_2_id)
    assert (info.id, info.budget_usd, info.usage.cost_usd) == (format_1_id, 2.0, 0.007)


async def test_session_list_spans_several_pages(harness, repo):
    async with harness.create_agent() as agent:
        api = await create_api(agent, repo)
        for index in range(205):
            await api.create_session(str(index), {"index": index})
        assert len({info.id for info in await agent.sessions(repo)}) == 205


async def test_busy_session_rejects_a_second_prompt_and_can_be_aborted(harness, repo):
    harness.script_replies(Reply("Slow", delay=600))
    async with (
        harness.create_agent() as first_agent,
        harness.create_agent() as second_agent,
        first_agent.session(repo) as session,
    ):
        turn = asyncio.create_task(session.ask("First"))
        await wait_until_async(lambda: harness.model.requests)
        with pytest.raises(PatchloopError, match="in a turn elsewhere"):
            await second_agent.session(resume=session.id).ask("Second")
        await second_agent.backend.abort(session.id)
        with pytest.raises(Aborted):
            await turn
    assert len(harness.model.requests) == 1


async def test_stale_busy_status_does_not_block_the_next_turn(harness, repo, monkeypatch):
    async def report_busy(self, session_id):
        return True

    api_class = OpenCodeApiV1 if harness.major_version == 1 else OpenCodeApiV2
    harness.script_replies("One", "Two")
    async with harness.create_agent() as agent, agent.session(repo) as session:
        await session.ask("First")
        monkeypatch.setattr(api_class, "is_session_busy", report_busy)
        assert (await session.ask("Second")).text == "Two"


async def test_inactivity_timeout_aborts_the_turn_but_excludes_time_in_on_ask(harness, repo):
    async def refuse_after_the_timeout(action):
        await asyncio.sleep(2)
        # Shortened only now, so that a slow server cannot trigger it before the request.
        [turn] = backend.get_server_pool().callbacks.turns
        turn.inactivity_timeout = 1
        await asyncio.sleep(2)
        refused_actions.append(action)
        return False

    refused_actions, backend = [], harness.create_backend()
    harness.script_replies(harness.build_bash_call("true"), Reply("Slow", delay=600))
    options = {"backend": backend, "policy": Policy(), "on_ask": refuse_after_the_timeout}
    async with harness.create_agent(**options) as agent:
        session = await agent.session(repo)
        with pytest.raises(BackendUnavailable, match="no activity for 1 s"):
            await session.ask("Go")
        assert refused_actions
        assert not await (await create_api(agent, repo)).is_session_busy(session.id)


async def test_events_missed_during_a_disconnect_are_recovered(harness, repo):
    text = "Many words, of which the stream carries only the first few. " * 3
    bash_call = harness.build_bash_call("touch created")
    harness.script_replies(Reply(text, [bash_call], chunk_delay=0.02), "Done.")
    async with (
        open_tcp_proxy(harness.server.url) as proxy,
        harness.create_agent(backend=harness.create_backend(url=proxy.url)) as agent,
    ):
        events = []
        async for event in agent.stream("Go", repo):
            if not events:
                proxy.drop_connections(EVENT_ROUTE)
            events.append(event)

    assert "".join(event.text for event in events if event.kind == "text") == f"{text}Done."
    assert (events[-1].reply.text, events[-1].reply.usage.steps) == ("Done.", 2)
    assert (repo / "created").exists()
    assert (proxy.count_requests(EVENT_ROUTE), proxy.count_requests(PROMPT_ROUTE)) == (2, 1)


@pytest.mark.parametrize(
    ("route", "expected_error"),
    [(EVENT_ROUTE, "event stream was disconnected"), (BLOCKING_ROUTE, "was lost")],
)
async def test_permanent_disconnect_aborts_the_turn(harness, repo, route, expected_error):
    harness.script_replies(Reply("word " * 10_000, chunk_delay=0.05), "Back again.")
    async with (
        open_tcp_proxy(harness.server.url) as proxy,
        harness.create_agent(backend=harness.create_backend(url=proxy.url)) as agent,
    ):
        session = await agent.session(repo)
        with pytest.raises(BackendUnavailable, match=expected_error):
            async for _ in session.stream("Go"):
                proxy.blocked_pattern = route
                proxy.drop_connections(route)
        proxy.blocked_pattern = None
        assert proxy.count_requests(PROMPT_ROUTE) == 1
        assert (await session.ask("Hello?")).text == "Back again."


async def test_policy_applies_to_the_mcp_servers_of_the_attached_server(harness, repo):
    code = (
        "from mcp.server.mcpserver import MCPServer; server = MCPServer('s')\n"
        "server.add_tool(lambda: 'pong', name='ping')\n"
        "server.add_tool(lambda: 'deleted', name='wipe')\n"
        "server.run()"
    )
    config = {"type": "local", "command": [sys.executable, "-c", code]}
    if harness.major_version == 1:
        config["timeout"] = 60_000
        harness.server.send_request("POST", "/mcp", repo, name="external_mcp", config=config)
    else:
        config["timeout"] = {"startup": 60_000}
        harness.server.send_request(
            "PUT", "/api/experimental/mcp/external_mcp", repo, config=config
        )
    harness.script_replies(ToolCall("external_mcp_ping"), ToolCall("external_mcp_wipe"), "Done.")
    async with harness.create_agent(policy=Policy(allow=["mcp:external_mcp/ping"])) as agent:
        await agent.ask("Go", repo)
    assert "pong" in harness.get_request_text()
    assert "not permitted" in harness.model.requests[-1].last_text


async def test_two_agents_in_one_directory_keep_separate_tools(harness, repo):
    def first_tool() -> str:
        return "first result"

    def second_tool() -> str:
        return "second result"

    def call_named_tool(request):
        if request.messages[-1]["role"] == "tool":
            return Reply(request.last_text)
        [name] = [name for name in request.tool_names if name.endswith(request.last_text)]
        return Reply(tool_calls=[ToolCall(name)])

    harness.model.default = call_named_tool
    second_backend = harness.create_backend(callback_url=f"http://localhost:{find_free_port()}")
    async with (
        harness.create_agent(tools=[first_tool]) as first_agent,
        harness.create_agent(tools=[second_tool], backend=second_backend) as second_agent,
    ):
        first_session = await first_agent.session(repo)
        second_session = await second_agent.session(repo)
        replies = [
            await first_session.ask("first_tool"),
            await second_session.ask("second_tool"),
            await first_session.ask("first_tool"),
        ]
    assert [reply.text for reply in replies] == ["first result", "second result", "first result"]


async def test_unreachable_callback_endpoint_is_reported(harness, repo, monkeypatch):
    def get_answer() -> int:
        return 42

    async with harness.create_agent(tools=[get_answer]) as agent:
        callbacks = agent.backend.get_server_pool().callbacks
        unused_url = f"http://127.0.0.1:{find_free_port()}"
        monkeypatch.setattr(callbacks, "start_endpoint", lambda: unused_url)
        with pytest.raises(PatchloopError, match=r"cannot reach this process.*callback_url"):
            await agent.ask("Go", repo)
    assert harness.model.requests == []
