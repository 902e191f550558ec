"""Fix a bug in the current directory, using the proof and a custom review function.

Usage: python feedback_loop.py "add() subtracts"
"""

import asyncio
import sys

from patchloop import Agent, Loop, Result, Review, Task


def review_patch_size(result: Result) -> Review:
    added_count = sum(line.startswith("+") for line in result.diff.splitlines())
    feedback = f"It adds {added_count} lines; 60 are allowed."
    return Review.of(added_count <= 60, feedback, score=100 - added_count)


async def main() -> int:
    task = Task(sys.argv[1], constraints=["Add no dependency"])
    async with Agent() as agent:
        result = await Loop(agent, max_fixes=3, review=review_patch_size).run(task, ".")
    print(result.status, result.reason, result.implementation, sep="\n")
    if result.approved:
        result.apply()
    return 0 if result.approved else 1


sys.exit(asyncio.run(main()))
