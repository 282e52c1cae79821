"""What a check found, and how requests and decisions read in it."""

import difflib
import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256

from annalis.kernel import events as ev
from annalis.kernel.messages import ChatMessage, TextBlock, ToolCallBlock
from annalis.kernel.models import ResponseFormatWire, ToolWire
from annalis.kernel.values import as_text, pack
from annalis.observability import printable

_MOST_LINES = 120
_WIDTH = 116
_INCIDENTAL = {"call_id", "approval_id", "message_id", "digest", "defaults", "expires_at", "until", "policy"}


@dataclass(frozen=True)
class Divergence:
    seq: int
    """Of the recorded event in whose place today's agent does something else."""
    what: str
    diff: str
    child_run_id: str | None = None
    """If it is in a child run. `seq` then counts in that run's session, which has the same id."""
    path: tuple[str, ...] = ()
    """The agents from the root down to that."""

    def __str__(self) -> str:
        return printable(f"At {place(self.seq, self.child_run_id, self.path)}, {self.what}.\n{self.diff}")


@dataclass(frozen=True)
class ReplayReport:
    """True if nothing diverges. `requests` and `decisions` count what was found to be the same."""

    session_id: str
    divergence: Divergence | None
    requests: int
    decisions: int
    notes: tuple[str, ...] = ()
    """What could not be compared, and changes of the agent that made no difference."""

    def __bool__(self) -> bool:
        return self.divergence is None

    def __str__(self) -> str:
        same = f"{self.requests} request(s) and {self.decisions} decision(s)"
        head = f"replays: {same} are the same." if self else f"diverges, after {same}. {self.divergence}"
        return printable("\n".join([f"Session {self.session_id!r} {head}", *(f"Note: {each}" for each in self.notes)]))


def place(seq: int, child_run_id: str | None, path: Sequence[str]) -> str:
    return f"event {seq}" + f" of the child run {child_run_id} ({' > '.join(path)})" * bool(child_run_id)


def divergence_of(seq: int, what: str, recorded: Sequence[str], today: Sequence[str]) -> Divergence | None:
    if recorded == today:
        return None
    lines = list(difflib.unified_diff(_wrapped(recorded), _wrapped(today), "recorded", "today", lineterm=""))
    more = [f"... and {len(lines) - _MOST_LINES} more lines"] * (len(lines) > _MOST_LINES)
    return Divergence(seq, what, "\n".join([*lines[:_MOST_LINES], *more]))


def request_lines(
    model: str, messages: Sequence[ChatMessage], tools: Sequence[ToolWire], format: ResponseFormatWire | None
) -> list[str]:
    lines = [f"model: {model}"]
    for tool in tools:
        lines += [f"tool {tool.name}{' (strict)' * tool.strict}: {tool.description}", _json(tool.parameters_schema)]
    if format:
        lines += [f"response format {format.name} (strict: {format.strict}):", _json(format.schema)]
    return [*lines, *message_lines(messages)]


def message_lines(messages: Sequence[ChatMessage]) -> Iterator[str]:
    """Without their ids."""
    for message in messages:
        who = " ".join(filter(None, [message.role, message.name, message.tool_name, "error" * message.is_error]))
        content = message.content
        for block in [TextBlock(text=content)] if isinstance(content, str) else content:
            if isinstance(block, TextBlock):
                yield f"[{who}] {block.text}"
            elif isinstance(block, ToolCallBlock):
                yield f"[{who}] calls {block.name} {block.malformed or as_text(block.args)}"
            else:
                yield f"[{who}] {block.type} {sha256(ascii(block).encode()).hexdigest():.12}"


def event_lines(*events: ev.EventData) -> list[str]:
    """Without what differs from one run to the next, or says nothing."""
    lines = []
    for event in events:
        names = {"tool"} if isinstance(event, ev.ToolStarted) else type(event).model_fields.keys() - _INCIDENTAL
        fields = event.model_dump(mode="json", include=names, exclude_defaults=True)
        lines += [event.type, *(f"  {name}: {as_text(value)}" for name, value in fields.items())]
        if isinstance(event, ev.ToolStarted):
            lines += ["  as a child run"] * bool(event.child) + [f"  to: {event.transfer}"] * bool(event.transfer)
    return lines


def _json(value: object) -> str:
    return textwrap.indent(json.dumps(pack(value), indent=2, ensure_ascii=False), "  ")


def _wrapped(texts: Sequence[str]) -> list[str]:
    lines = (line for text in texts for line in text.split("\n"))
    return [line[start : start + _WIDTH] for line in lines for start in range(0, len(line) or 1, _WIDTH)]
