"""Measure patchloop beside its peers, and print one table of figures and targets.

The table goes to standard output and each benchmark's details to standard error. Exits 1 if a
target is missed or a benchmark fails. docs/benchmarks.md describes the groups of rows.
"""

import argparse
import asyncio
import json
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

import uvloop

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import annotations, false_claims, locate, mcp_call, sdk, small_bugs, verify, workers
from benchmarks.peers import ROOT, PeerInstaller
from benchmarks.rows import TABLE_HEADER, Row, Target, UnmeasuredRow
from benchmarks.sdk import BUILTIN, MINI
from tests.support.postgres import PostgresServer
from tests.support.repos import make_repo, run_git

ZERO = Target("=", 0)
HALF_OF_PEER = Target("≤", 0.5, relative_to_peer=True)
IMPERCEPTIBLE_MS = Target("≤", 100)  # for overheads, where the ratio to the peer does not matter
ANNOTATION_COUNT = 100_000


def measure_false_claims(args, peers, directory):
    count, peer_count = (
        false_claims.measure_false_claims(agent, peers, directory) for agent in small_bugs.AGENTS
    )
    label = f"Success claimed for a bad patch: {', '.join(false_claims.BAD_PATCHES)}"
    yield Row(label, f"of {len(false_claims.BAD_PATCHES)}", count, ZERO, MINI, peer_count)


def measure_small_bugs(args, peers, directory):
    if not (args.base_url and args.model):
        reason = "not run: give --base-url and --model"
        yield UnmeasuredRow("Small bugs fixed by a real model", reason)
        return
    cases = small_bugs.load_cases(small_bugs.CASES_DIRECTORY)
    config = small_bugs.AttemptConfig(args.base_url, args.model, peers)
    outcomes = small_bugs.compare_agents(small_bugs.AGENTS, cases, config).values()
    unit = f"of {len(cases)}"
    count, peer_count = map(small_bugs.count_fixed, outcomes)
    yield Row(f"Small bugs fixed by {args.model}", unit, count, Target("≥", 4), MINI, peer_count)
    count, peer_count = map(small_bugs.count_false_claims, outcomes)
    yield Row("Success claimed for one that is not fixed", unit, count, ZERO, MINI, peer_count)


def run_sdk_benchmark(name, peer, args, peers):
    """Run one benchmark of sdk.py. Return a function that builds a row from one of its columns."""
    medians = sdk.compare_agents(name, [peer, BUILTIN], peers, args.rounds)

    def build_row(label, unit, column, target):
        return Row(label, unit, medians[BUILTIN][column], target, peer, medians[peer][column])

    return build_row


def measure_steps(args, peers, directory):
    build_row = run_sdk_benchmark("steps", MINI, args, peers)
    below_peer = Target("<", 1, relative_to_peer=True)
    yield build_row(f"Sent over {sdk.READ_COUNT} reads of 100 lines", "MB", "MB sent", HALF_OF_PEER)
    yield build_row("Billed with caching", "MB", "MB billed with caching", below_peer)
    yield build_row("Own time for a step", "ms", "ms a step", IMPERCEPTIBLE_MS)


def measure_one_line_fix(args, peers, directory):
    build_row = run_sdk_benchmark("fix", MINI, args, peers)
    time_target = Target("≤", 0.6, relative_to_peer=True)
    yield build_row("A one-line fix, wall time", "s", "wall s", time_target)
    yield build_row("A one-line fix, peak memory", "MiB", "peak MiB", HALF_OF_PEER)


def measure_memory(args, peers, directory):
    install_tool("opencode")
    peer = "patchloop on OpenCode 2"
    medians = sdk.compare_agents("memory", [peer, BUILTIN], peers, 1)
    mib, peer_mib = medians[BUILTIN]["MiB in all"], medians[peer]["MiB of OpenCode alone"]
    target = Target("≤", 1 / 3, relative_to_peer=True)
    yield Row(f"{sdk.CONVERSATION_COUNT} conversations", "MiB", mib, target, "OpenCode 2", peer_mib)


def measure_installation(args, peers, directory):
    build_row = run_sdk_benchmark("help", MINI, args, peers)
    yield build_row("`--help`", "s", "wall s", HALF_OF_PEER)
    build_row = run_sdk_benchmark("size", "aider", args, peers)
    yield build_row("Installed size", "MB", "MB", HALF_OF_PEER)


def measure_locate_accuracy(args, peers, directory):
    if not (args.issues and args.mirrors):
        yield UnmeasuredRow("`locate`, scores", "not run: give --issues and --mirrors")
        return
    issues = list(map(json.loads, args.issues.read_bytes().splitlines()))[:: args.every]
    hits = locate.measure_accuracy(issues, args.mirrors, directory, rag=False)
    for group, cutoff, min_percent in [("Python", 1, 60), ("Python", 5, 86), ("others", 5, 72)]:
        if issue_count := len(hits[group, "locate"]):
            percent, peer_percent = (
                100 * mean(row[locate.CUTOFFS.index(cutoff)] for row in hits[group, method])
                for method in ("locate", "BM25")
            )
            label = f"`locate`, {group} ({issue_count} issues): all files in the top {cutoff}"
            yield Row(label, "%", percent, Target("≥", min_percent), "BM25", peer_percent)


def measure_locate_speed(args, peers, directory):
    if not args.django:
        yield UnmeasuredRow("`locate` on Django", "not run: give --django")
        return
    durations = locate.measure_speed(
        args.django, locate.list_longest_messages(args.django), directory
    )
    copy = make_repo(directory / "django", small_bugs.read_files(args.django))  # aider writes to it
    peer_durations = time_aider_repository_map(copy, peers.install_venv("aider"))
    targets = {"first": Target("≤", 3), "later": Target("≤", 0.3)}
    for call, seconds, peer_seconds in zip(targets, durations, peer_durations, strict=True):
        label = f"`locate` on Django, {call} call"
        yield Row(label, "s", seconds, targets[call], "aider's repository map", peer_seconds)


def time_aider_repository_map(repo, venv):
    """Yield the seconds of aider's first and second call. The sandbox blocks its price download."""
    # Otherwise aider sets the identity itself, and fails because `.git` is read-only.
    run_git(repo, "config", "user.name", "Bench")
    run_git(repo, "config", "user.email", "bench@example.invalid")
    sandbox = small_bugs.create_sandbox(repo)
    env = {**sandbox.env, "OPENAI_API_KEY": "none", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    sandbox = replace(sandbox, env=env, readable=(*sandbox.readable, venv))
    flags = "--show-repo-map --model gpt-4 --no-check-update --no-analytics --no-gitignore"
    command = [str(venv / "bin/aider"), *flags.split()]
    for _ in range(2):
        process = asyncio.run(sandbox.run_command(command, timeout=1800))
        assert process.ok and "⋮" in process.output, process.output
        yield process.seconds


def measure_verify(args, peers, directory):
    target = Target("≤", 1.3, relative_to_peer=True)
    factories = {"pytest": verify.create_python_project, "Go": verify.create_go_module}
    for runner, create_project in factories.items():
        repo = directory / runner
        verdict, seconds, suite_seconds = verify.measure_repository(
            runner, repo, create_project(repo), round_count=1
        )
        assert verdict == "proven", verdict
        label = f"`verify`, {runner} tests that sleep"
        yield Row(label, "s", seconds, target, "one run of the suite", suite_seconds)


def measure_mcp_calls(args, peers, directory):
    mcp_call.install_peer(peers)
    peer = "pydantic-ai"
    for case, overhead_ms in asyncio.run(
        mcp_call.compare_clients("stdio", mcp_call.STDIO_SERVER)
    ).items():
        label = f"CPU added to an MCP call, {case}"
        yield Row(label, "ms", overhead_ms["patchloop"], IMPERCEPTIBLE_MS, peer, overhead_ms[peer])


def measure_annotations(args, peers, directory):
    program = peers.install_agentation()
    with annotations.run_patchloop_server() as server:
        values = uvloop.run(annotations.measure_server(server, ANNOTATION_COUNT))
    with annotations.run_agentation_server(program) as server:
        peer_values = uvloop.run(annotations.measure_server(server, ANNOTATION_COUNT))
    for key, target in {
        "CPU per create at 32 connections, ms": IMPERCEPTIBLE_MS,
        "An event to 200 listeners, ms": IMPERCEPTIBLE_MS,
        f"List {ANNOTATION_COUNT:,} pending notes, s": Target("≤", 0.5),
        "Peak memory, MiB": Target("≤", 200),
        "Note to agent over MCP, ms": IMPERCEPTIBLE_MS,
    }.items():
        label, unit = f"Annotations: {key}".rsplit(", ", 1)
        yield Row(label, unit, values[key], target, "agentation-mcp", peer_values[key])


def measure_takeover(args, peers, directory):
    install_tool("postgres")
    with PostgresServer() as postgres:
        durations, repeated_calls, pull_request_count = workers.measure_takeover(postgres, seed=1)
    kill_count = len(durations)
    yield Row(f"Takeover, the longest of {kill_count} kills", "s", max(durations), Target("≤", 10))
    yield Row("Calls repeated, but for those in flight", "", len(repeated_calls) - kill_count, ZERO)
    yield Row("Pull requests of that run", "", pull_request_count, Target("=", 1))


def install_tool(name):
    subprocess.run([ROOT / "scripts/tools" / name], cwd=ROOT, stdout=sys.stderr, check=True)


GROUPS = {
    "claims": measure_false_claims,
    "bugs": measure_small_bugs,
    "steps": measure_steps,
    "fix": measure_one_line_fix,
    "memory": measure_memory,
    "install": measure_installation,
    "locate": measure_locate_accuracy,
    "django": measure_locate_speed,
    "verify": measure_verify,
    "mcp": measure_mcp_calls,
    "annotations": measure_annotations,
    "takeover": measure_takeover,
}


def run_group(name, args, peers):
    """Yield the group's rows. An exception becomes a failed row, so that other groups still run."""
    print(f"\n## {name}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
        try:
            yield from GROUPS[name](args, peers, Path(directory))
        except Exception as error:
            traceback.print_exc()
            yield UnmeasuredRow(name, f"**failed**: {type(error).__name__}", ok=False)


def parse_existing_path(text):
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_option = parser.add_argument
    add_path_option = partial(add_option, type=parse_existing_path, metavar="DIR")
    add_option("--only", nargs="+", choices=GROUPS, metavar="GROUP", help=", ".join(GROUPS))
    add_option("--keep", type=Path, metavar="DIR", help="install the peers here, and reuse them")
    add_option("--rounds", type=int, default=5, help="for steps, fix and install")
    add_option("--base-url", help="for bugs: the URL of an OpenAI-compatible server")
    add_option("--model", help="for bugs: the model's name on that server")
    add_path_option("--issues", metavar="FILE", help="for locate: see docs/locate.md")
    add_path_option("--mirrors", help="for locate: the issues' repositories")
    add_option("--every", type=int, default=1, metavar="N", help="for locate: use every Nth issue")
    add_path_option("--django", help="a clone of Django")
    args = parser.parse_args()
    if min(args.rounds, args.every) < 1:
        parser.error("--rounds and --every must be at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that child processes are stopped
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        peers = PeerInstaller((args.keep or Path(temporary_directory)).resolve())
        try:
            for name in args.only or GROUPS:
                rows += list(run_group(name, args, peers))
        finally:  # print the completed rows after Ctrl-C too
            print("", TABLE_HEADER, *rows, sep="\n")
    sys.exit(not all(row.ok for row in rows))


if __name__ == "__main__":
    main()
