"""A custom driver that asks before it refunds, and a second harness that finishes its run. It needs no network."""

import asyncio

from annalis import (
    Ability,
    ExecutionServices,
    Grants,
    HarnessBudgets,
    HarnessDefinition,
    HarnessRuntime,
    ModelCompletion,
    Runtime,
    ScriptedModelProvider,
    custom_driver,
    tool,
)


@tool(effect="external")
async def refund(order: str, amount: int) -> str:
    """Refund an order."""
    return f"Refunded {amount} for order {order}."


async def drive(services: ExecutionServices) -> str:
    order = services.input.text
    amount = int((await services.model(f"How much is owed for order {order}?")).text)
    if await services.ask(f"Refund {amount} for order {order}?", ["yes", "no"]) != "yes":
        return "Nothing was refunded."
    return str(await services.dispatch("refund", {"order": order, "amount": amount}))


def desk(runtime: Runtime) -> HarnessRuntime:
    model = ScriptedModelProvider([ModelCompletion(text="20")])
    return HarnessRuntime(
        definition=HarnessDefinition("desk", [Ability("refunds", tools=[refund])], models={"main": model}),
        driver=custom_driver(drive),
        grants=Grants(tool_ids=["refund"], model_roles=["main"]),
        budgets=HarnessBudgets(max_model_calls=1, max_tool_calls=1),
        runtime=runtime,
    )


async def main() -> None:
    async with Runtime("memory://") as runtime:
        async with desk(runtime) as first:
            handle = await first.start("7")
            outcome = await handle.result()
            print(f"{outcome.status}: {outcome.reason}")

        async with desk(runtime) as second:  # With a store on disk, this can be another process.
            handle = await second.get(handle.run_id)
            await handle.reply("yes")
            outcome = await handle.result()
            print(f"{outcome.status}: {outcome.text}")


if __name__ == "__main__":
    asyncio.run(main())
