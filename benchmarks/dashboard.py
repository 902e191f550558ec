"""Measure the dashboard's response times through the real server, for given numbers of runs.

    python benchmarks/dashboard.py [--runs 100 100000] [--postgres]

All runs are from the last 30 days, which is the worst case for the plots. CPU time is read from
/proc, so this needs Linux. With --postgres it excludes the database server's CPU time.
"""

import argparse
import os
import statistics
import sys
import tempfile
import uuid
from contextlib import closing, nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.old_runs import add_old_runs
from patchloop.runs import RunRequest
from patchloop.runs.database import RunDatabase, artifacts, write_blob
from patchloop.runs.store import create_run
from patchloop.settings import Settings
from tests.support.postgres import PostgresServer
from tests.support.server import run_server

REQUEST_COUNT = 10


def populate_database(settings, run_count):
    """Return the id of a run near the last page, and of one whose patch adds 1,000 lines."""
    large_run_id = str(uuid.uuid4())
    lines = Path(argparse.__file__).read_bytes().splitlines(keepends=True)[:1000]
    patch = b"+".join([b"diff --git a/a.py b/a.py\n@@ -0,0 +1,1000 @@\n", *lines])
    with closing(RunDatabase(settings)) as database:
        run_ids = add_old_runs(database, run_count, days=29)
        request = RunRequest(repo="acme/r1", issue=1)
        database.execute_sync(create_run, large_run_id, request, settings, None)
        database.execute_sync(write_blob, artifacts, large_run_id, "proposed.patch", patch)
    return run_ids[60], large_run_id


def read_cpu_ms(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return 1000 * (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_request(server, path):
    """Return the median wall time and the server's mean CPU time, in milliseconds."""
    server.http.get(path).raise_for_status()
    initial_cpu_ms = read_cpu_ms(server)
    durations = [server.http.get(path).elapsed.total_seconds() for _ in range(REQUEST_COUNT)]
    cpu_ms = (read_cpu_ms(server) - initial_cpu_ms) / REQUEST_COUNT
    return 1000 * statistics.median(durations), cpu_ms


def measure_pages(run_count, database_url):
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(home=Path(home), database_url=database_url)
        old_run_id, large_run_id = populate_database(settings, run_count)
        env = os.environ | {"PATCHLOOP_HOME": home, "PATCHLOOP_DATABASE_URL": database_url or ""}
        with run_server(env=env, cwd=home) as server:
            print(f"{run_count:,} runs{'median ms':>30}{'CPU ms':>9}")
            for label, path in {
                "first page, with plots": "/",
                "last page": f"/?before={old_run_id}",
                "a repository and a status": "/?repo=acme/r7&status=failed",
                "a run with 1,000 new lines": f"/runs/{large_run_id}",
                "that page's live update": f"/runs/{large_run_id}?version=queued-0-1",
                "/metrics": "/metrics",
            }.items():
                median_ms, cpu_ms = measure_request(server, path)
                print(f"  {label:<32}{median_ms:>8.0f}{cpu_ms:>9.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[100, 100_000])
    parser.add_argument("--postgres", action="store_true")
    args = parser.parse_args()
    with PostgresServer() if args.postgres else nullcontext() as postgres:
        for run_count in args.runs:
            measure_pages(run_count, postgres and postgres.create_database())


if __name__ == "__main__":
    main()
