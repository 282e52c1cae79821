"""Child runs and workflows at the command line."""

import asyncio

from annalis import ALL_TENANTS, Agent, Worker
from annalis.services.health import examine
from annalis.workflows import SignalStep, SleepStep, Workflow
from tests.services.shell import Shell
from tests.stage import Gate, Model, recording
from tests.trees.cast import chain, relay

APP = """
from annalis import *
from annalis.workflows import *

pay = FunctionStep("pay", lambda state: {"output": state["paid_output"]["n"]}, requires_approval=True)
flow = Workflow("order", [AgentStep("bill", Workflow("billing", [SignalStep("paid"), pay]))])
"""


def test_a_workflow_is_signalled_and_approved_by_its_hints(annalis: Shell) -> None:
    (annalis.folder / "app.py").write_text(APP)
    (waiting,) = annalis("run", "app.py:flow", "x", "--session", "s", "--json", status=3).records
    assert (waiting["reason"], waiting["signals"]) == ("signal", ["paid"])
    send = annalis("resume", "app.py:flow", "s", status=3).hint("signal")
    assert "not valid JSON" in annalis.refusal(*send, "--data", "{", status=2)
    assert annalis(*send, "--data", '{"n": 7}').hint("resume")[-1] == "s"
    asked = annalis("resume", "app.py:flow", "s", status=3)
    assert "(in order > billing)" in asked.err and "order > billing" in annalis("approvals", "list").out
    annalis(*asked.hint("approvals approve"))
    (done,) = annalis("resume", "app.py:flow", "s", "--json").records
    assert done["text"] == done["state"]["bill_output"] == "7"
    assert done["state"] == done["structured_response"]["state"]
    (child,) = annalis("runs", "--parent", done["run_id"], "--json").records
    ended = annalis("events", "--run", done["run_id"], "--type", "run.completed", "--json").records
    assert [event["run_id"] for event in ended] == [child["id"], done["run_id"]]


async def stuck(runtime):
    return [(each["agent"], each["problem"]) for each in (await examine(runtime, ALL_TENANTS))["stuck_run"]]


async def test_trees_that_wait_are_not_stuck(runtime):
    agents = [
        chain(runtime, [recording("pay", [], requires_approval=True)]),
        relay("hearing", Workflow("w", [SignalStep("go")]), runtime=runtime),
        relay("sleeping", Workflow("z", [SleepStep("nap", 3600)]), runtime=runtime),
    ]
    for agent in agents:
        await runtime.runs.submit(agent.name, "x")
    async with Worker(agents), asyncio.timeout(30):
        while len(await runtime.runs.list(status="suspended", children=False)) < 3:
            await asyncio.sleep(0.01)
    assert await stuck(runtime) == []


async def test_a_crashed_tree_is_listed_once(runtime, monkeypatch):
    async def all_dead(owners):
        return set(owners)

    gate = Gate()
    task = asyncio.create_task(relay("a", relay("b", Agent(name="c", model=Model(gate))), runtime=runtime).run("x"))
    await gate.reached.wait()
    assert await stuck(runtime) == []
    with monkeypatch.context() as patch:
        patch.setattr((await runtime._parts()).engine.owners, "dead", all_dead)
        assert await stuck(runtime) == [("a", "crashed")]
    task.cancel()
    await asyncio.wait([task])
