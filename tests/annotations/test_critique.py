import re

import pytest
from playwright.sync_api import expect

from tests.annotations.model_replies import APPROVED_CHANGE_TO_GREEN, build_answer
from tests.annotations.sites import list_page_annotations, open_page
from tests.support.model_server import Reply, Usage
from tests.support.polling import wait_until
from tests.support.repos import run_git

pytestmark = pytest.mark.slow

BUY_BUTTON_INDEX = 3


def build_critique(comment):
    """Return a reply with one valid remark, and one for an element that does not exist."""
    invalid_remark = {"element": 999, "comment": "Out of range"}
    return build_answer(notes=[{"element": BUY_BUTTON_INDEX, "comment": comment}, invalid_remark])


def wait_for_log(server, text):
    wait_until(lambda: text in server.log_path.read_text(), 250)


def test_critique_annotates_the_opened_page_and_falls_back_to_text(site, model, page):
    model.add(Reply("This model accepts no images.", status=400), build_critique("Too dull"))
    with site.run_server("--mode", "critique") as server:
        open_page(page, site.url)
        expect(page.locator(".pin")).to_have_accessible_name(re.compile("Too dull"))
        [annotation] = server.get_json("/pending")["annotations"]
    assert annotation["elementPath"] == "#buy"
    assert "data:image/png" in str(model.requests[0].messages)
    assert "data:image/png" not in str(model.requests[1].messages)
    assert "hunter2" not in model.requests[1].last_text
    assert run_git(site.repo, "status", "--short") == ""


def test_failed_critique_is_retried_when_the_page_is_opened_again(site, model, chromium):
    model.add(*[Reply("Wrong key", status=401)] * 2, build_critique("Too dull"))
    with site.run_server("--mode", "critique", "--url", site.url) as server:
        wait_for_log(server, "Notes: 0")
        server.create_session(f"{site.url}?tab=2", reuse=True)
        wait_for_log(server, "Notes: 1")


def test_self_driving_stops_after_its_rounds(site, model, chromium):
    model.add(build_critique("Too dull"), *APPROVED_CHANGE_TO_GREEN)
    model.add(build_critique("Too small"), build_answer(summary="No", decline_reason="Big enough."))
    model.add(build_critique("Never requested"))
    with site.run_server("--mode", "self-driving", "--url", site.url, "--rounds", 2) as server:
        wait_for_log(server, "Notes: 2, rounds: 2")
    assert "(resolved)" in model.requests[5].last_text
    assert model.remaining == 1
    assert "green" in site.read_file("style.css")


def test_self_driving_stops_when_its_budget_is_spent(site, model, chromium):
    tool_calls = build_critique("Too dull").tool_calls
    model.add(Reply(tool_calls=tool_calls, usage=Usage(prompt=1_000_000)))
    model.add(*APPROVED_CHANGE_TO_GREEN)
    with site.run_server("--mode", "self-driving", "--url", site.url, "--budget-usd", 1) as server:
        wait_for_log(server, "Done with")
        [annotation] = list_page_annotations(server, site.url)
    assert "budget of $1 is spent" in annotation["thread"][0]["content"]
    assert len(model.requests) == 1
