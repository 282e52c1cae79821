"""A leader plans, two members work in turn, and the leader merges. Offline: python examples/team.py"""

import asyncio
import json

from annalis import Agent, ModelCompletion, Runtime, ScriptedModelProvider, Team


def saying(*texts: str) -> ScriptedModelProvider:
    return ScriptedModelProvider([ModelCompletion(text=text) for text in texts])


async def main() -> None:
    plan = [
        {"member_id": "researcher", "task": "When did it open?"},
        {"member_id": "writer", "task": "Say it plainly."},
    ]
    members = [
        Agent(name="researcher", description="Finds facts.", model=saying("1890")),
        Agent(name="writer", description="Writes plainly.", model=saying("It opened in 1890.")),
    ]
    async with Runtime("memory://") as runtime:
        team = Team(
            "desk", members, model=saying(json.dumps(plan), "The Forth Bridge opened in 1890."), runtime=runtime
        )
        async for event in team.stream("How old is the Forth Bridge?"):
            if event.type == "tool_result":
                print(f"{event.name}: {event.output}")


if __name__ == "__main__":
    asyncio.run(main())
