"""`annalis trace`."""

from annalis.services.cli.output import Json, report
from annalis.services.cli.target import DEFAULT, Target


async def trace(session: str, /, *, json: Json = False, target: Target = DEFAULT) -> None:
    """Send a recorded session to OTEL_EXPORTER_OTLP_ENDPOINT as one trace, with its recorded times."""
    from annalis.telemetry.past import export_trace

    async with target.reading() as runtime:
        sent = await export_trace(runtime, session, tenant_id=target.tenant_id)
    report(sent._asdict(), f"Sent the trace {sent.trace_id}. Spans: {sent.spans}.", json)
