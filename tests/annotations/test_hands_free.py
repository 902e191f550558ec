import os
import signal
import threading

import pytest
from playwright.sync_api import expect

from tests.annotations.model_replies import (
    APPROVAL,
    APPROVED_CHANGE_TO_GREEN,
    PLAN,
    PLAN_AND_EDIT_TO_GREEN,
    build_answer,
    build_edit_replies,
)
from tests.annotations.sites import (
    STYLESHEET,
    annotate_element,
    list_page_annotations,
    open_page,
    serve_vite_app,
)
from tests.support.disk import fill_disk, run_on_tmpfs
from tests.support.polling import wait_until
from tests.support.repos import make_repo, run_git, write_files
from tests.support.server import find_free_port, run_server

pytestmark = pytest.mark.slow

TIMEOUT = 200


def wait_for_messages(server, annotation, message_count=1):
    """Return the annotation once its thread has `message_count` messages."""
    path = f"/annotations/{annotation['id']}"
    wait_until(lambda: len(server.get_json(path).get("thread", [])) >= message_count, TIMEOUT)
    return server.get_json(path)


def block_unscripted_request(model, reply):
    """After its script, the model sets `requested` and waits for `released` to send `reply`."""
    requested, released = threading.Event(), threading.Event()

    def reply_when_released(request):
        requested.set()
        released.wait(TIMEOUT)
        return reply

    model.default = reply_when_released
    return requested, released


def test_annotation_is_clarified_fixed_and_undone_in_the_toolbar(site, model, page):
    uncommitted_css = f"/* uncommitted */\n{STYLESHEET}"
    write_files(site.repo, {"style.css": uncommitted_css, "draft.txt": "untracked"})
    model.add(build_answer(summary="Unclear", decline_reason="Unclear", question="Which colour?"))
    model.add(*APPROVED_CHANGE_TO_GREEN)
    with site.run_server() as server:
        open_page(page, site.url)
        annotate_element(page, page.locator("#buy"), "Give it a colour")
        page.locator(".pin.question").click()
        expect(page.locator(".message.agent p")).to_have_text("Which colour?")
        page.keyboard.type("Green\n")
        expect(page.locator(".pin.resolved")).to_be_visible()
        fixed_css = uncommitted_css.replace("gray", "green")
        assert site.read_file("style.css") == fixed_css
        assert "The author adds: Green" in model.requests[1].last_text
        assert run_git(site.repo, "diff", "--cached") == ""

        expect(page.locator("figcaption")).to_have_text(["Before", "After"])
        before, after = (
            server.http.get(image.get_attribute("src")).content
            for image in page.locator("img").all()
        )
        assert before.startswith(b"\x89PNG")
        assert before != after

        write_files(site.repo, {"style.css": fixed_css.replace("green", "teal")})
        page.get_by_role("button", name="Undo").click()
        expect(page.get_by_role("alert")).to_contain_text("changed since")
        write_files(site.repo, {"style.css": f"/* later */\n{fixed_css}"})
        page.get_by_role("button", name="Undo").click()
        expect(page.locator(".pin.dismissed")).to_be_visible()
    assert site.read_file("style.css") == f"/* later */\n{uncommitted_css}"
    assert site.read_file("draft.txt") == "untracked"


def test_error_in_the_vite_preview_goes_back_to_the_coder(tmp_path, model, page):
    repo, component, port = tmp_path / "app", "src/BuyButton.jsx", find_free_port()
    model.add(PLAN, *build_edit_replies(component, "Buy<", "{label}<"))
    model.add(*build_edit_replies(component, "{label}", "Order"), APPROVAL)
    with serve_vite_app(repo, port) as url, run_server("--repo", repo, port=port):
        open_page(page, url)
        annotate_element(page, page.get_by_role("button", name="Buy"), "Say Order")
        expect(page.locator(".pin.resolved")).to_be_visible()
        expect(page.locator("main button")).to_have_text("Order")
    prompts = [request.last_text for request in model.requests]
    assert "<Shop> <BuyButton>" in prompts[0]
    assert f"sourceFile: {component}" in prompts[0]
    assert "label is not defined" in prompts[3]


def test_vue_and_svelte_components_are_recorded(tmp_path, page):
    port = find_free_port()
    with serve_vite_app(tmp_path / "app", port) as url, run_server(port=port) as server:
        open_page(page, url)
        for text in ("Your basket", "Five stars"):
            annotate_element(page, page.get_by_text(text), "Bigger")
        expect(page.locator(".pin.pending")).to_have_count(2)
        vue, svelte = list_page_annotations(server, url)
    assert (vue["components"], svelte["components"]) == ("<Basket>", "<Rating>")
    assert vue["sourceFile"].endswith("src/Basket.vue")
    assert svelte["sourceFile"] == "src/Rating.svelte:2"


@pytest.mark.parametrize(
    "server_args", [[], ["--preview-command", "false"]], ids=["in-preview", "on-live-page"]
)
def test_new_console_error_leaves_the_files_unchanged(
    site, model, chromium, monkeypatch, server_args
):
    monkeypatch.setenv("PATCHLOOP_MAX_FIX_ITERATIONS", "0")
    script = "console.error('A preexisting error');\nlet ready = 1;\n"
    write_files(site.repo, {"app.js": script})
    model.add(PLAN, *build_edit_replies("app.js", "= 1", "= missing()"), APPROVAL)
    with site.run_server(*server_args) as server:
        annotation = server.create_annotation(server.create_session(site.url))
        annotation = wait_for_messages(server, annotation)
    [message] = annotation["thread"]
    assert message["question"]
    assert message["content"].startswith("I changed nothing.")
    assert "missing is not defined" in message["content"]
    assert "preexisting" not in message["content"]
    assert "change" not in annotation
    assert site.read_file("app.js") == script


def test_change_that_cannot_be_reverted_is_reported_and_keeps_its_undo(site, model, chromium):
    def edit_the_applied_line():
        if site.read_file("app.js") == "let ready = missing();\n":
            write_files(site.repo, {"app.js": "let ready = missing(2);\n"})

    site.request_hooks.append(edit_the_applied_line)
    model.add(PLAN, *build_edit_replies("app.js", "= 1", "= missing()"), APPROVAL)
    with site.run_server("--preview-command", "false") as server:
        annotation = server.create_annotation(server.create_session(site.url))
        annotation = wait_for_messages(server, annotation)
    [message] = annotation["thread"]
    assert message["content"].startswith("My change is still in your files")
    assert "missing is not defined" in message["content"]
    assert annotation["change"] == {"files": ["app.js"]}
    assert site.read_file("app.js") == "let ready = missing(2);\n"


def check_apply_and_undo_on_full_disk(mount_point, page_url):
    repo = make_repo(mount_point / "shop", {"style.css": STYLESHEET})
    stylesheet, uncommitted_css = repo / "style.css", f"/* uncommitted */\n{STYLESHEET}"
    stylesheet.write_text(uncommitted_css)
    git_status = run_git(repo, "status", "--short")
    with run_server("--repo", repo, "--no-sandbox") as server:
        with fill_disk(mount_point):
            annotation = server.create_annotation(server.create_session(page_url))
            annotation = wait_for_messages(server, annotation)
        message = annotation["thread"][0]["content"]
        assert message.startswith("I could not apply the change."), message
        assert "No space left on device" in message, message
        assert "change" not in annotation
        assert stylesheet.read_text() == uncommitted_css
        assert run_git(repo, "status", "--short") == git_status

        path = f"/annotations/{annotation['id']}"
        server.post_json(f"{path}/thread", role="human", content="There is space now")
        resolved = wait_for_messages(server, annotation, message_count=3)
        assert resolved["change"] == {"files": ["style.css"]}, resolved

        with fill_disk(mount_point):
            response = server.http.post(f"{path}/undo")
        assert response.status_code == 503
        assert "No space left on device" in response.json()["error"]
        assert server.get_json(path) == resolved
        assert stylesheet.read_text() == uncommitted_css.replace("gray", "green")

        assert server.post_json(f"{path}/undo")["status"] == "dismissed"
        assert stylesheet.read_text() == uncommitted_css


def test_apply_and_undo_change_nothing_on_a_full_disk(site, model, tmp_path):
    model.add(*APPROVED_CHANGE_TO_GREEN, *APPROVED_CHANGE_TO_GREEN)
    run_on_tmpfs(tmp_path / "tmpfs", check_apply_and_undo_on_full_disk, site.untrusted_url)
    assert model.remaining == 0


def test_annotations_are_processed_by_priority(site, model):
    with site.run_server("--mode", "manual") as server:
        session_id = server.create_session(site.untrusted_url)
        rejected = server.create_annotation(session_id, severity="suggestion")
        declined = server.create_annotation(session_id, severity="important")
        question = server.create_annotation(
            session_id, severity="blocking", intent="question", comment="Why gray?"
        )
        approval = server.create_annotation(session_id, intent="approve")
    model.add("Because of style.css.")
    model.add(build_answer(summary="No", decline_reason="It is green already."))
    model.add(*PLAN_AND_EDIT_TO_GREEN, build_answer(decision="reject", comments=["Off brand."]))
    with site.run_server() as server:
        for annotation, expected_status, expected_prefix in [
            (question, "resolved", "Resolved: Because of style.css."),
            (declined, "dismissed", "Dismissed: It is green already."),
            (approval, "resolved", "Resolved: Noted. It stays as it is."),
            (rejected, "acknowledged", "I changed nothing. The review"),
        ]:
            processed = wait_for_messages(server, annotation)
            assert processed["status"] == expected_status
            assert processed["thread"][0]["content"].startswith(expected_prefix)
    assert run_git(site.repo, "status", "--short") == ""


def test_editing_an_annotation_restarts_its_job(site, model):
    model.add(*PLAN_AND_EDIT_TO_GREEN)
    review_requested, review_released = block_unscripted_request(model, APPROVAL)
    with site.run_server() as server:
        annotation = server.create_annotation(server.create_session(site.untrusted_url))
        assert review_requested.wait(TIMEOUT)
        model.add(PLAN, *build_edit_replies("style.css", "gray", "blue"), APPROVAL)
        server.http.patch(f"/annotations/{annotation['id']}", json={"comment": "No, blue"})
        annotation = wait_for_messages(server, annotation)
        review_released.set()
    assert "Not seen in a browser" in annotation["thread"][0]["content"]
    assert site.read_file("style.css") == STYLESHEET.replace("gray", "blue")


def test_concurrent_edit_by_the_user_is_not_overwritten(site, model):
    model.add(*PLAN_AND_EDIT_TO_GREEN)
    review_requested, review_released = block_unscripted_request(model, APPROVAL)
    with site.run_server() as server:
        annotation = server.create_annotation(server.create_session(site.untrusted_url))
        assert review_requested.wait(TIMEOUT)
        write_files(site.repo, {"style.css": STYLESHEET.replace("gray;", "gray; margin: 0;")})
        model.add(*APPROVED_CHANGE_TO_GREEN)
        review_released.set()
        assert wait_for_messages(server, annotation)["status"] == "resolved"
    assert site.read_file("style.css") == STYLESHEET.replace("gray;", "green; margin: 0;")


def test_element_missing_from_a_new_page_load_gets_no_pictures(site, model, chromium):
    model.add(*APPROVED_CHANGE_TO_GREEN)
    with site.run_server() as server:
        session_id = server.create_session(site.url)
        annotation = server.create_annotation(session_id, elementPath="#account")
        annotation = wait_for_messages(server, annotation)
    [message] = annotation["thread"]
    assert annotation["status"] == "resolved"
    assert "pictures" not in message
    assert "logged out" in message["content"]


def test_sigint_during_a_job_makes_the_annotation_pending(site, model, chromium):
    plan_requested, plan_released = block_unscripted_request(model, PLAN)
    with run_server("--repo", site.repo, start_new_session=True) as server:
        annotation = server.create_annotation(server.create_session(site.url))
        assert plan_requested.wait(TIMEOUT)
        os.killpg(server.process.pid, signal.SIGINT)
        server.process.wait(TIMEOUT)
    plan_released.set()
    assert server.process.returncode == 0
    with site.run_server("--mode", "manual") as server:
        [pending] = server.get_json("/pending")["annotations"]
    assert pending["id"] == annotation["id"]
