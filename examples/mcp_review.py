"""Use MCP tools to review a proven change and publish it.

Usage: python mcp_review.py "add() subtracts"

server.py is a sample server. Refer to any other server's tools the same way, as `server/tool`.
"""

import asyncio
import sys
from pathlib import Path

from patchloop import Agent, Loop, McpServer


async def main() -> int:
    server = McpServer("team", command=[sys.executable, str(Path(__file__).with_name("server.py"))])
    async with Agent(mcp=[server]) as agent:
        loop = Loop(agent, review="team/code_review", pr="team/create_pr")
        result = await loop.run(sys.argv[1], ".")
    print(result.status, result.review and result.review.score, result.pr)
    return 0 if result.approved else 1


sys.exit(asyncio.run(main()))
