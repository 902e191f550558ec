"""Handlers for the dashboard's GET requests."""

import asyncio
from typing import get_args

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from patchloop.runs import RunStatus, RunStore, UnknownRun
from patchloop.web.dashboard.rendering import RESPONSE_HEADERS, render_response
from patchloop.web.dashboard.run_details import load_run_details
from patchloop.web.dashboard.trends import Trends

PAGE_SIZE = 50
PERIOD_DAYS = (7, 30, 90)
DEFAULT_PERIOD_DAYS = 30
STATUSES: tuple[RunStatus, ...] = get_args(RunStatus)


async def show_overview(store: RunStore, request: Request) -> Response:
    query = request.query_params
    status = next((name for name in STATUSES if query.get("status") == name), None)
    period_days = next((days for days in PERIOD_DAYS if query.get("days") == str(days)), None)
    repo, before = query.get("repo"), query.get("before")
    runs, run_counts, daily_totals, workers = await asyncio.gather(
        store.list_runs(status=status, repo=repo, before=before, limit=PAGE_SIZE + 1),
        store.count_runs_by_status(),
        store.list_daily_totals(period_days or DEFAULT_PERIOD_DAYS),
        store.list_workers(),
    )
    return await render_response(
        "overview",
        runs=runs[:PAGE_SIZE],
        has_next_page=len(runs) > PAGE_SIZE,
        counts={name: run_counts[name] for name in STATUSES if name in run_counts},
        trends=Trends(daily_totals),
        periods=PERIOD_DAYS,
        workers=workers,
        filters={"status": status, "repo": repo, "days": period_days},
        before=before,
    )


async def show_new_run_form(store: RunStore, request: Request) -> Response:
    form = {"repo": request.app.state.annotations.project_directory or ""}
    return await render_response("new_run", form=form, default_budget=store.settings.budget_usd)


async def show_run(store: RunStore, request: Request) -> Response:
    client_version = request.query_params.get("version")
    details = await load_run_details(store, request.path_params["id"], client_version)
    return await render_response("run", **details)


async def serve_artifact(store: RunStore, request: Request) -> Response:
    name = request.path_params["name"]
    if (content := await store.read_artifact(request.path_params["id"], name)) is None:
        raise UnknownRun(f"The run has no artifact `{name[:100]}`. Its page lists its artifacts.")
    headers = RESPONSE_HEADERS | {"content-security-policy": "sandbox"}
    return PlainTextResponse(content, headers=headers)


async def show_annotations(_: RunStore, request: Request) -> Response:
    page_parameter = request.query_params.get("page", "")
    page_number = max(1, int(page_parameter[:9])) if page_parameter.isdecimal() else 1
    annotations = await request.app.state.annotations.list_recent_annotations(
        PAGE_SIZE + 1, (page_number - 1) * PAGE_SIZE
    )
    return await render_response(
        "notes",
        notes=annotations[:PAGE_SIZE],
        has_next_page=len(annotations) > PAGE_SIZE,
        page_number=page_number,
        server_url=request.base_url,
    )
