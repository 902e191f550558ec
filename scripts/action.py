"""The GitHub Action: `patchloop verify` for a pull request, `patchloop run` for a label."""

import asyncio
import json
import os
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

import msgspec

from patchloop.errors import PatchloopError
from patchloop.github import create_ports, parse_event
from patchloop.github.urls import build_hosted_repository
from patchloop.proof import Proof
from patchloop.proof.report import format_annotations, format_text
from patchloop.runs import RunStore
from patchloop.settings import Settings
from patchloop.workspace.repository import clone_repository


async def verify_pull_request(payload: dict, settings: Settings) -> tuple[int, list[str]]:
    """Return the exit code and the annotations.

    It verifies in a new clone, because the job's checkout is shallow and may contain a token.
    """
    pull = payload["pull_request"]
    repository = build_hosted_repository(payload["repository"]["full_name"], settings)
    head_sha = pull["head"]["sha"]
    tree = await clone_repository(
        repository, Path("repo").resolve(), settings, base=head_sha, token=settings.github_token
    )
    exit_code, result = run_patchloop(
        "verify",
        f"--repo={tree.root}",
        f"--base=origin/{pull['base']['ref']}",
        f"--head={head_sha}",
        f"--fail-on={os.environ['INPUT_FAIL_ON']}",
        f"--summary={os.environ['GITHUB_STEP_SUMMARY']}",
    )
    set_outputs(verdict=result.get("verdict"))
    if "verdict" not in result:
        return exit_code, []
    proof = msgspec.convert(result, Proof)
    print(format_text(proof))
    return exit_code, format_annotations(proof)


async def handle_trigger_event(event_name: str, body: bytes, settings: Settings) -> int:
    trigger = parse_event(event_name, body, settings)
    if not trigger or trigger.reviewed_pr_url:
        return skip_event(f"This `{event_name}` event does not start a run.")
    if not await trigger.is_sender_authorized(settings):
        return skip_event(f"{trigger.sender} has no write access, so no run is started.")
    request = trigger.request
    kind = "issues" if request.issue else "pull"
    url = f"{settings.github_server_url.rstrip('/')}/{trigger.repo_name}/{kind}/{request.number}"
    exit_code, result = run_patchloop("run", url, "--create-pr")
    if "run_id" not in result:
        return exit_code
    print(json.dumps(result, indent=2))
    set_outputs(**{key: result[key] for key in ("status", "verdict", "pr_url", "artifacts_dir")})
    if (description_path := Path(result["artifacts_dir"], "PR.md")).exists():
        append_to_runner_file("GITHUB_STEP_SUMMARY", description_path.read_text(encoding="utf-8"))
    try:
        with RunStore(settings) as runs:
            run = await runs.get_run(result["run_id"])
        await create_ports(settings).reporter.report_progress(request, run)
    except PatchloopError as error:
        print(f"The result was not posted on the issue. {error}", file=sys.stderr)
    return exit_code


def run_patchloop(*args: str) -> tuple[int, dict]:
    """Run the CLI with the `args` input appended. Return its exit code and its JSON output."""
    try:
        user_args = shlex.split(os.environ["INPUT_ARGS"])
    except ValueError as error:
        raise PatchloopError(f"The `args` input has invalid quoting: {error}.") from error
    command = [sys.executable, "-m", "patchloop", *args, *user_args, "--json"]
    # Workflow commands are stopped while the CLI runs, so `main` prints the annotations instead.
    env = {name: value for name, value in os.environ.items() if name != "GITHUB_ACTIONS"}
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=env)
    return process.returncode, json.loads(process.stdout or "{}")


def skip_event(reason: str) -> int:
    print(reason)
    set_outputs(status="skipped")
    return 0


def set_outputs(**values: str | None) -> None:
    lines = [f"{key.replace('_', '-')}={value or ''}\n" for key, value in values.items()]
    append_to_runner_file("GITHUB_OUTPUT", "".join(lines))


def append_to_runner_file(variable: str, text: str) -> None:
    """Append to the file whose path is in the environment variable `variable`."""
    with Path(os.environ[variable]).open("a", encoding="utf-8") as file:
        file.write(text)


def main() -> int:
    event_name = os.environ["GITHUB_EVENT_NAME"]
    body = Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes()
    # The runner must not interpret a line of test output as a workflow command.
    resume_token = uuid.uuid4()
    print(f"::stop-commands::{resume_token}", flush=True)
    annotations: list[str] = []
    try:
        settings = Settings.load()
        if event_name == "pull_request":
            exit_code, annotations = asyncio.run(verify_pull_request(json.loads(body), settings))
            return exit_code
        return asyncio.run(handle_trigger_event(event_name, body, settings))
    except PatchloopError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    finally:
        print(f"::{resume_token}::", *annotations, sep="\n")


if __name__ == "__main__":
    sys.exit(main())
