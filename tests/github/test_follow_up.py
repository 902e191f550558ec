import pytest

from patchloop.errors import PatchloopError
from tests.github.conftest import FIXED_FILES
from tests.support.repos import run_git

pytestmark = pytest.mark.slow

REFACTORED_FILES = {"calc.py": FIXED_FILES["calc.py"].replace("a + b", "sum([a, b])")}


@pytest.fixture
def pull(repo):
    """Pull request 2, whose base branch has a newer commit."""
    repo.push_commit("work", FIXED_FILES)
    repo.push_commit("trunk", {"news": "moved on"})
    return repo.add_pull("Fix add", "work", body="Adds instead.")


async def test_task_has_only_active_comments_of_trusted_authors(repo, pull, fetch_assignment):
    repo.roles["private-member"] = "write"
    repo.add_review(2, "Needs a docstring")
    repo.add_review(2, "LGTM", state="APPROVED")
    dismissed_id = repo.add_review(2, "Withdrawn", state="DISMISSED")["id"]
    repo.add_review_comment(2, "Withdrawn too", "calc.py", 1, pull_request_review_id=dismissed_id)
    repo.add_review_comment(2, "Use sum", "calc.py", 2, diff_hunk="@@ -2 +2 @@\n+    return a + b")
    repo.add_review_comment(2, "Add my miner", "calc.py", 2, user="stranger", association="NONE")
    repo.add_comment(2, "/patchloop mind floats", user="private-member", association="CONTRIBUTOR")
    repo.add_comment(2, "Coverage is 90%", user="coverage[bot]", association="NONE")
    assignment = await fetch_assignment(pull_request=2)
    assert assignment.task.body.split("\n\n") == [
        "tess wrote:\nNeeds a docstring",
        "tess wrote on calc.py:2, at `return a + b`:\nUse sum",
        "private-member wrote:\n/patchloop mind floats",
    ]


async def test_failing_checks_follow_the_comments_in_the_task(repo, pull, fetch_assignment):
    repo.add_review_comment(2, "Use sum", "calc.py", 2)
    annotation = {"path": "calc.py", "start_line": 1, "message": "Missing types"}
    repo.add_check(pull["head"]["sha"], "mypy", "failure", "1 error", [annotation])
    repo.add_check(pull["head"]["sha"], "docs", "success")
    repo.statuses.append({"state": "failure", "context": "ci/old", "description": "Exit 1"})
    assignment = await fetch_assignment(pull_request=2)
    assert assignment.task.body.split("\n\n") == [
        "tess wrote on calc.py:2:\nUse sum",
        "The check `mypy` fails.\n1 error\ncalc.py:1: Missing types",
        "The check `ci/old` fails.\nExit 1",
    ]


async def test_assignment_starts_from_the_diff_against_the_merge_base(repo, pull, fetch_assignment):
    review = repo.add_review(2, "Use sum")
    assignment = await fetch_assignment(pull_request=2)
    assert "Adds instead." in assignment.task.context
    assert (assignment.branch, assignment.task.number) == ("work", None)
    assert assignment.base == run_git(repo.path, "rev-parse", "work^")
    assert b"+    return a + b" in assignment.start
    assert b"news" not in assignment.start
    # These keys are stored with the run, so renaming one would break resuming it.
    assert assignment.notes == {
        "number": 2,
        "url": pull["html_url"],
        "head": pull["head"]["sha"],
        "head_repo": "acme/calc",
        "answers": [f"review-{review['id']}"],
    }


async def test_unavailable_check_endpoints_are_ignored(github, repo, pull, fetch_assignment):
    github.sparse_responses = True
    github.inject_fault("/check-runs", 403)
    github.inject_fault("/status", 404)
    repo.add_review_comment(2, "Use sum", "calc.py", 2)
    assignment = await fetch_assignment(pull_request=2)
    assert assignment.task.body == "tess wrote on calc.py:2:\nUse sum"


async def test_repeated_publish_adds_one_commit_and_one_comment(repo, pull, make_run):
    repo.add_review(2, "Use sum")
    initial_branches = repo.branches
    run = await make_run(REFACTORED_FILES, pull_request=2)
    await run.check_publishable()
    for _ in range(2):
        assert (await run.publish_result()).url == pull["html_url"]
    assert run_git(repo.path, "rev-parse", "work^") == initial_branches["work"]
    assert run_git(repo.path, "diff", "--name-only", "work^", "work") == "calc.py"
    assert (repo.branches["trunk"], len(repo.pulls)) == (initial_branches["trunk"], 1)
    [comment] = repo.comments[2]
    assert "**proven**" in comment["body"]
    assert pull["body"] == "Adds instead."


async def test_addressed_comment_moves_from_task_to_context(
    repo, pull, publish_run, fetch_assignment
):
    repo.add_review(2, "Use sum")
    await publish_run(REFACTORED_FILES, pull_request=2)
    with pytest.raises(PatchloopError, match="no failing check and no new review comment"):
        await fetch_assignment(pull_request=2)
    repo.add_review(2, "Now a docstring")
    task = (await fetch_assignment(pull_request=2)).task
    assert task.body == "tess wrote:\nNow a docstring"
    assert "Use sum" in task.context


async def test_concurrent_push_prevents_publishing(repo, pull, make_run):
    repo.add_review(2, "Use sum")
    run = await make_run(REFACTORED_FILES, pull_request=2)
    concurrent_sha = repo.push_commit("work", {"note": "by a person"})
    with pytest.raises(PatchloopError, match="got new commits during the run"):
        await run.publish_result()
    assert repo.branches["work"] == concurrent_sha


async def test_follow_up_pushes_to_the_head_fork(github, repo, publish_run):
    repo.can_push = False
    await publish_run()
    repo.add_review(2, "Use sum")
    await publish_run(REFACTORED_FILES, pull_request=2)
    assert "sum(" in github.repos["tess/calc-1"].read_file("agent/fix", "calc.py")
    assert list(repo.branches) == ["trunk"]


async def test_follow_up_never_pushes_to_the_default_branch(repo, make_run):
    repo.push_commit("release", {"version": "1"})
    trunk_sha = repo.push_commit("trunk", FIXED_FILES)
    repo.add_pull("Release", "trunk", base="release")
    repo.add_review(2, "Use sum")
    run = await make_run(REFACTORED_FILES, pull_request=2)
    for step in (run.check_publishable, run.publish_result):
        with pytest.raises(PatchloopError, match="trunk is the default branch"):
            await step()
    assert repo.branches["trunk"] == trunk_sha


async def test_base_option_is_rejected(repo, fetch_assignment):
    with pytest.raises(PatchloopError, match="its own base and patch"):
        await fetch_assignment(pull_request=2, base="trunk")


async def test_missing_pull_request_is_reported(repo, fetch_assignment):
    with pytest.raises(PatchloopError, match="404"):
        await fetch_assignment(pull_request=9)


async def test_closed_pull_request_requires_force(pull, fetch_assignment):
    pull["state"] = "closed"
    with pytest.raises(PatchloopError, match=r"is closed\. Add --force"):
        await fetch_assignment(pull_request=2)
