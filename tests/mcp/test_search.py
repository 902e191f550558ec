import pytest

from patchloop.mcp import McpTool, RegistryEntry
from patchloop.mcp.search import format_tool_overview, rank_tools

DESCRIPTIONS = {
    "createIssue": "Open a new issue in a repository",
    "list_issues": "List the issues of a repository",
    "list_branches": "List the branches of a repository",
    "merge": "Merge a pull request",
}
ENTRIES = [
    RegistryEntry("hub", "read", McpTool(f"hub_{name}", name, description, "{}", None))
    for name, description in DESCRIPTIONS.items()
]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("hub_merge, hub/list_issues", ["list_issues", "merge"]),
        ("list_issues", ["list_issues"]),
        ("creating issues", ["createIssue", "list_issues"]),
        ("Branch", ["list_branches"]),
        ("pull requests", ["merge"]),
        ("the weather in a town (.*", []),
        ("", list(DESCRIPTIONS)),
    ],
)
def test_tools_are_ranked_by_query(query, expected):
    assert [entry.tool.remote_name for entry in rank_tools(ENTRIES, query)] == expected


@pytest.mark.parametrize(
    ("max_length", "expected"),
    [
        (100, "hub, 4 tools: hub_createIssue, hub_list_issues, hub_list_branches, hub_merge"),
        (35, "hub, 4 tools, such as: hub_createIssue, hub_list_branches"),
    ],
)
def test_overview_samples_names_to_fit_max_length(max_length, expected):
    assert format_tool_overview(ENTRIES, max_length) == expected
