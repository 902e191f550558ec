"""Format a run as text or JSON."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import click
import msgspec

from patchloop.runs import Run, RunRequest, RunStore
from patchloop.runs.record import format_usd, sanitize_line
from patchloop.workspace.git import GitError, run_git

_STATUS_COLOURS = {"approved": "green", "failed": "red", "queued": "cyan", "running": "cyan"}
_MAX_LISTED_FILES = 8


def print_json(value: Run | Sequence[Run]) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def format_usage(tokens: int, cost_usd: float | None) -> str:
    return f"{tokens:,} tokens, {format_usd(cost_usd) if cost_usd is not None else 'price unknown'}"


def format_status(run: Run, width: int = 0) -> str:
    return click.style(
        run.status.ljust(width), fg=_STATUS_COLOURS.get(run.status, "yellow"), bold=True
    )


async def format_summary(runs: RunStore, run: Run) -> str:
    request = await runs.get_request(run.run_id)
    patch = await runs.read_artifact(run.run_id, "proposed.patch")
    proof = await runs.read_artifact(run.run_id, "proof.json")
    suggested_budget = await runs.suggest_budget(run.run_id)
    activity = f"{run.stage} {run.tool}".strip() if run.status == "running" else ""
    rows = [
        ("Task", [format_subject(run)]),
        ("Change", await _format_diff_stat(patch) if patch else []),
        ("Proof", _format_proof(proof) if proof else []),
        ("Cost", [format_usage(run.tokens, run.cost_usd) + " (replayed)" * request.replay]),
        ("Artifacts", [run.artifacts_dir] if run.stage else []),
        ("PR", [run.pr_url] if run.pr_url else []),
        ("Next", list(_suggest_commands(run, request, bool(patch), suggested_budget))),
    ]
    lines = ["", f"{format_status(run)}  {activity or run.reason}".rstrip(), ""]
    for label, values in [("Run", [run.run_id]), *rows]:
        lines += [f"  {'' if index else label:<10} {value}" for index, value in enumerate(values)]
    return "\n".join(lines)


async def _format_diff_stat(patch: bytes) -> list[str]:
    # Run in `/`: inside a repository, git omits the paths outside the working directory.
    with suppress(GitError):
        command = ("-c", "core.quotePath=false", "apply", "--stat", "--summary")
        lines = (await run_git(Path("/"), *command, stdin=patch)).splitlines()
        file_lines = [line for line in lines if " | " in line]
        rename_lines = [line for line in lines if line.startswith(" rename ")]
        total_line = lines[len(file_lines) :][:1]
        rows = [*file_lines[:_MAX_LISTED_FILES], *rename_lines[:_MAX_LISTED_FILES], *total_line]
        return [row.strip() if row.isprintable() else sanitize_line(row) for row in rows]
    return []


def _format_proof(proof_json: bytes) -> list[str]:
    from patchloop.proof.report import format_text
    from patchloop.proof.results import Proof, Scope

    proof = msgspec.convert(json.loads(proof_json), Proof)
    # The summary has a diff stat, and the output is in the artifacts.
    violations = tuple(replace(violation, output="") for violation in proof.violations)
    scope = Scope(left_out=proof.scope.left_out)
    proof = replace(proof, scope=scope, violations=violations, details="", repeat=())
    text = format_text(proof).replace(proof.verdict.upper(), proof.verdict, 1)
    return [line for line in text.splitlines() if line]


def _suggest_commands(
    run: Run, request: RunRequest, has_patch: bool, budget: float | None
) -> Iterator[str]:
    resume_command = f"patchloop resume --run-id {run.run_id}"
    patch = Path(run.artifacts_dir, "proposed.patch")
    if run.resumable:
        yield f"{resume_command} --budget-usd {budget:g}" if budget else resume_command
    elif run.active:
        yield f"patchloop cancel {run.run_id}"
    elif run.publishable and has_patch:
        is_local = request.repo.startswith("/")
        if is_local and patch.exists():
            yield shlex.join(["git", "-C", request.repo, "apply", str(patch)])
        if run.issue or not is_local:
            yield f"{resume_command} --create-pr" + " --allow-unproven" * (run.status == "unproven")
    elif not run.pr_url:
        yield f"patchloop show {run.run_id} --artifact PR.md"


async def print_queued(runs: RunStore, queued: Run | Sequence[Run], as_json: bool) -> None:
    queued_runs = [queued] if isinstance(queued, Run) else queued
    if as_json:
        print_json(queued)
    else:
        for run in queued_runs:
            click.echo(f"{run.run_id}  {format_status(run)}  {format_subject(run)}")
    if queued_runs and not await runs.list_workers():
        click.echo("No worker is running. Start one with `patchloop worker`.", err=True)


def format_subject(run: Run) -> str:
    repository = Path(run.repo).name if run.repo.startswith("/") else run.repo
    return f"{repository}{f'#{run.issue}' if run.issue else ''}  {run.title}".rstrip()
