"""What `runtime.runs` and `runtime.sessions` do for workflows and child runs."""

import asyncio

import pytest

from annalis import SignalRequired, SignalStep, Workflow
from tests.stage import events, fails


async def test_a_repeated_request_is_one_signal(runtime, elsewhere):
    flow = Workflow("w", [SignalStep("first", signal="go"), SignalStep("second", signal="go")], runtime=runtime)
    with pytest.raises(SignalRequired):
        await flow.run(run_id="r")
    copies = [(runtime, {"a": 1, "b": 2}), (elsewhere, {"b": 2, "a": 1})] * 2
    await asyncio.gather(*(each.runs.signal("r", "go", data, request_id="one") for each, data in copies))
    with pytest.raises(SignalRequired):
        await flow.resume()
    other = await runtime.runs.submit("w", "x")
    for changed in (("r", "go", 2), ("r", "stop", copies[0][1]), (other, "go", copies[0][1])):
        with fails("CONFLICT", "another request"):
            await runtime.runs.signal(*changed, request_id="one")
    await runtime.runs.signal("r", "go", 2, request_id="two")
    assert (await flow.resume()).state["second_output"] == 2
    await elsewhere.runs.signal("r", "go", 2, request_id="two")  # The run has ended, and this is still no error.
    assert len(await events(runtime, types="run.signalled")) == 2
