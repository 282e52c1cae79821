"""What a tree waits for, and what lets it go on."""

import asyncio
from contextlib import suppress

import pytest

from annalis import (
    Agent,
    AgentStep,
    ConditionStep,
    FunctionStep,
    HitlInterrupt,
    ParallelStep,
    RepeatStep,
    RunSuspended,
    Runtime,
    SignalRequired,
    SignalStep,
    SleepStep,
    UserInputRequired,
    Worker,
    Workflow,
    ask_user,
    pii_redact,
)
from tests.stage import Gate, Model, call, crashing, events, fails, recording
from tests.trees.cast import last_input, relay


async def test_each_signal_goes_to_one_wait_in_the_tree(runtime):
    inner = Workflow("inner", [SignalStep("ok"), FunctionStep("say", lambda state: {"output": state["ok_output"]})])
    both = ParallelStep("both", [SignalStep("a", signal="ok"), SignalStep("b", signal="ok")])
    flow = Workflow("w", [both, RepeatStep("twice", [AgentStep("inner", inner)], lambda: True, 2)], runtime=runtime)
    with pytest.raises(SignalRequired) as waiting:
        await flow.run("go")
    for data in "123":
        await runtime.runs.signal(waiting.value.run_id, "ok", data)
        with pytest.raises(SignalRequired):
            await flow.resume()
    await runtime.runs.signal(waiting.value.run_id, "ok", "4")
    state = (await flow.resume()).state
    assert ({state["a_output"], state["b_output"]}, state["inner_output"]) == ({"1", "2"}, "4")


async def test_a_signal_after_the_timeout_is_too_late(runtime):
    flow = Workflow("w", [SignalStep("ok", timeout=0.2)], runtime=runtime)
    with pytest.raises(SignalRequired) as waiting:
        await flow.run("go")
    await asyncio.sleep(0.25)
    await runtime.runs.signal(waiting.value.run_id, "ok")
    with fails("STEP_FAILED", "No signal"):
        await flow.resume()


async def test_a_child_that_is_busy_hears_a_signal(runtime):
    gate = Gate()

    async def hold():
        await gate()

    async def let_go():
        gate.opened.set()

    hearing = ConditionStep("hear", lambda: True, [SignalStep("ok"), FunctionStep("let go", let_go)])
    inner = Workflow("inner", [ParallelStep("both", [FunctionStep("hold", hold), hearing])])
    running = asyncio.create_task(Workflow("w", [AgentStep("inner", inner)], runtime=runtime).run("go", run_id="r"))
    await gate.reached.wait()
    while not await events(runtime, run_id="r", types=["tool.waiting"]):
        await asyncio.sleep(0.01)
    await runtime.runs.signal("r", "ok")
    assert (await asyncio.wait_for(running, 10)).steps[0].status == "done"


async def test_a_signal_does_not_release_a_restored_run(runtime):
    paid = []
    flow = Workflow("w", [SignalStep("ok"), FunctionStep("pay", lambda: paid.append(1))], runtime=runtime)
    async with Worker(flow):
        run_id = await runtime.runs.submit("w", "go")
        with pytest.raises(SignalRequired):
            await runtime.runs.wait(run_id)
    await runtime.restored()
    await runtime.runs.signal(run_id, "ok")
    async with Worker(flow):
        with pytest.raises(RunSuspended, match="restored"):
            await runtime.runs.wait(run_id)
        assert not paid
        await runtime.runs.release(run_id)
        await runtime.runs.wait(run_id)
    assert paid == [1]


async def test_an_answer_goes_to_the_question_that_was_shown(runtime):
    def asker(name):
        model = Model(
            lambda asked: call("ask_user", question=f"{name}?") if len(asked.messages) < 3 else last_input(asked)
        )
        return Agent(name=name, model=model, middleware=[ask_user()])

    children = [AgentStep("deep", relay("middle", asker("deep"))), AgentStep("near", asker("near"))]
    flow, text = Workflow("w", [ParallelStep("both", children)], runtime=runtime), "go"
    for path in ("w", "middle", "deep"), ("w", "near"):
        with pytest.raises(UserInputRequired) as asked:
            await flow.run(text)
        assert asked.value.path == path
        text = f"for {asked.value.question}"
    state = (await flow.run(text)).state
    assert (state["deep_output"], state["near_output"]) == ("middle: for deep?", "for near?")


async def test_a_decision_starts_only_the_children_above_it_again(runtime):
    members = [AgentStep(name, relay(name, recording("pay", [], requires_approval=True))) for name in "abc"]
    flow = Workflow("w", [AgentStep("all", Workflow("all", [ParallelStep("each", members)]))], runtime=runtime)
    with pytest.raises(HitlInterrupt) as waiting:
        await flow.run("go")
    await runtime.approvals.approve((first := waiting.value.requests[0]).id)
    with pytest.raises(HitlInterrupt):
        await flow.resume()
    started = [event.data.tool async for event in runtime.events(run_id=first.run_id, types=["tool.started"])]
    assert sorted(started) == sorted(["all", "all", "a", "b", "c", first.path[-1], "pay"])


async def test_a_child_whose_deps_fail_loses_nothing(runtime):
    effects, down = [], []

    def deps(tenant_id, user_id):
        if down:
            raise OSError("the password is hunter2")

    root = relay("root", relay("c", recording("pay", effects, requires_approval=True), deps=deps), runtime=runtime)
    with pytest.raises(HitlInterrupt) as waiting:
        await root.run("go")
    await runtime.approvals.approve(waiting.value.requests[0].id)
    down.append(True)
    with pytest.raises(RunSuspended, match="deps function of 'c' raised OSError") as stopped:
        await root.resume()
    assert "hunter2" not in str(stopped.value)
    down.clear()
    assert (await root.resume()).text == "root: c: pay 0 ok"


async def test_a_child_of_another_definition_waits_for_its_own(runtime):
    def flow(version):
        inner = Workflow("inner", [SignalStep("ok")], definition_version=version)
        return Workflow("w", [AgentStep("inner", inner)], runtime=runtime)

    with pytest.raises(SignalRequired) as waiting:
        await flow(1).run("go", session_id="s")
    await runtime.runs.signal(waiting.value.run_id, "ok")
    with pytest.raises(RunSuspended, match=r"version 1.*version 2"):
        await flow(2).resume("s")
    assert (await flow(1).resume("s")).steps[0].status == "done"


async def test_callers_who_sleep_in_one_session_keep_their_own_deps(runtime):
    steps = [SleepStep("nap", 0.1), FunctionStep("say", lambda _, ctx: {"output": ctx.deps})]
    flow = Workflow("w", steps, runtime=runtime)
    results = await asyncio.gather(*(flow.run("go", session_id="s", deps=name) for name in "abc"))
    assert [result.text for result in results] == list("abc")


@pytest.mark.parametrize("waits", [SignalStep("never"), FunctionStep("gated", dict, requires_approval=True)])
async def test_a_failure_stops_every_branch(runtime, waits):
    paid = []

    async def slow():
        await asyncio.sleep(0.1)

    branch = ConditionStep(
        "if", lambda: True, [FunctionStep("slow", slow), FunctionStep("pay", lambda: paid.append(1))]
    )
    flow = Workflow("w", [ParallelStep("all", [FunctionStep("check", lambda: 1 / 0), branch, waits])], runtime=runtime)
    with fails("STEP_FAILED", "Step 'check' failed: ZeroDivisionError"):
        await flow.run("go")
    assert (paid, await runtime.approvals.list_pending()) == ([], [])


@pytest.mark.parametrize("progress", [True, False])
async def test_only_a_child_that_makes_no_progress_is_held_after_crashes(runtime, store_url, progress):
    def flow(runtime):
        model = Model(*[call("work")] * 6, "done")
        child = Agent(name="c", model=model, tools=[recording("work", [], effect="read")], max_steps=10)
        return Workflow("w", [AgentStep("c", child)], runtime=runtime)

    run_id = await runtime.runs.submit("w", "go")
    for _ in range(4):
        async with crashing(store_url, **({"commits": 5} if progress else {"on": "tool.completed"})) as frail:
            with suppress(RunSuspended):
                await flow(frail).resume((await frail.runs.get(run_id)).session_id)
    async with Worker(flow(runtime)):
        if not progress:
            with pytest.raises(RunSuspended, match="died several times"):
                await runtime.runs.wait(run_id)
            await runtime.runs.release(run_id)
        assert (await runtime.runs.wait(run_id)).text == "done"


async def test_a_signal_passes_the_runtimes_redactors(store_url):
    async with Runtime(store_url, redact=pii_redact("email")) as runtime:
        flow = Workflow("w", [SignalStep("ok")], runtime=runtime)
        with pytest.raises(SignalRequired) as waiting:
            await flow.run("go")
        await runtime.runs.signal(waiting.value.run_id, "ok", {"by": ["joe@example.com"]})
        assert (await flow.resume()).state["ok_output"] == {"by": ["[REDACTED_EMAIL]"]}


async def test_an_answer_outlasts_a_failure_of_its_childs_deps(runtime):
    down = []
    model = Model(lambda asked: call("ask_user", question="Who?") if len(asked.messages) < 3 else last_input(asked))
    child = Agent(name="c", model=model, middleware=[ask_user()], deps=lambda *_: down and 1 / 0)
    root = relay("root", child, runtime=runtime)
    with pytest.raises(UserInputRequired):
        await root.run("go")
    down.append(True)
    with pytest.raises(RunSuspended, match="deps function"):
        await root.run("Ann")
    down.clear()
    assert (await root.resume()).text == "root: Ann"
