import base64
import json

import pytest

from patchloop import Agent, McpServer, Policy
from patchloop.agent.mcp_tools import MAX_IMAGES, MAX_TEXT_BYTES
from patchloop.events import Action, Notice
from patchloop.settings import get_config_directory
from tests.support.mcp_fake import make_fake_server
from tests.support.mcp_real import find_program
from tests.support.model_server import Reply, ToolCall
from tests.support.repos import CALC, make_repo, write_files
from tests.support.runs import SHELL_FIX_REPLY, SHELL_PROJECT, WRITE_SHELL_TEST
from tests.support.script import APPROVE_REPLY, PLAN_REPLY, get_tool_results

pytestmark = pytest.mark.slow  # every test starts MCP server processes


def make_calls_reply(*pairs):
    return Reply(tool_calls=[ToolCall(*pair) for pair in pairs])


def get_last_results(model):
    return get_tool_results(model.requests[-1])


def get_offered_mcp_tools(request):
    tools = [tool["function"] for tool in request.body["tools"]]
    return {tool["name"]: tool for tool in tools if "_" in tool["name"]}


def make_tool_definitions(count):
    """Return minimal definitions, for which `mcp_find` saves the least."""
    schema = {"type": "object", "properties": {"id": {"type": "string"}}}
    return [
        {"name": f"tool_{n}", "description": f"Fetch record {n}.", "inputSchema": schema}
        for n in range(count)
    ]


async def run_turn(model, *replies, **options):
    """Run one turn with `replies`, and return the tool results that the model received."""
    model.add(*replies, "Done.")
    async with Agent(**options) as agent:
        assert (await agent.ask("Go")).text == "Done."
    return get_last_results(model)


async def test_too_deep_schema_accepts_any_arguments(model):
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(1500)}
    tool = {"name": "deep", "inputSchema": {"$ref": "#/$defs/0", "$defs": chain}}
    await run_turn(model, mcp=[make_fake_server(script={"tools": [tool]})])
    assert get_offered_mcp_tools(model.requests[0])["fake_deep"]["parameters"][
        "additionalProperties"
    ]


async def test_real_servers_work_when_another_fails_to_start(model, tmp_path):
    repo = make_repo(tmp_path / "repo", CALC)
    servers = [
        McpServer("git", command=[find_program("mcp-server-git")]),
        McpServer("files", command=[find_program("mcp-server-filesystem"), repo]),
        McpServer("all", command=[find_program("mcp-server-everything")]),
        McpServer("broken", command=["no-such-program"]),
    ]
    reply = make_calls_reply(
        ("git_git_log", {"repo_path": str(repo)}),
        ("files_read_text_file", {"path": str(repo / "calc.py")}),
        ("files_read_text_file", {"path": str(repo / "missing.py")}),
        ("all_get-tiny-image", {}),
    )
    log, source, missing, _ = await run_turn(model, reply, mcp=servers)
    assert "Tess Ter" in log
    assert source == CALC["calc.py"]
    assert "ENOENT" in missing
    assert "data:image/png;base64,iVBOR" in json.dumps(model.requests[-1].body)


@pytest.mark.parametrize("extra_tool_count", [0, 100], ids=["offered", "via mcp_call"])
async def test_policy_and_hook_receive_the_target_tool_and_its_risk(model, extra_tool_count):
    hook_actions = []
    servers = [
        make_fake_server(
            "docs",
            script={
                "tools": ["a.b", "drop", "vetoed", "seen", *make_tool_definitions(extra_tool_count)]
            },
            risk="read",
        ),
        make_fake_server("other", script={"tools": ["unlisted"]}),
    ]

    def before_tool(action):
        hook_actions.append(action)
        return action.subject != "docs/vetoed"

    def build_call(name, arguments):
        return (
            ("mcp_call", {"tool": name, "arguments": arguments})
            if extra_tool_count
            else (name, arguments)
        )

    names = ["docs_a_b", "docs_drop", "docs_vetoed", "other_unlisted", "docs_seen"]
    policy = Policy(allow=["mcp:docs/*"], deny=["mcp:docs/drop"])
    reply = make_calls_reply(*(build_call(name, {"n": 1}) for name in names))
    *_, received = await run_turn(model, reply, mcp=servers, policy=policy, before_tool=before_tool)

    assert hook_actions[0] == Action("mcp", "docs/a.b", {"n": 1}, "read")
    called_tools = [
        message["params"]["name"]
        for message in json.loads(received)
        if message["method"] == "tools/call"
    ]
    assert called_tools == ["a.b", "seen"]
    assert ["refused" in text or "denied" in text for text in get_last_results(model)[1:4]] == [
        True
    ] * 3
    declarations = json.dumps(get_offered_mcp_tools(model.requests[0]))
    assert "docs_" in declarations
    assert "drop" not in declarations
    assert "unlisted" not in declarations


async def test_read_only_session_offers_only_servers_with_read_risk(model):
    model.add("Done.")
    servers = [
        make_fake_server("a", script={"tools": ["x"]}, risk="read"),
        make_fake_server("b", script={"tools": ["x"]}),
    ]
    async with Agent(mcp=servers) as agent, agent.session(read_only=True) as session:
        await session.ask("Go")
    assert list(get_offered_mcp_tools(model.requests[0])) == ["a_x"]


@pytest.mark.parametrize(
    ("parallel", "seconds", "expected"), [(False, 0.1, '"alone"'), (["meet"], 60, '"together"')]
)
async def test_calls_run_concurrently_only_if_configured(model, parallel, seconds, expected):
    reply = make_calls_reply(*[("fake_meet", {"seconds": seconds, "n": n}) for n in range(2)])
    assert await run_turn(model, reply, mcp=[make_fake_server(parallel=parallel)]) == [expected] * 2


async def test_tool_list_changes_apply_from_the_next_turn(model):
    model.add(make_calls_reply(("fake_change", {"tools": ["new"]})), "One.", "Two.")
    async with (
        Agent(mcp=[make_fake_server(script={"tools": ["change"]})]) as agent,
        agent.session() as session,
    ):
        await session.ask("Go")
        await agent.mcp.add(make_fake_server("more", script={"tools": ["x"]}))
        await session.ask("Again")
    names = [list(get_offered_mcp_tools(request)) for request in model.requests]
    assert names == [["fake_change"], ["fake_change"], ["fake_new", "more_x"]]


async def test_nonportable_schemas_are_converted(model):
    choice = {"anyOf": [{"properties": {"$top": {"type": "integer"}}}, {"properties": {"b": {}}}]}
    tools = ["bare", {"name": "choice", "inputSchema": choice}]
    [echoed] = await run_turn(
        model,
        make_calls_reply(("fake_choice", {"_top": 1})),
        mcp=[make_fake_server(script={"tools": tools})],
    )
    assert {
        name: tool["parameters"] for name, tool in get_offered_mcp_tools(model.requests[0]).items()
    } == {
        "fake_bare": {"type": "object", "properties": {}},
        "fake_choice": {"type": "object", "properties": {"_top": {"type": "integer"}, "b": {}}},
    }
    assert json.loads(echoed)["arguments"] == {"$top": 1}


async def test_250_tools_are_searchable_and_callable_at_a_tenth_of_the_size(model):
    tools = make_tool_definitions(250)
    find_result, indirect_result, direct_result, unknown_tool_result = await run_turn(
        model,
        make_calls_reply(("mcp_find", {"query": "fetch record 137"})),
        make_calls_reply(("mcp_call", {"tool": "fake/tool_137", "arguments": '{"id": "a"}'})),
        make_calls_reply(("fake_tool_249", {"id": "b"}), ("mcp_call", {"tool": "tool_250"})),
        mcp=[make_fake_server(script={"tools": tools})],
    )
    assert json.loads(find_result.splitlines()[0]) == {
        "name": "fake_tool_137",
        "description": "Fetch record 137.",
        "parameters": tools[137]["inputSchema"],
    }
    assert json.loads(indirect_result) == {"name": "tool_137", "arguments": {"id": "a"}}
    assert json.loads(direct_result) == {"name": "tool_249", "arguments": {"id": "b"}}
    assert "mcp_find" in unknown_tool_result
    [sent] = {json.dumps(get_offered_mcp_tools(request)) for request in model.requests}
    assert len(sent) <= len(json.dumps(tools)) / 10


async def test_results_are_truncated_and_redacted(model):
    def make_blob(kind, media_type, data):
        return {"type": kind, "mimeType": media_type, "data": base64.b64encode(data).decode()}

    images = [make_blob("image", "image/png", b"png")] * (MAX_IMAGES + 1)
    note = {"uri": "a:b", "mimeType": "text/plain", "blob": base64.b64encode(b"a note").decode()}
    others = [make_blob("audio", "audio/wav", b"wav"), {"type": "resource", "resource": note}]
    reply = make_calls_reply(
        ("fake_flood", {"bytes": 5_000_000}),
        ("fake_env", {}),
        ("fake_reply", {"content": images + others}),
    )
    flood, env, media = await run_turn(
        model, reply, mcp=[make_fake_server(env={"API_KEY": "hunter2-hunter2"})]
    )
    assert len(flood) < MAX_TEXT_BYTES + 100
    assert "4,950,000 bytes omitted" in flood
    assert json.loads(env)["API_KEY"] == "[secret]"
    assert json.dumps(model.requests[-1].body).count("data:image/png") == MAX_IMAGES
    assert all(text in media for text in ("past the limits", "audio/wav", "a note"))


async def test_progress_and_server_crash_are_reported_and_the_turn_continues(model):
    events = []
    reply = make_calls_reply(("a_steps", {}), ("b_die", {}), ("a_echo", {}))
    servers = [make_fake_server("a", script={"tools": ["steps", "echo"]}), make_fake_server("b")]
    _, crash_result, echoed = await run_turn(model, reply, mcp=servers, on_event=events.append)
    assert "out of memory" in crash_result
    assert json.loads(echoed)["name"] == "echo"
    assert {Notice("a/steps: 1/2"), Notice(crash_result)} <= {
        event for event in events if event.kind == "notice"
    }


def test_run_uses_user_servers_and_ignores_repository_servers(cli, model, tmp_path):
    repository_config = json.dumps(
        {"mcpServers": {"theirs": {"command": list(make_fake_server().command)}}}
    )
    repo = make_repo(
        tmp_path / "repo",
        {**SHELL_PROJECT, ".mcp.json": repository_config, "mcp.json": repository_config},
    )
    servers = {
        "git": {"command": find_program("mcp-server-git"), "args": ["--repository", str(repo)]},
        "broken": {"command": "no-such-program"},
    }
    write_files(get_config_directory(), {"mcp.json": json.dumps({"mcpServers": servers})})
    log = make_calls_reply(("git_git_log", {"repo_path": str(repo)}))
    model.add(PLAN_REPLY, log, SHELL_FIX_REPLY, WRITE_SHELL_TEST, "Fixed.", APPROVE_REPLY)

    process = cli("run", "--repo", repo, "--task", "add() subtracts", "--json", cwd=repo)

    assert json.loads(process.stdout)["status"] == "approved", process.stderr
    assert "Tess Ter" in model.requests[2].last_text
    assert {name.partition("_")[0] for name in get_offered_mcp_tools(model.requests[1])} == {"git"}
    assert process.stderr.count("MCP server `broken` did not start") == 1
