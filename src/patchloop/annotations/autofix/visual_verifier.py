"""Verify a change in the browser: take screenshots before and after, and find new errors."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import islice
from urllib.parse import urljoin

from patchloop.annotations.autofix.browser import (
    BrowserError,
    PageBrowser,
    PageCapture,
    RouteHandler,
    open_browser,
)
from patchloop.annotations.autofix.context import AutofixContext
from patchloop.annotations.autofix.preview import PreviewError, open_preview
from patchloop.annotations.origins import is_trusted
from patchloop.annotations.schema import Annotation
from patchloop.annotations.store.changes import CheckoutChange
from patchloop.workspace.tree import WorkTree

_MAX_REPORTED_ERRORS = 10

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerifierUnavailable:
    reason: str


@dataclass(frozen=True)
class VisualVerifier:
    context: AutofixContext
    browser: PageBrowser
    url: str
    annotation: Annotation
    baseline: PageCapture  # the page before any change

    async def verify_preview(
        self, work_tree: WorkTree, tree_id: str, change: CheckoutChange
    ) -> str | None:
        """Return a report of the errors that the page has only with `change`, if there are any."""
        errors = await self._find_preview_errors(work_tree, tree_id, change)
        if not errors:
            return None
        # A preview can fail without the change too, for example if it needs an ignored file.
        base_errors = await self._find_preview_errors(work_tree, work_tree.base, change)
        return _format_errors(text for key, text in errors.items() if key not in base_errors)

    async def verify_live_page(self) -> tuple[bytes, str | None]:
        """Return a screenshot of the user's page, and a report of its new errors."""
        screenshot, errors = await self._capture_new_errors(None)
        if screenshot == self.baseline.screenshot and not errors:
            await asyncio.sleep(1)  # the dev server may not have detected the change yet
            screenshot, errors = await self._capture_new_errors(None)
        return screenshot, _format_errors(errors.values())

    async def _find_preview_errors(
        self, work_tree: WorkTree, tree_id: str, change: CheckoutChange
    ) -> dict[str, str]:
        settings, options = self.context.agent.settings, self.context.options
        try:
            async with open_preview(work_tree, tree_id, change, settings, options) as route_handler:
                _, errors = await self._capture_new_errors(route_handler)
                return errors
        except (PreviewError, BrowserError) as error:
            logger.info("No preview: %s", error)
            return {type(error).__name__: str(error)}

    async def _capture_new_errors(
        self, route_handler: RouteHandler | None
    ) -> tuple[bytes, dict[str, str]]:
        """Return a screenshot and the errors not in the baseline that occur on two page loads."""
        capture = await self.browser.capture_page(self.url, self.annotation, route_handler)
        if new_keys := capture.errors.keys() - self.baseline.errors.keys():
            capture = await self.browser.capture_page(self.url, self.annotation, route_handler)
        errors = {key: text for key, text in capture.errors.items() if key in new_keys}
        return capture.screenshot, errors


@asynccontextmanager
async def open_visual_verifier(
    context: AutofixContext, annotation: Annotation, session_url: str
) -> AsyncIterator[VisualVerifier | VerifierUnavailable]:
    """Open a browser and capture the baseline of the annotation's page."""
    settings = context.agent.settings
    async with AsyncExitStack() as stack:
        verifier: VisualVerifier | VerifierUnavailable
        try:
            url = urljoin(session_url, annotation.url or "")
            if not is_trusted(url, settings.allowed_origins) and url not in context.options.urls:
                raise BrowserError("The page is not on loopback or in PATCHLOOP_ALLOWED_ORIGINS.")
            browser = await stack.enter_async_context(open_browser(settings, context.server_url))
            baseline = await browser.capture_page(url, annotation)
            verifier = VisualVerifier(context, browser, url, annotation, baseline)
        except (BrowserError, ValueError) as error:
            verifier = VerifierUnavailable(str(error))
        yield verifier


def _format_errors(errors: Iterable[str]) -> str | None:
    lines = "".join(f"\n- {error}" for error in islice(errors, _MAX_REPORTED_ERRORS))
    return f"With the change, the page has new errors:{lines}" if lines else None
