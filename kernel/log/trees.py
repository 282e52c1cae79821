"""Finding a session's relatives from facts alone, which outlast an erasure and need no key."""

from contextlib import suppress

from annalis.kernel import events as ev
from annalis.kernel.errors import AgentError
from annalis.kernel.ids import parse_stream
from annalis.kernel.log.reading import decode_facts
from annalis.kernel.stores.port import Store


async def lineage_of(store: Store, stream: str) -> ev.Lineage | None:
    for row in await store.read_stream(stream, limit=1, types=[ev.RunStarted.type]):
        return getattr(decode_facts(row).data, "lineage", None)
    return None


async def children_of(store: Store, stream: str, before: int | None = None) -> list[str]:
    """The streams of the child runs that it announced, before that event. One may not have begun yet."""
    found, after = dict[str, None](), 0
    while rows := await store.read_stream(stream, after, types=[ev.ToolStarted.type]):
        for row in rows:
            if b'"child":' in row.state and (before is None or row.seq < before):
                with suppress(AgentError):
                    if child := getattr(decode_facts(row).data, "child", None):
                        found[parse_stream(stream)._replace(id=child).key] = None
        after = rows[-1].seq
    return list(found)


async def descendants_of(store: Store, stream: str) -> list[str]:
    found, seen = [stream], {stream}
    for each in found:
        found += (new := [child for child in await children_of(store, each) if child not in seen])
        seen.update(new)
    return found[1:]
