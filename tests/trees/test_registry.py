import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from annalis import (
    Agent,
    AgentStep,
    ErrorCode,
    FunctionStep,
    Handoff,
    HandoffTarget,
    HitlInterrupt,
    InvalidInput,
    Registry,
    Runtime,
    Team,
    Worker,
    Workflow,
    collect_stream,
    create_sub_agent_middleware,
    registry,
)
from annalis import worker as worker_module
from annalis.kernel.ids import mint
from annalis.roster import Roster
from annalis.services.api import Service
from annalis.services.health import _workers
from tests.http.serving import SECRET, answer, eventually, listening
from tests.stage import Gate, Model, call, fails, recording
from tests.test_docs import run_examples


@pytest.fixture
async def memory():
    async with Runtime("memory://") as runtime:
        yield runtime


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(worker_module, "_SWEEP_SECONDS", 0.05)


def named(name, runtime=None, *steps, **options):
    return Agent(name=name, model=Model(*steps), runtime=runtime, **options)


async def answered(runtime, name):
    async with asyncio.timeout(30):
        return (await runtime.runs.wait(await runtime.runs.submit(name, "x"))).text


def test_what_is_named_registers_itself():
    agent, unnamed, shy = named("r-one", description="First"), Agent(model=Model()), named("r-shy", register=False)
    team = Team("r-team", [shy], model=Model())
    flow = Workflow("r-flow", [FunctionStep("step", lambda state: {})])
    copies = [agent.with_tools(), team.with_tools()]
    assert [each for each in registry.list() if each.name.startswith("r-")] == [flow, agent, team]
    assert not {unnamed, *copies} & set(registry.list())
    assert [(e.name, e.kind, e.description, e.tools) for e in Registry([agent, flow, team]).describe()] == [
        ("r-flow", "workflow", "", ["step"]),
        ("r-one", "agent", "First", []),
        ("r-team", "team", "", ["r-shy", "r-team_leader"]),
    ]
    assert Registry([agent, flow, team]).list("team") == [team]
    registry.remove("r-one")
    for refused in (lambda: registry.get("r-one"), lambda: registry.remove(agent)):
        with fails(ErrorCode.NOT_FOUND, "r-one"):
            refused()
    for bad in (lambda: registry.add("r-one"), lambda: registry.get(agent), lambda: registry.list("tool")):
        with pytest.raises(InvalidInput):
            bad()


def test_a_shared_name_is_an_error_until_one_agent_is_left(no_collector):
    first, second, third = named("twin"), named("twin"), named("twin")
    for lookup in (registry.get, registry.remove):
        with fails(ErrorCode.CONFLICT, "3 agents"):
            lookup("twin")
    assert [(e.ambiguous, e.served) for e in Registry([first, second]).describe()] == [(True, False)] * 2
    registry.remove(first)
    third.cycle = third
    del third
    assert registry.get("twin") is second


async def test_nothing_is_kept_alive_by_registering_or_running(memory):
    async def use():
        member = named("g-member", memory, call("pay"), "ok", tools=[recording("pay", [], requires_approval=True)])
        team = Team("g-team", [member], mode="route", model=Model("g-member"))
        flow = Workflow("g-flow", [FunctionStep("step", lambda state: {})], runtime=memory)
        with pytest.raises(HitlInterrupt) as pause:
            await team.run("x")
        await memory.approvals.approve(pause.value.requests[0].id)
        assert (await collect_stream(team.resume_stream()))["result"].text == "ok"
        assert await answered(memory, "g-flow") == ""
        return weakref.WeakSet([member, team, flow])

    async with Worker(runtime=memory):
        made = await use()
        await eventually(lambda: gc.collect() is not None and not made)
    assert not [each for each in registry.list() if each.name.startswith("g-")]


def test_threads_add_look_up_and_drop_at_once():
    own = Registry()

    def churn(thread):
        for number in range(40):
            own.add(agent := named(f"{thread}-{number}", register=False))
            assert own.get(agent.name) is agent and agent in own.list()
            if number % 2:
                own.remove(agent)
        own.add(agent)
        return agent

    with ThreadPoolExecutor(4) as pool:
        kept = list(pool.map(churn, range(4)))
    gc.collect()
    assert own.list() == kept


def test_a_part_of_another_agent_is_served_only_if_it_is_added_by_hand(memory):
    child, target = named("child", memory), named("target", memory)
    late = HandoffTarget(lambda: later, name="later")
    parent = named("parent", memory, tools=[child.as_tool()], handoff=Handoff([target, late]))
    later, roster = named("later", memory), Roster(registry, memory)
    assert roster.now() == {"parent": parent} and registry.get("child") is child
    registry.add(child)
    assert sorted(roster) == ["child", "parent"]
    assert list(Roster(target)) == ["target"] and list(Roster(parent)) == ["parent"]


def test_members_steps_and_sub_agents_are_not_served_even_after_their_parent(memory):
    member, step, helper = (named(name, memory) for name in ("member", "step", "helper"))
    parents = [
        Team("crew", [member], mode="handoff"),
        Workflow("flow", [AgentStep("one", step)]),
        named("lead", memory, middleware=[create_sub_agent_middleware(subagents=[helper])]),
    ]
    assert sorted(roster := Roster(registry, memory)) == ["crew", "flow", "lead"]
    parents.clear()
    gc.collect()
    assert not roster


async def test_an_agent_that_a_tool_makes_is_not_served(memory):
    made = []
    flow = Workflow("maker", [FunctionStep("make", lambda _: made.append(named("made", memory)))], runtime=memory)
    await flow.run()
    assert registry.get("made") is made[0] and list(Roster(registry, memory)) == ["maker"]


async def test_a_worker_follows_the_registry_past_an_ambiguous_name(memory, quick, caplog, no_collector):
    store, gate = (await memory._parts()).store, Gate()
    async with Worker(runtime=memory) as worker:
        first, second, other = named("w-twin", memory, "1"), named("w-twin", memory, "2"), named("w-on", memory, gate)
        waiting = await memory.runs.submit("w-twin", "x")
        under_way = asyncio.create_task(answered(memory, "w-on"))
        await gate.reached.wait()
        registry.remove(other)
        gate.opened.set()
        assert await under_way == "done"
        assert [run.status for run in await memory.runs.list() if run.id == waiting] == ["queued"]
        assert caplog.text.count("'w-twin' is ambiguous") == 1
        await first.close()
        assert (await memory.runs.wait(waiting)).text == "2"
        second.cycle = second
        del second
        third = named("w-twin", memory, "3")
        assert await answered(memory, third.name) == "3"
        await eventually(lambda: worker._lease.endswith(" w-twin"))
        while [each["agents"] for each in await _workers(store)] != [["w-twin"]]:
            await asyncio.sleep(0.01)


async def test_other_runtimes_are_not_mixed_in(memory, quick, caplog):
    ours, theirs = named("w-both", memory, "ours"), named("w-both", Runtime("memory://"), "theirs")
    with pytest.raises(InvalidInput, match="different runtimes"):
        Worker(Registry([ours, theirs]))
    with pytest.raises(InvalidInput, match="same runtime"):
        Worker([theirs], runtime=memory)
    async with Worker(Registry([ours, theirs]), runtime=memory):
        assert await answered(memory, "w-both") == "ours"
    assert caplog.text.count("'w-both' is not served here") == 1


async def test_work_queues_come_and_go_with_their_agents(nats_url, tmp_path, quick, monkeypatch):
    own, name = Registry(), mint("work")
    runtime = Runtime(f"sqlite:///{tmp_path}/events.db", nats_url, nats_stream=name, nats_prefix=name)
    async with runtime, Worker(own, runtime=runtime) as worker:
        monkeypatch.setattr(worker, "_sweep", lambda *_: asyncio.sleep(0))
        await runtime.drain()
        own.add(agent := named("w-late", runtime))
        await eventually(lambda: worker._queues and worker._queues["w-late"][0].connected)
        assert await answered(runtime, "w-late") == "done"
        await agent.close()
        await eventually(lambda: not worker._listeners)


async def test_a_service_follows_the_registry(memory, quick):
    service = Service(registry, runtime=memory, token=SECRET)
    headers = {"Authorization": f"Bearer {SECRET}"}
    async with (
        service,
        listening(service.app) as url,
        httpx.AsyncClient(base_url=f"{url}/v1", headers=headers, trust_env=False, timeout=30) as http,
    ):

        def run(name, status):
            return answer(http.post("/runs?wait=30", json={"agent": name, "input": "x"}), status)

        await run("s-desk", 404)
        vault, twins = named("s-vault", memory), [named("s-twin", memory) for _ in range(2)]
        desk = named("s-desk", memory, tools=[vault.as_tool()])
        assert [each["name"] for each in (await answer(http.get("/agents")))["items"]] == ["s-desk"]
        assert (await run("s-desk", 202))["text"] == "done"
        await run("s-vault", 404)
        assert "ambiguous" in (await run(twins[0].name, 409))["detail"]
        await desk.close()
        await run("s-desk", 404)


async def test_the_manual_example():
    assert (await run_examples("docs/registry.md", None, None))["support"].closed
