import asyncio

import pytest
from mcp import types

from patchloop.mcp import McpServer, ToolError, connect
from tests.mcp.conftest import get_tools_by_name
from tests.support.mcp_real import find_program, run_http_server
from tests.support.repos import CALC, make_repo

pytestmark = pytest.mark.slow


@pytest.fixture(params=["stdio", "streamableHttp", "sse"])
def everything_server(request):
    command = [find_program("mcp-server-everything"), request.param]
    if request.param == "stdio":
        yield McpServer("everything", command=command)
        return
    with run_http_server(*command) as (url, _):
        yield McpServer("everything", url=url + ("/sse" if request.param == "sse" else "/mcp"))


# One test, because starting the server takes longer than all of the calls.
async def test_everything_server_features_work_on_every_transport(everything_server):
    logs, progress = asyncio.Queue(), []

    async def handle_sampling(context, params):
        content = types.TextContent(text="sampled words")
        return types.CreateMessageResult(role="assistant", content=content, model="scripted")

    async def handle_elicitation(context, params):
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    handlers = {"sampling_callback": handle_sampling, "elicitation_callback": handle_elicitation}
    async with connect(
        everything_server, prefix="e", logging_callback=logs.put, **handlers
    ) as client:
        # The server adds this tool after it has seen the client's capabilities.
        while "e_trigger-sampling-request" not in (tools := await get_tools_by_name(client)):
            await client.changed.wait()

        async def call_tool(name, **arguments):
            return await tools[f"e_{name}"].call(arguments, on_progress=progress.append)

        assert (await call_tool("echo", message="é")).text == "Echo: é"
        assert (await call_tool("get-tiny-image")).media[0].data.startswith(b"\x89PNG")
        assert (
            "humidity" in (await call_tool("get-structured-content", location="Chicago")).structured
        )
        assert "resource_link" in (await call_tool("get-resource-links", count=1)).text
        assert (await call_tool("get-resource-reference", resourceType="Blob")).media[0].name
        assert "sampled words" in (await call_tool("trigger-sampling-request", prompt="a")).text
        assert "Ada" in (await call_tool("trigger-elicitation-request")).text
        with pytest.raises(ToolError, match="validation"):
            await call_tool("get-sum", a="one")
        await call_tool("trigger-long-running-operation", duration=0.1, steps=2)
        assert str(progress[0]) == "1/2"
        await call_tool("toggle-simulated-logging")
        assert (await logs.get()).data
        await call_tool("toggle-simulated-logging")

        session = client.session
        assert (await session.get_prompt("simple-prompt")).messages
        [resource, *_] = (await session.list_resources()).resources
        assert (await session.read_resource(resource.uri)).contents
        prompt = types.PromptReference(name="completable-prompt")
        completed = await session.complete(prompt, {"name": "department", "value": "Eng"})
        assert completed.completion.values == ["Engineering"]


async def test_filesystem_server_writes_and_reports_errors(tmp_path):
    (directory := tmp_path / "directory").mkdir()
    server = McpServer("files", command=[find_program("mcp-server-filesystem"), "."], cwd=directory)
    async with connect(server) as client:
        tools = await get_tools_by_name(client)
        await tools["write_file"].call({"path": "é.txt", "content": "hello"})
        assert (directory / "é.txt").read_text() == "hello"
        with pytest.raises(ToolError, match="ENOENT"):
            await tools["read_text_file"].call({"path": "missing.txt"})


async def test_git_server_reads_the_log_over_the_new_protocol(tmp_path):
    repo = make_repo(tmp_path / "repo", CALC)
    async with connect(McpServer("git", command=[find_program("mcp-server-git")])) as client:
        assert client.session.protocol_version == "2026-07-28"
        tools = await get_tools_by_name(client)
        assert "Tess Ter" in (await tools["git_log"].call({"repo_path": str(repo)})).text
