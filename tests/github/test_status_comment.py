from patchloop.github import create_ports
from patchloop.runs.record import Run, RunRequest
from patchloop.settings import Settings


async def report_status(status, reporter=None, **fields):
    """Without a `reporter`, each call uses a new one, as a different worker would."""
    run = Run(
        run_id="run-1",
        status=status,
        artifacts_dir="",
        repo="acme/calc",
        created_at=0,
        updated_at=0,
        **fields,
    )
    reporter = reporter or create_ports(Settings.load()).reporter
    await reporter.report_progress(RunRequest(repo="acme/calc", issue=1), run)


async def test_one_comment_is_edited_when_the_status_changes(github, repo):
    github.page_size = 2
    for _ in range(3):
        repo.add_comment(1, "Me too")
    await report_status("queued")
    await report_status("running", stage="prove")
    await report_status("running", stage="prove")
    [comment] = repo.comments[1][3:]
    assert comment["body"].startswith("patchloop is working on this: prove.")
    assert github.count_calls("PATCH") == 1
    await report_status("approved", pr_url=f"{repo.url}/pull/2", cost_usd=None)
    assert f"{repo.url}/pull/2" in comment["body"]
    assert "Cost: unknown" in comment["body"]
    assert len(repo.comments[1]) == 4


async def test_lost_post_response_creates_no_duplicate_comment(github, repo):
    github.inject_fault("POST", 502, after_effect=True)
    await report_status("queued")
    assert len(repo.comments[1]) == 1


async def test_interruption_reason_is_not_published(repo):
    await report_status("interrupted", reason="The disk that holds /srv/runs is full.")
    [comment] = repo.comments[1]
    assert "/srv/runs" not in comment["body"]


async def test_mentions_and_references_in_the_reason_are_escaped(repo):
    await report_status("declined", reason="Ask @octocat; fixes #9")
    [comment] = repo.comments[1]
    assert "octocat" in comment["body"]
    assert "@octocat" not in comment["body"]
    assert "#9" not in comment["body"]


async def test_reporter_lists_the_comments_once(github, repo):
    reporter = create_ports(Settings.load()).reporter
    for stage in ("plan", "code", "prove"):
        await report_status("running", reporter, stage=stage)
    assert [call.method for call in github.calls] == ["GET", "POST", "PATCH", "PATCH"]


async def test_deleted_comment_is_recreated(repo):
    reporter = create_ports(Settings.load()).reporter
    await report_status("running", reporter, stage="plan")
    repo.comments[1].clear()
    await report_status("running", reporter, stage="review")
    [comment] = repo.comments[1]
    assert "review" in comment["body"]
