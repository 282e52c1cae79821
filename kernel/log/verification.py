"""Checking the hash chains, of a store or of an exported file."""

from collections.abc import AsyncIterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from hashlib import sha256

from annalis.kernel import events as ev
from annalis.kernel.errors import AgentError
from annalis.kernel.ids import encode_token, parse_stream
from annalis.kernel.log.blobs import BLOB_MARK, blob_key, referenced
from annalis.kernel.log.chain import NEW_SALT_AFTER
from annalis.kernel.log.chain_ends import ChainEnds, End
from annalis.kernel.log.checkpoint import Checkpoint
from annalis.kernel.log.erasure import DERIVED, ERASED, erasures_of
from annalis.kernel.log.reading import decode_facts, erased_meanwhile, row_at
from annalis.kernel.log.record import SEAL, Row, digest, encoded, hash_of, link
from annalis.kernel.log.sealing import KEY_PREFIX, wrapper_of
from annalis.kernel.stores.port import Store

_FORKED = ev.SessionForked.type
_new = tuple.__new__


@dataclass(frozen=True, slots=True)
class BrokenEvent:
    """Where a chain breaks. For a missing event, `position` is that of the next one. In a file it is the line."""

    tenant_id: str
    session_id: str
    seq: int
    position: int
    reason: str

    @classmethod
    def at(cls, stream: str, seq: int, position: int, reason: str) -> "BrokenEvent":
        tenant, _, name = parse_stream(stream)
        return cls(tenant, name, seq, position, reason)

    def told(self, place: str = "position") -> str:
        where = f"tenant {self.tenant_id!r}, {place} {self.position}"
        return f"Event {self.seq} of session {self.session_id!r} ({where}) is broken: {self.reason}."


@dataclass(frozen=True, slots=True)
class VerifyReport:
    """The result of `Runtime.verify`. It is true if nothing is wrong."""

    events: int
    """How many were found intact."""
    streams: int
    broken: BrokenEvent | None = None
    """The first broken event, in commit order."""
    problem: str | None = None
    """What is wrong: that event, the checkpoint, a snapshot or a projection."""
    digest: str = ""
    """Of the intact events, as in a checkpoint."""
    unfinished_erasures: int = 0
    """They are recorded, and some of their content is still there."""

    @property
    def ok(self) -> bool:
        return self.problem is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        streams = f"{self.streams:,} stream{'s' * (self.streams != 1)}"
        unfinished = f" {self.unfinished_erasures:,} erasure(s) have left content. Erase again to finish them."
        return (
            self.problem
            or f"Verified {self.events:,} events in {streams}.{unfinished * bool(self.unfinished_erasures)}"
        )


class Verifier:
    """It checks whole streams, whose rows it is given in commit order. Its hooks look up what the rows do not hold."""

    place, absent = "position", "missing"

    def __init__(self, checkpoint: Checkpoint | None = None) -> None:
        self._checkpoint, self._ends, self._digest = checkpoint, ChainEnds(), sha256()
        self._events = self._streams = self._unfinished = 0
        self._covered, self._covered_digest = 0, sha256()
        """The events so far that the checkpoint is of."""
        self._good_blobs: set[str] = set()
        self._mismatch: str | None = None

    async def verify(self, pages: AsyncIterable[list[Row]]) -> VerifyReport:
        with closing(self._ends):
            broken = None
            async for rows in pages:
                if broken := await self._check(rows):
                    break
                await self.passed(rows)
                self._ends.make_room()
            for stream, end in self._ends.with_erased_events():
                found = await self.unaccounted(stream, end, cut_short=broken is not None)
                broken = min(filter(None, (broken, found)), key=lambda each: each.position, default=None)
        problem = broken.told(self.place) if broken else self._against_checkpoint()
        summary = encoded(self._digest.digest()).decode()
        return VerifyReport(self._events, self._streams, broken, problem, summary, self._unfinished)

    async def blob(self, row: Row, name: str) -> bytes | None:
        raise NotImplementedError

    async def unaccounted(self, stream: str, end: End, cut_short: bool) -> BrokenEvent | None:
        """The first of a stream's erased events that no erasure covers, not even one beyond the rows."""
        raise NotImplementedError

    async def passed(self, rows: list[Row]) -> None:
        """Called with each page that is intact."""

    async def lookup(self, stream: str, seq: int) -> Row | None:
        return None

    async def is_erased_by_now(self, row: Row) -> bool:
        return False

    async def _check(self, rows: list[Row]) -> BrokenEvent | None:
        if (first := min(rows)).position < 1:
            return BrokenEvent.at(first.stream, first.seq, first.position, "it was put ahead of the log's start")
        ends, hashes = self._ends, list[bytes]()
        try:
            for row in rows:
                _, stream, seq, type_, state = row
                last, previous, first_salt, key, erased, own_erased = ends[stream]
                if seq != last + 1:
                    return await self._out_of_place(row, last + 1)
                if len(lines := state.split(b"\n")) != 3 or not (seal := SEAL.fullmatch(lines[2])):
                    raise ValueError("it is not in the stored format")
                content, (salt, kept_digest, hash_) = lines[1], seal.groups(b"")
                if (not salt) != (not content):
                    raise ValueError("its content or its salt was changed")
                content_digest = digest(salt + content) if salt else kept_digest
                if hash_ != link(previous, stream.encode(), seq, type_.encode(), lines[0], content_digest):
                    raise ValueError("its hash does not match, so it was changed or put here")
                if salt:
                    first_salt = first_salt or salt
                    if BLOB_MARK in content[:10]:
                        key = await self._check_blobs(row, referenced(content), first_salt, key)
                elif kept_digest:
                    erased = erased or seq
                    if type_ not in DERIVED:
                        own_erased = own_erased or seq
                elif type_ == ERASED:
                    if getattr(_facts(row), "source", None) is None:
                        own_erased, self._unfinished = 0, self._unfinished + bool(first_salt)
                    erased = own_erased
                elif type_ == _FORKED:
                    await self._check_parent(row)
                first_salt = b"" if type_ in NEW_SALT_AFTER else first_salt
                ends[stream] = _new(End, (seq, hash_, first_salt, key, erased, own_erased))
                self._streams += seq == 1
                hashes.append(hash_)
        except ValueError as error:
            return BrokenEvent.at(row.stream, row.seq, row.position, str(error))
        finally:
            self._count(rows, hashes)
        return None

    async def _out_of_place(self, row: Row, expected: int) -> BrokenEvent:
        if type(row.seq) is not int or row.seq < expected:
            return BrokenEvent.at(row.stream, row.seq, row.position, f"it was put in the place of event {expected}")
        what = "out of order" if await self.lookup(row.stream, expected) else self.absent
        return BrokenEvent.at(
            row.stream, expected, row.position, f"it is {what}, and event {row.seq} stands in its place"
        )

    async def _check_blobs(self, row: Row, names: Sequence[str], salt: bytes, key: str) -> str:
        for name in names:
            if name == key or f"{row.stream} {name}" in self._good_blobs:
                continue
            if (blob := await self.blob(row, name)) is None:
                if await self.is_erased_by_now(row):
                    break
                raise ValueError(f"its blob {name} is missing")
            if name.startswith(KEY_PREFIX):
                key = name if wrapper_of(blob) else key
            elif blob_key(salt, blob) == name:
                self._good_blobs.add(f"{row.stream} {name}")
            else:
                raise ValueError(f"its blob {name} was changed")
        return key

    async def _check_parent(self, row: Row) -> None:
        if isinstance(forked := _facts(row), ev.SessionForked):
            parent = parse_stream(row.stream)._replace(id=forked.parent).key
            cut = await self.lookup(parent, forked.at)
            if self._ends[parent].seq < forked.at or (cut and hash_of(cut.state) != forked.parent_hash.encode()):
                raise ValueError(f"event {forked.at} of its parent {forked.parent!r} is missing or changed")

    def _count(self, rows: list[Row], hashes: list[bytes]) -> None:
        self._events += len(hashes)
        self._digest.update(b"".join(hashes))
        if (checkpoint := self._checkpoint) and (wanted := checkpoint.events - self._covered):
            start = "" if checkpoint.tenant_id is None else f"{encode_token(checkpoint.tenant_id)}."
            its = [row for row in rows[: len(hashes)] if row.stream.startswith(start)][:wanted]
            self._covered += len(its)
            self._covered_digest.update(b"".join([hash_of(row.state) for row in its]))
            if len(its) == wanted:
                self._mismatch = self.mismatch(checkpoint, its[-1])

    def mismatch(self, checkpoint: Checkpoint, last: Row) -> str | None:
        if encoded(self._covered_digest.digest()).decode() == checkpoint.digest:
            return None
        return f"its first {checkpoint.events:,} events are others, so some were removed, added, moved or rewritten"

    def _against_checkpoint(self) -> str | None:
        if (checkpoint := self._checkpoint) is None:
            return None
        cause = self._mismatch
        if self._covered < checkpoint.events:
            cause = f"it has {self._covered:,} of {checkpoint.events:,} events, so a tail was cut or a session dropped"
        return cause and f"The log does not match the checkpoint of {checkpoint.time:%F %T %Z}: {cause}."


class StoreVerifier(Verifier):
    """Others may append and erase while it reads."""

    def __init__(self, store: Store, checkpoint: Checkpoint | None = None) -> None:
        super().__init__(checkpoint)
        self.store = store

    async def blob(self, row: Row, name: str) -> bytes | None:
        return await self.store.blob(row.stream, name)

    async def lookup(self, stream: str, seq: int) -> Row | None:
        return await row_at(self.store, stream, seq)

    async def is_erased_by_now(self, row: Row) -> bool:
        with suppress(AgentError):
            covered = any(erasure.covers(row) for erasure in await erasures_of(self.store, row.stream))
            return covered and await erased_meanwhile(self.store, row) is not None
        return False

    async def unaccounted(self, stream: str, end: End, cut_short: bool) -> BrokenEvent | None:
        for seq in filter(None, (end.first_erased, end.first_own_erased)):
            if (row := await self.lookup(stream, seq)) and not await self.is_erased_by_now(row):
                return BrokenEvent.at(stream, seq, row.position, UNACCOUNTED)
        return None

    def mismatch(self, checkpoint: Checkpoint, last: Row) -> str | None:
        moved = checkpoint.log == self.store.identity.id and last.position != checkpoint.position
        return super().mismatch(checkpoint, last) or (
            f"position {checkpoint.position} was renumbered" if moved else None
        )


UNACCOUNTED = "its content was removed, and no erasure accounts for that"


def _facts(row: Row) -> object:
    try:
        return decode_facts(row).data
    except AgentError:
        raise ValueError("it is not in the stored format") from None
