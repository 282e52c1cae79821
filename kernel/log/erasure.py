"""Which content a `session.erased` event accounts for, and removing it from the stored rows."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from annalis.kernel import events as ev
from annalis.kernel.errors import AgentError
from annalis.kernel.log.blobs import referenced
from annalis.kernel.log.reading import corrupt, decode_facts, stream_pages
from annalis.kernel.log.record import Record, Row
from annalis.kernel.stores.port import Store

ERASED = ev.SessionErased.type
DERIVED = frozenset(
    kind.type
    for kind in (ev.SessionEdited, ev.SessionCompacted, ev.CompactionFailed, ev.ModelRequested, ev.ModelConsulted)
)
"""The events of a fork that may hold copies of what it inherited."""

_BATCH_ROWS = 250
_BATCH_BYTES = 2 * 1024 * 1024
_PAUSE_SECONDS = 0.003
"""Between batches, so that other processes get SQLite's lock."""


class Erasure(NamedTuple):
    row: Row
    event: ev.SessionErased

    @classmethod
    def of(cls, row: Row) -> "Erasure":
        event = decode_facts(row).data
        if not isinstance(event, ev.SessionErased):
            raise corrupt(row, "it is an erasure that this release cannot read")
        return cls(row, event)

    @property
    def is_whole(self) -> bool:
        return self.event.source is None

    def covers(self, row: Row) -> bool:
        return row.seq < self.row.seq and (self.is_whole or row.type in DERIVED)


class Removed(NamedTuple):
    events: int = 0
    bytes: int = 0

    def plus(self, other: "Removed") -> "Removed":
        return Removed(self.events + other.events, self.bytes + other.bytes)


async def erasures_of(store: Store, stream: str) -> list[Erasure]:
    """Those that can be read. `verify` names any other."""
    found, after = [], 0
    while rows := await store.read_stream(stream, after, types=[ERASED]):
        for row in rows:
            with suppress(AgentError):
                found.append(Erasure.of(row))
        after = rows[-1].seq
    return found


async def wiped_at(store: Store, stream: str, before: int = sys.maxsize) -> int:
    """The `seq` of the stream's latest whole erasure, or 0."""
    wipes = [each.row.seq for each in await erasures_of(store, stream) if each.is_whole]
    return max((seq for seq in wipes if seq < before), default=0)


async def scrub(store: Store, stream: str, erasures: Sequence[Erasure]) -> Removed:
    """Remove what `erasures` cover, in short transactions.

    The newest rows go first and the blobs last, so that whatever remains at any moment can be read and verified.
    """
    doomed, blobs, removed = await survey(store, stream, lambda row: any(each.covers(row) for each in erasures))
    while doomed:
        last, size = doomed.pop()
        batch = {last}
        while doomed and last - doomed[-1][0] < _BATCH_ROWS and (size := size + doomed[-1][1]) < _BATCH_BYTES:
            batch.add(doomed.pop()[0])
        rows = [row async for page in stream_pages(store, stream, min(batch) - 1, last) for row in page]
        await store.rewrite(stream, {row.seq: _emptied(row) for row in rows if row.seq in batch})
        await asyncio.sleep(_PAUSE_SECONDS if doomed else 0)
    for name in blobs:
        await store.rewrite(stream, blobs={name: None})
    return removed


async def survey(
    store: Store, stream: str, is_covered: Callable[[Row], bool]
) -> tuple[list[tuple[int, int]], list[str], Removed]:
    """The `seq` and size of each covered row that has content, and the blobs that no other row needs."""
    unused, doomed = await store.blob_sizes(stream), list[tuple[int, int]]()
    async for rows in stream_pages(store, stream):
        for row in rows:
            if not is_covered(row):
                with suppress(ValueError):
                    for name in referenced(Record.split(row.state).content):
                        unused.pop(name, None)
            elif (emptied := _emptied(row)) != row.state:
                doomed.append((row.seq, max(len(row.state) - len(emptied), 0)))
    return doomed, list(unused), Removed(len(doomed), sum(size for _, size in doomed) + sum(unused.values()))


def _emptied(row: Row) -> bytes:
    """In a damaged row, nobody can tell the content from the facts."""
    try:
        return Record.split(row.state).without_content().join()
    except ValueError:
        return b"{}"
