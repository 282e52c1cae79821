"""How far projections, the relay and consumers are behind. It is read only when metrics are collected."""

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from annalis.bus.cursor import Cursor, resume_position
from annalis.kernel.errors import AgentError
from annalis.telemetry import WATCHED

if TYPE_CHECKING:
    from annalis.wiring import Parts

_PATIENCE_SECONDS = 2

_relayed: "WeakKeyDictionary[Parts, int]" = WeakKeyDictionary()
"""Where each stream was last seen, so that the relay's lag goes on growing while NATS is down."""


class Lag(NamedTuple):
    kind: str
    name: str
    events: int


def lags() -> list[Lag]:
    """What cannot be read is left out, and is not reported as 0."""
    found: list[Lag] = []
    for parts in list(WATCHED):
        if parts.engine.closing:
            continue
        for read in (_of_projections, _of_consumers, _of_relay) if parts.relay else (_of_projections,):
            with suppress(RuntimeError):  # It has closed meanwhile.
                reading = parts.background.submit(read(parts))
                with suppress(Exception):
                    found += reading.result(_PATIENCE_SECONDS)
                reading.cancel()
    return found


async def _of_projections(parts: "Parts") -> list[Lag]:
    return [Lag("projection", each.name, each.lag) for each in await parts.projector.status()]


async def _of_consumers(parts: "Parts") -> list[Lag]:
    from annalis.bus.status import stream_status

    assert parts.settings.bus
    try:
        stream = await stream_status(parts.settings.bus)
    except AgentError:
        return []
    if stream.log not in (None, parts.store.identity.id):
        return []
    _relayed[parts] = resume_position(parts.store.identity, Cursor(stream.generation, stream.position))
    return [Lag("consumer", each.name, each.lag) for each in stream.consumers]


async def _of_relay(parts: "Parts") -> list[Lag]:
    if parts not in _relayed or not parts.settings.bus:
        return []
    return [Lag("relay", parts.settings.bus.stream, max(await parts.store.last_position() - _relayed[parts], 0))]
