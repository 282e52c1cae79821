"""Child runs, handoff, teams and workflows over HTTP."""

import pytest

from annalis import Agent, Handoff, HitlInterrupt, SignalRequired
from annalis.workflows import AgentStep, FunctionStep, SignalStep, SleepStep, Workflow
from tests.http.serving import answer, frames, serving, streamed
from tests.stage import Model, call, recording
from tests.trees.cast import chain


async def started(served, agent, wait=30, **body):
    return await answer(served.http.post(f"/runs?wait={wait}", json={"agent": agent, "input": "x", **body}), 202)


async def test_only_an_approver_signals_and_a_workflows_state_is_not_public(runtime):
    inner = Workflow("inner", [SignalStep("paid"), FunctionStep("end", lambda state: {"output": state["paid_output"]})])
    flow = Workflow("w", [AgentStep("bill", inner)], initial_state={"key": "SECRET"}, runtime=runtime)
    async with serving(runtime, flow) as served:
        http, ann, desk = served.http, served.headers(["user"], user_id="ann"), served.headers(["approver"])
        run = await started(served, "w", user_id="ann")
        assert (run["detail"], run["signals"]) == ("signal", ["paid"])
        (child,) = (await answer(http.get("/runs", params={"parent_run_id": run["id"]})))["items"]
        path, body = f"/runs/{child['id']}/signals?wait=30", {"name": "paid", "data": "in full"}
        await answer(http.post(path, json=body, headers=ann), 403)
        await answer(http.post(path, json={"name": ""}, headers=desk), 422)
        done = await answer(http.post(path, json=body, headers=desk), 202)
        assert (done["id"], done["status"], done["text"]) == (run["id"], "completed", None)
        await answer(http.post(path, json=body, headers=desk), 409)
        public, whole = [await answer(http.get(f"/runs/{run['id']}", headers=who)) for who in (ann, None)]
        assert (public["text"], public["structured_response"]) == ("in full", None)
        assert whole["structured_response"]["state"]["key"] == "SECRET"


async def test_a_run_that_no_worker_takes_is_resumed_after_its_signal(runtime):
    with pytest.raises(SignalRequired) as pause:
        await (flow := Workflow("w", [SignalStep("go")], runtime=runtime)).run()
    async with serving(runtime, flow) as served:
        path = f"/runs/{pause.value.run_id}"
        run = await answer(served.http.post(f"{path}/signals", json={"name": "go"}), 202)
        assert (run["status"], run["signals"]) == ("suspended", [])
        assert (await answer(served.http.post(f"{path}/resume?wait=30"), 202))["status"] == "completed"


async def test_a_wait_outlasts_a_short_sleep_and_reports_a_long_one(runtime):
    flows = [Workflow(name, [SleepStep("nap", length)], runtime=runtime) for name, length in (("a", 0.1), ("b", 3600))]
    async with serving(runtime, *flows) as served:
        assert (await started(served, "a"))["status"] == "completed"
        run = await started(served, "b", 0.05)
        while run["status"] != "suspended":
            run = await answer(served.http.get(f"/runs/{run['id']}?wait=0.05"))
        assert run["detail"] == "timer" and run["wakes_at"] > run["updated_at"]


async def test_a_run_names_the_agents_that_had_it(runtime):
    clerk = Agent(name="clerk", model=Model("Here."))
    desk = Agent(
        name="desk", model=Model(call("transfer_to_agent", agent="clerk")), handoff=Handoff([clerk]), runtime=runtime
    )
    async with serving(runtime, desk) as served:
        run = await started(served, "desk")
    assert (run["text"], run["handoff_chain"], run["final_agent"]) == ("Here.", ["desk", "clerk"], "clerk")


async def test_resuming_a_child_resumes_its_root(runtime):
    root = chain(runtime, [recording("pay", paid := [], requires_approval=True)])
    with pytest.raises(HitlInterrupt) as pause:
        await root.run("x")
    async with serving(runtime, root) as served:
        desk, (asked,) = served.headers(["approver"]), pause.value.requests
        await answer(served.http.post(f"/approvals/{asked.id}/approve", headers=desk))
        run = await answer(served.http.post(f"/runs/{asked.child_run_id}/resume?wait=30", headers=desk), 202)
    assert (run["id"], run["status"], len(paid)) == (asked.run_id, "completed", 1)


async def test_cancelling_a_child_fails_its_call(runtime):
    async with serving(runtime, chain(runtime, [recording("pay", paid := [], requires_approval=True)])) as served:
        run = await started(served, "a")
        child = await answer(served.http.post(f"/runs/{run['pending'][0]['child_run_id']}/cancel"))
        root = await answer(served.http.get(f"/runs/{run['id']}?wait=30"))
    assert (child["status"], root["status"], paid) == ("cancelled", "failed", [])
    assert f"{child['id']} was cancelled" in root["error"]


@pytest.mark.parametrize("types", ["run.*,tool.*", "run.completed,approval.requested"])
async def test_a_filtered_tree_is_the_same_live_and_from_every_cut(runtime, types):
    async with serving(runtime, chain(runtime, [recording("pay", [], requires_approval=True)])) as served:
        http, run, other = served.http, await started(served, "a"), await started(served, "a")
        wanted = {"run_id": run["id"], "types": types}
        async with http.stream("GET", "/events", params=wanted) as response:
            for each in (other, run):
                await answer(http.post(f"/approvals/{each['pending'][0]['id']}/approve"))
            live = []
            async for frame in frames(response):
                live.append(event := frame["data"])
                if (event["type"], event["run_id"]) == ("run.completed", run["id"]):
                    break
        assert len({event["run_id"] for event in live}) == 3
        assert {event["root_run_id"] for event in live} == {run["id"]}
        for cut, position in enumerate([0, *(event["position"] for event in live)]):
            assert live[:cut] + await streamed(http, {"Last-Event-ID": str(position)}, **wanted) == live
