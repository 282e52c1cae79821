import asyncio

import pytest

from annalis import Ability, Agent, HarnessSessionConflict, agent_driver, ask_user, pii_redact
from tests.harness.rig import harness, outcome_of
from tests.stage import Gate, Model, call, events, fails, output_of, recording, said, until
from tests.trees.cast import last_input


def asking(runtime):
    model = Model(lambda asked: call("ask_user", question="Which?") if last_input(asked) == "go" else last_input(asked))
    return harness(runtime, None, Ability("talk", middleware=[ask_user()]), model=model)


async def test_events_follow_the_tree_to_its_end_and_can_be_taken_up_anywhere(runtime, elsewhere):
    rules = {"model": Model(call("b", input="x"), "done"), "agents": [Agent(name="b", model=Model())]}
    handle = await harness(runtime, **rules).start("go", tenant_id="acme")
    seen = [event async for event in handle.events()]
    assert (seen[0].type, seen[-1].type, len({event.run_id for event in seen})) == ("run.queued", "run.completed", 2)
    again = await harness(elsewhere, **rules).get(handle.run_id, tenant_id="acme")
    assert [event.id async for event in again.events(after=seen[4].position)] == [event.id for event in seen[5:]]
    assert [event async for event in again.events(after=seen[-1].position)] == []
    assert (await again.result()).text == (await handle.result()).text == "done"


async def test_a_question_is_answered_from_another_process(runtime, elsewhere):
    handle = await asking(runtime).start("go", session_id="s", user_id="ada")
    assert [event.type async for event in handle.events()][-1] == "run.suspended"
    outcome = await handle.result()
    assert (outcome.status, outcome.waiting.question) == ("awaiting_input", "Which?")
    with pytest.raises(HarnessSessionConflict):
        await asking(elsewhere).start("unrelated", session_id="s")
    with fails("SESSION_FORBIDDEN"):
        await asking(elsewhere).get(handle.run_id, user_id="eve")
    await (again := await asking(elsewhere).get(handle.run_id)).reply("red")
    assert (await again.result()).text == (await handle.result()).text == "red"
    with fails("CONFLICT", "no open question"):
        await handle.reply("blue")


@pytest.mark.parametrize("store_url", ["sqlite", "postgres"], indirect=True)
async def test_one_of_many_writers_gets_a_session_and_cancelling_frees_it(runtime, elsewhere):
    desks = [harness(on, model=Model(Gate())) for on in (runtime, elsewhere) * 2]
    started = await asyncio.gather(*(desk.start("x", session_id="s") for desk in desks), return_exceptions=True)
    [handle] = [each for each in started if not isinstance(each, HarnessSessionConflict)]
    await until(runtime, "model.requested")
    assert await handle.cancel("Enough.")
    outcome = await handle.result()
    assert outcome.status == "cancelled" and "Enough." in outcome.reason and not await handle.cancel()
    assert (await outcome_of(harness(runtime), session_id="s")).status == "completed"


async def test_steering_joins_the_run_and_a_follow_up_comes_after_it(runtime):
    gate = Gate("first")
    model = Model(lambda asked: gate() if last_input(asked) == "go" else last_input(asked).upper())
    handle = await harness(runtime, model=model).start("go", session_id="s")
    await gate.reached.wait()
    later = await handle.send("later", "follow_up")
    assert await handle.send("now") is handle
    gate.opened.set()
    assert [(await each.result()).text for each in (handle, later)] == ["NOW", "LATER"]
    assert [text for _, text in await said(runtime, "s")] == ["go", "first", "now", "NOW", "later", "LATER"]


async def test_a_follow_up_behind_an_approval_runs_once_that_is_decided(runtime):
    model = Model(lambda asked: call("pay") if asked.messages[-1].text == "go" else "done")
    async with harness(runtime, model=model, tools=[recording("pay", [], requires_approval=True)]) as desk:
        [request] = (await (handle := await desk.start("go")).result()).waiting.requests
        assert (await (await handle.send("more", "follow_up")).result()).status == "awaiting_input"
        await runtime.approvals.approve(request.id)
        await handle.result()
    assert [run.status for run in await runtime.runs.list()] == ["completed"] * 2


async def test_a_run_whose_process_has_gone_is_finished_by_its_id(runtime, store_url):
    source = """
        import asyncio, os
        from annalis import Runtime
        from tests.harness.test_handles import asking

        async def main():
            await (await asking(Runtime(sys.argv[1])).start("go", run_id="r")).result()
            os._exit(0)

        asyncio.run(main())
    """
    output_of(source, store_url)
    await (handle := await asking(runtime).get("r")).reply("red")
    assert (await handle.result()).text == "red"


async def test_outcomes_say_why(runtime):
    failed = await outcome_of(harness(runtime, model=Model(ValueError("down"))))
    assert (failed.status, failed.error.code) == ("failed", "MODEL_ERROR")
    endless = harness(runtime, agent_driver(max_steps=1), model=Model(call("pay")), tools=[recording("pay", [])])
    assert "max_steps" in (await outcome_of(endless)).reason


async def test_a_run_id_gives_the_same_run_and_other_agents_runs_are_not_found(runtime):
    desk = harness(runtime, model=(model := Model()))
    assert [(await outcome_of(desk, run_id="r")).text for _ in range(2)] == ["done"] * 2 and len(model.requests) == 1
    with fails("NOT_FOUND"):
        await desk.get((await Agent(model=Model(), runtime=runtime).run("x")).run_id)


async def test_a_harness_that_is_left_by_an_error_lets_another_finish_its_run(runtime, elsewhere):
    with pytest.raises(KeyError):
        async with harness(runtime, model=Model(gate := Gate())) as desk:
            handle = await desk.start("go")
            await gate.reached.wait()
            raise KeyError
    assert (await (await harness(elsewhere).get(handle.run_id)).result()).text == "done"


async def test_input_is_redacted_before_it_is_stored(runtime):
    outcome = await outcome_of(
        harness(runtime, None, Ability("pii", middleware=[pii_redact("email", apply_to_input=True)])),
        "I am ada@example.com",
    )
    assert outcome.status == "completed" and "ada@" not in repr([event.data for event in await events(runtime)])


@pytest.mark.parametrize(("mode", "paid"), [("plan", 0), ("execute", 2)])
async def test_a_follow_up_keeps_the_run_mode(runtime, mode, paid):
    desk = harness(runtime, model=Model(call("pay"), "done"), tools=[recording("pay", effects := [], effect="write")])
    await (first := await desk.start("go", run_mode=mode)).result()
    await (await (await desk.get(first.run_id)).send("more", "follow_up")).result()
    assert len(effects) == paid


async def test_starting_with_the_id_of_another_agent_s_run_does_not_give_its_answer(runtime):
    await Agent(model=Model(), runtime=runtime).run("x", run_id="r", session_id="s")
    with fails("NOT_FOUND", "not one of the harness"):
        await harness(runtime).start("go", run_id="r")
