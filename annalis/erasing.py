"""Erasure: first the event that accounts for it, and then the removal, which anyone can finish."""

import sys
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from annalis.history import no_session
from annalis.kernel import events as ev
from annalis.kernel.core.admission import refuse_a_child
from annalis.kernel.core.closing import close
from annalis.kernel.errors import UNREADABLE, AgentError
from annalis.kernel.folding import ancestors_of
from annalis.kernel.ids import Stream, parse_stream
from annalis.kernel.journal import Draft
from annalis.kernel.log.chain import Head, Write
from annalis.kernel.log.erasure import ERASED, Erasure, Removed, erasures_of, scrub, wiped_at
from annalis.kernel.log.reading import head_of, log_pages, row_at
from annalis.kernel.log.record import hash_of, prepare
from annalis.kernel.log.trees import children_of, lineage_of
from annalis.kernel.recollection import memory_stream
from annalis.kernel.stores.port import (
    CREATE_TRACKING,
    SAVE_CURSOR,
    Conflict,
    MissingTable,
    Statement,
    refuse_if_read_only,
)
from annalis.projections.inbox import ApprovalInbox
from annalis.projections.memories import MemoryList
from annalis.projections.runs import OPEN, RunList
from annalis.projections.sessions import SessionList
from annalis.wiring import Parts

_CURSOR = "erasures"
"""Every erasure up to this position is finished."""
_MEMORIES_AT_ONCE = 250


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
    ancestors: list[SessionName] = field(default_factory=list)
    """The sessions that erased forks came from. They still hold what those had inherited."""
    kept: list[SessionName] = field(default_factory=list)
    """Old enough to be pruned, but with an open run, an unknown outcome, or a fork that stays."""
    nats: Literal["erased", "pending"] | None = None
    """`pending` until a relay reaches the server. `None` if this runtime has no NATS."""
    memories: int = 0
    """How many were erased too."""


class Eraser:
    def __init__(self, parts: Parts, actor: str) -> None:
        refuse_if_read_only(parts.store)
        self._parts, self._store, self._actor = parts, parts.store, actor
        self._forks: list[Stream] = []
        self._removed, self._latest, self._memories = Removed(), 0, 0

    async def erase(self, streams: Sequence[Stream], memories: Sequence[Stream] = ()) -> ErasureReport:
        """The `memories` go besides those that were learned in these sessions."""
        store, before, ancestors = self._store, await self._store.space(), dict[Stream, None]()
        for stream in streams:
            if (last := await store.last_row(stream.key)) is None:
                raise no_session(stream.id, stream.tenant)
            lineage = None
            with suppress(AgentError):  # A damaged session can be erased too.
                lineage = await lineage_of(store, stream.key)
            refuse_a_child(lineage, "its parent holds copies of its content")
            if last.seq != await wiped_at(store, stream.key):
                await self._record(stream, ev.SessionErased())
        await self._record_of_memories(memories, "request")
        await self._carry_out([*streams, *memories])
        for stream in streams:
            first = await row_at(store, stream.key, 1)
            for key in await ancestors_of(store, first) if first else ():
                if await wiped_at(store, key):
                    break
                ancestors[parse_stream(key)] = None
        return replace(await self._conclude(streams, before), ancestors=names_of(ancestors))

    async def finish(self, erased: Sequence[Stream] = ()) -> ErasureReport:
        """Carry out every erasure in the log that is not known to be finished."""
        store, before, end = self._store, await self._store.space(), await self._store.last_position()
        async for rows in log_pages(store, await self._cursor(), end, [ERASED]):
            await self._carry_out([parse_stream(row.stream) for row in rows])
        report = await self._conclude(erased, before)
        await store.transact([Statement(CREATE_TRACKING), Statement(SAVE_CURSOR, [(_CURSOR, end)])])
        return report

    async def _carry_out(self, streams: Sequence[Stream]) -> None:
        """Every fork is told before anything is removed, since until then it goes on with what it inherited."""
        found: dict[Stream, list[Erasure]] = {}
        waiting = deque(streams)
        while waiting:
            if (stream := waiting.popleft()) in found:
                continue
            found[stream] = await erasures_of(self._store, stream.key)
            for row, event in found[stream]:
                self._latest = max(self._latest, row.position)
                if stream.kind != "session":
                    continue
                learned = await memories_where(
                    self._parts, stream.tenant, "session_id=? AND position<?", stream.id, row.position
                )
                await self._record_of_memories(learned, event.reason)
                waiting += learned
                for key in await children_of(self._store, stream.key, row.seq) if event.source is None else ():
                    # One that has not begun gets the event too, and then never does.
                    if not await wiped_at(self._store, key):
                        await self._record(parse_stream(key), ev.SessionErased(reason=event.reason))
                    waiting.append(parse_stream(key))
                for fork in await heirs(self._parts, stream, row.seq):
                    if not any(each.row.position > row.position for each in await erasures_of(self._store, fork.key)):
                        await self._record(
                            fork, ev.SessionErased(reason=event.reason, source=event.source or stream.id)
                        )
                        self._forks.append(fork)
                        found.pop(fork, None)
                    waiting.append(fork)
        for stream, erasures in found.items():
            self._removed = self._removed.plus(await scrub(self._store, stream.key, erasures))
            await self._parts.engine.journals.refresh_if_held(stream)

    async def _conclude(self, erased: Sequence[Stream], space_before: int) -> ErasureReport:
        if self._latest:
            from annalis.toolkits.sandboxes.pool import close_erased

            await self._parts.projector.forget_content(self._latest)
            await self._store.settle()
            await close_erased(self._store)
        returned, forks = max(space_before - await self._store.space(), 0), names_of(dict.fromkeys(self._forks))
        return ErasureReport(
            names_of(erased), *self._removed, returned, forks, nats=await self._on_nats(), memories=self._memories
        )

    async def _record(self, stream: Stream, erased: ev.SessionErased) -> None:
        """A session is read only to close its open runs. If it cannot be, they are closed from their facts."""
        engine, query = self._parts.engine, self._parts.projector.query
        select, place = "SELECT id FROM {table} WHERE tenant_id=? AND session_id=? AND ", (stream.tenant, stream.id)

        def build(draft: Draft) -> None:
            for run in draft.state.open_runs[::-1]:
                draft.add(run.id, *close(draft.state, run, _CANCELLED, cause="its run was cancelled by an erasure"))
            draft.add(None, erased)

        while True:
            write = Write(stream.key, await head_of(self._store, stream.key), self._actor)
            if runs := await query(RunList, f"{select}({OPEN}) IS TRUE", place):  # So by the index of the session.
                try:
                    return await (await engine.journals.open(stream)).append(build, self._actor)
                except AgentError as error:
                    if error.code not in UNREADABLE:
                        raise
                for (id_,) in await query(
                    ApprovalInbox, select.replace("session_id", "stream") + "status='pending'", place
                ):
                    write.add(prepare(ev.ApprovalRevoked(approval_id=id_)))
                for (id_,) in runs:
                    write.add(prepare(ev.RunCancelled()), id_)
            write.add(prepare(erased))
            with suppress(Conflict):
                return await engine.commit(write)

    async def _record_of_memories(self, memories: Sequence[Stream], reason: Literal["request", "retention"]) -> None:
        erased = prepare(ev.SessionErased(reason=reason))
        for start in range(0, len(memories), _MEMORIES_AT_ONCE):
            while True:
                rows = await self._store.read_streams(
                    [each.key for each in memories[start : start + _MEMORIES_AT_ONCE]]
                )
                lasts = [row for row in {row.stream: row for row in rows}.values() if row.type != ERASED]
                writes = [Write(row.stream, Head(row.seq, hash_of(row.state)), self._actor) for row in lasts]
                for write in writes:
                    write.add(erased)
                with suppress(Conflict):
                    if writes:
                        await self._parts.engine.commit(*writes)
                    self._memories += len(writes)
                    break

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


async def heirs(parts: Parts, parent: Stream, before: int = sys.maxsize) -> list[Stream]:
    """The forks that have what the session held before that event of its own."""
    select = "SELECT id, forked_at FROM {table} WHERE tenant_id=? AND forked_from=? AND forked_at<?"
    if not (rows := await parts.projector.query(SessionList, select, (parent.tenant, parent.id, before))):
        return []
    since = await wiped_at(parts.store, parent.key, before)
    forks = [parent._replace(id=id_) for id_, at in rows if at >= since]
    return [fork for fork in forks if not await wiped_at(parts.store, fork.key)]


async def memories_where(parts: Parts, tenant_id: str, condition: str, *params: object) -> list[Stream]:
    select = f"SELECT id FROM {{table}} WHERE {condition} AND tenant_id=?"
    return [
        memory_stream(tenant_id, id_)
        for (id_,) in await parts.projector.query(MemoryList, select, (*params, tenant_id))
    ]


def names_of(streams: Iterable[Stream]) -> list[SessionName]:
    return [SessionName(stream.tenant, stream.id) for stream in streams]


_CANCELLED = ev.RunCancelled(reason="A session whose content it held was erased.")
