import pytest

from annalis import (
    Agent,
    AgentError,
    AgentState,
    HitlInterrupt,
    InvalidInput,
    Middleware,
    Runtime,
    SessionManager,
    SlidingWindowConversationManager,
)
from tests.audit.logs import parrot, rows, talk
from tests.stage import Model, assert_valid, call, events, fails, recording, said, sql, types


async def test_a_fork_goes_on_from_its_parent_and_changes_nothing_there(runtime, elsewhere):
    await talk(runtime, "s", "one", user_id="ann")
    cut = (await events(runtime, "s"))[-1].seq
    await talk(runtime, "s", "two")
    before, spent = await events(runtime, "s"), (await runtime.costs.query()).total

    fork = await runtime.sessions.fork("s", at=cut)
    assert await types(runtime, fork) == ["session.forked"] and (await runtime.costs.query()).total == spent
    assert (await elsewhere.sessions.at(fork)).state == {"last": "one"}
    await talk(elsewhere, fork, "three")

    assert [text for role, text in await said(runtime, fork) if role == "user"] == ["one", "three"]
    assert await events(runtime, "s") == before
    [listed, _] = await runtime.sessions.list(user_id="ann")
    assert (listed.id, listed.forked_from, listed.forked_at) == (fork, "s", cut)
    with fails("SESSION_FORBIDDEN"):
        await talk(runtime, fork, "x", user_id="bob")


async def test_a_fork_copies_nothing(runtime, store_url):
    await talk(runtime, "s", "a rare phrase " + "x" * 300_000, turns=3)
    before = rows(store_url)
    fork = await runtime.sessions.fork("s")
    *same, _, (*_, state) = rows(store_url)
    assert (
        same == before
        and len(state) < 320
        and sql(store_url, "SELECT DISTINCT originator_id FROM blobs") == [(same[0][1],)]
    )
    assert await said(runtime, fork) == await said(runtime, "s")


async def test_every_cut_gives_a_valid_request_and_runs_nothing_again(runtime):
    effects = []
    tools = [recording("look", effects, effect="read"), recording("pay", effects, requires_approval=True)]
    agent = Agent(model=Model([call("look"), call("pay"), call("look", n=2)], "done"), tools=tools, runtime=runtime)
    with pytest.raises(HitlInterrupt) as pause:
        await agent.run("go", session_id="s")
    await runtime.approvals.approve(pause.value.requests[0].id)
    await agent.resume("s")
    ran, results = effects[:], set()

    for event in await events(runtime, "s"):
        fork = await runtime.sessions.fork("s", at=event.seq)
        assert_valid(messages := await runtime.sessions.messages(fork))
        results |= {each.text.partition(":")[0] for each in messages if each.tool_name == "pay"}
        assert await runtime.approvals.list_pending() == []
        with fails("NOT_FOUND", "no run to resume"):
            await agent.resume(fork)
        await Agent(model=Model("ok"), tools=tools, runtime=runtime).run("and now?", session_id=fork)
    assert effects == ran and results == {"Not started", "Outcome unknown", "pay 0 ok"}


async def test_a_fork_does_not_repeat_a_payment_that_was_under_way_until_it_is_reconciled(runtime):
    paid = []
    agent = Agent(model=Model([call("pay"), call("pay", n=2)], "done"), tools=[recording("pay", paid)], runtime=runtime)
    await agent.run("go", session_id="s")
    fork = await runtime.sessions.fork("s", at=(await events(runtime, "s", types="tool.started"))[0].seq)

    await agent.run("again", session_id=fork)
    assert paid[2:] == [("pay", 2)]
    [doubt] = await runtime.runs.list_uncertain()
    assert doubt.session_id == fork
    await runtime.runs.reconcile(doubt.id, "failed")
    await agent.run("again", session_id=fork)
    assert paid[3:] == [("pay", 0), ("pay", 2)] and await runtime.runs.list_uncertain() == []


async def test_forks_of_forks_go_deeper_than_the_stack_and_survive_snapshots(store_path):
    async with Runtime(f"sqlite:///{store_path}") as runtime:
        await talk(runtime, last := "s", "first")
        for _ in range(120):
            last = await runtime.sessions.fork(last)
        await talk(runtime, last, "last", turns=5)
        expected = await said(runtime, last)
    async with Runtime(f"sqlite:///{store_path}", read_only=True) as runtime:
        assert await said(runtime, last) == expected and expected[0] == ("user", "first")
        assert await runtime.verify(derived=True) and (await runtime.verify(last)).streams == 121


async def test_forks_that_cannot_be(runtime):
    await talk(runtime, "s", "one")
    for at in (0, -1, 999, "3", True):
        with pytest.raises(InvalidInput):
            await runtime.sessions.fork("s", at=at)
    with fails("NOT_FOUND"):
        await runtime.sessions.fork("s", tenant_id="other")
    await runtime.sessions.fork("s", new_id="f")
    for taken in ("s", "f"):
        with fails("CONFLICT", "already"):
            await runtime.sessions.fork("s", new_id=taken)


async def test_the_state_at_any_event(runtime):
    await talk(runtime, "s", "one")
    await talk(runtime, "s", "two")
    started = (await events(runtime, "s", types="tool.started"))[1]
    then = await runtime.sessions.at("s", started.seq)
    assert (then.seq, then.position, then.run_id) == (started.seq, started.position, started.run_id)
    assert then.state == {"last": "one"} and [each.role for each in then.messages[-2:]] == ["user", "assistant"]
    assert (await runtime.sessions.at("s", 0)).messages == []
    with pytest.raises(InvalidInput, match="its last is"):
        await runtime.sessions.at("s", 999)


async def test_each_request_is_exactly_what_the_model_was_given(runtime, elsewhere):
    def brief(request, ctx):
        request.messages.insert(1, request.messages[0].model_copy(update={"content": f"step {ctx.step}"}))
        request.tools = request.tools[: 1 - ctx.step]

    agent = parrot(
        runtime,
        middleware=[Middleware("brief", before_model=brief)],
        conversation_manager=SlidingWindowConversationManager(3),
    )
    for text in ("one", "two", "three"):
        await agent.run(text, session_id="s")
    await agent.run("four", session_id=(fork := await runtime.sessions.fork("s")))

    asked = await events(runtime, types="model.requested")
    recorded = [await elsewhere.sessions.request(each.session_id, each.seq) for each in asked]
    assert [each.messages for each in recorded] == agent.options.model.requests
    assert [len(each.tools) for each in recorded] == [1, 0] * 4
    assert await elsewhere.sessions.request(fork) == recorded[-1]
    with fails("NOT_FOUND", "no request"):
        await runtime.sessions.request("s", 1)


async def test_a_branch_is_independent(runtime):
    agent = parrot(runtime, state={"plan": "free"})
    await agent.run("one")
    agent.state.set("unsaved", 1)
    child = await agent.branch("what if", {"system_prompt": "Be terse."})
    assert [each.text for each in child.messages[:2]] == ["Be terse.", "one"]
    await child.run("two")

    assert (await runtime.sessions.at(child.session_id)).state == {"plan": "free", "last": "two", "unsaved": 1}
    assert agent.state.get("last") == "one" and len(agent.messages) == 5 and len(child.messages) == 9
    assert [each["kind"] for each in child.timeline] == ["run", "branch", "run"]


async def test_editing_a_message_moves_on_to_a_fork(runtime):
    agent = parrot(runtime)
    await agent.run("one")
    original = agent.session_id

    assert (await agent.edit_message(1, "uno")).text == "uno"
    assert (await agent.edit_message(agent.messages[-1].id, "eins")).role == "assistant"
    assert len((await agent.edit_message(2, "Let me look.")).tool_calls) == 1
    await agent.run("two")

    assert [each.text for each in agent.options.model.requests[2][1:]] == ["uno", "Let me look.", "one", "eins", "two"]
    assert (await said(runtime, original))[0] == ("user", "one") and agent.session_id != original
    for which in (0, 99, "msg_none"):
        with pytest.raises(AgentError):
            await agent.edit_message(which, "x")


async def test_loading_a_snapshot_takes_an_agent_back(runtime):
    agent = parrot(runtime)
    empty = agent.take_snapshot()
    await agent.run("one")
    snapshot = agent.take_snapshot()
    await agent.run("two")

    await agent.load_snapshot(snapshot)
    assert agent.messages == snapshot.messages and agent.state.get() == {"last": "one"}
    await agent.load_snapshot(empty)
    assert len((await agent.run("fresh")).messages) == 5


async def test_a_snapshot_of_a_session_from_before_a_restart(runtime, elsewhere):
    await talk(runtime, "s", "one")
    agent = parrot(elsewhere, session_manager=SessionManager("s"))
    snapshot = agent.take_snapshot()
    await agent.run("two")
    await agent.load_snapshot(snapshot)
    assert len(agent.messages) == 5 and agent.state.get() == {"last": "one"}


async def test_a_branch_gives_other_sessions_nothing_of_its_parents(runtime):
    agent = parrot(runtime, state=AgentState({"plan": "free"}))
    await agent.run("ann's card")
    await (await agent.branch("b", {"model": Model()})).run("x", session_id="bobs", user_id="bob")
    assert (await runtime.sessions.at("bobs")).state == {"plan": "free"}


async def test_a_fork_and_its_runs_are_listed_with_the_agent_and_the_user_that_it_came_from(runtime):
    await talk(runtime, "s", "one", user_id="ann")
    await runtime.sessions.fork(await runtime.sessions.fork("s"), new_id="f")
    assert (await runtime.sessions.get("f")).agent == "agent"
    await talk(runtime, "f", "two")
    await runtime.runs.submit("agent", "three", session_id="f")
    assert len(await runtime.runs.list(user_id="ann")) == 3
