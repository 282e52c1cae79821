"""Reading the log over NATS: in order, without a gap and without a repeat, whatever happens to the stream.

All that a reader knows is its cursor. After any surprise it finds that in the stream again, and whatever the stream
may have lost, it asks of the relay. A user who may not read JetStream asks the relay for everything.
What an erasure has deleted is no loss, and is passed over.
"""

import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Literal, NamedTuple, cast

from nats.aio.msg import Msg

from annalis.bus.address import tenant_token, type_tokens
from annalis.bus.cloudevent import Received, receive
from annalis.bus.cursor import BEGINNING, Cursor, same_log
from annalis.bus.holes import Holes
from annalis.bus.interest import Interest
from annalis.bus.line import Dialler, Forbidden, Line, Mailbox, Outage, Unanswered
from annalis.bus.requests import CatchUp, Content, Page
from annalis.bus.shelf import NO_RELAY
from annalis.bus.survey import Extent, Survey
from annalis.kernel.errors import AgentError, InvalidInput
from annalis.kernel.ids import mint
from annalis.kernel.log.reading import Event, corrupt, decode
from annalis.kernel.stores.port import Store

Start = int | Literal["now"]

RELAY_SECONDS = 5
_HEARTBEAT_SECONDS = 0.5
_SILENCE_SECONDS = 2
_POLL_SECONDS = 1
_NO_STORE = cast(Store, None)
"""`decode` reads only blobs from its store, and here they are already in place."""

logger = logging.getLogger("annalis")


class Batch(NamedTuple):
    events: list[Received]
    through: Cursor
    """Every event up to here has been looked at."""


class _Lost(Exception):
    """The delivery from JetStream is not what it should be."""


class Reader:
    def __init__(self, dial: Dialler, interest: Interest, log: str, cursor: Cursor, who: str) -> None:
        self.log, self.cursor = log, cursor
        self._dial, self._interest, self._who, self._outage = dial, interest, who, Outage(who)
        self._subject = interest.subject(dial.address.prefix)
        self._sequence = self._delivered = 0
        """How far we have come in the stream, and in the server's count of what it has sent us."""

    async def batches(self) -> AsyncGenerator[Batch, None]:
        """For ever. It raises only what waiting cannot cure."""
        while True:
            try:
                async with aclosing(self._read(await self._dial())) as batches:
                    async for batch in batches:
                        self._outage.end()
                        yield batch
            except _Lost:
                pass
            except AgentError as error:
                await self._outage.wait_out(error)

    async def _read(self, line: Line) -> AsyncGenerator[Batch, None]:
        survey, holes = Survey(line, line.address.stream), Holes(line)
        try:
            extent = await survey.extent()
            async for batch in self._find_place(line, survey, holes, extent):
                yield batch
            async with line.listening(line.client.new_inbox()) as box:
                await self._subscribe(line, box)
                if (await survey.extent()).created != extent.created:
                    raise _Lost
                yield self._batch([], self.cursor)
                while True:
                    async for batch in self._receive(line, survey, holes, box):
                        yield batch
        except Forbidden:
            async with line.listening(self._subject) as box:
                while True:
                    async for batch in self._catch_up(line):
                        yield batch
                    await box.take(_POLL_SECONDS, most=1_000_000)

    async def _find_place(self, line: Line, survey: Survey, holes: Holes, extent: Extent) -> AsyncIterator[Batch]:
        self._sequence, behind = await survey.locate(extent, self.cursor)
        ahead = await survey.next_event(self._sequence)
        for mark in filter(None, (behind, ahead and ahead[1])):
            self.log = same_log(self.log, mark.log)
        if behind and not ahead and behind.cursor < self.cursor:
            with suppress(Unanswered):  # The stream was rewound. A relay can tell whether the store was too.
                async for batch in self._catch_up(line):
                    yield batch
        elif not behind and extent.first > 1 and not (ahead and self._adjoins(ahead[1].cursor)):
            if await holes.explain_start(extent):
                return
            async for batch in self._catch_up(line, ahead[1].cursor if ahead else None):
                yield batch

    def _adjoins(self, first: Cursor) -> bool:
        """Positions may have holes, so failing this proves no gap. It only means that the relay has to say."""
        return first.position == 1 or first == (self.cursor.generation, self.cursor.position + 1)

    async def _subscribe(self, line: Line, box: Mailbox) -> None:
        """The server deletes this consumer soon after we stop listening."""
        stream, name = line.address.stream, mint("annalis")
        config = {
            "name": name,
            "deliver_subject": box.subject,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self._sequence + 1,
            "filter_subject": self._subject,
            "ack_policy": "none",
            "flow_control": True,
            "idle_heartbeat": int(_HEARTBEAT_SECONDS * 1e9),
            "inactive_threshold": int(_SILENCE_SECONDS * 1e9),
            "mem_storage": True,
            "num_replicas": 1,
        }
        await line.api(f"CONSUMER.CREATE.{stream}.{name}.{self._subject}", stream_name=stream, config=config)
        self._delivered = 0

    async def _receive(self, line: Line, survey: Survey, holes: Holes, box: Mailbox) -> AsyncIterator[Batch]:
        if not (messages := await box.take(_SILENCE_SECONDS)):
            raise _Lost
        before, delivered, events = self._sequence, self._delivered, []
        for message in messages:
            if not message.data and message.headers and "Status" in message.headers and not _is_stored(message):
                await self._obey(line, message, message.headers)
            elif event := self._count(message):
                events.append(event)
        if self._delivered == delivered:
            async for batch in self._skip_ahead(line, survey, holes):
                yield batch
            return
        through = events[-1].cursor if events else None
        # Our filter may have skipped messages, or the stream may have lost them.
        skipped = self._sequence - before != self._delivered - delivered
        if skipped and not await holes.explain_all_after(before, await survey.extent()):
            async for batch in self._catch_up(line, through):
                yield batch
        yield self._batch(events, through or self.cursor)

    def _count(self, message: Msg) -> Received | None:
        tokens = message.reply.split(".")
        sequence, delivered = map(int, tokens[5:7] if len(tokens) == 9 else tokens[7:9])
        if delivered != self._delivered + 1 or sequence <= self._sequence:
            raise _Lost
        self._sequence, self._delivered = sequence, delivered
        return receive(message.data)

    async def _obey(self, line: Line, control: Msg, headers: dict[str, str]) -> None:
        if headers["Status"] != "100" or int(headers.get("Nats-Last-Consumer", self._delivered)) != self._delivered:
            raise _Lost
        if more := control.reply or headers.get("Nats-Consumer-Stalled"):
            await line.publish(more)

    async def _skip_ahead(self, line: Line, survey: Survey, holes: Holes) -> AsyncIterator[Batch]:
        """While nothing arrives, move the cursor past what the filter leaves out."""
        extent = await survey.extent()
        if extent.last < self._sequence:
            raise _Lost
        if extent.last == self._sequence or await survey.get(seq=self._sequence + 1, next_by_subj=self._subject):
            return
        last = await survey.last_event(extent)
        if last:
            self.log = same_log(self.log, last.log)
        if (now := await survey.extent()).created != extent.created:
            raise _Lost
        if not await holes.explain_all_after(self._sequence, now):
            async for batch in self._catch_up(line, last.cursor if last else None):
                yield batch
        self._sequence = extent.last
        yield self._batch([], last.cursor if last else self.cursor)

    async def _catch_up(self, line: Line, through: Cursor | None = None) -> AsyncIterator[Batch]:
        """Read from the relay, at least that far, or to the end of the log."""
        more = True
        while more and (through is None or self.cursor < through):
            page = await _ask(line, self._interest, generation=self.cursor.generation, after=self.cursor.position)
            self.log, more = same_log(self.log, page.log), page.more
            events = [event for body in page.events if (event := receive(body.encode()))]
            yield self._batch(events, Cursor(page.generation, page.position))

    def _batch(self, events: list[Received], through: Cursor) -> Batch:
        fresh, generation = [], self.cursor.generation
        for event in events:
            if event.log != self.log:
                self.log = same_log(self.log, event.log)
            if event.cursor > self.cursor:
                self.cursor = event.cursor
                fresh.append(event)
        self.cursor = max(self.cursor, through)
        if 0 < generation < self.cursor.generation:
            logger.warning("%s finds that the store was restored, so positions and seqs may come again.", self._who)
        return Batch(self._interest.sift(fresh), self.cursor)


def checked_start(name: str, start: object) -> Start:
    if start == "now":
        return "now"
    if type(start) is not int or not 0 <= start < 10**18:
        raise InvalidInput(f'{name} must be a position or "now", not {start!r:.80}.')
    return start


async def find_start(line: Line, interest: Interest, start: Start) -> tuple[str, Cursor]:
    """The log and the cursor that a position stands for. The store knows best, and the stream often knows too."""
    if start == 0:
        return "", BEGINNING
    try:
        page = await _ask(line, interest, after=start, until=0)
        return page.log, Cursor(page.generation, page.position)
    except (Unanswered, Forbidden):
        survey = Survey(line, line.address.stream)
        with suppress(Forbidden):
            if last := await survey.last_event(await survey.extent()):
                if start == "now":
                    return last.log, last.cursor
                if last.cursor.generation == 1 and start <= last.cursor.position:
                    return last.log, Cursor(1, start)
        raise


async def as_event(dial: Dialler, interest: Interest, received: Received) -> Event:
    """With what the stream does not carry, which the relay has."""
    row = received.row
    try:
        lacks_content = received.lacks_content
    except ValueError as error:
        raise corrupt(row, error) from error
    if lacks_content:
        request = Content(generation=received.cursor.generation, position=row.position)
        subject = dial.address.request_subject(tenant_token(interest.tenant_id), "content", type_tokens(row.type))
        whole = receive(await (await dial()).request(subject, request.body(), seconds=RELAY_SECONDS, hint=NO_RELAY))
        row = whole.row if whole else row
    entry = await decode(_NO_STORE, row, exact=True)
    try:
        return entry.event()
    except (ValueError, KeyError) as error:
        raise corrupt(row, error) from error


async def _ask(line: Line, interest: Interest, **place: object) -> Page:
    request = CatchUp.of(session_id=interest.session_id, types=interest.selection.types, **place)
    subject = line.address.request_subject(interest.tenant, request.operation, interest.scope)
    return Page.model_validate_json(await line.request(subject, request.body(), seconds=RELAY_SECONDS, hint=NO_RELAY))


def _is_stored(message: Msg) -> bool:
    return message.reply.startswith("$JS.ACK.")
