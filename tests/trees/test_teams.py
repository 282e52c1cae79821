import json
from decimal import Decimal

import pytest

from annalis import (
    Agent,
    Handoff,
    HitlInterrupt,
    InvalidInput,
    MediaBlock,
    Team,
    TextBlock,
    TokenBudgets,
    collect_stream,
)
from tests.audit.logs import PRICES
from tests.stage import Model, call, fails, recording
from tests.trees.cast import last_input, leader, relay


def member(name, *steps):
    return Agent(name=name, description=f"Knows {name}.", model=Model(*steps or [f"{name} says"]))


async def test_coordinate_gives_tasks_in_order_and_merges(runtime):
    plan = json.dumps([{"member_id": "b", "task": "first"}, {"memberId": "a", "task": "second"}])
    a, b = member("a"), member("b")
    team = Team("t", [a, b], model=(model := leader(plan=f"```json\n{plan}\n```")), cost=PRICES, runtime=runtime)
    result = await team.run("job")
    assert result.text == "merged [b] b says [a] a says" and result.costs.total == 4 * Decimal("0.00002")
    assert (
        a.options.model.requests[0][-1].text == "second\n\nResults so far:\n\n[b] b says"
        and "- a: Knows a." in model.requests[0][0].text
    )

    await team.run("and now?")
    assert "[user] job\n[assistant] merged" in model.requests[2][-1].text


async def test_route_streams_the_chosen_members_answer_and_passes_media_on(runtime):
    def speak(asked):
        for token in ("b ", "says"):
            asked.on_token(token)
        return "b says"

    team = Team(
        "t", [member("a"), b := member("b", speak)], mode="route", model=leader(route="**B**."), runtime=runtime
    )
    picture = MediaBlock(type="image", data=b"\x00\xff", media_type="image/png")
    collected = await collect_stream(team.stream([TextBlock(text="what is it?"), picture]))
    assert (
        "".join(each.delta for each in collected["events"] if each.type == "token")
        == collected["result"].text
        == "b says"
    )
    assert b.options.model.requests[0][-1].content == [TextBlock(text="what is it?"), picture]


async def test_a_leader_gets_one_more_try(runtime):
    learner = Model(lambda asked: "a" if "could not be used" in last_input(asked) else "nobody")
    assert (await Team("t", [member("a")], mode="route", model=learner, runtime=runtime).run("x")).text == "a says"
    for mode in ("route", "coordinate", "collaborate"):
        with fails("STRUCTURED_INVALID", "It said: nobody"):
            await Team("t", [member("a")], mode=mode, model=Model("nobody"), runtime=runtime).run("x")


async def test_broadcast_reports_a_failed_member_unless_all_fail(runtime):
    broken = member("b", RuntimeError("down"))
    result = await Team("t", [member("a"), broken], mode="broadcast", model=leader(), runtime=runtime).run("x")
    assert result.text == "merged [a] a says [b] (failed, and gave no answer)"
    with fails("STEP_FAILED", "down"):
        await Team("t", [broken], mode="broadcast", model=leader(), runtime=runtime).run("x")
    with fails("BUDGET_EXCEEDED"):
        await Team(
            "t",
            [member("a"), member("b")],
            mode="broadcast",
            model=leader(),
            budgets=TokenBudgets(max_tokens=20),
            runtime=runtime,
        ).run("x")


async def test_collaborate_goes_round_until_consensus_or_its_limit(runtime):
    a = member("a", lambda asked: "again: yes" if "Now settle this: why?" in last_input(asked) else "yes")
    agreeing = leader(verdicts=["FOLLOW_UP: why?", "**CONSENSUS:** yes"])
    assert (await Team("t", [a], mode="collaborate", model=agreeing, runtime=runtime).run("x")).text == "yes"
    team = Team("t", [a], mode="collaborate", model=leader(verdicts=["FOLLOW_UP: why?"]), max_rounds=2, runtime=runtime)
    assert (await team.run("x")).text == "merged [a] again: yes" and len(a.options.model.requests) == 4


async def test_handoff_starts_with_the_first_member(runtime):
    team = Team(
        "t",
        [member("a", call("transfer_to_agent", agent="b")), member("b")],
        mode="handoff",
        cost=PRICES,
        runtime=runtime,
    )
    result = await team.run("x")
    assert (result.text, result.handoff_chain, result.costs.total) == ("b says", ["a", "b"], 2 * Decimal("0.00002"))
    assert [run.agent for run in await runtime.runs.list()] == ["t"]


async def test_members_approvals_are_all_shown_and_decided_in_any_order(runtime):
    effects = []
    members = [relay(name, recording(f"pay_{name}", effects, requires_approval=True)) for name in "ab"]
    team = Team("t", members, mode="broadcast", model=leader(), runtime=runtime)
    with pytest.raises(HitlInterrupt) as pause:
        await team.run("x")
    first, second = pause.value.requests
    assert (first.path, second.path) == (("t", "a"), ("t", "b"))
    with fails("CONFLICT", "asks no question"):
        await runtime.runs.steer(pause.value.run_id, "hurry")
    await runtime.approvals.approve(second.id)
    with pytest.raises(HitlInterrupt):
        await team.resume()
    await runtime.approvals.deny(first.id)
    assert "denied" in (await team.resume()).text and effects == [("pay_b", 0)]


@pytest.mark.parametrize("members", [[], ["ghost"], [member("a"), member("a")], [member("t")], [member("t_leader")]])
def test_members_that_cannot_be(members):
    with pytest.raises(InvalidInput):
        Team("t", members, model=Model())


async def test_a_member_keeps_its_own_handoff_targets(runtime):
    outsider = Agent(name="outsider", model=Model("from outside"))
    first = Agent(name="a", model=Model(call("transfer_to_agent", agent="outsider")), handoff=Handoff([outsider]))
    team = Team("t", [first, Agent(name="b", model=Model())], mode="handoff", runtime=runtime)
    assert (await team.run("go")).text == "from outside"
