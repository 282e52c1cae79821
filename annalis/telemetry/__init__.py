"""OpenTelemetry for runs. The package's other modules import it, so they are loaded only once it is on."""

from typing import TYPE_CHECKING
from weakref import WeakSet

from annalis.kernel.ids import Stream
from annalis.kernel.tracing import Trace, is_on

if TYPE_CHECKING:
    from annalis.wiring import Parts

WATCHED: "WeakSet[Parts]" = WeakSet()
"""The runtimes whose lag is reported."""


def trace_of(agent: str, stream: Stream) -> Trace | None:
    if not is_on():
        return None
    from annalis.telemetry.live import LiveTrace

    return LiveTrace(agent, stream)


def watch_lag(parts: "Parts") -> None:
    """Until it closes. A reader's lag is its writers' to report."""
    if not parts.store.read_only:
        WATCHED.add(parts)
    if is_on():  # Opening a runtime thus sets up export, also in a process that never drives a run.
        from annalis.telemetry.instruments import instruments

        instruments()
