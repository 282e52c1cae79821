"""One message of the Chat Completions API as one of ours. A fault raises `ValueError`, whose text names the field."""

import json
from base64 import b64decode
from collections.abc import Callable
from functools import cache
from mimetypes import MimeTypes
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

from annalis.kernel.errors import InvalidInput
from annalis.kernel.messages import (
    Block,
    ChatMessage,
    MediaBlock,
    MessageContent,
    NonStandardBlock,
    TextBlock,
    ToolCallBlock,
)
from annalis.kernel.values import pack, scrubbed
from annalis.providers.tool_calls import parsed_arguments

Warn = Callable[[str], None]

_ROLES: dict[str, Literal["system", "user", "assistant", "tool"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_KINDS = {dict: "an object", list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


def kind_of(value: object) -> str:
    return _KINDS.get(type(value), "a number")


def read_message(given: object, warn: Warn) -> ChatMessage:
    """Calls and results keep the file's ids, which may be missing or repeated."""
    raw = _object(given, "it")
    if (role := _ROLES.get(said := _text(raw, "role"))) is None:
        raise ValueError(f"its role {said!r:.40} is none of {', '.join(_ROLES)}")
    name, calls = _optional(raw, "name"), _calls(raw, warn)
    if calls and role != "assistant":
        raise ValueError("it holds a tool call, which only the assistant can make")
    if role == "tool":
        return ChatMessage(role=role, content=_result(raw, warn), tool_call_id=_id(raw, "tool_call_id"), tool_name=name)
    if role != "assistant" and "content" not in raw:
        raise ValueError("it has no content")
    content = _content(raw.get("content"), warn)
    if role == "assistant":
        spoken = None if content or not raw.get("audio") else _optional(_object(raw["audio"], "audio"), "transcript")
        more: list[Block] = [TextBlock(text=text) for text in (spoken, _optional(raw, "refusal")) if text]
        if more or calls:
            blocks = content if isinstance(content, list) else [TextBlock(text=content)] if content else []
            content = _simplest([*blocks, *more, *calls])
        if not content:
            warn("it has no text and no call, so it is kept as an empty reply")
    return ChatMessage(role=role, content=content, name=name)


def _result(raw: dict[str, Any], warn: Warn) -> MessageContent:
    """Programs often save what a tool returned before they turn it into text."""
    content = raw.get("content")
    has_parts = isinstance(content, list) and content and all(map(_is_known_part, content))
    if content is None or isinstance(content, str) or has_parts:
        return _content(content, warn)
    return json.dumps(content, ensure_ascii=False)


def _is_known_part(part: object) -> bool:
    return isinstance(part, dict) and (kind := part.get("type")) in ("text", "image_url", "file") and kind in part


def _content(content: object, warn: Warn) -> MessageContent:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ValueError(f"its content must be a string or an array of parts, not {kind_of(content)}")
    return _simplest([_block(part, warn) for part in content])


def _simplest(blocks: list[Block]) -> MessageContent:
    return blocks[0].text if len(blocks) == 1 and isinstance(blocks[0], TextBlock) else blocks or ""


def _block(given: object, warn: Warn) -> Block:
    if isinstance(given, str):
        return TextBlock(text=given)
    part = _object(given, "a part of its content")
    match kind := _text(part, "type"):
        case "text" | "input_text" | "output_text":
            return TextBlock(text=_text(part, "text"))
        case "refusal":
            return TextBlock(text=_text(part, "refusal"))
        case "image_url":
            url = image if isinstance(image := part.get(kind), str) else _text(_object(image, kind), "url")
            if _is_data_uri(url):
                return _embedded("image", url)
            if url.lower().startswith(("http://", "https://")):
                return MediaBlock(type="image", url=url)
            what = "an image whose URL is neither HTTP nor data"
        case "input_audio":
            audio = _object(part.get(kind), kind)
            media_type = "audio/mpeg" if (format_ := _text(audio, "format")) == "mp3" else f"audio/{format_}"
            return MediaBlock(type="audio", data=_decoded(_text(audio, "data"), "audio"), media_type=media_type)
        case "file":
            file = _object(part.get(kind), kind)
            if data := _optional(file, "file_data"):
                return _file(data, _optional(file, "filename"))
            what = "a file with no file_data"
        case _:
            what = f"a part of the type {kind!r:.40}"
    warn(f"it holds {what}, which is kept, but which no model is shown")
    pack(part)  # Refuses nesting that cannot be stored, while the message is still known.
    return NonStandardBlock(value=part)


def _file(data: str, name: str | None) -> MediaBlock:
    if _is_data_uri(data):
        return _embedded("file", data, name)
    media_type = _media_types().guess_type(name or "file.pdf")[0] or "application/octet-stream"
    return MediaBlock(type="file", data=_decoded(data, "file"), media_type=media_type, name=name)


@cache
def _media_types() -> MimeTypes:
    """Python's own table, without the machine's, so that a file gives the same events everywhere."""
    return MimeTypes()


def _is_data_uri(url: str) -> bool:
    return url[:5].lower() == "data:"


def _embedded(kind: Literal["image", "file"], uri: str, name: str | None = None) -> MediaBlock:
    header, comma, body = uri[5:].partition(",")
    if not comma:
        raise ValueError(f"the data URI of its {kind} has no comma")
    data = unquote_to_bytes(body)
    if header.lower().endswith(";base64"):
        data = _decoded(data.decode("latin-1"), kind)
    return MediaBlock(type=kind, data=data, media_type=header.partition(";")[0] or "text/plain", name=name)


def _decoded(text: str, kind: str) -> bytes:
    digits = "".join(text.split())
    try:
        return b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise ValueError(f"the data of its {kind} is not base64") from None


def _calls(raw: dict[str, Any], warn: Warn) -> list[ToolCallBlock]:
    if not isinstance(listed := raw.get("tool_calls") or [], list):
        raise ValueError(f"tool_calls must be an array, not {kind_of(listed)}")
    if not listed and raw.get("function_call"):
        listed = [{"function": raw["function_call"]}]
    return [_call(_object(each, "a tool call"), warn) for each in listed]


def _call(raw: dict[str, Any], warn: Warn) -> ToolCallBlock:
    kind = "custom" if raw.get("custom") else "function"
    tool, id_ = _object(raw.get(kind), f"the {kind} of a tool call"), _id(raw, "id") or ""
    if not (name := _optional(tool, "name")):
        raise ValueError("a tool call has no name")
    if kind == "custom":
        return ToolCallBlock(id=id_, name=name, args={"input": _text(tool, "input")})
    given = tool.get("arguments")
    text = scrubbed("" if given is None else given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
    if (args := parsed_arguments(text) if text.strip() else {}) is not None and _is_storable(args):
        return ToolCallBlock(id=id_, name=name, args=args)
    warn(f"the arguments of {name!r:.80} are no JSON object that can be stored, so they are kept as text")
    return ToolCallBlock(id=id_, name=name, malformed=text)


def _is_storable(value: object) -> bool:
    try:
        pack(value)
    except InvalidInput:
        return False
    return True


def _object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be an object, not {kind_of(value)}")
    return value


def _text(raw: dict[str, Any], key: str) -> str:
    if not isinstance(value := raw.get(key), str):
        raise ValueError(f"{key} must be a string, not {kind_of(value)}" if key in raw else f"{key} is missing")
    return value if value.isascii() else scrubbed(value)


def _optional(raw: dict[str, Any], key: str) -> str | None:
    return None if raw.get(key) is None else _text(raw, key) or None


def _id(raw: dict[str, Any], key: str) -> str | None:
    return str(raw[key]) if type(raw.get(key)) is int else _optional(raw, key)
