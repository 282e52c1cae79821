import asyncio

import pytest

from annalis import (
    Agent,
    ErrorCode,
    Handoff,
    HitlInterrupt,
    InvalidInput,
    Runtime,
    Team,
    create_sub_agent_middleware,
    registry,
)
from tests.stage import Gate, Model, call, fails, recording


@pytest.fixture
async def memory():
    async with Runtime("memory://") as runtime:
        yield runtime


@pytest.mark.parametrize("role", ["itself", "child", "member", "target"])
async def test_a_busy_agent_refuses_to_close_and_its_run_goes_on(memory, role):
    agent = Agent(name="busy", model=Model(gate := Gate()), runtime=memory if role == "itself" else None)
    if role == "child":
        root = Agent(model=Model(call("busy", input="x"), "done"), tools=[agent.as_tool()], runtime=memory)
    elif role == "target":
        root = Agent(model=Model(call("transfer_to_agent", agent="busy")), handoff=Handoff([agent]), runtime=memory)
    else:
        root = Team("crew", [agent], mode="route", model=Model("busy"), runtime=memory) if role == "member" else agent
    run = asyncio.create_task(root.run("x"))
    await gate.reached.wait()
    for each in (agent, root):
        with fails(ErrorCode.CONFLICT, "busy"):
            await each.close()
    gate.opened.set()
    assert (await run).text == "done"
    await root.close()
    assert agent.closed == (role == "itself")
    await agent.close()


async def test_a_closed_agent_refuses_work_and_another_takes_up_its_session(memory):
    options = {"name": "shut", "model": Model(call("pay"), "ok"), "runtime": memory}
    options["tools"] = [recording("pay", [], requires_approval=True)]
    async with Agent(**options) as agent:
        parent = Agent(model=Model(call("shut", input="x"), "gave up"), tools=[agent.as_tool()], runtime=memory)
        with pytest.raises(HitlInterrupt) as pause:
            await agent.run("x")
    await agent.close()
    for use in (lambda: agent.run("x"), agent.resume, lambda: anext(agent.stream("x")), agent.branch, agent.__aenter__):
        with pytest.raises(InvalidInput, match="'shut' is closed"):
            await use()
    with pytest.raises(InvalidInput, match="'shut' is closed"):
        await parent.run("x")
    assert agent not in registry.list() and agent.messages and agent.tools
    await memory.approvals.approve(pause.value.requests[0].id)
    assert (await Agent(**options).resume(agent.session_id)).text == "ok"


async def test_what_was_built_closes_with_its_last_owner(memory):
    given = Agent(name="given", model=Model())
    team = Team("crew", [given], mode="route", model=Model("given"), runtime=memory)
    twin = team.with_tools()
    await team.close()
    assert (await twin.run("x")).text == "done"
    await twin.close()
    assert [leader.closed for leader in team._built] == [True]

    shared = create_sub_agent_middleware(Model("found"), [given, {"name": "built"}])
    model = Model(call("task", subagent="built", input="x"), lambda options: options.messages[-1].text)
    for _ in range(2):
        async with Agent(model=model, middleware=[shared], runtime=memory) as agent:
            assert (await agent.run("x")).text == "found"
        assert [each.closed for each in (given, *shared.built_agents)] == [False, True]


async def test_a_block_waits_for_an_open_stream(memory):
    async with Agent(model=Model(gate := Gate()), runtime=memory) as agent:
        await anext(stream := agent.stream("x"))
        await gate.reached.wait()
        asyncio.get_running_loop().call_soon(gate.opened.set)
    assert agent.closed and [event async for event in stream][-1].text == "done"


@pytest.mark.parametrize("busy", [True, False])
async def test_a_block_that_raises_keeps_its_error_and_cancels_nothing(memory, busy):
    agent = Agent(model=Model(gate := Gate()), runtime=memory)
    run = asyncio.create_task(agent.run("x"))
    await gate.reached.wait()
    if not busy:
        gate.opened.set()
        await run
    with pytest.raises(KeyError) as caught:
        async with agent:
            raise KeyError
    assert (agent.closed, hasattr(caught.value, "__notes__")) == (not busy, busy)
    gate.opened.set()
    assert (await run).text == "done"
