"""Where telemetry ends up in tests: in a host's providers, or in an OTLP receiver on loopback."""

import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from annalis.kernel import otel
from annalis.telemetry.instruments import instruments

CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Host(SpanProcessor):
    def __init__(self, monkeypatch):
        self.spans, self.unended, self._reader = [], {}, InMemoryMetricReader()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.tracer = self.provider.get_tracer("host")
        self._meters = MeterProvider([self._reader], shutdown_on_exit=False)
        # The public setters work once in a process.
        monkeypatch.setattr("opentelemetry.trace._TRACER_PROVIDER", self.provider)
        monkeypatch.setattr("opentelemetry.metrics._internal._METER_PROVIDER", self._meters)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._meters.shutdown()
        otel.tracer.cache_clear()
        instruments.cache_clear()

    def on_start(self, span, parent_context=None):
        self.unended[span.context.span_id] = span.name

    def on_end(self, span):
        del self.unended[span.context.span_id]
        self.spans.append(span)

    def named(self, start):
        return [span for span in self.spans if span.name.startswith(start)]

    def tree(self, parent=None):
        """Each span as its name, with any error type behind it, and with its children if it has any."""
        found = []
        for span in sorted(self.spans, key=lambda span: span.start_time):
            if (span.parent and span.parent.span_id) == parent:
                error = span.attributes.get("error.type")
                assert span.status.is_ok == (error is None)
                name, children = f"{span.name} !{error}" if error else span.name, self.tree(span.context.span_id)
                found.append({name: children} if children else name)
        return found

    def points(self, name):
        data = self._reader.get_metrics_data()
        metrics = [each for scope in data.resource_metrics[0].scope_metrics for each in scope.metrics]
        return [point for metric in metrics if metric.name == name for point in metric.data.data_points]


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.requests, self.status = f"http://127.0.0.1:{self.server_port}", [], 200
        self.answering = threading.Event()
        self.answering.set()

    def env(self, **more):
        return {**os.environ, "OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "NO_PROXY": "127.0.0.1", **more}

    def _bodies(self, path, kind):
        return [kind.FromString(request.body) for request in self.requests if request.path == path]

    @property
    def everything(self):
        return b"".join(request.body for request in self.requests)

    @property
    def spans(self):
        return [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
                links=[link.trace_id.hex() for link in span.links],
                attributes=_values(span.attributes),
                resource=_values(resource.resource.attributes),
            )
            for body in self._bodies("/v1/traces", ExportTraceServiceRequest)
            for resource in body.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]

    @property
    def metrics(self):
        return {
            metric.name: metric
            for body in self._bodies("/v1/metrics", ExportMetricsServiceRequest)
            for resource in body.resource_metrics
            for scope in resource.scope_metrics
            for metric in scope.metrics
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        if not self.server.answering.is_set():
            self.server.answering.wait()
            return
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiving():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield collector
        finally:
            collector.answering.set()
            collector.shutdown()
