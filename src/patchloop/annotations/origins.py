"""Classify URLs: which origins are trusted, and which URLs are the same page."""

import ipaddress
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import SplitResult, urlsplit

from patchloop.annotations.schema import Refused


def is_loopback(hostname: str) -> bool:
    try:
        return ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return hostname == "localhost" or hostname.endswith(".localhost")


def is_trusted(url: str, allowed_origins: Sequence[str] = ()) -> bool:
    """Return whether `url` is on loopback or its origin matches a glob in `allowed_origins`."""
    try:
        parts = urlsplit(url.lower())
    except ValueError:
        return False
    # Browsers end the host at a backslash, but `urlsplit` does not.
    if parts.scheme not in ("http", "https") or set(parts.netloc) & set("@\\"):
        return False
    origin = f"{parts.scheme}://{parts.netloc}"
    return is_loopback(parts.hostname or "") or any(
        fnmatchcase(origin, pattern.lower().rstrip("/")) for pattern in allowed_origins
    )


def get_host(url: str) -> str:
    """Return `host:port` in lower case, without credentials."""
    return _split_url(url).netloc.rpartition("@")[2].lower()


def get_page_key(url: str) -> str:
    """Return what identifies a page: its host, path and hash route, without the query."""
    parts = _split_url(url)
    hash_route = re.match(r"!?/[^?]*", parts.fragment)
    return get_host(url) + (parts.path or "/") + (f"#{hash_route[0]}" if hash_route else "")


def _split_url(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError as error:
        raise Refused(400, f"`url` is not a valid URL: {error}.") from error
