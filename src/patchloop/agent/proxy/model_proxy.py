"""Forwards an external agent's model requests to the providers.

The agent therefore holds no API key, no request starts once the budget is spent, and a prompt's
`temperature` and `max_tokens` apply even if the agent has no option for them.
"""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field

import httpx2
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from patchloop.agent.proxy.endpoint import AsciiJsonResponse, ResponseAbortedError
from patchloop.agent.tracing import start_span
from patchloop.models import names
from patchloop.settings import Settings
from patchloop.text import decode_text

_TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_FORWARDED_REQUEST_HEADERS = ("content-type", "accept", "user-agent")
_FORWARDED_RESPONSE_HEADERS = ("content-type", "retry-after", "retry-after-ms")


@dataclass(frozen=True, kw_only=True)
class ProxiedModelCall:
    """How to forward one request, and where to report its progress."""

    model: str | None
    model_aliases: Mapping[str, str] = field(default_factory=dict)  # for the body's `model` field
    temperature: float | None = None
    max_tokens: int | None = None
    retry_count: int = 0
    on_start: Callable[[int], None]  # takes the size of the request in bytes, or 0 if it failed
    on_chunk: Callable[[], None]


# Takes the request headers. Returns None to reject the request.
type ModelCallAuthorizer = Callable[[Mapping[str, str]], Awaitable[ProxiedModelCall | None]]


def build_provider_url(endpoint_url: str, provider: str) -> str:
    """Return the base URL that the agent must use for `provider`."""
    return f"{endpoint_url}/model/{provider}"


class ModelProxy:
    """An ASGI application, so that the upstream response stays open while it is streamed."""

    def __init__(self, settings: Settings, authorize_call: ModelCallAuthorizer) -> None:
        self.route = Route("/model/{provider}/{path:path}", self, methods=["POST"])
        self._settings = settings
        self._authorize_call = authorize_call
        self._http: httpx2.AsyncClient | None = None

    async def aclose(self) -> None:
        if self._http:
            await self._http.aclose()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        request_body = await request.body()
        call = await self._authorize_call(request.headers)
        if call is None:
            await _build_error_response(400, "The turn is over.")(scope, receive, send)
            return
        with start_span("chat", call.model or ""):
            await self._forward_request(request, self._rewrite_body(request_body, call), call, send)

    async def _forward_request(
        self, request: Request, body: bytes, call: ProxiedModelCall, send: Send
    ) -> None:
        self._http = self._http or httpx2.AsyncClient(
            timeout=httpx2.Timeout(self._settings.llm_timeout, connect=10),
            limits=httpx2.Limits(max_connections=None),
        )
        url, headers = self._resolve_upstream(request)
        upstream_request = self._http.build_request("POST", url, content=body, headers=headers)
        # Provider SDKs honour this header, so the agent retries with patchloop's backoff.
        retry_delay = self._settings.llm_retry_base_delay * 2**call.retry_count
        backoff_headers = {"retry-after-ms": f"{retry_delay * 1000:.0f}"}
        try:
            upstream = await self._http.send(upstream_request, stream=True)
        except httpx2.HTTPError as error:
            call.on_start(0)
            cause = f"no response from {upstream_request.url.host} ({str(error) or 'timeout'})"
            response = _build_error_response(502, cause, backoff_headers)
            await response(request.scope, request.receive, send)
            return
        try:
            headers = {
                name: value
                for name, value in upstream.headers.items()
                if name in _FORWARDED_RESPONSE_HEADERS
            }
            if "retry-after" not in headers:
                headers = backoff_headers | headers
            call.on_start(len(body) if upstream.is_success else 0)
            response = StreamingResponse(
                _stream_body(upstream, call), upstream.status_code, headers
            )
            await response(request.scope, request.receive, send)
        finally:
            await upstream.aclose()

    def _resolve_upstream(self, request: Request) -> tuple[str, dict[str, str]]:
        """Return the provider's URL for `request`, and headers with the real API key."""
        api, base_url, api_key = names.get_endpoint(request.path_params["provider"], self._settings)
        headers = {
            name: value
            for name, value in request.headers.items()
            if name in _FORWARDED_REQUEST_HEADERS or name.startswith("anthropic-")
        }
        if api == "messages":
            headers["x-api-key"] = api_key
        else:
            headers["authorization"] = f"Bearer {api_key}"
        query = f"?{request.url.query}" if request.url.query else ""
        return f"{base_url}/{request.path_params['path']}{query}", headers

    def _rewrite_body(self, request_body: bytes, call: ProxiedModelCall) -> bytes:
        body = json.loads(self._settings.redact_secrets(decode_text(request_body)))
        if body.get("model") in call.model_aliases:
            body["model"] = call.model_aliases[body["model"]]
        if call.temperature is not None:
            body["temperature"] = call.temperature
        if call.max_tokens:
            default_field = "max_output_tokens" if "input" in body else "max_tokens"
            limit_field = next(
                (name for name in _TOKEN_LIMIT_FIELDS if name in body), default_field
            )
            body[limit_field] = call.max_tokens
        return json.dumps(body, separators=(",", ":")).encode()


async def _stream_body(upstream: httpx2.Response, call: ProxiedModelCall) -> AsyncIterator[bytes]:
    try:
        async for chunk in upstream.aiter_bytes():
            call.on_chunk()
            yield chunk
    except httpx2.HTTPError as error:  # The agent must not take a truncated reply for a whole one.
        raise ResponseAbortedError from error


def _build_error_response(
    status_code: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    return AsciiJsonResponse({"error": {"message": message}}, status_code, headers)
