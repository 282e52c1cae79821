"""The story and the report of a session with child runs."""

import re
from contextlib import suppress

import pytest

from annalis import (
    Agent,
    FunctionStep,
    Handoff,
    HitlInterrupt,
    Runtime,
    SignalRequired,
    SignalStep,
    SleepStep,
    Workflow,
)
from annalis.kernel.ids import Stream
from annalis.services.report.audit import audit
from annalis.services.report.page import page
from annalis.services.report.tree import Tree
from tests.services.shell import Shell
from tests.services.test_replay import HOSTILE, PRICED
from tests.stage import Model, call, events, recording, sql
from tests.trees.cast import chain


async def paid(runtime, text="go", resume=True):
    root = chain(runtime, [recording("pay", [], requires_approval=True)], cost=PRICED)
    with pytest.raises(HitlInterrupt) as pause:
        await root.run(text, session_id="s")
    await runtime.approvals.approve(pause.value.requests[0].id, actor="ann")
    if resume:
        await root.resume("s")
    return pause.value.requests[0].child_run_id


def tree(runtime, at=None):
    return Tree(runtime, Stream.session("s", "default"), at)


async def told(runtime, at=None):
    story = tree(runtime, at)
    return [*[line async for line in story.lines()], story.total()]


def outline(lines, *kinds):
    return [f"{''.join(line.path)}:{line.kind}" for line in lines if line.kind in kinds]


async def test_each_child_is_told_under_its_call_and_the_totals_are_the_ledgers(runtime):
    leaf = await paid(runtime)
    *lines, total = await told(runtime)
    assert " ".join(outline(lines, "tool", "approval", "waiting", "woken", "result")) == (
        ":tool ab:tool abc:approval ab:waiting :waiting abc:approval ab:woken :woken "
        ":tool ab:tool abc:tool abc:result ab:result :result"
    )
    [decision] = [line for line in lines if line.verdict]
    assert (decision.actor, decision.session_id) == ("ann", leaf) and str(decision).startswith("b | c | ")
    assert {line.child_run_id for line in lines if line.path == ("a", "b")} == {None, leaf}
    assert total.cost.total == (await runtime.costs.query(session_id="s")).total == lines[-1].cost.total > 0
    assert total.text.startswith("1 run and 2 child runs, 6 attempts: 60 tokens in")


async def test_a_decision_is_told_before_anybody_resumes_and_a_cancel_under_its_call(runtime):
    await paid(runtime, resume=False)
    assert outline(await told(runtime), "approval", "woken")[-3:] == ["abc:approval", "ab:woken", ":woken"]
    await runtime.runs.cancel((await events(runtime, "s"))[0].run_id)
    assert [line.path for line in await told(runtime) if line.verdict == "cancelled"] == [tuple("abc"), ("a", "b"), ()]


async def test_at_shows_nothing_later_in_children_either_also_after_an_import(runtime, tmp_path):
    await paid(runtime)
    await runtime.export(file := tmp_path / "s.jsonl", session_id="s")
    whole, log = await told(runtime), await events(runtime)
    places = {(event.session_id, event.seq): event.position for event in log}
    async with Runtime("memory://") as imported:
        await imported.import_file(file)
        for event in await events(runtime, "s", types=["tool.*", "run.suspended", "run.claimed", "run.completed"]):
            wanted = [line for line in whole[:-1] if places[line.session_id or "s", line.seq] <= event.position]
            assert (await told(runtime, event.seq))[:-1] == wanted == (await told(imported, event.seq))[:-1]


async def test_the_report_has_every_childs_requests_and_decisions_and_its_links_hold(runtime, store_url):
    leaf = await paid(runtime, HOSTILE)
    html = "".join(page(await audit(tree(runtime))))
    anchors = re.findall(r' id="([^"]+)"', html)
    assert len(anchors) == len(set(anchors)) and set(re.findall(r'href="#([^"]+)"', html)) <= set(anchors)
    assert html.count("<summary>to test:model") == 6 and html.count("<ol>") == html.count("</ol>")
    assert re.search(rf'href="#{leaf}-e\d+".*<b>ann</b>.*a &gt; b &gt; c', html) and "<script" not in html
    assert "and for 2 child runs" in html and f"{(await runtime.costs.query(session_id='s')).total:f} USD" in html
    sql(store_url, "DELETE FROM stored_events WHERE originator_id LIKE ? AND originator_version = 4", f"%{leaf}")
    assert leaf in (await audit(tree(runtime))).problems[0]


async def test_steps_sleeps_signals_results_and_handoffs_are_told(runtime):
    steps = [FunctionStep("count", lambda state: {"n": 1}), SleepStep("nap", 0.001), SignalStep("ok")]
    with suppress(SignalRequired):
        await (flow := Workflow("w", steps, runtime=runtime)).run("go", session_id="s", run_id="r")
    await runtime.runs.signal("r", "ok", {"fine": True}, actor="bob")
    await flow.resume("s")
    model, target = Model(call("transfer_to_agent", agent="b")), Agent(name="b", model=Model())
    await Agent(name="a", model=model, handoff=Handoff([target]), runtime=runtime).run("go", session_id="s")
    text = "\n".join(f"{line.kind}: {line.text}" for line in await told(runtime))
    for wanted in (
        'planned: count {"for": "',
        "waiting: nap sleeps until 2",
        "waiting: ok waits for a signal",
        'signal: ok was sent by bob. {"fine": true}',
        'produced: {"state": {"input": "go", "n": 1',
        "handoff: a handed the run to b",
    ):
        assert wanted in text


async def test_the_command_tells_the_tree_and_its_hint_gives_a_childs_request(annalis: Shell):
    async with Runtime(annalis.store) as runtime:
        leaf = await paid(runtime)
    records = annalis("replay", "s", "--json").records
    assert {tuple(each["path"]) for each in records} == {(), ("a", "b"), ("a", "b", "c")}
    hint = re.findall(rf"\((replay {leaf} --request \d+)\)", annalis("replay", "s").out)[-1]
    assert "pay 0 ok" in annalis(*hint.split()).out
