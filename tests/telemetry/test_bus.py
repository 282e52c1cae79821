from annalis import Agent, AgentError, ErrorCode
from tests.bus.conftest import bus, outsider, runtime
from tests.bus.consuming import consuming, settled
from tests.stage import Model, events

__all__ = ["bus", "outsider", "runtime"]


async def test_a_handler_runs_in_the_trace_of_its_event(host, runtime, bus):
    await Agent(name="agent", model=Model(), runtime=runtime).run("hi")
    await runtime.drain()
    failures = [ValueError("SECRET")]

    def handle(_):
        host.tracer.start_span("mail").end()
        if failures:
            raise failures.pop()

    with host.tracer.start_as_current_span("service"):
        async with consuming(bus.consumer("mailer", types="run.completed", backoff=[0.01]), handle):
            await settled(bus, "mailer")
    tries = [{"process mailer !ValueError": ["mail"]}, {"process mailer": ["mail"]}]
    assert host.tree() == [{"invoke_agent agent": ["chat model", *tries]}, "service"]
    assert "SECRET" not in "".join(span.to_json() for span in host.spans)


async def test_the_lag_of_consumers_and_of_a_relay_that_has_lost_nats(host, runtime, bus, monkeypatch):
    def lags():
        return {each.attributes["annalis.follower.kind"]: each.value for each in host.points("annalis.lag")}

    async with consuming(bus.consumer("mailer")):
        await settled(bus, "mailer")
    await Agent(model=Model(), runtime=runtime).run("hi")
    await runtime.drain()
    assert (lags()["relay"], lags()["consumer"]) == (0, len(await events(runtime)))

    async def unreachable(_):
        raise AgentError(ErrorCode.BUS_UNAVAILABLE, "down")

    monkeypatch.setattr("annalis.bus.status.stream_status", unreachable)
    for _ in range(3):
        await runtime.emit("shop.opened", session_id="s")
    assert lags()["relay"] == 3 and "consumer" not in lags()
