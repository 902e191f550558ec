import pytest

from patchloop.workspace.atomic import write_atomically


def test_creates_parent_directories_and_preserves_mode(tmp_path):
    file = tmp_path / "new" / ("n" * 255)
    write_atomically(file, b"old")
    file.chmod(0o700)
    write_atomically(file, b"new")
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (b"new", 0o700)
    assert list(file.parent.iterdir()) == [file]


def test_failed_write_leaves_no_temporary_file(tmp_path):
    (tmp_path / "directory").mkdir()
    with pytest.raises(IsADirectoryError):
        write_atomically(tmp_path / "directory", b"new")
    assert [path.name for path in tmp_path.iterdir()] == ["directory"]
