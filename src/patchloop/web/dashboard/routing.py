"""The dashboard's routes. The server checks origin and token before any of them runs."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from patchloop.errors import Interruption, PatchloopError
from patchloop.runs import RunStore, UnknownRun
from patchloop.web.dashboard import actions, metrics, views
from patchloop.web.dashboard.actions import RequestHandler, create_action_handler
from patchloop.web.dashboard.rendering import render_response

MAX_FORM_BYTES = 2**20


def build_routes(store: RunStore) -> list[Route]:
    def build_route(method: str, path: str, handler: RequestHandler) -> Route:
        async def handle_request(request: Request) -> Response:
            try:
                return await handler(store, request)
            except PatchloopError as error:
                message = store.settings.redact_secrets(str(error))
                return await render_response("error", _get_status_code(error), error=message)

        return Route(path, handle_request, methods=[method], max_body_size=MAX_FORM_BYTES)

    return [
        build_route("GET", "/", views.show_overview),
        build_route("GET", "/new", views.show_new_run_form),
        build_route("POST", "/new", actions.submit_run),
        build_route("GET", "/runs/{id}", views.show_run),
        build_route("GET", "/runs/{id}/artifacts/{name:path}", views.serve_artifact),
        build_route("POST", "/runs/{id}/cancel", create_action_handler(actions.cancel_run)),
        build_route("POST", "/runs/{id}/resume", create_action_handler(actions.resume_run)),
        build_route("POST", "/runs/{id}/publish", create_action_handler(actions.publish_run)),
        build_route("POST", "/runs/{id}/retry", create_action_handler(actions.retry_run)),
        build_route("GET", "/notes", views.show_annotations),
        build_route("GET", "/metrics", metrics.serve_metrics),
    ]


def _get_status_code(error: PatchloopError) -> int:
    if isinstance(error, UnknownRun):
        return 404
    return 503 if isinstance(error, Interruption) else 500
