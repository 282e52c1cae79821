"""Recording what middleware did to a request, without repeating what it left alone."""

from collections.abc import Sequence

from annalis.kernel.events import RequestChanges
from annalis.kernel.hooks import ModelRequest
from annalis.kernel.messages import ChatMessage
from annalis.kernel.models import ToolWire


def changes_in(
    request: ModelRequest, messages: Sequence[ChatMessage], tools: Sequence[ToolWire]
) -> RequestChanges | None:
    """How `request` differs from the `messages` and `tools` that the log already implies."""
    same_messages, same_tools = request.messages == messages, request.tools == tools
    if same_messages and same_tools:
        return None
    return RequestChanges(
        messages=None if same_messages else _slices(request.messages, messages),
        tools=None if same_tools else [tool.name if tool in tools else tool for tool in request.tools],
    )


def with_changes(
    changes: RequestChanges, messages: Sequence[ChatMessage], tools: Sequence[ToolWire]
) -> tuple[list[ChatMessage], list[ToolWire]]:
    """The inverse of `changes_in`."""
    named = {tool.name: tool for tool in tools}
    parts = [(0, len(messages))] if changes.messages is None else changes.messages
    return (
        [message for part in parts for message in (messages[slice(*part)] if isinstance(part, tuple) else [part])],
        [
            named[tool] if isinstance(tool, str) else tool
            for tool in (tools if changes.tools is None else changes.tools)
        ],
    )


def _slices(sent: Sequence[ChatMessage], base: Sequence[ChatMessage]) -> list[tuple[int, int] | ChatMessage]:
    places = {id(message): index for index, message in enumerate(base)}
    parts: list[tuple[int, int] | ChatMessage] = []
    following = 0
    for message in sent:
        index = places.get(id(message))
        if index is None and following < len(base) and message == base[following]:  # A copy, where it belongs.
            index = following
        if index is None:
            parts.append(message)
            following += 1
            continue
        if parts and isinstance(last := parts[-1], tuple) and last[1] == index:
            parts[-1] = (last[0], index + 1)
        else:
            parts.append((index, index + 1))
        following = index + 1
    return parts
