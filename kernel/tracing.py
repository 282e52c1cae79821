"""The port through which runs are traced, and the switch. While that is off, nothing of OpenTelemetry is imported."""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from annalis.kernel.core.state import State
    from annalis.kernel.models import CompleteOptions

UNTRACED = nullcontext()

_SWITCHES = (
    *("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"),
    *("OTEL_TRACES_EXPORTER", "OTEL_METRICS_EXPORTER"),
)
_GLOBALS = (
    ("opentelemetry.trace", "get_tracer_provider", "opentelemetry.trace.ProxyTracerProvider"),
    ("opentelemetry.metrics", "get_meter_provider", "opentelemetry.metrics._internal._ProxyMeterProvider"),
)
"""The API cannot be asked whether a provider is set. Until one is, it gives these stand-ins."""

_configuring = threading.Lock()


class Trace(Protocol):
    """It follows one caller's drivers, which may also finish runs ahead of the caller's. It never raises."""

    def begin(self) -> str | None:
        """New input is about to be recorded. Return the W3C `traceparent` that its run is to keep."""

    def calling(self) -> AbstractContextManager[object]:
        """Around all that follows `begin`. The input may start no run: it joins one, is a repeat, or is refused."""

    def committed(self, events: Sequence[tuple[str | None, object]], state: "State") -> None:
        """The driver has committed these events, each with its run. What they announce has not yet begun."""

    def inside(self, run_id: str, part: str | None = None) -> AbstractContextManager[object]:
        """Make current the span of a call or an attempt, by its id, or else that of the run."""

    def timed(self, attempt_id: str, options: "CompleteOptions") -> "CompleteOptions":
        """A request is about to be sent. Return its options, with callbacks that note its first chunk."""

    def end(self, error: BaseException | None) -> None:
        """A driver has stopped, perhaps because of `error`."""


def is_on() -> bool:
    """Whether there is a global provider: the host's, or else one that the `OTEL_*` variables ask for."""
    with _configuring:
        _configure()
    return _has_provider()


def is_disabled() -> bool:
    return os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def span(
    name: str, kind: Literal["PRODUCER", "CONSUMER"], attributes: Mapping[str, str | int | None]
) -> AbstractContextManager[object]:
    """A span around a block, below the current one."""
    if not is_on():
        return UNTRACED
    from annalis.kernel import otel

    return otel.around(name, kind, attributes)


def following(traceparent: str | None) -> AbstractContextManager[object]:
    """Within it, the current span is that one or, if it is missing or malformed, none."""
    if not is_on():
        return UNTRACED
    from annalis.kernel import otel

    return otel.within(otel.remote(traceparent))


def current_traceparent() -> str | None:
    if not is_on():
        return None
    from annalis.kernel import otel

    return otel.traceparent_of()


@cache
def _configure() -> None:
    if any(os.getenv(name, "") not in ("", "none") for name in _SWITCHES) and not (is_disabled() or _has_provider()):
        from annalis.kernel.exporting import install

        install()


def _has_provider() -> bool:
    for module, getter, stand_in in _GLOBALS:
        if module in sys.modules:
            kind = type(getattr(import_module(module), getter)())
            if f"{kind.__module__}.{kind.__name__}" != stand_in:
                return True
    return False


def _start_afresh() -> None:
    """The thread that held the lock is not in a forked child."""
    global _configuring
    _configuring = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
