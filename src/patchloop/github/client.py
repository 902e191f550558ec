"""A client for GitHub's REST API, with redirects, pagination, retries and rate limits."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self
from urllib.parse import urlsplit

import httpx2
import msgspec

from patchloop.errors import Interruption, PatchloopError
from patchloop.settings import Settings

MAX_PAGES = 100
MAX_REDIRECTS = 5
# Seconds. After a longer rate limit, resuming the run is better than blocking it.
MAX_RATE_LIMIT_DELAY = 120
# Seconds. GitHub's documented minimum for a rate limit without a reset time. It doubles per retry.
SECONDARY_RATE_LIMIT_DELAY = 60
RETRY_DELAYS = (0.5, 1.0, 2.0)

logger = logging.getLogger(__name__)


class GitHubRequestError(PatchloopError):
    """A failure that a retry cannot fix. `api_message` is the text in GitHub's error response."""

    def __init__(self, message: str, status_code: int | None = None, api_message: str = "") -> None:
        super().__init__(message)
        self.status_code = status_code
        self.api_message = api_message


class GitHubUnavailableError(Interruption):
    """GitHub is down, unreachable or rate-limiting this client."""


class _UnknownOutcomeError(GitHubUnavailableError):
    """A network error or a 5xx response: the request may or may not have taken effect."""


async def resolve_github_token(settings: Settings) -> Settings:
    """If `settings` have no `github_token`, add the one from `gh auth token`, if any."""
    host = urlsplit(settings.github_server_url).netloc
    if settings.github_token or not host:
        return settings
    with suppress(OSError):
        process = await asyncio.create_subprocess_exec(
            *("gh", "auth", "token", "--hostname", host),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        try:
            token, _ = await asyncio.wait_for(process.communicate(), timeout=20)
        finally:
            if process.returncode is None:
                process.kill()
        if process.returncode == 0:
            return replace(settings, github_token=os.fsdecode(token).strip() or None)
    return settings


def resolve_api_url(settings: Settings) -> str:
    """Return `github_api_url`, or derive it from an Enterprise `github_server_url`.

    Otherwise an unset `github_api_url` would send an Enterprise token to github.com.
    """
    server_url = settings.github_server_url.rstrip("/")
    is_overridden = settings.github_api_url != Settings.github_api_url
    if is_overridden or server_url == Settings.github_server_url:
        return settings.github_api_url.rstrip("/")
    if server_url.endswith(".ghe.com"):
        return server_url.replace("://", "://api.")
    return f"{server_url}/api/v3"


async def fetch_or_default[T](request: Awaitable[T], default: T) -> T:
    """Await a nonessential request, which an older server or a restricted token may reject."""
    try:
        return await request
    except GitHubRequestError:
        return default


class GitHubClient:
    """Each `path` is relative to the API URL, and `schema` is the type of the decoded response."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._api_url = resolve_api_url(settings)
        if urlsplit(self._api_url).scheme not in ("http", "https"):
            raise PatchloopError(f"`{self._api_url}` is not an HTTP URL. Correct GITHUB_API_URL.")
        headers = {
            "Accept": "application/vnd.github+json",
            "User-Agent": "patchloop",
            "X-GitHub-Api-Version": "2022-11-28",
        }
        if token := settings.github_token:
            if not (token.isascii() and token.isprintable()):
                raise PatchloopError("GITHUB_TOKEN must be printable ASCII. Set it again.")
            headers["Authorization"] = f"Bearer {token}"
        self._http_client = httpx2.AsyncClient(headers=headers, timeout=30)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._http_client.aclose()

    async def get_resource[T](self, path: str, schema: type[T], **query: str | int) -> T:
        response = await self._send_with_retry("GET", self._build_url(path, query))
        return _decode_response(response, schema)

    async def get_resource_with_redirect[T](self, path: str, schema: type[T]) -> tuple[T, bool]:
        """Return the resource, and whether the request was redirected."""
        url = self._build_url(path)
        response = await self._send_with_retry("GET", url)
        return _decode_response(response, schema), response.url != url

    async def update_resource(self, path: str, **body: object) -> None:
        await self._send_with_retry("PATCH", self._build_url(path), body)

    async def create_resource[T](
        self,
        path: str,
        schema: type[T],
        body: Mapping[str, object],
        find_existing: Callable[[], Awaitable[T | None]] | None = None,
    ) -> T:
        """POST `body`. A failed POST may have taken effect, so `find_existing` precedes a retry."""
        url = self._build_url(path)
        for delay in RETRY_DELAYS:
            with suppress(_UnknownOutcomeError):
                return _decode_response(await self._send_with_retry("POST", url, body), schema)
            await asyncio.sleep(delay)
            if find_existing and (existing := await find_existing()):
                return existing
        return _decode_response(await self._send_with_retry("POST", url, body), schema)

    async def iterate_pages[T](
        self, path: str, schema: type[T], **query: str | int
    ) -> AsyncIterator[T]:
        url = self._build_url(path, {**query, "per_page": 100})
        for _ in range(MAX_PAGES):
            response = await self._send_with_retry("GET", url)
            yield _decode_response(response, schema)
            if not (next_url := self._get_link(response, "next")):
                return
            url = next_url
        raise GitHubRequestError(f"GitHub has over {MAX_PAGES} pages of {path}: too many to read.")

    async def list_items[T](self, path: str, schema: type[list[T]], **query: str | int) -> list[T]:
        return [item async for page in self.iterate_pages(path, schema, **query) for item in page]

    async def list_last_items[T](self, path: str, schema: type[list[T]], count: int) -> list[T]:
        """Return the last `count` items, paging backwards if the server sends a `last` link."""
        if not count:
            return []
        first_page = await self._send_with_retry("GET", self._build_url(path, {"per_page": 100}))
        if not self._get_link(first_page, "next"):
            return _decode_response(first_page, schema)[-count:]
        items: list[T] = []
        url = self._get_link(first_page, "last")
        for _ in range(MAX_PAGES):
            if not url:
                break
            response = await self._send_with_retry("GET", url)
            items[:0] = _decode_response(response, schema)
            if len(items) >= count:
                return items[-count:]
            url = self._get_link(response, "prev")
        return (await self.list_items(path, schema))[-count:]

    def _build_url(self, path: str, query: Mapping[str, str | int] | None = None) -> httpx2.URL:
        return httpx2.URL(self._api_url + path, params=query or None)

    def _get_link(self, response: httpx2.Response, relation: str) -> httpx2.URL | None:
        link = response.links.get(relation)
        return self._resolve_same_origin_url(response, link["url"]) if link else None

    def _resolve_same_origin_url(self, response: httpx2.Response, target: str) -> httpx2.URL:
        """Reject a `target` on another origin, because every request carries the token."""
        api_url = httpx2.URL(self._api_url)
        try:
            url = response.url.join(target)
        except (httpx2.InvalidURL, ValueError) as error:
            raise _build_invalid_response_error(response, error) from error
        if (url.scheme, url.host, url.port) != (api_url.scheme, api_url.host, api_url.port):
            raise GitHubRequestError(
                f"{self._api_url} points to another host, {url.scheme}://{url.netloc.decode()}, "
                "which is not followed. Check GITHUB_API_URL.",
                response.status_code,
            )
        return url

    async def _send_with_retry(
        self, method: str, url: httpx2.URL, body: object = None
    ) -> httpx2.Response:
        """Retry after a rate limit and, except for a POST, after a network or server error."""
        for retry_count, retry_delay in enumerate((*RETRY_DELAYS, None)):
            rate_limit_delay = None
            try:
                response = await self._send_request(method, url, body)
            except httpx2.RequestError as error:
                reason = f"Cannot reach {self._api_url} ({error or type(error).__name__})"
            else:
                if response.is_success:
                    return response
                if (rate_limit_delay := _get_rate_limit_delay(response, retry_count)) is not None:
                    reason = "GitHub's rate limit is reached"
                elif response.is_server_error and response.status_code != 501:
                    reason = f"GitHub responded with HTTP {response.status_code}"
                else:
                    raise self._build_request_error(response)
            if rate_limit_delay is None:
                if retry_delay is None or method == "POST":
                    break
            elif retry_delay is None or rate_limit_delay > MAX_RATE_LIMIT_DELAY:
                token_hint = "" if self.settings.github_token else ", or set GITHUB_TOKEN"
                raise GitHubUnavailableError(
                    f"{reason}. Try again in {rate_limit_delay // 60 + 1} min{token_hint}."
                )
            delay = max(retry_delay, rate_limit_delay or 0)
            logger.warning("%s. Trying again in %g s.", reason, delay)
            await asyncio.sleep(delay)
        raise _UnknownOutcomeError(f"{reason}. Try again later.")

    async def _send_request(self, method: str, url: httpx2.URL, body: object) -> httpx2.Response:
        # httpx2's `follow_redirects` would go to any host, and turn a POST into a GET.
        for _ in range(MAX_REDIRECTS):
            response = await self._http_client.request(method, url, json=body)
            if not response.has_redirect_location:
                return response
            url = self._resolve_same_origin_url(response, response.headers["location"])
        raise GitHubRequestError(f"{self._api_url} has a redirect loop. Check GITHUB_API_URL.")

    def _build_request_error(self, response: httpx2.Response) -> GitHubRequestError:
        status_code = response.status_code
        api_message = self.settings.redact_secrets(_parse_error_message(response))
        hint = ""
        if status_code == 401:
            hint = " Set GITHUB_TOKEN to a valid token, or run `gh auth login`."
        elif status_code == 403:
            permissions = response.headers.get("x-accepted-github-permissions") or "this permission"
            hint = f" Set GITHUB_TOKEN to a token that has {permissions}."
        elif status_code == 404:
            hint = " Check the name, and that GITHUB_TOKEN can read the repository."
        endpoint = f"{response.request.method} {response.url.path}"
        message = f"GitHub refused {endpoint} ({status_code} {api_message}).{hint}"
        return GitHubRequestError(message, status_code, api_message)


def _decode_response[T](response: httpx2.Response, schema: type[T]) -> T:
    try:
        return msgspec.convert(response.json(), schema)
    except (ValueError, RecursionError) as error:
        raise _build_invalid_response_error(response, error) from error


def _build_invalid_response_error(
    response: httpx2.Response, cause: Exception
) -> GitHubRequestError:
    return GitHubRequestError(
        f"The response from {response.url} is not a GitHub API response ({cause}). "
        "Check GITHUB_API_URL."
    )


def _parse_error_message(response: httpx2.Response) -> str:
    try:
        body: Any = response.json()
        details = [
            _format_validation_error(error) if isinstance(error, dict) else error
            for error in body.get("errors") or ()
        ]
        message = ": ".join(filter(None, [body["message"], *details]))
    except ValueError, LookupError, AttributeError, TypeError:
        return response.reason_phrase
    return " ".join(message.split())[:500]


def _format_validation_error(error: Mapping[str, str]) -> str:
    """Most of GitHub's validation errors have no `message`, only a `field` and a `code`."""
    return error.get("message") or f"{error.get('field', '')} {error.get('code', '')}".strip()


def _get_rate_limit_delay(response: httpx2.Response, retry_count: int) -> int | None:
    """Return the seconds to wait, or None if `response` is not a rate limit."""
    headers = response.headers
    if response.status_code not in (403, 429):
        return None
    if (retry_after := headers.get("retry-after", "")).isdecimal():
        return int(retry_after)
    reset_time = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset_time.isdecimal():
        return max(int(reset_time) - int(time.time()), 1)
    # Only the body distinguishes a secondary rate limit without headers from any other 403.
    if response.status_code == 429 or "rate limit" in response.text.lower():
        return SECONDARY_RATE_LIMIT_DELAY << retry_count
    return None
