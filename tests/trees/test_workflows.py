import asyncio
import time

import pytest

from annalis import (
    Agent,
    AgentStep,
    ConditionStep,
    ExecutionPolicy,
    FunctionStep,
    GraphStep,
    HitlInterrupt,
    InvalidInput,
    OutcomeUnknown,
    ParallelStep,
    RepeatStep,
    SignalRequired,
    SignalStep,
    SleepStep,
    ToolUncertain,
    Worker,
    Workflow,
)
from tests.stage import Gate, Model, crashing, events, fails, until
from tests.trees.cast import last_input, relay


def sets(name, depends_on=(), after=0, **patch):
    async def run(state):
        await asyncio.sleep(after)
        return patch

    return FunctionStep(name, run, depends_on=depends_on)


def breaks(name, **options):
    return FunctionStep(name, lambda state: 1 / 0, **options)


def statuses(result):
    return {step.name: step.status for step in result.steps}


async def test_every_kind_of_step(runtime):
    writer = Agent(name="writer", model=Model(lambda asked: f"about {last_input(asked)}"))
    flow = Workflow(
        "w",
        [
            AgentStep("draft", writer, lambda state: state["input"]["topic"]),
            RepeatStep(
                "polish", [FunctionStep("count", lambda state: {"n": state["n"] + 1})], lambda state: state["n"] < 2, 5
            ),
            ConditionStep(
                "long", lambda state: state["n"] > 5, [sets("cut")], [FunctionStep("who", lambda _, ctx: ctx.user_id)]
            ),
            ParallelStep("both", [sets("slow", after=0.02, a=1, same=0), sets("quick", b=2, same=0)]),
            FunctionStep("meddle", lambda state: state.clear()),
        ],
        initial_state={"n": 0},
        runtime=runtime,
    )
    result = await flow.run({"topic": "cats"}, session_id="s", user_id="ann")
    assert result.text == "about cats" and result.usage.input_tokens == 10
    assert list(result.state.items()) == [
        ("n", 2),
        ("input", {"topic": "cats"}),
        ("draft_output", "about cats"),
        ("who_output", "ann"),
        ("a", 1),
        ("same", 0),
        ("b", 2),
    ]
    assert list(statuses(result)) == [
        "draft",
        "count#1",
        "count#2",
        "polish",
        "who",
        "cut",
        "long",
        "slow",
        "quick",
        "both",
        "meddle",
    ]
    assert statuses(result)["cut"] == "skipped" and not await events(runtime, "s", types=["model.*", "usage.*"])
    assert (await runtime.runs.wait(result.run_id)).structured_response["state"] == result.state


async def test_a_graph_starts_each_step_when_it_can_with_its_ancestors_changes_alone(runtime):
    gate, seen = Gate({"slow": 1}), []

    async def last(state):
        seen.append(sorted(state))
        gate.opened.set()
        return {"x": 3}

    async def slow(state):
        return await gate()

    steps = [
        FunctionStep("c", last, depends_on=["b"]),
        FunctionStep("slow", slow),
        sets("a", x=1),
        sets("b", ["a"], x=2),
        sets("aside", y=1),
    ]
    result = await Workflow("w", [GraphStep("g", steps, concurrency=2)], runtime=runtime).run()
    assert seen == [["input", "x"]] and result.state == {"input": "", "slow": 1, "x": 3, "y": 1}


@pytest.mark.parametrize("kind", [ParallelStep, GraphStep])
async def test_a_merge_conflict_is_named_unless_the_later_step_may_overwrite(runtime, kind):
    steps = [sets("a", after=0.02, x=1), sets("b", x=2), *[sets("c", ["a", "b"])] * (kind is GraphStep)]
    with fails("MERGE_CONFLICT", "'a' and 'b' set 'x'"):
        await Workflow("w", [kind("g", steps)], runtime=runtime).run()
    assert (await Workflow("w", [kind("g", steps, merge="overwrite")], runtime=runtime).run()).state["x"] == 2


async def test_failure_policies(runtime):
    steps = [
        GraphStep("g", [breaks("bad"), sets("slow", after=0.02, x=1), sets("behind", ["bad"])]),
        AgentStep("lost", Agent(model=Model()), "absent"),
        ConditionStep("if", lambda state: state["absent"], [sets("then")]),
        sets("last", y=1),
    ]
    with fails("STEP_FAILED", "Step 'bad' failed.*ZeroDivisionError"):
        await Workflow("w", steps, runtime=runtime).run()
    assert [event.data.tool for event in await events(runtime, types="tool.completed")] == ["slow"]

    result = await Workflow("w", steps, failure_policy="continue", runtime=runtime).run()
    assert statuses(result) == {
        **dict.fromkeys(["bad", "g", "lost", "if"], "error"),
        "slow": "done",
        "last": "done",
        "behind": "skipped",
        "then": "skipped",
    }
    assert (result.state["x"], result.state["y"]) == (1, 1)


async def test_function_steps_obey_the_rules_of_tools(runtime):
    effects = []

    def wire(state):
        effects.append(state)
        raise ToolUncertain

    steps = [
        sets("price", amount=5, secret="x"),
        FunctionStep("wire", wire, requires_approval=True, reads=["amount"], effect="external"),
    ]
    flow = Workflow("w", steps, runtime=runtime)
    with pytest.raises(HitlInterrupt) as pause:
        await flow.run()
    assert pause.value.requests[0].args == {"amount": 5}
    with fails("HITL_DECISION", "does not allow 'edit'"):
        await runtime.approvals.approve(pause.value.requests[0].id, args={"amount": 1})
    await runtime.approvals.approve(pause.value.requests[0].id)
    for _ in range(2):
        with pytest.raises(OutcomeUnknown) as unknown:
            await flow.resume()
    await runtime.runs.reconcile(unknown.value.calls[0].id, "done", result={"wired": True})
    assert (await flow.resume()).state["wired"] and effects == [{"amount": 5}]

    with fails("STEP_FAILED", "plan mode"):
        await Workflow("w", [FunctionStep("wire", wire, effect="external")], runtime=runtime).run(run_mode="plan")
    with fails("STEP_FAILED", "Denied by policy"):
        await Workflow("w", steps, execution_policy=ExecutionPolicy(lambda *_: "deny"), runtime=runtime).run()


async def test_a_changed_definition_is_refused_by_name_and_version(runtime):
    def flow(*more, **options):
        return Workflow("w", [SignalStep("go"), *more], runtime=runtime, **options)

    with pytest.raises(SignalRequired) as pause:
        await flow(initial_state={"n": 1}).run(session_id="s")
    await runtime.runs.signal(pause.value.run_id, "go")
    for other in (flow(definition_version=2), flow(sets("new")), Agent(name="w", model=Model(), runtime=runtime)):
        with fails("DEFINITION_CHANGED", "began as the workflow 'w', version 1"):
            await other.resume("s")
    assert (await flow(initial_state={"n": 2}).resume("s")).state["n"] == 1
    assert (await flow(initial_state={"n": 2}).resume("s")).steps == [("go", "done", None)]


async def test_a_sleep_goes_on_by_its_first_clock_and_beside_other_work(store_url, runtime):
    def flow(on, seconds):
        inner = Workflow("inner", [SleepStep("nap", seconds), FunctionStep("now", lambda _: {"output": time.time()})])
        return Workflow("w", [AgentStep("child", inner)], runtime=on)

    async with crashing(store_url) as first:
        run = asyncio.create_task(flow(first, 0.5).run(session_id="s"))
        moment = (await until(runtime, "run.suspended", 2)).data.until
    await asyncio.gather(run, return_exceptions=True)
    assert float((await flow(runtime, 3600).resume("s")).text) >= moment.timestamp()

    gate = Gate({})

    async def wake(state):
        gate.opened.set()

    async def wait(state):
        return await gate()

    steps = [FunctionStep("busy", wait), SleepStep("nap", 0.02), FunctionStep("wake", wake, depends_on=["nap"])]
    await Workflow("w", [GraphStep("g", steps)], runtime=runtime).run()


async def test_signals_are_kept_counted_and_heard_in_a_child_by_a_worker(runtime, elsewhere):
    rounds = RepeatStep(
        "rounds",
        [SignalStep("vote"), FunctionStep("add", lambda s: {"output": s["output"] + s["vote_output"]})],
        lambda _: True,
        2,
    )
    inner = Workflow("inner", [rounds, SleepStep("nap", 0.01)], initial_state={"output": ""})
    run_id = await elsewhere.runs.submit("w", "go")
    await elsewhere.runs.signal(run_id, "vote", "early ")
    async with Worker(Workflow("w", [AgentStep("child", inner)], runtime=runtime)):
        with pytest.raises(SignalRequired) as pause:
            await elsewhere.runs.wait(run_id)
        assert pause.value.names == ["vote"]
        await elsewhere.runs.signal(run_id, "vote", "late")
        assert (await elsewhere.runs.wait(run_id)).text == "early late"
    with fails("CONFLICT", "has ended"):
        await elsewhere.runs.signal(run_id, "vote")


async def test_a_wait_for_a_signal_can_time_out(runtime):
    flow = Workflow("w", [SignalStep("go", timeout=0.3)], runtime=runtime)
    with pytest.raises(SignalRequired):
        await flow.run()
    await asyncio.sleep(0.3)
    with fails("STEP_FAILED", "No signal 'go'"):
        await flow.resume()


async def test_a_workflow_is_a_tool(runtime):
    flow = Workflow("double", [FunctionStep("twice", lambda state: {"output": state["input"] * 2})])
    assert (await relay("a", flow, runtime=runtime).run("ab")).text == "a: abab"


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: GraphStep("g", [sets("a", ["b"]), sets("b", ["a"])]), "cycle: a -> b -> a"),
        (lambda: GraphStep("g", [sets("a", ["ghost"])]), "'ghost', which is no step"),
        (lambda: Workflow("w", [sets("a"), ParallelStep("p", [sets("a")])]), "2 steps named 'a'"),
        (lambda: Workflow("w", [sets("a"), sets("b", ["a"])]), "only directly in a GraphStep"),
        (lambda: Workflow("w", [print]), "is no step"),
        (lambda: Workflow("w", []), "needs a list of steps"),
        (lambda: AgentStep("a", "ghost"), "needs an Agent"),
        (lambda: RepeatStep("r", [sets("a")], bool, 0), "max_iterations"),
        (lambda: SleepStep("s", -1), "positive"),
        (lambda: Workflow("w", [sets("a")], failure_policy="retry"), "failure_policy"),
    ],
)
def test_what_is_refused_at_construction(build, cause):
    with pytest.raises(InvalidInput, match=cause):
        build()
