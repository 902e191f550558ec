"""Convert a user's patch file into a canonical git patch against the base commit.

`git apply` does the parsing. This module only undoes what editors, terminals and mail do to a
patch. unidiff does not fit here: it needs decoded text, and misreads CRLF headers.
"""

import codecs
import re
from collections.abc import Iterator
from email import message_from_bytes
from pathlib import Path

from patchloop.errors import PatchloopError
from patchloop.text import strip_ansi
from patchloop.workspace.git import GitError
from patchloop.workspace.tree import WorkTree

MAX_PATCH_BYTES = 100_000_000
_MAIL_BOUNDARY = re.compile(rb"(?m)^(?=From [0-9a-f]{40,64} \w{3} \w{3} )")
_FILE_HEADER = re.compile(rb"(?m)^(diff --git |--- .*\n\+\+\+ )")
_CRLF_FILE_BOUNDARY = re.compile(rb"(?m)(?<=\r\n)(?=diff --git .*\r$)")
_CRLF_HEADER_LINE = re.compile(rb"(?m)^((?:[a-z]+|---|\+\+\+|@@) .*)\r$")


async def normalize_patch(tree: WorkTree, patch: Path | bytes) -> bytes:
    """Accept the output of `git diff`, `diff -u` or `git format-patch`, also with a BOM or CRLF."""
    data = patch if isinstance(patch, bytes) else read_patch_file(patch)
    if len(data) > MAX_PATCH_BYTES:
        raise PatchloopError(f"The patch is over {MAX_PATCH_BYTES // 10**6} MB. Split it.")
    data = data.removeprefix(codecs.BOM_UTF8)
    if not data.strip():
        return b""
    if data.lstrip().startswith(b"\x1b["):
        data = strip_ansi(data.decode("latin-1")).encode("latin-1")  # preserves every other byte
    mail_bodies = map(_decode_mail_body, _MAIL_BOUNDARY.split(data))
    diffs = [body for body in mail_bodies if _FILE_HEADER.search(body)]
    if not diffs:
        name = patch if isinstance(patch, Path) else "The patch"
        raise PatchloopError(
            f"{name} contains no diff in UTF-8. Create one with `git diff --output FILE`. "
            "UTF-16, which `>` writes in Windows PowerShell, is not supported."
        )
    tree_id = tree.base
    for diff in diffs:
        # If an editor converted the whole patch to CRLF, each file may need a different repair.
        file_diffs = [part for part in _CRLF_FILE_BOUNDARY.split(diff) if _FILE_HEADER.search(part)]
        tree_id = await _apply_file_diffs(tree, tree_id, file_diffs)
    return await tree.diff_tree(tree_id)


def read_patch_file(path: Path) -> bytes:
    """Read at most `MAX_PATCH_BYTES + 1` bytes, which is enough to detect an oversized file."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_PATCH_BYTES + 1)
    except OSError as error:
        raise PatchloopError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _decode_mail_body(mail: bytes) -> bytes:
    """Undo a base64 or quoted-printable transfer encoding. Return other input unchanged."""
    headers = re.split(rb"\r?\n\r?\n", mail, maxsplit=1)[0]
    if re.search(rb"(?im)^Content-Transfer-Encoding: *(base64|quoted-printable)", headers):
        payload = message_from_bytes(mail).get_payload(decode=True)
        return payload if isinstance(payload, bytes) else mail
    return mail


async def _apply_file_diffs(tree: WorkTree, tree_id: str, file_diffs: list[bytes]) -> str:
    """Apply `file_diffs` in one call, or bisect them if no single variant fits them all."""
    try:
        return await _apply_first_matching_variant(tree, tree_id, b"".join(file_diffs))
    except PatchloopError:
        if len(file_diffs) < 2:
            raise
    middle = len(file_diffs) // 2
    tree_id = await _apply_file_diffs(tree, tree_id, file_diffs[:middle])
    return await _apply_file_diffs(tree, tree_id, file_diffs[middle:])


async def _apply_first_matching_variant(tree: WorkTree, tree_id: str, diff: bytes) -> str:
    errors = []
    for variant, options in _generate_variants(diff if diff.endswith(b"\n") else diff + b"\n"):
        try:
            return await tree.apply_to_tree(tree_id, variant, *options)
        except GitError as error:
            errors.append(error)
    raise PatchloopError(
        f"The patch does not apply to {tree.base[:10]} ({errors[0].reason}). "
        "Recreate it with `git diff --binary`, or specify its base commit with --base."
    )


def _generate_variants(diff: bytes) -> Iterator[tuple[bytes, tuple[str, ...]]]:
    """Yield each repair of `diff` with its `git apply` options, the most probable one first."""
    variants = [diff]
    if re.search(rb"(?m)^(diff --git |\+\+\+ ).*\r$", diff):  # git never ends a header with CRLF
        variants = [diff.replace(b"\r\n", b"\n"), _CRLF_HEADER_LINE.sub(rb"\1", diff)]
    strip_option = "-p1" if _has_path_prefixes(variants[0]) else "-p0"
    for variant in variants:
        yield variant, (strip_option,)
    yield variants[0], (strip_option, "--3way")


def _has_path_prefixes(diff: bytes) -> bool:
    """Return whether the paths in `diff` start with a pair of prefixes such as `a/` and `b/`."""
    if git_header := re.search(rb"(?m)^diff --git (.*)", diff):
        return bool(re.match(rb'"?(\w)/.* "?(?!\1)\w/', git_header[1]))
    # The first component of the old and the new path. It is empty for `/dev/null`.
    prefix_pairs = re.findall(rb'(?m)^--- "?([^/\n]*)/.*\n\+\+\+ "?([^/\n]*)/', diff)
    return any(
        old != new and ((old and new) or old + new in (b"a", b"b")) for old, new in prefix_pairs
    )
