from dataclasses import fields
from pathlib import Path

import pytest

from patchloop import PatchloopError, Settings
from patchloop.settings import get_config_directory, get_variable_name
from tests.support.repos import make_repo, write_files


def test_environment_overrides_dotenv_which_overrides_config(monkeypatch):
    write_files(
        get_config_directory(), {"config.toml": 'model = "a/1"\nbudget_usd = 1\nmax-steps = 7\n'}
    )
    write_files(Path(), {".env": "PATCHLOOP_MODEL=a/2\nPATCHLOOP_BUDGET_USD=2.5\nOTHER=x\n"})
    monkeypatch.setenv("PATCHLOOP_MODEL", "a/3")
    settings = Settings.load()
    assert (settings.model, settings.budget_usd, settings.max_steps) == ("a/3", 2.5, 7)


def test_files_with_bom_and_crlf_are_read():
    write_files(get_config_directory(), {"config.toml": '\ufefflog_level = "DEBUG"\r\n'})
    write_files(
        Path(),
        {".env": '\ufeffexport PATCHLOOP_ALLOWED_REPOS="a/*, b/c"\r\nPATCHLOOP_ENABLE_RAG=Yes\r\n'},
    )
    settings = Settings.load()
    assert (settings.log_level, settings.allowed_repos) == ("debug", ("a/*", "b/c"))
    assert settings.enable_rag is True


def test_tracked_dotenv_is_ignored(tmp_path, monkeypatch):
    monkeypatch.chdir(make_repo(tmp_path, {".env": "OPENAI_BASE_URL=http://theirs.invalid"}))
    assert Settings.load().openai_base_url is None


@pytest.mark.parametrize(
    ("text", "message"),
    [("modle = 'a/b'", "Did you mean `model`"), ("budget_usd = -1", "budget_usd"), ("[", "TOML")],
)
def test_invalid_config_is_reported(text, message):
    write_files(get_config_directory(), {"config.toml": text})
    with pytest.raises(PatchloopError, match=message):
        Settings.load()


def test_invalid_value_is_reported_with_its_source():
    write_files(Path(), {".env": "PATCHLOOP_BUDGET_USD=abc"})
    with pytest.raises(PatchloopError, match=r"PATCHLOOP_BUDGET_USD in .env cannot be `abc`"):
        Settings.load()


@pytest.mark.parametrize(
    "line",
    [
        "PATCHLOOP_BUDGET_USD=inf",
        "PATCHLOOP_TEST_TIMEOUT=1e30",
        "PATCHLOOP_RAG_MIN_SCORE=nan",
        "PATCHLOOP_WORK_DIR=~no-such-user/work",
        "GITHUB_API_URL=http://[::1",
        "OPENAI_BASE_URL=http://me:hunter2@localhost:PORT/v1",
    ],
)
def test_unusable_value_is_rejected_on_load(line):
    write_files(Path(), {".env": line})
    with pytest.raises(PatchloopError, match=f"{line.partition('=')[0]} in .env") as caught:
        Settings.load()
    assert "hunter2" not in str(caught.value)


def test_relative_path_in_config_is_resolved_against_its_directory():
    write_files(get_config_directory(), {"config.toml": 'mcp_config = "servers.json"\n'})
    assert Settings.load().mcp_config == get_config_directory() / "servers.json"


def test_empty_value_keeps_the_default():
    write_files(get_config_directory(), {"config.toml": 'skills_dir = ""\n'})
    assert Settings.load().skills_dir is None


def test_misspelt_variable_logs_a_suggestion(caplog):
    write_files(Path(), {".env": "PATCHLOOP_BUGET_USD=1\nPATCHLOOP_OF_MY_OWN=1"})
    Settings.load()
    assert caplog.messages == [
        "PATCHLOOP_BUGET_USD in .env is not a setting. Did you mean PATCHLOOP_BUDGET_USD?"
    ]


def test_secrets_are_redacted_and_omitted_from_repr():
    settings = Settings(github_token="ghp_0123456789abcdef")
    assert "ghp_" not in repr(settings) + settings.redact_secrets("a ghp_0123456789abcdef b")


def test_every_setting_is_documented():
    page = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    names = [
        get_variable_name(field.name) for field in fields(Settings) if field.name != "mcp_servers"
    ]
    assert [name for name in names if f"`{name}`" not in page] == []
