import json

import pytest

from tests.support.repos import CALC, commit_files, make_repo, run_git, write_files
from tests.support.runs import SHELL_ADD_TEST, SHELL_PROJECT

FIXED_SOURCE = {"calc.sh": SHELL_PROJECT["calc.sh"].replace("a - b", "a + b")}
PROVEN_CHANGE = {**FIXED_SOURCE, "tests/check_add.sh": SHELL_ADD_TEST}


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "my répo", SHELL_PROJECT)


def test_working_tree_is_proven_and_unchanged(cli, repo):
    write_files(repo, {**PROVEN_CHANGE, "a.out": b"\x7fELF\0"})
    status = run_git(repo, "status", "--short")
    process = cli("verify", cwd=repo / "tests")
    assert (process.returncode, run_git(repo, "status", "--short")) == (0, status)
    assert process.stdout.startswith("PROVEN: sh tests/run.sh fails without the change")
    assert process.stdout.splitlines()[2:5] == [
        f"Scope: working tree against {run_git(repo, 'rev-parse', 'HEAD')[:10]} (change type: fix)",
        "Files: calc.sh, tests/check_add.sh",
        "Left out: a.out",
    ]


@pytest.mark.slow
def test_branch_is_compared_with_its_merge_base(invoke_cli, repo, tmp_path):
    base = run_git(repo, "rev-parse", "HEAD")
    run_git(repo, "switch", "--quiet", "--create", "fix")
    head = commit_files(repo, PROVEN_CHANGE)
    run_git(repo, "switch", "--quiet", "main")
    commit_files(repo, FIXED_SOURCE)
    summary = tmp_path / "summary.md"
    summary.write_text("Earlier\n")
    result = invoke_cli("verify", "--repo", repo, "--head", "fix", "--json", "--summary", summary)
    proof = json.loads(result.stdout)
    assert (proof["verdict"], proof["evidence"], proof["tests_run"]) == ("proven", "assertion", 1)
    assert (proof["scope"]["base"], proof["scope"]["head"]) == (base, head)
    assert summary.read_text().startswith("Earlier\n## patchloop: proven\n")


@pytest.mark.slow
def test_fail_on_decides_the_exit_code(invoke_cli, repo):
    write_files(repo, FIXED_SOURCE)
    patch = run_git(repo, "diff") + "\n"
    args = ("verify", "--repo", repo, "--patch-file", "-")
    assert invoke_cli(*args, input=patch).exit_code == 1
    assert invoke_cli(*args, "--fail-on", "Broken, tampered", input=patch).exit_code == 0
    write_files(repo, {**SHELL_PROJECT, "README.md": "# calc\n"})
    assert invoke_cli("verify", "--repo", repo).exit_code == 0
    assert invoke_cli("verify", "--repo", repo, "--fail-on", "preserved").exit_code == 1


@pytest.mark.slow
def test_changed_submodule_is_listed_as_left_out(invoke_cli, repo):
    submodule = make_repo(repo / "my lib", {"a.txt": "a"})
    commit_files(repo, {".gitmodules": '[submodule "lib"]\npath = my lib\nurl = ./lib\n'})
    write_files(submodule, {"a.txt": "b"})
    proof = json.loads(invoke_cli("verify", "--repo", repo, "--json").stdout)
    assert proof["scope"]["left_out"] == ["my lib"]


@pytest.mark.slow
def test_mutants_are_annotated_without_corrupting_json(invoke_cli, tmp_path):
    weak_test = "from calc import add\n\n\ndef test_add():\n    assert add(0, 2) != -2\n"
    repo = make_repo(tmp_path / "calc", CALC)
    write_files(repo, {"calc.py": CALC["calc.py"].replace("-", "+"), "tests/test_a.py": weak_test})
    args = ("verify", "--repo", repo, "--mutate", "--json")
    result = invoke_cli(*args, env={"GITHUB_ACTIONS": "true"})
    assert json.loads(result.stdout)["surviving_mutants"][0]["file"] == "calc.py"
    assert "::notice file=calc.py,line=" in result.stderr


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["--repo", "nowhere"], "not a directory"),
        (["--repo", "/"], "not a usable git repository"),
        (["--base", "nothing"], "no commit `nothing`"),
        (["--head", "main", "--patch-file", "x"], "not both"),
        (["--patch-file", "calc.sh"], "diff"),
        (["--fail-on", "red"], "`red` is none of"),
        (["--change-type", "chore"], "'chore' is not one of"),
    ],
)
def test_invalid_arguments_exit_2(invoke_cli, repo, monkeypatch, args, expected_message):
    monkeypatch.chdir(repo)
    result = invoke_cli("verify", *args, "--json")
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert expected_message in json.loads(result.stdout)["error"]
