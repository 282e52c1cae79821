"""Providers and exporters from the standard `OTEL_*` variables. The SDK reads most of them by itself."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Literal
from urllib.parse import urlsplit

from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

from annalis.kernel.errors import InvalidInput

_PARTING_SECONDS = 3
"""How long a collector that is down may keep a process from ending."""

logger = logging.getLogger("annalis")


def install() -> None:
    """Set the global providers. A signal whose settings are wrong stays off, and never fails a run."""
    shutdowns: list[Callable[[], object]] = []
    problems: dict[str, list[str]] = {}
    for signal, start in (("traces", _start_traces), ("metrics", _start_metrics)):
        try:
            shutdowns += start()
        except Exception as error:
            problems.setdefault(str(error), []).append(signal)
    for problem, signals in problems.items():
        logger.warning("OpenTelemetry %s are not exported. %s", " and ".join(signals), problem)
    atexit.register(_flush, shutdowns)


def span_exporters() -> list[SpanExporter]:
    return [OTLPSpanExporter() if name == "otlp" else ConsoleSpanExporter() for name in _chosen("TRACES")]


def _start_traces() -> list[Callable[[], object]]:
    if not (exporters := span_exporters()):
        return []
    provider = TracerProvider(resource=Resource.create(), shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return [provider.shutdown]


def _start_metrics() -> list[Callable[[], object]]:
    exporters = [OTLPMetricExporter() if name == "otlp" else ConsoleMetricExporter() for name in _chosen("METRICS")]
    if not exporters:
        return []
    readers = [PeriodicExportingMetricReader(exporter) for exporter in exporters]
    metrics.set_meter_provider(provider := MeterProvider(readers, Resource.create(), shutdown_on_exit=False))
    return [provider.shutdown]


def _chosen(signal: Literal["TRACES", "METRICS"]) -> list[str]:
    """The names of its exporters. OTLP is the default only if there is an endpoint."""
    variable, endpoint = _setting(signal, "ENDPOINT")
    given = os.getenv(f"OTEL_{signal}_EXPORTER") or ("otlp" if endpoint else "none")
    names = sorted({name.strip() for name in given.lower().split(",")} - {"none", ""})
    if unknown := [name for name in names if name not in ("otlp", "console")]:
        raise InvalidInput(f"OTEL_{signal}_EXPORTER may name otlp, console or none, not {unknown[0]!r}.")
    if "otlp" in names:
        if endpoint and urlsplit(endpoint).scheme not in ("http", "https"):
            raise InvalidInput(f"{variable} must start with http:// or https://.")
        variable, protocol = _setting(signal, "PROTOCOL")
        if protocol not in ("", "http/protobuf"):
            remedy = "Use that, or set global providers of your own."
            raise InvalidInput(f"{variable} is {protocol!r}, and Annalis sends only http/protobuf. {remedy}")
    return names


def _setting(signal: str, name: str) -> tuple[str, str]:
    """The variable that decides, and its value."""
    own = f"OTEL_EXPORTER_OTLP_{signal}_{name}"
    variable = own if os.getenv(own) else f"OTEL_EXPORTER_OTLP_{name}"
    return variable, os.getenv(variable, "").strip()


def _flush(shutdowns: Sequence[Callable[[], object]]) -> None:
    deadline, threads = time.monotonic() + _PARTING_SECONDS, []
    for shutdown in shutdowns:
        try:
            (thread := threading.Thread(target=shutdown, daemon=True)).start()
            threads.append(thread)
        except RuntimeError:  # Python 3.12 starts no thread at exit, which leaves the exporter's own timeout.
            shutdown()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
