import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from patchloop import Agent, Policy
from tests.support.script import make_tool_reply


@pytest.fixture
def web_server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requested_paths.append(self.path)
            self.send_response(302 if self.path == "/docs/moved" else 200)
            self.send_header("Location", "/admin")
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.end_headers()
            self.wfile.write("<script>code()</script><h1>Café</h1><p>a &amp; b</p>".encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requested_paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("rule", "path", "expected_text", "expected_paths"),
    [
        ("webfetch", "/docs/a", "private address", []),
        ("webfetch:http://*/*", "/docs/a", "private address", []),
        ("webfetch:127.0.0.1", "/docs/a", "Café\na & b", ["/docs/a"]),
        ("webfetch:127.0.0.1", "/docs/moved", "Café", ["/docs/moved", "/admin"]),
        ("webfetch:http://127.0.0.1:*/docs/*", "/docs/moved", "refused", ["/docs/moved"]),
    ],
)
async def test_private_address_needs_a_rule_at_every_redirect(
    model, web_server, rule, path, expected_text, expected_paths
):
    model.add(
        make_tool_reply("webfetch", url=f"http://127.0.0.1:{web_server.server_port}{path}"), "Ok"
    )
    async with Agent(policy=Policy(allow=[rule])) as agent:
        await agent.ask("Go")
    assert expected_text in model.requests[1].last_text
    assert web_server.requested_paths == expected_paths
