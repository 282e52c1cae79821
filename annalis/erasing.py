"""Erasure: first the event that accounts for it, and then the removal, which anyone can finish."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from annalis.history import no_session
from annalis.kernel import events as ev
from annalis.kernel.core.closing import close
from annalis.kernel.errors import AgentError
from annalis.kernel.ids import Stream, parse_stream
from annalis.kernel.journal import Draft
from annalis.kernel.log.chain import Write
from annalis.kernel.log.erasure import ERASED, Erasure, Removed, erasures_of, scrub
from annalis.kernel.log.reading import head_of, log_pages
from annalis.kernel.log.record import prepare
from annalis.kernel.stores.port import (
    CREATE_TRACKING,
    SAVE_CURSOR,
    Conflict,
    MissingTable,
    Statement,
    refuse_if_read_only,
)
from annalis.projections.runs import OPEN, RunList
from annalis.projections.sessions import SessionList
from annalis.wiring import Parts

_CURSOR = "erasures"
"""Every erasure up to this position is finished."""


@dataclass(frozen=True, slots=True)
class SessionName:
    tenant_id: str
    id: str


@dataclass(frozen=True, slots=True)
class ErasureReport:
    sessions: list[SessionName]
    """Those that were erased or, in a dry run, would be."""
    events: int
    """How many lost their content."""
    bytes_removed: int
    """From events and blobs."""
    bytes_returned: int = 0
    """By which the store shrank on disk. Databases keep freed space for their own use."""
    forks: list[SessionName] = field(default_factory=list)
    """Those that lost what they had inherited."""
    kept: list[SessionName] = field(default_factory=list)
    """Old enough to be pruned, but with an open run, an unknown outcome, or a fork that stays."""
    nats: Literal["erased", "pending"] | None = None
    """`pending` until a relay reaches the server. `None` if this runtime has no NATS."""


class Eraser:
    def __init__(self, parts: Parts, actor: str) -> None:
        refuse_if_read_only(parts.store)
        self._parts, self._store, self._actor = parts, parts.store, actor
        self._forks: list[SessionName] = []

    async def erase(self, streams: Sequence[Stream]) -> ErasureReport:
        for stream in streams:
            if (last := await self._store.last_row(stream.key)) is None:
                raise no_session(stream.id, stream.tenant)
            if last.type != ERASED or not Erasure.of(last).is_whole:
                await self._record(stream, ev.SessionErased())
        return await self.finish([SessionName(stream.tenant, stream.id) for stream in streams])

    async def finish(self, sessions: list[SessionName], kept: Sequence[SessionName] = ()) -> ErasureReport:
        """Carry out every erasure in the log that is not known to be finished."""
        store, removed, latest = self._store, Removed(), 0
        before, position = await store.space(), await self._cursor()
        while position < (end := await store.last_position()):
            forks = len(self._forks)
            async for rows in log_pages(store, position, end, [ERASED]):
                for row in rows:
                    erasures, latest = await erasures_of(store, row.stream), row.position
                    await self._pass_on(Erasure.of(row), erasures)
                    removed = removed.plus(await scrub(store, row.stream, erasures))
                    await self._parts.engine.journals.refresh_if_held(parse_stream(row.stream))
            position = end
            if len(self._forks) == forks:
                break
        if latest:
            await self._parts.projector.forget_content(latest)
            await store.settle()
        await store.transact([Statement(CREATE_TRACKING), Statement(SAVE_CURSOR, [(_CURSOR, position)])])
        returned = max(before - await store.space(), 0)
        return ErasureReport(sessions, *removed, returned, self._forks, list(kept), await self._on_nats())

    async def _record(self, stream: Stream, erased: ev.SessionErased) -> None:
        """A session with no open run is not read, so it can be erased without its key, and however damaged."""
        engine = self._parts.engine
        select = f"SELECT 1 FROM {{table}} WHERE tenant_id=? AND session_id=? AND {OPEN} LIMIT 1"
        write = Write(stream.key, await head_of(self._store, stream.key), self._actor)
        if not await self._parts.projector.query(RunList, select, (stream.tenant, stream.id)):
            write.add(prepare(erased))
            with suppress(Conflict):
                return await engine.commit(write)

        def build(draft: Draft) -> None:
            for run in draft.state.open_runs[::-1]:
                draft.add(run.id, *close(draft.state, run, _CANCELLED, cause="its run was cancelled by an erasure"))
            draft.add(None, erased)

        return await (await engine.journals.open(stream)).append(build, self._actor)

    async def _pass_on(self, erasure: Erasure, its_sessions: Sequence[Erasure]) -> None:
        """To the forks that inherited what it removes. Their own erasures pass it on in turn."""
        parent, row = parse_stream(erasure.row.stream), erasure.row
        since = max((each.row.seq for each in its_sessions if each.is_whole and each.row.seq < row.seq), default=0)
        select = "SELECT id FROM {table} WHERE tenant_id=? AND forked_from=? AND forked_at>=? AND forked_at<?"
        for (id_,) in await self._parts.projector.query(
            SessionList, select, (parent.tenant, parent.id, since, row.seq)
        ):
            fork, source = parent._replace(id=id_), erasure.event.source or parent.id
            own = await erasures_of(self._store, fork.key)
            if not any(each.is_whole or each.row.position > row.position for each in own):
                await self._record(fork, ev.SessionErased(reason=erasure.event.reason, source=source))
                self._forks.append(SessionName(fork.tenant, fork.id))

    async def _cursor(self) -> int:
        with suppress(MissingTable):
            for (position,) in await self._store.query(
                "SELECT notification_id FROM tracking WHERE application_name=?", (_CURSOR,)
            ):
                return int(position)
        return 0

    async def _on_nats(self) -> Literal["erased", "pending"] | None:
        if self._parts.relay is None:
            return None
        try:
            await self._parts.drain()
        except AgentError:
            return "pending"
        return "erased"


_CANCELLED = ev.RunCancelled(reason="A session whose content it held was erased.")
