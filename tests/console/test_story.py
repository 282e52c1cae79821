import asyncio

import pytest

from annalis import Agent, HitlInterrupt
from annalis.kernel.ids import Stream
from annalis.services.report.story import Story
from annalis.services.report.tree import Tree
from annalis.services.transcript import Teller
from tests.http.serving import serving
from tests.stage import Model, events, recording, sql
from tests.trees.cast import chain


@pytest.fixture
async def served(runtime):
    async with serving(runtime) as served:
        yield served


@pytest.fixture
async def say(runtime):
    agent = Agent(model=Model("Hello."), runtime=runtime)
    return lambda text: agent.run(text, session_id="s", user_id="maya")


async def story(served, session="s", **params):
    return (await served.http.get(f"/sessions/{session}/story", params=params)).raise_for_status().json()


def texts(page):
    return [line["text"] for line in page["items"]]


async def test_pages_lead_back_through_the_whole_story(runtime, served, say):
    for text in ("one", "two", "three"):
        await say(text)
        await story(served)
    page = await story(served, limit=4)
    told = texts(page)
    while page["next"]:
        page = await story(served, limit=4, cursor=page["next"])
        told = texts(page) + told
    assert told == [line.text async for line in Story(runtime, Stream.session("s", "default")).lines()]
    assert (page["runs"], page["tokens"], page["cost"]["total"]) == (3, "30 tokens in, 15 out", None)


async def test_totals_include_child_runs_as_they_go_on(runtime, served):
    root = chain(runtime, [recording("pay", [], requires_approval=True)])
    with pytest.raises(HitlInterrupt) as pause:
        await root.run("x", session_id="s")
    assert (await story(served))["tokens"] == "30 tokens in, 15 out"
    await runtime.approvals.approve(pause.value.requests[0].id)
    await root.resume("s")
    page = await story(served)
    assert (page["runs"], page["child_runs"], page["tokens"]) == (1, 2, "60 tokens in, 30 out")
    assert texts(page) == [
        line.text async for line in Tree(runtime, Stream.session("s", "default")).lines() if not line.path
    ]


async def test_a_page_can_end_at_an_event_or_with_a_run(served, say):
    first = await say("one")
    then = await story(served)
    await say("two")
    assert texts(await story(served, at=then["events"])) == texts(then)
    assert texts(await story(served, run_id=first.run_id)) == texts(then)
    assert texts(await story(served, run_id="another")) == []


async def test_each_event_is_told_once_however_many_watch(runtime, served, say, monkeypatch):
    told, tell = [], Teller.tell
    monkeypatch.setattr(Teller, "tell", lambda self, event: told.append(event.seq) or tell(self, event))
    for text in ("one", "two"):
        await say(text)
        await asyncio.gather(*(story(served) for _ in range(3)))
    assert told == [event.seq for event in await events(runtime, "s")]


async def test_what_is_erased_is_told_no_more_not_even_by_a_fork(runtime, served, say):
    await say("a secret")
    fork = await runtime.sessions.fork("s")
    assert [each["id"] for each in (await story(served))["forks"]] == [fork]
    assert "a secret" in str(await story(served)) and "a secret" in str(await story(served, fork))
    await runtime.sessions.erase("s")
    assert "a secret" not in str([await story(served), await story(served, fork)])


async def test_what_is_told_during_an_erasure_is_not_kept(runtime, served, say, monkeypatch):
    await say("a secret")
    store = (await runtime._parts()).store
    rewrite, during = store.rewrite, []

    async def watched(*args, **options):
        during.append(await story(served))
        await rewrite(*args, **options)

    monkeypatch.setattr(store, "rewrite", watched)
    await runtime.sessions.erase("s")
    assert during and "a secret" not in str(await story(served))


async def test_a_damaged_session_is_told_as_far_as_it_goes(served, say, store_path):
    await say("one")
    await served.http.get("/sessions/s")
    sql(store_path, "UPDATE stored_events SET state = x'00' WHERE originator_version = 5")
    page = await story(served)
    assert "one" in texts(page) and page["events"] == 4 and page["problem"]


async def test_a_long_line_is_cut_and_its_event_is_whole(served, say):
    text = "\ud800" + "x" * 20_000
    await say(text)
    [line] = [line for line in (await story(served))["items"] if line["kind"] == "user"]
    assert line["text"] == text[:10_000] + "…"
    assert (await served.http.get(f"/sessions/s/events/{line['seq']}")).json()["data"]["input"] == text
    assert (await served.http.get("/sessions/s/events/999")).status_code == 404


@pytest.mark.parametrize("route", ["story", "events/1"])
async def test_only_an_auditor_who_reaches_the_session_reads_it(served, say, route):
    await say("one")
    callers = [("auditor",), ("user", "default", "maya"), ("approver",), ("auditor", "other")]
    callers.append(("auditor", "default", "omar"))
    answers = [await served.http.get(f"/sessions/s/{route}", headers=served.headers(*each)) for each in callers]
    assert [answer.status_code for answer in answers] == [200, 403, 403, 404, 404]
