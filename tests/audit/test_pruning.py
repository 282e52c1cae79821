import asyncio
from datetime import timedelta

import pytest

from annalis import (
    ALL_TENANTS,
    Agent,
    HitlInterrupt,
    InvalidInput,
    OutcomeUnknown,
    Runtime,
    TokenUsage,
    ToolUncertain,
    tool,
)
from tests.audit.logs import CANARY, PRICES, held, rows, talk
from tests.stage import Model, call, python, recording, said

AT_ONCE = 1e-6


def ids(names):
    return sorted(name.id for name in names)


async def test_only_idle_sessions_go_and_a_dry_run_says_which(runtime, store_url):
    await talk(runtime, "old", f"{CANARY} " * 30_000)
    await talk(runtime, "old", CANARY, tenant_id="acme")
    await talk(runtime, "revived", "a")
    started = asyncio.get_running_loop().time()
    await talk(runtime, "revived", "b")
    await runtime.costs.correct(
        (await runtime.costs.query(session_id="old")).charges[0].charge_id,
        usage=TokenUsage(input_tokens=1),
        catalog=PRICES.catalog,
    )
    total, before = (await runtime.costs.query(tenant_id=ALL_TENANTS)).total, rows(store_url)

    def age():
        return asyncio.get_running_loop().time() - started

    assert (await runtime.sessions.prune(timedelta(days=1))).sessions == []
    async with Runtime(store_url, read_only=True) as auditor:
        plan = await auditor.sessions.prune(age(), dry_run=True, tenant_id=ALL_TENANTS)
    assert ids(plan.sessions) == ["old", "old"] and rows(store_url) == before

    done = await runtime.sessions.prune(age(), tenant_id=ALL_TENANTS)
    assert (done.sessions, done.events, done.bytes_removed) == (plan.sessions, plan.events, plan.bytes_removed)
    assert CANARY.encode() not in held(store_url) and len(await said(runtime, "revived")) == 8
    assert (await runtime.costs.query(tenant_id=ALL_TENANTS)).total == total and await runtime.verify(
        tenant_id=ALL_TENANTS
    )
    assert ids((await runtime.sessions.prune(AT_ONCE, tenant_id=ALL_TENANTS)).sessions) == ["revived"]
    for bad in (0, -1, "90d"):
        with pytest.raises(InvalidInput):
            await runtime.sessions.prune(bad)


async def test_open_runs_unknown_outcomes_and_what_they_inherit_stay(runtime):
    @tool
    async def wire() -> str:
        raise ToolUncertain

    for session in ("grandparent", "idle"):
        await talk(runtime, session, "x")
    await runtime.sessions.fork("grandparent", new_id="parent")
    await runtime.sessions.fork("parent", new_id="waiting")
    await runtime.sessions.fork("idle", new_id="idle fork")
    with pytest.raises(HitlInterrupt):
        gated = recording("pay", [], requires_approval=True)
        await Agent(model=Model(call("pay")), tools=[gated], runtime=runtime).run("x", session_id="waiting")
    with pytest.raises(OutcomeUnknown) as unknown:
        await Agent(model=Model(call("wire")), tools=[wire], runtime=runtime).run("x", session_id="unknown")
    await runtime.runs.cancel(unknown.value.run_id)
    await runtime.runs.submit("agent", "x", session_id="queued")

    done = await runtime.sessions.prune(AT_ONCE)
    assert ids(done.sessions) == ["idle", "idle fork"] and done.forks == []
    assert ids(done.kept) == ["grandparent", "parent", "queued", "unknown", "waiting"]
    assert len(await runtime.approvals.list_pending()) == 1 and len(await said(runtime, "waiting")) == 6


@pytest.mark.parametrize("forked", [False, True])
async def test_a_session_that_wakes_or_is_forked_during_the_prune_stays(runtime, elsewhere, forked):
    for session in "ab":
        await talk(runtime, session, "x")
    store = (await runtime._parts()).store

    async def overtaken(writes, append=store.append):
        store.append = append
        await talk(elsewhere, await elsewhere.sessions.fork("a", new_id="f") if forked else "a", "back again")
        await append(writes)

    store.append = overtaken
    done = await runtime.sessions.prune(AT_ONCE)
    assert (ids(done.sessions), ids(done.kept), len(await said(runtime, "f" if forked else "a"))) == (["b"], ["a"], 8)


async def test_another_process_appends_all_through_a_prune(runtime, store_url):
    big = [{"role": "user", "content": f"{CANARY} " * 20_000}]
    for number in range(120):
        await runtime.sessions.append(f"old{number}", big)
    writer = """
        import asyncio, select, annalis
        async def main():
            async with annalis.Runtime(sys.argv[1]) as runtime:
                count = 0
                while not select.select([sys.stdin], [], [], 0.01)[0]:
                    await runtime.sessions.append("live", [{"role": "user", "content": "x"}], tenant_id="other")
                    print(count := count + 1, flush=True)
        asyncio.run(main())
    """
    with python(writer, store_url, stdin=-1) as process:
        process.stdout.readline()
        done = await runtime.sessions.prune(AT_ONCE)
        counted = process.communicate("stop")[0]
    assert process.returncode == 0, counted
    assert len(await runtime.sessions.messages("live", tenant_id="other")) == int(counted.split()[-1]) > 3
    assert len(done.sessions) == 120 and done.bytes_returned < done.bytes_removed > 26_000_000
    assert CANARY.encode() not in held(store_url)
