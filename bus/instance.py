"""One running instance of a durable consumer: it holds some shares, reads their events, and handles them."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple

from annalis.bus.cursor import Cursor, same_log
from annalis.bus.dead_letters import bury, is_unreadable
from annalis.bus.handlers import DatabaseDown, Handler, Hindrance, exactly_once, finished
from annalis.bus.interest import Interest
from annalis.bus.lanes import Lane, Lanes
from annalis.bus.line import PAUSE_SECONDS, Dialler, Line, Outage, Unanswered
from annalis.bus.reader import Reader, Start, as_event, find_start
from annalis.bus.roster import Member, Pulse, Roster
from annalis.bus.shelf import Shelf
from annalis.bus.tracing import handling
from annalis.kernel.errors import AgentError, ErrorCode, describe
from annalis.kernel.ids import mint
from annalis.kernel.log.reading import Event
from annalis.kernel.signals import Signal

_BEAT_SECONDS = 0.5
_TURN_SECONDS = 0.002
"""Handlers that never wait must still let the beat and the reader run."""
_PARTING_SECONDS = 2

logger = logging.getLogger("annalis")


class Terms(NamedTuple):
    name: str
    interest: Interest
    start: Start
    max_attempts: int | None
    backoff: Sequence[float]
    concurrency: int
    lease_seconds: float
    timeout_seconds: float | None


class Instance:
    def __init__(self, dial: Dialler, terms: Terms, handler: Handler) -> None:
        self._dial, self._terms, self._handler = dial, terms, handler
        self._once = handler if isinstance(handler, exactly_once) else None
        self._id, self._who = mint("in"), f"The consumer {terms.name}"
        self._key = f"{terms.interest.tenant}.{terms.name}"
        self._lanes, self._pulse, self._outage = Lanes(), Pulse(), Outage(self._who)
        self._roster: Roster | None = None
        self._revision = self._beat = 0
        self._log = ""
        self._owned: set[int] = set()
        self._stalled: set[int] = set()
        self._saved: dict[int, Cursor] = {}
        self._stopping = False
        self._wake, self._gained = Signal(), Signal()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    async def run(self) -> None:
        workers = [self._work() for _ in range(self._terms.concurrency)]
        jobs = [self._until_stopped(), self._stay_enrolled(), self._keep_reading(), self._keep_saving(), *workers]
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            await _cancel(*tasks)
            await self._leave()

    async def _until_stopped(self) -> None:
        while not self._stopping:
            await self._wake.wait()
        self._lanes.allow_until(0)
        while any(lane.busy for lane in self._lanes.by_share.values()):
            await asyncio.sleep(0.01)

    async def _stay_enrolled(self) -> None:
        outage, pause = Outage(self._who), min(_BEAT_SECONDS, self._terms.lease_seconds / 10)
        while True:
            stored = await self._dial.insist(self._check_in, outage)
            await asyncio.sleep(pause * random.uniform(0.8, 1) if stored else random.uniform(0, 0.02))

    async def _check_in(self, line: Line, leaving: bool = False) -> bool:
        """Renew the lease, save the progress, and take or give up shares. False if another instance wrote first."""
        terms, shelf, lanes, asked = self._terms, Shelf(line), self._lanes.by_share, time.monotonic()
        revision, roster = await self._read_roster(line, shelf)
        roster.remove(self._pulse.silent(roster, asked, time.monotonic()) - {self._id})
        if roster.filter != str(terms.interest) and roster.members.keys() - {self._id}:
            raise Unanswered(f"Instances with another filter ({roster.filter}) have its name, and must stop first.")
        if roster.filter not in ("", str(terms.interest)):
            logger.warning("%s goes on from the position of one with another filter (%s).", self._who, roster.filter)
        self._beat += 1
        roster.filter, roster.log = str(terms.interest), self._note_log(roster.log)
        roster.members[self._id] = Member(beat=self._beat, lease=terms.lease_seconds)
        mine, due = roster.owned_by(self._id), set() if leaving else roster.due_to(self._id)
        for share, lane in lanes.items():
            lane.closed |= share not in mine or share not in due
        closed = {share for share, lane in lanes.items() if lane.closed}
        released = {share for share in closed if leaving or not lanes[share].busy}
        holding = (due - closed) | ((closed - released) & mine)
        self._owned &= holding  # No lane may open for a share while it is being given up.
        roster.record(self._id, {share: lane.done for share, lane in lanes.items() if not lane.void}, holding)
        roster.remove({self._id} if leaving else set())
        subject = shelf.roster_subject(terms.interest.tenant, terms.name)
        if (stored := await shelf.replace(subject, roster.model_dump_json().encode(), revision)) is None:
            return False
        self._revision, self._roster, self._owned = stored, roster, roster.owned_by(self._id)
        for share in released:
            self._lanes.discard(share)
            self._stalled.discard(share)
        if self._owned - lanes.keys():
            self._gained.set()
        if not self._stopping:
            self._lanes.allow_until(asked + terms.lease_seconds * 0.8)
        return True

    async def _read_roster(self, line: Line, shelf: Shelf) -> tuple[int, Roster]:
        """If NATS has lost it, or its latest versions, ours fills in."""
        revision, body = await shelf.read_roster(self._terms.interest.tenant, self._terms.name)
        known = self._roster
        if not revision:
            fresh = known or Roster.starting(*await find_start(line, self._terms.interest, self._terms.start))
            return 0, fresh.model_copy(deep=True)
        try:
            roster = Roster.model_validate_json(body)
        except ValueError:
            if not known:
                raise AgentError(ErrorCode.BUS_DIVERGED, f"{self._who} has an unreadable roster. Delete it.") from None
            roster = known.model_copy(deep=True)
        # Starts differ if NATS lost the roster, and a newcomer made one that starts "now". The earlier one counts.
        if known and known.start < roster.start:
            roster.start, roster.cursors = known.start, list(known.cursors)
        elif known and roster.start < known.start:
            self._owned = set()
            for lane in self._lanes.by_share.values():
                lane.closed = lane.void = True
        elif known and revision < self._revision:
            roster.cursors = list(map(max, roster.cursors, known.cursors))
        return revision, roster

    def _note_log(self, log: str) -> str:
        self._log = same_log(self._log, log)
        return self._log

    async def _keep_reading(self) -> None:
        """A share that we gain may be behind the others, so reading starts again from the earliest."""
        await self._gained.wait()
        while True:
            await self._open_lanes()
            tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._gained.wait())]
            try:
                for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                    task.result()
            finally:
                await _cancel(*tasks)

    async def _open_lanes(self) -> None:
        """With `exactly_once`, the consumer's database alone says where it is."""
        stored: dict[int, tuple[str, Cursor]] = {}
        if once := self._once:
            stored = await self._dial.insist(lambda _: once.positions(self._key), self._outage)
        assert self._roster
        for share in self._owned - self._lanes.by_share.keys():
            log, cursor = stored.get(share, ("", self._roster.start if once else self._roster.cursors[share]))
            self._note_log(log)
            self._lanes.by_share[share] = Lane(share, cursor)

    async def _read(self) -> None:
        if not self._lanes.by_share:
            await asyncio.Future()
        cursor = min(lane.seen for lane in self._lanes.by_share.values())
        reader = Reader(self._dial, self._terms.interest, self._log, cursor, self._who)
        async with aclosing(reader.batches()) as batches:
            async for batch in batches:
                self._note_log(reader.log)
                await self._lanes.add(batch)

    async def _work(self) -> None:
        rested = time.monotonic()
        while True:
            lane = await self._lanes.take()
            try:
                await self._attempt(lane)
            except AgentError as error:
                self._outage.note(error)
                self._stalled.add(lane.share)
                self._lanes.postpone(lane, PAUSE_SECONDS)
            else:
                self._stalled.discard(lane.share)
                if not self._stalled:
                    self._outage.end()
            if time.monotonic() - rested > _TURN_SECONDS:
                await asyncio.sleep(0)
                rested = time.monotonic()

    async def _attempt(self, lane: Lane) -> None:
        """Try the lane's first event. It raises only what is no fault of that event."""
        terms, received = self._terms, lane.backlog[0]
        if lane.verdict is None:
            try:
                event = await as_event(self._dial, terms.interest, received)
            except AgentError as error:
                if not is_unreadable(error):
                    raise
                lane.verdict = error
            else:
                if failure := await self._call(event, lane):
                    lane.attempts += 1
                    if terms.max_attempts is None or lane.attempts < terms.max_attempts:
                        pause = terms.backoff[min(lane.attempts, len(terms.backoff)) - 1]
                        self._complain(lane, failure, f"tries again in {pause:g} s")
                        return self._lanes.postpone(lane, pause)
                    lane.verdict = failure
        if lane.verdict:
            await bury(await self._dial(), terms.interest.tenant, terms.name, received, lane.verdict, lane.attempts)
            self._complain(lane, lane.verdict, "has made it a dead letter")
        return self._lanes.finish(lane)

    async def _call(self, event: Event, lane: Lane) -> Exception | None:
        seconds = self._terms.timeout_seconds
        try:
            with handling(self._terms.name, event):
                if isinstance(self._handler, exactly_once):
                    await self._handler.handle(event, self._key, lane.share, self._log, lane.backlog[0].cursor, seconds)
                elif (result := self._handler(event)) is not None:
                    await finished(result, seconds)
        except Hindrance:
            raise
        except Exception as error:
            return error
        except asyncio.CancelledError:
            if _is_cancelled():
                raise
            return RuntimeError("Something that the handler waited for was cancelled.")
        finally:
            if _is_cancelled():  # Also if the handler swallowed that, or turned it into an error.
                raise asyncio.CancelledError
        return None

    def _complain(self, lane: Lane, error: Exception, outcome: str) -> None:
        row, trace = lane.backlog[0].row, error if lane.attempts == 1 else None
        message = "%s failed at %s (position %d), and %s. %s"
        logger.warning(message, self._who, row.type, row.position, outcome, describe(error), exc_info=trace)

    async def _keep_saving(self) -> None:
        while True:
            with suppress(DatabaseDown):  # It only saves reading. The handlers say if the database is down.
                await self._save()
            await asyncio.sleep(_BEAT_SECONDS)

    async def _save(self) -> None:
        idle = {share: lane.done for share, lane in self._lanes.by_share.items() if not lane.busy}
        if self._once and (moved := dict(idle.items() - self._saved.items())):
            await self._once.advance(self._key, self._log, moved)
            self._saved |= moved

    async def _leave(self) -> None:
        """Hand the shares over now. If that fails, they are taken when the lease ends."""
        self._stopping = True
        with suppress(AgentError, TimeoutError):
            async with asyncio.timeout(_PARTING_SECONDS):
                with suppress(DatabaseDown):
                    await self._save()
                while self._beat and not await self._check_in(await self._dial(), leaving=True):
                    await asyncio.sleep(random.uniform(0, 0.02))


def _is_cancelled() -> bool:
    return bool((task := asyncio.current_task()) and task.cancelling())


async def _cancel(*tasks: asyncio.Task[None]) -> None:
    """Again and again, since the NATS client can swallow a cancellation."""
    waiting = set(tasks)
    while waiting:
        for task in waiting:
            task.cancel()
        _, waiting = await asyncio.wait(waiting, timeout=_PARTING_SECONDS)
    for task in tasks:
        if not task.cancelled():
            task.exception()
