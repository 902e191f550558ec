"""The MCP server for mcp_review.py. It writes the pull request to the current directory."""

import json
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("team")


@server.tool()
def code_review(diff: str) -> str:
    """Check a change for leftover debugging code."""
    added_lines = [line for line in diff.splitlines() if line.startswith("+")]
    problems = [f"Remove: {line}" for line in added_lines if "print(" in line or "TODO" in line]
    score = 100 - 40 * len(problems)
    return json.dumps({"approved": score >= 70, "score": score, "feedback": "\n".join(problems)})


@server.tool()
def create_pr(body: str, diff: str) -> str:
    """Create a pull request for a change."""
    path = Path("pull-request.md")
    path.write_text(f"{body}\n\n```diff\n{diff}```\n", encoding="utf-8")
    return str(path)


server.run()
