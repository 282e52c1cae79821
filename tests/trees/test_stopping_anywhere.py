"""The process dies in the place of each commit in turn, and another finishes the run."""

import itertools
import json

import pytest

from annalis import (
    Agent,
    AgentStep,
    FunctionStep,
    GraphStep,
    HitlInterrupt,
    OutcomeUnknown,
    RepeatStep,
    Runtime,
    SleepStep,
    Team,
    Workflow,
)
from tests.stage import Model, call, crashing, recording
from tests.trees.cast import chain, leader, relay
from tests.trees.test_handoff import from_its_turn


def payer(name, effects, gated=False):
    return relay(name, recording(f"pay_{name}", effects, requires_approval=gated))


def team(mode):
    def build(on, effects):
        if mode == "handoff":
            first = Agent(
                name="a",
                model=Model([call("transfer_to_agent", agent="b"), call("pay_a")]),
                tools=[recording("pay_a", effects)],
            )
            second = Agent(
                name="b",
                model=from_its_turn(call("pay_b"), "done"),
                tools=[recording("pay_b", effects, requires_approval=True)],
            )
            return Team("t", [first, second], mode=mode, runtime=on)
        model = leader(json.dumps([{"member_id": name, "task": "x"} for name in "ab"]), "b", ["CONSENSUS: done"])
        return Team("t", [payer("a", effects), payer("b", effects, gated=True)], mode=mode, model=model, runtime=on)

    return build


def graph(on, effects):
    def pays(name, *needs, **options):
        async def run(state):
            effects.append((name, state.get("round", 0)))

        return FunctionStep(name, run, depends_on=needs, **options)

    async def count(state):
        return {"round": state.get("round", 0) + 1}

    async def more(state):
        return state.get("round", 0) < 2

    steps = [
        pays("left"),
        pays("right", requires_approval=True),
        AgentStep("agent", payer("a", effects), depends_on=["left"]),
        RepeatStep(
            "twice", [FunctionStep("count", count, effect="read"), pays("each")], more, 3, depends_on=["left", "right"]
        ),
        SleepStep("nap", 0.001),
    ]
    return Workflow("w", [GraphStep("g", steps), FunctionStep("end", count, effect="read")], runtime=on)


TREES = {
    "three levels": lambda on, effects: chain(on, [recording("pay", effects, requires_approval=True)]),
    "graph": graph,
    **{mode: team(mode) for mode in ("coordinate", "route", "broadcast", "collaborate", "handoff")},
}


async def finish(agent, effects):
    """As a patient operator would, who can look up what has been paid."""
    while True:
        try:
            return await agent.run("go", session_id="s", run_id="r")
        except HitlInterrupt as pause:
            await agent.runtime.approvals.approve(pause.requests[0].id)
        except OutcomeUnknown as unknown:
            doubt = unknown.calls[0]
            starts = [each async for each in agent.runtime.events(types="tool.started") if each.data.tool == doubt.tool]
            happened = sum(name == doubt.tool for name, _ in effects) == len({each.data.call_id for each in starts})
            await agent.runtime.runs.reconcile(
                doubt.id,
                "done" if happened else "retry",
                result=f"{doubt.tool} 0 ok" * doubt.tool.startswith("pay") or None,
            )


@pytest.mark.parametrize("tree", TREES)
async def test_each_effect_happens_once_and_the_result_is_the_same(tree, tmp_path):
    async with Runtime("memory://") as runtime:
        wanted = await finish(TREES[tree](runtime, whole := []), whole)
    for commits in itertools.count():
        url, effects = f"sqlite:///{tmp_path}/{commits}.db", []
        async with crashing(url, commits) as dying:
            await finish(TREES[tree](dying, effects), effects)
        async with Runtime(url) as runtime:
            result = await finish(TREES[tree](runtime, effects), effects)
            assert (result.text, result.structured_response, sorted(effects)) == (
                wanted.text,
                wanted.structured_response,
                sorted(whole),
            )
            assert {run.status for run in await runtime.runs.list()} == {
                "completed"
            } and await runtime.approvals.list_pending() == []
            assert (
                result.usage == wanted.usage and result.costs.charge_count == (await runtime.costs.usage("s")).attempts
            )
        if not dying.crashed:
            break
    assert commits > 5
