"""Real OpenCode servers of both versions, and a harness that runs an agent on any back end."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx2
import pytest

from patchloop import Agent, OpenCode, Settings
from tests.support.model_server import ModelServer, Reply, ToolCall

PASSWORD = "password-of-the-test-server"
MODEL_KEY = "sk-test-0123456789abcdef"
STEP_COST_USD = 0.0035  # of one scripted reply, at the price of gpt-4o
STARTED_KINDS = ["started-1", "started-2"]
ATTACHED_KINDS = ["attached-1", "attached-2"]

_TOOLS_DIRECTORY = Path(__file__).parents[2] / ".tools"
_DISABLED_FEATURES = (
    *("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "FREE_MODELS"),
    *("PROJECT_CONFIG", "CLAUDE_CODE"),
)


def find_opencode_executable(major_version):
    path = _TOOLS_DIRECTORY / f"opencode-{major_version}/node_modules/.bin/opencode"
    if not path.exists():
        pytest.skip("run scripts/tools/opencode")
    return path


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_process_ids(marker):
    """Return the ids of the processes whose command line or environment contains `marker`."""
    process_ids = []
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            content = (directory / "cmdline").read_bytes() + (directory / "environ").read_bytes()
            if str(marker).encode() in content:
                process_ids.append(int(directory.name))
    return process_ids


@dataclass
class AttachedServer:
    url: str

    def send_request(self, method, path, directory=None, **body):
        """Send a request as another client of the server."""
        response = httpx2.request(
            method,
            self.url + path,
            json=body or None,
            auth=("opencode", PASSWORD),
            headers={"x-opencode-directory": str(directory)} if directory else {},
            timeout=60,
            trust_env=False,
        )
        response.raise_for_status()
        return response.json() if response.content else None


@contextmanager
def run_opencode_server(executable, home, model_url, **config):
    """Run `opencode serve` as a user would, with the scripted model as `test/scripted`."""
    scripted_model = {
        "tool_call": True,
        "cost": {"input": 2.5, "output": 10},
        "modalities": {"input": ["text", "image"], "output": ["text"]},
        "limit": {"context": 1_000_000, "output": 8000},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": model_url, "apiKey": "unused"},
        "models": {"scripted": scripted_model, "gpt-4o-mini": {}, "nameless": {}},
    }
    config |= {"model": "test/scripted", "provider": {"test": provider}}
    config |= {"snapshot": False, "lsp": False, "formatter": False, "share": "disabled"}
    env = {f"OPENCODE_DISABLE_{feature}": "1" for feature in _DISABLED_FEATURES}
    env |= {"PATH": os.environ["PATH"], "HOME": str(home), "npm_config_offline": "true"}
    env |= {"OPENCODE_SERVER_PASSWORD": PASSWORD, "OPENCODE_CONFIG_CONTENT": json.dumps(config)}
    command = [executable, "serve", "--hostname", "127.0.0.1", "--port", str(find_free_port())]
    home.mkdir(parents=True, exist_ok=True)
    with subprocess.Popen(
        command, cwd=home, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            ready_line = next(line for line in process.stdout if "listening on" in line)
            yield AttachedServer(re.search(r"http://[\d.:]+", ready_line)[0])
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class _SharedBackend:
    """Lets successive agents use one started server, because 1.x takes seconds to start."""

    def __init__(self, backend):
        self._backend = backend
        self._is_bound = False

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def bind_agent(self, settings, mcp):
        if not self._is_bound:
            self._backend.bind_agent(settings, mcp)
            self._is_bound = True
        self._backend.mcp = mcp

    async def aclose(self):
        pass


@dataclass
class BackendHarness:
    """Creates agents on one back end, and scripts the model with that back end's tool names."""

    kind: str
    model: ModelServer
    settings: Settings
    server: AttachedServer | None = None
    shared_backend: _SharedBackend | None = field(default=None, repr=False)

    @property
    def major_version(self):
        """OpenCode's major version, or 0 for the built-in back end."""
        return 0 if self.kind == "builtin" else int(self.kind[-1])

    def qualify_model_name(self, model):
        return f"{'test' if self.server else 'openai'}/{model}"

    def create_backend(self, **options):
        if self.server:
            return OpenCode(**{"url": self.server.url, "api_key": PASSWORD} | options)
        if self.major_version:
            return OpenCode(command=find_opencode_executable(self.major_version), **options)
        return None

    def create_agent(self, model=None, **options):
        if "backend" not in options:
            options["backend"] = self.shared_backend or self.create_backend()
        return Agent(model, **{"settings": self.settings} | options)

    def build_environment(self):
        """Return the variables with which `OpenCode()` in another process uses this setup."""
        env = {"PATCHLOOP_HOME": str(self.settings.home), "PATCHLOOP_MODEL": self.settings.model}
        env |= {"OPENAI_BASE_URL": self.model.base_url, "OPENAI_API_KEY": MODEL_KEY}
        if self.server:
            env |= {"OPENCODE_BASE_URL": self.server.url, "OPENCODE_API_KEY": PASSWORD}
        elif self.major_version:
            bin_directory = find_opencode_executable(self.major_version).parent
            env["PATH"] = f"{bin_directory}{os.pathsep}{os.environ['PATH']}"
        return {**os.environ, **env}

    def build_bash_call(self, command, **arguments):
        name = "shell" if self.major_version == 2 else "bash"
        return ToolCall(name, {"command": command, **arguments})

    def build_read_call(self, path):
        return ToolCall("read", self._build_path_argument(path))

    def build_search_call(self, pattern, **arguments):
        name = "grep" if self.major_version else "search"
        return ToolCall(name, {"pattern": pattern, **arguments})

    def build_write_call(self, path, content):
        return ToolCall("write", {**self._build_path_argument(path), "content": content})

    def build_edit_call(self, path, old, new):
        old_key, new_key = ("oldString", "newString") if self.major_version else ("old", "new")
        return ToolCall("edit", {**self._build_path_argument(path), old_key: old, new_key: new})

    def build_function_call(self, name, **arguments):
        return ToolCall(f"patchloop_{name}" if self.major_version else name, arguments)

    def build_subagent_call(self, prompt="Look into it"):
        name, key = ("subagent", "agent") if self.major_version == 2 else ("task", "subagent_type")
        return ToolCall(name, {"description": "Help", "prompt": prompt, key: "general"})

    def script_replies(self, *replies):
        """Queue `replies`. A tool call, or a list of them, stands for a reply with them."""
        for reply in replies:
            calls = [reply] if isinstance(reply, ToolCall) else reply
            self.model.add(Reply(tool_calls=calls) if isinstance(calls, list) else reply)

    def get_request_text(self, index=-1):
        """Return all messages of one model request, as JSON."""
        return json.dumps(self.model.requests[index].messages, ensure_ascii=False)

    def _build_path_argument(self, path):
        return {"filePath" if self.major_version == 1 else "path": str(path)}


@asynccontextmanager
async def open_harness(kind, home, **server_config):
    with ModelServer() as model:
        settings = Settings(
            model="openai/gpt-4o",
            openai_base_url=model.base_url,
            openai_api_key=MODEL_KEY,
            home=home / "patchloop",
            llm_retry_base_delay=0.01,
        )
        harness = BackendHarness(kind, model, settings)
        if kind in ATTACHED_KINDS:
            executable = find_opencode_executable(harness.major_version)
            with run_opencode_server(executable, home, model.base_url, **server_config) as server:
                harness.server = server
                yield harness
        elif kind in STARTED_KINDS:
            backend = harness.create_backend()
            harness.shared_backend = _SharedBackend(backend)
            try:
                yield harness
            finally:
                await backend.aclose()
        else:
            yield harness


def create_harness_fixtures(kinds, **server_config):
    """Return the fixtures `anyio_backend`, `shared_harness` (one per kind) and `harness`."""

    @pytest.fixture(scope="module")
    def anyio_backend():
        return "asyncio"

    @pytest.fixture(scope="module", params=kinds)
    async def shared_harness(request, tmp_path_factory, anyio_backend):
        home = tmp_path_factory.mktemp("harness")
        async with open_harness(request.param, home, **server_config) as harness:
            yield harness

    @pytest.fixture
    def harness(shared_harness):
        shared_harness.model.reset()
        shared_harness.model.default = None
        return shared_harness

    return anyio_backend, shared_harness, harness
