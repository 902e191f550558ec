"""Support for tests of runs: a sample project, a model that fixes it, processes and stored runs."""

import os
import re
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from patchloop.runs import RunRequest
from patchloop.runs.database import artifacts, write_blob
from patchloop.runs.record import encode_json
from patchloop.runs.store import create_run
from patchloop.runs.transitions import append_timeline_entries, update_run
from tests.support.model_server import Reply
from tests.support.polling import wait_until
from tests.support.script import (
    APPROVE_REPLY,
    PLAN_REPLY,
    get_request_role,
    get_tool_results,
    make_tool_reply,
)

# A project whose tests need no installation, for tests of runs rather than of the proof.
# Its source is a shell script, so the proof makes no run for coverage or for a mutant.
SHELL_PROJECT = {
    "calc.sh": "a=$2 b=$3\ncase $1 in\nadd) echo $((a - b)) ;;\ndouble) echo $((2 * a)) ;;\nesac\n",
    ".patchloop.toml": 'test_command = "sh tests/run.sh"\n',
    "tests/run.sh": 'for test in tests/check_*.sh; do sh "$test" || exit; done\n',
    "tests/check_double.sh": 'test "$(sh calc.sh double 2)" = 4\n',
}
SHELL_ADD_TEST = 'test "$(sh calc.sh add 1 2)" = 3\n'
SHELL_FIX_REPLY = make_tool_reply("edit", path="calc.sh", old="a - b", new="a + b")
WRITE_SHELL_TEST = make_tool_reply("write", path="tests/check_add.sh", content=SHELL_ADD_TEST)
# The model calls of a run, each as `role/number of tool results in the request`.
MODEL_STEPS = ["planner/0", "coder/0", "coder/1", "coder/2", "reviewer/0"]
BLOCK_TIMEOUT_SECONDS = 280  # just under pytest's timeout
HTML_INJECTION = "</pre></textarea></title>\"'><i class=injected>{{7*7}}</i>"


class StatelessModel:
    """A `ModelServer.default` whose reply depends only on the request.

    `call_counts` is keyed by task name and step; a task's text contains `task-NAME`. Requests for
    `blocked_step` get no reply until `unblock_requests` is called.
    """

    def __init__(self, fix_reply=SHELL_FIX_REPLY, write_test_reply=WRITE_SHELL_TEST):
        replies = [PLAN_REPLY, fix_reply, write_test_reply, Reply("Fixed."), APPROVE_REPLY]
        self.replies = dict(zip(MODEL_STEPS, replies, strict=True))
        self.call_counts = Counter()
        self.blocked_step = None
        self.blocked_count = 0
        self._unblocked = threading.Event()
        self._lock = threading.Lock()

    def __call__(self, request):
        task_name, step = self.identify_request(request)
        with self._lock:
            self.call_counts[task_name, step] += 1
            is_blocked = step == self.blocked_step and not self._unblocked.is_set()
            self.blocked_count += is_blocked
        if is_blocked:
            self._unblocked.wait(BLOCK_TIMEOUT_SECONDS)
        return self.replies.get(step, Reply("Nothing more to do."))

    @staticmethod
    def identify_request(request):
        match = re.search(r"task-(\w+)", str(request.messages))
        return match and match[1], f"{get_request_role(request)}/{len(get_tool_results(request))}"

    def unblock_requests(self):
        self._unblocked.set()

    @property
    def repeated_steps(self):
        """One item for each request after the first for the same task and step."""
        return sorted(
            step for (_, step), count in self.call_counts.items() for _ in range(count - 1)
        )


class BackgroundProcess:
    """`patchloop ARGS`, with its output redirected to files in `output_directory`."""

    def __init__(self, output_directory, *args, env=(), program=("-m", "patchloop")):
        output_directory.mkdir(parents=True)
        self._stdout_path = output_directory / "stdout"
        self._stderr_path = output_directory / "stderr"
        with self._stdout_path.open("w") as stdout, self._stderr_path.open("w") as stderr:
            self.popen = subprocess.Popen(
                [sys.executable, *program, *map(str, args)],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=os.environ | {name: str(value) for name, value in dict(env).items()},
            )

    @property
    def stdout(self):
        return self._stdout_path.read_text()

    @property
    def stderr(self):
        return self._stderr_path.read_text()

    def wait_for_stderr(self, pattern):
        """Return the match of `pattern`. Fail if the process exits without one."""

        def search_stderr():
            has_exited = self.popen.poll() is not None
            match = re.search(pattern, self.stderr)
            assert match or not has_exited, self.stderr
            return match

        return wait_until(search_stderr)

    def send_signal(self, signal_number):
        self.popen.send_signal(signal_number)

    def wait_for_exit(self):
        exit_code = self.popen.wait(120)
        assert "Traceback" not in self.stderr, self.stderr
        return exit_code

    def kill(self):
        self.popen.kill()
        self.popen.wait()


def insert_run(database, *, repo="acme/calc", files=(), timeline=(), **columns):
    """Store a run without executing it, and return its id. `files` are its artifacts."""
    run_id = str(uuid.uuid4())
    request = RunRequest(repo=repo, text=run_id, budget_usd=5)
    entries = [(time.time(), kind, text) for kind, text in [("stage", "plan"), *timeline]]

    def insert_rows(connection):
        create_run(connection, run_id, request, database.settings, None)
        update_run(connection, run_id, **columns)
        append_timeline_entries(connection, run_id, entries)
        for name, value in dict(files).items():
            content = value if isinstance(value, bytes) else encode_json(value)
            write_blob(connection, artifacts, run_id, name, content)

    database.execute_sync(insert_rows)
    return run_id


def parse_metrics(text):
    """Return Prometheus samples as `{(name, *label_values): value}`."""
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
