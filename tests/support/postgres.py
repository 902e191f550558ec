"""A temporary Postgres server on a free loopback port."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

_DEBIAN_BIN_PATHS = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
PG_CTL = shutil.which("pg_ctl", path=os.pathsep.join([os.environ["PATH"], *_DEBIAN_BIN_PATHS]))


class PostgresServer:
    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="patchloop-postgres-"))
        self._user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root
        if self._user:
            shutil.chown(self.directory, self._user)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self._run_pg_ctl("init", "-o", "--auth=trust --username=tess --encoding=UTF8 --no-sync")
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.directory}"
        self._run_pg_ctl("start", "--log", self.directory / "log", "-o", options)

    def stop(self):
        """Simulate a crash: connections are not shut down cleanly."""
        self._run_pg_ctl("stop", "--mode=immediate")

    def create_database(self):
        """Return the URL of a new, empty database."""
        name, server_url = f"runs_{uuid.uuid4().hex}", f"postgresql://tess@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server_url}/{name}"

    def _run_pg_ctl(self, *args):
        command = [PG_CTL, "--pgdata", self.directory / "data", "--timeout=120", *args]
        process = subprocess.run(command, user=self._user, cwd="/", capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
