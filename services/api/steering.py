"""Steering a run once for each idempotency key."""

from contextlib import suppress

from annalis import AgentError, ErrorCode
from annalis.intake import redacted
from annalis.kernel.core.terms import Opening
from annalis.kernel.events import RunQueued, RunSteered
from annalis.kernel.ids import Stream
from annalis.kernel.log.reading import decode_facts
from annalis.kernel.log.record import prepare
from annalis.kernel.messages import MessageContent, checked_content
from annalis.kernel.stores.port import Conflict
from annalis.projections.runs import RunInfo
from annalis.services.api.access import Access
from annalis.services.api.starting import scoped_key


async def steer_once(access: Access, run: RunInfo, input: MessageContent, key: str) -> str:
    """The input joins the run as a submitted one would, which takes the key in the same commit."""
    engine, stream, name = access.parts.engine, access.stream(run.session_id), f"steer_{scoped_key(access, key)}"
    active = (await engine.journals.open(stream)).state.active
    if active and active.id == run.id and not await engine.registered(stream.tenant, name):
        (content,), notes = await redacted(access.service.wiring, stream, [checked_content(input)])
        opening = Opening(prepare(RunQueued(agent=active.agent, input=content), "The input"), "steer", notes)
        with suppress(Conflict):  # A retry has got there first.
            await engine.submit(stream, name, opening, access.principal.actor, register=True, only_to_join=True)
    if (taken := await engine.registered(stream.tenant, name)) is None:
        raise AgentError(ErrorCode.CONFLICT, f"Run {run.id} takes no input now, so the input was not added.")
    if taken[1] != run.id:
        raise AgentError(ErrorCode.CONFLICT, "That idempotency key was used to steer another run.")
    return await _steer_id(access, stream, name)


async def _steer_id(access: Access, stream: Stream, name: str) -> str:
    """Of the last input before the key was taken."""
    store, after, steer_id = access.parts.store, 0, ""
    (taken,) = await store.read_stream(Stream(stream.tenant, "run", name).key)
    while rows := await store.read_stream(stream.key, after, types=[RunSteered.type]):
        for row in rows:
            if row.position < taken.position and isinstance(event := decode_facts(row).data, RunSteered):
                steer_id = event.steer_id
        after = rows[-1].seq
    return steer_id
