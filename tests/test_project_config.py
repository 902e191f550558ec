import subprocess

import pytest

from patchloop.errors import PatchloopError
from patchloop.project_config import parse_commands, parse_project_config


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ('Test-Command = " make check "', {"test_command": "make check"}),
        ('setup_commands = ["a", "", "b"]', {"setup_command": "a && b"}),
        ('lint_command = "a"', {"lint_commands": ("a",)}),
        ('junit = "report.xml"', {"junit": "report.xml"}),
        ('test_command = ""\nlint_commands = []', {"test_command": None, "lint_commands": ()}),
    ],
)
def test_keys_and_values_are_normalized(text, expected):
    assert parse_project_config(text) == expected


@pytest.mark.parametrize(("first_command", "exit_code"), [("exit 3", 1), ("true", 0)])
def test_all_test_commands_run_and_any_failure_sets_the_exit_code(first_command, exit_code):
    commands = parse_project_config(f'test_commands = ["{first_command}", "echo ran"]')
    process = subprocess.run(commands["test_command"], shell=True, capture_output=True)
    assert (process.returncode, process.stdout) == (exit_code, b"ran\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("test_command =", "not valid TOML"),
        ('openai_base_url = "x"', "unknown key `openai_base_url`"),
        ("test_command = 3", "must be a string"),
        ("test_command = [3]", "must be a string"),
        ('junit = ["a.xml", "b.xml"]', "one path"),
    ],
)
def test_invalid_config_is_rejected(text, message):
    with pytest.raises(PatchloopError, match=message):
        parse_project_config(text)


def test_unknown_keys_can_be_skipped():
    table = {"name": "shop", "junit": None}
    assert parse_commands(table, "SKILL.md", allow_unknown_keys=True) == {"junit": None}
