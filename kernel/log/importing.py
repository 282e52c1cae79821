"""Adding an export to a store: all of it is checked first, and what the store lacks is added in one transaction."""

import marshal
import re
from collections.abc import Iterator
from datetime import datetime
from typing import IO

from annalis.kernel.errors import AgentError, ErrorCode
from annalis.kernel.ids import ALL_TENANTS, Tenants, checked_id, parse_stream
from annalis.kernel.log.blobs import referenced
from annalis.kernel.log.export_file import ExportReader
from annalis.kernel.log.keyring import KEYS_STREAM
from annalis.kernel.log.reading import decode_facts, stream_pages
from annalis.kernel.log.record import Record, Row, hash_of
from annalis.kernel.log.sealing import KEY_PREFIX
from annalis.kernel.stores.port import Batch, Conflict, Store

_TYPE = re.compile(r"[\w.-]{1,128}", re.ASCII)


class Importer(ExportReader):
    """`spool` is a temporary file of our own, which holds the new events meanwhile."""

    def __init__(self, store: Store, file: IO[bytes], header_line: int, tenants: Tenants, spool: IO[bytes]) -> None:
        super().__init__(file, header_line)
        self.added = self.skipped = 0
        self.sessions: list[str] = []
        self._store, self._tenants, self._spool = store, tenants, spool
        self._sizes: list[int] = []
        self._needed: list[tuple[Row, str, bytes]] = []
        self._is_empty = self._has_keys = False
        self._first_plain = 0

    async def run(self) -> None:
        self._is_empty = not await self._store.last_position()
        if not (report := await self.read()):
            raise _refused(str(report))
        if self._first_plain and not self._has_keys:
            raise _refused(
                f"The store is encrypted and line {self._first_plain} is not. Encrypting it would change its hash.",
                ErrorCode.ENCRYPTION_KEY,
            )
        try:
            await self._store.load(self._batches)
        except Conflict as conflict:
            name = parse_stream(conflict.key).id
            raise _refused(f"Session {name!r} was written to meanwhile. Import again.", ErrorCode.CONFLICT) from None
        await self._store.keys.load()

    async def blob(self, row: Row, name: str) -> bytes | None:
        if (blob := await super().blob(row, name)) is not None:
            self._needed.append((row, name, blob))
        return blob

    async def passed(self, rows: list[Row]) -> None:
        by_stream: dict[str, list[Row]] = {}
        for row in rows:
            by_stream.setdefault(row.stream, []).append(row)
        known = {stream: await self._known_until(own) for stream, own in by_stream.items()}
        new = [self._checked(row) for row in rows if row.seq > known[row.stream]]
        blobs = [(row.stream, name, blob) for row, name, blob in self._needed if row.seq > known[row.stream]]
        self._needed, self.added, self.skipped = [], self.added + len(new), self.skipped + len(rows) - len(new)
        if new:
            expected = {row[0]: known[row[0]] for row in new}
            self._sizes.append(self._spool.write(marshal.dumps((expected, new, blobs))))

    async def _known_until(self, rows: list[Row]) -> int:
        """The last of one stream's rows that need not be added. Erased here, a row stays erased."""
        first, known = rows[0], rows[0].seq - 1
        if first.seq == 1:
            self._check_stream(first)
        if not self._is_empty:
            async for page in stream_pages(self._store, first.stream, known, rows[-1].seq):
                for stored, row in zip(page, rows[known + 1 - first.seq :], strict=False):
                    if hash_of(stored.state) != hash_of(row.state):
                        _, kind, name = parse_stream(row.stream)
                        cause = f"Line {row.position} conflicts with the store's event {row.seq} of {kind} {name!r}."
                        raise _refused(cause, ErrorCode.CONFLICT)
                    known = row.seq
        return known

    def _check_stream(self, row: Row) -> None:
        try:
            stream = parse_stream(row.stream)
            if stream.key != row.stream or not _TYPE.fullmatch(stream.kind):
                raise ValueError("Its stream's name is malformed.")
            checked_id("Its tenant", stream.tenant), checked_id("Its id", stream.id)
        except ValueError as error:
            raise _refused(f"Line {row.position} is damaged. {error}") from None
        if self._tenants not in (ALL_TENANTS, stream.tenant):
            raise _refused(f"Line {row.position} is of the tenant {stream.tenant!r}, which its hash covers.")
        self._has_keys |= row.stream == KEYS_STREAM
        self.sessions += [stream.id] * (stream.kind == "session")

    def _checked(self, row: Row) -> tuple[str, int, str, bytes]:
        """Anyone can make a chain, so a sound one may still hold what no reader could read."""
        try:
            datetime.fromisoformat(decode_facts(row).envelope["time"])
            if not _TYPE.fullmatch(row.type):
                raise ValueError
        except (AgentError, ValueError, KeyError, TypeError, RecursionError):
            raise _refused(f"Line {row.position} is damaged: it is no event that Annalis can read.") from None
        if self._store.keys.in_use and not self._first_plain and (content := Record.split(row.state).content):
            self._first_plain = row.position * (not "".join(referenced(content)).startswith(KEY_PREFIX))
        return row[1:]

    def _batches(self) -> Iterator[Batch]:
        self._spool.seek(0)
        for size in self._sizes:
            yield Batch(*marshal.loads(self._spool.read(size)))


def _refused(cause: str, code: ErrorCode = ErrorCode.STORE_CORRUPT) -> AgentError:
    return AgentError(code, f"{cause} Nothing was imported.")
