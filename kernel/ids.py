"""The ids that Annalis mints, and the names of streams."""

import re
from enum import Enum
from functools import lru_cache
from typing import Final, NamedTuple
from urllib.parse import quote, unquote

from annalis.kernel.errors import InvalidInput
from annalis.kernel.randomness import random_bytes

DEFAULT_TENANT = "default"
MAX_ID_BYTES = 256


class AllTenants(Enum):
    ALL_TENANTS = "ALL_TENANTS"


ALL_TENANTS: Final = AllTenants.ALL_TENANTS
"""As a `tenant_id`: every tenant."""

Tenants = str | AllTenants


def mint(prefix: str) -> str:
    return f"{prefix}_{random_bytes(10).hex()}"


def is_minted(prefix: str, value: str) -> bool:
    return re.fullmatch(prefix + "_[0-9a-f]{20}", value) is not None


def checked_id(name: str, value: object) -> str:
    """Return `value` if it can serve as an id or a name in every store, subject and projection."""
    if not isinstance(value, str) or not value:
        raise InvalidInput(f"{name} must be a non-empty string, not {value!r:.80}.")
    size = len(value.encode(errors="replace"))
    if size > MAX_ID_BYTES:
        raise InvalidInput(f"{name} is {size:,} bytes long; the limit is {MAX_ID_BYTES}.")
    if not value.isprintable() and re.search("[\x00\ud800-\udfff]", value):  # Few processes need compile the pattern.
        raise InvalidInput(f"{name} {value!r} holds a NUL or a lone surrogate.")
    return value


@lru_cache(maxsize=4096)
def encode_token(value: str) -> str:
    """Percent-encode all but letters, digits, `-` and `_`, so that any id is one safe token."""
    return quote(value, safe="").replace(".", "%2E").replace("~", "%7E")


class Stream(NamedTuple):
    """A sequence of events with a gapless `seq`. Most are sessions."""

    tenant: str
    kind: str
    id: str

    @classmethod
    def session(cls, session_id: str, tenant_id: str) -> "Stream":
        return cls(checked_id("tenant_id", tenant_id), "session", checked_id("session_id", session_id))

    @property
    def key(self) -> str:
        """The stream's `originator_id` in the store."""
        return f"{encode_token(self.tenant)}.{self.kind}.{encode_token(self.id)}"


@lru_cache(maxsize=4096)
def parse_stream(key: str) -> Stream:
    tenant, _, rest = key.partition(".")
    kind, _, name = rest.partition(".")
    return Stream(unquote(tenant), kind, unquote(name))


def child_id(call_id: str) -> str:
    """Of the run that a call starts, and of its session."""
    return f"run_{call_id.removeprefix('call_')}"
