"""Importing chat transcripts, as the Chat Completions API spells them, as sessions."""

import asyncio
import json
from collections.abc import Sequence
from functools import partial
from pathlib import PurePath
from typing import NamedTuple

from annalis.chat_files import Conversation, conversations_in
from annalis.chat_messages import read_message
from annalis.chat_rounds import Round, rounds_of
from annalis.import_report import ImportReport
from annalis.intake import redacted_message
from annalis.kernel import events as ev
from annalis.kernel.errors import AgentError, ErrorCode, GuardrailError, InvalidInput
from annalis.kernel.guardrails import Redaction, Redactor
from annalis.kernel.ids import Stream, checked_id
from annalis.kernel.log.reading import decode, stream_pages
from annalis.kernel.log.record import Prepared, is_erased, prepare
from annalis.kernel.stores.port import Conflict, Store
from annalis.wiring import Wiring

MAX_BYTES = 256 * 1024 * 1024
"""Of one file, which is held in memory and committed at once."""


class _Session(NamedTuple):
    stream: Stream
    place: str
    appends: list[Prepared]
    notes: list[ev.EventData]
    warnings: list[str]

    @property
    def events(self) -> list[ev.EventData | Prepared]:
        return [*self.appends, *self.notes]


async def import_chats(
    parts: Wiring, data: bytes, name: str, *, session_id: str | None, tenant_id: str, actor: str | None
) -> ImportReport:
    """Store all of a file's conversations that are not there yet, or none."""
    if len(data) > MAX_BYTES:
        message = f"{name} is larger than {MAX_BYTES >> 20} MiB, the limit for chat transcripts. Split it."
        raise InvalidInput(message, ErrorCode.VALUE_TOO_LARGE)
    stem = PurePath(name).stem if session_id is None else checked_id("session_id", session_id)
    sessions, warnings = await asyncio.to_thread(_read, data, name, stem, tenant_id, parts.redactors)
    engine, new = (await parts()).engine, sessions
    while new:
        try:
            await engine.create_streams({each.stream: each.events for each in new}, actor)
            break
        except Conflict as conflict:
            tried, new = new, [each for each in new if not await _is_there(engine.store, each, warnings)]
            if len(new) == len(tried):
                message = f"The store changed while {name} was imported, and nothing was added. Open it again."
                raise AgentError(ErrorCode.CONFLICT, message) from conflict
    added, held = (sum(len(each.events) for each in group) for group in (new, sessions))
    warnings += [warning for each in new for warning in each.warnings]
    return ImportReport([each.stream.id for each in sessions], added, held - added, warnings)


async def _is_there(store: Store, session: _Session, warnings: list[str]) -> bool:
    """Whether the session begins with this conversation, or has been erased. Any other session is a conflict."""
    pages = stream_pages(store, session.stream.key, last=len(session.appends))
    if not (rows := [row async for page in pages for row in page]):
        return False
    if rows[0].type == ev.SessionAppended.type and is_erased(rows[0].state):
        warnings.append(f"{session.place}: session {session.stream.id!r} has been erased, so nothing is added to it.")
        return True
    stored = [(await decode(store, row)).data for row in rows]
    if len(stored) < len(session.appends) or not all(map(_is_same, stored, session.appends)):
        raise AgentError(
            ErrorCode.CONFLICT,
            f"{session.place}: session {session.stream.id!r} exists, and does not begin with this conversation. "
            "Nothing was imported. Choose another session id.",
        )
    return True


def _is_same(stored: object, new: Prepared) -> bool:
    return stored == new.data or _spelled(stored) == _spelled(new.data)


def _spelled(event: object) -> str | None:
    """As text, in which NaN equals itself."""
    return json.dumps(event.model_dump(mode="json"), sort_keys=True) if isinstance(event, ev.SessionAppended) else None


def _read(
    data: bytes, name: str, stem: str, tenant_id: str, redactors: Sequence[Redactor]
) -> tuple[list[_Session], list[str]]:
    conversations, sessions, warnings = conversations_in(data, name), [], []
    for number, conversation in enumerate(conversations, 1):
        if conversation.messages:
            stream = Stream.session(f"{stem}-{number}" if len(conversations) > 1 else stem, tenant_id)
            sessions.append(_session(stream, conversation, redactors))
            conversation.messages.clear()  # Or a large file would be held twice over.
        else:
            warnings.append(f"{conversation.place}: it has no messages, so it becomes no session.")
    if not sessions:
        raise InvalidInput(f"{name} holds no messages.")
    return sessions, warnings


def _session(stream: Stream, conversation: Conversation, redactors: Sequence[Redactor]) -> _Session:
    notes: list[ev.EventData] = []
    remarks: list[tuple[int, str]] = []
    redaction, messages = Redaction(redactors, "input", notes.append), []

    def warn(number: int, remark: str) -> None:
        remarks.append((number, remark))

    for number, raw in enumerate(conversation.messages, 1):
        try:
            message = read_message(raw, partial(warn, number))
            messages.append(redacted_message(redaction, message) if redactors else message)
        except GuardrailError as refusal:
            reason = f"{refusal.reason} It is in {conversation.place_of(number)}."
            raise GuardrailError(reason, refusal.guardrail, "input") from None
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError | InvalidInput) else error
            raise InvalidInput(f"{conversation.place_of(number)}: {cause}.") from None
    appends = _appends(rounds_of(messages, warn), conversation)
    warnings = [f"{conversation.place_of(number)}: {remark}." for number, remark in sorted(remarks)]
    return _Session(stream, conversation.place, appends, notes, warnings)


def _appends(rounds: list[Round], conversation: Conversation) -> list[Prepared]:
    """One event, or as many halves as it takes. The transcript is valid after each."""
    event = ev.SessionAppended(
        messages=[message for each in rounds for message in each.messages],
        orphans=[message for each in rounds for message in each.orphans],
    )
    try:
        return [prepare(event, "it, with any results of its calls," if len(rounds) == 1 else "it")]
    except InvalidInput as error:
        if len(rounds) == 1:
            code = ErrorCode(error.code)
            raise InvalidInput(f"{conversation.place_of(rounds[0].number)}: {error.message}", code) from None
    half = len(rounds) // 2
    return [*_appends(rounds[:half], conversation), *_appends(rounds[half:], conversation)]
