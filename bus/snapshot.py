"""A session as of a watermark, for those who join late."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from annalis.bus.cursor import current_identity
from annalis.kernel.folding import Folded
from annalis.kernel.ids import Stream
from annalis.kernel.log.reading import Event
from annalis.kernel.messages import ChatMessage
from annalis.kernel.stores.port import Store
from annalis.kernel.values import Value, copied


class SessionSnapshot(BaseModel):
    """All of a session up to its event `seq`, and nothing after. One that does not exist yet is empty."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    tenant_id: str
    session_id: str
    seq: int
    log: str
    generation: int
    position: int
    """The watermark. The session's events after this position are exactly those after `seq`."""
    messages: list[ChatMessage]
    drafts: dict[str, str]
    """The text so far of each public message that is not among `messages` yet, by its id."""
    state: dict[str, Value]
    run_id: str | None
    """The run under way."""
    suspended: str | None
    """What that run waits for."""
    user_id: str | None = None


class Following(NamedTuple):
    snapshot: SessionSnapshot
    events: AsyncGenerator[Event, None]
    """Exactly the events after the snapshot. It waits for more until it is closed."""


async def take_snapshot(store: Store, stream: Stream, fold: Callable[[], Awaitable[Folded]]) -> SessionSnapshot:
    position = await store.last_position()  # Before the fold, which therefore has all of the session up to here.
    return await snapshot_of(store, stream, await fold(), position)


async def snapshot_of(store: Store, stream: Stream, folded: Folded, position: int = 0) -> SessionSnapshot:
    state, head, _ = folded
    for row in await store.read_stream(stream.key, head.seq - 1, 1) if head.seq else ():
        position = max(position, row.position)
    log, run = await current_identity(store), state.active
    return SessionSnapshot(
        tenant_id=stream.tenant,
        session_id=stream.id,
        seq=head.seq,
        log=log.id,
        generation=log.generation_at(position),
        position=position,
        messages=[*state.transcript.messages(), *state.inbox],
        user_id=state.user_id,
        drafts=run.drafts if run else {},
        state=copied(state.values),
        run_id=run.id if run else None,
        suspended=run.suspended if run else None,
    )
