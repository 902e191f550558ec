"""The stages of a run, from request to pull request. Stages in the journal are not repeated."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from pydantic import BaseModel

from patchloop.agent import Agent
from patchloop.agent.backend_registry import BACKENDS, DEFAULT_BACKEND
from patchloop.agent.budget import Budget
from patchloop.errors import PatchloopError
from patchloop.events import Notice, StageStarted
from patchloop.journal import StepRunner
from patchloop.loop import Loop
from patchloop.loop.description import render_description
from patchloop.loop.result import Result
from patchloop.loop.task import Task
from patchloop.mcp import load_servers
from patchloop.models import names
from patchloop.proof import ProofOptions
from patchloop.runs.liveness import try_temporary_lock
from patchloop.runs.ports import Assignment, PublishContext, RunPorts
from patchloop.runs.record import sanitize_line
from patchloop.runs.recorder import RunRecorder
from patchloop.settings import Settings
from patchloop.skills import load_skill
from patchloop.workspace.patches import normalize_patch
from patchloop.workspace.repository import Repository, clone_repository

START_KEY = "start"  # journal key of the `StartCheckpoint`
RESULT_KEY = "result"  # journal key of the loop's `Result`


@dataclass(frozen=True)
class StartCheckpoint:
    """The inputs that the first attempt resolved, and that later attempts reuse."""

    assignment: Assignment
    base: str  # a commit id
    branch: str


def create_agent(backend_name: str, settings: Settings, *, sandbox: bool = True) -> Agent:
    servers = load_servers(settings)
    return Agent(mcp=servers, backend=backend_name, sandbox=sandbox, settings=settings)


def validate_configured_backends(settings: Settings) -> None:
    """Validate the models of each back end that has its own settings, or else of the default."""
    agents = {name: create_agent(name, settings) for name in BACKENDS}
    configured_agents = [agent for agent in agents.values() if agent.backend.has_model_settings()]
    for agent in configured_agents or [agents[DEFAULT_BACKEND]]:
        agent.validate_models()


def get_model_name(settings: Settings) -> str:
    """Return the coder's model, which makes most of a run's calls."""
    try:
        return sanitize_line(names.choose_model(settings, "fast"))
    except PatchloopError:
        return sanitize_line(settings.opencode_model or "")


async def execute_pipeline(
    recorder: RunRecorder, ports: RunPorts, credentials: str | None
) -> Result:
    request, settings = recorder.request, recorder.settings
    workspace = settings.workspaces / recorder.run_id
    with try_temporary_lock(workspace.with_suffix(".lock")) as is_acquired:
        if not is_acquired:  # a paused worker holds the lock, and may write there when it continues
            workspace = workspace.with_suffix(f".{recorder.lease.owner_id}")
        context = await _prepare_checkout(recorder, ports, workspace / "repo", credentials)
        if request.create_pr:
            await ports.publisher.check_publishable(context)
        result = await _restore_result(recorder, context) or await _run_loop(recorder, context)
        skill = await load_skill(context.assignment.repository, context.tree, settings)
        description = render_description(result, template=skill.pr_template)
        description = settings.redact_secrets(description)
        recorder.save_artifact("PR.md", description)
        recorder.save_artifact("proposed.patch", result.patch)
        recorder.set_columns(verdict=result.verdict)
        if request.create_pr:
            await _publish_result(recorder, ports, context, result, description)
        return result


async def _prepare_checkout(
    recorder: RunRecorder, ports: RunPorts, clone_directory: Path, credentials: str | None
) -> PublishContext:
    """Resolve the task and the base commit, and clone the repository."""
    request, settings = recorder.request, recorder.settings
    if start_entry := await recorder.load_entry(START_KEY):
        checkpoint = msgspec.convert(start_entry, StartCheckpoint)
        assignment, base, branch = checkpoint.assignment, checkpoint.base, checkpoint.branch
    else:
        assignment = await _resolve_assignment(recorder, ports)
        base = assignment.base or "HEAD"
        branch = assignment.branch or _build_branch_name(assignment.task)
    task, repository = assignment.task, replace(assignment.repository, credentials=None)
    recorder.set_columns(
        title=recorder.sanitize_text(task.title, 200), url=task.url and sanitize_line(task.url)
    )
    recorder.handle_event(StageStarted("clone", str(repository)))
    tree = await clone_repository(
        replace(repository, credentials=credentials),
        clone_directory,
        settings,
        base=base,
        branch=branch,
        token=settings.github_token,
    )
    assignment = replace(assignment, repository=repository)
    if not start_entry:
        checkpoint = StartCheckpoint(assignment, tree.base, branch)
        await recorder.save_entry(START_KEY, msgspec.to_builtins(checkpoint))
    recorder.set_columns(branch=branch)
    recorder.save_artifact("issue_context.json", task)
    recorder.save_artifact("branch_meta.json", {"branch_name": branch, "base_sha": tree.base})
    return PublishContext(
        run_id=recorder.run_id,
        request=request,
        assignment=assignment,
        branch=branch,
        tree=tree,
        confirm_lease=recorder.lease.confirm_ownership,
    )


async def _resolve_assignment(recorder: RunRecorder, ports: RunPorts) -> Assignment:
    request = recorder.request
    if request.text is None:
        recorder.handle_event(StageStarted("fetch", f"#{request.number}"))
        return await ports.source.fetch_assignment(request)
    repository = Repository.parse_location(request.repo, recorder.settings)
    return Assignment(task=Task.from_text(request.text), repository=repository, base=request.base)


def _build_branch_name(task: Task) -> str:
    return f"agent/issue-{task.number}-{task.slug}" if task.number else f"agent/task-{task.slug}"


async def _restore_result(recorder: RunRecorder, context: PublishContext) -> Result | None:
    """If an earlier attempt finished the loop, apply its patch and return its result."""
    if not (result_entry := await recorder.load_entry(RESULT_KEY)):
        return None
    result = msgspec.convert(result_entry, Result, dec_hook=_decode_pydantic_model)
    await context.tree.reset_to_patch(result.patch)
    return result


def _decode_pydantic_model(target_type: type, data: object) -> object:
    return target_type.model_validate(data) if issubclass(target_type, BaseModel) else data


async def _run_loop(recorder: RunRecorder, context: PublishContext) -> Result:
    request, assignment, tree = context.request, context.assignment, context.tree
    settings = replace(recorder.settings, enable_rag=recorder.settings.enable_rag or request.rag)
    agent = create_agent(request.backend, settings, sandbox=request.sandbox)
    if not request.replay:
        agent.validate_models()
    patch = None if request.patch is None else await normalize_patch(tree, request.patch)
    proof_options = msgspec.convert(request.proof, ProofOptions)
    async with agent:
        result = await Loop(agent, proof=proof_options, candidates=request.candidates).run_in_tree(
            assignment.task,
            tree,
            assignment.repository,
            steps=StepRunner(recorder),
            budget=Budget.from_settings(settings, request.budget_usd),
            patch=patch,
            start_patch=assignment.start,
            emit=recorder.handle_event,
            save_artifact=recorder.save_artifact,
        )
    if result.status == "over_budget" and request.replay:  # a reply is missing from the recording
        result = replace(result, status="failed")
    if result.status != "over_budget":
        # Once the result is stored, a resume skips the loop, so its output must be stored first.
        await recorder.flush()
        result_entry = msgspec.to_builtins(result, enc_hook=BaseModel.model_dump)
        await recorder.save_entry(RESULT_KEY, result_entry)
    return result


async def _publish_result(
    recorder: RunRecorder,
    ports: RunPorts,
    context: PublishContext,
    result: Result,
    description: str,
) -> None:
    if not (result.approved or (result.status == "unproven" and recorder.request.allow_unproven)):
        recorder.handle_event(Notice(f"Nothing was published: the status is {result.status}."))
        return
    recorder.handle_event(StageStarted("publish"))
    await recorder.flush()
    publication = await ports.publisher.publish_result(context, result, description)
    recorder.set_columns(pr_url=publication.url, branch=publication.branch)
    recorder.save_artifact("pr_meta.json", publication)
