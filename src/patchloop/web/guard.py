"""Access control for every route.

An annotation can make an agent edit code, so other sites may neither write nor read one.
Starlette's `CORSMiddleware` does not fit: it still runs simple requests from a foreign origin.
"""

import hmac
from collections.abc import Callable
from pathlib import Path
from urllib.parse import parse_qsl

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from patchloop.annotations.http.requests import read_body
from patchloop.annotations.http.responses import build_error_response
from patchloop.annotations.origins import is_trusted
from patchloop.annotations.schema import Refused
from patchloop.settings import Settings
from patchloop.text import decode_text

_WEBHOOK_ROUTE = ("POST", "/webhooks/github")  # authenticated by its signature
_PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST, PATCH, DELETE, OPTIONS",
    "Access-Control-Allow-Headers": (
        "Content-Type, Accept, Authorization, Mcp-Session-Id, MCP-Protocol-Version, Last-Event-ID"
    ),
    "Access-Control-Max-Age": "86400",
}
_COOKIE_NAME = "patchloop"
_COOKIE_MAX_AGE_SECONDS = 30 * 86_400
_MAX_LOGIN_FORM_BYTES = 8192


class AccessControlMiddleware:
    """Trusted origins may call the annotation routes. All other routes are same-origin only."""

    def __init__(
        self, app: ASGIApp, settings: Settings, is_annotation_route: Callable[[Scope], bool]
    ) -> None:
        self._app = app
        self._is_annotation_route = is_annotation_route
        self._allowed_origins = settings.allowed_origins
        self._token = (settings.server_token or "").encode()
        # The cookie grants the same access as the token, without revealing the token.
        self._cookie_value = hmac.new(self._token, b"browser", "sha256").hexdigest()
        # The server's own origin behind a proxy that rewrites `Host`.
        self._public_origin = settings.server_url.rstrip("/").lower() if self._token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        allows_cross_origin = self._is_annotation_route(scope)
        if not allows_cross_origin:
            send = _add_response_headers(send, {"X-Frame-Options": "DENY"})
        if (request.method, scope["path"]) == _WEBHOOK_ROUTE:
            return await self._app(scope, receive, send)
        try:
            self._validate_host(request)
            if allows_cross_origin:
                send = _add_response_headers(send, self._build_cors_headers(request))
            else:
                self._require_same_origin(request)
            handler = await self._select_handler(request)
        except Refused as error:
            handler = build_error_response(error)
        except ClientDisconnect:
            return None
        return await handler(scope, receive, send)

    async def _select_handler(self, request: Request) -> ASGIApp:
        path = request.scope["path"]
        if request.method == "OPTIONS":
            return Response(status_code=204, headers=_PREFLIGHT_HEADERS)
        if path == "/login":
            return await self._handle_login(request)
        if path == "/health" or self._is_authenticated(request):
            return self._app
        return _build_unauthorized_response(request)

    def _validate_host(self, request: Request) -> None:
        """Block DNS rebinding. If a token is set, the token blocks it instead."""
        if not self._token and not is_trusted(f"http://{request.headers.get('host', '')}"):
            remedy = "Use 127.0.0.1 or localhost, or set PATCHLOOP_SERVER_TOKEN."
            raise Refused(403, f"`Host` is not a loopback name. {remedy}")

    def _has_foreign_origin(self, request: Request) -> bool:
        origin, host = request.headers.get("origin"), request.headers.get("host", "")
        own_origins = (self._public_origin, f"http://{host}", f"https://{host}")
        return origin is not None and origin.lower() not in own_origins

    def _build_cors_headers(self, request: Request) -> dict[str, str]:
        """Raise `Refused` if `Origin` is not trusted."""
        if not self._has_foreign_origin(request):
            return {}
        origin = request.headers["origin"]
        if not is_trusted(origin, self._allowed_origins):
            raise Refused(403, "`Origin` is not on loopback. Add it to PATCHLOOP_ALLOWED_ORIGINS.")
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Allow-Credentials": "true",
            "Vary": "Origin",
        }

    def _require_same_origin(self, request: Request) -> None:
        """Allow only the server's own pages, programs, and a link followed from another site."""
        if self._has_foreign_origin(request):
            raise Refused(403, "`Origin` is not this server. This route is same-origin only.")
        is_cross_origin = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        is_navigation = (
            request.method == "GET" and request.headers.get("sec-fetch-dest") == "document"
        )
        if is_cross_origin and not is_navigation:
            raise Refused(403, "`Sec-Fetch-Site` is another site. This route is same-origin only.")

    def _is_authenticated(self, request: Request) -> bool:
        if not self._token:
            return True
        # Starlette decodes headers as Latin-1, so this restores the bytes that were sent.
        authorization = request.headers.get("authorization", "").encode("latin-1")
        scheme, _, token = authorization.partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token):
            return True
        cookie_value = request.cookies.get(_COOKIE_NAME, "")
        return hmac.compare_digest(cookie_value.encode(), self._cookie_value.encode())

    async def _handle_login(self, request: Request) -> Response:
        form = dict(parse_qsl(decode_text(await read_body(request, _MAX_LOGIN_FORM_BYTES))))
        token = form.get("token", "").strip().encode()
        if self._token and not hmac.compare_digest(token, self._token):
            return _build_unauthorized_response(request, "The token is incorrect." if token else "")
        response = RedirectResponse("/", 303)
        response.set_cookie(
            _COOKIE_NAME,
            self._cookie_value,
            max_age=_COOKIE_MAX_AGE_SECONDS,
            secure=request.headers.get("origin", "").startswith("https:"),
            httponly=True,
            samesite="lax",
        )
        return response


def _build_unauthorized_response(request: Request, login_error: str = "") -> Response:
    """Return the login page to a browser, and a JSON error to a program."""
    headers = {"WWW-Authenticate": "Bearer", "X-Frame-Options": "DENY"}
    if "text/html" in request.headers.get("accept", ""):
        template = Path(__file__).with_name("login.html").read_text(encoding="utf-8")
        return HTMLResponse(template.replace("<!--error-->", login_error), 401, headers)
    remedy = "Send PATCHLOOP_SERVER_TOKEN as `Authorization: Bearer`, or open /login."
    return build_error_response(Refused(401, f"The token is missing or wrong. {remedy}"), headers)


def _add_response_headers(send: Send, headers: dict[str, str]) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message.setdefault("headers", [])
            MutableHeaders(scope=message).update(headers)
        await send(message)

    return send_with_headers
