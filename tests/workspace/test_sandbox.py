"""The real sandbox, with files and a server that the tests create."""

import os
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from patchloop.errors import PatchloopError
from patchloop.workspace import confinement
from patchloop.workspace.registries import create_setup_sandbox
from patchloop.workspace.sandbox import Sandbox, detect_isolation
from tests.support.repos import make_repo, run_git, write_files


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "repo", {"sub/a.txt": "a\n", "test.pem": "tracked\n"})


@pytest.fixture
def home(tmp_path, monkeypatch):
    write_files(
        tmp_path / "home", {".ssh/id_rsa": "private key", ".local/share/notes": "private notes"}
    )
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


async def get_output(sandbox, command):
    return (await sandbox.run_command(command, timeout=120)).output.strip()


async def test_pager_stdin_and_editor_do_not_block(repo, settings):
    sandbox = Sandbox.create_for_checkout(repo, settings)
    git_command = "git -c user.name=a -c user.email=a@example.invalid"
    script = (
        f"git -p log --format=%s; read x || echo EOF; cd /tmp; git init -q; {git_command} commit"
    )
    output = await get_output(sandbox, f"{script} --allow-empty")
    assert output.startswith("Start\nEOF\n")
    assert "problem with the editor" in output


async def test_only_the_work_tree_is_writable(repo, settings):
    sandbox = Sandbox.create_for_checkout(repo, settings)
    await get_output(
        sandbox, "touch created ../beside .git/hooks/x; echo x >>.git/config; mv .git moved"
    )
    assert (repo / "created").exists()
    assert not any(path.exists() for path in (repo / "../beside", repo / ".git/hooks/x"))
    assert (
        run_git(repo, "status", "--short")
        == await get_output(sandbox, "git status --short")
        == "?? created"
    )


async def test_home_environment_and_untracked_secrets_are_hidden(repo, home, settings, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private variable")
    write_files(repo, {".env": "KEY=private file", "sub/.env.local": "private too"})
    run_git(repo, "remote", "add", "origin", "https://me:private@example.invalid/x.git")
    (repo / "link").symlink_to(home / ".ssh/id_rsa")
    files = f"link {home}/.ssh/id_rsa .env sub/.env.local .git/config test.pem"
    output = await get_output(
        Sandbox.create_for_checkout(repo, settings), f"env; cat {files}; git log --oneline"
    )
    assert "private" not in output
    assert "tracked" in output
    assert output.endswith("Start")


async def test_settings_expose_variables_and_read_only_mounts(repo, home, settings, monkeypatch):
    monkeypatch.setenv("EXPOSED", "yes")
    settings = replace(settings, sandbox_env=("EXPOSED",), sandbox_mounts=("~/.local/share",))
    notes = home / ".local/share/notes"
    output = await get_output(
        Sandbox.create_for_checkout(repo, settings), f"echo $EXPOSED; cat {notes}; rm {notes}"
    )
    assert output.startswith("yes\nprivate notes")
    assert notes.exists()


async def test_host_network_is_reachable_only_during_setup(repo, settings):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f": </dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        sandbox = Sandbox.create_for_checkout(repo, settings)
        assert not (await sandbox.run_command(connect, timeout=60)).ok
        assert (await create_setup_sandbox(sandbox, settings).run_command(connect, timeout=60)).ok


async def test_setup_gets_registry_settings_without_tokens(repo, home, settings, monkeypatch):
    token = "private-0123456789"
    npmrc = f"registry=http://127.0.0.1:1\ncafile={home}/ca.crt\n//x/:_authToken={token}\n"
    write_files(home, {".npmrc": npmrc, "ca.crt": "certificate"})
    monkeypatch.setenv("PIP_INDEX_URL", "http://127.0.0.1:2")
    monkeypatch.setenv("GITHUB_TOKEN", token)
    settings = replace(settings, github_token=token)
    sandbox = Sandbox.create_default(repo, settings)
    script = f"env; cat ~/.npmrc {home}/ca.crt {home}/.ssh/*"
    output = await get_output(create_setup_sandbox(sandbox, settings), script)
    assert all(text in output for text in ("127.0.0.1:1", "127.0.0.1:2", "certificate"))
    assert "private" not in output
    assert "127.0.0.1" not in await get_output(sandbox, script)


async def test_toolchain_in_home_exposes_only_its_installation(repo, home, settings, monkeypatch):
    script = '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/../lib/version"\n'
    write_files(
        home, {"tools/node/bin/node": script, "tools/node/lib/version": "v1", "tools/x": "private"}
    )
    (home / "tools/node/bin/node").chmod(0o755)
    for directory in (".local/bin", ".local/lib"):
        (home / directory).mkdir()
    (home / ".local/bin/node").symlink_to("../../tools/node/bin/node")
    monkeypatch.setenv("PATH", f"{home}/.local/bin:{home}:{os.environ['PATH']}")
    output = await get_output(
        Sandbox.create_for_checkout(repo, settings), f"node; grep -r private {home}"
    )
    assert output == "v1"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["python3 -V", "go version", "node -v", "cargo -V"])
async def test_installed_toolchains_run(repo, settings, command):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command} is not installed on the host")
    result = await Sandbox.create_for_checkout(repo, settings).run_command(command, timeout=120)
    assert result.ok, result.output


async def test_git_works_in_subdirectory_and_linked_work_tree(repo, settings):
    run_git(repo, "worktree", "add", "--quiet", "../linked")
    for directory in (repo / "sub", repo.parent / "linked"):
        status = await get_output(
            Sandbox.create_for_checkout(directory, settings), "touch new; git status --short"
        )
        assert status == "?? new"


@pytest.mark.parametrize("isolated", [True, False])
async def test_home_and_tmp_are_private_and_deleted_with_the_sandbox(
    repo, home, settings, isolated
):
    sandbox = Sandbox.create_for_checkout(repo, settings, isolated=isolated)
    await get_output(sandbox, "echo 1 >~/.cache; echo 2 >$TMPDIR/note")
    assert await get_output(sandbox, "cat ~/.cache $TMPDIR/note") == "1\n2"
    assert not (home / ".cache").exists()
    directory = sandbox.scratch.root
    del sandbox
    assert not directory.exists()


def test_missing_bubblewrap_is_reported_with_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(PatchloopError, match=r"install bubblewrap.*--no-sandbox"):
        detect_isolation.__wrapped__()


def test_macos_profile_quotes_paths_and_protects_git(repo, tmp_path):
    root = repo.rename(tmp_path / 'a "b')
    fields = {"readable": (Path(sys.prefix),), "writable": (), "hidden": (), "network": False}
    layout = confinement.SandboxLayout(
        root=root, tmp=tmp_path / "t", empty_file=tmp_path / "e", **fields
    )
    profile = confinement.build_seatbelt_command(layout)[-1]
    assert profile.startswith("(version 1) (deny default)")
    assert profile.endswith(f'(deny file-write* (subpath "{tmp_path.resolve()}/a \\"b/.git"))')
    assert "remote ip" not in profile
    assert profile.count("(") == profile.count(")")
