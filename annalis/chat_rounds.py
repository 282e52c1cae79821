"""Putting a foreign transcript in the order that every provider demands: each call, then its one result."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from annalis.kernel.messages import ChatMessage, ToolCallBlock

_NO_RESULT = "The imported transcript holds no result for this call. Whether it ran is unknown."


@dataclass(slots=True)
class Round:
    """A message with the results of its calls, or else a result that answers no call."""

    number: int
    """Of that message in its conversation, from 1."""
    messages: list[ChatMessage] = field(default_factory=list)
    orphans: list[ChatMessage] = field(default_factory=list)


@dataclass(slots=True)
class _Call:
    block: ToolCallBlock
    round: Round
    result: ChatMessage | None = None


def rounds_of(messages: Sequence[ChatMessage], warn: Callable[[int, str], None]) -> list[Round]:
    rounds: list[Round] = []
    calls, spoken = _Calls(), 0
    for number, message in enumerate(messages, 1):
        if message.role != "tool":
            rounds.append(Round(spoken := number, [message]))
            if message.tool_calls:
                calls.add(rounds[-1])
        elif call := calls.answered_by(message):
            call.result = message.model_copy(update={"tool_call_id": call.block.id, "tool_name": call.block.name})
            if call.round.number != spoken:
                warn(number, f"this result came late, so it is moved up behind its call in message {call.round.number}")
        else:
            rounds.append(Round(number, orphans=[message]))
            label = message.tool_call_id or message.tool_name
            which = f"the result for {label!r:.80}" if label else "this result"
            warn(number, f"{which} answers no open call, so it is kept in the log and left out of the transcript")
    for call in calls.all:
        block = call.block
        if call.result is None:
            warn(call.round.number, f"the call of {block.name!r:.80} has no result, so it gets one that says so")
            call.result = ChatMessage(
                role="tool", content=_NO_RESULT, tool_call_id=block.id, tool_name=block.name, is_error=True
            )
        call.round.messages.append(call.result)
    return rounds


class _Calls:
    """A result goes to the latest reply that has an open call for it, and there to the first such call."""

    def __init__(self) -> None:
        self.all: list[_Call] = []
        self._taken: set[str] = set()
        self._by_id: defaultdict[str, list[deque[_Call]]] = defaultdict(list)
        self._latest: dict[tuple[str, str | None], deque[_Call]] = {}
        """The latest reply's calls by their id in the file, by their name, and (under no name) all together."""

    def add(self, reply: Round) -> None:
        message, blocks = reply.messages[0], list[object]()
        self._latest = {}
        for block in message.content:
            if isinstance(block, ToolCallBlock):
                given = block.id
                self.all.append(call := _Call(self._unique(block), reply))
                for key in ("id", given), ("name", block.name), ("name", None):
                    self._latest.setdefault(key, deque()).append(call)
                if given and len(same := self._latest["id", given]) == 1:
                    self._by_id[given].append(same)
                blocks.append(call.block)
            else:
                blocks.append(block)
        reply.messages[0] = message.model_copy(update={"content": blocks})

    def answered_by(self, result: ChatMessage) -> _Call | None:
        if result.tool_call_id is None:
            return _first_open(self._latest.get(("name", result.tool_name)))
        replies = self._by_id[result.tool_call_id]
        while replies:
            if call := _first_open(replies[-1]):
                return call
            replies.pop()
        return _first_open(self._latest.get(("id", "")))

    def _unique(self, block: ToolCallBlock) -> ToolCallBlock:
        """Nothing is minted, because the same file must always give the same events."""
        id_ = block.id
        while not id_ or id_ in self._taken:
            id_ = f"{id_ or 'call'}_{len(self.all) + 1}"
        self._taken.add(id_)
        return block if id_ == block.id else block.model_copy(update={"id": id_, "provider_id": block.id or None})


def _first_open(calls: deque[_Call] | None) -> _Call | None:
    while calls:
        if (call := calls.popleft()).result is None:
            return call
    return None
