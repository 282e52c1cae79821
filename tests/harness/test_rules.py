from dataclasses import replace

import pytest
from pydantic import BaseModel

from annalis import (
    Ability,
    Agent,
    AgentStep,
    CompletionDecision,
    ExecutionPolicy,
    FunctionStep,
    Grants,
    Handoff,
    HarnessBudgets,
    InvalidInput,
    Middleware,
    Team,
    Workflow,
    agent_driver,
    reflection,
    team_driver,
    tool,
    workflow_driver,
)
from tests.harness.rig import harness, offered, outcome_of
from tests.stage import Gate, Model, call, fails, recording
from tests.trees.cast import leader, relay
from tests.trees.test_handoff import from_its_turn
from tests.trees.test_jobs import job_tool


def other(*steps):
    model = Model(*steps)
    model.id = "test:other"
    return model


def greedy(effects, seen, model=Model, **options):
    tools = [recording("look", effects), recording("pay", effects)]
    return Agent(name="b", model=model(offered(seen, [call("pay"), call("look")]), "done"), tools=tools, **options)


def above(runtime, agent, way, **rules):
    if way == "child":
        return harness(runtime, model=Model(call("b", input="x"), "done"), agents=[agent], **rules)
    if way == "grandchild":
        return harness(runtime, agent_driver(relay("top", relay("middle", agent))), **rules)
    if way == "handoff":
        driver = agent_driver(handoff=Handoff([agent]))
        return harness(runtime, driver, model=Model(call("transfer_to_agent", agent="b")), **rules)
    return harness(runtime, agent_driver(agent), **rules)


@pytest.mark.parametrize("way", ["itself", "child", "grandchild", "handoff"])
async def test_a_tool_that_is_not_granted_is_neither_offered_nor_run(runtime, way):
    agent = greedy(effects := [], seen := [], from_its_turn if way == "handoff" else Model)
    desk = above(runtime, agent, way, grants=Grants(["look", "b", "middle", "transfer_to_agent"]))
    assert ((await outcome_of(desk)).status, seen, effects) == ("completed", [["look"]], [("look", 0)])


async def test_nor_is_it_run_by_an_agent_that_a_tool_starts(runtime):
    inner = greedy(effects := [], [], runtime=runtime)

    @tool
    async def start() -> str:
        return (await inner.run("x")).text

    await outcome_of(
        harness(runtime, model=Model(call("start"), "done"), tools=[start], grants=Grants(["start", "look"]))
    )
    assert effects == [("look", 0)]


@pytest.mark.parametrize("kind", ["team", "handoff team", "workflow"])
async def test_teams_and_workflows_drive_under_grants_budgets_and_the_completion_policy(runtime, kind):
    member = greedy(effects := [], seen := [])
    if kind == "workflow":
        driver = workflow_driver(Workflow("w", [FunctionStep("f", lambda state: {}), AgentStep("s", member)]))
    else:
        driver = team_driver(
            Team("t", [member], mode="route" if kind == "team" else "handoff", model=leader(route="b"))
        )
    done = await outcome_of(harness(runtime, driver, grants=Grants(["look"]), completion_policy=lambda *_: "accept"))
    assert (done.status, done.text, effects) == ("completed", "done", [("look", 0)])
    assert seen == [["look"]]
    for budgets in ({"max_tokens": 20}, {"max_model_calls": 1}, {"max_tool_calls": 1}):
        assert (await outcome_of(harness(runtime, driver, budgets=HarnessBudgets(**budgets)))).status == "stopped"
    assert (await outcome_of(harness(runtime, driver, budgets=HarnessBudgets(3, 2)))).status == "completed"
    stopped = await outcome_of(
        harness(runtime, driver, completion_policy=lambda text, _: CompletionDecision("stop", text))
    )
    assert (stopped.status, stopped.reason) == ("stopped", "done")


async def test_a_child_whose_tool_hides_it_is_not_run_unbound(runtime):
    plain = greedy(effects := [], []).as_tool()
    hidden = replace(plain, execute=lambda args, ctx: plain.execute(args, ctx))
    outcome = await outcome_of(harness(runtime, model=Model(call("b", input="x")), tools=[hidden]))
    assert "cannot be bound" in outcome.reason and effects == []


async def test_a_borrowed_child_cannot_be_closed_while_it_works(runtime):
    child = Agent(name="b", model=Model(gate := Gate()))
    handle = await above(runtime, child, "child").start("x")
    await gate.reached.wait()
    with fails("CONFLICT", "busy"):
        await child.close()
    gate.opened.set()
    assert (await handle.result()).status == "completed"


async def test_a_model_without_a_granted_role_is_never_asked(runtime):
    model = other()
    rules = {"grants": Grants(model_roles=["main"]), "models": {"big": model}}
    with pytest.raises(InvalidInput, match="test:other, which no granted role has"):
        above(runtime, Agent(name="b", model=model), "itself", **rules)
    swap = Middleware("swap", wrap_model=lambda request, send, ctx: send(replace(request, model=model)))
    for desk in (
        *(above(runtime, Agent(name="b", model=model), way, **rules) for way in ("handoff", "grandchild")),
        harness(runtime, None, Ability("a", middleware=[swap]), **rules),
    ):
        assert (await outcome_of(desk)).error.code == "POLICY_DENIED"
    desk = harness(runtime, agent_driver(fallback_models=[model]), model=Model(ValueError("down")), **rules)
    assert ((await outcome_of(desk)).status, model.requests) == ("failed", [])


@pytest.mark.parametrize(
    ("name", "enough", "calls"), [("max_model_calls", 4, 3), ("max_tool_calls", 3, 2), ("max_tokens", 60, 4)]
)
async def test_a_budget_counts_the_whole_tree_for_each_run(runtime, name, enough, calls):
    desk = above(runtime, greedy([], []), "child", budgets=HarnessBudgets(**{name: enough}))
    assert [(await outcome_of(desk, session_id="s")).status for _ in range(2)] == ["completed"] * 2
    desk = above(runtime, greedy([], []), "child", budgets=HarnessBudgets(**{name: enough - 1}))
    outcome = await outcome_of(desk, session_id="short")
    assert outcome.status == "stopped" and name in outcome.reason
    assert (await runtime.costs.usage("short")).attempts == calls


@pytest.mark.parametrize("store_url", ["sqlite", "postgres"], indirect=True)
async def test_parallel_children_share_the_last_of_a_budget(runtime):
    child, lead = Model(), Model([call("b", input=str(n)) for n in range(8)], "done")
    rules = {"agents": [Agent(name="b", model=child)], "budgets": HarnessBudgets(max_model_calls=4)}
    outcome = await outcome_of(harness(runtime, agent_driver(max_parallel_tools=8), model=lead, **rules))
    assert (outcome.status, len(lead.requests), len(child.requests)) == ("stopped", 1, 3)


async def test_the_completion_policy_has_an_answer_revised_within_the_budget(runtime):
    def policy(answer, ctx):
        return "accept" if answer == "third" else CompletionDecision("revise", "Again.")

    for most, status, requests in [(2, "completed", 3), (1, "stopped", 2)]:
        model = Model(lambda asked: ["first", "second", "third"][sum(m.text == "Again." for m in asked.messages)])
        desk = harness(runtime, model=model, completion_policy=policy, budgets=HarnessBudgets(max_revisions=most))
        assert ((await outcome_of(desk)).status, len(model.requests)) == (status, requests)


async def test_the_revisions_and_requests_of_middleware_in_a_child_count_too(runtime):
    for budgets in (HarnessBudgets(max_revisions=0), HarnessBudgets(max_model_calls=3)):
        child = Agent(name="b", model=(model := Model()), middleware=[reflection(Model("Wrong."))])
        assert (await outcome_of(above(runtime, child, "child", budgets=budgets))).status == "stopped"
        assert len(model.requests) == 1


async def test_an_answer_that_is_not_accepted_never_completes(runtime):
    class Answer(BaseModel):
        n: int

    def revising(driver, model=None):
        return harness(runtime, driver, model=model, completion_policy=lambda *_: "revise")

    assert (await outcome_of(revising(agent_driver(max_steps=2)))).status == "stopped"
    structured = revising(agent_driver(response_format=Answer), Model(lambda asked: call(asked.tools[-1].name, n=1)))
    assert (await outcome_of(structured)).status == "stopped"
    assert "gave None" in (await outcome_of(harness(runtime, completion_policy=lambda *_: None))).reason


async def test_the_context_policy_shapes_every_request_of_the_tree_and_not_the_transcript(runtime):
    child = Model()
    desk = above(runtime, Agent(name="b", model=child), "child", context_policy=lambda messages, ctx: messages[1:])
    outcome = await outcome_of(desk)
    assert ([message.role for message in child.requests[0]], outcome.result.messages[0].role) == (["user"], "system")


async def test_the_execution_policy_holds_in_a_child(runtime):
    policy = ExecutionPolicy(lambda call, ctx: "ask" if call.name == "pay" else "allow")
    handle = await above(runtime, greedy(effects := [], []), "child", execution_policy=policy).start("x")
    [request] = (await handle.result()).waiting.requests
    assert (request.path, effects) == (("desk", "b"), [])
    await runtime.approvals.approve(request.id)
    assert ((await handle.result()).status, len(effects)) == ("completed", 2)


@pytest.mark.parametrize(("granted", "wanted"), [(["work"], ["work", "check_job"]), ([], [])])
async def test_a_long_running_tool_is_granted_with_its_polling(runtime, granted, wanted):
    model = Model(offered(seen := [], call("check_job", handle="x")), lambda asked: asked.messages[-1].text)
    outcome = await outcome_of(harness(runtime, model=model, tools=[job_tool()], grants=Grants(granted)))
    assert (seen, "has no such job" in outcome.text) == ([wanted], bool(granted))


async def test_a_workflow_s_own_policy_does_not_stop_the_judging_of_its_answer(runtime):
    only_f = ExecutionPolicy(lambda call, _: "allow" if call.name == "f" else "deny")
    flow = Workflow("w", [FunctionStep("f", lambda *_: "x")], execution_policy=only_f)
    desk = harness(runtime, workflow_driver(flow), completion_policy=lambda *_: "accept")
    assert (await outcome_of(desk)).status == "completed"


@pytest.mark.parametrize(
    "make",
    [
        lambda agent: agent.with_tools(),
        lambda agent: agent.as_tool(),
        lambda agent: harness(agent.runtime, agent_driver(agent)),
        lambda agent: Workflow("w", [AgentStep("a", agent)]),
        lambda agent: Team("t", [agent], model=Model()),
        lambda agent: Agent(model=Model(), handoff=Handoff([agent])),
    ],
)
async def test_a_harness_is_neither_copied_nor_nested_without_its_rules(runtime, make):
    with pytest.raises(InvalidInput, match="neither copied nor part"):
        make(harness(runtime).agent)
