"""A handoff, then a sub-agent whose approval surfaces at the root. Offline: python examples/sub_agents.py"""

import asyncio

from annalis import (
    Agent,
    Handoff,
    HitlInterrupt,
    ModelCompletion,
    Runtime,
    ScriptedModelProvider,
    ToolCallRequest,
    tool,
)


def calling(name: str, then: str, **args: str) -> ScriptedModelProvider:
    return ScriptedModelProvider(
        [ModelCompletion(tool_calls=[ToolCallRequest(name=name, args=args)]), ModelCompletion(text=then)]
    )


@tool(effect="external", requires_approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return f"Refunded order {order}."


async def main() -> None:
    async with Runtime("memory://") as runtime:
        cashier = Agent(name="cashier", model=calling("refund", "Paid back.", order="7"), tools=[refund])
        billing = Agent(
            name="billing",
            model=calling("cashier", "You have your money back.", input="Refund order 7"),
            tools=[cashier.as_tool()],
        )
        front = Agent(
            name="front",
            model=calling("transfer_to_agent", "", agent="billing"),
            handoff=Handoff([billing]),
            runtime=runtime,
        )
        try:
            await front.run("I was charged twice for order 7")
        except HitlInterrupt as pause:
            [request] = pause.requests
            print("Approving", " > ".join([*request.path, request.tool]), request.args)
            await runtime.approvals.approve(request.id)
        result = await front.resume()
        print(" -> ".join(result.handoff_chain), "says:", result.text)


if __name__ == "__main__":
    asyncio.run(main())
