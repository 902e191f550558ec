"""The dashboard in the real server, with Chromium where a test needs a browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from patchloop.runs.database import RunDatabase
from patchloop.settings import Settings
from tests.support.github_server import github  # noqa: F401
from tests.support.runs import (
    HTML_INJECTION,
    SHELL_PROJECT,
    BackgroundProcess,
    StatelessModel,
    insert_run,
    parse_metrics,
)
from tests.support.server import run_server

pytestmark = pytest.mark.slow

TIMEOUT_MS = 120_000


@pytest.fixture
def page():
    """A phone-sized page. A script error or a CSP violation fails the test."""
    if not (path := shutil.which("chromium")):
        pytest.skip("Chromium is not installed. Run scripts/tools/chromium.")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=path) as browser:
        expect.set_options(timeout=TIMEOUT_MS)
        page, errors = browser.new_page(viewport={"width": 360, "height": 740}), []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line))
        yield page
        assert errors == []


@pytest.fixture
def database():
    database = RunDatabase(Settings.load())
    yield database
    database.close()


def fetch_metrics(server):
    return parse_metrics(server.http.get("/metrics").text)


def fits_viewport(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_run_is_submitted_followed_published_and_exported(page, github, model, cli, tmp_path):  # noqa: F811
    remote = github.add_repo("acme/calc", SHELL_PROJECT)
    issue = remote.add_issue("add() subtracts", "`add(1, 2)` gives -1.")
    model.default = stateless_model = StatelessModel()
    stateless_model.blocked_step = "coder/2"
    badge = page.locator(".outcome .badge")
    with run_server() as server:
        page.goto(server.url)
        page.get_by_role("link", name="Start the first run").click()
        page.get_by_label("Issue or repository").fill(issue["html_url"])
        page.get_by_role("button", name="Start").click()
        expect(page.get_by_text("No worker is running")).to_be_visible()
        page.get_by_role("button", name="Cancel").click()
        expect(badge).to_have_text("Interrupted")
        page.get_by_role("button", name="Resume").click()
        expect(badge).to_have_text("Queued")

        worker = BackgroundProcess(tmp_path / "worker", "worker")
        try:
            # The page updates without a reload, and keeps the user's <details> open.
            expect(page.locator(".outcome")).to_contain_text("Code")
            expect(page.locator("#summary")).to_contain_text("$0.0105")
            page.locator("#conversation-planner > summary").click()
            assert fetch_metrics(server)["patchloop_runs", "running"] == 1
            assert "<b>Code</b>" in server.http.get("/").text
            stateless_model.unblock_requests()
            expect(badge).to_have_text("Approved")
            expect(page.locator("#conversation-planner")).to_have_attribute("open", "")
            expect(page.locator(".tests tbody tr")).to_contain_text("fails → passes")
            expect(page.locator(".diff .added .keyword").first).to_have_text("$((")
            expect(page.locator("#review")).to_contain_text("Right.")
            assert fits_viewport(page)
            assert remote.pulls == []

            page.get_by_role("button", name="Publish as a draft").click()
            link = page.get_by_role("link", name="Pull request #2")
            expect(link).to_be_visible()
            assert link.get_attribute("href") == remote.pulls[0]["html_url"]
            assert remote.pulls[0]["draft"]
            assert stateless_model.repeated_steps == []
            assert fetch_metrics(server)["patchloop_workers",] == 1
        finally:
            stateless_model.unblock_requests()
            worker.kill()
    expect(page.locator("#offline")).to_be_visible()

    html_path, requested_urls = tmp_path / "run.html", []
    html_path.write_text(cli("show", page.url.rpartition("/")[2], "--html").stdout)
    page.goto("about:blank")
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(html_path.as_uri())
    expect(page.locator(".diff .removed")).to_contain_text("a - b")
    expect(page.locator(".navbar nav")).to_have_css("display", "flex")
    assert page.locator("script, form, [href^='/']").count() == 0
    assert requested_urls == [html_path.as_uri()]


def build_artifacts(text):
    """Return artifacts that have `text` in every field that the page shows."""
    list_fields = ("fail_to_pass", "pass_to_fail", "already_failing", "flaky", "weakened", "repeat")
    command = {"command": text, "side": text, "output": text, "passed": False, "exit_code": 1}
    tool_call = {"name": text, "arguments": {"path": text, text: [text]}}
    return {
        "issue_context.json": {"body": f"```\n{text}\n```\n{text}", "context": text},
        "plan.json": {"summary": text, "steps": [{"description": text}]}
        | {"acceptance_criteria": [text], "decline_reason": text, "question": text},
        "proof.json": {name: [text] for name in (*list_fields, "changed_expectations")}
        | {"verdict": "broken", "reason": text, "details": text, "tests_run": 1, "evidence": None},
        "test_result.json": {"commands": [command | {"duration_seconds": 1}]},
        "lint_result.json": {"passed": False, "commands": []}
        | {"findings": [{"file": text, "line": 1, "message": text}]},
        "review.json": {"decision": "reject", "comments": [text], "checklist": {text: False}},
        "proposed.patch": f"diff --git a/{text}.js b/{text}.js\n@@ -1 +1 @@ {text}\n"
        f"-{text}\n+{text}\u202e\n".encode(),
        "conversations/coder.json": [
            {"role": "user", "text": f"{text}\ud83d"},
            {"role": "assistant", "text": text, "tool_calls": [tool_call]},
            {"role": "tool", "tool": text, "text": text},
        ],
    }


def test_untrusted_text_is_escaped_and_fits_a_phone(page, database):
    text, script_url = f"{HTML_INJECTION} `{HTML_INJECTION}` {'w' * 200}", "javascript:void(0)"
    files = build_artifacts(text)
    run_id = insert_run(
        database,
        files=files,
        timeline=[(kind, text) for kind in ("stage", "tool", "notice", "status")],
        status="failed",
        **dict.fromkeys(("title", "reason", "model", "branch", "worker"), text),
        **dict.fromkeys(("url", "pr_url"), script_url),
    )
    run_path = f"/runs/{run_id}"
    with run_server() as server:
        picture = server.http.post(
            "/pictures", content=page.screenshot(), headers={"content-type": "image/png"}
        ).json() | {"label": HTML_INJECTION}
        annotation = server.create_annotation(
            comment=text, element=text, url=script_url, pictures=[picture]
        )
        server.post_json(f"/annotations/{annotation['id']}/thread", role="agent", content=text)
        overview_paths = ("/", f"/?repo={HTML_INJECTION}", f"/?before={HTML_INJECTION}")
        for path in (*overview_paths, run_path, "/notes"):
            page.goto(server.url + path)
            page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
            assert "<i class=injected>{{7*7}}" in page.inner_text("main"), path
            assert page.locator(".injected, [href^=javascript]").count() == 0, path
            assert fits_viewport(page), path
        expect(page.locator(".pictures img")).to_have_js_property("naturalWidth", 360)
        html = server.http.get(run_path).text
        assert "[U+202E]" in html
        assert "[U+D83D]" in html
        patch_response = server.http.get(f"{run_path}/artifacts/proposed.patch")
        assert patch_response.content == files["proposed.patch"]
        assert patch_response.headers["content-type"].startswith("text/plain")
        assert patch_response.headers["x-content-type-options"] == "nosniff"


def test_notes_page_accepts_an_oversized_page_number():
    with run_server() as server:
        assert server.http.get(f"/notes?page={'9' * 30}").status_code == 200


def test_every_route_requires_the_token_and_actions_require_the_same_origin(database, monkeypatch):
    monkeypatch.setenv("PATCHLOOP_SERVER_TOKEN", token := "a-token-of-some-length")
    run_path = f"/runs/{insert_run(database, status='queued', files={'plan.json': None})}"
    page_paths = ("/", "/new", "/notes", "/metrics", run_path, f"{run_path}/artifacts/plan.json")
    action_paths = [f"{run_path}/{name}" for name in ("cancel", "resume", "publish", "retry")]
    authorization = {"authorization": f"Bearer {token}"}
    cross_origin_headers = ({"origin": "http://localhost:3000"}, {"sec-fetch-site": "cross-site"})
    with run_server() as server:
        for path in page_paths:
            assert server.http.get(path).status_code == 401
            assert server.http.get(path, headers=authorization).status_code == 200
        for path in ("/new", *action_paths):
            assert server.http.post(path).status_code == 401
            for headers in cross_origin_headers:
                assert server.http.post(path, headers=authorization | headers).status_code == 403
        assert server.http.get(f"{run_path}/cancel", headers=authorization).status_code == 404
        same_origin = authorization | {"origin": server.url}
        assert server.http.post(f"{run_path}/cancel", headers=same_origin).status_code == 303
