"""`patchloop eval`: run tasks that have reference fixes, and score them with hidden tests."""

import asyncio
import json
import time
from dataclasses import asdict, replace
from pathlib import Path

import click

from patchloop import github
from patchloop.agent import Agent
from patchloop.cli.foreground import start_run
from patchloop.cli.proof_options import no_sandbox_option, proof_options
from patchloop.cli.run_options import json_option, parse_dollars
from patchloop.cli.summary import format_usage
from patchloop.errors import Interruption, PatchloopError
from patchloop.evaluation.evaluator import InstanceEvaluator
from patchloop.evaluation.instances import EvaluationInstance, mine_instances, read_instances
from patchloop.evaluation.scores import InstanceScore, ScoreStore
from patchloop.models.names import choose_model
from patchloop.proof import ProofOptions
from patchloop.runs import RunRequest
from patchloop.settings import Settings
from patchloop.workspace.repository import Repository, open_local_repository
from patchloop.workspace.sandbox import detect_isolation

_DEFAULT_MINED_LIMIT = 10


@click.command()
@click.argument(
    "file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--repo", help="Mine this repository's history; with FILE, take the code from it.")
@click.option(
    "--limit", type=click.IntRange(1), help="The number of tasks.  [default: all; 10 mined]"
)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="patchloop-eval")
@click.option("--budget-usd", type=parse_dollars, help="The cost limit of each task.")
@no_sandbox_option
@proof_options
@json_option
def command(
    file: Path | None,
    repo: str | None,
    limit: int | None,
    out: Path,
    budget_usd: float | None,
    no_sandbox: bool,
    proof: ProofOptions,
    as_json: bool,
) -> None:
    """Measure fix rate, false claims and cost on the SWE-bench-format FILE, or on mined commits.

    Results and predictions are written to --out. A second call continues where the first stopped.
    """
    if not file and not repo:
        raise click.UsageError("Pass a file of instances, or --repo to mine a history.")
    settings = asyncio.run(github.resolve_github_token(Settings.load()))
    Agent(settings=settings).validate_models()
    if not no_sandbox:
        detect_isolation()
    instances = (
        read_instances(file) if file else asyncio.run(_mine_repository(repo or "", settings))
    )
    limit = limit or (len(instances) if file else _DEFAULT_MINED_LIMIT)
    request = RunRequest(
        repo="", budget_usd=budget_usd, sandbox=not no_sandbox, proof=asdict(proof)
    )
    scores, skipped_count = ScoreStore(out), 0
    for instance in instances:
        if len(scores.scores_by_id) >= limit:
            break
        if instance.instance_id in scores.scores_by_id:
            continue
        click.echo(f"{instance.instance_id}: testing the reference fix", err=True)
        try:
            repository = Repository.parse_location(repo or instance.repo, settings)
            # One path per repository, so that its instances share the build caches.
            root = out.resolve() / "checkouts" / repository.cache_key
            evaluator = asyncio.run(
                InstanceEvaluator.prepare_checkout(
                    instance, repository, root, settings, proof, isolated=not no_sandbox
                )
            )
        except Interruption:
            raise
        except PatchloopError as error:  # record no score, so that the next call retries it
            click.echo(f"{instance.instance_id}: skipped. {error}", err=True)
            skipped_count += 1
            continue
        if not evaluator.required_tests and not file:
            click.echo(
                f"{instance.instance_id}: skipped, no test detects its reference fix", err=True
            )
            continue
        score, patch = _run_instance(evaluator, request)
        scores.record_score(instance, score, choose_model(settings, "strong"), patch)
        outcome = {True: "fixed", False: "not fixed", None: "cannot be evaluated on this machine"}[
            score.fixed
        ]
        click.echo(f"{instance.instance_id}: {score.status}, {outcome}", err=True)
    if not scores.scores_by_id:
        raise PatchloopError(
            "There is no task to run. Pass instances, or a repository whose fixes include tests."
        )
    totals = scores.compute_totals() | {"skipped": skipped_count}
    summary = (
        "Fixed {fixed} of {judged} judged, of {instances} run. False claims: {false_claims}. "
        "{spent}.{note}\nPredictions: {predictions}"
    ).format(
        note=f" Could not check out {skipped_count}." if skipped_count else "",
        spent=format_usage(totals["tokens"], totals["cost_usd"]),
        **totals,
    )
    click.echo(json.dumps(totals, indent=2) if as_json else summary)


async def _mine_repository(repo: str, settings: Settings) -> list[EvaluationInstance]:
    repository = Repository.parse_location(repo, settings)
    async with open_local_repository(repository, settings, token=settings.github_token) as origin:
        return [instance async for instance in mine_instances(origin, str(repository))]


def _run_instance(evaluator: InstanceEvaluator, request: RunRequest) -> tuple[InstanceScore, bytes]:
    instance_id, start_time = evaluator.instance.instance_id, time.monotonic()
    request = replace(
        request, repo=str(evaluator.tree.root), text=evaluator.instance.problem_statement
    )
    try:
        run = start_run(request, replace(evaluator.settings, allowed_repos=()), summarize=False)
    except Interruption:
        raise
    except PatchloopError as error:  # set-up failed for this instance only
        fixed = asyncio.run(evaluator.evaluate_patch(b""))
        return InstanceScore(
            instance_id=instance_id, status="error", fixed=fixed, reason=str(error)
        ), b""
    seconds = round(time.monotonic() - start_time, 1)
    patch_file = Path(run.artifacts_dir, "proposed.patch")
    patch = patch_file.read_bytes() if patch_file.exists() else b""
    run_fields = {
        key: getattr(run, key) for key in ("run_id", "status", "reason", "cost_usd", "tokens")
    }
    fixed = asyncio.run(evaluator.evaluate_patch(patch))
    return InstanceScore(instance_id=instance_id, fixed=fixed, seconds=seconds, **run_fields), patch
