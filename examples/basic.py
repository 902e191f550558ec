"""Ask about the current directory, using a policy, streaming, structured output and resume."""

import asyncio

from pydantic import BaseModel

from patchloop import Action, Agent, Policy


class Risks(BaseModel):
    risks: list[str]


def refuse_action(action: Action) -> bool:
    print(f"Not allowed: {action}")
    return False


async def main() -> None:
    policy = Policy(allow=["bash:git log *", "bash:ls *"], deny=["edit", "webfetch"])
    async with Agent(policy=policy, on_ask=refuse_action) as agent:
        async with agent.session(".", title="A first look", budget_usd=0.5) as session:
            async for event in session.stream("What does this project do?"):
                if event.kind == "text":
                    print(event.text, end="", flush=True)

        async with agent.session(resume=session.id) as session:
            reply = await session.ask("List its main risks.", output=Risks)
            print("", *reply.output.risks, f"{session.usage.tokens} tokens in all", sep="\n")
        await agent.delete_session(session.id)


asyncio.run(main())
