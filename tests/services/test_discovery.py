import asyncio
import signal

from annalis import Runtime
from tests.http.serving import answer
from tests.services.shell import Shell
from tests.services.test_serve import server

APP = """
from annalis import Agent, FunctionStep, Team, Workflow, registry, tool
from tests.stage import Model, call

hired = []

@tool(requires_approval=True)
def pay() -> str:
    return "paid"

def hire(state):
    hired.append(Agent(name=state["input"]["name"], model=Model("Here")))
    registry.add(hired[-1])
    return {"output": "Hired " + hired[-1].name}

payer = Agent(name="payer", model=Model(call("pay"), "Paid"), tools=[pay])
team = Team("crew", [payer], mode="route", model=Model("payer"))
flow = Workflow("hiring", [FunctionStep("hire", hire)])
twins = [Agent(name="twin", model=Model()) for _ in range(2)]
"""


def test_teams_and_workflows_run_from_a_bare_file(annalis: Shell) -> None:
    (annalis.folder / "app.py").write_text(APP)
    paused = annalis("run", "app.py", "x", "--agent", "crew", status=3)
    annalis(*paused.hint("approvals approve"))
    assert annalis(*paused.hint("resume")).out == "Paid\n"
    assert annalis("chat", "app:flow", input='{"name": "ann"}\n').out == "Hired ann\n"
    assert "ambiguous" in annalis.refusal("run", "app", "x", "--agent", "twin", status=2)


async def test_serve_finds_what_a_module_registers_then_and_later(annalis: Shell) -> None:
    (annalis.folder / "app.py").write_text(APP)
    async with server(annalis, "app") as (process, http), Runtime(annalis.store) as runtime:
        assert [each["name"] for each in (await answer(http.get("/agents")))["items"]] == ["crew", "hiring"]
        waiting = await runtime.runs.submit("bob", "x")
        await answer(http.post("/runs", json={"agent": "hiring", "input": '{"name": "bob"}'}), 202)
        async with asyncio.timeout(30):
            assert (await runtime.runs.wait(waiting)).text == "Here"
        process.send_signal(signal.SIGTERM)
        assert await asyncio.to_thread(process.wait) == 0
