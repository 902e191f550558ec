"""Fetch a page for the model. A private address needs a policy rule that names its host."""

import asyncio
import ipaddress
import re
from html.parser import HTMLParser

import httpx2

from patchloop.agent.permissions import PermissionChecker
from patchloop.events import Action, Emit
from patchloop.workspace.edits import Refused
from patchloop.workspace.process import truncate_middle

MAX_DOWNLOAD_CHARS = 5_000_000
MAX_REDIRECTS = 5
TIMEOUT_SECONDS = 30
_MAX_RESULT_BYTES = 40_000


async def fetch_page(url: str, permission_checker: PermissionChecker, emit: Emit) -> str:
    try:
        async with (
            httpx2.AsyncClient(timeout=TIMEOUT_SECONDS) as client,
            asyncio.timeout(TIMEOUT_SECONDS),
        ):
            for _ in range(MAX_REDIRECTS + 1):
                target = httpx2.URL(url)
                # Connect to the checked address, since a second DNS lookup could differ.
                address = await resolve_permitted_address(target, permission_checker)
                async with client.stream(
                    "GET",
                    target.copy_with(host=address),
                    headers={"Host": target.netloc.decode(), "User-Agent": "patchloop"},
                    extensions={"sni_hostname": target.raw_host.decode()},
                ) as response:
                    if not response.has_redirect_location:
                        return await _read_page_text(response)
                url = str(target.join(response.headers["location"]))
                action = Action("webfetch", url, {"url": url}, "read")
                if refusal := await permission_checker.check_permission(action, emit):
                    raise Refused(f"The page redirects to {url}. {refusal}")
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        raise Refused(f"Cannot fetch {url}: {str(error) or 'it timed out'}") from error
    raise Refused(f"{url} redirects too often.")


async def resolve_permitted_address(url: httpx2.URL, permission_checker: PermissionChecker) -> str:
    """Resolve the host of `url` to an IP address, or raise `Refused` if it is not permitted."""
    if url.scheme not in ("http", "https") or not url.host:
        raise Refused("Give an http or https URL.")
    address_infos = await asyncio.get_running_loop().getaddrinfo(url.raw_host.decode(), None)
    addresses = sorted(
        {ipaddress.ip_address(entry[4][0]) for entry in address_infos},
        key=lambda address: address.version,
    )
    is_public = all(
        (getattr(address, "ipv4_mapped", None) or address).is_global for address in addresses
    )
    if not is_public and not permission_checker.policy.has_rule_for_host(str(url)):
        raise Refused(f"{url.host} is a private address, which the policy does not name.")
    return str(addresses[0])


async def _read_page_text(response: httpx2.Response) -> str:
    if response.is_error:
        raise Refused(f"The server answered HTTP {response.status_code}.")
    text = ""
    async for chunk in response.aiter_text():
        text += chunk
        if len(text) > MAX_DOWNLOAD_CHARS:
            break
    if "\0" in text[:8000]:
        raise Refused("That is not a text page.")
    if "html" in response.headers.get("content-type", ""):
        extractor = _HtmlTextExtractor()
        extractor.feed(text)
        text = re.sub(r"\n\s*\n\s*\n", "\n\n", "".join(extractor.fragments)).strip()
    return truncate_middle(text, _MAX_RESULT_BYTES)


class _HtmlTextExtractor(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.fragments: list[str] = []
        self._is_hidden = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._is_hidden = tag in ("script", "style")
        if re.fullmatch(r"p|br|div|li|tr|pre|h\d", tag):
            self.fragments.append("\n")

    def handle_endtag(self, tag: str) -> None:
        self._is_hidden = False

    def handle_data(self, data: str) -> None:
        if not self._is_hidden:
            self.fragments.append(data)
