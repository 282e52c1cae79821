"""Events that effects have reported, until the driver commits them."""

import asyncio
from collections.abc import Generator, Sequence
from typing import Any

from annalis.kernel import events as ev
from annalis.kernel.core.closing import out_of_turn
from annalis.kernel.journal import Draft
from annalis.kernel.log.chain import Write
from annalis.kernel.log.record import Prepared, prepare
from annalis.kernel.signals import call_on, settle
from annalis.kernel.stores.port import Conflict

_ALWAYS_TRUE = (ev.UsageRecorded, ev.ModelConsulted, ev.AccountingError, ev.BudgetChecked, ev.ToolReturned, ev.Untyped)


class Parcel:
    """Events that are committed together. Awaiting it waits for that commit."""

    __slots__ = ("_error", "_settled", "_waiters", "erasures", "events", "run_id", "writes")

    def __init__(
        self, run_id: str, events: Sequence[ev.EventData | Prepared], erasures: int, writes: Sequence[Write] = ()
    ) -> None:
        self.run_id, self.erasures, self.writes = run_id, erasures, writes
        self.events = [event if isinstance(event, Prepared) else prepare(event) for event in events]
        self._settled = False
        self._error: BaseException | None = None
        self._waiters: tuple[asyncio.Future[None], ...] = ()

    def add_to(self, draft: Draft, owner: str) -> None:
        """This is the fence: a driver that has lost the run adds only what is true whoever drives it.

        If the session has been erased since, it adds no content.
        """
        run = draft.state.active
        for write in self.writes:
            if any(other.stream == write.stream for other in draft.writes):
                raise Conflict(write.stream)
            draft.writes.append(write)
        if run and run.id == self.run_id and run.owner == owner:
            draft.add(self.run_id, *self.events)
            return
        for event in self.events:
            if event.content and draft.state.erasures != self.erasures:
                late = event.data if isinstance(event.data, ev.ToolReturned) else out_of_turn(event.data)
                draft.add(self.run_id, *([late.model_copy(update={"output": None})] if late else []))
            elif isinstance(event.data, _ALWAYS_TRUE):
                draft.add(self.run_id, event)
            elif isinstance(event.data, ev.CostAssessed):  # Whoever took over has assessed it as unknown.
                draft.add(self.run_id, event.data.model_copy(update={"revision": event.data.revision + 1}))
            elif late := out_of_turn(event.data):
                draft.add(self.run_id, late)

    def settle(self, error: BaseException | None = None) -> None:
        self._error, self._settled = error, True
        for waiter in self._waiters:
            call_on(waiter.get_loop(), settle, waiter, error)

    def __await__(self) -> Generator[Any, None, None]:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters += (waiter,)
        if self._settled:
            settle(waiter, self._error)
        return waiter.__await__()
