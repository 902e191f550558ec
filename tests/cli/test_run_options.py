import asyncio
import json

import pytest

from patchloop.runs import RunStore

ISSUE_OPTIONS = ["--repo", "acme/calc", "--issue", "7"]
STDIN_OPTIONS = ["--repo", "acme/calc", "--issue-file", "-"]


@pytest.fixture
def submit_request(invoke_cli, settings):
    """Call `submit`, and return the request that it stored."""

    def submit_and_load(*args, **options):
        result = invoke_cli("submit", *args, "--json", **options)
        assert result.exit_code == 0, result.stderr
        with RunStore(settings) as runs:
            return asyncio.run(runs.get_request(json.loads(result.stdout)["run_id"]))

    return submit_and_load


def test_default_request_is_a_sandboxed_dry_run(submit_request):
    request = submit_request("https://github.com/acme/calc/issues/7#issuecomment-1")
    assert (request.repo, request.issue) == ("https://github.com/acme/calc.git", 7)
    assert (request.create_pr, request.sandbox, request.budget_usd) == (False, True, 5)


def test_every_option_is_stored_in_the_request(submit_request):
    flags = [
        "create_pr",
        "force",
        "rag",
        "allow_unproven",
        "allow_github_changes",
        "allow_ready_pr",
    ]
    request = submit_request(
        *ISSUE_OPTIONS,
        *(f"--{flag.replace('_', '-')}" for flag in flags),
        *("--base", "v1", "--budget-usd", "$2.50", "--candidates", "3", "--backend", "OpenCode"),
        *("--no-sandbox", "--test-command", "make test", "--accept-test-change", "a*"),
        *("--patch-file", "-"),
        input=b"caf\xe9\r\n",
    )
    assert all(getattr(request, flag) for flag in flags)
    assert (request.base, request.budget_usd, request.candidates) == ("v1", 2.5, 3)
    assert (request.backend, request.sandbox, request.patch) == ("opencode", False, b"caf\xe9\r\n")
    assert request.proof["test_command"] == "make test"
    assert request.proof["accept_test_changes"] == ["a*"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run"], "exactly one of"),
        (["run", *ISSUE_OPTIONS, "--task", "And this"], "exactly one of"),
        (["run", *ISSUE_OPTIONS, "--dry-run", "--create-pr"], "not both"),
        (["run", "--repo", "a/b", "https://github.com/acme/calc/issues/7"], "Omit --repo"),
        (["run", "fix the bug"], "of an issue"),
        (["run", "--issue-file", "missing.md"], "No such file"),
        *(
            (["run", *ISSUE_OPTIONS, "--budget-usd", amount], "above 0")
            for amount in ("0", "-1", "nan", "inf", "x")
        ),
        (["resume"], "Name one run"),
        (["retry"], "Pass a run's id"),
        (["worker"], "No model is"),
        *(([name, "abcd"], "no run `abcd`") for name in ("resume", "show", "cancel", "retry")),
    ],
)
def test_usage_error_exits_with_2(invoke_cli, args, message):
    result = invoke_cli(*args)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_invalid_bytes_in_issue_file_are_replaced_and_counted(submit_request, invoke_cli):
    log = b"\x1b[31mIt crashes\x1b[0m\n\x00\xe9"
    assert submit_request(*STDIN_OPTIONS, input=log).text == "It crashes\n\ufffd\ufffd"
    assert "replaced with \ufffd: 2." in invoke_cli("submit", *STDIN_OPTIONS, input=log).stderr


@pytest.mark.parametrize("command", ["run", "locate"])
@pytest.mark.parametrize("title", ["Title", "合計が違います"])
def test_utf_16_issue_file_is_rejected(invoke_cli, command, title):
    result = invoke_cli(command, "--issue-file", "-", input=title.encode("utf-16"))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "not UTF-8 text. Save it as UTF-8" in result.stderr
