import shutil

import pytest

from patchloop.errors import Interruption, PatchloopError
from patchloop.github import publish
from tests.github.conftest import FIXED_FILES
from tests.support.github_server import TOKEN
from tests.support.repos import commit_files, run_git

pytestmark = pytest.mark.slow

BRANCH = "agent/fix"
ALTERNATIVE_FIX = FIXED_FILES | {"calc.py": FIXED_FILES["calc.py"].replace("a + b", "b + a")}


def read_branch_log(repo, log_format):
    return run_git(repo.path, "log", f"--format={log_format}", f"trunk..{BRANCH}")


@pytest.fixture
def checkout(repo, tmp_path):
    """A clone of `repo` with its own git identity and one unpushed commit."""
    directory = tmp_path / "checkout"
    run_git(tmp_path, "clone", "-q", repo.url, directory)
    run_git(directory, "config", "user.email", "work@example.invalid")
    commit_files(directory, {"private": "unpushed"})
    return directory


@pytest.mark.parametrize("sparse_responses", [False, True])
async def test_publish_opens_a_draft_against_the_default_branch(
    github, repo, make_run, sparse_responses
):
    github.sparse_responses = sparse_responses
    initial_branches = repo.branches
    run = await make_run(FIXED_FILES | {"logo é.bin": b"\0\xff\r\n"})
    await run.check_publishable()
    assert repo.branches == initial_branches

    publication = await run.publish_result()

    [pull] = repo.pulls
    assert (publication.url, publication.branch) == (pull["html_url"], BRANCH)
    assert (pull["draft"], pull["base"]["ref"]) == (True, "trunk")
    assert pull["title"] == "fix: add() subtracts"
    assert "Fixes #1" in pull["body"]
    assert not pull["body"].startswith("# ")
    assert repo.branches == initial_branches | {BRANCH: pull["head"]["sha"]}
    assert await run.context.tree.diff_tree(pull["head"]["sha"]) == run.result.patch
    assert read_branch_log(repo, "%an %ae %cn") == "Zoë User zoe@example.invalid Zoë User"
    assert read_branch_log(repo, "%B").startswith("fix: add() subtracts\n\nFixes #1\n")
    assert TOKEN not in (run.context.tree.root / ".git/config").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"status": "unproven", "allow_unproven": True},
        {"files": FIXED_FILES | {".github/notes.md": "x"}, "allow_github_changes": True},
        {"allow_ready_pr": True},
        {"base": "release"},
        {"force": True},
        {"text": "add() subtracts"},
    ],
    ids=lambda options: list(options)[-1],
)
async def test_publish_updates_only_the_run_branch(repo, publish_run, options):
    repo.drafts = "allow_ready_pr" not in options
    repo.push_commit("release", {"news": "1.0"})
    initial_branches = repo.branches
    await publish_run(**options)
    assert repo.branches == initial_branches | {BRANCH: repo.pulls[0]["head"]["sha"]}


async def test_author_defaults_to_the_token_owner(repo, publish_run, git_config_file):
    git_config_file.write_text("")
    await publish_run()
    assert read_branch_log(repo, "%an %ae") == "tess 7+tess@users.noreply.127.0.0.1"


async def test_unproven_result_is_labelled_and_closes_no_issue(repo, publish_run):
    await publish_run(status="unproven")
    assert repo.pulls[0]["title"].startswith("[unproven] ")
    assert "Fixes #" not in repo.pulls[0]["body"] + read_branch_log(repo, "%B")


async def test_republish_preserves_manual_changes(repo, make_run):
    run = await make_run()
    publication = await run.publish_result()
    repo.push_commit(BRANCH, {"note": "by a person"})
    expected_branches = repo.branches
    assert await run.publish_result() == publication
    repo.pulls[0]["body"] = "Rewritten by a person"  # this also removes the run's marker
    assert await run.publish_result() == publication
    assert repo.branches == expected_branches
    assert [pull["body"] for pull in repo.pulls] == ["Rewritten by a person"]


async def test_republish_does_not_recreate_a_closed_pull_request(repo, make_run):
    run = await make_run()
    publication = await run.publish_result()
    repo.pulls[0]["state"] = "closed"
    run_git(repo.path, "branch", "-D", BRANCH)
    assert await run.publish_result() == publication
    assert list(repo.branches) == ["trunk"]


async def test_another_worker_resumes_after_the_push(github, repo, make_run):
    run = await make_run()
    tree = run.context.tree
    other_clone = shutil.copytree(tree.root, tree.root.with_name("other-clone"))
    github.inject_fault("POST .*/pulls", 502, times=4)
    with pytest.raises(Interruption, match="502"):
        await run.publish_result()
    pushed_branches = repo.branches
    tree.root = other_clone
    await run.publish_result()
    assert (repo.branches, len(repo.pulls)) == (pushed_branches, 1)


async def test_post_with_a_lost_response_is_not_repeated(github, repo, publish_run):
    github.inject_fault("POST .*/pulls", 504, after_effect=True)
    assert (await publish_run()).url == repo.pulls[0]["html_url"]
    assert github.count_calls("POST") == 1


async def test_concurrently_opened_pull_request_is_reused(github, repo, publish_run):
    github.inject_fault("POST .*/pulls", 422, "A pull request already exists", after_effect=True)
    assert (await publish_run()).url == repo.pulls[0]["html_url"]


async def test_second_run_commits_on_top_of_the_first(repo, make_run, publish_run):
    await publish_run()
    first_sha = repo.branches[BRANCH]
    repo.push_commit("trunk", {"news": "moved on"})
    run = await make_run(ALTERNATIVE_FIX)
    await run.publish_result()
    [pull] = repo.pulls
    assert run.context.run_id in pull["body"]
    assert run_git(repo.path, "rev-parse", f"{BRANCH}^") == first_sha
    changed_paths = run_git(repo.path, "diff", "--name-only", f"trunk...{BRANCH}").split()
    assert changed_paths == list(FIXED_FILES)
    assert "b + a" in repo.read_file(BRANCH, "calc.py")


async def test_second_run_never_reverts_manual_commits(repo, make_run, publish_run):
    await publish_run()
    repo.push_commit(BRANCH, {"note": "by a person"})
    initial_branches = repo.branches
    run = await make_run(ALTERNATIVE_FIX)
    with pytest.raises(Interruption, match="pull/2 is already open"):
        await run.publish_result()
    assert repo.branches == initial_branches
    repo.pulls[0]["state"] = "closed"
    assert (await run.publish_result()).branch == f"{BRANCH}-2"


async def test_branch_name_in_use_gets_a_suffix(repo, make_run):
    existing_sha = repo.push_commit(BRANCH, {"note": "by a person"})
    run = await make_run()
    for _ in range(2):
        assert (await run.publish_result()).branch == f"{BRANCH}-2"
    assert (repo.branches[BRANCH], len(repo.pulls)) == (existing_sha, 1)


@pytest.mark.parametrize(
    ("second_files", "expected_branches"),
    [(FIXED_FILES, [BRANCH]), ({"other": "change"}, [BRANCH, f"{BRANCH}-2"])],
    ids=["same patch", "different patch"],
)
async def test_text_tasks_share_a_branch_only_for_the_same_patch(
    repo, publish_run, second_files, expected_branches
):
    await publish_run(text="Fix it")
    await publish_run(second_files, text="Fix it")
    assert [pull["head"]["ref"] for pull in repo.pulls] == expected_branches
    assert "Fixes #" not in repo.pulls[0]["body"]


async def test_description_counts_new_commits_on_the_base_branch(repo, make_run):
    run = await make_run()
    trunk_sha = repo.push_commit("trunk", {"news": "moved on"})
    await run.publish_result()
    assert repo.branches["trunk"] == trunk_sha
    assert read_branch_log(repo, "%P") == run.context.tree.base
    assert "Commits on the base branch since: 1." in repo.pulls[0]["body"]


async def test_base_option_selects_the_target_branch(repo, publish_run):
    repo.push_commit("release/1", {"version": "1"})
    await publish_run(base="release/1")
    assert repo.pulls[0]["base"]["ref"] == "release/1"


async def test_publish_without_write_access_uses_a_fork(github, repo, make_run):
    repo.can_push, repo.fork_not_found_count = False, 2
    run = await make_run()
    await run.check_publishable()
    assert github.count_calls("POST") == 0
    assert await run.publish_result() == await run.publish_result()
    [pull] = repo.pulls
    assert pull["head"]["repo"]["full_name"] == "tess/calc-1"
    assert "a + b" in github.repos["tess/calc-1"].read_file(BRANCH, "calc.py")
    assert list(repo.branches) == ["trunk"]


async def test_fork_timeout_is_resumable(repo, make_run, monkeypatch):
    repo.can_push = False
    run = await make_run()
    with monkeypatch.context() as patch:
        patch.setattr(publish, "FORK_TIMEOUT", 0)
        with pytest.raises(Interruption, match="fork tess/calc-1 is not ready"):
            await run.publish_result()
    assert (await run.publish_result()).url == repo.pulls[0]["html_url"]


@pytest.mark.parametrize(
    ("extra_fields", "expected_error"),
    [
        ({"has_pull_requests": False}, "turned off"),
        ({"pull_request_creation_policy": "collaborators_only"}, "collaborators only"),
        ({"allow_forking": False}, "cannot be forked"),
    ],
)
async def test_check_reports_a_pull_request_restriction(
    repo, make_run, extra_fields, expected_error
):
    repo.can_push, repo.extra_fields = False, extra_fields
    run = await make_run()
    with pytest.raises(PatchloopError, match=expected_error):
        await run.check_publishable()


async def test_validation_error_without_a_message_reports_field_and_code(repo, publish_run):
    repo.invalid_field = "head"
    with pytest.raises(Interruption, match="Validation Failed: head invalid"):
        await publish_run()


async def test_non_draft_pull_request_requires_allow_ready_pr(repo, publish_run):
    repo.drafts = False
    with pytest.raises(Interruption, match="--allow-ready-pr"):
        await publish_run()
    assert repo.pulls == []
    await publish_run(allow_ready_pr=True)
    assert repo.pulls[0]["draft"] is False


@pytest.mark.parametrize("path", [".github/workflows/ci.yml", ".GitHub/CODEOWNERS"])
async def test_github_directory_change_requires_allow_github_changes(repo, publish_run, path):
    with pytest.raises(Interruption, match="--allow-github-changes"):
        await publish_run({path: "x"})
    assert list(repo.branches) == ["trunk"]
    await publish_run({path: "x"}, allow_github_changes=True)
    assert repo.read_file(BRANCH, path) == "x"


async def test_check_reports_missing_push_permission(repo, make_run):
    repo.token_can_push = False
    run = await make_run()
    with pytest.raises(Interruption, match=r"Permission to acme/calc denied.*contents=write"):
        await run.check_publishable()


async def test_publish_reports_missing_pull_request_permission(github, repo, publish_run):
    headers = {"X-Accepted-GitHub-Permissions": "pull_requests=write"}
    github.inject_fault("POST", 403, "Resource not accessible", headers=headers)
    with pytest.raises(Interruption, match="pull_requests=write"):
        await publish_run()


async def test_check_reports_missing_token(repo, make_run, monkeypatch):
    run = await make_run()
    monkeypatch.delenv("GITHUB_TOKEN")
    with pytest.raises(PatchloopError, match="Publishing needs a token"):
        await run.check_publishable()


async def test_rejected_push_reports_the_server_message(repo, publish_run):
    hook = repo.path / "hooks/pre-receive"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\necho GH013: Commits must be signed\nexit 1\n")
    hook.chmod(0o755)
    with pytest.raises(Interruption, match="GH013: Commits must be signed"):
        await publish_run()


async def test_repository_renamed_during_the_run_must_be_allowed(
    github, repo, make_run, monkeypatch
):
    run = await make_run()
    github.rename_repo(repo, "stranger/sums")
    monkeypatch.setenv("PATCHLOOP_ALLOWED_REPOS", "acme/*")
    with pytest.raises(PatchloopError, match="moved to stranger/sums"):
        await run.publish_result()
    assert list(repo.branches) == ["trunk"]
    monkeypatch.delenv("PATCHLOOP_ALLOWED_REPOS")
    assert (await run.publish_result()).url == f"{github.url}/stranger/sums/pull/2"


async def test_unpushed_commits_of_a_checkout_are_not_published(repo, make_run, checkout):
    run = await make_run(repo=str(checkout), text="Fix add")
    for step in (run.check_publishable, run.publish_result):
        with pytest.raises(Interruption, match="other commits too"):
            await step()
    assert list(repo.branches) == ["trunk"]


async def test_checkout_publishes_to_its_origin_with_its_identity(repo, publish_run, checkout):
    initial_refs = run_git(checkout, "show-ref")
    await publish_run(repo=str(checkout), text="Fix add", base="origin/trunk")
    assert read_branch_log(repo, "%ae") == "work@example.invalid"
    assert run_git(checkout, "show-ref") == initial_refs


@pytest.mark.parametrize("allowed_write_count", [0, 1])
async def test_lost_lease_prevents_further_writes(repo, publish_run, allowed_write_count):
    call_count = 0

    async def confirm_lease():
        nonlocal call_count
        call_count += 1
        if call_count > allowed_write_count:
            raise Interruption("Lease lost")

    with pytest.raises(Interruption, match="Lease lost"):
        await publish_run(confirm_lease=confirm_lease)
    assert (len(repo.branches), repo.pulls) == (1 + allowed_write_count, [])
