"""`check_replay` on child runs, handoff, teams and workflows."""

import asyncio
import itertools
import json

import pytest

from annalis import (
    Agent,
    AgentStep,
    ConditionStep,
    ExecutionPolicy,
    FunctionStep,
    GraphStep,
    Handoff,
    HitlInterrupt,
    ParallelStep,
    RepeatStep,
    Runtime,
    SignalRequired,
    SignalStep,
    SleepStep,
    Team,
    UserInputRequired,
    Worker,
    Workflow,
)
from annalis.kernel.middleware import Middleware
from annalis.middleware import ask_user, create_sub_agent_middleware
from annalis.testing import assert_replays, check_replay
from tests.stage import Gate, Model, call, crashing, events, fails, recording
from tests.trees.cast import chain, leader, relay
from tests.trees.test_handoff import from_its_turn
from tests.trees.test_stopping_anywhere import TREES, finish

NO_PAY = ExecutionPolicy(lambda call, _: "deny" if call.name == "pay" else "allow")
MODES = ("coordinate", "route", "broadcast", "collaborate", "handoff")


@pytest.fixture
async def runtime():
    async with Runtime("memory://") as runtime:
        yield runtime


async def passes(agent, runtime):
    """Every recorded request of the whole tree is compared, and nothing is written."""
    before = await events(runtime)
    report = await check_replay(agent, "s", runtime=runtime)
    assert report, str(report)
    assert report.requests >= sum(event.type == "model.completed" for event in before)
    assert await events(runtime) == before
    return report


async def divergence(agent, runtime):
    report = await check_replay(agent, "s", runtime=runtime)
    assert not report, str(report)
    return report.divergence


def payer(name="c", effects=None, gated=False, tool="pay", **options):
    return relay(name, recording(tool, [] if effects is None else effects, requires_approval=gated), **options)


def nested(on, leaf, **options):
    return relay("a", relay("b", leaf), runtime=on, **options)


def tasked(on, leaf, **options):
    model, middleware = Model(call("task", subagent="c", input="go"), "ok"), create_sub_agent_middleware(None, [leaf])
    return Agent(name="a", model=model, middleware=[middleware], runtime=on, **options)


def handed(on, leaf, **options):
    leaf = leaf._remade(model=from_its_turn(call("pay"), "paid"))
    middle = Agent(name="b", model=Model(call("transfer_to_agent", agent="c")), handoff=Handoff([leaf]))
    model = Model(call("transfer_to_agent", agent="b"))
    return Agent(name="a", model=model, handoff=Handoff([middle]), runtime=on, **options)


def team_of(mode):
    def build(on, leaf, **options):
        first = Agent(name="b", model=Model(call("transfer_to_agent", agent="c") if mode == "handoff" else "mine"))
        leaf = leaf._remade(model=from_its_turn(call("pay"), "paid")) if mode == "handoff" else leaf
        model = leader(json.dumps([{"member_id": name, "task": "x"} for name in "bc"]), "c", ["CONSENSUS: done"])
        return Team("a", [first, leaf], mode=mode, model=model, runtime=on, **options)

    return build


def stepped(on, leaf, **options):
    return Workflow("a", [AgentStep("one", Workflow("b", [AgentStep("two", leaf)]))], runtime=on, **options)


SHAPES = {
    "nested": (nested, ("a", "b", "c")),
    "task": (tasked, ("a", "c")),
    "handoff chain": (handed, ()),
    "workflow": (stepped, ("a", "b", "c")),
    **{mode: (team_of(mode), () if mode == "handoff" else ("a", "c")) for mode in MODES},
}


@pytest.mark.parametrize("shape", SHAPES)
async def test_it_passes_unchanged_and_names_the_agent_whose_prompt_tools_gate_or_policy_changed(runtime, shape):
    (build, path), effects = SHAPES[shape], []
    await finish(build(runtime, payer(effects=effects, gated=True)), effects)
    same = payer(effects=effects, gated=True)
    assert (await passes(build(runtime, same), runtime)).notes == ()
    assert effects == [("pay", 0)] and not same.options.model.requests
    for today, shown in [
        (build(runtime, payer(gated=True, system_prompt="Be terse.")), "+[system] Be terse."),
        (build(runtime, payer(gated=True, tool="wire")), "+tool wire"),
        (build(runtime, payer()), "-approval.requested"),
        (build(runtime, payer(gated=True), execution_policy=NO_PAY), "Denied by policy"),
    ]:
        found = await divergence(today, runtime)
        assert shown in found.diff and found.path == path
        if path:
            assert (await runtime.runs.get(found.child_run_id)).agent == "c"
            assert f"of the child run {found.child_run_id} ({' > '.join(path)})" in str(found)


async def test_an_inherited_policy_that_is_gone_diverges_and_a_child_alone_is_checked_without_it(runtime):
    await nested(runtime, payer(), execution_policy=NO_PAY).run("go", session_id="s")
    assert (await passes(nested(runtime, payer(), execution_policy=NO_PAY), runtime)).notes == ()
    found = await divergence(nested(runtime, payer()), runtime)
    assert found.path == ("a", "b", "c") and "-  action: deny" in found.diff
    alone = await check_replay(payer(), found.child_run_id, runtime=runtime)
    assert alone and "bound by its caller's policies" in alone.notes[0]


@pytest.mark.parametrize("tree", TREES)
async def test_it_passes_after_a_crash(tree, tmp_path):
    for commits in itertools.count(2, 5):
        url, effects = f"sqlite:///{tmp_path}/{commits}.db", []
        async with crashing(url, commits) as dying:
            await finish(TREES[tree](dying, effects), effects)
        async with Runtime(url) as runtime:
            await finish(TREES[tree](runtime, effects), effects)
            await passes(TREES[tree](runtime, ran := []), runtime)
            assert not ran
        if not dying.crashed:
            break


async def test_it_passes_after_a_question_a_cancel_and_the_refusal_that_follows_it(runtime):
    def asks(asked):
        return call("ask_user", question="Which?") if len(asked.messages) == 2 else call("slow")

    gate = Gate()
    leaf = Agent(name="c", model=Model(asks), middleware=[ask_user()], tools=[gate.tool()])
    with pytest.raises(UserInputRequired):
        await (root := nested(runtime, leaf)).run("go", session_id="s")
    run = asyncio.create_task(root.run("the blue one", session_id="s"))
    await gate.reached.wait()
    run.cancel()
    await asyncio.gather(run, return_exceptions=True)
    leaf.options.model.steps = call("slow"), lambda asked: asked.messages[-1].text
    assert "Refused" in (await root.run("again", session_id="s")).text
    await passes(root, runtime)


async def test_it_passes_after_workers_handed_the_tree_over(runtime):
    gate = Gate()
    root = chain(runtime, [gate.tool()])
    run_id = await runtime.runs.submit("a", "go", session_id="s")
    async with Worker(root) as first:
        await gate.reached.wait()
        first.stop()
        await asyncio.sleep(0.15)
        gate.opened.set()
    async with Worker(root):
        await runtime.runs.wait(run_id)
    assert [each.data.reason for each in await events(runtime, "s", types="tool.waiting")] == ["handover"]
    await passes(root, runtime)


async def test_two_transfers_in_one_reply_are_refused_as_they_were(runtime):
    model = Model([call("transfer_to_agent", agent=name) for name in "bc"], "mine")
    root = Agent(name="a", model=model, handoff=Handoff([payer("b"), payer("c")]), runtime=runtime)
    await root.run("go", session_id="s")
    await passes(root, runtime)


async def test_a_childs_hooks_get_its_own_deps_or_its_callers_and_no_other_function_is_called(runtime):
    seen, made = [], []

    def build():
        spy = [Middleware("spy", before_tool=lambda call, ctx: seen.append((call.name, ctx.deps)))]
        middle = relay("b", payer(middleware=spy, deps=lambda *_: "own"), middleware=spy)
        return relay("a", middle, runtime=runtime, deps=lambda *_: made.append(1) or "the root's")

    await build().run("go", session_id="s")
    await passes(build(), runtime)
    assert seen == [("c", "the root's"), ("pay", "own")] * 2 and made == [1, 1]


async def test_a_call_that_goes_to_another_agent_diverges(runtime):
    def build(name):
        tool = payer(name).as_tool("helper", "Helps.")
        return Agent(name="a", model=Model(call("helper", input="x"), "ok"), tools=[tool], runtime=runtime)

    await build("c").run("go", session_id="s")
    assert "goes to another agent" in (await divergence(build("d"), runtime)).what


async def test_an_export_holds_what_the_check_needs(runtime, tmp_path):
    await nested(runtime, payer()).run("go", session_id="s")
    await runtime.export(file := tmp_path / "s.jsonl", session_id="s")
    assert assert_replays(nested(None, payer()), "s", source=file).requests == 6
    with pytest.raises(AssertionError, match=r"\(a > b > c\), the model request differs"):
        assert_replays(nested(None, payer(system_prompt="Other.")), "s", source=file)


@pytest.mark.parametrize("mode", MODES)
async def test_another_mode_other_members_or_another_leader_diverge(runtime, mode):
    await (team := team_of(mode)(runtime, payer())).run("go", session_id="s")
    for other in set(MODES) - {mode}:
        await divergence(team_of(other)(runtime, payer()), runtime)
    await divergence(Team("a", [*team.members, payer("d")], mode=mode, model=Model()), runtime)
    if mode != "handoff":
        found = await divergence(team_of(mode)(runtime, payer(), instructions="Be fair."), runtime)
        assert found.path == ("a", "a_leader") and "+Be fair." in found.diff


def flow(ran, on=None, source="topic", needs=("left",), gated=True, merge="overwrite", swap=False, nap=0.001, more=()):
    def step(name, patch=None, **options):
        return FunctionStep(name, lambda state: ran.append(name) or patch, **options)

    def holds(test):
        return lambda state: ran.append("condition") or test(state)

    pair = [step("first", {"topic": "cats", "n": 0}), step("second", {"other": "dogs"})]
    steps = [
        *(pair[::-1] if swap else pair),
        AgentStep("draft", payer(effects=ran), source),
        ConditionStep("long", holds(lambda state: state["n"] > 5), [step("cut")], [step("keep")]),
        RepeatStep("polish", [step("count", {"n": 1})], holds(lambda state: state["n"] < 1), 5),
        ParallelStep("both", [step("x", {"same": 1}), step("y", {"same": 2})], merge=merge),
        GraphStep("graph", [step("left"), step("right", depends_on=needs, requires_approval=gated)]),
        SleepStep("nap", nap),
        SignalStep("ok"),
        *map(step, more),
    ]
    return Workflow("w", steps, runtime=on)


async def test_a_workflow_of_every_kind_of_step_passes_with_nothing_run_and_each_change_diverges(runtime):
    with pytest.raises(SignalRequired):
        await finish(flow([], runtime), [])
    await passes(flow([]), runtime)
    await runtime.runs.signal("r", "ok", {"by": "ann"})
    await finish(flow([], runtime), [])
    assert (await passes(flow(ran := []), runtime)).notes == () and not ran
    for change, shown in [
        ({"source": "other"}, '+  args: {"input": "dogs"}'),
        ({"source": lambda state: state["topic"].upper()}, "CATS"),
        ({"swap": True}, "+  key: second"),
        ({"needs": ()}, "+  key: right"),
        ({"gated": False}, "-  args: "),
        ({"merge": "error"}, "MERGE_CONFLICT"),
        ({"nap": 9}, '"seconds": 9'),
        ({"more": ["last"]}, "+  key: last"),
    ]:
        assert shown in (await divergence(flow([], **change), runtime)).diff


async def test_an_arrangement_that_asks_for_the_same_steps_diverges_too(runtime):
    def build(merge):
        return Workflow("w", [ParallelStep("p", [FunctionStep("x", lambda state: None)], merge=merge)], runtime=runtime)

    await build("error").run("go", session_id="s")
    assert "the arrangement differs" in (await divergence(build("overwrite"), runtime)).what


async def test_a_workflow_must_fail_as_it_did(runtime):
    def build(policy):
        steps = [FunctionStep("x", lambda state: 1 / 0), FunctionStep("y", lambda state: None)]
        return Workflow("w", steps, failure_policy=policy, runtime=runtime)

    with fails("STEP_FAILED"):
        await build("stop").run("go", session_id="s")
    await passes(build("stop"), runtime)
    assert "does not fail as it did" in (await divergence(build("continue"), runtime)).what


async def test_a_cancelled_team_passes(runtime):
    team = team_of("broadcast")(runtime, payer(gated=True))
    with pytest.raises(HitlInterrupt) as pause:
        await team.run("go", session_id="s")
    await runtime.runs.cancel(pause.value.run_id)
    await passes(team, runtime)
