"""The session that an agent uses unless a run names another. Editing it or going back in it moves on to a fork."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from annalis.history import fork
from annalis.intake import redacted
from annalis.kernel.agent_state import AgentState
from annalis.kernel.errors import AgentError, ErrorCode, InvalidInput
from annalis.kernel.events import SessionEdited
from annalis.kernel.guardrails import Redactor
from annalis.kernel.ids import DEFAULT_TENANT, Stream, mint
from annalis.kernel.journal import Journal
from annalis.kernel.log.erasure import erasures_of
from annalis.kernel.log.record import Prepared, prepare
from annalis.kernel.messages import ChatMessage, Input, checked_content
from annalis.wiring import Wiring


@dataclass(frozen=True, slots=True)
class AgentSnapshot:
    """A point in a session. Its `messages` are there to be read: loading it takes them from the log."""

    session_id: str
    seq: int
    state: dict[str, Any] = field(default_factory=dict, repr=False)
    messages: list[ChatMessage] = field(default_factory=list, repr=False)
    erasures: int = field(default=0, repr=False)
    """The session's. After another, `state` is no longer put back."""


class OwnSession:
    def __init__(self, session_id: str, state: AgentState, prompt: str | None, initial: Sequence[ChatMessage]) -> None:
        self.stream = Stream.session(session_id, DEFAULT_TENANT)
        self.journal: Journal | None = None
        self._state, self._initial = state, initial
        self._system = [ChatMessage(role="system", content=prompt)] if prompt else []

    def messages(self) -> list[ChatMessage]:
        if self.journal is None:
            return [*self._system, *self._initial]
        if (state := self.journal.state).definition and state.definition.name:
            return state.history()
        return [*self._system, *(state.transcript.messages() or self._initial)]

    def snapshot(self) -> AgentSnapshot:
        assert self.journal
        state, head, _ = self.journal.folded
        self._state.notice_erasures(state.values, state.erasures)
        return AgentSnapshot(self.stream.id, head.seq, self._state.get(), self.messages(), state.erasures)

    async def current(self, parts: Wiring) -> AgentSnapshot:
        self.journal = await (await parts()).engine.journals.open(self.stream)
        if (state := self.journal.state).definition or state.erasures:
            self._state.rebase(state.values, state.erasures)
        return self.snapshot()

    async def move_to(
        self, parts: Wiring, snapshot: AgentSnapshot, edits: Sequence[Prepared] = (), new_id: str | None = None
    ) -> None:
        engine, stream = (await parts()).engine, self.stream._replace(id=new_id or mint("ses"))
        source = Stream.session(snapshot.session_id, DEFAULT_TENANT)
        if snapshot.seq:
            await fork(engine, source, snapshot.seq, stream, None, edits)
        self.stream, self.journal = stream, await engine.journals.open(stream)
        stored, erased = (
            self.journal.state.values,
            len(await erasures_of(engine.store, source.key)) != snapshot.erasures,
        )
        self._state.start_again(stored, stored if erased else snapshot.state)

    async def edit(self, parts: Wiring, which: str | int, content: Input, redactors: Sequence[Redactor]) -> ChatMessage:
        snapshot = await self.current(parts)
        said = self.journal.state.transcript.length if self.journal else 0
        if (from_the_end := len(snapshot.messages) - _index(snapshot.messages, which)) > said:
            raise InvalidInput("That message is part of the agent, not of its session. Change the agent's options.")
        (new,), notes = await redacted(parts, self.stream, [checked_content(content)], redactors)
        edited = prepare(SessionEdited(index=said - from_the_end, content=new), "The message")
        await self.move_to(parts, snapshot, [edited, *map(prepare, notes)])
        return self.messages()[len(self._system) + said - from_the_end]


def _index(messages: Sequence[ChatMessage], which: str | int) -> int:
    if type(which) is int and -len(messages) <= which < len(messages):
        return which % len(messages)
    for index, message in enumerate(messages):
        if isinstance(which, str) and message.id == which:
            return index
    raise AgentError(ErrorCode.NOT_FOUND, f"There is no message {which!r:.80} among the agent's {len(messages)}.")
