"""Handlers for the dashboard's forms. On success, each redirects to the run's page."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Annotated, Any
from urllib.parse import parse_qsl

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from patchloop.errors import Interruption, PatchloopError
from patchloop.github import parse_url
from patchloop.github.urls import resolve_repository_name
from patchloop.runs import Run, RunRequest, RunStore
from patchloop.settings import Settings
from patchloop.text import decode_text
from patchloop.web.dashboard.rendering import render_response
from patchloop.web.dashboard.run_details import load_run_details
from patchloop.workspace.repository import Repository

type FormFields = dict[str, str]
type RunAction = Callable[[RunStore, str, FormFields], Awaitable[Run]]
type RequestHandler = Callable[[RunStore, Request], Awaitable[Response]]

_BudgetAmount = Annotated[float, msgspec.Meta(gt=0, le=1_000_000)]
_CHECKBOX_FIELDS = ("create_pr", "allow_github_changes", "allow_ready_pr")


async def submit_run(store: RunStore, request: Request) -> Response:
    form, settings = await _read_form(request), store.settings
    try:
        run_request = replace(_parse_run_request(form, settings), **_parse_options(form))
        if run_request.create_pr:
            await _require_github_repository(run_request, settings)
        return _redirect_to_run(await store.submit_run(run_request))
    except PatchloopError as error:
        return await render_response(
            "new_run",
            503 if isinstance(error, Interruption) else 400,
            form=form,
            default_budget=settings.budget_usd,
            error=settings.redact_secrets(str(error)),
        )


def create_action_handler(action: RunAction) -> RequestHandler:
    """If `action` raises, the handler responds with the run's page and the error message."""

    async def handle_action(store: RunStore, request: Request) -> Response:
        run_id = request.path_params["id"]
        try:
            return _redirect_to_run(await action(store, run_id, await _read_form(request)))
        except PatchloopError as error:
            message = store.settings.redact_secrets(str(error))
        details = await load_run_details(store, run_id)
        return await render_response("run", 409, error=message, **details)

    return handle_action


async def cancel_run(store: RunStore, run_id: str, _: FormFields) -> Run:
    return await store.cancel_run(run_id)


async def resume_run(store: RunStore, run_id: str, form: FormFields) -> Run:
    return await store.resume_run(run_id, **_parse_options(form))


async def retry_run(store: RunStore, run_id: str, _: FormFields) -> Run:
    return await store.retry_run(run_id)


async def publish_run(store: RunStore, run_id: str, form: FormFields) -> Run:
    await _require_github_repository(await store.get_request(run_id), store.settings)
    return await store.publish_run(run_id, allow_unproven="allow_unproven" in form)


def _parse_run_request(form: FormFields, settings: Settings) -> RunRequest:
    repo, task = form.get("repo", ""), form.get("task", "")
    if not repo:
        raise PatchloopError("Enter a repository or an issue URL.")
    if re.search(r"/(issues|pull)/\d", repo):
        if task:
            raise PatchloopError("An issue URL defines the task. Leave the task empty.")
        return parse_url(repo, settings)
    if not task and (reference_match := re.fullmatch(r"(.+)(#\d+)", repo)):
        repo, task = reference_match.groups()
    if number_match := re.fullmatch(r"#?(\d{1,10})", task):
        return RunRequest(repo=repo, issue=int(number_match[1]))
    if not task:
        raise PatchloopError("Enter a task or an issue number.")
    return RunRequest(repo=repo, text=task)


def _parse_options(form: FormFields) -> dict[str, Any]:
    """Return the optional `RunRequest` fields that the form sets."""
    options: dict[str, Any] = {name: True for name in _CHECKBOX_FIELDS if name in form}
    if budget := form.get("budget_usd"):
        try:
            options["budget_usd"] = msgspec.convert(float(budget), _BudgetAmount)
        except (ValueError, msgspec.ValidationError) as error:
            raise PatchloopError(
                "The budget must be a number above 0 and at most 1000000, such as 2.50."
            ) from error
    return options


async def _require_github_repository(request: RunRequest, settings: Settings) -> None:
    """Raise now. A worker would raise the same error, and mark a finished run as interrupted."""
    await resolve_repository_name(Repository.parse_location(request.repo, settings), settings)


async def _read_form(request: Request) -> FormFields:
    fields = parse_qsl(decode_text(await request.body()))
    return {name: text.replace("\r\n", "\n").strip("\ufeff \t\n") for name, text in fields}


def _redirect_to_run(run: Run) -> Response:
    return RedirectResponse(f"/runs/{run.run_id}", 303)
