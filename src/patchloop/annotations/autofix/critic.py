"""Critique mode: a model reviews a page and annotates it. Self-driving repeats this after fixes."""

import asyncio
import logging
import time
from dataclasses import replace
from urllib.parse import urlsplit

from msgspec.json import decode
from pydantic import BaseModel, Field

from patchloop.agent.prompt import File
from patchloop.annotations.autofix.browser import PageCapture, open_browser
from patchloop.annotations.autofix.context import CRITIC_AUTHOR_ID, AutofixContext
from patchloop.annotations.autofix.tasks import render_prompt
from patchloop.annotations.origins import get_page_key, is_trusted
from patchloop.annotations.schema import JsonObject, SessionRequest, Severity
from patchloop.annotations.store.annotation_store import AnnotationStore, SessionFilter
from patchloop.annotations.store.lifecycle import CLOSED_STATUSES, is_awaiting_answer
from patchloop.annotations.store.subscriptions import subscribe_to_events
from patchloop.errors import ModelError, PatchloopError

MAX_REMARKS_PER_ROUND = 8
_MAX_PROMPT_ANNOTATIONS = 50
_MAX_PROMPT_ERRORS = 10
_PROMPT_STYLES = ("color", "background-color", "font-size", "font-weight", "margin", "padding")

logger = logging.getLogger(__name__)


# The model receives the JSON schema of these two classes, so a docstring would change its prompt.
class Remark(BaseModel):
    element: int = Field(description="Its number in the list")
    comment: str = Field(max_length=4000)
    severity: Severity = "suggestion"


class Critique(BaseModel):
    notes: list[Remark] = []


async def run_critic(context: AutofixContext) -> None:
    """Critique each page of `--url` once. Without any, critique each page that a toolbar opens."""
    queue: asyncio.Queue[tuple[str, str]] = asyncio.Queue()
    requested_urls = {get_page_key(url): url for url in context.options.urls}
    visited_pages: set[str] = set()

    def enqueue_page(session_id: str, url: str) -> None:
        page_key = get_page_key(url)
        if requested_urls:
            is_eligible = page_key in requested_urls
        else:
            is_eligible = is_trusted(url, context.agent.settings.allowed_origins)
        if is_eligible and page_key not in visited_pages:
            visited_pages.add(page_key)
            queue.put_nowait((session_id, requested_urls.get(page_key, url)))

    context.store.on_session_opened = enqueue_page
    for url in context.options.urls:
        await context.store.open_session(SessionRequest(url, reuse=True))
    while True:
        session_id, url = await queue.get()
        if await _critique_page(context, session_id, url):
            visited_pages.discard(get_page_key(url))


async def _critique_page(context: AutofixContext, session_id: str, url: str) -> bool:
    """Run all rounds for a page. Return whether to retry when a toolbar next opens the page."""
    options, display_url = context.options, _strip_url_secrets(url)
    round_count = annotation_count = 0
    should_retry = False
    logger.info("Critiquing %s.", display_url)
    try:
        while round_count < options.rounds:
            annotation_ids = await _run_round(context, session_id, url)
            round_count += 1
            annotation_count += len(annotation_ids)
            if not annotation_ids or not options.fixer_enabled:
                break
            if not await _wait_for_fixer(context.store, session_id, annotation_ids):
                break
    except PatchloopError as error:
        logger.warning("The critique of %s stopped. %s", display_url, error)
        should_retry = round_count == 0  # the page or the model may be available by then
    except Exception:  # one page must not stop the server
        logger.exception("The critique of %s failed.", display_url)
    logger.info("Done with %s. Notes: %d, rounds: %d.", display_url, annotation_count, round_count)
    return should_retry


async def _run_round(context: AutofixContext, session_id: str, url: str) -> list[str]:
    """Return the ids of the new annotations."""
    context.critic_budget.check_limits()
    async with open_browser(context.agent.settings, context.server_url) as browser:
        capture = await browser.capture_page(url)
    existing_annotations = await _read_annotations(context.store, session_id)
    remarks = await _request_remarks(context, url, capture, existing_annotations)
    known_comments = {(stored["elementPath"], stored["comment"]) for stored in existing_annotations}
    new_annotations = []
    for remark in remarks[:MAX_REMARKS_PER_ROUND]:
        if remark.element not in range(len(capture.elements)) or not remark.comment.strip():
            continue
        element = capture.elements[remark.element]
        if (key := (element["elementPath"], remark.comment)) not in known_comments:
            known_comments.add(key)
            new_annotations.append(_build_annotation(element, remark))
    # Concurrent writes share a commit, so the fixer sees them all and starts with the most urgent.
    bodies = await asyncio.gather(
        *(context.store.create_annotation(session_id, fields) for fields in new_annotations)
    )
    return [decode(body)["id"] for body in bodies]


async def _request_remarks(
    context: AutofixContext, url: str, capture: PageCapture, existing_annotations: list[JsonObject]
) -> list[Remark]:
    prompt = render_prompt(
        "critique",
        url=_strip_url_secrets(url),
        limit=MAX_REMARKS_PER_ROUND,
        elements=map(_format_element, capture.elements),
        errors=list(capture.errors.values())[:_MAX_PROMPT_ERRORS],
        existing_annotations=existing_annotations[-_MAX_PROMPT_ANNOTATIONS:],
    )
    session_config = replace(
        context.agent.build_session_config(context.store.directory),
        tools_enabled=False,
        persistent=False,
        budget=context.critic_budget,
    )

    async def ask_model(*images: File) -> list[Remark]:
        async with context.agent.create_session(session_config) as session:
            return (await session.ask(prompt, images=images, output=Critique)).output.notes

    try:
        return await ask_model(File("page.png", capture.screenshot))
    except ModelError:  # not every model accepts images
        return await ask_model()


async def _wait_for_fixer(
    store: AnnotationStore, session_id: str, annotation_ids: list[str]
) -> bool:
    """Wait until each annotation is closed or awaits an answer. Return whether any is resolved."""
    with subscribe_to_events(store, SessionFilter(session_id), is_agent=False) as listener:
        while True:
            annotations = [
                annotation
                for annotation in await _read_annotations(store, session_id)
                if annotation["id"] in annotation_ids
            ]
            if all(
                annotation["status"] in CLOSED_STATUSES or is_awaiting_answer(annotation)
                for annotation in annotations
            ):
                return any(annotation["status"] == "resolved" for annotation in annotations)
            await listener.receive_events()


async def _read_annotations(store: AnnotationStore, session_id: str) -> list[JsonObject]:
    bodies = await store.list_annotations(SessionFilter(session_id), pending_only=False)
    return [decode(body) for body in bodies]


def _build_annotation(element: JsonObject, remark: Remark) -> JsonObject:
    return {
        **{name: value for name, value in element.items() if value is not None},
        "comment": remark.comment,
        "severity": remark.severity,
        "intent": "change",
        "authorId": CRITIC_AUTHOR_ID,
        "timestamp": int(time.time() * 1000),
    }


def _format_element(element: JsonObject) -> str:
    """Return one line that cannot close the prompt's `<page>` tag."""
    position = "at {x:.0f},{y:.0f} size {width:.0f}x{height:.0f}".format(**element["boundingBox"])
    styles = [
        declaration
        for declaration in element["computedStyles"].split("; ")
        if declaration.partition(":")[0] in _PROMPT_STYLES
    ]
    parts = [element["element"], position, element["accessibility"], *styles]
    return "; ".join(filter(None, parts)).replace("</page", "<\\/page")


def _strip_url_secrets(url: str) -> str:
    """Remove the credentials and the query."""
    return f"{urlsplit(url).scheme}://{get_page_key(url)}"
