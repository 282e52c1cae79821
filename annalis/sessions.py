"""`runtime.sessions`: transcripts."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import annalis
from annalis.bus.snapshot import Following, SessionSnapshot, snapshot_of
from annalis.following import follow
from annalis.history import folded_at, fork, no_session, request_at
from annalis.intake import adding, redacted, redacted_message
from annalis.kernel.accounting.terms import period_of
from annalis.kernel.actors import actor_or_user
from annalis.kernel.arguments import duration
from annalis.kernel.core.admission import refuse_a_child
from annalis.kernel.effects.scope import current_scope
from annalis.kernel.errors import InvalidInput
from annalis.kernel.events import SessionAppended
from annalis.kernel.ids import DEFAULT_TENANT, Stream, Tenants, checked_id, mint
from annalis.kernel.log.record import prepare
from annalis.kernel.messages import ChatMessage, checked_messages
from annalis.kernel.requests import RecordedRequest
from annalis.projections.ledger import stamp
from annalis.projections.memories import owner_key
from annalis.projections.projection import newest_first
from annalis.projections.sessions import SessionInfo, SessionList
from annalis.receipts import append_once
from annalis.wiring import Wiring


class Sessions:
    def __init__(self, parts: Wiring) -> None:
        self._parts = parts

    async def messages(self, session_id: str, *, tenant_id: str = DEFAULT_TENANT) -> builtins.list[ChatMessage]:
        """The transcript, without the system prompt."""
        state = (await folded_at((await self._parts()).engine, Stream.session(session_id, tenant_id), None)).state
        return [*state.transcript.messages(), *state.inbox]

    async def at(self, session_id: str, seq: int | None = None, *, tenant_id: str = DEFAULT_TENANT) -> SessionSnapshot:
        """The session as it was just after its event `seq`; without one, as it is now."""
        engine, stream = (await self._parts()).engine, Stream.session(session_id, tenant_id)
        return await snapshot_of(engine.store, stream, await folded_at(engine, stream, seq))

    async def request(
        self, session_id: str, seq: int | None = None, *, tenant_id: str = DEFAULT_TENANT
    ) -> RecordedRequest:
        """Exactly what the model was given in the latest request up to the event `seq`."""
        return await request_at((await self._parts()).engine, Stream.session(session_id, tenant_id), seq)

    async def fork(
        self,
        session_id: str,
        at: int | None = None,
        *,
        new_id: str | None = None,
        actor: str | None = None,
        tenant_id: str = DEFAULT_TENANT,
    ) -> str:
        """Start a session that goes on from this one's event `at`, or from its end, and return its id."""
        parent = Stream.session(session_id, tenant_id)
        child = Stream.session(mint("ses") if new_id is None else new_id, tenant_id)
        await fork((await self._parts()).engine, parent, at, child, actor)
        return child.id

    async def erase(
        self,
        session_id: str | None = None,
        *,
        user_id: str | None = None,
        actor: str | None = None,
        tenant_id: str = DEFAULT_TENANT,
    ) -> annalis.ErasureReport:
        """Remove for good the content of a session, or of all sessions of a user. Usage, costs and the chain stay.

        What was learned from them goes too, and open runs are cancelled. If it is cut short, call it again.
        """
        from annalis.erasing import Eraser, memories_where

        if (session_id is None) == (user_id is None):
            raise InvalidInput("Give erase either a session_id or a user_id.")
        parts = await self._parts()
        if session_id is not None:
            ids, memories = [session_id], []
        else:
            sessions = await self.list(user_id=user_id, tenant_id=checked_id("tenant_id", tenant_id))
            ids, memories = (
                [each.id for each in sessions],
                await memories_where(parts, tenant_id, "owner=?", owner_key(user_id, None)),
            )
        return await Eraser(parts, actor_or_user(actor)).erase(
            [Stream.session(id_, tenant_id) for id_ in ids], memories
        )

    async def prune(
        self,
        older_than: timedelta | float,
        *,
        dry_run: bool = False,
        actor: str | None = None,
        tenant_id: Tenants = DEFAULT_TENANT,
    ) -> annalis.ErasureReport:
        """Erase the sessions in which nothing has happened for that long, except those that are still needed."""
        from annalis.retention import prune

        cutoff = datetime.now(UTC) - duration("older_than", older_than)
        return await prune(await self._parts(), cutoff, tenant_id, actor_or_user(actor), dry_run)

    async def follow(
        self, session_id: str, *, types: str | Iterable[str] | None = None, tenant_id: str = DEFAULT_TENANT
    ) -> Following:
        """The session as it is now, and then exactly the events after that, from any process."""
        return await follow((await self._parts()).engine, Stream.session(session_id, tenant_id), types)

    async def append(
        self,
        session_id: str,
        messages: Iterable[ChatMessage | Mapping[str, Any]],
        *,
        request_id: str | None = None,
        actor: str | None = None,
        tenant_id: str = DEFAULT_TENANT,
    ) -> None:
        """Add messages, creating the session if need be. A run that is under way reads them at its next step.

        A `request_id` makes it safe to repeat: in one tenant, the same id adds the messages once.
        """
        stream, checked = Stream.session(session_id, tenant_id), checked_messages(messages)
        if checked:
            engine, scope = (await self._parts()).engine, current_scope.get()
            journal = await engine.journals.open(stream)
            if not (scope and scope.stream == stream):  # An agent's own tools work the same when it is a child.
                refuse_a_child(journal.state.lineage, "takes no messages from outside")
            cleaned, notes = await redacted(self._parts, stream, checked, each=redacted_message)
            event = prepare(SessionAppended(messages=[*cleaned]), "The messages")
            add = adding(stream, None, [event, *notes])
            if request_id is None:
                await journal.append(add, actor)
            else:
                await append_once(engine, journal, add, actor, request_id, checked)

    async def list(
        self,
        *,
        user_id: str | None = None,
        search: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
        before: int | None = None,
        tenant_id: Tenants = DEFAULT_TENANT,
    ) -> builtins.list[SessionInfo]:
        """Sessions but those of child runs, the latest active first. The next page is `before` a `position`.

        `since` and `until` keep those that were last active at or after the one, and began before the other.
        """
        since, until = period_of(since, until)
        only = ["parent_id IS NULL"]
        if since:  # A repricing is no activity. What was erased has only its latest event to go by.
            only.append(f"coalesce(nullif(active_at, ''), updated_at)>='{stamp(since)}'")
        if until:
            only.append(f"created_at<'{stamp(until)}'")
        return await self._select(tenant_id, limit, before, search, " AND ".join(only), user_id=user_id)

    async def get(self, session_id: str, *, tenant_id: str = DEFAULT_TENANT) -> SessionInfo:
        for session in await self._select(
            checked_id("tenant_id", tenant_id), None, id=checked_id("session_id", session_id)
        ):
            return session
        raise no_session(session_id, tenant_id)

    async def _select(self, tenant_id: Tenants, *page: Any, **equal: Any) -> builtins.list[SessionInfo]:
        select = newest_first(SessionInfo, tenant_id, *page, **equal)
        return [SessionInfo.of(row) for row in await (await self._parts()).projector.query(SessionList, *select)]
