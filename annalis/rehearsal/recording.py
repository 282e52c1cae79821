"""A session's events, each with the state that it met."""

from typing import NamedTuple

from annalis.kernel import events as ev
from annalis.kernel.core.state import State
from annalis.kernel.folding import Folded, fold
from annalis.kernel.log.reading import Entry
from annalis.kernel.stores.port import Store

_IMMATERIAL = (ev.MessageDelta, ev.CostAssessed)


class Moment(NamedTuple):
    seq: int
    run_id: str | None
    event: ev.EventData | ev.Untyped
    before: State


async def moments_of(store: Store, stream: str, after: int, last: int) -> list[Moment]:
    """States share their transcript, so each costs the same however long that is."""
    start, moments = Folded.empty(stream), list[Moment]()
    before = start.state

    def keep(entry: Entry, state: State) -> None:
        nonlocal before
        if not isinstance(entry.data, _IMMATERIAL):
            if entry.row.seq > after:
                moments.append(Moment(entry.row.seq, entry.run_id, entry.data, before))
            before = state.copy()

    await fold(store, stream, start, last, keep)
    return moments
