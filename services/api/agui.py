"""The AG-UI endpoint. A thread is a session, and one stored run may span several of the protocol's runs."""

import json
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from datetime import timedelta
from hashlib import sha256
from typing import Any

from ag_ui import core as ui
from fastapi import APIRouter, Response

from annalis import AgentError, AgentResult, ErrorCode
from annalis.history import no_session
from annalis.kernel import events as ev
from annalis.kernel.core.admission import is_attended
from annalis.kernel.engine import Engine, registration
from annalis.kernel.feed import Selection
from annalis.kernel.ids import checked_id
from annalis.kernel.journal import Journal
from annalis.kernel.stores.port import Conflict
from annalis.kernel.values import plain
from annalis.runs import same_session
from annalis.services.api.access import Access, PathId, User
from annalis.services.api.agui_events import Translation
from annalis.services.api.agui_interrupts import interrupts, registered, resume
from annalis.services.api.agui_messages import input_of, trailing_input
from annalis.services.api.conversation import questions_of
from annalis.services.api.events import STREAMED
from annalis.services.api.hub import Filter
from annalis.services.api.problems import Problem
from annalis.services.api.runs import structured
from annalis.services.api.starting import is_in_use, scoped_key, start_run
from annalis.services.api.streams import EventStream

router = APIRouter(tags=["ag-ui"])

_UNATTENDED_SECONDS = 60
_BEFORE_EXPIRY = timedelta(seconds=5)
"""Nothing is written for an expired token, not even the event that must end the stream."""
_CUT_SHORT = "The stream has ended, and the run has not. Send the request again to follow it."


@router.post("/agui/{agent}", response_class=Response, responses=STREAMED)  # type: ignore[arg-type]
async def run_agui(access: User, agent: PathId, body: ui.RunAgentInput) -> Response:
    """Take the new input and the `resume` entries, and follow the thread until that run ends or needs a person."""
    if agent not in access.service.agents:
        raise AgentError(ErrorCode.NOT_FOUND, f"There is no agent {agent!r:.80} here.")
    checked_id("threadId", body.thread_id)
    checked_id("runId", body.run_id)
    engine, stream = access.parts.engine, access.stream(body.thread_id)
    position = await engine.store.last_position()
    exchange = _Exchange(access, engine, body, position, await engine.journals.open(stream))
    if await is_in_use(engine.store, stream) and not await access.reaches(stream):
        raise no_session(stream.id, stream.tenant)
    response = EventStream(access, exchange.chunks())  # First, since it may refuse.
    await access.service.detached(exchange.act(agent))
    return response


class _Exchange:
    """One request. It knows the session as it was before anything was done, and follows it from there."""

    def __init__(self, access: Access, engine: Engine, body: ui.RunAgentInput, position: int, journal: Journal) -> None:
        self._access, self._engine, self._body, self._stream = access, engine, body, journal.stream
        self._position, self._before, self._seq = position, journal.folded.state, journal.folded.head.seq
        self._trailing = trailing_input(body.messages)
        self._translation = Translation(access, self._before, body.messages, {each.id for each in self._trailing})
        self._ids: dict[str, Any] = {"thread_id": body.thread_id, "run_id": body.run_id}
        self._target: str | None = None
        self._catch_up = True
        self._refusal: AgentError | None = None

    async def act(self, agent: str) -> None:
        access, body, stream, state = self._access, self._body, self._stream, self._before
        unseen = [each for each in self._trailing if not await registered(access, self._key_of(each))]
        # A run that gave no text leaves its input trailing. Only without `resume` must there be something new.
        new = unseen or ([] if body.resume else self._trailing[-1:])
        content, retried = input_of(new), await registered(access, body.run_id)
        if retried:
            same_session(retried, stream.id)
        if body.resume and not new:
            await access.session(stream.id)
        try:
            if body.resume:
                await resume(access, stream, state, body.resume)
        except AgentError as error:
            self._refusal = error  # The protocol wants this one in the stream.
            return
        if new:
            run = await start_run(access, agent, content, stream.id, body.run_id)
            self._target, self._catch_up = run.id, bool(body.resume or retried or state.open_runs)
            if keys := {str(scoped_key(access, self._key_of(each))) for each in unseen}:
                with suppress(Conflict):  # A retry has got there first.
                    await self._engine.commit(*(registration(stream, key, run.id) for key in keys))
        elif retried and not body.resume:
            self._target = retried[1]
        elif latest := state.open_runs[-1] if state.open_runs else state.last:
            self._target = latest.id
        front = (await self._engine.journals.open(stream)).state.active
        if front and front.woken and not (front.submitted or front.owner) and front.agent in access.service.agents:
            access.service.resume(stream, front.agent)

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        translation = self._translation
        yield _frames([ui.RunStartedEvent(**self._ids, protocol_version=ui.PROTOCOL_VERSION), *self._ignored()])
        try:
            if self._refusal:
                raise self._refusal
            translation.questions = await questions_of(self._engine.store, self._stream, self._seq)
            yield _frames(translation.open(self._catch_up))
            async with aclosing(self._follow()) as news:
                async for chunk in news:
                    yield chunk
        except AgentError as error:
            problem = Problem.of(error)
            yield _frames([*translation.close(), ui.RunErrorEvent(message=problem.detail, code=problem.code)])

    async def _follow(self) -> AsyncGenerator[bytes, None]:
        translation, heard = self._translation, time.monotonic()
        if await self._is_at_rest():
            yield await self._ending()
            return
        wanted = Filter(Selection.of(self._stream.tenant, self._stream.id))
        expiry = self._access.principal.expires_at
        batches = self._access.service.hub.follow(wanted, self._position, expiry and expiry - _BEFORE_EXPIRY)
        async with aclosing(batches):
            async for items in batches:
                ended, frames = False, list[bytes]()
                for entry in (item.entry for item in items if item.entry.row.seq > self._seq):
                    if isinstance(entry.data, ev.SessionErased):
                        yield b"".join(frames)
                        raise AgentError(ErrorCode.SESSION_ERASED, "The thread has been erased.")
                    self._seq, heard = entry.row.seq, time.monotonic()
                    frames.append(_frames(translation.take(entry)))
                    if ended := isinstance(entry.data, ev.RunEnded) and entry.run_id == self._target:
                        break
                yield b"".join(frames)
                if ended or await self._is_at_rest():
                    yield await self._ending()
                    return
                if time.monotonic() - heard > _UNATTENDED_SECONDS and not await self._is_attended():
                    break
        yield _frames([*translation.close(), ui.RunErrorEvent(message=_CUT_SHORT, code="STREAM_ENDED")])

    async def _is_at_rest(self) -> bool:
        """What the request itself added, and the rest of a commit, must have been seen first."""
        state = self._translation.state
        if state.open_run(self._target) and not state.needs_a_person:
            return False
        last = await self._engine.store.last_row(self._stream.key)
        return last is None or last.seq <= self._seq

    async def _is_attended(self) -> bool:
        runs = self._translation.state.open_runs[:1]
        dead = await self._engine.owners.dead(run.owner for run in runs)
        return any(is_attended(run, dead) for run in runs)

    async def _ending(self) -> bytes:
        translation = self._translation
        if translation.state.open_run(self._target):
            found = await interrupts(self._access, self._stream, translation.state)
            outcome = ui.RunFinishedInterruptOutcome(interrupts=found)
            events = [*translation.close(), *translation.snapshot()]
            return _frames([*events, ui.RunFinishedEvent(**self._ids, outcome=outcome)])
        verdict = await self._verdict()
        return _frames([*translation.close(), verdict])

    async def _verdict(self) -> ui.BaseEvent:
        result = None
        try:
            if self._target:
                run, state = await self._engine.outcome(self._stream, self._translation.state, self._target)
                result = plain(structured(self._access, run, AgentResult.of(self._stream, run, state)))
        except AgentError as error:
            if error.costs is None:  # It is not the run's outcome.
                raise
            if error.code == ErrorCode.ABORTED:
                return ui.RunFinishedEvent(**self._ids, outcome=ui.RunFinishedCancelledOutcome())
            message = error.message if self._access.sees_content else "The run failed."
            return ui.RunErrorEvent(message=message, code=str(error.code))
        return ui.RunFinishedEvent(**self._ids, outcome=ui.RunFinishedSuccessOutcome(), result=result)

    def _ignored(self) -> list[ui.BaseEvent]:
        body = self._body
        echoed = self._access.sees_content and body.state == plain(self._before.values)
        given = {
            "tools": body.tools,
            "context": body.context,
            "state": not echoed and body.state,
            "forwardedProps": body.forwarded_props,
        }
        names = [name for name, value in given.items() if value]
        return [ui.CustomEvent(name="annalis.ignored", value=names)] if names else []

    def _key_of(self, message: ui.UserMessage) -> str:
        return f"message:{sha256(json.dumps([self._stream.id, message.id]).encode()).hexdigest()}"


def _frames(events: Iterable[ui.BaseEvent]) -> bytes:
    """pydantic's own writer refuses a lone surrogate."""
    texts = (json.dumps(event.model_dump(by_alias=True), separators=(",", ":")) for event in events)
    return "".join(f"data: {text}\n\n" for text in texts).encode()
