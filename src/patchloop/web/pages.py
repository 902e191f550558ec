"""The dashboard and the GitHub webhook, as one Starlette app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import ASGIApp

from patchloop.annotations.http.responses import create_app_with_json_errors
from patchloop.annotations.http.routes import AnnotationApi
from patchloop.runs import RunStore
from patchloop.settings import Settings
from patchloop.web import webhooks
from patchloop.web.dashboard import routing


@asynccontextmanager
async def open_app(settings: Settings, annotation_api: AnnotationApi) -> AsyncIterator[ASGIApp]:
    with RunStore(settings) as run_store:
        routes = [*webhooks.create_routes(run_store), *routing.build_routes(run_store)]
        app = create_app_with_json_errors(routes)
        app.state.annotations = annotation_api.store
        yield app
