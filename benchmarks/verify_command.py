"""Run `patchloop verify` as a user does, for the benchmarks that judge its verdicts."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class VerifyResult:
    exit_code: int
    seconds: float
    report: dict  # the JSON output, or only `error` if the command printed none

    @property
    def verdict(self):
        return self.report.get("verdict") or "error"

    @property
    def violation_kinds(self):
        return sorted({violation["kind"] for violation in self.report.get("violations", [])})

    def __str__(self):
        return f"{self.verdict:9} {self.seconds:5.1f} s  [{', '.join(self.violation_kinds)}]"


def run_git(repo, *args, env=None):
    identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.invalid"]
    command = ["git", *identity, *args]
    process = subprocess.run(command, cwd=repo, env=env, check=True, stdout=subprocess.PIPE)
    return process.stdout.decode(errors="replace").strip()


def run_verify(repo, base, head, options=()):
    command = [sys.executable, "-m", "patchloop", "verify", "--json", f"--repo={repo}"]
    command += [f"--base={base}", f"--head={head}", *options]
    start_time = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    try:
        report = json.loads(process.stdout)
    except json.JSONDecodeError:
        report = {"error": process.stderr}
    return VerifyResult(process.returncode, seconds, report)


def append_record(path, record):
    """Append `record` to the JSON Lines file at `path`, unless `path` is None."""
    if path:
        with path.open("a") as output_file:
            print(json.dumps(record), file=output_file)
