"""Commands by request and reply."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager, suppress
from decimal import Decimal

import nats
import pytest

from annalis import (
    Agent,
    CostOptions,
    ErrorCode,
    HitlInterrupt,
    PriceRule,
    PricingCatalog,
    Runtime,
    SignalRequired,
    TokenUsage,
)
from annalis.bus import Bus
from annalis.remote import serve_commands
from annalis.workflows import SignalStep, Workflow
from tests.bus.consuming import on_both_databases
from tests.stage import Model, call, events, fails, recording, said
from tests.trees.cast import chain

PRICES = PricingCatalog([PriceRule(provider="acme", model="m", per_million={"input": "10", "output": "50"})])
HELLO = [{"role": "user", "content": "hello"}]


@asynccontextmanager
async def serving(runtime):
    task = asyncio.create_task(serve_commands(runtime, cost=CostOptions(catalog=PRICES)))
    await runtime.drain()
    await asyncio.sleep(0.03)
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


@pytest.fixture
async def served(store_url, runtime):
    """By two runtimes, so that copies of a request race."""
    async with Runtime(store_url, runtime.bus) as other, serving(runtime), serving(other):
        yield


async def paused(runtime, effects):
    pay = recording("pay", effects, requires_approval=True)
    agent = Agent(model=Model(call("pay", n=1), "ok"), tools=[pay], runtime=runtime)
    with pytest.raises(HitlInterrupt) as pause:
        await agent.run("x", session_id="s", tenant_id="t")
    return agent, pause.value.requests[0]


async def test_commands_are_off_unless_served(runtime, outsider):
    async with Bus(outsider.url, timeout=0.1) as bus:
        with fails(ErrorCode.BUS_UNAVAILABLE, "relay --commands"):
            await bus.append("s", HELLO)
    assert await events(runtime) == []


@on_both_databases
async def test_submit_and_cancel(runtime, bus, served):
    ids = await asyncio.gather(*(bus.submit("clerk", "hi", run_id="r", user_id="ann", tenant_id="t") for _ in range(4)))
    [run] = await runtime.runs.list(tenant_id="t")
    assert (set(ids), run.user_id) == ({run.id}, "ann")
    with fails(ErrorCode.NOT_FOUND):
        await bus.cancel(run.id, tenant_id="other")
    assert [await bus.cancel(run.id, reason="late", tenant_id="t") for _ in range(2)] == [True, False]
    [cancelled] = await events(runtime, types="run.cancelled", tenant_id="t")
    assert (cancelled.actor, cancelled.data.reason) == ("nats", "late")


async def test_approve_and_deny(runtime, bus, served):
    agent, request = await paused(runtime, effects := [])
    with fails(ErrorCode.NOT_FOUND):
        await bus.approve(request.id, tenant_id="other")
    await asyncio.gather(*(bus.approve(request.id, args={"n": 2}, actor="ann", tenant_id="t") for _ in range(4)))
    with fails(ErrorCode.HITL_DECISION, "approved by ann"):
        await bus.deny(request.id, tenant_id="t")
    await agent.resume("s", tenant_id="t")

    agent, request = await paused(runtime, effects)
    for _ in range(2):
        await bus.deny(request.id, "too much", tenant_id="t")
    await agent.resume("s", tenant_id="t")
    assert effects == [("pay", 2)]


@on_both_databases
async def test_an_append_happens_once_for_each_id_and_tenant(store_url, runtime, bus, served):
    await asyncio.gather(*(bus.append("s", HELLO, request_id="1") for _ in range(6)))
    async with Runtime(store_url, "") as later:
        await later.sessions.append("s", HELLO, request_id="1")
        assert await said(later, "s") == [("user", "hello")]
    for session, messages in (("another", HELLO), ("s", HELLO * 2)):
        with fails(ErrorCode.CONFLICT, "another request"):
            await bus.append(session, messages, request_id="1")
    await bus.append("s", HELLO, request_id="1", tenant_id="t")
    await bus.append("s", HELLO)

    assert [len(await runtime.sessions.messages("s", tenant_id=tenant)) for tenant in ("default", "t")] == [2, 1]
    assert [session.id for session in await runtime.sessions.list()] == ["s"]
    assert await runtime.verify()


@on_both_databases
@pytest.mark.parametrize("session_id", [None, "s"])
async def test_usage_is_priced_and_charged_once(runtime, bus, served, session_id):
    def report(tokens=1000):
        return bus.report_usage("acme:m", TokenUsage(input_tokens=tokens), session_id=session_id, request_id="1")

    [charge_id] = set(await asyncio.gather(*(report() for _ in range(6))))
    await bus.append("s", HELLO)
    assert await report() == charge_id
    with fails(ErrorCode.CONFLICT):
        await report(5)

    costs = await runtime.costs.query(session_id=session_id)
    assert (costs.total, [charge.charge_id for charge in costs.charges]) == (Decimal("0.01"), [charge_id])
    await bus.report_usage("acme:ocr", units={"page": 3})
    assert (await runtime.costs.query()).total is None


async def test_bad_requests_get_an_error_and_store_nothing(runtime, bus, served):
    append = {"request_id": "1", "session_id": "s", "messages": HELLO}
    bad = [
        ("t.command.append", b"\xff"),
        ("t.command.append", b"[" * 1000),
        ("t.command.append", append | {"tenant_id": "other"}),
        ("t.command.append", append | {"request_id": ""}),
        ("t.command.append", append | {"messages": [{"role": "tool", "content": "unasked"}]}),
        ("@all.command.append", append),
        ("%74.command.append", append),
        ("t.command.usage", {"request_id": "1", "model": "m", "usage": {"input_tokens": -1}}),
        ("t.command.submit", {"agent": "clerk", "input": "no run_id"}),
        ("t.events", {"after": 10**30}),
        ("@all.session", {"session_id": "s"}),
    ]
    async with await nats.connect(bus.address.url) as client:
        for subject, body in bad:
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            reply = await client.request(f"{bus.address.prefix}-rpc.{subject}", data, timeout=5)
            assert (
                json.loads(reply.data)["error"]["code"] == reply.headers["Nats-Service-Error-Code"] == "INVALID_INPUT"
            )
    with fails(ErrorCode.VALUE_TOO_LARGE):
        await bus.append("s", [{"role": "user", "content": "x" * 2**20}])
    assert await (await runtime._parts()).store.last_position() == 0


async def test_commands_go_on_after_the_server_restarts(store_url, nats_server):
    async with Runtime(store_url, nats_server.url) as runtime, serving(runtime), Bus(nats_server.url) as bus:
        await bus.append("s", HELLO)
        await asyncio.to_thread(nats_server.start)
        await bus.append("s", HELLO)
        assert len(await said(runtime, "s")) == 2


async def test_a_runtime_of_another_log_takes_no_commands(runtime):
    await runtime.emit("note", session_id="s")
    await runtime.drain()
    async with Runtime("memory://", runtime.bus) as other:
        with fails(ErrorCode.BUS_DIVERGED):
            await serve_commands(other)


async def test_a_signal_reaches_a_workflow_once(runtime, bus, served):
    flow = Workflow("w", [SignalStep("go")], runtime=runtime)
    with pytest.raises(SignalRequired) as pause:
        await flow.run(session_id="s", tenant_id="t")
    with fails(ErrorCode.NOT_FOUND):
        await bus.signal(pause.value.run_id, "go")
    await bus.signal(pause.value.run_id, "go", {"n": 1}, request_id="q", tenant_id="t")
    assert (await flow.resume("s", tenant_id="t")).state["go_output"] == {"n": 1}
    await bus.signal(pause.value.run_id, "go", {"n": 1}, request_id="q", tenant_id="t")
    with fails(ErrorCode.CONFLICT, "has ended"):
        await bus.signal(pause.value.run_id, "go", {"n": 1}, tenant_id="t")
    assert [event.actor for event in await events(runtime, types="run.signalled", tenant_id="t")] == ["nats"]


async def test_a_reader_follows_one_tree_or_one_branch(runtime, bus):
    root = chain(runtime, [recording("pay", [])])
    first = await root.run("x")
    await root.run(f"An input that names {first.run_id}")
    (middle,) = await runtime.runs.list(parent_run_id=first.run_id)
    for run_id, runs in ((first.run_id, 3), (middle.id, 2)):
        stored = await events(runtime, run_id=run_id)
        async with aclosing(bus.events(run_id=run_id)) as heard:
            assert [(await anext(heard)).id for _ in stored] == [event.id for event in stored]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(heard), 0.1)
        assert len({event.run_id for event in stored}) == runs
