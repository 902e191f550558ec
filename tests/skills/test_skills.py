import subprocess

import pytest

from patchloop.errors import PatchloopError
from patchloop.settings import get_config_directory
from patchloop.skills import Skill
from patchloop.skills.skill import SHIPPED_SKILLS_DIRECTORY
from tests.support.repos import commit_files, run_git, write_files

DEFAULT_GUIDANCE = (SHIPPED_SKILLS_DIRECTORY / "_default/SKILL.md").read_text().strip()
PROJECT_CONFIG = {".patchloop.toml": '\ufefftest-command = "repo"\r\njunit = "r.xml"\r\n'}


def write_user_skill(name, text):
    write_files(get_config_directory(), {f"skills/{name}/SKILL.md": text})


async def test_default_skill_is_short_and_sets_no_command(load_repo_skill):
    assert await load_repo_skill() == Skill(guidance=DEFAULT_GUIDANCE)
    assert len(DEFAULT_GUIDANCE) < 100


@pytest.mark.parametrize(
    "name", ["gin-gonic/gin", "SPF13/Cobra", "go-playground/validator", "golangci/golangci-lint"]
)
async def test_shipped_skill_is_matched_by_name_or_origin_url(load_repo_skill, repo, name):
    skill = await load_repo_skill(name)
    assert skill.guidance.startswith(name.lower().split("/")[1])
    assert "go test" in skill.guidance
    run_git(repo, "remote", "add", "origin", f"git@github.com:{name}.git")
    assert await load_repo_skill() == skill


async def test_project_config_overrides_shipped_skill(load_repo_skill, repo):
    commit_files(repo, PROJECT_CONFIG)
    skill = await load_repo_skill("golangci/golangci-lint")
    assert skill.test_command == "repo"
    assert skill.guidance.startswith("golangci-lint")


async def test_user_skill_overrides_project_config(load_repo_skill, repo, tmp_path):
    commit_files(repo, PROJECT_CONFIG)
    front_matter = "---\r\nname: mine\r\ntest_command: user\r\nlint_commands: a\r\n---"
    skill_text = f"\ufeff\r\n{front_matter}\r\nBe brief."
    write_files(tmp_path, {"skills/GolangCI__golangci-lint/skill.md": skill_text})
    skill = await load_repo_skill("golangci/golangci-lint", skills_dir=tmp_path / "skills")
    assert (skill.test_command, skill.junit, skill.lint_commands) == ("user", "r.xml", ("a",))
    assert skill.guidance == "Be brief."


async def test_user_default_overrides_shipped_default(load_repo_skill):
    write_user_skill("_default", "Mine.")
    assert (await load_repo_skill()).guidance == "Mine."


async def test_local_directory_name_overrides_user_default(load_repo_skill):
    write_user_skill("_default", "Mine.")
    write_user_skill("shop", "For the shop.")
    assert (await load_repo_skill()).guidance == "For the shop."


async def test_front_matter_accepts_a_list_of_test_commands(load_repo_skill):
    write_user_skill("shop", "---\ntest_commands: [exit 3, echo ran]\n---\n")
    skill = await load_repo_skill()
    process = subprocess.run(skill.test_command, shell=True, capture_output=True)
    assert (process.returncode, process.stdout) == (1, b"ran\n")


async def test_documents_are_read_from_the_base_commit(load_repo_skill, repo):
    files = {
        "AGENTS.md": "Use tabs.<!-- hidden -->\r\n",
        "docs/contributing.rst": "Sign off.\n" + "More.\n" * 5000,
        ".github/PULL_REQUEST_TEMPLATE.md": "## Why\r\n",
    }
    commit_files(repo, files)
    write_files(repo, {"AGENTS.md": "Changed.", ".patchloop.toml": 'test_command = "true"'})
    skill = await load_repo_skill()
    expected = "AGENTS.md:\n\nUse tabs.\n\nFrom the repository's docs/contributing.rst"
    assert expected in skill.guidance
    assert len(skill.guidance) < 4300
    assert (skill.test_command, skill.pr_template) == (None, "## Why\n")


async def test_symlinks_resolve_only_to_committed_non_secret_files(load_repo_skill, repo, tmp_path):
    write_files(tmp_path, {"outside.md": "OUTSIDE"})
    write_files(repo, {"AGENTS.md": "Use tabs.", ".env": "SECRET", "docs/a.md": ""})
    for link, target in {
        "CLAUDE.md": "AGENTS.md",
        "CONTRIBUTING.md": tmp_path / "outside.md",
        "CONTRIBUTING.txt": ".env",
        "docs/CONTRIBUTING.md": "../CONTRIBUTING.txt",
        "pull_request_template.md": "missing.md",
        ".patchloop.toml": ".patchloop.toml",
    }.items():
        (repo / link).symlink_to(target)
    commit_files(repo, {})
    skill = await load_repo_skill()
    assert skill.guidance == f"{DEFAULT_GUIDANCE}\n\nFrom the repository's AGENTS.md:\n\nUse tabs."
    assert skill.pr_template is None


async def test_invalid_project_config_is_rejected(load_repo_skill, repo):
    commit_files(repo, {".patchloop.toml": 'openai_base_url = "x"'})
    with pytest.raises(PatchloopError, match="unknown key `openai_base_url`"):
        await load_repo_skill()


@pytest.mark.parametrize(
    ("front_matter", "message"),
    [
        ("test_command: [", "not valid YAML"),
        ("test_comand: x", "unknown key `test_comand`"),
        ("- x", "key: value"),
        ("date: 2026-13-45", "not valid YAML"),
        ("junit: [a.xml, b.xml]", "one path"),
    ],
)
async def test_invalid_front_matter_is_rejected(load_repo_skill, front_matter, message):
    write_user_skill("shop", f"---\n{front_matter}\n---\n")
    with pytest.raises(PatchloopError, match=message):
        await load_repo_skill()


@pytest.mark.parametrize("text", ["---\ntest_command: a\n", "# Shop\n---\ntest_command: a\n---\n"])
async def test_command_outside_front_matter_is_rejected(load_repo_skill, text):
    write_user_skill("shop", text)
    with pytest.raises(PatchloopError, match="outside the front matter"):
        await load_repo_skill()
