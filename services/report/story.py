"""One session's story, read from a store."""

import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import datetime

from annalis import Event, Runtime
from annalis.history import no_session
from annalis.kernel import events as ev
from annalis.kernel.folding import Folded, fold
from annalis.kernel.ids import Stream
from annalis.kernel.log.erasure import erasures_of
from annalis.kernel.log.reading import decode, stream_pages
from annalis.services.transcript import ERASED, Line, Teller, inherited


class Story:
    """Up to the event `at`, or to the end. What it adds up to is known once `lines` has been read."""

    def __init__(self, runtime: Runtime, stream: Stream, at: int | None = None) -> None:
        self.runtime, self.stream, self.at = runtime, stream, at
        self.teller = Teller()
        self.first: Event | None = None
        self.last: Event | None = None

    async def lines(self) -> AsyncIterator[Line]:
        async for line in self._further():
            yield line
        if not self.last:
            raise no_session(self.stream.id, self.stream.tenant)

    def below(self) -> list["Story"]:
        """Those of child runs that are told in it."""
        return []

    async def _further(self, until: datetime | None = None) -> AsyncIterator[Line]:
        store, after = (await self.runtime._parts()).store, self.last.seq if self.last else 0
        erasures = await erasures_of(store, self.stream.key)
        lost_before = max((each.row.seq for each in erasures), default=0)
        async for rows in stream_pages(store, self.stream.key, after, self.at or sys.maxsize):
            for row in rows:  # One by one, so that all is told up to a corrupt event.
                event = (await decode(store, row, exact=True)).event()
                if until and event.time > until:
                    return
                self.first, self.last = self.first or event, event
                for line in self.teller.tell(event):
                    if line.kind == "request" and line.seq < lost_before and not line.erased:
                        line = replace(line, text=f"{line.text} {ERASED}", erased=True)  # It only points at content.
                    yield line
                if isinstance(event.data, ev.SessionForked) and not any(each.is_whole for each in erasures):
                    state = (await fold(store, self.stream.key, Folded.empty(self.stream.key), event.seq)).state
                    for message in state.transcript.messages():
                        yield inherited(event, message)

    @property
    def seconds(self) -> float:
        return (self.last.time - self.first.time).total_seconds() if self.first and self.last else 0

    def total(self) -> Line:
        assert self.last
        runs, tally = len(self.teller.runs), self.teller.tally
        cost, children = tally.cost(), sum(len(each.teller.runs) for each in self.below())
        text = plural(runs, "run") + f" and {plural(children, 'child run')}" * bool(children)
        text += f", {plural(tally.attempts, 'attempt')}: {tally.tokens()}; cost {cost}"
        return Line(self.last.seq, self.last.time, None, None, "total", text, seconds=self.seconds, cost=cost)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
