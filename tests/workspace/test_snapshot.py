import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from patchloop.workspace.snapshot import DirectorySnapshot, remove_path
from tests.support.repos import write_files

FILES = {"a": "1", "b/a": "2", "b/b/a": "3", "c/a": "4"}
PATHS = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)
OPERATIONS = st.lists(
    st.tuples(st.sampled_from(["write", "remove", "move", "link", "chmod"]), PATHS, PATHS)
)


def read_contents(root):
    return {str(p.relative_to(root)): p.is_file() and p.read_text() for p in root.rglob("*")}


def apply_operations(directory, outside, operations):
    for action, name, other_name in operations:
        with contextlib.suppress(OSError, RuntimeError):
            path, other = directory / name, directory / other_name
            if not all(p.resolve().is_relative_to(directory) for p in (path, other)):
                continue
            if action == "write":
                times = path.exists() and (path.stat().st_atime_ns, path.stat().st_mtime_ns)
                path.write_text("xx")
                os.utime(path, ns=times or (0, 0))
            elif action == "move":
                path.rename(other)
            elif action == "chmod":
                path.chmod(0o500)
            else:
                remove_path(path)
                if action == "link":
                    path.symlink_to(outside)


@pytest.mark.slow
@settings(max_examples=60)
@given(OPERATIONS, OPERATIONS)
def test_random_changes_are_reverted(first_operations, second_operations):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, backup, outside = (
            Path(temporary_directory).resolve() / name
            for name in ("directory", "backup", "outside")
        )
        write_files(directory, FILES)
        write_files(outside, FILES)
        expected, original_mtime = read_contents(directory), (directory / "a").stat().st_mtime_ns
        snapshot = DirectorySnapshot(directory, backup)
        snapshot.save_files()
        apply_operations(directory, outside, first_operations)
        snapshot.restore_and_touch_files()
        assert read_contents(directory) == expected
        apply_operations(directory, outside, second_operations)
        DirectorySnapshot(directory, backup).restore_files()
        assert read_contents(directory) == read_contents(outside) == expected
        assert (directory / "a").stat().st_mtime_ns == original_mtime
