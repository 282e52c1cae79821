"""Spans of child runs, waits and handoffs, live and from the log."""

import asyncio
from types import SimpleNamespace

import pytest

from annalis import Agent, Handoff, HitlInterrupt, SignalRequired
from annalis.kernel.ids import Stream
from annalis.telemetry.past import _spans_of
from annalis.workflows import SignalStep, Workflow
from tests.stage import Gate, Model, call, fails, recording
from tests.telemetry.collecting import Host
from tests.trees.cast import chain, relay

CHAT = "chat model"


async def recorded(runtime):
    """The session `s`, in the shape of `Host.tree`."""
    past = SimpleNamespace(spans=await _spans_of((await runtime._parts()).store, Stream.session("s", "default")))
    past.tree = lambda parent=None: Host.tree(past, parent)
    (top,) = past.tree()
    return top["session"]


def run(name, *parts):
    return {f"invoke_agent {name}": list(parts)}


def child(name, *parts):
    return {f"execute_tool {name}": [run(name, *parts)]}


async def test_a_child_lies_under_its_call_also_after_a_resume(host, runtime):
    root = chain(runtime, [recording("pay", [], requires_approval=True)])
    with pytest.raises(HitlInterrupt) as pause:
        await root.run("x", session_id="s")
    assert not host.unended
    await runtime.approvals.approve(pause.value.requests[0].id)
    await root.resume("s")
    before = [CHAT, child("b", CHAT, child("c", CHAT))]
    after = run("a", child("b", child("c", "execute_tool pay", CHAT), CHAT), CHAT)
    assert host.tree() == [run("a", *before, after)]
    assert await recorded(runtime) == [run("a", *before), after]
    assert [span.attributes.get("annalis.tool.waits_for") for span in host.named("execute_tool b")] == [
        "approval",
        None,
    ]
    assert {span.attributes["gen_ai.conversation.id"] for span in host.spans} == {"s"}


async def test_a_wait_for_a_signal_is_no_error_and_holds_no_span(host, runtime):
    flow = Workflow("w", [SignalStep("go")], runtime=runtime)
    with pytest.raises(SignalRequired):
        await flow.run(session_id="s")
    assert host.tree() == await recorded(runtime) == [run("w", "execute_tool go")]


async def test_spans_name_the_agent_that_has_the_run(host, runtime):
    clerk = Agent(
        name="clerk", model=Model("", call("pay"), "done"), tools=[recording("pay", [], requires_approval=True)]
    )
    desk = Agent(
        name="desk", model=Model(call("transfer_to_agent", agent="clerk")), handoff=Handoff([clerk]), runtime=runtime
    )
    with pytest.raises(HitlInterrupt) as pause:
        await desk.run("x", session_id="s")
    await runtime.approvals.approve(pause.value.requests[0].id)
    await desk.resume("s")
    before = [CHAT, "execute_tool transfer_to_agent", run("clerk", CHAT)]
    after = run("clerk", "execute_tool pay", CHAT)
    assert host.tree() == [run("desk", *before, after)]
    assert await recorded(runtime) == [run("desk", *before), after]
    assert [span.attributes["gen_ai.agent.name"] for span in host.named("chat")] == ["desk", "clerk", "clerk"]


async def test_a_cancelled_tree_leaves_no_span_open(host, runtime):
    gate = Gate()
    root = relay("a", relay("b", Agent(name="c", model=Model(gate))), runtime=runtime)
    task = asyncio.create_task(root.run("x", session_id="s"))
    await gate.reached.wait()
    await runtime.runs.cancel((await runtime.runs.list("s"))[0].id)
    with fails("ABORTED"):
        await task
    assert len(host.named("invoke_agent")) == 3 and not host.unended
