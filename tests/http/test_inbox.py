"""What waits for a person: who asked, what can be run again, and which runs need to be resumed."""

from contextlib import suppress
from datetime import datetime

from annalis import Agent, Budget, CostOptions, Limit, RunSuspended
from annalis.workflows import SignalStep, Workflow
from tests.http.serving import answer, serving
from tests.http.test_access import agent_of
from tests.stage import Model, call, events, until


async def paused(agent, session_id, **options):
    with suppress(RunSuspended):
        await agent.run("x", session_id=session_id, **options)


async def items(served, path, headers=None):
    return (await answer(served.http.get(path, headers=headers)))["items"]


async def test_a_waiting_call_says_whose_it_is_and_since_when(runtime):
    for name in ("refund", "pay"):
        await paused(agent_of(runtime, "desk", call(name, card="1")), name, user_id="ann")
    async with serving(runtime) as served:
        for box, kind in (("/approvals", "approval.requested"), ("/uncertain-calls", "tool.uncertain")):
            (waiting,) = await items(served, box, served.headers(["approver"]))
            assert (waiting["agent"], waiting["user_id"]) == ("desk", "ann")
            assert datetime.fromisoformat(waiting["since"]) == (await until(runtime, kind)).time


async def test_an_approver_finds_the_runs_that_wait_for_a_signal_or_to_be_resumed(runtime):
    budget = Budget(on_exceeded="suspend", limits=[Limit(scope="session", tokens=1)])
    held = Agent(name="held", model=Model(), cost=CostOptions(budget=budget), runtime=runtime)
    flow = Workflow("flow", [SignalStep("go")], runtime=runtime)
    here, away = (agent_of(runtime, name, call("refund", card="1"), "SECRET") for name in ("here", "away"))
    for agent in (held, held, flow, here, away):
        await paused(agent, agent.name, user_id="ann", tenant_id="acme")
    for approval in await runtime.approvals.list_pending(tenant_id="acme"):
        await runtime.approvals.approve(approval.id, tenant_id="acme")
    await paused(here, "undecided", tenant_id="acme")
    async with serving(runtime, held, flow, here) as served:
        desk = served.headers(["approver"], "acme")
        runs = {run["session_id"]: run for run in await items(served, "/waiting-runs", desk)}
        assert {name: (run["stalled"], run["resumable"], run["signals"]) for name, run in runs.items()} == {
            "held": (True, True, []),
            "flow": (False, False, ["go"]),
            "here": (True, True, []),
            "away": (True, False, []),
        }
        assert len(await items(served, "/waiting-runs")) == 4
        watched = await items(served, "/waiting-runs", served.headers(["auditor"], "acme"))
        assert [run["resumable"] for run in watched] == [False] * 4
        assert await items(served, "/waiting-runs", served.headers(["approver"], "acme", "bob")) == []
        assert len(await items(served, "/runs?status=suspended", desk)) == 5
        await answer(served.http.get("/runs?status=completed", headers=desk), 403)
        await answer(served.http.post(f"/runs/{runs['away']['id']}/resume", headers=desk), 409)
        done = await answer(served.http.post(f"/runs/{runs['here']['id']}/resume?wait=30", headers=desk), 202)
        assert (done["status"], done["resumable"], done["text"]) == ("completed", False, None)


async def test_a_call_that_cannot_run_again_refuses_a_retry(runtime):
    await paused(agent_of(runtime, "plain", call("pay", card="1")), "s")
    fork = await runtime.sessions.fork("s")
    async with serving(runtime) as served:
        (own,), (copy,) = [await items(served, f"/uncertain-calls?session_id={name}") for name in ("s", fork)]
        assert (own["can_retry"], copy["can_retry"]) == (True, False)
        await answer(served.http.post(f"/runs/{own['run_id']}/cancel"))
        before = await events(runtime)
        for each in (own, copy):
            retry = served.http.post(f"/uncertain-calls/{each['id']}/reconcile", json={"outcome": "retry"})
            assert "cannot run again" in (await answer(retry, 409))["detail"]
    assert await events(runtime) == before


async def test_a_forked_call_is_listed_once_and_can_be_settled_everywhere(runtime):
    for name in ("s", "other"):
        await paused(agent_of(runtime, "plain", call("pay", card="1")), name)
    forks = [await runtime.sessions.fork("s") for _ in range(2)]
    forks.append(await runtime.sessions.fork(forks[0]))
    async with serving(runtime) as served:
        calls = {each["session_id"]: each for each in await items(served, "/uncertain-calls")}
        assert {name: set(each["forks"]) for name, each in calls.items()} == {"s": set(forks), "other": set()}
        await answer(served.http.post(f"/uncertain-calls/{calls['s']['id']}/reconcile", json={"outcome": "done"}))
        (left,) = [each for each in await items(served, "/uncertain-calls") if each["session_id"] != "other"]
        assert {left["session_id"], *left["forks"]} == set(forks)
        await answer(served.http.post(f"/uncertain-calls/{left['id']}/reconcile?forks=true", json={"outcome": "done"}))
    assert [each.session_id for each in await runtime.runs.list_uncertain()] == ["other"]
