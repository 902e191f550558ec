import pytest

from patchloop.text import decode_text
from patchloop.workspace.edits import Refused
from patchloop.workspace.files import FileAccess
from patchloop.workspace.repository import Repository, clone_repository
from tests.support.repos import CALC, commit_files, make_repo, run_git, write_files


@pytest.fixture
def files(tmp_path, settings):
    return FileAccess(make_repo(tmp_path / "repo", CALC | {".gitignore": ".env\n"}), settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [
        b"one\nold\ntwo\n",
        b"one\r\nold\r\ntwo\r\n",
        b"one\nold\r\ntwo",
        b"\xef\xbb\xbfone\nold\n",
        b"# caf\xe9\n\told \xe9\n",
    ],
)
@pytest.mark.parametrize("tool", ["edit", "write"])
async def test_edit_preserves_mode_and_all_other_bytes(tmp_path, settings, content, tool):
    name = "naïve dir/run me.sh"
    origin = make_repo(tmp_path / "origin", {name: content})
    (origin / name).chmod(0o755)
    commit_files(origin, {})
    tree = await clone_repository(Repository(str(origin)), tmp_path / "clone", settings)
    files = FileAccess(tree.root, settings)

    if tool == "edit":
        await files.edit_file(name, "old", "new")
    else:
        text = decode_text(content).replace("\r\n", "\n")
        await files.write_file(name, text.replace("old", "new"))

    patch = await tree.create_patch()
    assert b" mode " not in patch
    assert run_git(origin, "apply", "--numstat", stdin=patch).startswith("1\t1\t")
    run_git(origin, "apply", stdin=patch)
    assert (origin / name).read_bytes() == content.replace(b"old", b"new")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("../secret", "outside"),
        ("file-link", "outside"),
        ("directory-link/secret", "outside"),
        (".git/config", "inside .git"),
        (".env", "may hold secrets"),
    ],
)
async def test_outside_and_secret_paths_are_refused(files, tmp_path, path, message):
    write_files(tmp_path, {"secret": "password", "repo/.env": "KEY=password"})
    (files.root / "file-link").symlink_to(tmp_path / "secret")
    (files.root / "directory-link").symlink_to(tmp_path)
    with pytest.raises(Refused, match=message):
        await files.read_file(path)
    with pytest.raises(Refused, match=message):
        await files.write_file(path, "x")
    with pytest.raises(Refused, match=message):
        await files.edit_file(path, "password", "x")
    assert await files.search_files("password") == "No match."
    assert (tmp_path / "secret").read_text() == "password"


async def test_edit_through_symlink_changes_the_target(files):
    (files.root / "alias.py").symlink_to("calc.py")
    await files.edit_file("alias.py", "a - b", "a + b")
    assert (files.root / "alias.py").is_symlink()
    assert "a + b" in (files.root / "calc.py").read_text()


async def test_edit_in_submodule_is_refused(files):
    write_files(files.root, {".gitmodules": '[submodule "lib"]\n\tpath = lib\n', "lib/a.txt": "a"})
    with pytest.raises(Refused, match="submodule lib"):
        await files.edit_file("lib/a.txt", "a", "b")


async def test_write_with_elision_comment_is_refused(files):
    content = "def add(a, b):\n    return a + b\n# ... rest of the file\n"
    with pytest.raises(Refused, match="would lose code"):
        await files.write_file("calc.py", content)


@pytest.mark.parametrize(
    ("line_range", "expected_lines"), [((7, 8), range(7, 9)), ((), range(1, 251))]
)
async def test_read_returns_numbered_line_range(files, line_range, expected_lines):
    write_files(files.root, {"long.txt": "".join(f"line {n}\n" for n in range(1, 1001))})
    assert (await files.read_file("long.txt", *line_range)).split("\n") == [
        *(f"{number}\tline {number}" for number in expected_lines),
        f"[lines {expected_lines[0]}-{expected_lines[-1]} of 1000]",
    ]


async def test_missing_file_error_suggests_similar_path(files):
    with pytest.raises(Refused, match=r"Did you mean tests/test_calc.py"):
        await files.read_file("test_calc.py")


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        pytest.param(r"def \w+\(a, b", None, "calc.py:1: def add(a, b):", id="regex"),
        pytest.param("add(1", None, "né w.py:1: x = add(1", id="invalid regex, untracked file"),
        pytest.param("--help", "tests", "No match.", id="pattern like an option"),
    ],
)
async def test_search_returns_matching_lines(files, pattern, path, expected):
    write_files(files.root, {"né w.py": "x = add(1\n"})
    assert await files.search_files(pattern, path) == expected
