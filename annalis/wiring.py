"""Putting a runtime's parts together on first use, and taking them apart when it is closed or the process ends."""

import asyncio
import atexit
import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple, cast

from annalis.bus.address import BusAddress
from annalis.kernel.background import Background
from annalis.kernel.chores import Chores
from annalis.kernel.driver import Driver
from annalis.kernel.effects.scope import Scope
from annalis.kernel.engine import Engine
from annalis.kernel.errors import AgentError, ErrorCode, InvalidInput
from annalis.kernel.guardrails import Redactor
from annalis.kernel.log.sealing import HostKey
from annalis.kernel.signals import call_on, wait_while
from annalis.kernel.stores import StoreAddress
from annalis.kernel.stores.port import Store
from annalis.projections.budgets import BudgetedTenants
from annalis.projections.cached import CachedQuestions
from annalis.projections.custom import refuse_unaware
from annalis.projections.inbox import ApprovalInbox, UncertainCalls
from annalis.projections.jobs import JobList
from annalis.projections.ledger import Ledger
from annalis.projections.ledger_queries import LedgerReader
from annalis.projections.memories import MemoryList
from annalis.projections.phone_calls import PhoneCalls
from annalis.projections.projection import Projection
from annalis.projections.projector import Projector
from annalis.projections.runs import RunList
from annalis.projections.sessions import SessionList
from annalis.projections.snapshots import Snapshots, load_snapshot, prepare_to_load
from annalis.projections.work import Work
from annalis.telemetry import watch_lag

PROJECTIONS = (
    SessionList(),
    Snapshots(),
    RunList(),
    ApprovalInbox(),
    UncertainCalls(),
    Ledger(),
    BudgetedTenants(),
    Work(),
    JobList(),
    MemoryList(),
    CachedQuestions(),
    PhoneCalls(),
)

_PATIENCE_SECONDS = 2
"""For what only saves time later: reaching NATS while opening, and the last batch of projections while closing."""
_HANG_UP_SECONDS = 30

logger = logging.getLogger("annalis")


class Settings(NamedTuple):
    store: StoreAddress
    read_only: bool
    bus: BusAddress | None
    lease_seconds: float
    projections: Sequence[Projection] = ()
    keys: Sequence[HostKey] = ()


def _projector(store: Store, settings: Settings) -> Projector:
    projections = [*PROJECTIONS, *settings.projections]
    if not settings.store.postgres:
        return Projector(store, projections)
    from annalis.memory.postgres_tables import IndexTables
    from annalis.projections.on_demand import OnDemandProjector

    return OnDemandProjector(store, projections, IndexTables())


class Parts:
    """An open runtime. Its own work runs on the background thread; runs stay on their callers' loops."""

    def __init__(self, store: Store, settings: Settings, background: Background) -> None:
        self.store, self.background, self.settings = store, background, settings
        self.projector = _projector(store, settings)
        self.ledger = LedgerReader(self.projector)
        self.engine = Engine(
            store, background, load_snapshot, self.projector.hear, self.ledger.spending, settings.lease_seconds
        )
        self.chores = Chores()
        self.conversations: dict[Callable[[], None], asyncio.AbstractEventLoop] = {}
        """What tells each open voice session to hang up, and its loop. It leaves once all that it heard is stored."""
        self.relay = None
        work = [self.engine.watch.poll(), self.engine.owners.beat(), self.projector.follow()]
        if settings.bus and not store.read_only:
            from annalis.bus.relay import Relay

            self.relay = Relay(store, self.engine.watch, settings.bus, load_snapshot)
            work.append(self.relay.run())
        self._tasks = [asyncio.create_task(each) for each in work]

    @classmethod
    async def open(cls, settings: Settings, background: Background) -> "Parts":
        store = await settings.store.open(settings.read_only)
        try:
            await store.keys.load(settings.keys)
            if store.keys.in_use:
                refuse_unaware(settings.projections)
            await prepare_to_load(store)
        except BaseException:
            await store.close()
            raise
        parts = cls(store, settings, background)
        watch_lag(parts)
        if parts.relay:  # So that a consumer which starts next finds the stream.
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await parts.relay.tried.wait()
        return parts

    async def drain(self, erasing_seconds: float | None = None) -> None:
        if self.relay is None:
            raise InvalidInput(
                "This runtime does not relay: it is read-only, or has no NATS URL (nats=, ANNALIS_NATS)."
            )
        await asyncio.wrap_future(self.background.submit(self.relay.drain(erasing_seconds)))

    async def close(self) -> None:
        try:
            await self._hang_up()
            await self.chores.close()
            await self.engine.close()
            if self.relay:
                with suppress(AgentError):  # The relay has said why.
                    await self.relay.drain(_PATIENCE_SECONDS)
            if self.projector.has_heard:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        await self.projector.catch_up()
        except AgentError as error:
            logger.warning("While closing: %s", error)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
            await self.store.close()

    async def _hang_up(self) -> None:
        for hang_up, loop in (told := self.conversations.copy()).items():
            call_on(loop, hang_up)
        await wait_while(
            lambda: any(each in self.conversations and loop.is_running() for each, loop in told.items()),
            _HANG_UP_SECONDS,
        )


class Wiring:
    """Await a call of it for the runtime's parts, from any thread or loop."""

    def __init__(self, settings: Settings, redactors: Sequence[Redactor] = ()) -> None:
        self.closed, self.redactors = False, redactors
        self._settings = settings
        self._forget()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._parts: Parts | None = None
        self._background: Background | None = None
        self._opening: Future[Parts] | None = None
        self._closing: Future[None] | None = None

    async def __call__(self) -> Parts:
        return self._parts or await asyncio.shield(asyncio.wrap_future(self._start()))

    @property
    def if_open(self) -> Parts | None:
        return self._parts

    def close(self) -> Future[None]:
        """Begin to close. It goes on even if nobody waits for the result."""
        with self._lock:
            self.closed = True
            if self._background and not self._closing:
                self._closing = self._background.submit(self._close(self._background))
            if not self._closing:
                self._closing = Future()
                self._closing.set_result(None)
            return self._closing

    def _start(self) -> Future[Parts]:
        with self._lock:
            if self.closed:
                raise AgentError(ErrorCode.STORE_UNAVAILABLE, "The runtime is closed. Make a new Runtime.")
            if not self._opening:
                self._background = Background()
                self._opening = self._background.submit(self._open(self._background))
                _OPEN.add(self)
            return self._opening

    async def _open(self, background: Background) -> Parts:
        try:
            self._parts = await Parts.open(self._settings, background)
        except BaseException:  # The next call tries again.
            with self._lock:
                self._opening = self._background = None
                _OPEN.discard(self)
            background.stop_soon()
            raise
        return self._parts

    async def _close(self, background: Background) -> None:
        try:
            if self._opening:
                await (await asyncio.wrap_future(self._opening)).close()
        finally:
            self._parts = None
            _OPEN.discard(self)
            background.stop_soon()


_OPEN: set[Wiring] = set()
_INHERITED: list[object] = []


def open_parts() -> list[Parts]:
    return [parts for wiring in _OPEN.copy() if (parts := wiring.if_open)]


def wiring_of(engine: Engine) -> Wiring:
    for wiring in _OPEN.copy():
        if (parts := wiring.if_open) and parts.engine is engine:
            return wiring
    raise AgentError(ErrorCode.STORE_UNAVAILABLE, "The runtime is closed.")


def wiring_behind(scope: Scope) -> Wiring:
    """That of the runtime which drives the scope's run."""
    return wiring_of(cast(Driver, scope.recorder).engine)


@atexit.register
def _close_all() -> None:
    for closing in [wiring.close() for wiring in list(_OPEN)]:
        with suppress(Exception):
            closing.result()


def _start_afresh() -> None:
    """A forked child has none of its parent's threads. It opens its own parts, and never finalises the parent's."""
    while _OPEN:
        wiring = _OPEN.pop()
        _INHERITED.append(vars(wiring).copy())
        wiring._forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
