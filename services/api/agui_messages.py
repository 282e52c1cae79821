"""Messages between AG-UI's form and ours."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any

from ag_ui import core as ui

from annalis import ChatMessage, InvalidInput
from annalis.kernel.core.state import State
from annalis.kernel.messages import MediaBlock, MessageContent, TextBlock, checked_content, text_of
from annalis.kernel.values import as_text
from annalis.services.api.access import Access
from annalis.services.api.conversation import unread_input, visible

FROM_LOG = "log_"
"""Begins the id that a message gets if the log has none for it."""

_MOST_TRAILING = 100
_BLOCKS = {"image": "image", "audio": "audio", "document": "file"}
_PARTS: dict[str, Any] = {"image": ui.ImagePart, "audio": ui.AudioPart, "file": ui.DocumentPart}


def conversation(messages: Sequence[ui.Message]) -> list[ui.Message]:
    """Without what a client keeps beside the conversation."""
    return [message for message in messages if message.role not in ("reasoning", "activity")]


def trailing_input(messages: Sequence[ui.Message]) -> list[ui.UserMessage]:
    trailing: list[ui.UserMessage] = []
    for message in reversed(conversation(messages)):
        if not isinstance(message, ui.UserMessage) or message.id.startswith(FROM_LOG):
            break
        trailing.append(message)
    if len(trailing) > _MOST_TRAILING:
        raise InvalidInput(f"messages ends with {len(trailing):,} of the user's; the limit is {_MOST_TRAILING}.")
    return trailing[::-1]


def input_of(messages: Sequence[ui.UserMessage]) -> MessageContent:
    parts: list[ui.ContentPart] = []
    for message in messages:
        parts += [ui.TextPart(text="\n\n")] * bool(parts)
        parts += [ui.TextPart(text=message.content)] if isinstance(message.content, str) else message.content
    content = checked_content(list(map(_block, parts)))
    return text_of(content) if all(isinstance(part, ui.TextPart) for part in parts) else content


def _block(part: ui.ContentPart) -> dict[str, Any]:
    if isinstance(part, ui.TextPart):
        return {"type": "text", "text": part.text}
    if part.type not in _BLOCKS or isinstance(part.source, ui.FileSource):
        raise InvalidInput("Input may hold text, and images, audio and documents as data or a URL. It holds more.")
    return {"type": _BLOCKS[part.type], part.source.type: part.source.value, "media_type": part.source.mime_type}


def history(access: Access, state: State, questions: Mapping[str, str]) -> list[ui.Message]:
    """The transcript, and behind it the input that is stored and has yet to join it."""
    waiting = [*state.inbox, *unread_input(state)]
    return [
        *shown(access, state.transcript.messages(), 0, questions=questions),
        *shown(access, waiting, 0, f"{FROM_LOG}next_"),
    ]


def shown(
    access: Access,
    messages: Sequence[ChatMessage],
    start: int,
    prefix: str = FROM_LOG,
    questions: Mapping[str, str] = {},
) -> list[ui.Message]:
    """What the caller may see of the transcript's messages from the index `start`."""
    return [
        _message(each, f"{prefix}{index}")
        for index, message in enumerate(messages, start)
        for each in visible(access, [message], questions)
    ]


def _message(message: ChatMessage, id: str) -> ui.Message:
    match message.role:
        case "user":
            return ui.UserMessage(id=id, content=_content(message), name=message.name)
        case "system":
            return ui.SystemMessage(id=id, content=message.text)
        case "tool":
            error = message.text if message.is_error else None
            return ui.ToolMessage(
                id=id, tool_call_id=message.tool_call_id or "", content=_content(message), error=error
            )
    calls = [
        ui.ToolCall(id=call.id, function=ui.FunctionCall(name=call.name, arguments=as_text(call.args)))
        for call in message.tool_calls
    ]
    return ui.AssistantMessage(id=message.id or id, content=message.text or None, tool_calls=calls or None)


def _content(message: ChatMessage) -> str | list[ui.ContentPart]:
    if isinstance(message.content, str):
        return message.content
    return [_part(block) for block in message.content if isinstance(block, TextBlock | MediaBlock)]


def _part(block: TextBlock | MediaBlock) -> Any:
    if isinstance(block, TextBlock):
        return ui.TextPart(text=block.text)
    if block.url is not None:
        return _PARTS[block.type](source=ui.UrlSource(value=block.url, mime_type=block.media_type))
    data = ui.DataSource(value=b64encode(block.data or b"").decode(), mime_type=block.media_type or "")
    return _PARTS[block.type](source=data)
