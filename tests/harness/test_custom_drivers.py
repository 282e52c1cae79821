import asyncio
import itertools
import re

import pytest

from annalis import (
    Ability,
    Agent,
    AgentError,
    ChatMessage,
    ExecutionPolicy,
    Grants,
    HarnessBudgets,
    HitlInterrupt,
    Middleware,
    OutcomeUnknown,
    Runtime,
    custom_driver,
)
from annalis.middleware.cache import tool_cache
from annalis.testing import check_replay
from tests.harness.rig import harness, outcome_of
from tests.stage import Gate, Model, call, crashing, events, fails, recording
from tests.trees.cast import relay
from tests.trees.test_jobs import dump, job_tool


async def test_a_driver_makes_its_own_tool_loop_with_context_history_and_state(runtime):
    async def drive(services):
        messages = [*services.history(), services.input]
        while (reply := await services.model(messages, tools=["pay"])).tool_calls:
            messages.append(reply)
            for asked in reply.tool_calls:
                output = await services.dispatch(asked.name, asked.args)
                messages.append(ChatMessage(role="tool", content=output, tool_call_id=asked.id))
        await services.set_state("runs", runs := await services.get_state("runs", 0) + 1)
        return {"said": reply.text, "runs": runs, "before": len(services.history())}

    model = Model(call("pay", n=3), lambda asked: f"{asked.messages[0].text} {asked.messages[-1].text}")
    only_pay = ExecutionPolicy(lambda call, ctx: "allow" if call.name == "pay" else "deny")
    desk = harness(
        runtime,
        drive,
        Ability("a", context="Hi."),
        model=model,
        tools=[recording("pay", [])],
        execution_policy=only_pay,
    )
    await outcome_of(desk, session_id="s")
    result = (await outcome_of(desk, session_id="s")).result
    assert result.structured_response == {"said": "Hi. pay 3 ok", "runs": 2, "before": 2}
    assert result.usage.input_tokens == 20


async def test_it_is_refused_what_is_not_granted_and_can_catch_failures(runtime):
    async def drive(services):
        codes = []
        for work in (
            services.dispatch("pay"),
            services.model("x", role="big"),
            services.model("x", tools=["pay"]),
            services.gather(services.dispatch("look", {"n": "x"}), services.dispatch("look")),
        ):
            try:
                await work
            except AgentError as error:
                codes.append(str(error.code))
        return [[tool.name for tool in services.tools], codes]

    tools = [recording("pay", effects := []), recording("look", effects)]
    desk = harness(runtime, drive, tools=tools, models={"big": Model()}, grants=Grants(["look"], ["main"]))
    assert (await outcome_of(desk)).result.structured_response == [["look"], ["POLICY_DENIED"] * 3 + ["STEP_FAILED"]]
    assert effects == [("look", 0)]


@pytest.mark.parametrize("foreign", [lambda: asyncio.sleep(0), asyncio.Future, lambda: asyncio.Event().wait()])
async def test_awaiting_anything_else_fails_the_run_with_advice(runtime, foreign):
    async def drive(services):
        await services.model("x")
        await services.gather(foreign())

    outcome = await outcome_of(harness(runtime, drive))
    assert outcome.status == "failed" and "awaited something other than its services" in outcome.reason


async def test_a_driver_that_strays_from_its_record_or_changes_version_is_refused(runtime):
    numbers = itertools.count()

    async def drive(services):
        await services.dispatch("pay", {"n": next(numbers)})
        await services.ask("Go on?")

    handle = await harness(runtime, drive, tools=(tools := [recording("pay", [])])).start("x")
    await handle.result()
    await runtime.runs.steer(handle.run_id, "yes")
    with fails("DEFINITION_CHANGED", "version 1"):
        await (await harness(runtime, custom_driver(drive, version=2), tools=tools).get(handle.run_id)).result()
    assert "call#1 is not the call of pay that was recorded" in (await handle.result()).reason


async def test_it_reads_what_is_sent_to_it_once(runtime):
    async def drive(services):
        await services.model("x")
        return [await services.messages(), await services.messages()]

    handle = await harness(runtime, drive, model=Model(gate := Gate())).start("x")
    await gate.reached.wait()
    await handle.send("faster")
    gate.opened.set()
    assert (await handle.result()).result.structured_response == [["faster"], []]


async def test_what_is_sent_to_it_is_redacted(store_url):
    async def drive(services):
        return [await services.ask("Ready?"), *await services.messages()]

    async with Runtime(store_url, redact=lambda text: text.replace("hush", "***")) as runtime:
        handle = await harness(runtime, drive).start("x")
        await handle.result()
        await handle.send("hush 1")
        await handle.reply("hush 2")
        assert (await handle.result()).result.structured_response == ["*** 2", "*** 1"]
        assert "hush" not in await dump(runtime)


async def test_tool_middleware_and_policies_see_only_what_it_dispatches(runtime):
    async def drive(services):
        await services.dispatch("look")
        return [(await services.model("x")).text, (await services.model("x")).text, await services.observe(lambda: 3)]

    seen, numbers = set(), itertools.count()

    def note(call, *_):
        seen.add(call.name)

    policy = ExecutionPolicy(lambda call, _: note(call) or "allow", resolve_effect=note)
    watch = Middleware("watch", before_tool=note, after_tool=note, execution_policy=policy)
    ability = Ability("a", tools=[recording("look", [])], middleware=[tool_cache(), watch])
    outcome = await outcome_of(harness(runtime, drive, ability, model=Model(lambda _: str(next(numbers)))))
    assert (outcome.result.structured_response, seen) == (["0", "1", 3], {"look"})


async def test_a_result_redactor_leaves_a_reply_readable(runtime):
    async def drive(services):
        return (await services.model("x")).text

    mask = Middleware("mask", redact_result=lambda text: re.sub(r"\w+@\w+", "[mail]", text))
    desk = harness(runtime, drive, Ability("a", middleware=[mask]), model=Model("To:\nann@home"))
    assert (await outcome_of(desk)).text == "To:\n[mail]"


async def test_a_replay_passes_with_the_same_prompts_and_finds_a_changed_one(runtime, elsewhere):
    def desk(on, task):
        async def drive(services):
            found = await services.observe(lambda: {"b": (1, 2.0), "a": None})
            first = await services.model(f"{task} {found}")
            await services.ask("Go on?")
            return (await services.model([*services.history(), services.input, first])).text

        return harness(on, drive)

    await (first := await desk(runtime, "Sum up").start("x", session_id="s")).result()
    await (handle := await desk(elsewhere, "Sum up").get(first.run_id)).reply("yes")
    assert (await handle.result()).status == "completed"
    assert await check_replay(desk(runtime, "Sum up").agent, "s")
    assert not await check_replay(desk(runtime, "Translate").agent, "s")


@pytest.mark.parametrize("granted", [None, ["work"]])
async def test_it_polls_the_jobs_that_it_may_start(runtime, granted):
    async def drive(services):
        handle = (await services.dispatch("work"))["handle"]
        return (await services.dispatch("check_job", {"handle": handle, "wait_seconds": 30}))["result"]

    desk = harness(runtime, drive, tools=[job_tool(lambda *_: "made")], grants=Grants(granted))
    assert (await outcome_of(desk)).text == "made"


def everything(on, effects):
    async def drive(services):
        ticket = await services.observe(lambda: 7)
        plan, child, _ = await services.gather(
            services.model("plan"), services.run_agent("b", "x"), services.dispatch("pay", {"n": ticket})
        )
        await services.set_state("answers", [await services.ask("First?"), await services.ask("Second?")])
        await services.emit("desk.asked")
        return f"{plan.text} {child} {await services.get_state('answers')}"

    agents, tools = [relay("b", recording("pay_b", effects))], [recording("pay", effects, requires_approval=True)]
    return harness(on, drive, agents=agents, tools=tools, budgets=HarnessBudgets(3, 3))


def endless(on, effects):
    async def drive(services):
        for number in itertools.count():
            await services.model("x")
            await services.dispatch("pay", {"n": number})

    return harness(on, drive, tools=[recording("pay", effects)], budgets=HarnessBudgets(max_model_calls=2))


def spendthrift(on, effects):
    child = Agent(name="b", model=Model(call("pay")), tools=[recording("pay", effects)])
    return harness(on, model=Model(call("b", input="x")), agents=[child], budgets=HarnessBudgets(max_tool_calls=2))


async def finish(desk, effects):
    """As a patient operator would, who can look up what has been paid."""
    handle = await desk.start("go", session_id="s", run_id="r")
    while pause := (outcome := await handle.result()).waiting:
        if isinstance(pause, HitlInterrupt):
            await desk.runtime.approvals.approve(pause.requests[0].id)
        elif isinstance(pause, OutcomeUnknown):
            doubt = pause.calls[0]
            done = (doubt.tool, doubt.args.get("n", 0)) in effects
            await desk.runtime.runs.reconcile(doubt.id, "done" if done else "retry", result=f"{doubt.tool} 0 ok")
        else:
            await handle.reply(pause.question.lower())
    return outcome.status, outcome.text or outcome.reason, sorted(effects)


@pytest.mark.parametrize(
    ("build", "wanted", "emitted"),
    [
        (everything, ("completed", "done b: pay_b 0 ok ['first?', 'second?']", [("pay", 7), ("pay_b", 0)]), 1),
        (endless, ("stopped", "The run needs more than its max_model_calls of 2.", [("pay", 0), ("pay", 1)]), 0),
        (spendthrift, ("stopped", "The run needs more than its max_tool_calls of 2.", [("pay", 0)]), 0),
    ],
)
async def test_stopped_at_any_commit_effects_happen_once_and_budgets_hold(build, wanted, emitted, tmp_path):
    for commits in itertools.count():
        url, effects = f"sqlite:///{tmp_path}/{commits}.db", []
        async with crashing(url, commits) as dying:
            await finish(build(dying, effects), effects)
        async with Runtime(url) as runtime:
            assert await finish(build(runtime, effects), effects) == wanted, commits
            kinds = [event.type for event in await events(runtime)]
            assert (kinds.count("desk.asked"), kinds.count("usage.recorded")) == (
                emitted,
                kinds.count("model.requested"),
            )
        if not dying.crashed:
            break
    assert commits > 5
