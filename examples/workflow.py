"""A graph, a signal from outside, a sleep and a payment. Offline: python examples/workflow.py"""

import asyncio
from typing import Any

from annalis import (
    ConditionStep,
    FunctionStep,
    GraphStep,
    Runtime,
    SignalRequired,
    SignalStep,
    SleepStep,
    ToolContext,
    Workflow,
)


def pay(state: dict[str, Any], ctx: ToolContext) -> dict[str, str]:
    """A real one passes `ctx.idempotency_key` to the bank."""
    return {"output": f"Paid {state['total']}."}


async def main() -> None:
    prices = [
        FunctionStep("goods", lambda state: {"goods": 40 * state["input"]["count"]}, effect="read"),
        FunctionStep("postage", lambda _: {"postage": 5}, effect="read"),
        FunctionStep(
            "sum", lambda state: {"total": state["goods"] + state["postage"]}, depends_on=["goods", "postage"]
        ),
    ]
    paying = [SleepStep("cooling off", 0.1), FunctionStep("pay", pay, effect="external", reads=["total"])]
    steps = [
        GraphStep("price", prices),
        SignalStep("delivery"),
        ConditionStep("intact", lambda state: state["delivery_output"]["intact"], paying),
    ]
    async with Runtime("memory://") as runtime:
        flow = Workflow("order", steps, runtime=runtime)
        try:
            await flow.run({"count": 3})
        except SignalRequired as pause:  # The rest may happen in any process, any day later.
            print("Waiting for", *pause.names)
            await runtime.runs.signal(pause.run_id, "delivery", {"intact": True})
        print((await flow.resume()).text)


if __name__ == "__main__":
    asyncio.run(main())
