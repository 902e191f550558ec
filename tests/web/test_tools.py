import asyncio
import json
import os
import sys
from dataclasses import fields
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters

from patchloop import annotations
from patchloop.annotations.doctor import run_checks
from patchloop.annotations.mcp_tools import AnnotationTools
from patchloop.errors import PatchloopError
from patchloop.proof import Proof, ProofOptions
from patchloop.settings import Settings
from tests.support.polling import wait_until_async
from tests.support.repos import ADD_TEST, CALC, make_repo, write_files
from tests.support.server import PAGE_URL, build_isolated_env, find_free_port, run_server

pytestmark = pytest.mark.slow

EXPECTED_ARGUMENTS = {
    "agentation_list_sessions": [],
    "agentation_get_session": ["sessionId"],
    "agentation_get_pending": ["sessionId"],
    "agentation_get_all_pending": [],
    "agentation_acknowledge": ["annotationId"],
    "agentation_resolve": ["annotationId", "summary"],
    "agentation_dismiss": ["annotationId", "reason"],
    "agentation_reply": ["annotationId", "message"],
    "agentation_watch_annotations": ["sessionId", "batchWindowSeconds", "timeoutSeconds"],
    "locate": ["text", "repo", "top"],
    "verify": [
        *("repo", "base", "head", "patch", "change_type", "mutate", "accept_test_changes"),
        *("accept_uncovered", "setup_command", "test_command", "junit", "network"),
    ],
}


def build_stdio_parameters(port):
    args = ["-m", "patchloop", "mcp", "--port", str(port)]
    return StdioServerParameters(command=sys.executable, args=args, env=dict(os.environ))


async def call_tool(client, name, **arguments):
    result = await client.call_tool(name, arguments)
    assert not result.is_error, result.content
    [item] = result.content
    return json.loads(item.text)


async def wait_for_watcher_count(server, expected_count):
    await wait_until_async(lambda: server.get_json("/status")["agentListeners"] == expected_count)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=["stdio", "http", "http-legacy"])
async def connection(request, tmp_path_factory):
    """A server and an MCP client of it, for each transport."""
    home = tmp_path_factory.mktemp("home")
    env = build_isolated_env(home)
    with run_server(env=env, cwd=home) as server:
        target = f"{server.url}/mcp"
        if request.param == "stdio":
            target = build_stdio_parameters(server.port)
            target.env, target.cwd = env, home
        options = {"mode": "legacy"} if request.param == "http-legacy" else {}
        async with Client(target, **options) as client:
            yield server, client


async def test_tools_have_the_documented_arguments(connection):
    _, client = connection
    tools = (await client.list_tools()).tools
    arguments = {tool.name: list(tool.input_schema["properties"]) for tool in tools}
    assert arguments == EXPECTED_ARGUMENTS


async def test_cancelled_watch_stops_listening(connection):
    server, client = connection
    watch = asyncio.create_task(
        call_tool(client, "agentation_watch_annotations", sessionId=server.create_session())
    )
    await wait_for_watcher_count(server, 1)
    watch.cancel()
    await wait_for_watcher_count(server, 0)


async def test_watch_returns_a_new_annotation_with_its_picture_file(connection):
    server, client = connection
    png, session_id = b"\x89PNG\r\n", server.create_session()
    response = server.http.post("/pictures", content=png, headers={"Content-Type": "image/png"})
    watch = asyncio.create_task(
        call_tool(client, "agentation_watch_annotations", sessionId=session_id)
    )
    await wait_for_watcher_count(server, 1)
    created = server.create_annotation(session_id, selectedText="Buy", pictures=[response.json()])
    batch = await watch
    assert (batch["timeout"], batch["sessions"]) == (False, [session_id])
    [annotation] = batch["annotations"]
    assert (annotation["id"], annotation["selectedText"]) == (created["id"], "Buy")
    assert (annotation["kind"], annotation["intent"], annotation["thread"]) == (
        "feedback",
        None,
        [],
    )
    assert Path(annotation["pictures"][0]["file"]).read_bytes() == png


async def test_pending_annotations_are_listed_by_priority(connection):
    server, client = connection
    for leftover in server.get_json("/pending")["annotations"]:
        server.http.delete(f"/annotations/{leftover['id']}")
    session_id = server.create_session()
    ordinary_id = server.create_annotation(session_id)["id"]
    blocking_id = server.create_annotation(session_id, severity="blocking")["id"]
    pending = await call_tool(client, "agentation_get_all_pending")
    assert [annotation["id"] for annotation in pending["annotations"]] == [blocking_id, ordinary_id]
    assert await call_tool(client, "agentation_get_pending", sessionId=session_id) == pending


async def test_sessions_are_listed(connection):
    server, client = connection
    server.create_session()
    result = await call_tool(client, "agentation_list_sessions")
    assert result["sessions"] == server.get_json("/sessions")


async def test_status_tools_update_the_annotations(connection):
    server, client = connection
    session_id = server.create_session()
    first_id, second_id = (server.create_annotation(session_id)["id"] for _ in range(2))
    for name, result_key, arguments in [
        ("agentation_acknowledge", "acknowledged", {"annotationId": first_id}),
        ("agentation_reply", "replied", {"annotationId": first_id, "message": "On it"}),
        ("agentation_resolve", "resolved", {"annotationId": first_id, "summary": "Green"}),
        ("agentation_dismiss", "dismissed", {"annotationId": second_id, "reason": "No"}),
    ]:
        assert await call_tool(client, name, **arguments) == {result_key: True, **arguments}
    session = await call_tool(client, "agentation_get_session", sessionId=session_id)
    first, second = session["annotations"]
    assert [message["content"] for message in first["thread"]] == ["On it", "Resolved: Green"]
    assert (first["status"], second["status"]) == ("resolved", "dismissed")


@pytest.mark.parametrize(
    ("name", "arguments", "expected_text"),
    [
        ("agentation_resolve", {"annotationId": "none"}, "annotationId"),
        ("agentation_dismiss", {"annotationId": "none"}, "reason"),
        ("agentation_watch_annotations", {"sessionId": "none"}, "sessionId"),
    ],
)
async def test_invalid_argument_is_a_tool_error(connection, name, arguments, expected_text):
    _, client = connection
    result = await client.call_tool(name, arguments)
    assert result.is_error
    assert expected_text in result.content[0].text


async def test_invalid_status_transition_is_a_tool_error(connection):
    server, client = connection
    annotation_id = server.create_annotation()["id"]
    server.post_json(f"/annotations/{annotation_id}/resolve")
    result = await client.call_tool("agentation_acknowledge", {"annotationId": annotation_id})
    assert result.is_error
    assert "resolved" in result.content[0].text


async def test_empty_watch_explains_that_no_toolbar_has_connected():
    async with Client(build_stdio_parameters(find_free_port())) as client:
        batch = await call_tool(client, "agentation_watch_annotations", timeoutSeconds=0)
    assert "toolbar.js" in batch.pop("message")
    assert batch == {"timeout": True, "count": 0, "sessions": [], "annotations": []}


async def test_stdio_command_starts_a_server_if_none_is_running():
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    async with Client(build_stdio_parameters(port)), annotations.Client(url) as http_client:
        session = await http_client.create_session(PAGE_URL)
        assert await http_client.list_sessions() == [session]


async def test_stdio_command_takes_over_from_a_stopped_server():
    with run_server(port=find_free_port()) as server:
        session_id = server.create_session()
        async with Client(build_stdio_parameters(server.port)) as client:
            server.process.terminate()
            server.process.wait()
            [session] = (await call_tool(client, "agentation_list_sessions"))["sessions"]
            assert session["id"] == session_id
            assert httpx2.get(f"{server.url}/toolbar.js", trust_env=False).is_success


async def test_tools_return_only_the_annotations_of_their_project(tmp_path):
    shop = make_repo(tmp_path / "shop", CALC)
    with run_server(cwd=shop) as server:
        server.create_annotation()
        expected = server.create_annotation(server.create_session(projectId="shop"))
        async with annotations.Client(server.url, project="shop") as client:
            blog_tools = AnnotationTools(client, required_project=tmp_path / "blog")
            with pytest.raises(PatchloopError, match="--port"):
                await blog_tools.agentation_watch_annotations()
            shop_tools = AnnotationTools(client, required_project=shop)
            [annotation] = (await shop_tools.agentation_get_all_pending())["annotations"]
    assert annotation["id"] == expected["id"]


def test_verify_tool_takes_every_proof_option():
    assert {field.name for field in fields(ProofOptions)} <= set(EXPECTED_ARGUMENTS["verify"])


async def test_locate_and_verify_tools(tmp_path, monkeypatch):
    monkeypatch.chdir(make_repo(tmp_path, CALC))
    async with Client(build_stdio_parameters(find_free_port())) as client:
        located = await call_tool(client, "locate", text="add subtracts")
        assert located["files"][0]["path"] == "calc.py"
        fixed_source = CALC["calc.py"].replace("-", "+")
        write_files(tmp_path, {"calc.py": fixed_source, "tests/test_add.py": ADD_TEST})
        proof = await call_tool(client, "verify", change_type="feature", accept_uncovered=["x"])
        assert (proof["verdict"], proof["change_type"]) == ("proven", "feature")
        assert list(proof) == [field.name for field in fields(Proof)]
        assert (await client.call_tool("verify", {"repo": "none"})).is_error


async def test_doctor_passes_once_the_command_from_connect_serves_a_toolbar(cli, monkeypatch):
    async def list_failed_checks():
        return [check.name for check in await run_checks(Settings.load()) if not check.passed]

    def read_json(name):
        return json.loads(Path(name).read_text())

    port = find_free_port()
    monkeypatch.setenv("PATCHLOOP_SERVER_URL", f"http://127.0.0.1:{port}")
    assert await list_failed_checks() == ["annotation server", "outside agents"]

    assert cli("connect", "--port", port).returncode == 0
    assert read_json(".cursor/mcp.json") == read_json(".mcp.json")
    entry = read_json(".mcp.json")["mcpServers"]["patchloop"]
    opencode_entry = read_json("opencode.json")["mcp"]["patchloop"]
    assert opencode_entry["command"] == [entry["command"], *entry["args"]]

    parameters = StdioServerParameters(
        command=entry["command"], args=entry["args"], env=dict(os.environ)
    )
    async with Client(parameters), annotations.Client() as http_client:
        assert await list_failed_checks() == ["toolbar"]
        await http_client.create_session(PAGE_URL)
        assert await list_failed_checks() == []
