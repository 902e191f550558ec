"""Loading and saving `opencode.json`, and converting its rules to and from a `Policy`."""

import json
from fnmatch import fnmatchcase
from operator import attrgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloop import Action, Agent, McpServer, OpenCode, OpenCodeConfig, PatchloopError, Policy

CONFIG_TEXT = """// Settings for Zoë
{
  "zebra": {"unknown": [1, 2.5, null], "url": "http://x/*not a comment*/"},
  "model": "{env:WHICH}/big", /* both */ "small_model": "openai/small",
  "mcp": {
    "files": {"type": "local", "command": ["serve", "."], "environment": {"A": "{file:key.txt}"},
              "timeout": 9000, "later": true},
    "docs": {"type": "remote", "url": "https://docs.example/mcp", "enabled": false},
    "inherited": {"enabled": false},
  },
  "permission": {"skill": "deny", "bash": {"*": "ask", "go test *": "allow", "rm *": "deny"},
                 "files_write*": "deny"},
}
"""
EFFECTS = ["allow", "ask", "deny"]


@pytest.fixture
def config_path(tmp_path, monkeypatch):
    monkeypatch.setenv("WHICH", "openai")
    (tmp_path / "key.txt").write_text("sesame\n")
    (tmp_path / "opencode.json").write_text(CONFIG_TEXT)
    return tmp_path / "opencode.json"


@pytest.mark.parametrize(
    "text", [CONFIG_TEXT, "\ufeff" + CONFIG_TEXT.replace("\n", "\r\n")], ids=["LF", "BOM and CRLF"]
)
def test_config_with_comments_creates_an_agent(config_path, text):
    config_path.write_bytes(text.encode())
    agent = OpenCodeConfig.load(config_path.parent).agent()

    files, docs = agent.mcp.list()
    assert agent.models == {"strong": "openai/big", "fast": "openai/small"}
    assert (files.command, files.env, files.timeout) == (("serve", "."), {"A": "sesame"}, 9)
    assert (docs.url, docs.enabled) == ("https://docs.example/mcp", False)
    assert isinstance(agent.backend, OpenCode)
    actions = [("bash", "go test ./..."), ("bash", "ls"), ("bash", "rm x"), ("edit", "a")]
    actions += [("mcp", "files/read"), ("mcp", "files/write_file")]
    decisions = [agent.permission_checker.policy.decide(Action(*action)) for action in actions]
    assert decisions == ["allow", "ask", "deny", "allow", "allow", "deny"]


def test_save_keeps_keys_order_and_unexpanded_variables(config_path):
    config = OpenCodeConfig.load(config_path)
    expected_json = json.dumps(config.data)
    config.save()
    assert json.dumps(json.loads(config_path.read_text())) == expected_json
    assert "sesame" not in config_path.read_text()


def test_save_backs_up_comments_and_keeps_the_file_mode(config_path):
    config_path.chmod(0o600)
    config = OpenCodeConfig.load(config_path)
    config.save()
    config.save()  # The file is now plain JSON, which must not replace the backup.
    assert config_path.with_name("opencode.json.bak").read_text() == CONFIG_TEXT
    assert config_path.stat().st_mode & 0o777 == 0o600


def test_edits_keep_unrelated_keys(config_path):
    config = OpenCodeConfig.load(config_path)
    config.model = "anthropic/other"
    config.add_mcp(McpServer("files", command=["other"]))
    config.remove_mcp("docs")
    config.policy = Policy(allow=["edit"], deny=["webfetch"])
    saved = json.loads(config.save().read_text())

    assert (next(iter(saved)), saved["model"]) == ("zebra", "anthropic/other")
    assert saved["mcp"]["files"]["later"] and list(saved["mcp"]) == ["files", "inherited"]
    assert (saved["permission"]["skill"], saved["permission"]["webfetch"]) == ("deny", "deny")


def test_constructed_config_round_trips(tmp_path):
    servers = [
        McpServer("files", command=["serve"], env={"A": "1"}),
        McpServer("docs", url="https://docs.example", headers={"X": "1"}, enabled=False),
    ]
    policy = Policy(allow=["edit", "bash:go *", "mcp:files/read"], deny=["bash:go run *"])
    OpenCodeConfig(model="a/b", small_model="a/c", mcp=servers, policy=policy).save(tmp_path)
    config = OpenCodeConfig.load(tmp_path)

    assert (config.model, config.small_model) == ("a/b", "a/c")
    get_fields = attrgetter("command", "env", "url", "headers", "enabled")
    assert list(map(get_fields, config.mcp)) == list(map(get_fields, servers))
    assert config.policy == policy
    assert list(config.data["permission"]["bash"]) == ["*", "go *", "go run *"]


def test_allowing_all_mcp_tools_does_not_allow_external_directories():
    rules = OpenCodeConfig(policy=Policy(allow=["mcp"])).data["permission"]
    assert evaluate_opencode_rules(rules, "docs_search") == "allow"
    assert evaluate_opencode_rules(rules, "external_directory") == "ask"


def test_version_2_format_is_parsed():
    config = OpenCodeConfig(
        {
            "mcp": {"servers": {"a": {"type": "local", "command": ["a"], "disabled": True}}},
            "permissions": [{"action": "shell", "resource": "rm *", "effect": "deny"}],
        }
    )
    config.add_mcp(McpServer("b", command=["b"]))
    assert [(server.name, server.enabled) for server in config.mcp] == [("a", False), ("b", True)]
    assert config.policy.deny == ("bash:rm *",)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (None, "There is no"),
        ('{\n"model": }', "line 2"),
        ("[]", "one JSON object"),
        ('{"mcp": [1]}', "`mcp` must be an object"),
        ('{"mcp": {"a": {"type": "local"}}}', "exactly one of"),
        ('{"mcp": {"a": {"url": "http://a", "headers": 5}}}', "`a` has a value of the wrong type"),
        ('{"agent": {"a": 1}}', "agent `a`"),
        ('{"permission": {"bash": "denny"}}', "'denny' for `bash`"),
        ('{"model": "{file:missing}"}', "Cannot expand"),
        ("[" * 5000, "Cannot read"),
        (" " * 1_000_001, "over 1,000,000 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_file_reports_the_cause(tmp_path, text, expected_error):
    if text:
        (tmp_path / "opencode.json").write_text(text)
    with pytest.raises(PatchloopError, match=expected_error):
        OpenCodeConfig.load(tmp_path).agent()


def test_agent_without_the_mcp_servers_of_the_config_is_rejected(config_path):
    config = OpenCodeConfig.load(config_path)
    with pytest.raises(PatchloopError, match="lacks the config's MCP servers"):
        Agent(backend=OpenCode(config=config))


async def test_agent_without_the_rules_of_the_config_is_rejected(config_path):
    config = OpenCodeConfig.load(config_path)
    with pytest.raises(PatchloopError, match="lacks the config's rules"):
        await Agent(backend=OpenCode(config=config), mcp=config.mcp).session(config_path.parent)


@pytest.mark.parametrize("timeout", [5000, 5000.0, "5000", {"execution": 5000}])
def test_mcp_server_timeout_is_in_milliseconds(timeout):
    [server] = OpenCodeConfig({"mcp": {"a": {"command": ["a"], "timeout": timeout}}}).mcp
    assert server.timeout == 5


def test_unrepresentable_rule_is_rejected():
    with pytest.raises(PatchloopError, match="cannot represent `function:add`"):
        OpenCodeConfig(policy=Policy(deny=["function:add"]))


def evaluate_opencode_rules(rules, path):
    table = rules if isinstance(rules, dict) else {"*": rules}
    return ["allow", *(effect for glob, effect in table.items() if fnmatchcase(path, glob))][-1]


globs = st.sampled_from(["*", "a*", "ab*", "*b", "abc"])
paths = st.sampled_from(["a", "ab", "abc", "b", "c"])


@given(st.dictionaries(globs, st.sampled_from(EFFECTS), min_size=1), paths)
def test_loaded_policy_never_allows_more_than_the_file(rules, path):
    decision = OpenCodeConfig({"permission": {"edit": rules}}).policy.decide(Action("edit", path))
    assert decision != "allow" or evaluate_opencode_rules(rules, path) == "allow"


@given(st.fixed_dictionaries({effect: st.lists(globs, max_size=2) for effect in EFFECTS}), paths)
def test_saved_policy_gives_the_same_decisions_in_opencode(globs_by_effect, path):
    policy = Policy(
        **{effect: [f"edit:{glob}" for glob in globs_by_effect[effect]] for effect in EFFECTS}
    )
    rules = OpenCodeConfig(policy=policy).data["permission"]["edit"]
    assert evaluate_opencode_rules(rules, path) == policy.decide(Action("edit", path))
