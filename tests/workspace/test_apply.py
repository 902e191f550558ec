"""A patch changes a user's checkout completely or not at all."""

import errno
import itertools
import os
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from patchloop.workspace.apply import apply_patch_atomically
from patchloop.workspace.transaction import (
    FileContent,
    FileWriteError,
    PatchConflictError,
    RollbackError,
    write_files_atomically,
)
from tests.support.disk import fill_disk, run_on_tmpfs
from tests.support.repos import make_repo, run_git, write_files

LINES = b"".join(b"line %d\n" % number for number in range(3000))


def make_regular_file(data):
    return FileContent(data, "regular")


OLD_FILES = {
    "edited.txt": make_regular_file(LINES),
    "deleted/only.txt": make_regular_file(b"deleted\n"),
    "renamed from é.txt": make_regular_file(b"renamed\n" * 20),
    "binary.dat": make_regular_file(b"\0\xff\r\n"),
    "gains-exec.sh": make_regular_file(b"true\n"),
    "loses-exec.sh": FileContent(b"false\n", "executable"),
    "link": FileContent(b"edited.txt", "symlink"),
    "link-to-file": FileContent(b"binary.dat", "symlink"),
    "file-to-link": make_regular_file(b"was a file\n"),
    "file-to-directory": make_regular_file(b"becomes a directory\n"),
    "directory-to-file/nested/child": make_regular_file(b"was a child\n"),
    "sub/edited.txt": make_regular_file(b"old\r\n"),
}
NEW_FILES = {
    "edited.txt": make_regular_file(LINES + b"appended\n"),
    'new/renamed "to".txt': make_regular_file(b"renamed\n" * 20),
    "binary.dat": make_regular_file(b"\0\xfe\n"),
    "gains-exec.sh": FileContent(b"true\n", "executable"),
    "loses-exec.sh": make_regular_file(b"false\n"),
    "link": FileContent(b"missing", "symlink"),
    "link-to-file": make_regular_file(b"was a link\n"),
    "file-to-link": FileContent(b"sub", "symlink"),
    "file-to-directory/child": make_regular_file(b"is a child\n"),
    "directory-to-file": make_regular_file(b"was a directory\n"),
    "sub/edited.txt": make_regular_file(b"new\r\n"),
    "zz/added.txt": make_regular_file(b""),
}
FILE_CHANGES = dict.fromkeys(OLD_FILES) | NEW_FILES


def create_files(root, files):
    root.mkdir(exist_ok=True)
    for name, (data, file_type) in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if file_type == "symlink":
            path.symlink_to(os.fsdecode(data))
        else:
            path.touch(0o777 if file_type == "executable" else 0o666)
            path.write_bytes(data)
    return root


def read_state(root):
    """Return the mode and content of every path below `root`, including hidden ones."""
    state = {}
    for directory, directory_names, file_names in root.walk():
        for path in (directory / name for name in directory_names + file_names):
            mode = path.lstat().st_mode
            if stat.S_ISLNK(mode):
                content = path.readlink()
            else:
                content = path.read_bytes() if stat.S_ISREG(mode) else None
            state[str(path.relative_to(root))] = (mode, content)
    return state


def create_patch(directory, old_files, new_files):
    run_git(directory, "init", "--quiet", "--bare", "--template=", "objects.git")
    git_directory, trees = directory / "objects.git", []
    for name, files in [("old", old_files), ("new", new_files)]:
        work_tree = create_files(directory / name, files)
        run_git(work_tree, f"--git-dir={git_directory}", "--work-tree=.", "add", "--all")
        trees.append(run_git(git_directory, "write-tree"))
    command = ["git", "diff-tree", "-r", "-p", "-M", "--binary", *trees]
    return subprocess.run(command, cwd=git_directory, capture_output=True, check=True).stdout


@pytest.fixture(scope="module")
def patch(tmp_path_factory):
    return create_patch(tmp_path_factory.mktemp("patch"), OLD_FILES, NEW_FILES)


@pytest.fixture
def checkout(tmp_path):
    return create_files(tmp_path / "checkout", OLD_FILES)


@pytest.fixture
def expected_state(tmp_path):
    return read_state(create_files(tmp_path / "expected", NEW_FILES))


def add_uncommitted_work(checkout):
    make_repo(checkout, {"staged.txt": "committed\n"})
    write_files(checkout, {"staged.txt": "staged\n"})
    run_git(checkout, "add", "staged.txt")
    write_files(checkout, {"edited.txt": b"uncommitted\n" + LINES, "untracked.txt": "untracked\n"})


def assert_rejected_without_changes(checkout, patch, error_type, message):
    state = read_state(checkout)
    with pytest.raises(error_type, match=f"{message}.*nothing was changed"):
        apply_patch_atomically(checkout, patch)
    assert read_state(checkout) == state


def test_applies_every_kind_of_change(checkout, patch, expected_state):
    assert b"rename from" in patch
    apply_patch_atomically(checkout, patch)
    assert read_state(checkout) == expected_state


def test_preserves_uncommitted_work_and_git_directory(checkout, patch):
    add_uncommitted_work(checkout)
    git_state = read_state(checkout / ".git")
    apply_patch_atomically(checkout, patch)
    assert (checkout / "edited.txt").read_bytes() == b"uncommitted\n" + LINES + b"appended\n"
    assert (checkout / "staged.txt").read_text() == "staged\n"
    assert (checkout / "untracked.txt").read_text() == "untracked\n"
    assert read_state(checkout / ".git") == git_state


@pytest.mark.parametrize(
    ("name", "old_mode", "expected_mode"),
    [
        ("edited.txt", 0o600, 0o600),
        ("gains-exec.sh", 0o640, 0o750),
        ("loses-exec.sh", 0o700, 0o600),
    ],
)
def test_preserves_private_permissions(checkout, patch, name, old_mode, expected_mode):
    (checkout / name).chmod(old_mode)
    apply_patch_atomically(checkout, patch)
    assert stat.S_IMODE((checkout / name).stat().st_mode) == expected_mode


@pytest.mark.parametrize("attributes_file", ["sub/.gitattributes", ".git/info/attributes"])
def test_converts_line_endings_as_gitattributes_specify(tmp_path, attributes_file):
    checkout = make_repo(tmp_path / "checkout", {})
    write_files(checkout, {attributes_file: "*.bat text eol=crlf\n", "sub/a.bat": b"old\r\n"})
    apply_patch_atomically(checkout, b"--- a/sub/a.bat\n+++ b/sub/a.bat\n@@ -1 +1 @@\n-old\n+new\n")
    assert (checkout / "sub/a.bat").read_bytes() == b"new\r\n"


def test_conflicting_edit_changes_nothing(checkout, patch):
    write_files(checkout, {"sub/edited.txt": "edited by the user\n"})
    assert_rejected_without_changes(checkout, patch, PatchConflictError, "sub/edited.txt")


def test_untracked_file_at_new_path_changes_nothing(checkout, patch):
    write_files(checkout, {"zz/added.txt": "untracked\n"})
    assert_rejected_without_changes(checkout, patch, PatchConflictError, "already exists")


@pytest.mark.parametrize(
    ("obstacle", "message"),
    [
        ("zz/added.txt/keep", r"zz/added.txt \(it is a directory"),
        ("directory-to-file/nested/keep", r"directory-to-file \(it is a directory"),
        ("zz", "zz is not a directory"),
    ],
)
def test_obstructed_path_changes_nothing(checkout, patch, obstacle, message):
    write_files(checkout, {obstacle: "untracked\n"})
    assert_rejected_without_changes(checkout, patch, FileWriteError, message)


def test_empty_directory_at_new_path_is_replaced(checkout, patch, expected_state):
    (checkout / "zz/added.txt").mkdir(parents=True)
    apply_patch_atomically(checkout, patch)
    assert read_state(checkout) == expected_state


def test_does_not_write_through_symlinked_directory(checkout, patch, tmp_path):
    outside = create_files(tmp_path / "outside", {})
    (checkout / "zz").symlink_to(outside)
    assert_rejected_without_changes(checkout, patch, FileWriteError, "zz is not a directory")
    assert read_state(outside) == {}


@pytest.mark.parametrize(
    ("name", "error_type"), [("../outside", FileWriteError), (".git/new", PatchConflictError)]
)
def test_rejects_path_outside_work_tree(checkout, name, error_type):
    patch = f"--- /dev/null\n+++ b/{name}\n@@ -0,0 +1 @@\n+new\n".encode()
    assert_rejected_without_changes(checkout, patch, error_type, name)
    assert not (checkout / name).exists()


def apply_with_increasing_free_space(mount_point, patch):
    checkout = create_files(mount_point / "checkout", OLD_FILES)
    add_uncommitted_work(checkout)
    for free_bytes in (0, 4096, 16_384, 40_960):
        with fill_disk(mount_point, free_bytes):
            assert_rejected_without_changes(checkout, patch, FileWriteError, "No space left")
    apply_patch_atomically(checkout, patch)
    return (checkout / "edited.txt").read_bytes()


def apply_with_full_temporary_directory(mount_point, patch, checkout):
    tempfile.tempdir = str(mount_point)
    for free_bytes in (0, 16_384):
        with fill_disk(mount_point, free_bytes):
            assert_rejected_without_changes(checkout, patch, FileWriteError, "Cannot prepare")


def apply_with_read_only_directory(mount_point, patch, name):
    checkout = create_files(mount_point / "checkout", OLD_FILES)
    (checkout / name).chmod(0o555)
    assert_rejected_without_changes(checkout, patch, FileWriteError, "Permission denied")


@pytest.mark.slow
def test_full_disk_changes_nothing_and_retry_succeeds(tmp_path, patch):
    content = run_on_tmpfs(tmp_path / "disk", apply_with_increasing_free_space, patch)
    assert content == b"uncommitted\n" + LINES + b"appended\n"


@pytest.mark.slow
def test_full_temporary_directory_changes_nothing(tmp_path, checkout, patch):
    run_on_tmpfs(tmp_path / "disk", apply_with_full_temporary_directory, patch, checkout)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sub", "directory-to-file/nested"])
def test_read_only_directory_changes_nothing(tmp_path, patch, name):
    run_on_tmpfs(tmp_path / "disk", apply_with_read_only_directory, patch, name)


def inject_fault(monkeypatch, call_index, trigger_fault, *, after_call=False):
    """Call `trigger_fault` before or after the file system mutation with index `call_index`."""
    call_counter = itertools.count()

    def wrap_function(function):
        def call_with_fault(*args, **options):
            is_faulty = next(call_counter) == call_index
            if is_faulty and not after_call:
                trigger_fault()
            function(*args, **options)
            if is_faulty and after_call:
                trigger_fault()

        return call_with_fault

    for name in ("fsync", "symlink", "mkdir", "rename", "replace"):
        monkeypatch.setattr(os, name, wrap_function(getattr(os, name)))


def raise_io_error(*args, **options):
    raise OSError(errno.EIO, "Input/output error")


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize(
    ("trigger_fault", "after_call", "error_type"),
    [
        (raise_io_error, False, FileWriteError),
        (raise_interrupt, False, KeyboardInterrupt),
        (raise_interrupt, True, KeyboardInterrupt),
    ],
)
def test_fault_at_any_step_is_rolled_back(
    checkout, expected_state, monkeypatch, has_hard_links, trigger_fault, after_call, error_type
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    if not has_hard_links:
        monkeypatch.setattr(os, "link", raise_io_error)
    initial_state = read_state(checkout)
    for call_index in itertools.count():
        try:
            with monkeypatch.context() as context:
                inject_fault(context, call_index, trigger_fault, after_call=after_call)
                write_files_atomically(checkout, FILE_CHANGES)
            break
        except error_type:
            assert read_state(checkout) == initial_state, f"fault at call {call_index}"
    assert call_index > 2 * len(NEW_FILES)
    assert read_state(checkout) == expected_state


def test_failed_rollback_reports_the_changed_file_and_its_backup(tmp_path, monkeypatch):
    write_files(tmp_path, {"a": "old a", "b": "old b"})
    replace_file = os.replace

    def replace_once_then_fail(*args):
        monkeypatch.setattr(os, "replace", raise_io_error)
        replace_file(*args)

    monkeypatch.setattr(os, "replace", replace_once_then_fail)
    with pytest.raises(RollbackError, match="rollback failed") as caught:
        write_files_atomically(tmp_path, {"a": FileContent(b"new a"), "b": FileContent(b"new b")})
    [backup] = [path for path in tmp_path.iterdir() if path.read_text() == "old a"]
    assert f"{tmp_path / 'a'} (the original is {backup})" in str(caught.value)
    assert "nothing was changed" not in str(caught.value)


SIGNAL_SCRIPT = """
import os, signal, sys
from pathlib import Path
from patchloop.workspace.transaction import FileContent, write_files_atomically

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), int(sys.argv[1])))
write_files_atomically(Path.cwd(), {"a": FileContent(b"new"), "b": FileContent(b"new")})
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_is_delivered_after_the_commit(tmp_path, number):
    write_files(tmp_path, {"a": "old", "b": "old"})
    command = [sys.executable, "-c", SIGNAL_SCRIPT, str(number.value)]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == -number
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "new", "b": "new"}


def remove_nested_paths(files):
    """Drop each path that has another path of `files` as a parent."""
    return {
        name: content
        for name, content in files.items()
        if not any(str(parent) in files for parent in Path(name).parents)
    }


PATHS = st.lists(st.sampled_from(["a", "b é"]), min_size=1, max_size=3).map("/".join)
CONTENTS = st.builds(
    FileContent,
    st.sampled_from([b"", b"x\n", b"x\r\ny", b"\0\xff", b"line\n" * 9]),
    st.sampled_from(["regular", "executable"]),
) | st.builds(FileContent, st.sampled_from([b"missing", b"../other"]), st.just("symlink"))
FILE_TREES = st.dictionaries(PATHS, CONTENTS, max_size=5).map(remove_nested_paths)


@pytest.mark.slow
@settings(max_examples=100)
@given(old_files=FILE_TREES, new_files=FILE_TREES, untracked_path=st.none() | PATHS)
def test_random_patch_applies_completely_or_not_at_all(old_files, new_files, untracked_path):
    def overlaps_untracked_path(name):
        return os.path.commonpath([name, untracked_path]) in (name, untracked_path)

    assume(old_files != new_files)
    for name, content in old_files.items():
        if content.file_type == "symlink" and content in new_files.values():
            # Git rejects a patch that renames a symlink and creates a directory at its old path.
            assume(not any(new_name.startswith(f"{name}/") for new_name in new_files))
    has_untracked = untracked_path and not any(map(overlaps_untracked_path, old_files))
    untracked_files = {untracked_path: make_regular_file(b"untracked")} if has_untracked else {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        patch = create_patch(root, old_files, new_files)
        checkout = create_files(root / "old", untracked_files)
        if has_untracked and any(map(overlaps_untracked_path, new_files)):
            error_types = (FileWriteError, PatchConflictError)
            assert_rejected_without_changes(checkout, patch, error_types, "")
        else:
            apply_patch_atomically(checkout, patch)
            assert read_state(checkout) == read_state(create_files(root / "new", untracked_files))
