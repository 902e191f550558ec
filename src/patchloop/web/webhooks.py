"""`POST /webhooks/github`: a label, a `/patchloop` comment or a review queues a run."""

import asyncio
import hashlib
import hmac
import logging
from urllib.parse import unquote_to_bytes

from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from patchloop.errors import Interruption, PatchloopError
from patchloop.github import Trigger, parse_event, resolve_github_token
from patchloop.runs import RunStore

MAX_BODY_BYTES = 25 * 2**20  # GitHub's payload limit
RESPONSE_TIMEOUT = 5  # seconds; GitHub times out after 10, and does not retry

logger = logging.getLogger(__name__)


def create_routes(runs: RunStore) -> list[Route]:
    return [Route("/webhooks/github", _WebhookHandler(runs).handle_delivery, methods=["POST"])]


class _WebhookHandler:
    def __init__(self, runs: RunStore) -> None:
        self._settings = runs.settings
        self._runs = runs

    async def handle_delivery(self, request: Request) -> Response:
        if not (secret := self._settings.webhook_secret):
            return _build_response(403, error="Webhooks are off. Set PATCHLOOP_WEBHOOK_SECRET.")
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                return _build_response(413, error=f"The body exceeds {MAX_BODY_BYTES:,} bytes.")
        digest = hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()
        signature = request.headers.get("x-hub-signature-256", "")
        if not hmac.compare_digest(signature.encode(), f"sha256={digest}".encode()):
            message = "The signature is invalid. Set PATCHLOOP_WEBHOOK_SECRET's value on GitHub."
            return _build_response(401, error=message)
        event_name = request.headers.get("x-github-event", "")
        try:
            trigger = parse_event(event_name, _extract_payload(bytes(body)), self._settings)
        except PatchloopError as error:
            return _build_response(400, error=str(error))
        if not trigger:
            return _build_response(200, ignored="This event does not start a run.")
        if not trigger.is_repository_allowed(self._settings):
            message = f"{trigger.repo_name} is not in PATCHLOOP_ALLOWED_REPOS."
            return _build_response(200, ignored=message)

        delivery_id = request.headers.get("x-github-delivery") or digest
        submit_task = asyncio.create_task(self._submit_run(trigger, delivery_id))
        await asyncio.wait([submit_task], timeout=RESPONSE_TIMEOUT)
        if submit_task.done():
            return submit_task.result()
        response = _build_response(202, pending="Still processing. See the server log.")
        response.background = BackgroundTask(asyncio.wait, [submit_task])
        return response

    async def _submit_run(self, trigger: Trigger, delivery_id: str) -> Response:
        try:
            pr_url = trigger.reviewed_pr_url
            if pr_url and not await self._runs.find_run(pr_url=pr_url):
                return _build_response(200, ignored="No patchloop run opened this pull request.")
            if not await trigger.is_sender_authorized(await resolve_github_token(self._settings)):
                return _build_response(200, ignored=f"{trigger.sender} has no write access.")
            run = await self._runs.submit_run(trigger.request, key=delivery_id)
        except PatchloopError as error:
            message = self._settings.redact_secrets(f"{error} Then redeliver this event.")
            return _build_response(503 if isinstance(error, Interruption) else 500, error=message)
        return _build_response(202, run_id=run.run_id)


def _extract_payload(body: bytes) -> bytes:
    """Return the JSON payload. A webhook's default content type wraps it in a form field."""
    if body.startswith(b"payload="):
        return unquote_to_bytes(body.removeprefix(b"payload=").replace(b"+", b" "))
    return body


def _build_response(status_code: int, **fields: str) -> Response:
    """Build a JSON response, and log it."""
    level = logging.INFO if status_code < 400 else logging.WARNING
    logger.log(level, "Webhook: %s %s", status_code, fields)
    return JSONResponse(fields, status_code)
