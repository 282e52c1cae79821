"""A session as a conversation: what its user said, was told and was asked."""

from collections.abc import AsyncIterator, Mapping
from sys import maxsize

from annalis import ChatMessage
from annalis.kernel.core.state import State
from annalis.kernel.events import QuestionAsked, SessionForked
from annalis.kernel.ids import Stream
from annalis.kernel.log.reading import decode, decode_facts
from annalis.kernel.messages import MediaBlock, MessageContent, TextBlock
from annalis.kernel.stores.port import Store
from annalis.services.api.access import Access


def visible(access: Access, messages: list[ChatMessage], questions: Mapping[str, str] = {}) -> list[ChatMessage]:
    """A user message with a name is a note to the model, from the kernel or the host."""
    if access.sees_content:
        return messages
    shown = []
    for each in messages:
        if each.role == "user" and not each.name:
            shown.append(ChatMessage(role="user", id=each.id, content=_said(each)))
        elif each.role == "assistant":
            asked = [questions.get(call.id) for call in each.tool_calls]
            if text := "\n\n".join(filter(None, [each.text, *asked])):
                shown.append(ChatMessage(role="assistant", id=each.id, content=text))
    return shown


def unread_input(state: State) -> list[ChatMessage]:
    queued = [ChatMessage(role="user", content=run.input) for run in state.queue if run.input is not None]
    return [*(state.active.unchecked if state.active else ()), *queued]


async def questions_of(store: Store, stream: Stream, seq: int = maxsize) -> dict[str, str]:
    """What calls have asked the user up to that event, by their ids. A fork has those of the turns it inherited."""
    questions: dict[str, str] = {}
    for own, end in [(stream, seq), *[(parent, fork.at) async for parent, fork in ancestors(store, stream)]]:
        after = 0
        while rows := await store.read_stream(own.key, after, types=[QuestionAsked.type]):
            for row in (row for row in rows if row.seq <= end):
                questions |= question_in((await decode(store, row)).data)
            after = rows[-1].seq
    return questions


def question_in(event: object) -> dict[str, str]:
    """There is none once it has been erased."""
    return {event.call_id: event.args.get("question", "")} if isinstance(event, QuestionAsked) and event.args else {}


async def ancestors(store: Store, stream: Stream) -> AsyncIterator[tuple[Stream, SessionForked]]:
    """The session that it was forked from, with that fork's event, and so on up."""
    seen = set()  # Only a damaged log has a circle.
    while stream not in seen and (rows := await store.read_stream(stream.key, 0, 1)):
        seen.add(stream)
        if rows[0].type == SessionForked.type and isinstance(fork := decode_facts(rows[0]).data, SessionForked):
            yield (stream := stream._replace(id=fork.parent)), fork


def _said(message: ChatMessage) -> MessageContent:
    """An imported message may also carry a provider's own blocks, such as the result of a tool."""
    if isinstance(message.content, str):
        return message.content
    return [block for block in message.content if isinstance(block, TextBlock | MediaBlock)]
