"""A session's story with those of its child runs, each under its call.

Sessions are fitted together by the times of their events. Positions would not do: an import gives new ones.
"""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from annalis import AgentError, Runtime
from annalis.history import no_session
from annalis.kernel import events as ev
from annalis.kernel.ids import Stream
from annalis.kernel.log.reading import decode_facts
from annalis.kernel.log.trees import lineage_of
from annalis.services.report.story import Story
from annalis.services.transcript import Line, Teller

_NEVER = datetime.max.replace(tzinfo=UTC)
_STARTS_AND_WAITS = (ev.ToolStarted.type, ev.ToolWaiting.type)


class Tree(Story):
    """Its tallies, and those of its runs, include all that is below them."""

    def __init__(self, runtime: Runtime, stream: Stream, at: int | None = None) -> None:
        super().__init__(runtime, stream, at)
        self._path: tuple[str, ...] = ()
        self._children: dict[str, Tree] = {}
        self._stops: dict[int, datetime] | None = None

    async def lines(self) -> AsyncIterator[Line]:
        until, store = _NEVER, (await self.runtime._parts()).store
        for row in await store.read_stream(self.stream.key, self.at - 1, 1) if self.at else ():
            until = decode_facts(row).event().time
        async for line in self._with_children(until):
            yield line
        if not self.last:
            raise no_session(self.stream.id, self.stream.tenant)

    def below(self) -> list[Story]:
        return [each for child in self._children.values() for each in (child, *child.below())]

    async def _with_children(self, until: datetime) -> AsyncIterator[Line]:
        async for line in self._further(until if self._path else None):
            own = replace(line, session_id=self.stream.id, path=self._path) if self._path else line
            if line.child_run_id is None or line.type == ev.ToolWaiting.type or not (child := await self._child(line)):
                yield own
                continue
            if starts := line.type == ev.ToolStarted.type:
                yield own
            stop = await self._stop(line.seq) if starts else line.time if line.type == ev.RunWoken.type else _NEVER
            async for inner in child._with_children(min(stop, until)):
                yield inner
            if not starts:
                yield own
        for child in self._children.values():  # Such as a decision that nobody has acted on, or a revised cost.
            async for inner in child._with_children(until):
                yield inner

    async def _child(self, line: Line) -> "Tree | None":
        """Unless it never began."""
        stream = self.stream._replace(id=str(line.child_run_id))
        if stream.id not in self._children:
            lineage = await lineage_of((await self.runtime._parts()).store, stream.key)
            if lineage is None or len(lineage.agents) <= len(self._path):  # Only a damaged log has a circle.
                return None
            child = self._children[stream.id] = Tree(self.runtime, stream)
            child._path, child.teller = tuple(lineage.agents), Teller(self.teller.tallies(line.run_id))
        return self._children[stream.id]

    async def _stop(self, seq: int) -> datetime:
        """When the call that this event starts came to wait, or was started again."""
        if self._stops is None:
            store, self._stops, started, after = (await self.runtime._parts()).store, {}, dict[str, int](), 0
            while rows := await store.read_stream(self.stream.key, after, types=_STARTS_AND_WAITS):
                for row in rows:
                    with suppress(AgentError):  # The story names it when it gets there.
                        event = decode_facts(row).event()
                        self._stops[started.get(event.data.call_id, 0)] = event.time
                        started[event.data.call_id] = event.seq
                after = rows[-1].seq
        return self._stops.get(seq, _NEVER)
