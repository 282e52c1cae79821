"""Traces over NATS: out with a request, and in with an event."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from annalis.kernel.log.reading import Event
from annalis.kernel.tracing import UNTRACED, current_traceparent, following, is_on, span


def trace_headers() -> dict[str, str] | None:
    return {"traceparent": traceparent} if (traceparent := current_traceparent()) else None


def handling(consumer: str, event: Event) -> AbstractContextManager[object]:
    return _handling(consumer, event) if is_on() else UNTRACED


@contextmanager
def _handling(consumer: str, event: Event) -> Iterator[None]:
    attributes = {
        "messaging.system": "nats",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.consumer.group.name": consumer,
        "messaging.message.id": event.id,
        "gen_ai.conversation.id": event.session_id,
        "annalis.event.type": event.type,
        "annalis.tenant.id": event.tenant_id,
        "annalis.run.id": event.run_id,
    }
    with following(event.traceparent), span(f"process {consumer}", "CONSUMER", attributes):
        yield
