"""Long-running tools."""

import asyncio
import json
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from annalis import Agent, InvalidInput, OutcomeUnknown, RunSuspended, Runtime, ToolResult, define_async_tool
from annalis.kernel.messages import MediaBlock
from annalis.middleware.cache import tool_cache
from annalis.middleware.pii import pii_redact
from annalis.services.transcript import transcript
from annalis.testing import check_replay
from tests.http.serving import answer, serving
from tests.stage import Gate, Model, call, crashing, events, fails, python, recording, types, until
from tests.test_docs import ROOT, run_examples

on_sqlite = pytest.mark.usefixtures("store_path")


class Work(BaseModel):
    n: int = 0


def job_tool(execute=lambda _, ctx: ctx.defer(), name="work", **options):
    return define_async_tool(name=name, description="Work.", schema=Work, execute=execute, **options)


def obey(options):
    name, args = json.loads(options.messages[-1].text)
    return call(name, **args)


def agent_of(runtime, *tools, **options):
    """It makes the call that its input spells, and answers with the result."""
    model = Model(obey, lambda options: options.messages[-1].text)
    return Agent(model=model, tools=list(tools or [job_tool()]), runtime=runtime, **options)


async def ask(agent, name, session="s", **args):
    return (await agent.run(json.dumps([name, args]), session_id=session)).text


async def begin(agent, session="s", **args):
    told = json.loads(await ask(agent, "work", session, **args))
    assert told["status"] == "pending"
    return told["handle"]


async def poll(agent, handle, wait=0, session="s"):
    return json.loads(await ask(agent, "check_job", session, handle=handle, wait_seconds=wait))


async def dump(runtime):
    return "".join(event.model_dump_json() for event in await events(runtime))


async def test_slow_work_goes_on_beside_the_run_and_is_read_in_a_later_turn(runtime, elsewhere):
    gate = Gate({"rows": 3})
    agent = agent_of(runtime, job_tool(gate))
    handle = await begin(agent)
    await gate.reached.wait()
    assert await poll(agent, handle, 0.01) == {"handle": handle, "status": "pending"}
    waiting = asyncio.create_task(poll(agent_of(elsewhere), handle, 60))
    await until(runtime, "tool.started", 3)
    gate.opened.set()
    assert await waiting == {"handle": handle, "status": "done", "result": {"rows": 3}}
    assert await types(runtime, types="job.*") == ["job.started", "job.completed"]
    assert await runtime.verify(derived=True)
    assert await check_replay(agent, "s")
    assert any(
        f'work ({handle}) done: {{"rows"' in line.text for line in [x async for x in transcript(runtime.events("s"))]
    )


def test_async_work_outlives_run_sync_and_polls_are_not_cached():
    go, runtime = threading.Event(), Runtime("memory://")

    async def execute(*_):
        return await asyncio.to_thread(go.wait, 30)

    agent = agent_of(runtime, job_tool(execute), middleware=[tool_cache()])
    handle = json.loads(agent.run_sync('["work", {}]', session_id="s").text)["handle"]
    assert asyncio.run(poll(agent, handle))["status"] == "pending"
    go.set()
    asyncio.run(runtime.jobs.wait(handle))
    assert asyncio.run(poll(agent, handle))["result"] is True
    asyncio.run(runtime.close())


def test_a_thread_outlives_the_loop_of_its_run():
    go, runtime = threading.Event(), Runtime("memory://")
    agent = agent_of(runtime, job_tool(lambda *_: go.wait(30)))
    handle = asyncio.run(begin(agent))
    go.set()
    assert asyncio.run(poll(agent, handle, 30))["result"] is True
    asyncio.run(runtime.close())


async def test_the_first_result_wins_even_before_the_tool_has_returned(runtime, elsewhere):
    async def execute(_, ctx):
        await elsewhere.jobs.complete(ctx.handle, Work(n=1), actor="bo")
        return "too late"

    agent = agent_of(runtime, job_tool(execute))
    handle = await begin(agent)
    assert (await poll(agent, handle, 30))["result"] == {"n": 1}
    await runtime.jobs.complete(handle, {"n": 1})
    for other in (runtime.jobs.complete(handle, {"n": 2}), runtime.jobs.fail(handle, "no")):
        with fails("CONFLICT", "done, by bo"):
            await other
    assert await types(runtime, types="job.*") == ["job.started", "job.completed"]


async def test_of_racing_results_one_is_kept(runtime, elsewhere):
    handle = await begin(agent_of(runtime))
    racers = [each.jobs.complete(handle, n) for n, each in enumerate([runtime, elsewhere] * 4)]
    outcomes = await asyncio.gather(*racers, return_exceptions=True)
    assert [event.data.result for event in await events(runtime, types="job.completed")] == [outcomes.index(None)]
    assert [outcome.code for outcome in outcomes if outcome] == ["CONFLICT"] * 7


async def test_a_killed_process_leaves_its_work_unknown_and_its_deferred_job_pending(runtime, store_url):
    source = """
        import asyncio
        from annalis import Runtime
        from tests.trees.test_jobs import agent_of, begin, job_tool, until

        async def main():
            runtime = Runtime(sys.argv[1], lease_seconds=0.5)
            agent = agent_of(runtime, job_tool(lambda args, ctx: ctx.defer() if args.n else asyncio.sleep(600)))
            handles = await begin(agent), await begin(agent, n=1)
            await until(runtime, "job.deferred")
            print(*handles, flush=True)
            await asyncio.sleep(600)

        asyncio.run(main())
    """
    with python(source, store_url) as process:
        try:
            lost, deferred = process.stdout.readline().split()
        finally:
            process.kill()
    ran = []
    agent = agent_of(runtime, job_tool(lambda *_: ran.append(1)))
    told = await poll(agent, lost, 30)
    assert told["status"] == "unknown" and "Do not start it again" in told["error"]
    assert (await events(runtime, types="job.uncertain"))[0].data.reason == "stopped"
    assert [job.id for job in await runtime.jobs.list("s", status="pending")] == [deferred]
    assert f"Not started: job {lost}" in await ask(agent, "work") and not ran
    await runtime.jobs.fail(lost, "It never began.")
    assert (await poll(agent, lost))["error"] == "It never began."
    assert (await poll(agent, await begin(agent), 30))["status"] == "done" and ran == [1]


@pytest.mark.parametrize("idempotent", [False, True])
@on_sqlite
async def test_a_starting_call_that_is_repeated_finds_its_job_again(runtime, store_url, idempotent):
    seen = []

    async def execute(_, ctx):
        seen.append(ctx.handle)
        return ctx.defer()

    class Dying:
        async def after_tool(self, *_):
            await until(runtime, "job.deferred")

    work = job_tool(execute, idempotent=idempotent)
    async with crashing(store_url, on="tool.completed") as doomed:
        await begin(agent_of(doomed, work, middleware=[Dying()]))
    agent = agent_of(runtime, work)
    if not idempotent:
        with pytest.raises(OutcomeUnknown):
            await agent.resume("s")
        await runtime.runs.reconcile((await runtime.runs.list_uncertain())[0].id, "retry")
    assert [json.loads((await agent.resume("s")).text)["handle"]] == seen


@on_sqlite
async def test_closing_the_runtime_stops_the_work_and_leaves_it_unknown(runtime, elsewhere):
    gate, stopped = Gate(), asyncio.Event()

    async def execute(*_):
        try:
            await gate()
        finally:
            stopped.set()

    handle = await begin(agent_of(elsewhere, job_tool(execute, effect="read")))
    await gate.reached.wait()
    await elsewhere.close()
    await stopped.wait()
    assert "safe to start again" in (await poll(agent_of(runtime), handle, 30))["error"]


@pytest.mark.parametrize("execute", [lambda *_: asyncio.sleep(600), lambda _, ctx: ctx.defer()])
@on_sqlite
async def test_a_job_that_times_out_is_unknown_and_can_be_settled(runtime, execute):
    agent = agent_of(runtime, job_tool(execute, timeout=0.05))
    handle = await begin(agent)
    assert "timed out" in (await poll(agent, handle, 30))["error"]
    await runtime.jobs.complete(handle, "after all")
    assert (await poll(agent, handle))["result"] == "after all"
    assert len(await events(runtime, types="job.uncertain")) == 1


@on_sqlite
async def test_a_thread_that_returns_after_its_timeout_settles_the_doubt(runtime):
    go = threading.Event()
    await begin(agent_of(runtime, job_tool(lambda *_: go.wait(30), timeout=0.05)))
    await until(runtime, "job.uncertain")
    go.set()
    assert (await until(runtime, "job.completed")).data.result is True


@pytest.mark.parametrize(
    ("outcome", "status", "words"),
    [
        (ValueError("no film"), "failed", "no film"),
        (ConnectionResetError("cut"), "unknown", "cut"),
        (object(), "failed", "do not repeat it"),
        ("x" * 9_000_000, "failed", "the limit is 8 MiB"),
    ],
    ids=["error", "lost", "unstorable", "large"],
)
@on_sqlite
async def test_what_goes_wrong_in_a_job_is_told_and_fails_no_run(runtime, outcome, status, words):
    async def execute(*_):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    agent = agent_of(runtime, job_tool(execute))
    told = await poll(agent, await begin(agent), 30)
    assert told["status"] == status and words in told["error"]


@on_sqlite
async def test_to_result_can_give_media_and_an_artifact(runtime):
    image = MediaBlock(type="image", media_type="image/png", data=b"png")
    agent = agent_of(runtime, job_tool(lambda *_: object(), to_result=lambda _: ToolResult([image], "for code")))
    await ask(agent, "check_job", handle=await begin(agent), wait_seconds=30)
    read = (await events(runtime, types="tool.completed"))[-1].data
    assert (read.content[1], read.artifact) == (image, "for code")


@on_sqlite
async def test_results_are_redacted(store_url, elsewhere):
    async with Runtime(store_url, redact=lambda text: text.replace("hush", "***")) as runtime:
        work = job_tool(lambda args, ctx: ctx.defer() if args.n else SimpleResult(text="hush ann@example.com"))
        agent = agent_of(runtime, work, middleware=[pii_redact("email", apply_to_tool_results=True)])
        own, near, far = [await begin(agent, n=n) for n in range(3)]
        await runtime.jobs.fail(near, "hush ann@example.com")
        assert (await poll(agent, own, 30))["result"]["text"].startswith("***")
        assert "hush" not in (log := await dump(runtime)) and "ann@" not in log
        await elsewhere.jobs.complete(far, "hush ann@example.com")
        assert (told := (await poll(agent, far))["result"]).startswith("***") and "ann@" not in told


async def test_a_namesake_does_not_take_a_job_s_redactors_away(runtime):
    guarded = await begin(agent_of(runtime, middleware=[pii_redact("email", apply_to_tool_results=True)]))
    plain = await begin(agent_of(runtime), "t")
    await runtime.jobs.complete(guarded, "ann@example.com")
    await runtime.jobs.complete(plain, "bob@example.com")
    assert "ann@" not in (log := await dump(runtime)) and "bob@" in log


async def test_no_sub_agent_repeats_a_job_that_another_left_unknown(runtime):
    child = Agent(
        name="b", model=Model(call("work", n=1), lambda asked: asked.messages[-1].text), tools=[job_tool(timeout=0.01)]
    )
    parent = agent_of(runtime, child.as_tool())
    handle = json.loads(await ask(parent, "b", input="x"))["handle"]
    assert (await runtime.jobs.wait(handle)).status == "unknown"
    assert f"job {handle} has the same arguments" in await ask(parent, "b", input="x")
    assert "pending" in await ask(parent, "b", "another", input="x")


class SimpleResult(BaseModel):
    text: str


async def test_no_late_result_outlives_an_erasure(runtime, elsewhere):
    gate = Gate("SECRET")
    agent = agent_of(runtime, job_tool(gate))
    handle = await begin(agent)
    await gate.reached.wait()
    await elsewhere.sessions.erase("s")
    gate.opened.set()
    owners = (await runtime._parts()).engine.owners
    while not await owners.dead([(await events(runtime, types="job.started"))[0].data.owner]):
        await asyncio.sleep(0.01)
    with fails("SESSION_ERASED"):
        await elsewhere.jobs.complete(handle, "SECRET")
    assert (await poll(agent, handle))["status"] == "not_found" and "SECRET" not in await dump(runtime)


@on_sqlite
async def test_a_job_belongs_to_its_session_and_tenant(runtime):
    agent = agent_of(runtime)
    handle = await begin(agent)
    fork = await runtime.sessions.fork("s")
    for session, asked in ((fork, handle), ("other", handle), ("s", "\x00")):
        assert (await poll(agent, asked, 60, session))["status"] == "not_found"
    with fails("NOT_FOUND"):
        await runtime.jobs.complete(handle, 1, tenant_id="acme")
    assert await runtime.jobs.list(fork) == []


async def test_prune_waits_for_a_job_even_of_a_sub_agent(runtime):
    child = agent_of(runtime, name="child")
    await ask(agent_of(runtime, child.as_tool()), "child", input=json.dumps(["work", {}]))
    await until(runtime, "job.deferred")
    assert (await runtime.sessions.prune(1e-6)).kept
    await runtime.jobs.complete((await runtime.jobs.list("s"))[0].id)
    assert not (await runtime.sessions.prune(1e-6)).kept
    assert [job.status for job in await runtime.jobs.list()] == ["erased"]


@on_sqlite
async def test_no_job_starts_before_its_approval(runtime):
    agent = agent_of(runtime, job_tool(requires_approval=True))
    with pytest.raises(RunSuspended):
        await begin(agent)
    assert await runtime.jobs.list() == []
    await runtime.approvals.approve((await runtime.approvals.list_pending())[0].id)
    assert json.loads((await agent.resume("s")).text)["handle"] == (await runtime.jobs.list())[0].id


@on_sqlite
async def test_the_polling_tool_comes_once_and_bad_input_is_refused(runtime):
    assert list(agent_of(runtime, job_tool(), job_tool(name="b"))._blueprint.plan.tools) == ["work", "b", "check_job"]
    with pytest.raises(InvalidInput, match="another tool has that name"):
        agent_of(runtime, job_tool(), recording("check_job", []))
    with pytest.raises(InvalidInput, match="timeout"):
        job_tool(timeout=float("inf"))
    handle = await begin(agent_of(runtime))
    with fails("VALUE_TOO_LARGE"):
        await runtime.jobs.complete(handle, "x" * 9_000_000)
    assert (await runtime.jobs.wait(handle, timeout=0)).status == "pending"


@on_sqlite
async def test_jobs_are_listed_and_settled_over_http_and_by_command(runtime, store_url):
    agent = agent_of(runtime)
    first, second = await begin(agent), await begin(agent)
    async with serving(runtime) as served:
        carol = served.headers(["approver"], "default")
        page = await answer(served.http.get("/jobs?limit=1", headers=carol))
        rest = await answer(served.http.get(f"/jobs?cursor={page['next']}", headers=carol))
        assert [job["id"] for job in page["items"] + rest["items"]] == [second, first]
        await answer(served.http.post(f"/jobs/{first}/complete", json={"result": [1]}, headers=carol))
        await answer(served.http.post(f"/jobs/{first}/fail", headers=carol), 409)
    assert (await poll(agent, first))["result"] == [1]
    assert second in await output("-m", "annalis.services.cli", "jobs", "--status", "pending", "--store", store_url)


async def output(*args):
    command = [sys.executable, *args]
    return await asyncio.to_thread(subprocess.check_output, command, cwd=ROOT, text=True, timeout=60)


@on_sqlite
async def test_the_examples(runtime, monkeypatch):
    assert await output("-m", "examples.long_running_tool") == "done: tides.mp4\ndone: Fit for all ages\n"
    farm, model = SimpleNamespace(render=lambda title: asyncio.sleep(0, title)), Model(call("render", title="T"), "ok")
    await run_examples("docs/long-running-tools.md", model, monkeypatch, runtime=runtime, farm=farm)
    assert (await until(runtime, "job.completed")).data.result == "T"
