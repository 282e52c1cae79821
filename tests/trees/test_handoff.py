import asyncio

import pytest

from annalis import (
    Agent,
    ApprovalOptions,
    ExecutionPolicy,
    Handoff,
    HandoffTarget,
    HitlInterrupt,
    InvalidInput,
    TokenBudgets,
    ToolContext,
    ToolRejection,
    collect_stream,
    tool,
)
from tests.stage import Model, call, fails, recording, types


def transfer(to):
    return call("transfer_to_agent", agent=to, reason="not mine")


def from_its_turn(*steps):
    """A model whose steps count from the handoff."""

    def step(asked):
        since = max((i for i, each in enumerate(asked.messages) if each.text.startswith("Transferred")), default=0)
        found = steps[min(sum(each.role == "assistant" for each in asked.messages[since:]), len(steps) - 1)]
        return found(asked) if callable(found) else found

    return Model(step)


@tool(effect="read")
async def note(ctx: ToolContext) -> str:
    ctx.state.set("seen", [*ctx.state.get("seen", []), (f"{ctx.agent_name} {ctx.deps}")])
    return "noted"


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_target_goes_on_with_the_history_and_the_state_after_the_siblings(runtime, streamed):
    def answer(asked):
        asked.on_token("refunded")
        return "refunded"

    reasons = []
    billing = Agent(
        name="billing",
        system_prompt="Bill.",
        model=from_its_turn(call("note"), answer),
        tools=[note],
        deps=lambda *_: "ledger",
    )
    target = HandoffTarget(billing, on_handoff=lambda reason, ctx: reasons.append((reason, ctx.state.get("seen"))))
    front = Agent(
        name="front",
        model=Model([transfer("billing"), call("note")]),
        tools=[note],
        handoff=Handoff([target]),
        max_steps=1,
        runtime=runtime,
    )
    if streamed:
        collected = await collect_stream(front.stream("refund"))
        assert [each.delta for each in collected["events"] if each.type == "token"] == ["refunded"]
    result = collected["result"] if streamed else await front.run("refund")

    assert (result.text, result.handoff_chain, result.final_agent) == ("refunded", ["front", "billing"], "billing")
    assert reasons == [("not mine", ["front None"])] and front.state.get("seen") == ["front None", "billing ledger"]
    assert [each.text for each in billing.options.model.requests[0]][:2] == ["Bill.", "refund"]
    assert (await runtime.sessions.request(front.session_id)).messages == billing.options.model.requests[-1]
    assert {name: each.attempts for name, each in (await runtime.costs.usage(group_by="agent")).groups.items()} == {
        "front": 1,
        "billing": 2,
    }
    await front.run("more")
    assert len(front.options.model.requests) == 2


async def test_the_right_agent_goes_on_after_a_restart_under_both_policies(runtime, elsewhere):
    effects = []

    def front(on, targets=None):
        tools = [recording("pay", effects), recording("drop", effects)]
        own = ExecutionPolicy(lambda call, _: "ask" if call.name == "pay" else "allow")
        billing = Agent(
            name="billing", model=from_its_turn([call("drop"), call("pay")], "done"), tools=tools, execution_policy=own
        )
        policy = ExecutionPolicy(lambda call, _: "deny" if call.name == "drop" else "allow")
        return Agent(
            name="front",
            model=Model(transfer("billing")),
            handoff=Handoff(targets or [billing]),
            execution_policy=policy,
            runtime=on,
        )

    with pytest.raises(HitlInterrupt) as pause:
        await front(runtime).run("go", session_id="s")
    await runtime.approvals.approve(pause.value.requests[0].id)
    with fails("DEFINITION_CHANGED", "handed to 'billing'"):
        await front(elsewhere, [Agent(name="other", model=Model())]).resume("s")
    result = await (second := front(elsewhere)).resume("s")
    assert (result.final_agent, effects, second.options.model.requests) == ("billing", [("pay", 0)], [])
    assert (await runtime.runs.wait(result.run_id)).handoff_chain == ["front", "billing"]


async def test_cycles_the_limit_a_failed_sibling_and_two_transfers_are_refused(runtime):
    def refusal(asked):
        return asked.messages[-1].text

    def agent(name, calls, *targets, most=5, **options):
        @tool
        async def fail() -> str:
            raise ToolRejection("no")

        late = [HandoffTarget(lambda each=each: agents[each], name=each) for each in targets]
        agents[name] = Agent(
            name=name,
            model=from_its_turn(calls, refusal),
            tools=[fail],
            handoff=Handoff(late, most),
            runtime=runtime,
            **options,
        )
        return agents[name]

    agents = {}
    agent("b", transfer("a"), "a"), agent("c", transfer("b"), "b")
    for first, why, chain in [
        (lambda: agent("a", transfer("b"), "b"), "a has already had", ["a", "b"]),
        (lambda: agent("a", transfer("c"), "c", most=1), "handed off 1 time", ["a", "c"]),
        (lambda: agent("a", [call("fail"), transfer("b")], "b"), "another call of this reply failed", ["a"]),
        (lambda: agent("a", [transfer("b"), transfer("c")], "b", "c"), "Refused", ["a"]),
        (lambda: agent("a", transfer("nobody"), "b"), "Invalid args", ["a"]),
    ]:
        result = await first().run("go")
        assert why in result.text and result.handoff_chain == chain
    assert (await types(runtime)).count("run.handed_off") == 2
    with fails("BUDGET_EXCEEDED"):
        await agent("a", transfer("c"), "c", budgets=TokenBudgets(max_tokens=20)).run("go")


def test_targets_that_cannot_be():
    one = Agent(name="one", model=Model())
    for targets in ([], [one, one], [one, Agent(name="one", model=Model())], ["one"], [HandoffTarget(lambda: one)]):
        with pytest.raises(InvalidInput):
            Handoff(targets)


@pytest.mark.parametrize("policy", ["all", ["pay"]])
async def test_the_first_agents_approval_rules_hold(runtime, policy):
    pay = recording("pay", effects := [])
    target = Agent(name="b", model=Model("unused", call("pay"), "done"), tools=[pay])
    front = Agent(
        model=Model(call("transfer_to_agent", agent="b")),
        tools=[pay],
        handoff=Handoff([target]),
        approval=ApprovalOptions(policy=policy, on_approval=lambda asked: asked.tool != "pay"),
        runtime=runtime,
    )
    assert (await front.run("go")).final_agent == "b"
    assert effects == []


@pytest.mark.parametrize("limit", [{"max_tool_calls": 3}, {"budgets": TokenBudgets(deadline_ms=200)}])
async def test_the_first_agents_limits_of_calls_and_time_hold(runtime, limit):
    async def slowly(asked):
        await asyncio.sleep(0.05)
        return call("pay")

    target = Agent(name="b", model=Model(slowly), tools=[recording("pay", effects := [])], max_steps=50)
    front = Agent(
        model=Model(call("transfer_to_agent", agent="b")), handoff=Handoff([target]), runtime=runtime, **limit
    )
    with fails("BUDGET_EXCEEDED"):
        await front.run("go")
    assert len(effects) <= 4
