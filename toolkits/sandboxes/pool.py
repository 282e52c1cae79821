"""A sandbox for each session."""

import asyncio
import contextvars
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Self, cast

from annalis.kernel.arguments import counted, duration
from annalis.kernel.background import Background
from annalis.kernel.driver import Driver
from annalis.kernel.effects.scope import Scope, current_scope
from annalis.kernel.engine import Engine
from annalis.kernel.errors import AgentError, InvalidInput, ToolRejection, describe
from annalis.kernel.events import StateChanged
from annalis.kernel.ids import checked_id, mint
from annalis.kernel.log.erasure import ERASED, Erasure
from annalis.kernel.stores.port import Store
from annalis.kernel.tools import ToolContext
from annalis.toolkits.sandboxes.local import UnixLocalSandbox
from annalis.toolkits.sandboxes.sandbox import Sandbox, SandboxLost
from annalis.toolkits.toolkit import Unavailable

LOST = "The sandbox of earlier calls is gone, with all of its files: it expired or was restarted. This one began empty."
ELSEWHERE = "Earlier calls used another sandbox, whose files are not here. This one began empty."

_LOOK_SECONDS = 5

_Owner = tuple[str, str | None, str | None]

_open: set[str] = set()
"""The ids of the sandboxes that this process's pools hold."""
_watching: "set[SandboxPool]" = set()
"""The pools that hold any, or are closing one."""

logger = logging.getLogger("annalis")


class _Use(NamedTuple):
    """Where a session's log stood when it used a sandbox."""

    engine: Engine
    stream: str
    seq: int

    @classmethod
    def of(cls, scope: Scope) -> Self:
        engine = cast(Driver, scope.recorder).engine
        now = engine.journals.get(scope.stream).folded
        outlived_an_erasure = now.state.erasures > scope.state.erasures
        return cls(engine, scope.stream.key, 0 if outlived_an_erasure else now.head.seq)

    async def is_erased(self, store: Store | None) -> bool:
        """As far as `store` can tell, or else the store of the runtime that used it."""
        if store is None and not self.engine.closing:
            store = self.engine.store
        if store and store.identity == self.engine.store.identity:
            with suppress(AgentError):  # The next look tries again.
                later = await store.read_stream(self.stream, self.seq, types=[ERASED])
                return any(Erasure.of(row).is_whole for row in later)
        return False


@dataclass(eq=False)
class _Held:
    sandbox: Sandbox
    notice: str | None
    """What the model has yet to be told of earlier files."""
    is_recorded: bool = False
    id: str = field(default_factory=lambda: mint("sandbox"))
    calls: int = 0
    used_at: float = 0
    last_use: _Use | None = None


@cache
def _background(process: int) -> Background:
    """Sandboxes outlast the loop of any one call, and must expire while no call is made."""
    return Background()


async def close_erased(store: Store) -> None:
    """Close this process's sandboxes of the sessions that have been erased from `store`."""
    await _all_done([closing for pool in _watching.copy() for closing in await pool._drop_erased(store)])


async def _all_done(futures: list[Future[None]]) -> None:
    await asyncio.shield(asyncio.gather(*map(asyncio.wrap_future, futures)))


class SandboxPool:
    """Give one to several toolkits, and a session has the same files in all of them.

    A session's state notes under `sandbox.<name>` which sandboxes it has, which is how a loss is noticed.
    Pools of one name share that key.
    """

    def __init__(
        self,
        name: str,
        sandbox: Callable[[], Sandbox] = UnixLocalSandbox,
        *,
        idle_timeout: float = 3600,
        max_sandboxes: int = 100,
    ) -> None:
        if not (callable(sandbox) and isinstance(sample := sandbox(), Sandbox) and sandbox() is not sample):
            raise InvalidInput("sandbox must make a new one for each session: give a class, or a function that does.")
        self._key, self._make = f"sandbox.{checked_id('The name of a SandboxPool', name)}", sandbox
        self.is_contained: bool = sample.is_isolated and not sample.keeps_files
        """Whether commands can change nothing of the host's."""
        self.secrets = sample.secrets
        self._idle = duration("idle_timeout", idle_timeout).total_seconds()
        self._most = counted("max_sandboxes", max_sandboxes, 1)
        self._lock, self._held, self._closing = threading.RLock(), dict[_Owner, _Held](), dict[Future[None], _Held]()

    async def use(self, ctx: ToolContext, work: Callable[[Sandbox], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        """What `work` makes of the session's sandbox, with a `notice` if its files were lost."""
        try:
            return await self._use(ctx, work)
        except SandboxLost:
            return await self._use(ctx, work)

    async def close(self) -> None:
        """Close every sandbox now. A later call gets a new one."""
        with self._lock:
            for owner in list(self._held):
                self._retire(owner)
            closing = list(self._closing)
        await _all_done(closing)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _use(self, ctx: ToolContext, work: Callable[[Sandbox], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        held = self._take(owner := (ctx.tenant_id, ctx.user_id, ctx.session_id), ctx)
        notice = held.notice

        async def started() -> dict[str, Any]:
            await held.sandbox.start()
            return await work(held.sandbox)

        try:
            await self._record(held, ctx)
            result = await asyncio.wrap_future(_background(os.getpid()).submit(started()))
        except SandboxLost:
            with self._lock:
                if self._held.get(owner) is held:
                    self._retire(owner)
            raise
        except ToolRejection as rejection:
            if not notice or isinstance(rejection, Unavailable):
                raise
            held.notice = None
            raise ToolRejection(f"{notice} {rejection}") from None
        finally:
            with self._lock:
                held.calls, held.used_at = held.calls - 1, time.monotonic()
        held.notice = None
        return {"notice": notice, **result} if notice else result

    async def _record(self, held: _Held, ctx: ToolContext) -> None:
        """State is otherwise committed with the call's outcome, and a killed call has none."""
        if (scope := current_scope.get()) and scope.caller.state is ctx.state:
            held.last_use = _Use.of(scope)
            if not held.is_recorded:
                await scope.record(StateChanged(key=self._key, value=ctx.state.get(self._key)))
                held.is_recorded = True

    def _take(self, owner: _Owner, ctx: ToolContext) -> _Held:
        with self._lock:
            known, held = ctx.state.get(self._key, []), self._held.get(owner)
            if held and ctx.run_id and held.id not in known:  # The session was erased, or went on in another process.
                self._retire(owner)
            if owner not in self._held:
                self._make_room()
                sandbox, others = self._make(), [each for each in known if each in _open]
                notice = None if sandbox.keeps_files or not known else ELSEWHERE if others == known else LOST
                self._held[owner] = held = _Held(sandbox, notice)
                _open.add(held.id)
                ctx.state.set(self._key, [*others, held.id])
            held = self._held[owner]
            held.calls += 1
            if self not in _watching:
                _watching.add(self)
                # In an empty context, so that it does not keep this call's run alive.
                contextvars.Context().run(_background(os.getpid()).submit, self._watch())
            return held

    def _make_room(self) -> None:
        if len(self._held) >= self._most:
            if not (idle := [owner for owner, held in self._held.items() if not held.calls]):
                raise Unavailable(f"All {self._most} sandboxes are busy. Try again later.")
            self._retire(min(idle, key=lambda owner: self._held[owner].used_at))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(min(self._idle / 4, _LOOK_SECONDS))
            await self._drop_erased()  # By another process.
            with self._lock:
                for owner, held in list(self._held.items()):
                    if not held.calls and held.used_at + self._idle < time.monotonic():
                        self._retire(owner)
                if not (self._held or self._closing):
                    _watching.discard(self)
                    return

    async def _drop_erased(self, store: Store | None = None) -> list[Future[None]]:
        """Returns the closing of each such sandbox, also of one that had begun to close."""
        with self._lock:
            every = [*self._held.values(), *self._closing.values()]
        erased = [held for held in every if held.last_use and await held.last_use.is_erased(store)]
        with self._lock:
            for owner in [owner for owner, held in self._held.items() if held in erased]:
                self._retire(owner)
            return [closing for closing, held in self._closing.items() if held in erased]

    def _retire(self, owner: _Owner) -> None:
        async def close(sandbox: Sandbox) -> None:
            try:
                await sandbox.close()
            except Exception as error:
                logger.warning("A sandbox could not be closed. %s", describe(error))

        def forget(closing: Future[None]) -> None:
            with self._lock:
                self._closing.pop(closing, None)

        _open.discard((held := self._held.pop(owner)).id)
        self._closing[closing := _background(os.getpid()).submit(close(held.sandbox))] = held
        closing.add_done_callback(forget)
