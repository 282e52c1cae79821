"""The parts of requests and states in words, for a terminal and a page alike."""

import json

from annalis.bus.snapshot import SessionSnapshot
from annalis.kernel.messages import ChatMessage
from annalis.kernel.models import ResponseFormatWire, ToolWire
from annalis.kernel.values import plain
from annalis.services.transcript import block_text

WITHHELD = "It was not recorded: it is beside the conversation, and its agent guards its output."


def run_state(snapshot: SessionSnapshot, awaited: list[str]) -> str:
    if snapshot.run_id is None:
        return "No run is under way."
    status = f"suspended ({snapshot.suspended.replace('_', ' ')})" if snapshot.suspended else "under way"
    return f"The run {snapshot.run_id} is {status}." + f" It waits for {'; '.join(awaited)}." * bool(awaited)


def message_heading(message: ChatMessage) -> str:
    notes = (
        message.name,
        message.tool_name,
        message.tool_call_id,
        "error" * message.is_error,
        "pinned" * message.pinned,
        f"with opaque data for {message.continuation.provider}" if message.continuation else None,
    )
    return f"{message.role} ({', '.join(filter(None, notes))})" if any(notes) else message.role


def message_body(message: ChatMessage) -> str:
    return message.content if isinstance(message.content, str) else "\n".join(map(block_text, message.content))


def tool_heading(tool: ToolWire) -> str:
    return f"tool {tool.name}{' (strict)' * tool.strict}"


def tool_body(tool: ToolWire) -> str:
    return f"{tool.description}\n{json_text(tool.parameters_schema)}".lstrip("\n")


def format_heading(format_: ResponseFormatWire) -> str:
    return f"response format {format_.name}{' (strict)' * bool(format_.strict)}"


def json_text(value: object) -> str:
    return json.dumps(plain(value), ensure_ascii=False)
