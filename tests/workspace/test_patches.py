import asyncio
import base64
import codecs
import quopri
import re

import pytest
from hypothesis import example, given, settings

from patchloop.errors import PatchloopError
from patchloop.workspace import patches
from patchloop.workspace.git import run_git_bytes
from patchloop.workspace.patches import normalize_patch
from patchloop.workspace.tree import WorkTree
from tests.support.damage import corrupt_text
from tests.support.repos import commit_files, make_repo, run_git

LINES = "".join(f"line {number}\n" for number in range(20))
SOURCE = "one\n\n\ttwo\nold\nthree\n"
BASE_FILES = {
    "a": LINES,
    "b é.txt": "b\n\nc\n",
    "deleted": "x\n",
    "run.sh": "true\n",
    "dos": b"1\r\n2\r\n",
    "source": SOURCE,
}
MAIL_HEADER = f"From {'0' * 40} Mon Sep 17 00:00:00 2001\n".encode()


def create_tree(root):
    make_repo(root, BASE_FILES)
    return WorkTree(root, run_git(root, "rev-parse", "HEAD"))


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """HEAD changes one line of `source`."""
    tree = create_tree(tmp_path_factory.mktemp("repo"))
    commit_files(tree.root, {"source": SOURCE.replace("old", "new")})
    return tree


@pytest.fixture(scope="module")
def clean_patch(tree):
    return f"{run_git(tree.root, 'diff', tree.base, 'HEAD')}\n".encode()


@pytest.fixture(scope="module")
def complex_tree(tmp_path_factory):
    """Two commits with a rename, a deletion, a mode change, and binary, Latin-1 and CRLF data."""
    tree = create_tree(tmp_path_factory.mktemp("repo"))
    (tree.root / "run.sh").chmod(0o755)
    commit_files(tree.root, {"a": None, "dir/moved": LINES, "deleted": None, "bin": b"\0\xff\r\n"})
    commit_files(
        tree.root, {"b é.txt": b"\xe9\n\nc\n", "dos": b"1\r\n3\r\n", "dir/moved": LINES + "end"}
    )
    return tree


def replace_bytes(old, new):
    def damage_patch(patch):
        assert old in patch
        return patch.replace(old, new)

    return damage_patch


def encode_mail(transfer_encoding, encode_body):
    header = MAIL_HEADER + b"Content-Transfer-Encoding: %s\n\n" % transfer_encoding
    return lambda patch: header + encode_body(patch)


EDITOR_DAMAGE = {
    "none": lambda patch: patch,
    "BOM": lambda patch: codecs.BOM_UTF8 + patch,
    "CRLF": lambda patch: patch.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"),
    "no final newline": lambda patch: patch.rstrip(b"\n"),
    "Markdown fence": lambda patch: b"Try this:\n\n```diff\n" + patch + b"```\n",
}
REPAIRABLE_DAMAGE = {
    "quoted-printable mail": encode_mail(b"quoted-printable", quopri.encodestring),
    "base64 mail": encode_mail(b"base64", base64.encodebytes),
    "trailing whitespace stripped": replace_bytes(b"\n \n", b"\n\n"),
    "no git header": lambda patch: patch[patch.index(b"--- ") :],
    "no index line": lambda patch: re.sub(rb"index .*\n", b"", patch),
}
FATAL_DAMAGE = {
    "truncated hunk": (replace_bytes(b"+new\n three\n", b""), "corrupt patch"),
    "wrong line count": (replace_bytes(b"+1,5 @@", b"+1,9 @@"), "corrupt patch"),
    "no line prefix": (replace_bytes(b"\n one", b"\none"), "corrupt patch"),
    "wrong removed line": (replace_bytes(b"-old", b"-other"), "patch failed: source"),
    "tab converted to spaces": (replace_bytes(b"\t", b"    "), "patch failed: source"),
    "unknown path": (replace_bytes(b"/source", b"/missing"), "missing: does not exist"),
    "no file header": (lambda patch: patch[patch.index(b"@@") :], "contains no diff"),
    "UTF-16": (lambda patch: patch.decode().encode("utf-16"), "git diff --output FILE.*UTF-16"),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", EDITOR_DAMAGE)
@pytest.mark.parametrize("command", ["diff", "diff --no-prefix", "format-patch --stdout"])
async def test_saved_git_output_gives_the_original_change(complex_tree, tmp_path, damage, command):
    revisions = f"{complex_tree.base}..HEAD"
    patch = await run_git_bytes(complex_tree.root, *command.split(), "--binary", revisions)
    (tmp_path / "fix.patch").write_bytes(EDITOR_DAMAGE[damage](patch))
    normalized = await normalize_patch(complex_tree, tmp_path / "fix.patch")
    assert normalized == await complex_tree.diff_tree("HEAD")


@pytest.mark.parametrize("damage", REPAIRABLE_DAMAGE)
async def test_repairable_damage_gives_the_original_change(tree, clean_patch, damage):
    assert await normalize_patch(tree, REPAIRABLE_DAMAGE[damage](clean_patch)) == clean_patch


@pytest.mark.parametrize("damage", FATAL_DAMAGE)
async def test_fatal_damage_is_rejected_with_its_cause(tree, clean_patch, damage):
    damage_patch, message = FATAL_DAMAGE[damage]
    with pytest.raises(PatchloopError, match=message):
        await normalize_patch(tree, damage_patch(clean_patch))


async def test_colour_codes_are_removed_and_other_bytes_are_kept(complex_tree):
    options = ("--color", "--binary", "--ws-error-highlight=none")
    patch = await run_git_bytes(complex_tree.root, "diff", *options, complex_tree.base, "HEAD")
    assert patch.startswith(b"\x1b[")
    assert await normalize_patch(complex_tree, patch) == await complex_tree.diff_tree("HEAD")


async def test_outdated_context_is_merged(tree, clean_patch, tmp_path):
    newer_tree = create_tree(tmp_path)
    newer_tree.base = commit_files(tmp_path, {"source": SOURCE.replace("one", "first")})
    commit_files(tmp_path, {"source": SOURCE.replace("one", "first").replace("old", "new")})
    assert await normalize_patch(newer_tree, clean_patch) == await newer_tree.diff_tree("HEAD")


@pytest.mark.parametrize("names", [("source.orig", "source"), ("old/source", "new/source")])
async def test_unified_diff_is_converted(tree, clean_patch, names):
    header = "--- {}\t2020-01-01\n+++ {}\t2020-01-02\n".format(*names).encode()
    patch = header + clean_patch[clean_patch.index(b"@@") :]
    assert await normalize_patch(tree, patch) == clean_patch


COMMIT_MESSAGE = "Subject: [PATCH] Fix source\n\nReplace old with new.\n---\n source | 2 +-\n"
TWO_FILE_DIFF = (
    "diff --git a/deleted b/moved\nrename from deleted\nrename to moved\n"
    "diff --git a/run.sh b/run.sh\n--- a/run.sh\n+++ b/run.sh\n@@ -1 +1 @@\n-true\n+false\n"
)


@pytest.mark.slow
@settings(max_examples=15)
@given(message=corrupt_text(COMMIT_MESSAGE))
def test_corrupt_commit_message_does_not_affect_the_change(tree, clean_patch, message):
    mail = MAIL_HEADER + f"{message}\n\n".encode() + clean_patch
    assert asyncio.run(normalize_patch(tree, mail)) == clean_patch


@pytest.mark.slow
@settings(max_examples=20)
@given(diff=corrupt_text(TWO_FILE_DIFF))
@example(diff=TWO_FILE_DIFF)
def test_corrupt_diff_is_rejected_or_changes_only_lines_that_it_lists(tree, diff):
    try:
        normalized = asyncio.run(normalize_patch(tree, diff.encode()))
    except PatchloopError as error:
        assert diff != TWO_FILE_DIFF
        assert re.search("(does not apply|contains no diff).*`git diff", str(error), re.DOTALL)
    else:
        changed_lines = re.findall(rb"(?m)^[-+](?!-- |\+\+ ).*", normalized)
        assert set(changed_lines) <= set(diff.encode().split(b"\n"))
        assert asyncio.run(normalize_patch(tree, normalized)) == normalized


async def test_blank_patch_is_an_empty_change(tree):
    assert await normalize_patch(tree, b"\n") == b""


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        (b"Hello", "contains no diff"),
        (b"--- /dev/null\n+++ b/../out\n@@ -0,0 +1 @@\n+new\n", "does not apply.*invalid path"),
        (b"--- /dev/null\n+++ b/a\n@@ -0,0 +1 @@\n+new\n", "does not apply.*already exists"),
    ],
)
async def test_invalid_patch_is_rejected(tree, patch, message):
    with pytest.raises(PatchloopError, match=message):
        await normalize_patch(tree, patch)


async def test_missing_file_is_reported(tree, tmp_path):
    with pytest.raises(PatchloopError, match="Cannot read"):
        await normalize_patch(tree, tmp_path / "missing")


async def test_oversized_file_is_rejected(tree, monkeypatch):
    monkeypatch.setattr(patches, "MAX_PATCH_BYTES", 10)
    with pytest.raises(PatchloopError, match="is over"):
        await normalize_patch(tree, tree.root / "a")
