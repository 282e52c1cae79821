"""Appends that are safe to repeat. A request's id is taken, as a stream of kind `request`, in the same commit."""

from collections.abc import Callable

from annalis.kernel.engine import Engine
from annalis.kernel.errors import AgentError, ErrorCode
from annalis.kernel.events import RequestAccepted
from annalis.kernel.ids import Stream, checked_id
from annalis.kernel.journal import Draft, Journal, salted_digest
from annalis.kernel.log.chain import Head, Write
from annalis.kernel.log.erasure import erasures_of
from annalis.kernel.log.reading import decode_facts
from annalis.kernel.log.record import prepare
from annalis.kernel.stores.port import Conflict


async def append_once(
    engine: Engine,
    journal: Journal,
    add: Callable[[Draft], None],
    actor: str | None,
    request_id: str,
    request: object,
) -> None:
    """Commit what `add` adds, unless that id has been used for this `request`. If it was used for another, raise."""
    key = Stream(journal.stream.tenant, "request", checked_id("request_id", request_id)).key

    def build(draft: Draft) -> None:
        add(draft)
        receipt = Write(key, Head(), actor)
        receipt.add(prepare(_receipt(journal, request, draft.digest if draft.write.head.salt else None)))
        draft.writes.append(receipt)

    if not await engine.store.last_row(key):
        try:
            return await journal.append(build, actor)
        except Conflict:
            pass
    [row] = await engine.store.read_stream(key)
    await journal.refresh()
    kept = decode_facts(row).data
    erasures = await erasures_of(engine.store, journal.key)
    if getattr(kept, "stream", None) == journal.key and any(each.row.position > row.position for each in erasures):
        return None  # Its salt is gone, so nothing can tell it from a repeat.
    salted = journal.digest if isinstance(kept, RequestAccepted) and kept.salted else None
    if vars(kept) != vars(_receipt(journal, request, salted)):
        raise AgentError(ErrorCode.CONFLICT, f"The request_id {request_id!r} was used for another request.")
    return None


def _receipt(journal: Journal, request: object, salted: Callable[[object], str] | None) -> RequestAccepted:
    """With the session's salt, the digest confirms nothing once that is erased. It has none until it has content."""
    digest = salted(request) if salted else salted_digest(b"", None, request)
    return RequestAccepted(stream=journal.key, digest=digest, salted=bool(salted))
