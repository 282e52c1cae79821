import asyncio
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from annalis import (
    Agent,
    ApprovalOptions,
    BudgetSuspended,
    HitlInterrupt,
    Limit,
    OutcomeUnknown,
    RunSuspended,
    Runtime,
    ToolContext,
    UserInputRequired,
    Worker,
    ask_user,
    tool,
)
from annalis import worker as worker_module
from annalis.kernel.ids import mint
from tests.stage import Gate, Model, call, crashing, events, fails, recording, said, types, until


def clerk(runtime, *steps, effects=None, **options):
    effects = [] if effects is None else effects
    options.setdefault("tools", [recording("pay", effects, requires_approval=True), recording("look", effects)])
    return Agent(name="clerk", model=Model(*steps), runtime=runtime, **options)


async def test_a_submitted_run_waits_for_a_worker_that_has_its_agent(runtime, elsewhere):
    @tool
    async def whoami(ctx: ToolContext):
        return [ctx.deps, ctx.state.get("seed")]

    options = {"tenant_id": "t", "user_id": "ann", "run_id": "r"}
    assert await asyncio.gather(*(runtime.runs.submit("clerk", "x", **options) for _ in range(3))) == ["r"] * 3
    other = await runtime.runs.submit("stranger", "x")
    agent = clerk(elsewhere, call("whoami"), "ok", tools=[whoami], deps=lambda *who: who, state={"seed": 1})
    async with Worker(agent):
        assert (await runtime.runs.wait("r", tenant_id="t")).tool_calls[0].output == [["t", "ann"], 1]
    assert (await runtime.runs.get(other)).status == "queued" and len(await runtime.runs.list(tenant_id="t")) == 1


async def test_two_workers_share_the_runs_within_their_bounds_and_keep_each_sessions_order(runtime, elsewhere):
    running, most = {runtime: 0, elsewhere: 0}, 0

    def agent_on(side):
        async def reply(options):
            nonlocal most
            running[side] += 1
            most = max(most, running[side])
            while most < 3:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.01)
            running[side] -= 1
            return "ok"

        return clerk(side, reply)

    ids = [await runtime.runs.submit("clerk", str(n), session_id=f"s{n % 10}") for n in range(30)]
    async with Worker(agent_on(runtime), concurrency=3), Worker(agent_on(elsewhere), concurrency=3):
        await asyncio.gather(*map(runtime.runs.wait, ids))
    assert most == 3 and len(await events(runtime, types="model.requested")) == 30
    assert [text for role, text in await said(runtime, "s7") if role == "user"] == ["7", "17", "27"]


async def test_it_goes_on_by_itself_after_an_approval_an_answer_a_reconcile_and_a_raised_limit(runtime, elsewhere):
    @tool
    async def wire():
        raise ConnectionResetError

    def reply(options):
        steps = [call("pay"), call("ask_user", question="Sure?"), call("wire"), "done"]
        return steps[sum(message.role == "assistant" for message in options.messages)]

    effects = []
    tools = [recording("pay", effects, requires_approval=True), wire]
    async with Worker(clerk(elsewhere, reply, tools=tools, middleware=[ask_user()])):
        run_id = await runtime.runs.submit("clerk", "x", session_id="s")
        with pytest.raises(HitlInterrupt) as pause:
            await runtime.runs.wait(run_id)
        await runtime.approvals.approve(pause.value.requests[0].id)
        with pytest.raises(UserInputRequired):
            await runtime.runs.wait(run_id)
        assert await runtime.runs.submit("clerk", "Yes.", session_id="s") == run_id
        with pytest.raises(OutcomeUnknown) as doubt:
            await runtime.runs.wait(run_id)
        await runtime.budgets.set(Limit(scope="run", tokens=1), on_exceeded="suspend")
        await runtime.runs.reconcile(doubt.value.calls[0].id, "done")
        with pytest.raises(BudgetSuspended):
            await runtime.runs.wait(run_id)
        await runtime.budgets.remove("run/tokens")
        assert ((await runtime.runs.wait(run_id)).text, len(effects)) == ("done", 1)


async def test_a_worker_notices_an_expiry(runtime):
    async with Worker(clerk(runtime, call("pay"), "ok", approval=ApprovalOptions(expires_after=0.2))):
        await runtime.runs.submit("clerk", "x")
        await until(runtime, "run.completed")


async def test_new_input_ends_a_crashed_run_unless_that_was_submitted(store_url, runtime):
    async with crashing(store_url, on="model.completed") as doomed:
        await clerk(doomed).run("direct", session_id="s", run_id="direct")
    first = await runtime.runs.submit("clerk", "first", session_id="s")
    async with crashing(store_url, on="model.completed") as doomed:
        await clerk(doomed).resume("s")
    await clerk(runtime).run("second", session_id="s")
    assert [(await runtime.runs.get(each)).status for each in ("direct", first)] == ["cancelled", "completed"]


async def test_a_worker_leaves_a_run_that_was_not_submitted(runtime):
    agent = clerk(runtime, call("pay"), "ok")
    with pytest.raises(HitlInterrupt) as pause:
        await agent.run("x", session_id="s")
    behind = await runtime.runs.submit("clerk", "y", session_id="s")
    await runtime.approvals.approve(pause.value.requests[0].id)
    async with Worker(agent):
        with pytest.raises(HitlInterrupt):
            await runtime.runs.wait(await runtime.runs.submit("clerk", "z"))
        assert await types(runtime, "s", types="tool.*") == []
        await agent.resume("s")
        with pytest.raises(HitlInterrupt) as second:
            await runtime.runs.wait(behind)
    assert second.value.run_id == behind


async def test_a_submitted_run_can_be_cancelled_or_be_late(runtime, elsewhere):
    gate = Gate()
    late = await runtime.runs.submit("clerk", "x", deadline=-1)
    async with Worker(clerk(elsewhere, gate)):
        run_id = await runtime.runs.submit("clerk", "x", session_id="s")
        await gate.reached.wait()
        with fails("SESSION_BUSY"):
            await runtime.runs.submit("clerk", "y", session_id="s", on_busy="reject")
        await runtime.runs.cancel(run_id)
        for each, code in ((run_id, "ABORTED"), (late, "TIMEOUT")):
            with fails(code):
                await runtime.runs.wait(each)


async def test_stopping_hands_a_run_over_once_its_call_has_ended(runtime, elsewhere):
    gate, effects = Gate("paid"), []
    options = {"tools": [gate.tool(), recording("look", effects)]}
    steps = ([call("slow"), call("look")], "ok")
    run_id = await runtime.runs.submit("clerk", "x")
    async with Worker(clerk(runtime, *steps, **options)) as first:
        await gate.reached.wait()
        first.stop()
        await asyncio.sleep(0.2)
        gate.opened.set()
    assert (effects, (await runtime.runs.get(run_id)).status) == ([], "queued")
    async with Worker(clerk(elsewhere, *steps, **options)):
        assert [made.output for made in (await runtime.runs.wait(run_id)).tool_calls] == ["paid", "look 0 ok"]


@pytest.mark.parametrize("how", ["grace", "close"])
async def test_a_request_that_is_cut_off_by_a_stop_is_made_again_elsewhere(runtime, elsewhere, how):
    async def ramble(options):
        options.on_token("Hel")
        await gate()

    gate, run_id = Gate(), await runtime.runs.submit("clerk", "x", session_id="s")
    async with Worker(clerk(elsewhere, ramble), grace_seconds=0):
        await gate.reached.wait()
        if how == "close":
            await elsewhere.close()
    async with Worker(clerk(runtime, "Hello")):
        await runtime.runs.wait(run_id)
    assert await said(runtime, "s") == [("user", "x"), ("assistant", "Hello")]


async def test_the_work_queue_wakes_a_worker_that_does_not_sweep(store_url, nats_url, monkeypatch):
    monkeypatch.setattr(worker_module, "_SWEEP_SECONDS", 600)
    names = {"nats_stream": (name := mint("work")), "nats_prefix": name}
    async with Runtime(store_url, nats_url, **names) as runtime, Worker(clerk(runtime)) as worker:
        while not (worker._queues and worker._queues["clerk"][0].connected):
            await asyncio.sleep(0.01)
        monkeypatch.setattr(worker, "_sweep", lambda *_: asyncio.sleep(0))
        await asyncio.sleep(0.1)
        async with Runtime(store_url, nats_url, **names) as client, asyncio.timeout(30):
            assert (await client.runs.wait(await client.runs.submit("clerk", "x"))).text == "done"


APP = """
import asyncio, os
from annalis import Agent, tool
from tests.stage import Model, call

@tool(idempotent=True)
async def work(kind: str):
    await asyncio.sleep(0.4 if kind == "poison" else 0.8)
    if kind == "poison":
        os.kill(os.getpid(), 9)
    print("worked", flush=True)

model = Model(lambda options: call("work", kind=options.messages[-1].text), "ok")
agent = Agent(name="clerk", model=model, tools=[work])
"""


@contextmanager
def worker_process(store_url, folder):
    (folder / "app.py").write_text(APP)
    command = [sys.executable, "-m", "annalis.services.cli", "worker", f"{folder}/app.py:agent", "--store", store_url]
    with subprocess.Popen(
        command, env=os.environ | {"ANNALIS_LEASE_SECONDS": "0.8"}, stdout=subprocess.PIPE
    ) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_sigterm_hands_over_and_exits_cleanly(runtime, store_url, tmp_path):
    run_id = await runtime.runs.submit("clerk", "fine")
    with worker_process(store_url, tmp_path) as process:
        await until(runtime, "tool.started")
        process.send_signal(signal.SIGTERM)
        assert (process.communicate()[0], process.returncode) == (b"worked\n", 0)
    assert (await types(runtime, run_id=run_id))[-3:] == ["tool.completed", "run.suspended", "run.ready"]


async def test_a_run_that_keeps_killing_its_worker_is_parked_and_its_neighbours_are_not(runtime, store_url, tmp_path):
    poison, *innocent = [await runtime.runs.submit("clerk", kind) for kind in ("poison", "fine", "fine")]
    for _ in range(3):
        with worker_process(store_url, tmp_path) as process:
            assert await asyncio.to_thread(process.wait, 60) == -9
    with worker_process(store_url, tmp_path):
        with pytest.raises(RunSuspended, match="died several times"):
            await runtime.runs.wait(poison)
        assert [(await runtime.runs.wait(each)).text for each in innocent] == ["ok", "ok"]
    assert (await runtime.runs.get(poison)).detail == "crash_loop"
    await runtime.runs.release(poison)
    mended = tool(lambda kind: "mended", name="work", idempotent=True)
    async with Worker(clerk(runtime, "unused", "ok", tools=[mended])):
        assert (await runtime.runs.wait(poison)).tool_calls[0].output == "mended"


async def test_closing_the_runtime_under_a_worker_starts_no_new_call(runtime, store_url):
    gate, closing = Gate("paid"), Runtime(store_url)
    for _ in range(6):
        await runtime.runs.submit("clerk", "x")
    async with Worker(clerk(closing, call("slow"), "ok", tools=[gate.tool()]), concurrency=2):
        await until(runtime, "tool.started", 2)
        await closing.close()
    assert len(await events(runtime, types="run.started")) == 2


@pytest.mark.parametrize("name", ["clerk", "stranger"])
async def test_input_that_was_parked_behind_a_submitted_run_is_named_and_left_to_its_caller(runtime, elsewhere, name):
    def reply(options):
        return call("pay") if options.messages[-1].text == "first" else "ok"

    async with Worker(clerk(elsewhere, reply)):
        first = await runtime.runs.submit("clerk", "first", session_id="s")
        await until(runtime, "run.suspended")
        with pytest.raises(HitlInterrupt) as pause:
            await (caller := Agent(name=name, model=Model("the caller's"), runtime=runtime)).run(
                "second", session_id="s"
            )
        third = await runtime.runs.submit("clerk", "third", session_id="s")
        await runtime.approvals.approve(pause.value.requests[0].id)
        await runtime.runs.wait(first)
        with pytest.raises(RunSuspended, match=f"of the agent '{name}'"):
            await runtime.runs.wait(third)
        assert (await caller.resume("s")).text == "the caller's"
        await runtime.runs.wait(third)
    assert [text for role, text in await said(runtime, "s") if role == "user"] == ["first", "second", "third"]


async def test_a_run_whose_deps_cannot_be_had_says_so_and_goes_on_later(runtime, monkeypatch):
    monkeypatch.setattr(worker_module, "_RETRY_SECONDS", 0)
    supply = []
    async with Worker(clerk(runtime, "ok", deps=lambda *_: supply[0])):
        run_id = await runtime.runs.submit("clerk", "x")
        with pytest.raises(RunSuspended, match="deps function raised"):
            await runtime.runs.wait(run_id)
        assert (await runtime.runs.get(run_id)).detail == "deps_failed"
        supply.append("pool")
        await runtime.runs.release(run_id)
        assert (await runtime.runs.wait(run_id)).text == "ok"


@pytest.mark.parametrize("reason", ["approval", "budget", "deps_failed"])
async def test_a_worker_ends_a_run_at_its_deadline_while_it_waits(runtime, monkeypatch, reason):
    monkeypatch.setattr(worker_module, "_RETRY_SECONDS", 0)
    options = {"deps": lambda *_: 1 / 0} if reason == "deps_failed" else {}
    if reason == "budget":
        await runtime.budgets.set(Limit(scope="run", tokens=1), on_exceeded="suspend")
    async with Worker(clerk(runtime, call("look"), call("pay"), "ok", **options)):
        run_id = await runtime.runs.submit("clerk", "x", deadline=2)
        await until(runtime, "run.failed")
        with fails("TIMEOUT"):
            await runtime.runs.wait(run_id)
    assert (await events(runtime, types="run.suspended"))[0].data.reason == reason
    assert await runtime.approvals.list_pending() == []
