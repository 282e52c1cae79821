import asyncio
from contextlib import asynccontextmanager, contextmanager, nullcontext
from pathlib import Path

import pytest

import annalis.harness
from annalis import (
    Ability,
    Agent,
    Grants,
    Handoff,
    HarnessBudgets,
    HarnessDefinition,
    HarnessRuntime,
    InvalidInput,
    Middleware,
    Team,
    ToolContext,
    Worker,
    agent_driver,
    custom_driver,
    registry,
    team_driver,
    todo_list,
    tool,
    workflow_driver,
)
from tests.harness.rig import harness, offered, outcome_of
from tests.stage import Gate, Model, call, fails, output_of, recording
from tests.test_docs import run_examples

PAY = recording("pay", [])


async def test_abilities_give_tools_context_and_middleware_to_an_agent_made_from_options(runtime):
    seen, effects = [], []
    model = Model(offered(seen, call("pay")), "done")
    abilities = [
        Ability("money", tools=[recording("pay", effects)], context="Pay little."),
        Ability("plans", middleware=[todo_list()], context=lambda ctx: f"You serve {ctx.user_id}."),
    ]
    definition = HarnessDefinition("desk", abilities, "Be brief.", {"fast": model})
    desk = HarnessRuntime(definition=definition, driver=agent_driver(model="fast"), runtime=runtime)
    assert (await outcome_of(desk, user_id="ada")).text == "done"
    assert (seen, effects) == ([["write_todos", "pay"]], [("pay", 0)])
    assert {request[0].text for request in model.requests} == {"Be brief.\n\nPay little.\n\nYou serve ada."}


async def test_a_borrowed_agent_keeps_its_own_defaults_and_stays_as_it_was(runtime):
    seen = []
    model = Model(offered(seen))
    agent = Agent(model=model, system_prompt="Mine.", runtime=runtime)
    definition = HarnessDefinition("desk", [Ability("money", [PAY])], "Theirs.", {"main": Model("other")})
    async with HarnessRuntime(definition=definition, driver=agent_driver(agent)) as desk:
        assert (await outcome_of(desk)).text == "done"
    await agent.run("x")
    assert (seen, model.requests[0][0].text) == ([["pay"], []], "Mine.")


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda on: harness(on, None, Ability("b", [PAY]), tools=[PAY]), "tool 'pay'.*'basic'.*'b'"),
        (lambda on: harness(on, agent_driver(tools=[PAY]), tools=[PAY]), "tool 'pay'.*the driver"),
        (lambda on: harness(on, None, Ability("basic")), "ability 'basic' comes twice"),
        (lambda on: harness(on, None, *(Ability(n, resources={"db": open}) for n in "ab")), "resource 'db'"),
        (lambda on: harness(on, None, *(Ability(n, middleware=[Middleware("m")]) for n in "ab")), "middleware 'm'"),
        (lambda on: harness(on, tools=[recording("harness.model", [])]), "reserved"),
        (lambda on: harness(on, agent_driver(model="slow")), "role 'slow'"),
        (lambda on: harness(on, grants=Grants(model_roles=["typo"])), "role 'typo'"),
        (lambda on: harness(on, grants={"tool_ids": []}), "takes a Grants"),
        (lambda on: harness(on, team_driver(Team("t", [Agent(model=Model())], model=Model())), tools=[PAY]), "members"),
        (lambda on: Grants(tool_ids="pay"), "tool_ids"),
        (lambda on: HarnessBudgets(max_tokens=-1), "max_tokens"),
        (lambda on: Ability("a", tools=[print]), "no Tool"),
        (lambda on: custom_driver(print), "async function"),
        (lambda on: workflow_driver(Agent(model=Model())), "no Workflow"),
    ],
)
async def test_clashes_and_mistakes_are_refused_by_name(make, problem, runtime):
    with pytest.raises(InvalidInput, match=problem):
        make(runtime)


def holding(log, broken=False):
    @contextmanager
    def file():
        log.append("+file")
        try:
            yield "the file"
        finally:
            log.append("-file")

    @asynccontextmanager
    async def db():
        if broken:
            raise OSError("no database")
        log.append("+db")
        yield "the db"
        log.append("-db")

    @tool
    def look(ctx: ToolContext) -> str:
        return ctx.invocation_state["resources"]["db"]

    return Ability("store", [look], resources={"file": file, "db": db})


LOOKING = Model(call("look"), lambda asked: asked.messages[-1].text)


async def test_resources_open_once_and_close_in_reverse(runtime):
    async with harness(runtime, None, holding(log := []), model=LOOKING) as desk:
        assert [(await outcome_of(desk)).text for _ in range(2)] == ["the db"] * 2
    assert log == ["+file", "+db", "-db", "-file"]
    with fails("CONFLICT", "closed"):
        await desk.start("x")


async def test_a_resource_that_cannot_open_closes_the_others_and_starts_nothing(runtime):
    with pytest.raises(OSError, match="no database"):
        await harness(runtime, None, holding(log := [], broken=True)).start("x")
    assert (log, await runtime.runs.list()) == (["+file", "-file"], [])


async def test_a_worker_runs_a_harness_with_its_resources(runtime):
    desk = harness(runtime, None, holding([]), model=LOOKING)
    async with Worker([desk.agent]):
        assert (await runtime.runs.wait(await runtime.runs.submit("desk", "x"))).text == "the db"
    await desk.close()


async def test_the_registry_finds_the_harness_and_not_the_agent_inside_it(runtime):
    inner = Agent(name="unruled", model=Model(), runtime=runtime)
    async with HarnessRuntime(definition=HarnessDefinition("ruled"), driver=agent_driver(inner)) as desk:
        assert registry.get("ruled") is desk.agent
        assert [entry.name for entry in registry.describe() if "ruled" in entry.name and entry.served] == ["ruled"]


async def test_closing_is_refused_while_a_run_is_driven(runtime):
    desk = harness(runtime, None, holding(log := []), model=Model(gate := Gate()))
    handle = await desk.start("x")
    with fails("CONFLICT", "driving"):
        await desk.close()
    gate.opened.set()
    assert (await handle.result()).status == "completed" and "-db" not in log
    await desk.close()
    assert log[-1] == "-file"


def test_the_package_is_imported_on_first_use():
    source = "import annalis; print('annalis.harness' in sys.modules, annalis.Ability.__name__, hasattr(annalis, 'x'))"
    assert output_of(source) == "False Ability False\n"
    assert set(annalis.harness.__all__) < set(annalis.__all__)


def test_the_example(tmp_path):
    example = Path(__file__).parents[2] / "examples/harness.py"
    output = output_of("import runpy; runpy.run_path(sys.argv[1], run_name='__main__')", example, cwd=tmp_path)
    assert output.splitlines() == [
        "awaiting_input: The agent asks: Refund 20 for order 7?",
        "completed: Refunded 20 for order 7.",
    ]


async def test_the_manual(runtime, monkeypatch):
    model = Model("ok [1]")
    names = await run_examples("docs/harness.md", model, monkeypatch, runtime=runtime, search=recording("search", []))
    assert (names["outcome"].text, names["final"].text) == ("ok [1]", "ok [1]")


@pytest.mark.parametrize("raises", [False, True])
async def test_leaving_waits_for_a_run_without_a_handle_or_keeps_its_error(runtime, raises):
    desk = harness(runtime, model=Model(gate := Gate()))
    with pytest.raises(KeyError) if raises else nullcontext():
        async with desk:
            run = asyncio.create_task(desk.agent.run("x"))
            await gate.reached.wait()
            if raises:
                raise KeyError
            asyncio.get_running_loop().call_later(0.6, gate.opened.set)  # Later than `close` would give up.
    gate.opened.set()
    assert ((await run).text, desk.agent.closed) == ("done", not raises)


async def test_a_handoff_target_cannot_be_closed_under_a_harness(runtime):
    target = Agent(name="b", model=Model(gate := Gate()))
    desk = harness(runtime, agent_driver(handoff=Handoff([target])), model=Model(call("transfer_to_agent", agent="b")))
    handle = await desk.start("x")
    await gate.reached.wait()
    with fails("CONFLICT", "busy"):
        await target.close()
    gate.opened.set()
    assert (await handle.result()).status == "completed"
