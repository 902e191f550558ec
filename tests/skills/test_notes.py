import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from patchloop.skills import append_notes, get_notes_path
from patchloop.skills.notes import MAX_NOTES
from patchloop.workspace.repository import Repository


@pytest.fixture
def repository(repo):
    return Repository(str(repo))


@pytest.fixture
def notes_path(repository, settings):
    """A notes file in format 1, with one line by the user and one by a run."""
    path = get_notes_path(repository, settings)
    path.parent.mkdir(parents=True)
    return shutil.copy(Path(__file__).parent / "samples/notes-1.md", path)


async def test_notes_are_redacted_and_added_to_guidance(load_repo_skill, repository, settings):
    settings = replace(settings, github_token="ghp_0123456789abcdef")
    append_notes(repository, settings, ["Tests need\nghp_0123456789abcdef <!--", " "])
    assert (await load_repo_skill()).guidance.endswith("earlier runs:\n\n- Tests need [secret]")
    assert "ghp_" not in get_notes_path(repository, settings).read_text()


async def test_format_1_notes_are_read(load_repo_skill, notes_path):
    assert (await load_repo_skill()).guidance.endswith("billing code.\n- test_sync is flaky")


async def test_concurrent_appends_expire_old_notes_and_keep_user_lines(
    load_repo_skill, repository, settings, notes_path
):
    notes = [f"note {number}" for number in range(MAX_NOTES)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda note: append_notes(repository, settings, [note]), notes * 2))
    guidance = (await load_repo_skill()).guidance
    user_line, *note_lines = guidance.partition("runs:\n\n")[2].split("\n")
    assert user_line == "Never touch the billing code."
    assert sorted(note_lines) == sorted(f"- {note}" for note in notes)


def test_append_preserves_user_lines_that_are_not_utf8(repository, settings, notes_path):
    notes_path.write_bytes(b"caf\xe9\x0cmenu\n")
    append_notes(repository, settings, ["note"])
    assert notes_path.read_bytes() == b"caf\xe9\x0cmenu\n- note <!-- run -->\n"
