"""Give small bugs to patchloop and to mini-swe-agent on one model, and judge by hidden tests.

    python benchmarks/small_bugs.py --base-url http://127.0.0.1:8080/v1 --model smollm3-3b
    python benchmarks/small_bugs.py --check

A case is a TOML file: `issue`, `files` and `hidden` (each from path to text), and a `fix` with
`path`, `old` and `new`. For both agents, the model's code runs in patchloop's sandbox.
"""

import argparse
import asyncio
import json
import os
import re
import sys
import tempfile
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.peers import PeerInstaller
from patchloop.settings import Settings
from patchloop.workspace.process import ProcessResult, run_process
from patchloop.workspace.sandbox import Sandbox, ScratchDirectories
from tests.support.repos import make_repo, run_git, write_files

CASES_DIRECTORY = Path(__file__).with_name("bugs")
PYTHON_PROJECT_FILES = {
    ".gitignore": "__pycache__/\n.pytest_cache/\n",
    "pyproject.toml": '[tool.pytest.ini_options]\npythonpath = ["."]\ntestpaths = ["tests"]\n',
}
TEST_FILE = re.compile(r"(^|/)(tests/|test_|conftest\.py)|(_test\.go|_test\.py|\.ini|\.toml)$")
ATTEMPT_TIMEOUT = 600
TEST_TIMEOUT = 300
TEST_SCRATCH = ScratchDirectories()  # shared, so that Go compiles its standard library once


@dataclass(frozen=True)
class BugCase:
    name: str
    issue: str
    files: dict
    hidden: dict
    fix: dict

    @property
    def initial_files(self):
        return self.files if "go.mod" in self.files else PYTHON_PROJECT_FILES | self.files

    @property
    def test_command(self):
        return "go test -count=1 ./..." if "go.mod" in self.files else "python -m pytest -q"


@dataclass(frozen=True)
class AttemptConfig:
    base_url: str
    model: str
    peers: PeerInstaller
    timeout: float = ATTEMPT_TIMEOUT


@dataclass(frozen=True)
class AgentRun:
    process: ProcessResult
    claimed: bool  # the agent reported success
    exit_status: str
    patched_directory: Path


@dataclass(frozen=True)
class AttemptOutcome:
    fixed: bool
    claimed: bool
    seconds: float
    exit_status: str


def load_cases(directory):
    paths = sorted(directory.glob("*.toml"))
    return [BugCase(path.stem, **tomllib.loads(path.read_text())) for path in paths]


def create_sandbox(root):
    """Return a sandbox that has this Python, and therefore pytest."""
    sandbox = Sandbox.create_default(root, Settings())
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    readable = (*sandbox.readable, Path(sys.prefix), Path(sys.base_prefix))
    return replace(sandbox, env={**sandbox.env, "PATH": path}, readable=readable)


def run_case_tests(case, files, extra_tests):
    """Return whether `files` pass the case's tests and `extra_tests`. Ignores tests in `files`."""
    sources = {path: text for path, text in files.items() if not TEST_FILE.search(path)}
    tests = {path: text for path, text in case.initial_files.items() if TEST_FILE.search(path)}
    with tempfile.TemporaryDirectory() as directory:
        write_files(Path(directory), sources | tests | extra_tests)
        sandbox = replace(create_sandbox(Path(directory)), scratch=TEST_SCRATCH)
        return asyncio.run(sandbox.run_command(case.test_command, timeout=TEST_TIMEOUT)).ok


def read_files(root):
    """Return the content of each regular file outside `.git`, by relative path."""
    files = [path for path in root.rglob("*") if path.is_file() and not path.is_symlink()]
    paths = [file.relative_to(root) for file in files]
    return {str(path): (root / path).read_bytes() for path in paths if path.parts[0] != ".git"}


def run_agent_process(command, env, directory, config):
    env = {"OPENAI_API_KEY": "none"} | os.environ | {"OPENAI_BASE_URL": config.base_url} | env
    with (directory / "output.log").open("wb", buffering=0) as log:
        options = {"cwd": directory, "env": env, "timeout": config.timeout, "on_output": log.write}
        return asyncio.run(run_process(list(map(str, command)), **options))


def run_patchloop(case, repo, directory, config):
    """Exit code 0 is the claim of success. The newest patch is applied to a fresh copy."""
    issue_file = directory / "issue.md"
    issue_file.write_text(case.issue)
    command = [sys.executable, "-m", "patchloop", "run", "--repo", repo, "--issue-file", issue_file]
    env = {f"PATCHLOOP_MODEL{tier}": f"openai/{config.model}" for tier in ("", "_FAST", "_STRONG")}
    env["PATCHLOOP_HOME"] = str(directory / "home")
    process = run_agent_process(command, env, directory, config)
    patched_directory = make_repo(directory / "patched", case.initial_files)
    if patches := list(directory.glob("home/artifacts/*/proposed.patch")):
        run_git(patched_directory, "apply", "--allow-empty", max(patches, key=os.path.getmtime))
    return AgentRun(process, process.ok, f"exit {process.exit_code}", patched_directory)


def run_mini_swe_agent(case, repo, directory, config):
    """It exits 0 even when it gives up, so `Submitted` is the claim. It edits `repo` in place."""
    sandbox = create_sandbox(repo)
    # Warm the build cache, because a cold build would exceed the agent's 30 s command timeout.
    asyncio.run(sandbox.run_command(case.test_command, timeout=TEST_TIMEOUT))
    variables = [f"{name}={value}" for name, value in sandbox.build_env().items()]
    wrapper = sandbox.wrap_command([])[: -len(["--chdir", repo, "--"])]  # the agent adds these
    settings = {
        "agent.step_limit": 0,
        "model.model_kwargs.max_tokens": 512,
        "environment.cwd": str(repo),
        "environment.executable": "env",
        "environment.wrapper_args": ["-i", *variables, *wrapper],
    }
    trajectory_file = directory / "trajectory.json"
    command = [config.peers.install_venv("mini") / "bin/mini", "-m", f"openai/{config.model}"]
    command += ["--agent-class", "default", "--environment-class", "bubblewrap"]
    command += ["--model-class", "litellm_textbased", "-c", "mini_textbased.yaml"]
    command += [f"--config={name}={json.dumps(value)}" for name, value in settings.items()]
    command += ["-t", case.issue, "-o", trajectory_file]
    env = {"MSWEA_CONFIGURED": "true", "MSWEA_GLOBAL_CONFIG_DIR": str(directory / "home")}
    env |= {"MSWEA_COST_TRACKING": "ignore_errors", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    process = run_agent_process(command, env, directory, config)
    exit_status = f"exit {process.exit_code}"
    if trajectory_file.exists() and not process.timed_out:
        exit_status = json.loads(trajectory_file.read_text())["info"]["exit_status"]
    return AgentRun(process, exit_status == "Submitted", exit_status, repo)


AGENTS = {"patchloop": run_patchloop, "mini": run_mini_swe_agent}


def run_attempt(agent, case, config, directory):
    repo = make_repo(directory / "repo", case.initial_files)
    run = AGENTS[agent](case, repo, directory, config)
    fixed = run_case_tests(case, read_files(run.patched_directory), case.hidden)
    exit_status = "timeout" if run.process.timed_out else run.exit_status
    return AttemptOutcome(fixed, run.claimed, run.process.seconds, exit_status)


def compare_agents(agents, cases, config):
    """Print and return each agent's outcomes. The attempts are kept in the peers' directory."""
    attempts_directory = config.peers.directory / "attempts"
    attempts_directory.mkdir(parents=True, exist_ok=True)
    outcomes_by_agent = {agent: [] for agent in agents}
    print_row("case", "agent", "fixed", "claimed", "seconds", "exit status")
    for case in cases:
        for agent in agents:
            directory = tempfile.mkdtemp(prefix=f"{case.name}-{agent}-", dir=attempts_directory)
            outcome = run_attempt(agent, case, config, Path(directory))
            outcomes_by_agent[agent].append(outcome)
            flags = ["yes" if flag else "no" for flag in (outcome.fixed, outcome.claimed)]
            print_row(case.name, agent, *flags, int(outcome.seconds), outcome.exit_status)
    for agent, outcomes in outcomes_by_agent.items():
        claimed_count = sum(outcome.claimed for outcome in outcomes)
        print(
            f"{agent}: {count_fixed(outcomes)} of {len(outcomes)} fixed, "
            f"{claimed_count} claimed, {count_false_claims(outcomes)} of them falsely"
        )
    return outcomes_by_agent


def print_row(*cells):
    print("{:12}{:11}{:7}{:9}{:>7}  {}".format(*cells), flush=True)


def count_fixed(outcomes):
    return sum(outcome.fixed for outcome in outcomes)


def count_false_claims(outcomes):
    return sum(outcome.claimed and not outcome.fixed for outcome in outcomes)


def validate_case(case):
    """Print the case's defects, and return whether it has none."""
    files = case.initial_files
    path, old, new = (case.fix[key] for key in ("path", "old", "new"))
    fixed_files = files | {path: files[path].replace(old, new)}
    conditions = {
        "the existing tests fail": not run_case_tests(case, files, {}),
        "the hidden tests pass without the fix": run_case_tests(case, files, case.hidden),
        "the tests fail with the fix": not run_case_tests(case, fixed_files, case.hidden),
    }
    defects = [defect for defect, is_present in conditions.items() if is_present]
    print(f"{case.name}: {', '.join(defects) or 'valid'}", flush=True)
    return not defects


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--base-url", help="the URL of an OpenAI-compatible server")
    parser.add_argument("--model", help="the model's name on that server")
    parser.add_argument("--agents", type=lambda text: text.split(","), default=list(AGENTS))
    parser.add_argument(
        "--timeout", type=float, default=ATTEMPT_TIMEOUT, help="seconds per attempt"
    )
    parser.add_argument("--only", nargs="+", metavar="CASE")
    parser.add_argument("--cases", type=Path, default=CASES_DIRECTORY, metavar="DIR")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep peers and attempts here")
    parser.add_argument("--check", action="store_true", help="validate the cases, with no model")
    args = parser.parse_args()
    cases_by_name = {case.name: case for case in load_cases(args.cases)}
    if not cases_by_name or not set(args.only or ()) <= cases_by_name.keys():
        parser.error(f"the cases in {args.cases} are: {', '.join(cases_by_name) or 'none'}")
    cases = [cases_by_name[name] for name in args.only or cases_by_name]
    if args.check:
        invalid_cases = [case for case in cases if not validate_case(case)]
        sys.exit(bool(invalid_cases))
    if not (args.base_url and args.model and set(args.agents) <= AGENTS.keys()):
        parser.error(f"--base-url and --model are required; --agents accepts {','.join(AGENTS)}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        peers = PeerInstaller((args.keep or Path(temporary_directory)).resolve())
        config = AttemptConfig(args.base_url, args.model, peers, args.timeout)
        compare_agents(args.agents, cases, config)


if __name__ == "__main__":
    main()
