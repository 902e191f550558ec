import subprocess
import sys

import httpx2
import pytest

from patchloop.annotations.origins import is_trusted
from tests.support.server import PAGE_URL, build_isolated_env, run_server

TOKEN = "a-token-of-some-length"
LOOPBACK_ORIGIN = "http://localhost:5173"
ALLOWED_ORIGIN = "http://shop.test"


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("http://localhost:3000", True),
        ("https://shop.localhost", True),
        ("http://127.0.0.2:1", True),
        ("http://[::1]:8080", True),
        ("https://a.preview.example", True),
        ("null", False),
        ("http://192.168.1.5:3000", False),
        ("http://shop.test", False),
        ("http://localhost.example.com", False),
        ("http://127.0.0.1.example.com", False),
        ("http://example.com\\.localhost", False),
        ("http://localhost@example.com", False),
        ("https://a.preview.example.com", False),
        ("file://localhost", False),
        ("http://[", False),
    ],
)
def test_is_trusted(origin, expected):
    assert is_trusted(origin, ["https://*.Preview.example/"]) == expected


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    env = build_isolated_env(home) | {"PATCHLOOP_ALLOWED_ORIGINS": ALLOWED_ORIGIN}
    with run_server(env=env, cwd=home) as server:
        yield server


@pytest.fixture(scope="module")
def token_server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    env = build_isolated_env(home) | {"PATCHLOOP_SERVER_TOKEN": TOKEN}
    with run_server(env=env, cwd=home) as server:
        yield server
        assert TOKEN not in server.log_path.read_text()


@pytest.fixture
def remote_client(token_server):
    """A client that reaches the server under a name other than loopback, with no cookies."""
    headers = {"Host": "patchloop.example"}
    with httpx2.Client(
        base_url=token_server.url, headers=headers, timeout=90, trust_env=False
    ) as client:
        yield client


def request_status(server, route, headers):
    response = server.http.request(*route.split(), json={"url": PAGE_URL}, headers=headers)
    return response.status_code


@pytest.mark.parametrize("route", ["POST /sessions", "GET /events", "OPTIONS /pending", "GET /"])
@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "example.com"}],
    ids=["foreign-origin", "null-origin", "foreign-host"],
)
def test_foreign_origin_or_host_is_forbidden(server, route, headers):
    sessions = server.get_json("/sessions")
    assert request_status(server, route, headers) == 403
    assert server.get_json("/sessions") == sessions


def test_body_must_have_the_json_content_type(server):
    sessions = server.get_json("/sessions")
    assert request_status(server, "POST /sessions", {"Content-Type": "text/plain"}) == 415
    assert server.get_json("/sessions") == sessions


@pytest.mark.parametrize("origin", [LOOPBACK_ORIGIN, ALLOWED_ORIGIN])
def test_trusted_origin_may_call_the_annotation_routes(server, origin):
    headers = {"Origin": origin}
    preflight = server.http.options("/annotations/any", headers=headers)
    assert preflight.status_code == 204
    assert preflight.headers["access-control-allow-origin"] == origin
    assert "PATCH, DELETE" in preflight.headers["access-control-allow-methods"]
    error_response = server.http.get("/sessions/none", headers=headers)
    assert error_response.headers["access-control-allow-origin"] == origin
    assert request_status(server, "POST /sessions", headers) == 201


@pytest.mark.parametrize("route", ["GET /", "POST /runs", "POST /mcp", "OPTIONS /"])
@pytest.mark.parametrize(
    "headers",
    [{"Origin": LOOPBACK_ORIGIN}, {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}],
    ids=["loopback-origin", "iframe"],
)
def test_trusted_origin_may_not_call_the_dashboard_or_mcp(server, route, headers):
    assert request_status(server, route, headers) == 403


@pytest.mark.slow
def test_links_and_same_origin_requests_reach_the_dashboard(server):
    link_headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert request_status(server, "GET /none", link_headers) == 404
    assert request_status(server, "POST /none", {"Origin": server.url}) == 404
    assert server.http.get("/none").headers["x-frame-options"] == "DENY"


@pytest.mark.parametrize(
    "path", ["/", "/pending", "/events", "/status", "/mcp", "/metrics", "/toolbar.js"]
)
def test_missing_or_wrong_token_is_unauthorized(remote_client, path):
    assert remote_client.get(path).status_code == 401
    assert remote_client.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_bearer_token_is_accepted(remote_client):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    assert remote_client.get("/pending", headers=headers).status_code == 200


def test_health_needs_no_token(remote_client):
    assert remote_client.get("/health").status_code == 200


@pytest.mark.slow
def test_webhook_needs_no_token(remote_client):
    response = remote_client.post("/webhooks/github")
    assert "www-authenticate" not in response.headers
    assert "Bearer" not in response.text


def test_browser_without_a_cookie_gets_the_login_page(remote_client):
    assert 'action="/login"' in remote_client.get("/", headers={"Accept": "text/html"}).text


def test_login_with_a_wrong_token_shows_an_error(remote_client):
    headers = {"Accept": "text/html"}
    response = remote_client.post("/login", data={"token": "wrong"}, headers=headers)
    assert response.status_code == 401
    assert "The token is incorrect." in response.text
    assert "set-cookie" not in response.headers


def test_login_sets_a_cookie_that_replaces_the_token(token_server, remote_client):
    set_cookie = remote_client.post("/login", data={"token": TOKEN}).headers["set-cookie"]
    assert "HttpOnly" in set_cookie
    assert TOKEN not in set_cookie
    headers = {"Cookie": set_cookie.partition(";")[0]}
    assert token_server.http.get("/pending", headers=headers).is_success
    assert request_status(token_server, "POST /runs", headers | {"Origin": LOOPBACK_ORIGIN}) == 403


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "expected_remedy"),
    [
        (["--host", "0.0.0.0"], "PATCHLOOP_SERVER_TOKEN"),
        (["--mode", "hands-free"], "--repo"),
        (["--url", PAGE_URL], "--mode critique"),
        (["--mode", "critique", "--url", "localhost:3000"], "http://localhost"),
        (["--repo", "."], "PATCHLOOP_MODEL"),
    ],
)
def test_invalid_serve_options_name_the_remedy(cli, args, expected_remedy):
    process = cli("serve", "--port", 0, *args, timeout=90)
    assert process.returncode == 2
    assert expected_remedy in process.stderr


@pytest.mark.slow
def test_port_in_use_names_the_remedy(cli, server):
    process = cli("serve", "--port", server.port, timeout=90)
    assert process.returncode == 2
    assert "--port" in process.stderr


@pytest.mark.slow
def test_server_starts_without_importing_large_dependencies():
    script = "import sys, patchloop.cli.serve, patchloop.web.server; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    large_modules = {"dbos", "httpx2", "mcp", "patchloop.agent.agent", "playwright", "pydantic"}
    assert large_modules.intersection(modules) == set()
