"""`runs`, `show` and `prune`."""

import json
import os
import time

import pytest

from tests.support.repos import write_files


@pytest.fixture
def run_id(invoke_cli):
    result = invoke_cli("submit", "--repo", "acme/calc", "--issue", 1, "--json")
    return json.loads(result.stdout)["run_id"]


def test_runs_lists_pages_newest_first(invoke_cli):
    for issue_number in (1, 2, 3):
        invoke_cli("submit", "--repo", "acme/calc", "--issue", issue_number)
    first_page = invoke_cli("runs", "--limit", 2)
    subjects = [line.split()[-1] for line in first_page.stdout.splitlines()[1:]]
    assert subjects == ["acme/calc#3", "acme/calc#2"]
    cursor = first_page.stderr.split()[-1].rstrip(".")
    assert invoke_cli("runs", "--before", cursor).stdout.endswith("acme/calc#1\n")


@pytest.mark.slow
def test_runs_escapes_characters_that_stdout_cannot_encode(invoke_cli, cli):
    invoke_cli("submit", "--repo", "acme/calc", "--task", "合計")
    assert "\\u5408" in cli("runs", env=os.environ | {"PYTHONIOENCODING": "latin-1"}).stdout


def test_show_suggests_cancel_for_queued_run(invoke_cli, run_id):
    assert f"patchloop cancel {run_id}" in invoke_cli("show", run_id[:8]).stdout


def test_show_rejects_unknown_artifact(invoke_cli, run_id):
    result = invoke_cli("show", run_id, "--artifact", "../runs.sqlite")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "none yet" in result.stderr


@pytest.fixture
def workspace(invoke_cli, run_id, settings):
    """The workspace of a cancelled run, with a read-only link to an unrelated directory."""
    invoke_cli("cancel", run_id)
    read_only_directory = settings.workspaces / run_id / "repo/read-only"
    read_only_directory.mkdir(parents=True)
    (settings.workspaces / "unrelated").mkdir()
    (read_only_directory / "link").symlink_to(settings.workspaces / "unrelated")
    read_only_directory.chmod(0o500)
    return settings.workspaces / run_id


def test_prune_keeps_recent_workspace(invoke_cli, workspace):
    assert invoke_cli("prune").stdout == ""
    assert workspace.exists()


def test_prune_dry_run_only_lists_old_workspace(invoke_cli, workspace):
    assert invoke_cli("prune", "--older-than", 0, "--dry-run").stdout == f"{workspace}\n"
    assert workspace.exists()


def test_prune_deletes_only_workspaces_of_runs(invoke_cli, workspace, settings):
    invoke_cli("prune", "--older-than", 0)
    assert [path.name for path in settings.workspaces.iterdir()] == ["unrelated"]


def test_prune_deletes_unused_mirrors(invoke_cli, settings):
    mirrors = settings.caches / "mirrors"
    for name, age_days in [("old.js", 8), ("recent", 6)]:
        write_files(mirrors, {f"{name}.git/HEAD": "", f"{name}.lock": ""})
        os.utime(mirrors / f"{name}.git", (0, 0))
        os.utime(mirrors / f"{name}.lock", (0, time.time() - age_days * 86_400))

    assert invoke_cli("prune", "--dry-run").stdout == f"{mirrors / 'old.js.git'}\n"
    assert invoke_cli("prune").stdout == f"{mirrors / 'old.js.git'}\n"
    assert [path.parent.name for path in mirrors.glob("*/HEAD")] == ["recent.git"]
