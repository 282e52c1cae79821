import asyncio
import random
import re
import sqlite3
import threading
from contextlib import closing, suppress

import pytest

from annalis import (
    Agent,
    AgentError,
    AgentState,
    HitlInterrupt,
    InvalidInput,
    ModelCompletion,
    Projection,
    Runtime,
    SummarizingConversationManager,
    ToolContext,
    tool,
)
from annalis.kernel.events import SessionErased
from annalis.kernel.ids import Stream
from tests.audit.logs import CANARY, KEY, held, parrot, rows, talk
from tests.stage import USAGE, Crash, Gate, Model, call, events, fails, recording, said, sql, types


class Texts(Projection):
    name, columns, types = "texts", "text TEXT", ("shop.seen",)

    def apply(self, event):
        yield "INSERT INTO {table} VALUES (?)", [event.data["text"]]


class Calls(Projection):
    name, columns, types, content = "calls", "tool TEXT, output TEXT", ("tool.completed",), False

    def apply(self, event):
        yield "INSERT INTO {table} VALUES (?,?)", [event.data.tool, event.data.output]


def is_gone(store_url):
    return CANARY.encode() not in held(store_url)


def summarising(runtime):
    manager = SummarizingConversationManager(preserve_recent=2, max_messages=6, model=Model(f"They said {CANARY}."))
    return parrot(runtime, conversation_manager=manager)


async def test_erased_text_is_nowhere_and_the_chain_and_the_costs_remain(runtime, elsewhere, store_url):
    await talk(runtime, "s", CANARY, turns=5)
    await talk(runtime, "s", f"{CANARY} " * 40_000)
    await talk(runtime, "other", "innocent")
    await talk(runtime, fork := await runtime.sessions.fork("s"), "its own", turns=5)
    await summarising(runtime).run("its own", session_id=fork)
    await talk(runtime, grandchild := await runtime.sessions.fork(fork), "last")
    await runtime.rebuild()
    checkpoint, costs, other = await runtime.checkpoint(), await runtime.costs.query(), await said(runtime, "other")
    await elsewhere.sessions.messages(grandchild)

    done = await runtime.sessions.erase("s", actor="dpo")

    assert is_gone(store_url) and done.bytes_removed > 400_000
    assert [each.id for each in done.forks] == [fork, grandchild]
    assert await runtime.verify(checkpoint=checkpoint, derived=True)
    for reader in (runtime, elsewhere):
        assert await said(reader, "s") == [] and await said(reader, "other") == other
        assert [text for role, text in await said(reader, grandchild) if role == "user"] == ["its own"] * 6 + ["last"]
    await runtime.rebuild()
    assert (await runtime.costs.query()).total == costs.total > 0
    [*_, answer, _, erased] = await events(runtime, "s", types=["message.completed", "run.completed", "session.*"])
    assert (answer.erased, answer.data.text, erased.type, erased.actor) == (True, "", "session.erased", "dpo")

    for session in ("s", fork, grandchild):
        await talk(elsewhere, session, "afterwards", turns=5)
    await runtime.rebuild()
    assert is_gone(store_url) and await runtime.verify(derived=True) and len(await said(runtime, "s")) == 20


async def test_what_was_erased_cannot_be_reached_by_time_travel_a_fork_or_a_run_id(runtime):
    await talk(runtime, "s", CANARY, run_id="r1", user_id="ann")
    await runtime.sessions.erase("s")
    sessions = runtime.sessions
    for attempt in (
        sessions.at("s", 3),
        sessions.request("s"),
        sessions.fork("s", 3),
        talk(runtime, "s", "x", run_id="r1"),
    ):
        with fails("SESSION_ERASED"):
            await attempt
    with fails("SESSION_FORBIDDEN"):
        await talk(runtime, "s", "x", user_id="bob")


async def test_erasing_again_adds_nothing_and_spares_later_forks(runtime):
    await talk(runtime, "s", CANARY)
    await talk(runtime, early := await runtime.sessions.fork("s"), "early")
    await runtime.sessions.erase("s")
    before = await events(runtime)
    assert (await runtime.sessions.erase("s")).events == 0 and await events(runtime) == before

    await talk(runtime, "s", "second life")
    late = await runtime.sessions.fork("s")
    assert (await said(runtime, late))[0] == ("user", "second life")
    assert [each.id for each in (await runtime.sessions.erase("s")).forks] == [late]
    assert (await types(runtime, early)).count("session.erased") == 1


async def test_erasing_a_fork_leaves_its_parent(runtime, store_url):
    await talk(runtime, "s", "kept")
    await talk(runtime, fork := await runtime.sessions.fork("s"), CANARY)
    await runtime.sessions.erase(fork)
    assert is_gone(store_url) and await said(runtime, fork) == [] and len(await said(runtime, "s")) == 4


async def test_erasing_a_user_keeps_to_that_user_and_tenant(runtime, store_url):
    for session in "ab":
        await talk(runtime, session, CANARY, user_id="ann")
    await talk(runtime, await runtime.sessions.fork("a"), CANARY)
    await talk(runtime, "c", "bob's", user_id="bob")
    await talk(runtime, "a", "a namesake's", user_id="ann", tenant_id="other")

    assert len((await runtime.sessions.erase(user_id="ann")).sessions) == 3
    assert is_gone(store_url) and await said(runtime, "c") and await runtime.sessions.messages("a", tenant_id="other")
    for arguments in ({}, {"session_id": "a", "user_id": "ann"}):
        with pytest.raises(InvalidInput):
            await runtime.sessions.erase(**arguments)
    with fails("NOT_FOUND"):
        await runtime.sessions.erase("nobody")


async def test_a_live_run_is_cancelled_without_waiting_and_its_late_words_are_dropped(runtime, elsewhere, store_url):
    entered, go_on, refusals, loop = threading.Event(), threading.Event(), [], asyncio.get_running_loop()

    @tool
    def pay(ctx: ToolContext) -> str:
        entered.set()
        go_on.wait(30)
        ctx.state.set("card", CANARY)
        ctx.emit("shop.paid", {"card": CANARY})
        try:
            asyncio.run(runtime.sessions.append(ctx.session_id, [{"role": "user", "content": CANARY}]))
        except AgentError as error:
            refusals.append(error.code)
        return CANARY

    agent = Agent(model=Model(call("pay"), "done"), tools=[pay], runtime=runtime)
    run = asyncio.create_task(agent.run(CANARY))
    await loop.run_in_executor(None, entered.wait)

    await elsewhere.sessions.erase(agent.session_id)
    assert is_gone(store_url)
    with fails("ABORTED", "erasure"):
        await run
    agent.options.model.steps = ["hello"]
    await agent.run("a new start")
    go_on.set()
    async for late in runtime.events(types="tool.returned", follow=True):
        assert late.data.output is None
        break
    await agent.run("and more")
    assert is_gone(store_url) and refusals == ["SESSION_ERASED"] and agent.state.get() == {}
    assert [run.status for run in await runtime.runs.list()] == ["completed", "completed", "cancelled"]


async def test_a_reply_that_arrives_after_the_erasure_is_billed_and_not_kept(runtime, elsewhere, store_url):
    gate = Gate()

    async def stubborn(options):
        options.on_token(CANARY)
        with suppress(asyncio.CancelledError):
            await gate()
        options.on_token(CANARY)
        return ModelCompletion(text=CANARY * 2, usage=USAGE)

    run = asyncio.create_task(Agent(model=Model(stubborn), runtime=runtime).run("x", session_id="s"))
    await gate.reached.wait()
    await elsewhere.sessions.erase("s")
    with fails("ABORTED"):
        await run
    assert is_gone(store_url) and (await runtime.costs.usage()).output_tokens == 5 and await runtime.verify()


async def test_pending_approvals_and_queued_input_go_with_the_session(runtime, store_url):
    agent = Agent(model=Model(call("pay", n=1)), tools=[recording("pay", [], requires_approval=True)], runtime=runtime)
    for _ in range(2):
        with pytest.raises(HitlInterrupt) as pause:
            await agent.run(CANARY, session_id="s")
    await runtime.runs.submit("agent", CANARY, session_id="s")

    await runtime.sessions.erase("s")
    assert is_gone(store_url) and {run.status for run in await runtime.runs.list()} == {"cancelled"}
    with fails("HITL_DECISION", "revoked"):
        await runtime.approvals.approve(pause.value.requests[0].id)


@pytest.mark.parametrize("key", [None, KEY])
async def test_an_erasure_that_is_cut_short_anywhere_is_readable_and_is_finished_by_the_next(
    store_url, key, monkeypatch
):
    monkeypatch.setattr("annalis.kernel.log.erasure._BATCH_ROWS", 12)
    async with Runtime(store_url, encryption_key=key) as runtime:
        store = (await runtime._parts()).store
        await talk(runtime, "s", f"{CANARY} " * 30_000, turns=2)
        await summarising(runtime).run("own", session_id=(fork := await runtime.sessions.fork("s")))
        rewrite, cuts = store.rewrite, 0

        async def once(*args, **options):
            await rewrite(*args, **options)
            raise Crash

        store.rewrite = once
        while True:
            with suppress(Crash):
                await runtime.sessions.erase("s")
                break
            cuts += 1
            async with Runtime(store_url, read_only=True, encryption_key=key) as reader:
                report = await reader.verify()
                assert report and (report.unfinished_erasures or cuts > 1)
                assert await said(reader, "s") == [] and CANARY not in str(await said(reader, fork))
                assert await events(reader)
        assert cuts > 4 and is_gone(store_url) and sql(store_url, "SELECT 1 FROM blobs WHERE length(data) > 500") == []
        assert (await runtime.verify()).unfinished_erasures == 0


async def test_projections_forget_also_when_the_eraser_lacks_their_code(store_url, runtime):
    async with Runtime(store_url, projections=[Texts, Calls]) as owner:
        await talk(owner, "s", CANARY)
        await talk(owner, "other", "innocent")
        assert len(await owner.projections.query(Texts, "SELECT * FROM {table}")) == 2
        calls = await owner.projections.query(Calls, "SELECT * FROM {table}")

        await runtime.sessions.erase("s")
        assert is_gone(store_url) and sql(store_url, "SELECT * FROM projection_calls") == calls == [("echo", None)] * 2
        assert await owner.projections.query(Texts, "SELECT * FROM {table}") == [("innocent",)]


async def test_a_projector_that_read_before_the_erasure_writes_nothing_after_it(store_url, runtime):
    async with Runtime(store_url, projections=[Texts]) as slow:
        await slow.projections.query(Texts, "SELECT 1")
        await (parts := await slow._parts()).projector.catch_up()
        transact, gate = parts.store.transact, Gate()

        async def delayed(statements):
            if CANARY in str(statements):
                await gate()
            await transact(statements)

        await talk(runtime, "s", CANARY, turns=5)
        parts.store.transact = delayed
        late = asyncio.gather(*map(parts.projector.current_table, ("texts", "snapshots")))
        await gate.reached.wait()
        await runtime.sessions.erase("s")
        gate.opened.set()
        await late
        assert is_gone(store_url)


async def test_a_damaged_session_can_be_erased(runtime, store_url):
    await talk(runtime, "s", CANARY)
    await runtime.rebuild()
    sql(store_url, "UPDATE stored_events SET state=? WHERE originator_version=1", CANARY.encode())
    async with Runtime(store_url) as fresh:
        await fresh.sessions.erase("s")
    assert is_gone(store_url) and (await runtime.verify()).broken.seq == 1


async def test_a_reader_that_pins_the_wal_is_named_and_the_next_call_finishes(
    runtime, store_path, store_url, monkeypatch
):
    monkeypatch.setattr("annalis.kernel.stores.sqlite.LOCK_WAIT_SECONDS", 0.1)
    await talk(runtime, "s", CANARY)
    with closing(sqlite3.connect(store_path, isolation_level=None)) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM stored_events").fetchone()
        with fails("STORE_UNAVAILABLE", "old version"):
            await runtime.sessions.erase("s")
    await runtime.sessions.erase("s")
    assert is_gone(store_url)


@pytest.mark.parametrize("seed", range(2))
async def test_no_page_of_a_busy_file_keeps_a_scrap(runtime, store_path, store_url, seed):
    """SQLite may leave old copies of rows in a page that it rearranges."""
    dice, living = random.Random(seed), [f"<{number:03}>" for number in range(30)]
    projector = (await runtime._parts()).projector

    async def converse(session):
        agent = parrot(
            runtime,
            system_prompt=session * dice.randrange(1200),
            billing_context={"a": "x" * dice.randrange(1, 250), "b": "y" * 250},
        )
        await agent.run(session * dice.choice([5, 20, 60, 200, 700]), session_id=session[1:-1])

    while living:
        await asyncio.gather(*map(converse, dice.sample(living, min(len(living), 15))))
        await projector.catch_up()
        for _ in range(2):
            session = living.pop(dice.randrange(len(living)))
            await converse(session)
            await runtime.sessions.erase(session[1:-1])
            assert session.encode() not in held(store_url)


async def test_rows_that_hold_content_never_change_pages(runtime, store_path, store_url):
    """Only that rules out a scrap: in a file of thousands of sessions, about one move in a thousand leaves one."""

    def places():
        raw = held(store_url)[: store_path.stat().st_size]
        return {(found[0], found.start() // 4096) for found in re.finditer(rb"<kept \d+>", raw)}

    parts = await runtime._parts()
    for turn in range(12):
        for session in ("kept", "a", "b"):
            await talk(runtime, session, f"<{session} {turn}>" * 9 * (turn % 4) ** 2 or "x", turns=2)
        await parts.projector.catch_up()
    await parts.store.settle()
    before = places()
    for session in "ab":
        await runtime.sessions.erase(session)
    assert places() == before and len(before) > 50


@pytest.mark.parametrize("trouble", ["damage", "key"])
async def test_an_unreadable_fork_with_an_open_run_holds_up_no_erasure(store_url, trouble):
    async with Runtime(store_url, encryption_key=KEY if trouble == "key" else None) as owner:
        await talk(owner, "s", CANARY)
        agent = Agent(model=Model(call("pay")), tools=[recording("pay", [], requires_approval=True)], runtime=owner)
        with pytest.raises(HitlInterrupt):
            await agent.run(CANARY, session_id=await owner.sessions.fork("s", new_id="f"))
    if trouble == "damage":
        sql(
            store_url,
            "UPDATE stored_events SET state=? WHERE originator_id='default.session.f' AND topic='step.started'",
            b"x",
        )
    async with Runtime(store_url) as eraser:
        assert [each.id for each in (await eraser.sessions.erase("s")).forks] == ["f"]
        assert await eraser.approvals.list_pending() == [] and (await eraser.runs.list("f"))[0].status == "cancelled"
        await eraser.sessions.erase("f")
    assert is_gone(store_url) and not [row for row in rows(store_url) if b'"salt"' in row[4]]


async def test_a_fork_that_compacts_before_it_hears_of_the_erasure_keeps_valid_requests(runtime):
    await talk(runtime, "s", CANARY, turns=5)
    await talk(runtime, fork := await runtime.sessions.fork("s"), "own")
    engine = (await runtime._parts()).engine
    await engine.journals.get(Stream.session("s", "default")).append(lambda draft: draft.add(None, SessionErased()))
    await summarising(runtime).run("meanwhile", session_id=fork)

    await runtime.sessions.erase("s")
    await (agent := parrot(runtime)).run("new", session_id=fork)
    assert [each.text for each in agent.options.model.requests[0] if each.role == "user"] == ["own", "meanwhile", "new"]


@pytest.mark.parametrize("way", ["branch", "snapshot after", "snapshot of a fork", "edit"])
async def test_an_agent_object_brings_no_erased_state_back(runtime, store_url, way):
    agent = parrot(runtime, state=AgentState())
    await agent.run(CANARY)
    original, snapshot = agent.session_id, None
    if way == "edit":
        await agent.edit_message(1, f"{CANARY} " * 30_000)
        await agent.run("x" * 300_000)
    elif way != "snapshot after":
        agent = await agent.branch()
        snapshot = agent.take_snapshot()

    await runtime.sessions.erase(original)
    if way.startswith("snapshot"):
        await agent.load_snapshot(snapshot or agent.take_snapshot())
    agent.options.model.steps = ["hello"]
    await agent.run("again")
    assert is_gone(store_url) and await runtime.verify()


async def test_erasing_a_fork_names_the_sessions_that_still_hold_its_start(runtime):
    await talk(runtime, "s", "x")
    await runtime.sessions.fork(await runtime.sessions.fork("s", new_id="f"), new_id="g")
    assert [each.id for each in (await runtime.sessions.erase("g")).ancestors] == ["f", "s"]


async def test_a_projections_fault_and_a_repeated_append_bring_nothing_back(store_url):
    class Numbers(Texts):
        def apply(self, event):
            int(event.data["text"])

    async with Runtime(store_url, projections=[Numbers]) as runtime:
        await talk(runtime, "s", CANARY)
        with fails("PROJECTION_FAILED", CANARY):
            await runtime.projections.query(Numbers, "SELECT 1")
        for _ in range(2):
            await runtime.sessions.append("s", [{"role": "user", "content": CANARY}], request_id="once")
            await runtime.sessions.erase("s")
        assert is_gone(store_url) and (await types(runtime, "s")).count("session.appended") == 1
