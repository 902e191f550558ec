"""A fake GitHub on loopback: the REST API, and real bare repositories over HTTP.

    def test_run(github, cli):  # the fixture sets GITHUB_TOKEN, _API_URL and _SERVER_URL
        repo = github.add_repo("acme/calc", CALC)
        issue = repo.add_issue("add() subtracts")
        cli("run", issue["html_url"], "--create-pr")
        assert "a + b" in repo.read_file(repo.pulls[0]["head"]["ref"], "calc.py")

Each request and each successful response is validated against GitHub's OpenAPI description, and a
violation fails the test. `github.inject_fault(…)` scripts errors. `github.sparse_responses = True`
omits the fields that the test did not set. Outside pytest, use `with GitHubServer(directory) as
github` and `github.env`; `checked=False` disables the validation.
"""

import base64
import json
import math
import os
import re
import subprocess
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import pytest

from tests.support import github_schema
from tests.support.github_state import ROUTES, FakeRepository, HttpErrorResponse
from tests.support.repos import CALC, make_repo, run_git

TOKEN = "ghp_fake0123456789abcdefghijklmnopqrstuv"


@pytest.fixture
def github(tmp_path_factory, monkeypatch):
    if not github_schema.OPENAPI_PATH.exists():
        pytest.skip("run scripts/tools/github-openapi")
    with GitHubServer(tmp_path_factory.mktemp("github")) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@dataclass
class ApiCall:
    method: str
    path: str  # without the API's prefix
    query: dict
    headers: dict  # names in lower case
    body: dict | None

    @property
    def request_line(self):
        return f"{self.method} {self.path}"


@dataclass
class ApiFault:
    pattern: str
    status: int
    message: str
    headers: dict = field(default_factory=dict)
    times: float = 1
    after_effect: bool = False

    def matches_call(self, call):
        return self.times and re.search(self.pattern, call.request_line)


class GitHubServer:
    def __init__(self, directory, *, checked=True):
        self.directory = directory
        self.checked = checked
        self.sparse_responses = not checked
        self.login = "tess"  # the owner of TOKEN
        self.page_size = 100
        self.repos = {}
        self.renamed_repos = {}  # by previous name
        self.calls = []
        self.violations = []
        self.faults = []
        self.lock = threading.RLock()
        self._http_server = ThreadingHTTPServer(("127.0.0.1", 0), _GitHubRequestHandler)
        self._http_server.github = self
        self.url = f"http://127.0.0.1:{self._http_server.server_port}"
        self.api_url = f"{self.url}/api/v3"
        self.env = {
            "GITHUB_TOKEN": TOKEN,
            "GITHUB_API_URL": self.api_url,
            "GITHUB_SERVER_URL": self.url,
        }

    def __enter__(self):
        threading.Thread(target=self._http_server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._http_server.shutdown()
        self._http_server.server_close()
        assert not self.violations, "\n".join(self.violations)

    def add_repo(self, name, files=CALC, *, default_branch="main", **options):
        """`options` are attributes of `FakeRepository`, such as `can_push=False`."""
        source = make_repo(self.directory / "sources" / name, files)
        run_git(source, "branch", "--move", default_branch)
        return FakeRepository.clone_from(
            self, name, source, default_branch=default_branch, **options
        )

    def rename_repo(self, repo, name):
        self.renamed_repos[repo.name.lower()] = self.repos.pop(repo.name.lower())
        self.repos[name.lower()], repo.name = repo, name

    def inject_fault(
        self, pattern, status, message="Scripted", *, headers=(), times=1, after_effect=False
    ):
        """Respond with `status` to the next `times` calls whose `METHOD /path` matches `pattern`.

        With `after_effect`, the call takes effect before the error is returned.
        """
        self.faults.append(ApiFault(pattern, status, message, dict(headers), times, after_effect))

    def count_calls(self, pattern):
        return sum(bool(re.search(pattern, call.request_line)) for call in self.calls)

    def handle_call(self, call):
        """Return the status, the JSON body and the headers."""
        self.calls.append(call)
        fault = next((fault for fault in self.faults if fault.matches_call(call)), None)
        if fault:
            fault.times -= 1
            if fault.after_effect:
                self._dispatch_call(call)
            return fault.status, {"message": fault.message}, fault.headers
        try:
            return self._dispatch_call(call)
        except HttpErrorResponse as response:
            return response.status, response.body, response.headers
        except Exception:
            self.violations.append(f"{call.request_line}: {traceback.format_exc()}")
            return 400, {"message": "The fake server cannot handle this request"}, {}

    def _dispatch_call(self, call):
        assert {"user-agent", "x-github-api-version"} <= call.headers.keys()
        is_authenticated = call.headers.get("authorization") == f"Bearer {TOKEN}"
        if not is_authenticated and ("authorization" in call.headers or call.method != "GET"):
            raise HttpErrorResponse(401, "Bad credentials")
        template, handler, path_parameters = _match_route(call)
        if self.checked:
            operation = github_schema.OpenApiOperation(call.method, template)
            errors = operation.find_request_errors(call.query, call.body)
            assert not errors, errors
        resource = self
        if "owner" in path_parameters:
            name = f"{path_parameters.pop('owner')}/{path_parameters.pop('repo')}"
            if name.lower() in self.renamed_repos:
                path = call.path.replace(name, self.renamed_repos[name.lower()].name, 1)
                location = {"Location": f"{self.api_url}{path}?{urlencode(call.query)}"}
                raise HttpErrorResponse(
                    301 if call.method == "GET" else 307, "Moved", headers=location
                )
            resource = self.repos.get(name.lower())
            if not resource or (resource.private and not is_authenticated):
                raise HttpErrorResponse(404, "Not Found")
        arguments = [int(text) if text.isdecimal() else text for text in path_parameters.values()]
        value = handler(resource, call, *arguments)
        status = {"POST": 202 if template.endswith("/forks") else 201}.get(call.method, 200)
        headers = {}
        if isinstance(value, list):
            value, headers = self._paginate_items(call, value)
        complete_value = operation.build_response(status, value) if self.checked else None
        return status, value if self.sparse_responses else complete_value, headers

    def _paginate_items(self, call, items):
        page_size = min(int(call.query.get("per_page", 30)), self.page_size)
        page, last_page = int(call.query.get("page", 1)), max(math.ceil(len(items) / page_size), 1)
        links = {"prev": page - 1, "first": 1} if page > 1 else {}
        links |= {"next": page + 1, "last": last_page} if page < last_page else {}
        header = ", ".join(
            f'<{self.api_url}{call.path}?{urlencode({**call.query, "page": number})}>; rel="{name}"'
            for name, number in links.items()
        )
        return items[(page - 1) * page_size : page * page_size], {"Link": header} if links else {}

    def serve_git_request(self, method, url, headers, body):
        """Return the status, the body and the headers from `git http-backend`."""
        name, path = re.fullmatch(r"/([^/]+/[^/]+?)(?:\.git)?(/.*)", url.path).groups()
        repo = self.repos.get(name.lower()) or self.renamed_repos.get(name.lower())
        is_push = "git-receive-pack" in url.geturl()
        credentials = base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
        is_authenticated = headers.get("authorization") == f"Basic {credentials}"
        if (is_push or not repo or repo.private) and not is_authenticated:
            return 401, b"", {"WWW-Authenticate": 'Basic realm="GitHub"'}
        if not repo or repo.not_found_count > 0:
            return 404, b"Repository not found.", {"Content-Type": "text/plain"}
        if is_push and not (repo.can_push and repo.token_can_push):
            return 403, f"Permission to {name} denied.".encode(), {"Content-Type": "text/plain"}
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(repo.path),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": self.login,
            "REQUEST_METHOD": method,
            "PATH_INFO": path,
            "QUERY_STRING": url.query,
            "CONTENT_TYPE": headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": headers.get("content-encoding", ""),
            "HTTP_GIT_PROTOCOL": headers.get("git-protocol", ""),
        }
        process = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
        head, _, data = process.stdout.partition(b"\r\n\r\n")
        fields = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(fields.pop("Status", "200")[:3]), data, fields


def _match_route(call):
    for (method, template), handler in ROUTES.items():
        match = re.fullmatch(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", template), call.path)
        if match and method == call.method:
            parameters = {name: unquote(text) for name, text in match.groupdict().items()}
            return template, handler, parameters
    raise LookupError("no such route")


class _GitHubRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        github, url, body = self.server.github, urlsplit(self.path), self._read_body()
        headers = {name.lower(): value for name, value in self.headers.items()}
        if url.path.startswith("/api/v3/"):
            path, query = url.path.removeprefix("/api/v3"), dict(parse_qsl(url.query))
            call = ApiCall(self.command, path, query, headers, json.loads(body or "null"))
            with github.lock:
                status, value, fields = github.handle_call(call)
                data = json.dumps(value).encode()
            fields = {"Content-Type": "application/json", **fields}
        else:
            status, data, fields = github.serve_git_request(self.command, url, headers, body)
        self.send_response(status)
        for name, value in {**fields, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PATCH = do_GET

    def _read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)
