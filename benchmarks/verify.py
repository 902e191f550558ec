"""Time `patchloop verify` beside one plain run of the same suite, with warm caches.

With no arguments it makes a pytest project and a Go module whose tests sleep, so that the ratio
depends on the number of test runs and not on the CPU load. For a real commit:

    python benchmarks/verify.py PATH_TO_CLONE COMMIT 'go test -count=1 ./...'

The plain run is in the sandbox too, with the same dependencies and a build cache of its own.
"""

import asyncio
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from patchloop.proof import Prover
from patchloop.settings import Settings
from patchloop.workspace.repository import Repository, clone_repository

ROUND_COUNT = 3
GROUP_COUNT, TESTS_PER_GROUP, TEST_SECONDS = 10, 20, 0.1


def run_git(repo, *args):
    identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.invalid"]
    subprocess.run(["git", *identity, *args], cwd=repo, check=True, capture_output=True)


def commit_files(repo, files):
    for name, text in files.items():
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / name).write_text(text)
    run_git(repo, "init", "-q")
    run_git(repo, "add", "-A")
    run_git(repo, "commit", "-qm", "Change")


def create_python_project(repo):
    tests = "import time\nfrom calc import add\n"
    tests += "".join(
        f"def test_{n}(): time.sleep({TEST_SECONDS})\n" for n in range(TESTS_PER_GROUP)
    )
    files = {f"test_{n}.py": tests for n in range(GROUP_COUNT)}
    commit_files(repo, {**files, "calc.py": "def add(a, b): return a - b\n"})
    new_test = f"def test_add():\n    time.sleep({TEST_SECONDS})\n    assert add(1, 2) == 3\n"
    commit_files(repo, {"calc.py": "def add(a, b): return a + b\n", "test_0.py": tests + new_test})
    return "python -m pytest -q"


def create_go_module(repo):
    sleep = f"time.Sleep({int(TEST_SECONDS * 1000)} * time.Millisecond)"
    tests = 'package p\nimport ("testing"; "time")\n'
    tests += "".join(f"func Test{n}(*testing.T) {{ {sleep} }}\n" for n in range(TESTS_PER_GROUP))
    source = "package p\nfunc Add(a, b int) int { return a - b }\n"
    files = {
        f"p{n}/{name}": text
        for n in range(GROUP_COUNT)
        for name, text in [("p_test.go", tests), ("p.go", source)]
    }
    commit_files(repo, {**files, "go.mod": "module example.test/m\ngo 1.20\n"})
    new_test = f"func TestAdd(t *testing.T) {{ {sleep}; if Add(1, 2) != 3 {{ t.Fail() }} }}\n"
    commit_files(repo, {"p0/p.go": source.replace("-", "+"), "p0/p_test.go": tests + new_test})
    return "go test -count=1 ./..."


async def time_rounds(repo, test_command, round_count):
    """Return (suite seconds, `verify` seconds, `verify` output) per round. Round 0 is cold."""
    verify = [sys.executable, "-m", "patchloop", "verify", "--base=HEAD^", "--head=HEAD", "--json"]
    env = os.environ | {"PATCHLOOP_HOME": str(repo.with_name("home"))}
    settings = replace(Settings.load(), home=Path(f"{repo}-home"))
    repository, rounds = Repository(str(repo)), []
    tree = await clone_repository(repository, Path(f"{repo}-plain"), settings)
    async with Prover(tree, repository, settings) as prover:
        sandbox = await prover.sandbox_for(tree)
        for _ in range(round_count + 1):
            suite = await sandbox.run_command(test_command, timeout=3600)
            start_time = time.perf_counter()
            process = subprocess.run(verify, cwd=repo, env=env, capture_output=True, text=True)
            rounds.append((suite.seconds, time.perf_counter() - start_time, process.stdout))
    return rounds


def measure_repository(label, repo, test_command, round_count=ROUND_COUNT):
    """Print the timings, and return the verdict and the seconds of `verify` and of the suite."""
    rounds = asyncio.run(time_rounds(repo, test_command, round_count))
    suite_seconds, verify_seconds = (
        statistics.median(row[column] for row in rounds[1:]) for column in (0, 1)
    )
    cold_seconds, output = rounds[0][1], rounds[-1][2]
    verdict = json.loads(output)["verdict"]
    print(
        f"{label}: {verdict}; one run of the suite {suite_seconds:.1f} s, "
        f"verify {verify_seconds:.1f} s ({cold_seconds:.1f} s cold): "
        f"{verify_seconds / suite_seconds:.2f} runs"
    )
    return verdict, verify_seconds, suite_seconds


def main():
    with tempfile.TemporaryDirectory() as directory:
        if sys.argv[1:]:
            origin, revision, test_command = sys.argv[1:]
            run_git(directory, "clone", "-q", str(Path(origin).resolve()), "repo")
            run_git(f"{directory}/repo", "checkout", "-q", revision)
            measure_repository(revision, Path(directory, "repo"), test_command)
            return
        factories = {"pytest": create_python_project}
        if shutil.which("go"):
            factories["go"] = create_go_module
        for runner, create_project in factories.items():
            repo = Path(directory, runner)
            measure_repository(runner, repo, create_project(repo))


if __name__ == "__main__":
    main()
