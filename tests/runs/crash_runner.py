"""Usage: crash_runner.py MODE RUN_ARGS…   Execute a run, killing and resuming it repeatedly.

With MODE `checkpoints`, the run is killed just before and just after each journal entry is stored.
With a number N, it is killed at every Nth side effect between entries (a process was started, or a
transaction ended), and after each write request to GitHub. Each kill point fires once, and is
logged to `kills.log`. Each attempt is a fork of this process, so modules are imported only once.
"""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import patchloop.agent.backends.builtin.conversation
import patchloop.cli.foreground
import patchloop.models.client  # noqa: F401
from patchloop.cli import main
from patchloop.github.client import GitHubClient
from patchloop.runs import RunStore
from patchloop.runs.database import RunDatabase, runs
from patchloop.runs.recorder import RunRecorder
from patchloop.settings import Settings

KILL_LOG = Path("kills.log")

mode, *initial_args = sys.argv[1:]
kills_at_checkpoints = mode == "checkpoints"
last_checkpoint, side_effect_counter = "nothing", itertools.count(1)

original_save_entry = RunRecorder.save_entry
original_load_entry = RunRecorder.load_entry
original_execute_sync = RunDatabase.execute_sync
original_send_request = GitHubClient._send_request
original_popen_init = subprocess.Popen.__init__


def kill_once(kill_point):
    if f"{kill_point}\n" not in KILL_LOG.read_text():
        with KILL_LOG.open("a") as file:
            file.write(f"{kill_point}\n")
        os.kill(os.getpid(), signal.SIGKILL)


def record_checkpoint(key):
    global last_checkpoint, side_effect_counter
    last_checkpoint, side_effect_counter = key, itertools.count(1)


def count_side_effect():
    if not kills_at_checkpoints and (count := next(side_effect_counter)) % int(mode) == 0:
        kill_once(f"effect {count} since {last_checkpoint}")


async def save_entry(self, key, entry):
    if kills_at_checkpoints:
        kill_once(f"before {key}")
    await original_save_entry(self, key, entry)
    if kills_at_checkpoints:
        kill_once(f"after {key}")
    record_checkpoint(key)


async def load_entry(self, key):
    if (entry := await original_load_entry(self, key)) is not None:
        record_checkpoint(key)
    return entry


def initialize_popen(self, *args, **options):
    original_popen_init(self, *args, **options)
    count_side_effect()  # the child survives, as it does after a real SIGKILL


def execute_sync(self, *args):
    result = original_execute_sync(self, *args)
    count_side_effect()
    return result


async def send_request(self, method, url, body):
    response = await original_send_request(self, method, url, body)
    if method != "GET" and not kills_at_checkpoints:
        kill_once(f"after {method} {url.path}")
    return response


def install_kill_points():
    RunRecorder.save_entry = save_entry
    RunRecorder.load_entry = load_entry
    RunDatabase.execute_sync = execute_sync
    GitHubClient._send_request = send_request
    subprocess.Popen.__init__ = initialize_popen


def build_next_args():
    """Return the command that a user would run after a kill."""
    with RunStore(Settings.load()) as store:
        query = runs.select()
        run = store.database.execute_sync(lambda connection: connection.execute(query).first())
    if not run:
        return initial_args
    return ["resume" if run.status in ("running", "interrupted") else "show", run.run_id, "--json"]


KILL_LOG.touch()
args = initial_args
while True:
    if (child_pid := os.fork()) == 0:
        install_kill_points()
        main(args)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    if exit_code != -signal.SIGKILL:
        sys.exit(exit_code)
    args = build_next_args()
