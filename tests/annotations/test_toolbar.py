import base64
import json
import re

import pytest
from playwright.sync_api import expect

from tests.annotations.sites import (
    annotate_element,
    list_page_annotations,
    make_static_repo,
    open_page,
    serve_directory,
)
from tests.support.polling import wait_until
from tests.support.server import find_free_port, run_server

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="window.ran = 1"><b>bold</b>'


@pytest.fixture
def page_url(shared_server, tmp_path, page):
    """Open the static page with a connected toolbar, and return its URL."""
    with serve_directory(make_static_repo(tmp_path, shared_server.port)) as url:
        open_page(page, url)
        yield url


def wait_for_annotations(server, url, expected_count=1):
    wait_until(lambda: len(list_page_annotations(server, url)) == expected_count)
    return list_page_annotations(server, url)


def wait_until_pinned(page, selector):
    page.wait_for_function(
        """(selector) => {
          const { shadowRoot } = document.querySelector("patchloop-toolbar");
          const pin = shadowRoot.querySelector(".pin")?.getBoundingClientRect();
          const { right, top } = document.querySelector(selector).getBoundingClientRect();
          return pin && Math.hypot(pin.left - right, pin.bottom - top) < 8;
        }""",
        arg=selector,
    )


def test_click_records_the_element_and_the_draft_survives_a_reload(shared_server, page_url, page):
    page.get_by_role("button", name="Annotate").click()
    page.click("#buy")
    expect(page.locator(".target-summary")).to_have_text('button "Buy"')
    page.get_by_role("radio", name="Change").check()
    page.get_by_role("radio", name="Blocking").check()
    page.get_by_role("textbox", name="Note").fill("Make it grün")
    page.reload()  # a dev server may reload the page while the user types
    page.get_by_role("button", name="Add note").click()

    [annotation] = wait_for_annotations(shared_server, page_url)
    assert (annotation["comment"], annotation["intent"], annotation["severity"]) == (
        "Make it grün",
        "change",
        "blocking",
    )
    assert (annotation["element"], annotation["elementPath"]) == ('button "Buy"', "#buy")
    assert annotation["boundingBox"] == page.locator("#buy").bounding_box()
    assert annotation["cssClasses"] == "big, primary"
    assert annotation["accessibility"] == 'aria-label="Buy a bike", focusable'
    assert "background-color: rgb(128, 128, 128)" in annotation["computedStyles"]
    assert "Hand-built wheels" in annotation["nearbyText"]


def test_pin_follows_its_element_through_scrolling_and_navigation(page_url, page):
    annotate_element(page, page.locator("#buy"), "Green")
    expect(page.locator(".pin.pending")).to_be_visible()
    wait_until_pinned(page, "#buy")
    page.evaluate("scrollTo(0, 90); intro.style.height = '150px'")
    wait_until_pinned(page, "#buy")
    page.evaluate("history.pushState(null, '', '/cart')")
    expect(page.locator(".pin")).to_have_count(0)
    page.go_back()
    wait_until_pinned(page, "#buy")
    page.reload()
    wait_until_pinned(page, "#buy")


def test_page_receives_clicks_only_while_the_picker_is_inactive(page_url, page):
    annotate_element(page, page.locator("#buy"), "Green")
    assert page.evaluate("window.bought") is None
    page.click("#buy", position={"x": 3, "y": 35})
    assert page.evaluate("window.bought") == 1


def test_keyboard_conversation_renders_markup_as_text(shared_server, page_url, page):
    for key in ("Alt+a", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    page.keyboard.type(f"{MARKUP}\n")
    [annotation] = wait_for_annotations(shared_server, page_url)
    path = f"/annotations/{annotation['id']}"
    assert annotation["elementPath"] == "#intro"

    shared_server.post_json(f"{path}/acknowledge")
    expect(page.locator(".pin")).to_have_accessible_name(re.compile("In progress"))
    shared_server.post_json(f"{path}/thread", role="agent", content=f"Which {MARKUP}?")
    expect(page.locator(".pin")).to_have_text("?")
    page.keyboard.press("Alt+n")
    page.keyboard.press("Enter")
    expect(page.locator(".message p")).to_have_text([MARKUP, f"Which {MARKUP}?"])
    page.keyboard.type("The first\n")
    [answered] = shared_server.post_json("/watch", sessionId=annotation["sessionId"])["annotations"]
    assert answered["thread"][-1]["content"] == "The first"

    page.keyboard.type("Half a repl")
    shared_server.post_json(f"{path}/resolve", summary="Reworded")
    expect(page.get_by_role("heading", name="Resolved")).to_be_visible()
    expect(page.get_by_role("textbox", name="Reply")).to_have_value("Half a repl")
    expect(page.get_by_role("textbox", name="Reply")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def test_selected_text_and_a_pasted_picture_are_recorded(shared_server, page_url, page):
    box, png = page.locator("#intro").bounding_box(), page.locator("h1").screenshot()
    page.get_by_role("button", name="Annotate").click()
    page.mouse.move(box["x"] + 1, box["y"] + 8)
    page.mouse.down()
    page.mouse.move(box["x"] + 500, box["y"] + 8, steps=3)
    page.mouse.up()
    page.get_by_role("textbox", name="Note").evaluate(
        """(textarea, png) => {
          const clipboardData = new DataTransfer();
          const bytes = Uint8Array.from(atob(png), (character) => character.charCodeAt(0));
          clipboardData.items.add(new File([bytes], "a.png", { type: "image/png" }));
          textarea.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
        }""",
        base64.b64encode(png).decode(),
    )
    expect(page.locator(".gallery img")).to_have_js_property("naturalWidth", box["width"])
    page.keyboard.type("Reword\n")
    [annotation] = wait_for_annotations(shared_server, page_url)
    assert annotation["selectedText"] == "Hand-built wheels since 1987."
    assert shared_server.http.get(annotation["pictures"][0]["url"]).content == png


def test_annotation_can_be_edited_and_deleted(shared_server, page_url, page):
    annotate_element(page, page.locator("#intro"), "Reword")
    page.locator(".pin.pending").click()
    page.get_by_role("button", name="Edit note").click()
    page.keyboard.type(" this\n")
    expect(page.locator(".message p")).to_have_text("Reword this")
    assert wait_for_annotations(shared_server, page_url)[0]["comment"] == "Reword this"
    page.get_by_role("button", name="Delete note").click()
    wait_for_annotations(shared_server, page_url, 0)


def test_field_values_are_not_recorded(shared_server, page_url, page):
    annotate_element(page, page.locator("[type=password]"), "Wider")
    page.evaluate("const field = login.elements[0]; field.type = 'text'; field.select()")
    annotate_element(page, page.locator("#login"), "Tighter")
    annotations = wait_for_annotations(shared_server, page_url, 2)
    assert 'label="Password"' in annotations[0]["accessibility"]
    assert "hunter2" not in json.dumps(annotations)


def test_pin_is_hidden_when_its_element_scrolls_out_of_a_container(shared_server, page_url, page):
    annotate_element(page, page.get_by_text("One", exact=True), "In a scroll container")
    expect(page.locator(".pin.pending")).to_be_visible()
    page.evaluate("list.scrollTop = 200")
    expect(page.locator(".pin.pending")).to_be_hidden()
    [annotation] = wait_for_annotations(shared_server, page_url)
    assert annotation["elementPath"] == "#list > p:nth-of-type(1)"


@pytest.mark.parametrize(
    ("setup_script", "text", "expected_selector"),
    [
        (
            "intro.attachShadow({mode: 'open'}).innerHTML = '<i>a</i><i>Inner</i>'",
            "Inner",
            "#intro >>> :host > i:nth-of-type(2)",
        ),
        ("document.querySelector('dialog').showModal()", "Pay", "body > dialog > button"),
    ],
    ids=["shadow-root", "disabled-in-modal-dialog"],
)
def test_selector_finds_the_element(
    shared_server, page_url, page, setup_script, text, expected_selector
):
    page.evaluate(setup_script)
    annotate_element(page, page.get_by_text(text), "Bigger")
    [annotation] = wait_for_annotations(shared_server, page_url)
    assert annotation["elementPath"] == expected_selector
    expect(page.locator(".pin.pending:not([data-detached])")).to_be_visible()


def test_theme_and_side_persist_after_a_reload(page_url, page):
    page.keyboard.press("Alt+n")
    expect(page.get_by_text("No notes on this page")).to_be_visible()
    page.get_by_role("button", name="Switch light and dark").click()
    page.get_by_role("button", name="Move to the other side").click()
    page.reload()
    expect(page.locator(".overlay[data-theme=dark][data-side=left]")).to_be_attached()


def test_annotations_written_offline_are_sent_after_reconnecting(page, tmp_path):
    port = find_free_port()
    with serve_directory(make_static_repo(tmp_path, port)) as url:
        with run_server(port=port):
            open_page(page, url)
        annotate_element(page, page.locator("#buy"), "First")
        page.reload()
        annotate_element(page, page.locator("h1"), "Second")
        expect(page.locator(".pin.unsent")).to_have_count(2)
        with run_server(port=port) as server:
            expect(page.locator(".pin.pending")).to_have_count(2)
            assert [
                annotation["comment"] for annotation in wait_for_annotations(server, url, 2)
            ] == ["First", "Second"]


def test_toolbar_uses_the_login_cookie(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHLOOP_SERVER_TOKEN", "a-token-of-some-length")
    with run_server() as server, serve_directory(make_static_repo(tmp_path, server.port)) as url:
        page.goto(server.url)
        page.get_by_label("token").fill("a-token-of-some-length")
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Log in")).to_have_count(0)
        open_page(page, url.replace("localhost", "127.0.0.1"))
        annotate_element(page, page.locator("#buy"), "Green")
        expect(page.locator(".pin.pending")).to_have_count(1)
