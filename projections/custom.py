"""Projections that users write."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from annalis.kernel.arguments import counted, names_of
from annalis.kernel.errors import InvalidInput
from annalis.kernel.log.reading import Event, decode, decode_facts
from annalis.kernel.log.record import Row, is_erased
from annalis.kernel.stores.port import Store
from annalis.projections import projection
from annalis.projections.projection import Change


class Projection(projection.Projection):
    """A table of your own. Give it a `name`, its `columns`, the event `types` that it reads, and `apply`.

    Raise `version` when you change it, and it is built again.
    """

    content: ClassVar[bool | None] = None
    """With `False`, `apply` gets every event as if it were erased. Otherwise it gets only those that are not."""

    def apply(self, event: Event) -> Iterable[Change] | None:
        """SQL for one event, each with its parameters. `{table}` is the table, and `?` a parameter.

        It may be called for an event any number of times, so it must do nothing else.
        """
        raise NotImplementedError

    async def read(self, store: Store, after: int, until: int) -> list[Row]:
        return await store.read_log(after, until, () if any("*" in kind for kind in self.types) else self.types)

    async def changes(self, store: Store, table: str, rows: Sequence[Row]) -> Iterable[Change]:
        wanted = [row for row in rows if not self.types or any(fnmatchcase(row.type, kind) for kind in self.types)]
        if self.content is False:
            entries = list(map(decode_facts, wanted))
        else:
            entries = [entry for row in wanted if not is_erased((entry := await decode(store, row)).row.state)]
        return [change for entry in entries for change in self.apply(entry.event()) or ()]


def refuse_unaware(projections: Iterable[projection.Projection]) -> None:
    """On an encrypted store, only a projection that says so may keep content in the clear."""
    for each in projections:
        if each.content is None:
            raise InvalidInput(
                f"The store is encrypted, and the table of the projection {each.name!r} would not be. Set its "
                "`content = False` to see only facts, or `content = True` to keep decrypted content in that table."
            )


def checked_projections(given: object, taken: Iterable[str]) -> list[Projection]:
    listed = given if isinstance(given, list | tuple) else [given]
    found: list[Any] = [each() if isinstance(each, type) and issubclass(each, Projection) else each for each in listed]
    names = set(taken)
    for each in found:
        if not isinstance(each, Projection):
            raise InvalidInput(f"{each!r:.80} is not a subclass of annalis.Projection, nor an instance of one.")
        name, what = getattr(each, "name", None), type(each).__name__
        if not (isinstance(name, str) and re.fullmatch("[a-z][a-z0-9]*(_[a-z0-9]+)*", name) and len(name) <= 32):
            raise InvalidInput(f"{what} needs a name of up to 32 small letters, digits and single underscores.")
        if name in names:
            raise InvalidInput(f"{what} is named {name!r}, and so is another projection.")
        if not isinstance(getattr(each, "columns", None), str):
            raise InvalidInput(f"{what} needs columns, such as 'id TEXT PRIMARY KEY, total BIGINT'.")
        counted(f"The version of {what}", each.version, 1), names_of(f"The types of {what}", each.types)
        names.add(name)
    return found
