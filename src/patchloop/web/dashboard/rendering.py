"""Render templates. Every value is escaped, and the CSP allows only the page's own script."""

import asyncio
import hashlib
import re
from base64 import b64encode
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.responses import HTMLResponse, Response

from patchloop.web.dashboard.filters import TEMPLATE_FILTERS

_DIRECTORY = Path(__file__).parent
_STYLE = "".join(path.read_text("utf-8") for path in sorted(_DIRECTORY.glob("styles/*.css")))
_SCRIPT = (_DIRECTORY / "live.js").read_text("utf-8")
# Control characters, surrogates, and the bidirectional overrides that can disguise source code.
_INVISIBLE_CHARACTER = re.compile(
    r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src {_compute_csp_hash(_STYLE)}; "
    f"script-src {_compute_csp_hash(_SCRIPT)}; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'"
)
RESPONSE_HEADERS = {
    "content-security-policy": CONTENT_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}

_environment = Environment(
    loader=PackageLoader("patchloop.web.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters |= TEMPLATE_FILTERS
_environment.tests["http_url"] = lambda text: bool(re.match(r"https?://", text or ""))
_environment.globals.update(
    style=Markup(_STYLE),
    script=Markup(_SCRIPT),
    content_security_policy=CONTENT_SECURITY_POLICY,
    standalone=False,
    error=None,
)


def render_template(template_name: str, /, **variables: Any) -> str:
    template = _environment.get_template(f"{template_name}.html")
    html = template.render(variables).replace("\r\n", "\n")
    return _INVISIBLE_CHARACTER.sub(lambda match: f"[U+{ord(match[0]):04X}]", html)


async def render_response(
    template_name: str, status_code: int = 200, /, **variables: Any
) -> Response:
    """Render in a thread, so that a large page does not delay the toolbar's requests."""
    html = await asyncio.to_thread(render_template, template_name, **variables)
    return HTMLResponse(html, status_code, RESPONSE_HEADERS)
