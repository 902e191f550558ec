import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloop import Action, PatchloopError, Policy

ALLOWLIST_POLICY = Policy(
    allow=["bash:go test *", "bash:echo *", "bash:cat *", "bash:git *", "edit:out/*"],
    ask=["bash:git push *"],
    deny=["bash:rm *", "bash:git reset --hard *"],
)
DENYLIST_POLICY = Policy(allow=["bash", "edit"], deny=["bash:rm *"])


def decide_command(policy, line):
    return policy.decide(Action("bash", line))


@pytest.mark.parametrize(
    ("line", "decision"),
    [
        ("go test", "allow"),
        ("go   test ./... 2>&1 | cat > /dev/null", "allow"),
        ("echo 'a; rm b' \"$HOME\" *.py # rm x", "allow"),
        ("echo $(git status) && (cat a)", "allow"),
        ("cat <<'END'\n$(rm a)\nEND", "allow"),
        ("echo a > out/log", "allow"),
        ("go testify", "ask"),
        ("git push origin", "ask"),
        ("git $X origin", "ask"),
        ("git pu{sh,ll}", "ask"),
        ("echo a; curl b", "ask"),
        ("echo a > main.go", "ask"),
        ("echo a > out/../main.go", "ask"),
        ("git > out/x push", "ask"),
        ("git pu\\\nsh", "ask"),
        ("GOFLAGS=-exec=x go test", "ask"),
        ("export A=1; go test", "ask"),
        ("$X test", "ask"),
        ("echo ${X:-`curl a`}", "ask"),
        ("cat <<END\n`curl a`\nEND", "ask"),
        ("echo `echo a``curl b`", "ask"),
        ('echo `echo "\\$(curl b)"`', "ask"),
        ("cat <<$a>'E'\n$(curl a)\nE\n", "ask"),
        ("cat <<E |\nE\ncat\ncurl a\nE\n", "ask"),
        ("cat <<E | cat\ntext\nE\necho a", "allow"),
        ("echo 'open", "ask"),
        ("", "ask"),
        ("git reset --hard", "deny"),
        ("echo a\nrm b", "deny"),
    ],
)
def test_command_line_decision_under_an_allowlist(line, decision):
    assert decide_command(ALLOWLIST_POLICY, line) == decision


@pytest.mark.parametrize(
    "line",
    [
        *("true && rm a", "true || rm a", "true | rm a", "true & rm a", "{ rm a; }", "! rm a"),
        *("echo $(rm a)", "echo `rm a`", 'echo "x $(rm a)"', "cat <(rm a)", "A=$(rm a) true"),
        *("/bin/rm a", 'r"m" a', "\\rm a", "A=1 rm a", "env A=1 rm a", "ls | xargs rm"),
        *("sh -c 'rm a'", "eval rm a", "sudo -u x bash -c 'ls; rm a'", "find . -exec rm {} +"),
        *("for f in a; do rm $f; done", "if true; then rm a; fi", "f() { rm a; }", "ls > $(rm a)"),
    ],
)
def test_denied_command_is_found_in_any_position(line):
    assert decide_command(DENYLIST_POLICY, line) == decide_command(ALLOWLIST_POLICY, line) == "deny"


@pytest.mark.parametrize(
    "line",
    [
        "X=rm; $X a",
        "echo rm a | sh",
        "/bin/r? a",
        ". ./script",
        "echo \\; \n\\rm a",
        "r`a\nb`m a",
        pytest.param(f"env {'A=1 ' * 70}rm a", id="long"),
        pytest.param("sudo " + "eval sudo " * 300, id="deep"),
    ],
)
def test_unresolved_command_line_is_an_ask(line):
    assert decide_command(DENYLIST_POLICY, line) == "ask"
    assert decide_command(Policy(allow=["bash"]), line) == "allow"


def test_redirection_is_checked_as_an_edit():
    assert decide_command(Policy(allow=["bash"], deny=["edit"]), "echo a > b") == "deny"
    assert decide_command(Policy(allow=["bash"]), "echo a > b") == "allow"


COMMAND_STRATEGY = st.sampled_from(["go test a", "echo b", "git push", "curl c", "rm d"])


@given(
    st.lists(COMMAND_STRATEGY, min_size=1, max_size=5), st.sampled_from(["; ", " && ", " | ", "\n"])
)
@pytest.mark.slow
def test_command_line_gets_the_strictest_decision_of_its_commands(commands, separator):
    order = ["allow", "ask", "deny"]
    strictest = max(
        (decide_command(ALLOWLIST_POLICY, command) for command in commands), key=order.index
    )
    assert decide_command(ALLOWLIST_POLICY, separator.join(commands)) == strictest


@given(st.text("rm $(){}`'\"\\;&|<>\n=#a*", max_size=30))
def test_arbitrary_text_is_never_allowed_without_a_rule(line):
    assert decide_command(Policy(deny=["bash:rm *"]), line) in ("ask", "deny")


@pytest.mark.parametrize(
    ("rules", "decision"),
    [
        ({"allow": ["bash:ls"], "deny": ["bash"]}, "deny"),
        ({"allow": ["bash:ls"], "ask": ["bash"]}, "allow"),
        ({"allow": ["bash"], "ask": ["bash"]}, "ask"),
    ],
)
def test_deny_overrides_allow_and_a_blanket_ask_is_only_the_default(rules, decision):
    assert decide_command(Policy(**rules), "ls") == decision


@pytest.mark.parametrize(
    ("rules", "decision"),
    [
        ({"allow": ["bash"]}, "allow"),
        ({"allow": ["bash:cd *", "bash:echo *", "edit"]}, "allow"),
        ({"allow": ["bash:cd *", "bash:echo *", "edit:log"]}, "ask"),
        ({"allow": ["bash"], "deny": ["edit:src/*"]}, "ask"),
    ],
)
def test_redirection_after_cd_is_an_ask_if_paths_are_restricted(rules, decision):
    assert decide_command(Policy(**rules), "cd src && echo a > log") == decision


@pytest.mark.parametrize(
    ("url", "decision"),
    [
        ("https://docs.example.com/guide/a", "allow"),
        ("https://DOCS.example.com./guide/", "allow"),
        ("https://docs.example.com/guide/../admin", "ask"),
        ("http://docs.example.com/guide/a", "ask"),
        ("https://other.test/.example.com/guide/a", "ask"),
        ("https://docs.example.com@other.test/guide/a", "ask"),
    ],
)
def test_url_scheme_host_and_path_match_separately(url, decision):
    policy = Policy(allow=["webfetch:https://*.example.com/guide/*"])
    assert policy.decide(Action("webfetch", url)) == decision


@pytest.mark.parametrize("rule", ["secret", "secret/", "./secret/*", "/secret/*", "*.txt"])
def test_equivalent_path_patterns_match_the_same_files(rule):
    policy = Policy(allow=["edit"], deny=[f"edit:{rule}"])
    assert policy.decide(Action("edit", "secret/a.txt")) == "deny"
    assert policy.decide(Action("edit", "secretary.py")) == "allow"


@pytest.mark.parametrize(
    ("tool", "risk", "decision"),
    [
        ("docs/find", "read", "allow"),
        ("docs/drop", "privileged", "deny"),
        ("docs2/find", "read", "ask"),
    ],
)
def test_mcp_decision_depends_on_server_and_risk(tool, risk, decision):
    policy = Policy(allow=["mcp:docs"], max_risk="write")
    assert policy.decide(Action("mcp", tool, risk=risk)) == decision


def test_rule_for_an_unknown_tool_is_rejected():
    with pytest.raises(PatchloopError, match="bash:go test"):
        Policy(deny=["rm *"])
