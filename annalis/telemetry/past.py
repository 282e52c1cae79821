"""A recorded session as one trace, with its recorded times."""

import asyncio
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import INVALID_SPAN, Span, format_trace_id

from annalis.history import no_session
from annalis.kernel import otel
from annalis.kernel.core.state import State
from annalis.kernel.errors import InvalidInput
from annalis.kernel.exporting import span_exporters
from annalis.kernel.folding import Folded, fold
from annalis.kernel.ids import DEFAULT_TENANT, Stream
from annalis.kernel.log.erasure import wiped_at
from annalis.kernel.log.reading import Entry
from annalis.kernel.stores.port import Store
from annalis.kernel.tracing import is_disabled
from annalis.runtime import Runtime
from annalis.telemetry.spans import Spans

_BATCH = 256
_EPOCH = datetime.fromtimestamp(0, UTC)


class Exported(NamedTuple):
    trace_id: str
    spans: int


async def export_trace(runtime: Runtime, session_id: str, *, tenant_id: str = DEFAULT_TENANT) -> Exported:
    """Send it where the `OTEL_*` variables say, with new ids. Raise `ConnectionError` if it is not taken."""
    if is_disabled():
        raise InvalidInput("OTEL_SDK_DISABLED is true, so no trace can be made.")
    if not (exporters := span_exporters()):
        raise InvalidInput("Say where it goes: set OTEL_EXPORTER_OTLP_ENDPOINT, or OTEL_TRACES_EXPORTER=console.")
    try:
        spans = await _spans_of((await runtime._parts()).store, Stream.session(session_id, tenant_id))
        for exporter in exporters:
            for start in range(0, len(spans), _BATCH):
                if await asyncio.to_thread(exporter.export, spans[start : start + _BATCH]) != SpanExportResult.SUCCESS:
                    raise ConnectionError(f"The collector took {start} of {len(spans)} spans. Is the endpoint right?")
    finally:
        for exporter in exporters:
            exporter.shutdown()
    return Exported(format_trace_id(spans[-1].context.trace_id), len(spans))


async def _spans_of(store: Store, stream: Stream) -> tuple[ReadableSpan, ...]:
    provider = TracerProvider(ALWAYS_ON, shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(ended := InMemorySpanExporter()))
    tracer, latest = provider.get_tracer(otel.SCOPE), 0
    root: Span = INVALID_SPAN
    spans = Spans(tracer, stream, lambda traceparent: (root, otel.remote(traceparent)))
    with_content, wiped = spans.with_content, await wiped_at(store, stream.key)

    def take(entry: Entry, state: State) -> None:
        nonlocal root, latest
        at = (datetime.fromisoformat(entry.envelope["time"]) - _EPOCH) // timedelta(microseconds=1) * 1000
        if root is INVALID_SPAN:
            root = tracer.start_span("session", Context(), attributes=spans.session, start_time=at)
        latest, spans.with_content = max(latest, at), with_content and entry.row.seq > wiped
        spans.take(entry.run_id, entry.data, state, at)

    await fold(store, stream.key, Folded.empty(stream.key), until=take)
    if root is INVALID_SPAN:
        raise no_session(stream.id, stream.tenant)
    for stretch in spans.open.values():
        for part in stretch.parts.values():  # As far as the log knows, it is still under way and has not failed.
            part.end = part.end or stretch.latest
        spans.close(stretch, "running", stretch.latest)
    root.end(latest)
    return ended.get_finished_spans()
