import ast
import inspect
import re
from decimal import Decimal
from pathlib import Path

import pytest

import annalis
from annalis import ModelCompletion, TokenUsage
from ops import catalogue
from tests.accounting.shop import EXAMPLE
from tests.stage import Model, call, events, recording

ROOT = Path(__file__).parents[1]


def test_the_catalogue_is_current():
    assert catalogue.PAGE.read_text() == catalogue.page(), "Run: python ops/catalogue.py"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        headings = re.findall("^#+ (.*)", (page.parent / target).read_text(errors="ignore"), re.MULTILINE)
        assert anchor in ["", *(heading.lower().replace(",", "").replace(" ", "-") for heading in headings)]


async def run_examples(page, model, monkeypatch, **names):
    """Run a page's Python blocks, with a scripted model in the place of the paid one."""
    if model:
        monkeypatch.setattr("annalis.providers.factory.init_chat_model", lambda spec: model)
    for source in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        code = compile(source, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(running := eval(code, names)):
            await running
    return names


async def test_the_readme_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Model(call("refund", order="7", amount=20), lambda options: options.messages[-1].text)
    assert (await run_examples("README.md", model, monkeypatch))["result"].text == "Refunded 20.0 for order 7."


async def test_the_manual_examples(store_url, runtime, monkeypatch, capsys):
    monkeypatch.setenv("ANNALIS_STORE", store_url)
    async with annalis.default_runtime():
        names = await run_examples("docs/agents.md", Model(call("weather", city="Oslo"), "Mild"), monkeypatch)
    assert names["agent"].state.get("last_city") == "Oslo"

    await run_examples("docs/runtime.md", None, monkeypatch, runtime=runtime)
    assert capsys.readouterr().out.count("tool.completed") == 2

    @annalis.tool
    def pay() -> str:
        raise TimeoutError

    agent = annalis.Agent(model=Model(call("pay"), "ok"), tools=[pay], runtime=runtime)
    with pytest.raises(annalis.OutcomeUnknown):
        await agent.run("x")
    await run_examples("docs/durability.md", None, monkeypatch, runtime=runtime, agent=agent)
    assert (await events(runtime))[-1].type == "run.completed"


async def test_the_examples_of_costs_and_budgets(runtime, monkeypatch):
    async def send(dialect, options):
        return ModelCompletion(text="ok", usage=usage.pop(0))

    usage = [EXAMPLE, TokenUsage(output_tokens=1000)]

    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setattr("annalis.providers.openai.dialect.ResponsesFirst.send", send)
    names = await run_examples("docs/costs.md", None, monkeypatch, runtime=runtime)
    assert (names["result"].costs.total, (await runtime.costs.query()).total) == (Decimal("0.072"), Decimal("0.252"))
    agent = (await run_examples("docs/budgets.md", None, monkeypatch, runtime=runtime))["agent"]
    assert [(each.name, each.spent) for each in await runtime.budgets.list()] == [
        ("tenant/USD/month", Decimal("0.252"))
    ]
    assert (await agent.run("x")).costs.total == Decimal("0.01")


async def test_the_examples_of_control_and_compaction(runtime, monkeypatch):
    paid = []
    model = Model([call("refund", n=5), call("refund", n=500)], "done")
    await run_examples("docs/control.md", model, monkeypatch, runtime=runtime, refund=recording("refund", paid))
    assert paid == [("refund", 5), ("refund", 100)]
    agent = (await run_examples("docs/compaction.md", Model(), monkeypatch, runtime=runtime))["agent"]
    assert (await agent.run("x")).text == "done"


async def test_the_examples_of_workers_and_projections(runtime, store_url, monkeypatch):
    agent = annalis.Agent(
        name="support", model=Model(call("look"), "ok"), tools=[recording("look", [])], runtime=runtime
    )
    assert (await run_examples("docs/fleet.md", None, monkeypatch, runtime=runtime, agent=agent))["result"].text == "ok"
    monkeypatch.setenv("ANNALIS_STORE", store_url)
    assert (await run_examples("docs/projections.md", None, monkeypatch))["rows"] == [("look", 1)]


async def test_the_examples_of_forks_verification_and_erasure(runtime, monkeypatch):
    agent = annalis.Agent(model=Model(), runtime=runtime)
    await agent.run("x", session_id="s1")
    for page in ("forks", "verification", "privacy"):
        names = await run_examples(f"docs/{page}.md", None, monkeypatch, runtime=runtime, agent=agent)
    assert len(await names["runtime"].sessions.list()) == 5 and await runtime.sessions.messages("s1") == []
