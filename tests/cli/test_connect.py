"""How `connect` writes its files. The annotations tests cover their content."""

import pytest
from click.testing import CliRunner

from patchloop.cli import main
from tests.support.disk import fill_disk, run_on_tmpfs
from tests.support.repos import write_files

USER_CONFIG = '{"mcpServers": {"other": {"command": "other"}}}\n'


def connect_on_full_disk(mount_point):
    project = mount_point / "project"
    write_files(project, {".mcp.json": USER_CONFIG})
    with fill_disk(mount_point, free_bytes=4096):
        result = CliRunner().invoke(main, ["connect", "--repo", str(project)])
    return result.exit_code, result.stderr, {p.name: p.read_text() for p in project.iterdir()}


@pytest.mark.slow
def test_full_disk_changes_no_config_file(tmp_path):
    exit_code, stderr, files = run_on_tmpfs(tmp_path / "disk", connect_on_full_disk)
    assert (exit_code, files) == (3, {".mcp.json": USER_CONFIG})
    assert "nothing was changed" in stderr


def test_symlinked_config_file_is_updated_in_place(invoke_cli, tmp_path):
    write_files(tmp_path, {"dotfiles/mcp.json": USER_CONFIG, "project/README": ""})
    (tmp_path / "project/.mcp.json").symlink_to("../dotfiles/mcp.json")
    assert invoke_cli("connect", "claude", "--repo", tmp_path / "project").exit_code == 0
    assert (tmp_path / "project/.mcp.json").is_symlink()
    assert '"patchloop"' in (tmp_path / "dotfiles/mcp.json").read_text()
