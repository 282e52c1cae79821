"""The one codec for user data: tool arguments and results, state, and users' own events.

Values are stored as strict JSON. What JSON lacks is tagged: `{"$bytes": base64}` and
`{"$float": "nan" | "inf" | "-inf"}`. A user's own object that holds a tag as a key is wrapped in
`{"$dict": ...}`, so data cannot imitate a tag.
"""

import dataclasses
import json
import math
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Set
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, GetPydanticSchema, PlainSerializer, ValidationInfo
from pydantic_core import PydanticSerializationError, core_schema, to_jsonable_python

from annalis.kernel.errors import ErrorCode, InvalidInput

MAX_DEPTH = 64
STORED = {"stored": True}
"""The validation context for data that was parsed from the store by other means than pydantic's parser."""

_TAGS = frozenset({"$bytes", "$float", "$dict", "$blobs"})
_AS_THEY_ARE = frozenset({str, int, bool, type(None)})
_TOO_DEEP = f"it is cyclic, or nested more than {MAX_DEPTH} deep"
_SURROGATE = re.compile("[\ud800-\udfff]")


def pack(value: Any, convert: bool = True, depth: int = 0) -> Any:
    """The strict-JSON form of `value`.

    With `convert`, models, dataclasses, sets, dates, decimals and the like become their usual JSON.
    Without it, whatever would not read back as it was given is refused.
    """
    if type(value) in _AS_THEY_ARE:
        return value
    if depth >= MAX_DEPTH:
        raise _unstorable(_TOO_DEEP)
    if isinstance(value, (list, tuple)):
        return [item if type(item) in _AS_THEY_ARE else pack(item, convert, depth + 1) for item in value]
    if isinstance(value, (dict, Mapping)):  # `dict` first, since asking an abstract class is slow.
        packed = {
            _key(key, convert): item if type(item) in _AS_THEY_ARE else pack(item, convert, depth + 1)
            for key, item in value.items()
        }
        if len(packed) != len(value):
            raise _unstorable("two of its keys are the same as JSON text")
        return packed if _TAGS.isdisjoint(packed) else {"$dict": packed}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": repr(float(value))}
    if isinstance(value, bytes | bytearray):
        return {"$bytes": b64encode(value).decode()}
    if not convert and not isinstance(value, str | int):
        raise _unstorable(f"a {type(value).__name__} is not JSON")
    return pack(_converted(value), convert, depth + 1)


def unpack(value: Any, frozen: bool = False) -> Any:
    """The inverse of `pack`. The result shares no container with `value`."""
    if type(value) is list:
        items = [item if type(item) in _AS_THEY_ARE else unpack(item, frozen) for item in value]
        return FrozenList(items) if frozen else items
    if type(value) is not dict:
        return value
    if len(value) == 1:
        if "$bytes" in value:
            return b64decode(value["$bytes"])
        if "$float" in value:
            return float(value["$float"])
        value = value.get("$dict", value)
    members = {key: item if type(item) in _AS_THEY_ARE else unpack(item, frozen) for key, item in value.items()}
    return FrozenDict(members) if frozen else members


class _Unchangeable:
    """History is shared by every request and result of a session, so nobody may change it. Its copies are plain."""

    __slots__ = ()

    def _refuse(self, *_: object, **__: object) -> Any:
        raise TypeError("This is part of a stored message or schema, and cannot change. Replace it with a copy.")

    __setitem__ = __delitem__ = pop = clear = _refuse


class FrozenList(_Unchangeable, list[Any]):
    __slots__ = ()
    append = extend = insert = remove = reverse = sort = __iadd__ = __imul__ = _Unchangeable._refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class FrozenDict(_Unchangeable, dict[str, Any]):
    __slots__ = ()
    update = setdefault = popitem = __ior__ = _Unchangeable._refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def copied(value: Any) -> Any:
    """A deep copy of a stored value, for handing to code that may change it."""
    return unpack(pack(value))


def holds_a_decimal(value: Any, depth: int = 0) -> bool:
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value)):
        value = _converted(value)
    members = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple | Set) else ()
    if depth >= MAX_DEPTH:
        raise _unstorable(_TOO_DEEP)
    return isinstance(value, Decimal) or any(holds_a_decimal(each, depth + 1) for each in members)


def plain(value: Any) -> Any:
    """`value` as strict JSON for others to read. Unlike `pack`, it leaves an object that looks like a tag as it is."""
    if type(value) in _AS_THEY_ARE:
        return value
    return _unescaped(pack(value))


def _unescaped(packed: Any) -> Any:
    if type(packed) is dict:
        members = packed.get("$dict", packed)
        return {key: item if type(item) in _AS_THEY_ARE else _unescaped(item) for key, item in members.items()}
    return [_unescaped(item) for item in packed] if type(packed) is list else packed


def as_text(value: Any) -> str:
    """What a model reads for a value: a string as it is, anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False)


def scrubbed(value: Any) -> Any:
    """Parsed JSON with each lone surrogate replaced by U+FFFD."""
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [scrubbed(item) for item in value]
    if isinstance(value, dict):
        return {scrubbed(key): scrubbed(item) for key, item in value.items()}
    return value


def _converted(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Decimal) and value.is_finite() and abs(value.adjusted()) < 100:
        return f"{value:f}"
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Set):
        return sorted(value, key=repr)
    if isinstance(value, Iterator):
        raise _unstorable(f"a {type(value).__name__} must be collected into a list first")
    try:
        return to_jsonable_python(value)
    except PydanticSerializationError:
        raise _unstorable(f"a {type(value).__name__} has no JSON form") from None


def _key(key: Any, convert: bool) -> str:
    if type(key) is str:
        return key if key.isascii() else scrubbed(key)
    if not convert and not isinstance(key, str):
        raise _unstorable(f"the key {key!r:.40} is not a string")
    return as_text(pack(key))


def _unstorable(reason: str) -> InvalidInput:
    return InvalidInput(f"The value cannot be stored: {reason}.", ErrorCode.VALUE_UNSTORABLE)


def _reader(frozen: bool) -> GetPydanticSchema:
    """It unpacks what comes from JSON or from the store, and leaves a caller's value as it is."""

    def from_json(value: Any) -> Any:
        if type(value) is dict and _TAGS.isdisjoint(value) and _AS_THEY_ARE.issuperset(map(type, value.values())):
            return FrozenDict(value) if frozen else value  # As most arguments are. The parser has just made it.
        return unpack(value, frozen)

    def from_python(value: Any, info: ValidationInfo) -> Any:
        return unpack(value, frozen) if info.context is STORED else value

    return GetPydanticSchema(
        lambda *_: core_schema.json_or_python_schema(
            core_schema.no_info_after_validator_function(from_json, core_schema.any_schema()),
            core_schema.with_info_after_validator_function(from_python, core_schema.any_schema()),
        )
    )


def _write(value: Any) -> Any:
    return pack(value)


Value = Annotated[Any, _reader(frozen=False), PlainSerializer(_write, when_used="json")]
"""A model field that holds user data: plain in memory, packed in JSON."""

FrozenValue = Annotated[Any, _reader(frozen=True), PlainSerializer(_write, when_used="json")]
"""The same, and unchangeable once it has been stored."""

Binary = Annotated[
    bytes,
    BeforeValidator(lambda data: b64decode(data, validate=True) if isinstance(data, str) else data),
    PlainSerializer(lambda data: b64encode(data).decode(), return_type=str, when_used="json"),
]
"""A model field that holds bytes. A string is taken as base64."""
