"""Adding events to the end of a stream's hash chain."""

from datetime import UTC, datetime
from typing import NamedTuple

from pydantic_core import to_json

from annalis.kernel.events import SessionEdited, SessionErased
from annalis.kernel.ids import checked_id
from annalis.kernel.log.blobs import BLOB_LIMIT, set_aside
from annalis.kernel.log.record import Prepared, Record, digest, link, new_salt
from annalis.kernel.log.sealing import ContentKey

NEW_SALT_AFTER = (SessionErased.type, SessionEdited.type)
"""Earlier salts may be erased while later content stays."""


class Head(NamedTuple):
    """The end of a stream: all that is needed to append to it."""

    seq: int = 0
    hash: bytes = b""
    salt: bytes = b""
    """The stream's first salt since any erasure, which keys the hashes of its blobs and arguments."""


class Write:
    """Events for one stream. A store takes them only if the stream still ends at `expected`."""

    __slots__ = ("_actor", "_cipher", "_key", "_time", "blobs", "events", "expected", "head", "stream")

    def __init__(self, stream: str, head: Head, actor: str | None = None, cipher: ContentKey | None = None) -> None:
        self.stream = stream
        self.expected = head.seq
        self.head = head
        self.events: list[tuple[str, int, str, bytes]] = []
        self.blobs: dict[str, bytes] = {}
        self._key, self._cipher = stream.encode(), cipher
        self._time = b""
        self._actor = b',"actor":' + to_json(checked_id("actor", actor)) if actor is not None else b""

    def add(self, event: Prepared, run_id: str | None = None, lineage: bytes = b"") -> None:
        """`lineage` is further members of the envelope."""
        seq, previous, first_salt = self.head
        data, facts, content = event
        self._time = self._time or datetime.now(UTC).isoformat(timespec="microseconds")[:-6].encode()
        version = getattr(data, "version", 1)
        opening = b'{"time":"%bZ"%b%b%b%b,"data":{%b' % (
            self._time,
            b',"version":%d' % version if version != 1 else b"",
            b',"run":' + to_json(run_id) if run_id else b"",
            self._actor,
            lineage,
            facts,
        )
        salt = content_digest = b""
        if content:
            salt = new_salt()
            first_salt = first_salt or salt
            if self._cipher or len(content) > BLOB_LIMIT:
                content = set_aside(content, first_salt, self.blobs, self._cipher)
            content_digest = digest(salt + content)
        hash_ = link(previous, self._key, seq + 1, data.type.encode(), opening, content_digest)
        self.events.append((self.stream, seq + 1, data.type, Record(opening, content, salt, b"", hash_).join()))
        self.head = Head(seq + 1, hash_, b"" if data.type in NEW_SALT_AFTER else first_salt)
