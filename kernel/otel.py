"""OpenTelemetry's API, as Annalis uses it. Import this only once `tracing.is_on()`."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from annalis.kernel.errors import AgentError

SCOPE = "annalis"

_LONGEST = 16_000
_W3C = TraceContextTextMapPropagator()
_P = ParamSpec("_P")
_T = TypeVar("_T")

logger = logging.getLogger("annalis")


def harmless(method: Callable[_P, _T]) -> Callable[_P, _T | None]:
    """A host's samplers and processors run as spans start and end, and must fail no work."""

    @wraps(method)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        try:
            return method(*args, **kwargs)
        except Exception:
            logger.exception("Tracing failed. The run goes on.")
            return None

    return guarded


@cache
def tracer() -> Tracer:
    return trace.get_tracer(SCOPE)


def captures_content() -> bool:
    chosen = os.getenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return chosen.strip().lower() in ("true", "span_only", "span_and_event")


def clipped(text: str) -> str:
    """Short enough for a collector, and without lone surrogates, which protobuf refuses."""
    return text[:_LONGEST].encode(errors="replace").decode() + "…" * (len(text) > _LONGEST)


def present(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}


def remote(traceparent: str | None) -> Span:
    return trace.get_current_span(_W3C.extract({"traceparent": traceparent or ""}))


def traceparent_of(span: Span | None = None) -> str | None:
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, trace.set_span_in_context(span) if span else None)
    return carrier.get("traceparent")


def error_type(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    return str(error.code) if isinstance(error, AgentError) else type(error).__qualname__


def fail(span: Span, kind: str, message: str = "") -> None:
    """An error's text may quote anything, so it counts as content."""
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, clipped(message) if message and captures_content() else None)


@contextmanager
def within(span: Span) -> Iterator[None]:
    """Unlike `use_span`, it records nothing of an exception."""
    token = context.attach(trace.set_span_in_context(span))
    try:
        yield
    finally:
        context.detach(token)


@contextmanager
def around(name: str, kind: str, attributes: Mapping[str, Any]) -> Iterator[None]:
    span = (
        harmless(tracer().start_span)(name, kind=SpanKind[kind], attributes=present(attributes)) or trace.INVALID_SPAN
    )
    try:
        with within(span):
            yield
    except BaseException as error:
        fail(span, error_type(error), str(error))
        raise
    finally:
        harmless(span.end)()
