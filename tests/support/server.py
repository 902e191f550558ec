"""Run the real `patchloop serve` in a subprocess."""

import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2

from tests.support.polling import wait_until

PAGE_URL = "http://localhost:3000/shop"


def find_free_port():
    """Return a port below the ephemeral range, so that no outgoing connection takes it."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def build_isolated_env(home):
    """For module-scoped fixtures, which start before the per-test environment is set up."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PATCHLOOP_")}
    return env | {"PATCHLOOP_HOME": str(home), "XDG_CONFIG_HOME": str(home)}


def build_annotation_body(**fields):
    return {
        "comment": "Make it green",
        "element": 'button "Buy"',
        "elementPath": "#buy",
        "x": 10.5,
        "y": 200,
        "timestamp": time.time_ns() // 10**6,
        **fields,
    }


@dataclass
class ServerProcess:
    process: subprocess.Popen
    url: str
    http: httpx2.Client
    log_path: Path

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def get_json(self, path):
        return self.http.get(path).raise_for_status().json()

    def post_json(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def create_session(self, url=PAGE_URL, **fields):
        """Return the session's id."""
        return self.post_json("/sessions", url=url, **fields)["id"]

    def create_annotation(self, session_id=None, **fields):
        path = f"/sessions/{session_id or self.create_session()}/annotations"
        return self.post_json(path, **build_annotation_body(**fields))


@contextmanager
def run_server(*args, port=0, program=(sys.executable, "-m", "patchloop"), **popen_options):
    """Yield a `ServerProcess`. On exit, stop it and assert that it logged no traceback."""
    command = [*program, "serve", "--port", str(port), *map(str, args)]
    with tempfile.NamedTemporaryFile() as log_file:
        log_path = Path(log_file.name)
        process = subprocess.Popen(command, stdout=log_file, stderr=log_file, **popen_options)

        def match_startup_line():
            assert process.poll() is None, log_path.read_text()
            return re.search(r"Serving on (\S+) ", log_path.read_text())

        try:
            url = wait_until(match_startup_line)[1]
            with httpx2.Client(base_url=url, timeout=90, trust_env=False) as http:
                yield ServerProcess(process, url, http, log_path)
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
                print(log_path.read_text())
        assert "Traceback" not in log_path.read_text()
