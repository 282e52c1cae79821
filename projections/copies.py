"""The tables of a projection, and the statements that make, forget and swap them."""

from typing import NamedTuple

from annalis.kernel.stores.port import TRACKING_COLUMNS, Statement
from annalis.projections.projection import Projection

CREATE_FAULTS = "CREATE TABLE IF NOT EXISTS projection__faults (name TEXT PRIMARY KEY, message TEXT NOT NULL)"


FACTS_ONLY = "projection__facts_only"
"""The cursors of tables that hold no content, for an erasure by a process that lacks their projection's code."""


class Copy(NamedTuple):
    """One copy of a projection: the live one, a rebuild's shadow, or a read-only runtime's own."""

    projection: Projection
    table: str
    tracking: str = "tracking"

    @classmethod
    def live(cls, projection: Projection) -> "Copy":
        return cls(projection, f"projection_{projection.name}")

    @property
    def shadow(self) -> "Copy":
        return Copy(self.projection, f"{self.table}__shadow")

    @property
    def is_shadow(self) -> bool:
        return self.table.endswith("__shadow")

    @property
    def private(self) -> "Copy":
        return Copy(self.projection, f"{self.table}__private", "private_tracking")

    @property
    def cursor_name(self) -> str:
        return f"{self.table}:{self.projection.version}"

    @property
    def tables(self) -> dict[str, str]:
        """Their names and columns."""
        further = self.projection.further_tables
        return {self.table: self.projection.columns} | {self.table + suffix: further[suffix] for suffix in further}

    def cursors(self, verb: str) -> Statement:
        """`verb` on its cursors of any version."""
        return Statement(
            f"{verb} FROM {self.tracking} WHERE substr(application_name, 1, ?) = ?",
            [(len(self.table) + 1, f"{self.table}:")],
        )

    def advance(self, position: int, reached: int) -> Statement:
        sql = f"UPDATE {self.tracking} SET notification_id=? WHERE application_name=? AND notification_id=?"
        return Statement(sql, [(reached, self.cursor_name, position)], guard=True)

    def reset(self, left: int | None) -> list[Statement]:
        """Empty tables. A `Conflict` unless the cursor is still where it was `left`, or still missing."""
        temporary = "" if self.tracking == "tracking" else "TEMPORARY"
        begin = f"INSERT INTO {self.tracking} VALUES (?, 0) ON CONFLICT DO NOTHING"
        return [
            Statement(f"CREATE {temporary} TABLE IF NOT EXISTS {self.tracking} {TRACKING_COLUMNS}"),
            Statement(begin, [(self.cursor_name,)], guard=True) if left is None else self.advance(left, 0),
            *self._drop(),
            *(Statement(f"CREATE {temporary} TABLE {table} ({columns})") for table, columns in self.tables.items()),
            self.cursors("DELETE"),
            Statement(begin, [(self.cursor_name,)]),
            *([] if temporary else self._declare()),
        ]

    def swap_in(self, shadow: "Copy", position: int) -> list[Statement]:
        """A `Conflict` if another rebuild has restarted the shadow, or has swapped it in."""
        adopt = "UPDATE tracking SET application_name=? WHERE application_name=? AND notification_id>=?"
        pairs = zip(shadow.tables, self.tables, strict=True)
        return [
            self.cursors("DELETE"),
            Statement(adopt, [(self.cursor_name, shadow.cursor_name, position)], guard=True),
            *self._drop(),
            *(Statement(f"ALTER TABLE {old} RENAME TO {new}") for old, new in pairs),
        ]

    def inherit(self, live: "Copy") -> list[Statement]:
        cursor = "(SELECT notification_id FROM tracking WHERE application_name=?)"
        pairs = zip(live.tables, self.tables, strict=True)
        return [
            *(Statement(f"INSERT INTO {new} SELECT * FROM {old}") for old, new in pairs),
            Statement(
                f"UPDATE {self.tracking} SET notification_id={cursor} WHERE application_name=?",
                [(live.cursor_name, self.cursor_name)],
            ),
        ]

    def _declare(self) -> list[Statement]:
        name = [(Copy.live(self.projection).cursor_name,)]
        return [
            Statement(f"CREATE TABLE IF NOT EXISTS {FACTS_ONLY} (name TEXT PRIMARY KEY)"),
            Statement(f"DELETE FROM {FACTS_ONLY} WHERE name=?", name),
            *[Statement(f"INSERT INTO {FACTS_ONLY} VALUES (?)", name)] * (self.projection.content is False),
        ]

    def _drop(self) -> list[Statement]:
        return [Statement(f"DROP TABLE IF EXISTS {table}") for table in self.tables]
