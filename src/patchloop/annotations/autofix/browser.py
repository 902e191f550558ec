"""Capture a page in Chromium: a screenshot, its console errors and its elements."""

import os
import re
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec

from patchloop.annotations.origins import is_trusted
from patchloop.annotations.schema import Annotation, JsonObject
from patchloop.annotations.toolbar import build_page_function
from patchloop.errors import PatchloopError
from patchloop.settings import Settings

if TYPE_CHECKING:  # Playwright is an optional dependency
    from playwright import async_api as playwright

MAX_ELEMENTS = 150
_MAX_ERRORS = 200
_MAX_ERROR_CHARS = 600
_DEFAULT_VIEWPORT = (1280, 800)
_MIN_VIEWPORT_PIXELS = 200
_MAX_VIEWPORT_PIXELS = 4000
_PAGE_TIMEOUT_MS = 90_000  # a dev server may compile on the first request
_NETWORK_IDLE_TIMEOUT_MS = 5000
_CHROMIUM_EXECUTABLES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")

# Handles the page's same-origin requests instead of the user's dev server.
type RouteHandler = Callable[[playwright.Route], Awaitable[None]]


class BrowserError(PatchloopError):
    """The browser is not available, or it cannot open the page."""


@dataclass(frozen=True)
class PageCapture:
    screenshot: bytes
    errors: dict[str, str]  # keyed by the first line without digits or queries, which vary
    elements: list[JsonObject]  # only in a capture of the whole page
    contains_target: bool  # whether the screenshot shows the annotated element


class PageBrowser:
    def __init__(self, chromium: playwright.Browser, server_url: str) -> None:
        self._chromium = chromium
        self._annotation_server_port = urlsplit(server_url).port

    async def capture_page(
        self,
        url: str,
        annotation: Annotation | None = None,
        route_handler: RouteHandler | None = None,
    ) -> PageCapture:
        """Capture the element of `annotation`, or else the whole page, without any cookies."""
        from playwright.async_api import Error

        width, height = _compute_viewport_size(annotation)
        try:
            async with await self._chromium.new_context(
                viewport={"width": width, "height": height},
                device_scale_factor=2 if annotation else 1,
                color_scheme=annotation.color_scheme if annotation else None,
                ignore_https_errors=is_trusted(url),
                service_workers="block",
            ) as context:
                context.set_default_timeout(_PAGE_TIMEOUT_MS)
                await self._intercept_requests(context, url, route_handler)
                page = await context.new_page()
                errors = _collect_errors(page)
                await _load_page(page, url)
                if annotation:
                    capture = await _capture_element(page, annotation, errors)
                else:
                    capture = await _capture_whole_page(page, width, errors)
                await context.unroute_all(behavior="ignoreErrors")
        except Error as error:
            reason = error.message.partition("\n")[0]
            raise BrowserError(f"Cannot open {url} ({reason}). Start its server.") from error
        return capture

    async def _intercept_requests(
        self, context: playwright.BrowserContext, url: str, route_handler: RouteHandler | None
    ) -> None:
        from playwright.async_api import Error

        async def handle_route(route: playwright.Route) -> None:
            target = urlsplit(route.request.url)
            with suppress(Error):  # the page may have been closed
                if target.port == self._annotation_server_port:  # keep the toolbar from loading
                    await route.fulfill(body="", content_type="text/javascript")
                elif route_handler and target.netloc == urlsplit(url).netloc:
                    await route_handler(route)
                else:
                    await route.continue_()

        await context.route("**/*", handle_route)
        if route_handler:  # hot reloading by the user's dev server must not change a preview
            await context.route_web_socket("**/*", lambda web_socket: None)


@asynccontextmanager
async def open_browser(settings: Settings, server_url: str) -> AsyncIterator[PageBrowser]:
    try:
        from playwright.async_api import async_playwright
    except ImportError as error:
        remedy = "Install patchloop with its `browser` extra."
        raise BrowserError(f"Playwright is not installed. {remedy}") from error
    async with async_playwright() as driver, await _launch_chromium(driver, settings) as chromium:
        yield PageBrowser(chromium, server_url)


async def _launch_chromium(driver: playwright.Playwright, settings: Settings) -> playwright.Browser:
    from playwright.async_api import Error

    if settings.chromium:
        executable: str | None = shutil.which(settings.chromium) or settings.chromium
    else:
        executable = next(filter(None, map(shutil.which, _CHROMIUM_EXECUTABLES)), None)
    with suppress(Error):  # many containers do not let Chromium create its own sandbox
        return await driver.chromium.launch(
            executable_path=executable, chromium_sandbox=os.getuid() > 0
        )
    try:
        return await driver.chromium.launch(executable_path=executable)
    except Error as error:
        remedy = "Install it, run `playwright install chromium`, or set PATCHLOOP_CHROMIUM."
        raise BrowserError(f"Chromium does not start. {remedy}") from error


def _compute_viewport_size(annotation: Annotation | None) -> tuple[int, int]:
    if not annotation or not annotation.viewport:
        return _DEFAULT_VIEWPORT
    width, height = (
        int(min(max(size, _MIN_VIEWPORT_PIXELS), _MAX_VIEWPORT_PIXELS))
        for size in (annotation.viewport.width, annotation.viewport.height)
    )
    return width, height


def _collect_errors(page: playwright.Page) -> dict[str, str]:
    """Return a dictionary that receives the page's console errors and uncaught exceptions."""
    errors: dict[str, str] = {}

    def record_error(text: str) -> None:
        if len(errors) < _MAX_ERRORS and "favicon" not in text:
            key = re.sub(r"\?\S*|\d+", "", text.partition("\n")[0])
            errors[key] = text[:_MAX_ERROR_CHARS]

    def handle_console_message(message: playwright.ConsoleMessage) -> None:
        if message.type == "error":
            lacks_url = message.text.startswith("Failed to load resource")
            record_error(f"{message.text} {message.location['url'] if lacks_url else ''}".strip())

    page.on("console", handle_console_message)
    page.on("pageerror", lambda error: record_error(f"Uncaught {error.name}: {error.message}"))
    return errors


async def _load_page(page: playwright.Page, url: str) -> None:
    from playwright.async_api import TimeoutError

    await page.goto(url)
    with suppress(TimeoutError):  # a page that polls is never idle
        await page.wait_for_load_state("networkidle", timeout=_NETWORK_IDLE_TIMEOUT_MS)


async def _capture_element(
    page: playwright.Page, annotation: Annotation, errors: dict[str, str]
) -> PageCapture:
    page_function = build_page_function("scrollToAnnotation")
    view = await page.evaluate(page_function, msgspec.to_builtins(annotation))
    screenshot = await page.screenshot(clip=view["clip"], animations="disabled")
    return PageCapture(screenshot, errors, elements=[], contains_target=view["containsTarget"])


async def _capture_whole_page(
    page: playwright.Page, width: int, errors: dict[str, str]
) -> PageCapture:
    elements = await page.evaluate(build_page_function("inspectVisibleElements"), MAX_ELEMENTS)
    screenshot = await page.screenshot(
        clip={"x": 0, "y": 0, "width": width, "height": _MAX_VIEWPORT_PIXELS},
        full_page=True,
        animations="disabled",
    )
    return PageCapture(screenshot, errors, elements, contains_target=True)
