"""What a verifier remembers of each stream. Past a limit that moves to a temporary file, so memory stays flat."""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

_IN_MEMORY = 20_000


class End(NamedTuple):
    seq: int = 0
    hash: bytes = b""
    salt: bytes = b""
    key: str = ""
    """The latest content key that was checked."""
    first_erased: int = 0
    """The `seq` of the first erased event that nothing has accounted for yet."""
    first_own_erased: int = 0
    """The same among those that only a whole erasure covers."""


class ChainEnds(dict[str, End]):
    _spill: sqlite3.Connection | None = None

    def __missing__(self, stream: str) -> End:
        if self._spill and (row := self._spill.execute("SELECT * FROM ends WHERE stream=?", (stream,)).fetchone()):
            return End(*row[1:])
        return _START

    def make_room(self, limit: int | None = None) -> None:
        if len(self) > (_IN_MEMORY if limit is None else limit):
            if self._spill is None:
                self._spill = sqlite3.connect("")
                self._spill.execute(f"CREATE TABLE ends (stream PRIMARY KEY, {', '.join(End._fields)}) WITHOUT ROWID")
            rows = ((stream, *self[stream]) for stream in sorted(self))
            self._spill.executemany(f"INSERT OR REPLACE INTO ends VALUES (?{',?' * len(End._fields)})", rows)
            self.clear()

    def with_erased_events(self) -> Iterator[tuple[str, End]]:
        if self._spill:
            self.make_room(0)
            yield from ((row[0], End(*row[1:])) for row in self._spill.execute("SELECT * FROM ends WHERE first_erased"))
        yield from ((stream, end) for stream, end in self.items() if end.first_erased)

    def close(self) -> None:
        if self._spill:
            self._spill.close()


_START = End()
