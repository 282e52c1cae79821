"""Incremental snapshots of sessions.

A segment is cut after every 64th event. It holds the messages that those events added, and its watermark,
`next_seq`, is the first event that it does not cover. Beside the newest segment lies its core, the rest of the state,
which grows with the open run, so the segments of a long run grow in step with it and the work stays linear.
One core in about 1,024 events is kept, so that an earlier state is as quick to reach as the present one.
Loading is reading the segments and folding the tail. Segments that fail any check are ignored, so a missing,
stale or damaged snapshot costs time and nothing else.

Rows are only appended, or emptied whole. Any other change makes SQLite move rows between pages, which can leave old
copies of them where no erasure reaches.
"""

import asyncio
import sys
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from pydantic import TypeAdapter

from annalis.kernel.core.state import Session, State
from annalis.kernel.errors import UNREADABLE, AgentError
from annalis.kernel.events import CATALOGUE
from annalis.kernel.folding import Folded, fold
from annalis.kernel.ids import parse_stream
from annalis.kernel.log.blobs import BLOB_LIMIT, blob_key, pieces
from annalis.kernel.log.chain import Head
from annalis.kernel.log.erasure import ERASED, erasures_of
from annalis.kernel.log.reading import read_blob, row_at
from annalis.kernel.log.record import Row, hash_of
from annalis.kernel.log.sealing import KEY_PREFIX, ContentKey, key_name
from annalis.kernel.messages import ChatMessage
from annalis.kernel.stores.port import MissingTable, Store
from annalis.projections.projection import Change, Projection

SEGMENT_EVENTS = 64
LANDMARK_EVENTS = 1024

_LANDMARK_BYTES = 128 * 1024
"""A larger core is not worth its space."""
_SEGMENTS_PER_BATCH = 100
_ADD_SEGMENT = "INSERT INTO {table} VALUES (?,?,?,?) ON CONFLICT DO NOTHING"
_ADD_CORE = "INSERT INTO {table}_cores VALUES (?,?,?,?,?) ON CONFLICT DO NOTHING"
_RETIRE = "UPDATE {table}_cores SET core=NULL, core_check=NULL WHERE stream=? AND next_seq=?"
_FORGET = (
    "UPDATE {table} SET stream=NULL, messages=NULL WHERE stream=?",
    "UPDATE {table}_cores SET stream=NULL, core=NULL WHERE stream=?",
)
_ORDER = (*_FORGET, _RETIRE, _ADD_SEGMENT, _ADD_CORE)
_NEWEST = "SELECT next_seq, core, core_check, due FROM {table}_cores WHERE stream=? ORDER BY next_seq DESC LIMIT 1"
CORES = "FROM projection_snapshots_cores WHERE stream=? AND core IS NOT NULL"


@dataclass
class _Core:
    session: Session
    hash: str
    salt: str


_MESSAGES = TypeAdapter(list[ChatMessage], config={"cache_strings": False})
_IN_ANY_RUN = (
    *("agent.configured", "run.started", "run.claimed", "run.completed", "step.started"),
    *("model.requested", "model.completed", "usage.recorded", "cost.assessed"),
    *("message.started", "message.completed", "tool.started", "tool.completed"),
)


@cache
def _cores() -> TypeAdapter[_Core]:
    for type_ in _IN_ANY_RUN:  # Built first, their validators serve in this one too, which would make its own.
        CATALOGUE[type_].model_rebuild()
    return TypeAdapter(_Core)


async def prepare_to_load(store: Store) -> None:
    """Building the validators takes longer than loading a session, so a store with snapshots does it as it opens."""
    with suppress(MissingTable):
        if await store.query("SELECT 1 FROM projection_snapshots LIMIT 1"):
            _cores()


class Snapshots(Projection):
    name = "snapshots"
    version = 3
    columns = "stream TEXT, next_seq BIGINT, messages BLOB, messages_check BIGINT, UNIQUE (stream, next_seq)"
    further_tables: ClassVar = {
        "_cores": "stream TEXT, next_seq BIGINT, core BLOB, core_check BIGINT, due BIGINT, UNIQUE (stream, next_seq)"
    }
    content = erases = True

    async def read(self, store: Store, after: int, until: int) -> list[Row]:
        return await store.read_log(after, until, [ERASED], every=SEGMENT_EVENTS, limit=_SEGMENTS_PER_BATCH)

    async def changes(self, store: Store, table: str, rows: Sequence[Row]) -> Iterable[Change]:
        due = {row.stream: row.seq for row in rows}
        erased = {row.stream for row in rows if row.type == ERASED}
        changes: list[Change] = [(sql, (stream,)) for sql in _FORGET for stream in erased]
        for stream, seq in due.items():
            try:
                if parse_stream(stream).kind == "session":
                    changes += await _cut_segments(store, table, stream, seq, stream in erased)
            except AgentError as error:
                if error.code not in UNREADABLE:  # Whoever opens that session is told. Others go on.
                    raise
        return sorted(changes, key=lambda change: _ORDER.index(change[0]))


async def load_snapshot(store: Store, stream: str, before: int = sys.maxsize) -> Folded | None:
    """The latest that ends before that `seq`."""
    latest = f"SELECT next_seq, core, core_check {CORES} AND next_seq<=? ORDER BY next_seq DESC LIMIT 1"
    with suppress(MissingTable, ValueError, TypeError):
        for next_seq, text, check in await store.query(latest, (stream, before)):
            state, head, _ = await _read_core(store, stream, next_seq, text, check)
            messages, size = list[ChatMessage](), 0
            select = (
                "SELECT next_seq, messages, messages_check FROM projection_snapshots WHERE stream=? AND next_seq<=?"
            )
            segments = await store.query(f"{select} ORDER BY next_seq DESC", (stream, next_seq))
            while segments:  # The memory of each serves for the messages of the next.
                messages += _MESSAGES.validator.validate_json(text := await _opened(store, stream, *segments.pop()))
                size += len(text)
            return Folded(State.of(state.session(), messages), head, size) if len(messages) == state.said else None
    return None


async def _cut_segments(store: Store, table: str, stream: str, last_seq: int, afresh: bool) -> list[Change]:
    """Continue from the newest segment. The earlier messages are not needed, and are never read."""
    folded, changes = Folded.empty(stream), list[Change]()
    for next_seq, text, check, due in () if afresh else await store.query(_NEWEST.format(table=table), (stream,)):
        try:
            if due > last_seq:
                return []
            folded = await _read_core(store, stream, next_seq, text, check)
            if not _is_landmark(folded) or len(text) > _LANDMARK_BYTES:
                changes.append((_RETIRE, (stream, next_seq)))
        except (ValueError, TypeError):
            changes += [(sql, (stream,)) for sql in _FORGET]
    # No segment is cut from before an erasure.
    floor = 0 if folded.head.seq else max((each.row.seq + 1 for each in await erasures_of(store, stream)), default=0)
    key = None
    while (due := max(_due(folded), floor)) <= last_seq:
        known = folded.state.transcript.length
        await asyncio.sleep(0)  # The relay and the heartbeat share this loop.
        if (folded := await fold(store, stream, folded, due)).head.seq < due:
            return []  # Rows were deleted meanwhile.
        state, head, _ = folded
        if store.keys.in_use and not (key := key or await store.keys.find(stream, key_name(state.erasures), True)):
            return []
        text = _MESSAGES.dump_json(state.transcript.messages(known), exclude_defaults=True)
        messages = await _sealed(store, stream, head, text, key)
        core: tuple[bytes | None, int | None] = (None, None)
        if (is_newest := _due(folded) > last_seq) or _is_landmark(folded):
            sealed = await _sealed(store, stream, head, _core_json(folded), key)
            core = sealed if is_newest or len(sealed[0]) <= _LANDMARK_BYTES else core
        changes += [
            (_ADD_SEGMENT, (stream, head.seq + 1, *messages)),
            (_ADD_CORE, (stream, head.seq + 1, *core, _due(folded))),
        ]
    return changes


def snapshot_json(folded: Folded) -> tuple[bytes, bytes]:
    """All that a snapshot keeps, in a form in which NaN equals itself."""
    return _core_json(folded), _MESSAGES.dump_json(folded.state.transcript.messages(), exclude_defaults=True)


def _core_json(folded: Folded) -> bytes:
    state, head, _ = folded
    return _cores().dump_json(_Core(state.session(), head.hash.decode(), head.salt.decode()), exclude_defaults=True)


def _due(folded: Folded) -> int:
    """The last event of the next segment."""
    run = folded.state.active
    return folded.head.seq + SEGMENT_EVENTS * (1 + (run.steps // 32 if run else 0))


def _is_landmark(folded: Folded) -> bool:
    return folded.head.seq // LANDMARK_EVENTS != _due(folded) // LANDMARK_EVENTS


async def landmark_is_true(store: Store, stream: str, folded: Folded) -> bool:
    """Whether the core at this event, if one is left that can be read, is that of `folded`."""
    with suppress(ValueError, TypeError):
        select, next_seq = f"SELECT core, core_check {CORES} AND next_seq=?", folded.head.seq + 1
        for text, check in await store.query(select, (stream, next_seq)):
            return _core_json(await _read_core(store, stream, next_seq, text, check)) == _core_json(folded)
    return True


async def _read_core(store: Store, stream: str, next_seq: int, text: bytes, check: int) -> Folded:
    core = _cores().validate_json(await _opened(store, stream, next_seq, text, check))
    head = Head(next_seq - 1, core.hash.encode(), core.salt.encode())
    if not (row := await row_at(store, stream, head.seq)) or hash_of(row.state) != head.hash:
        raise ValueError("the snapshot is of another history")
    return Folded(State.of(core.session), head)


async def _sealed(store: Store, stream: str, head: Head, text: bytes, key: ContentKey | None) -> tuple[bytes, int]:
    """`text` and its checksum. A long string that the log keeps as a blob becomes that blob's key, on its own line."""
    if key:
        text = b"%b %b" % (key.name.encode(), key.seal(text))
    elif len(text) > BLOB_LIMIT:
        parts = list(pieces(text))
        for index in range(1, len(parts), 2):
            if await store.blob(stream, name := blob_key(head.salt, parts[index])) is not None:
                parts[index] = b"\n%b\n" % name.encode()
        text = b"".join(parts)
    return text, _checksum(stream, head.seq + 1, text)


async def _opened(store: Store, stream: str, next_seq: int, text: bytes, check: int) -> bytes:
    if _checksum(stream, next_seq, text) != check:
        raise ValueError("the snapshot is damaged")
    if text.startswith(KEY_PREFIX.encode()):
        name, _, text = text.partition(b" ")
        if (cipher := await store.keys.find(stream, name.decode())) is None:
            raise ValueError("the snapshot's key is erased")
        return cipher.open(text)
    if b"\n" not in text:
        return text
    parts = text.split(b"\n")
    parts[1::2] = [await read_blob(store, stream, key.decode()) for key in parts[1::2]]
    return b"".join(parts)


def _checksum(stream: str, next_seq: int, text: bytes) -> int:
    """It covers the version too, so that another release's segments are not mistaken for ours."""
    return zlib.crc32(text, zlib.crc32(f"{Snapshots.version} {stream} {next_seq}".encode()))
