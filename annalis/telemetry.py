"""OpenTelemetry."""

from annalis.kernel.ids import Stream
from annalis.kernel.tracing import Trace


def trace_of(agent: str, stream: Stream) -> Trace | None:
    return None


def current_traceparent() -> str | None:
    return None
