"""Measure the SDK's own cost against mini-swe-agent and OpenCode, with a zero-latency model.

    python benchmarks/sdk.py [--rounds 5] [--keep DIR] [steps] [fix] [memory] [help] [size]

patchloop and its peers are installed into fresh environments, which `--keep` saves for the next
run. OpenCode comes from scripts/tools/opencode. CPU and memory are read from /proc.
"""

import argparse
import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
import typing
from contextlib import suppress
from itertools import chain, pairwise, takewhile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.peers import PeerInstaller  # noqa: E402
from tests.support.model_server import ModelServer, Reply, ToolCall  # noqa: E402
from tests.support.repos import CALC, make_repo  # noqa: E402

MINI, BUILTIN = "mini-swe-agent", "patchloop"
OPENCODE_VERSIONS = {"patchloop on OpenCode 1": 1, "patchloop on OpenCode 2": 2}
READ_COUNT, CONVERSATION_COUNT = 80, 30
CACHE_READ_RATE, CACHE_WRITE_RATE = 0.1, 1.25  # relative to uncached input, at Anthropic

PATCHLOOP_PROGRAM = """
import asyncio, sys
from patchloop import Agent

async def main(opencode, *directories):
    backend = None
    if opencode:
        from patchloop import OpenCode
        backend = OpenCode(command=opencode)
    async with Agent("openai/gpt-4o", backend=backend) as agent:
        sessions = [await agent.session(directory) for directory in directories]
        await asyncio.gather(*(session.ask("Do the task") for session in sessions))
        print("finished", flush=True)
        sys.stdin.read()

asyncio.run(main(*sys.argv[1:]))
"""
MINI_PROGRAM = """
import sys, yaml
import litellm.cost_calculator  # mini-swe-agent needs it, and litellm no longer imports it
from concurrent.futures import ThreadPoolExecutor
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

config = yaml.safe_load((package_dir / "config" / "mini.yaml").read_text())
templates = {key: value for key, value in config["agent"].items() if key.endswith("_template")}

def run_task(directory):
    model = LitellmModel(model_name="openai/gpt-4o", **config["model"])
    environment = LocalEnvironment(cwd=directory, **config["environment"])
    agent = DefaultAgent(model, environment, **templates)
    assert agent.run("Do the task")["exit_status"] == "Submitted"
    return agent

with ThreadPoolExecutor(30) as pool:
    agents = list(pool.map(run_task, sys.argv[2:]))
print("finished", flush=True)
sys.stdin.read()
"""


def list_process_tree(pid):
    with suppress(OSError):
        child_lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        children = map(int, " ".join(child_lists).split())
        return [pid, *chain.from_iterable(map(list_process_tree, children))]
    return []


def get_cpu_seconds(pid):
    ticks = 0
    for member_pid in list_process_tree(pid):
        with suppress(OSError):
            fields = Path(f"/proc/{member_pid}/stat").read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def get_memory_mib(pid, field):
    """Return the /proc/PID/status value `field` of each process in the tree."""
    lines = [
        line
        for member_pid in list_process_tree(pid)
        for line in Path(f"/proc/{member_pid}/status").read_text().splitlines()
    ]
    return [int(line.split()[1]) / 1024 for line in lines if line.startswith(field)]


def build_read_call(agent, path, first, last):
    if agent == MINI:
        return ToolCall("bash", {"command": f"sed -n {first},{last}p {path}"})
    if agent == BUILTIN:
        return ToolCall("read", {"path": path, "start": first, "end": last})
    key = "filePath" if OPENCODE_VERSIONS[agent] == 1 else "path"
    return ToolCall("read", {key: path, "offset": first, "limit": last - first + 1})


def build_fix_call(agent):
    if agent == MINI:
        return ToolCall("bash", {"command": "sed -i 's/a - b/a + b/' calc.py"})
    if agent == BUILTIN:
        return ToolCall("edit", {"path": "calc.py", "old": "a - b", "new": "a + b"})
    key = "filePath" if OPENCODE_VERSIONS[agent] == 1 else "path"
    return ToolCall("edit", {key: "calc.py", "oldString": "a - b", "newString": "a + b"})


def run_agent(agent, peers, files, calls, repo_count=1):
    """Have `agent` make `calls` in each repository, and return the resources that it used."""
    python = peers.install_venv("mini" if agent == MINI else "patchloop") / "bin/python"
    submit = ToolCall("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"})
    script = [Reply(tool_calls=[call], chunk_size=1000) for call in calls]
    script.append(Reply(tool_calls=[submit], chunk_size=1000) if agent == MINI else Reply("Done."))
    request_times, cpu_samples = [], []

    def select_reply(request):
        step = sum(message["role"] == "assistant" for message in request.messages)
        if step in (0, len(calls)) and repo_count == 1:
            cpu_samples.append(get_cpu_seconds(child.pid))
        request_times.append(time.perf_counter())
        return script[step]

    with tempfile.TemporaryDirectory() as home, ModelServer(default=select_reply) as model:
        repos = [make_repo(Path(home, f"repo{number}"), files) for number in range(repo_count)]
        env = {"PATH": os.environ["PATH"], "HOME": home, "OPENAI_API_KEY": "unused"}
        env |= {"OPENAI_BASE_URL": model.base_url, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        opencode = (
            ROOT / f".tools/opencode-{OPENCODE_VERSIONS.get(agent)}/node_modules/.bin/opencode"
        )
        code = MINI_PROGRAM if agent == MINI else PATCHLOOP_PROGRAM
        command = [python, "-c", code, opencode if agent in OPENCODE_VERSIONS else "", *repos]
        started = time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=home, env=env, **pipes) as child:
            assert "finished\n" in child.stdout, f"{agent} failed"
            measurements = {
                "cpu": get_cpu_seconds(child.pid),
                "peak": sum(get_memory_mib(child.pid, "VmHWM")),
            }
            measurements["resident"] = get_memory_mib(child.pid, "VmRSS")
        measurements["wall"] = time.perf_counter() - started
        assert child.returncode == 0 and len(model.requests) == len(script) * repo_count
        measurements["files"] = {name: (repos[-1] / name).read_text() for name in files}
        return measurements | {
            "request_times": request_times,
            "cpu_samples": cpu_samples,
            "requests": model.requests,
        }


def compute_billed_bytes(requests):
    """Return the cost in uncached bytes. Messages that repeat the previous prefix are cached."""
    total, previous_parts = 0, []
    for request in requests:
        parts = [json.dumps(part) for part in (request.body.get("tools"), *request.messages)]
        matches = map(str.__eq__, previous_parts, parts, strict=False)
        cached_count = sum(takewhile(bool, matches))
        total += CACHE_READ_RATE * sum(map(len, parts[:cached_count]))
        total += CACHE_WRITE_RATE * sum(map(len, parts[cached_count:]))
        previous_parts = parts
    return total


def measure_steps(agent, peers):
    modules = (argparse, inspect, typing, subprocess)
    source = [line for module in modules for line in inspect.getsource(module).splitlines()]
    lines = [
        line if number % 100 else f"# block {number // 100}."
        for number, line in enumerate(source, 1)
    ]
    calls = [
        build_read_call(agent, "big.py", 100 * index + 1, 100 * index + 100)
        for index in range(READ_COUNT)
    ]
    measurements = run_agent(agent, peers, {"big.py": "\n".join(lines)}, calls)
    requests = measurements["requests"]
    for number, request in enumerate(requests):
        sent = json.dumps(request.messages)
        assert all(f"# block {index}." in sent for index in range(max(number - 9, 1), number + 1))
    step_seconds = [end - start for start, end in pairwise(measurements["request_times"])]
    initial_cpu, final_cpu = measurements["cpu_samples"]
    return {
        "ms a step": 1000 * median(step_seconds),
        "CPU ms a step": 1000 * (final_cpu - initial_cpu) / READ_COUNT,
        "MB sent": sum(int(request.headers["content-length"]) for request in requests) / 1e6,
        "MB billed with caching": compute_billed_bytes(requests) / 1e6,
    }


def measure_one_line_fix(agent, peers):
    measurements = run_agent(
        agent, peers, CALC, [build_read_call(agent, "calc.py", 1, 6), build_fix_call(agent)]
    )
    assert "a + b" in measurements["files"]["calc.py"]
    return {
        "wall s": measurements["wall"],
        "CPU s": measurements["cpu"],
        "peak MiB": measurements["peak"],
    }


def measure_memory(agent, peers):
    measurements = run_agent(
        agent, peers, CALC, [build_read_call(agent, "calc.py", 1, 6)], CONVERSATION_COUNT
    )
    own_mib, *child_mibs = measurements["resident"]
    return {
        "MiB in all": own_mib + sum(child_mibs),
        "MiB of OpenCode alone": max(child_mibs, default=0),
    }


def measure_help(agent, peers):
    name = "mini" if agent == MINI else "patchloop"
    command = [peers.install_venv(name) / "bin" / name, "--help"]
    with tempfile.TemporaryDirectory() as home:
        started, initial_cpu = time.perf_counter(), sum(os.times()[2:4])
        subprocess.run(command, env={"HOME": home}, cwd=home, capture_output=True, check=True)
        return {
            "wall s": time.perf_counter() - started,
            "CPU s": sum(os.times()[2:4]) - initial_cpu,
        }


def measure_installed_size(agent, peers):
    files = (peers.install_venv("mini" if agent == MINI else agent) / "lib").rglob("*")
    return {"MB": sum(file.stat().st_size for file in files if file.is_file()) / 1e6}


BENCHMARKS = {
    "steps": (
        f"{READ_COUNT} reads of 100 lines",
        measure_steps,
        [MINI, BUILTIN, *OPENCODE_VERSIONS],
    ),
    "fix": ("A one-line fix", measure_one_line_fix, [MINI, BUILTIN, *OPENCODE_VERSIONS]),
    "memory": (
        f"{CONVERSATION_COUNT} conversations",
        measure_memory,
        [MINI, BUILTIN, *OPENCODE_VERSIONS],
    ),
    "help": ("--help", measure_help, [MINI, BUILTIN]),
    "size": ("Installed size", measure_installed_size, ["aider", MINI, BUILTIN]),
}


def compare_agents(row, agents, peers, rounds):
    """Print and return each agent's medians, by column."""
    title, measure, _ = BENCHMARKS[row]
    count = 1 if row in ("size", "memory") else rounds
    samples = [{agent: measure(agent, peers) for agent in agents} for _ in range(count)]
    columns, medians = list(samples[0][BUILTIN]), {}
    print(f"\n| {title} | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    for agent in agents:
        values = [median(sample[agent][column] for sample in samples) for column in columns]
        cells = [f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in values]
        print(f"| {agent} | {' | '.join(cells)} |", flush=True)
        medians[agent] = dict(zip(columns, values, strict=True))
    return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a directory for the installed environments")
    parser.add_argument("--no-opencode", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        peers = PeerInstaller((args.keep or Path(temporary_directory)).absolute())
        for row in args.rows or BENCHMARKS:
            agents = [
                agent
                for agent in BENCHMARKS[row][2]
                if not (args.no_opencode and agent in OPENCODE_VERSIONS)
            ]
            compare_agents(row, agents, peers, args.rounds)


if __name__ == "__main__":
    main()
