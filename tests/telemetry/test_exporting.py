"""Real processes, configured by the standard variables."""

import asyncio
import json
import os
import subprocess

import pytest

from annalis import Agent, ErrorCode, InvalidInput, RunSuspended, Runtime
from annalis.telemetry.past import export_trace
from tests.services.shell import ANNALIS
from tests.stage import Model, call, crashing, events, fails, output_of, recording
from tests.telemetry.collecting import CONTENT

RUN = """
    from annalis import Agent, ModelCompletion, Runtime, TokenUsage

    class Model:
        id = "test:model"

        async def complete(self, options):
            return ModelCompletion(text="SECRET \\ud800", usage=TokenUsage(input_tokens=10))

    Agent(name="agent", model=Model(), runtime=Runtime(sys.argv[1])).run_sync("SECRET", session_id="s")
    print("imported" if any(name.startswith("opentelemetry") for name in sys.modules) else "clean")
"""


def test_a_script_exports_as_it_exits(collector, store_url):
    env = collector.env(
        OTEL_SERVICE_NAME="shop", OTEL_RESOURCE_ATTRIBUTES="region=north", OTEL_EXPORTER_OTLP_HEADERS="x-key=k"
    )
    assert output_of(RUN, store_url, env=env) == "imported\n"
    chat, run = collector.spans
    assert (chat.name, run.name, chat.parent) == ("chat model", "invoke_agent agent", run.id)
    assert (run.resource["service.name"], run.resource["region"]) == ("shop", "north")
    assert collector.metrics["gen_ai.client.inference.usage.input_tokens"].sum.data_points[0].as_int == 10
    assert {request.headers["x-key"] for request in collector.requests} == {"k"}
    assert b"SECRET" not in collector.everything


def test_content_that_is_no_unicode_is_exported_too(collector, store_url):
    output_of(RUN, store_url, env=collector.env(**{CONTENT: "true"}))
    assert ["SECRET" in span.attributes["gen_ai.output.messages"] for span in collector.spans] == [True, True]


def test_unconfigured_or_disabled_it_imports_nothing(collector, store_url):
    assert output_of(RUN, store_url) == "clean\n"
    assert output_of(RUN, store_url, env=collector.env(OTEL_SDK_DISABLED="true")) == "clean\n"


@pytest.mark.parametrize("setting", [{"OTEL_TRACES_SAMPLER": "always_off"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_metrics_go_on_without_spans(collector, store_url, setting):
    assert output_of(RUN, store_url, env=collector.env(**setting)) == "imported\n"
    assert not collector.spans and "gen_ai.invoke_agent.duration" in collector.metrics


def test_the_console_exporter_prints(collector, store_url):
    env = collector.env(OTEL_TRACES_EXPORTER="console", OTEL_METRICS_EXPORTER="none")
    assert '"name": "invoke_agent agent"' in output_of(RUN, store_url, env=env)
    assert not collector.requests


def test_an_unsupported_protocol_gets_one_warning(collector, store_url):
    warning, _ = output_of(RUN, store_url, env=collector.env(OTEL_EXPORTER_OTLP_PROTOCOL="grpc")).splitlines()
    assert "OTEL_EXPORTER_OTLP_PROTOCOL is 'grpc'" in warning and "http/protobuf" in warning
    assert not collector.requests


def test_a_hosts_provider_gets_no_exporter_of_ours(collector, store_url):
    own = """
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
    """
    assert '"name": "chat model"' in output_of(own + RUN, store_url, env=collector.env())
    assert not collector.requests


def test_a_collector_that_never_answers_holds_up_neither_a_run_nor_the_exit(collector, store_url):
    collector.answering.clear()
    env = collector.env(OTEL_BSP_SCHEDULE_DELAY="1", OTEL_EXPORTER_OTLP_TIMEOUT="100000")
    assert output_of(RUN + RUN, store_url, env=env) == "imported\n" * 2
    assert collector.requests


async def a_past(store_url):
    """A run that crashes in a request, waits for an approval, and ends; then one that is still open."""

    def agent(runtime):
        tools = [recording("pay", [], requires_approval=True)]
        return Agent(name="agent", model=Model(call("pay"), "SECRET"), tools=tools, runtime=runtime)

    async with crashing(store_url, on="usage.recorded") as runtime:
        await agent(runtime).run("SECRET", session_id="s")
    async with Runtime(store_url) as runtime:
        with pytest.raises(RunSuspended):
            await agent(runtime).resume("s")
        await runtime.approvals.approve((await runtime.approvals.list_pending())[0].id)
        await agent(runtime).resume("s")
    async with crashing(store_url, on="usage.recorded") as runtime:
        await agent(runtime).run("again", session_id="s")


async def test_a_past_session_is_exported_with_its_recorded_times(collector, store_url, runtime):
    await a_past(store_url)
    command = [*ANNALIS, "trace", "s", "--json", "--store", store_url]
    env = collector.env(PYTHONPATH=os.getcwd(), OTEL_TRACES_SAMPLER="always_off")
    printed = json.loads(await asyncio.to_thread(subprocess.check_output, command, env=env))
    spans = sorted(collector.spans, key=lambda span: (span.start, span.name != "session", span.name[0] != "i"))
    assert {span.trace for span in spans} == {printed["trace_id"]} and len(spans) == printed["spans"]
    told = [
        (span.name, span.attributes.get("annalis.run.status") or span.attributes.get("error.type")) for span in spans
    ]
    run, chat = "invoke_agent agent", "chat model"
    assert told == [
        ("session", None),
        *[(run, "lost"), (chat, "lost")],
        *[(run, "suspended"), (chat, None)],
        *[(run, "completed"), ("execute_tool pay", None), (chat, None)],
        *[(run, "running"), (chat, None)],
    ]
    began, ended = await events(runtime, types=["tool.started", "tool.completed"])
    recorded = [round(event.time.timestamp() * 1e6) * 1000 for event in (began, ended)]
    assert [spans[6].start, spans[6].end] == recorded
    assert b"SECRET" not in collector.everything and not collector.metrics


async def test_an_exported_session_links_to_its_live_trace(collector, store_url, runtime, monkeypatch):
    await asyncio.to_thread(output_of, RUN, store_url, env=collector.env())
    with pytest.raises(InvalidInput, match="OTEL_EXPORTER_OTLP_ENDPOINT"):
        await export_trace(runtime, "s")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    await export_trace(runtime, "s")
    live_chat, live_run, chat, run, _ = collector.spans
    assert run.links == [live_run.trace] != [run.trace]
    assert (chat.attributes, run.attributes) == (live_chat.attributes, live_run.attributes)

    with fails(ErrorCode.NOT_FOUND):
        await export_trace(runtime, "s", tenant_id="other")
    collector.status = 400
    with pytest.raises(ConnectionError, match="took 0 of 3"):
        await export_trace(runtime, "s")


async def test_an_erased_session_is_exported_without_content(collector, runtime, monkeypatch):
    agent = Agent(model=Model(), runtime=runtime)
    await agent.run("hi", session_id="s")
    await runtime.sessions.erase("s")
    await agent.run("hi", session_id="s")
    for name, value in collector.env(**{CONTENT: "true"}).items():
        monkeypatch.setenv(name, value)
    await export_trace(runtime, "s")
    chats = [span for span in collector.spans if span.name == "chat model"]
    assert ["gen_ai.input.messages" in span.attributes for span in chats] == [False, True]
