import asyncio
import json

import pytest
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.trace import SpanKind

from annalis import (
    Agent,
    AgentError,
    CostOptions,
    ErrorCode,
    ModelCompletion,
    ModelError,
    RunSuspended,
    Worker,
    metered_operation,
    tool,
)
from annalis.telemetry.instruments import MOST_VALUES
from tests.accounting.shop import EXAMPLE, Acme, catalog, spender
from tests.stage import Gate, Model, call, crashing, events, fails, recording
from tests.telemetry.collecting import CONTENT

RUN, CHAT = "invoke_agent agent", "chat model"


def agent(runtime, *steps, **options):
    return Agent(**{"name": "agent", "model": Model(*steps), "runtime": runtime, **options})


async def test_a_run_has_a_span_for_each_attempt_and_call(host, runtime):
    paying = spender(runtime, model=Acme(EXAMPLE, call("look"), "done"), prices=catalog())
    with host.tracer.start_as_current_span("request"):
        result = await paying.run("hi", session_id="s", tenant_id="acme")
    assert host.tree() == [{"request": [{RUN: ["chat m", "execute_tool look", "chat m"]}]}]
    (run,), chat = host.named(RUN), host.named("chat")[0]
    assert chat.kind == SpanKind.CLIENT
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "acme",
        "gen_ai.request.model": "m",
        "gen_ai.conversation.id": "s",
        "gen_ai.usage.input_tokens": 15_000,
        "gen_ai.usage.output_tokens": 500,
        "gen_ai.usage.cache_read.input_tokens": 12_000,
        "gen_ai.usage.cache_write.input_tokens": 2000,
        "annalis.tenant.id": "acme",
        "annalis.run.id": result.run_id,
        "annalis.cost.amount": 0.072,
        "annalis.cost.currency": "USD",
    }
    assert {key: chat.attributes.get(key) for key in expected} == expected
    assert (run.attributes["annalis.cost.amount"], run.attributes["annalis.run.status"]) == (0.144, "completed")
    stored = {event.traceparent[3:52] for event in await events(runtime, "s", tenant_id="acme") if event.run_id}
    assert stored == {f"{run.context.trace_id:032x}-{run.context.span_id:016x}"}

    assert [point.value for point in host.points("gen_ai.client.inference.usage.input_tokens")] == [30_000]
    assert [point.value for point in host.points("annalis.cost")] == [0.144]
    assert not host.points("annalis.cost.unknown")
    for name, count in (("invoke_agent", 1), ("client.inference", 2), ("execute_tool", 1)):
        (point,) = host.points(f"gen_ai.{name}.duration")
        assert point.count == count
        assert not {"s", result.run_id} & set(point.attributes.values()) and "annalis.tenant.id" not in point.attributes


async def test_an_unknown_cost_is_not_zero(host, runtime):
    await agent(runtime).run("hi")
    assert len(host.spans) == 2
    for span in host.spans:
        assert span.attributes["annalis.cost.known"] is False and "annalis.cost.amount" not in span.attributes
    assert not host.points("annalis.cost")
    assert [point.value for point in host.points("annalis.cost.unknown")] == [1]


async def test_what_a_tool_meters_is_counted_once(host, runtime):
    @tool
    async def scan() -> str:
        async with metered_operation("acme:m") as operation:
            operation.record(EXAMPLE)
        return "ok"

    cost = CostOptions(catalog=catalog())
    await agent(runtime, model=Acme(EXAMPLE, call("scan"), "done"), tools=[scan], cost=cost).run("hi")
    assert host.named(RUN)[0].attributes["annalis.cost.amount"] == 0.216
    assert sorted(point.value for point in host.points("annalis.cost")) == [0.072, 0.144]
    assert not host.points("annalis.cost.unknown")


async def test_each_physical_attempt_has_a_span(host, runtime):
    await agent(runtime, ModelError("busy", status=503), max_retries=0, fallback_models=[Acme()]).run("hi")
    assert host.tree() == [{RUN: [f"{CHAT} !error", "chat m"]}]
    assert "gen_ai.usage.input_tokens" not in host.named(CHAT)[0].attributes


async def test_only_a_streamed_reply_has_a_first_chunk(host, runtime):
    def streaming(options):
        options.on_token("do")
        options.on_token("ne")
        return ModelCompletion(text="done")

    await agent(runtime, call("look"), streaming, tools=[recording("look", [])]).run("hi")
    assert ["gen_ai.response.time_to_first_chunk" in span.attributes for span in host.named(CHAT)] == [False, True]
    assert [point.count for point in host.points("gen_ai.client.inference.time_to_first_chunk")] == [1]


async def test_what_tools_and_providers_do_nests_under_them(host, runtime):
    inner = agent(runtime, name="inner")

    @tool
    def blocking() -> str:
        with host.tracer.start_as_current_span("query"):
            return inner.run_sync("hi", session_id="one").text

    @tool
    async def waiting() -> str:
        host.tracer.start_span("fetch").end()
        return (await inner.run("hi", session_id="two")).text

    def posting(_):
        host.tracer.start_span("POST").end()
        return "done"

    await agent(runtime, [call("blocking"), call("waiting")], posting, tools=[blocking, waiting]).run("hi")
    child = {"invoke_agent inner": [CHAT]}
    calls = [{"execute_tool blocking": [{"query": [child]}]}, {"execute_tool waiting": ["fetch", child]}]
    assert host.tree() == [{RUN: [CHAT, *calls, {CHAT: ["POST"]}]}]


@pytest.mark.parametrize("opted_in", [False, True])
async def test_content_and_error_texts_need_an_opt_in(host, runtime, monkeypatch, opted_in):
    @tool(effect="read")
    async def look(what: str) -> str:
        if what == "bad":
            raise ValueError("SECRET-tool-error")
        return "SECRET-result"

    monkeypatch.setenv(CONTENT, "SPAN_ONLY" if opted_in else "NO_CONTENT")
    calls = [call("look", what="SECRET-argument"), call("SECRET-name")]
    await agent(runtime, calls, "SECRET-answer", tools=[look], system_prompt="SECRET-prompt").run("SECRET-input")
    with fails(ErrorCode.MODEL_ERROR):
        await agent(runtime, RuntimeError("SECRET-model-error")).run("hi")
    with fails(ErrorCode.TOOL_EXECUTION):
        await agent(runtime, call("look", what="bad"), tools=[look]).run("hi")
    exported = "".join(span.to_json() for span in host.spans)
    for secret in ("tool-error", "result", "argument", "name", "answer", "prompt", "input", "model-error"):
        assert (f"SECRET-{secret}" in exported) == opted_in, secret
    assert host.tree()[1:] == [
        {f"{RUN} !MODEL_ERROR": [f"{CHAT} !error"]},
        {f"{RUN} !TOOL_EXECUTION": [CHAT, "execute_tool look !error"]},
    ]
    if opted_in:
        second = host.named(CHAT)[1].attributes
        assert [each["role"] for each in json.loads(second["gen_ai.input.messages"])] == ["tool"] * 2
        assert json.loads(second["gen_ai.output.messages"])[0]["parts"] == [
            {"type": "text", "content": "SECRET-answer"}
        ]


async def test_a_resumed_run_stays_in_its_trace(host, runtime, elsewhere):
    def paying(runtime):
        return agent(runtime, call("pay"), "done", tools=[recording("pay", [], requires_approval=True)])

    with pytest.raises(RunSuspended):
        await paying(runtime).run("hi", session_id="s")
    await elsewhere.approvals.approve((await elsewhere.approvals.list_pending())[0].id)
    with host.tracer.start_as_current_span("resuming") as resuming:
        await paying(elsewhere).resume("s")
    assert host.tree() == [{RUN: [CHAT, {RUN: ["execute_tool pay", CHAT]}]}, "resuming"]
    first, second = host.named(RUN)
    assert first.attributes["annalis.run.suspended_for"] == "approval"
    assert [link.context for link in second.links] == [resuming.get_span_context()]


async def test_a_submitted_run_is_in_its_submitters_trace_and_not_its_workers(host, runtime):
    run_id = await runtime.runs.submit("agent", "hi")
    with host.tracer.start_as_current_span("working"):
        async with Worker([agent(runtime)]):
            await runtime.runs.wait(run_id)
    assert host.tree() == [{"submit agent": [{RUN: [CHAT]}]}, "working"]


async def test_input_that_starts_no_run_leaves_no_span_open(host, runtime):
    slow = agent(runtime, call("slow"), "done", tools=[(gate := Gate()).tool()])
    first = asyncio.create_task(slow.run("hi", session_id="s", run_id="r"))
    await gate.reached.wait()
    with fails(ErrorCode.SESSION_BUSY):
        await slow.run("no", session_id="s", on_busy="reject")
    steered = asyncio.create_task(slow.run("also", session_id="s", on_busy="steer"))
    queued = asyncio.create_task(slow.run("next", session_id="s"))
    while len(await events(runtime, types=["run.steered", "run.queued"])) < 2:
        await asyncio.sleep(0.005)
    gate.opened.set()
    await asyncio.gather(first, steered, queued)
    await slow.run("hi", session_id="s", run_id="r")
    assert (
        sorted(span.attributes["annalis.run.status"] for span in host.named(RUN)) == ["completed"] * 2 + ["no_run"] * 3
    )
    assert len(host.tree()) == 5 and f"{RUN} !SESSION_BUSY" in host.tree()


@pytest.mark.parametrize(
    ("way", "error"),
    [("task", "cancelled"), ("request", "cancelled"), ("erasure", "ABORTED"), ("close", "cancelled")],
)
async def test_a_run_that_is_stopped_ends_its_spans(host, runtime, elsewhere, way, error):
    slow = agent(runtime, call("slow"), tools=[(gate := Gate()).tool()])
    running = asyncio.create_task(slow.run("hi", session_id="s", run_id="r"))
    await gate.reached.wait()
    if way == "task":
        running.cancel()
    elif way == "request":
        await elsewhere.runs.cancel("r")
    elif way == "erasure":
        await elsewhere.sessions.erase("s")
    else:
        await runtime.close()
    with pytest.raises((AgentError, asyncio.CancelledError)):
        await running
    assert host.tree() == [{f"{RUN} !{error}": [CHAT, f"execute_tool slow !{error}"]}]


async def test_a_run_that_is_taken_over_ends_its_spans_on_both_sides(host, runtime, elsewhere, monkeypatch):
    stalled = asyncio.create_task(agent(runtime, gate := Gate()).run("hi", session_id="s"))
    await gate.reached.wait()

    async def all_dead(owners):
        return set(owners) - {None}

    monkeypatch.setattr((await elsewhere._parts()).engine.owners, "dead", all_dead)
    await agent(elsewhere).resume("s")
    gate.opened.set()
    with fails(ErrorCode.RUN_SUPERSEDED):
        await stalled
    assert host.tree() == [{f"{RUN} !RUN_SUPERSEDED": [f"{CHAT} !RUN_SUPERSEDED", {RUN: [f"{CHAT} !lost", CHAT]}]}]


@pytest.mark.parametrize("commits", range(4))
async def test_a_store_that_fails_at_any_commit_leaves_no_span_open(host, store_url, commits):
    async with crashing(store_url, commits) as runtime:
        await agent(runtime, call("look"), "done", tools=[recording("look", [])]).run("hi")
    assert len(host.spans) == commits + 1
    assert host.named(RUN)[0].attributes["error.type"] == "Crash"


async def test_a_processor_that_raises_fails_no_run(host, runtime, caplog):
    class Broken(SpanProcessor):
        def on_end(self, span):
            raise RuntimeError("broken")

    host.provider.add_span_processor(Broken())
    assert (await agent(runtime).run("hi")).text == "done"
    async with Worker([agent(runtime)]):
        await runtime.runs.wait(await runtime.runs.submit("agent", "hi"))
    assert "broken" in caplog.text


async def test_made_up_names_do_not_multiply_series(host, runtime):
    for number in range(MOST_VALUES + 5):
        await agent(runtime, name=f"agent{number}").run("hi")
    counts = {each.attributes["gen_ai.agent.name"]: each.count for each in host.points("gen_ai.invoke_agent.duration")}
    assert len(counts) == MOST_VALUES + 1 and counts["_OTHER"] == 5


async def test_a_projections_lag_is_reported(host, runtime, monkeypatch):
    parts = await runtime._parts()

    async def stuck(*_):
        pass

    def lag():
        return {each.attributes["annalis.follower.name"]: each.value for each in host.points("annalis.lag")}["runs"]

    with monkeypatch.context() as patch:
        patch.setattr(parts.projector, "_catch_up", stuck)
        await agent(runtime).run("hi")
        assert lag() == len(await events(runtime))
    await parts.projector.catch_up()
    assert lag() == 0
