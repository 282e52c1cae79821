"""The JetStream stream, as an exact and ordered copy of the log.

The stream's own last message says how far the copy has come, so nothing is trusted to memory or to an
acknowledgement. Each message names the sequence and the message that must precede it, and the server refuses it
otherwise. Any number of relays may therefore publish at once, and one acknowledgement vouches for a whole batch.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

from nats.errors import NoRespondersError
from nats.js.api import RetentionPolicy, StreamInfo
from nats.js.errors import APIError, NotFoundError

from annalis.bus.cloudevent import CONTENT_TYPE, Mark, encode, mark_of, source_of
from annalis.bus.connection import LOST_THE_RACE, TIMEOUT_SECONDS
from annalis.bus.cursor import Cursor, current_identity, resume_position
from annalis.bus.holes import Holes
from annalis.bus.line import Line
from annalis.bus.survey import Survey
from annalis.kernel.errors import AgentError, ErrorCode
from annalis.kernel.log.record import Row, hash_of
from annalis.kernel.stores.port import CREATE_TRACKING, SAVE_CURSOR, MissingTable, Statement, Store

_HEADER_BYTES = 320
"""Room for the headers below, which count toward the server's size limit."""
_MOST_STRAYS = 1000
_ELSEWHERE = "Delete that stream, or choose another with ANNALIS_NATS_STREAM and ANNALIS_NATS_PREFIX."
_RESTORED = "If the store was restored from a backup, run `annalis restored`."


class Mirror:
    def __init__(self, line: Line, store: Store) -> None:
        client, address = line.client, line.address
        self.client = client
        self.position = 0
        """Of the last event that the stream has."""
        self._address, self._store = address, store
        self._jetstream = client.jsm(timeout=TIMEOUT_SECONDS)
        self._survey, self._holes = Survey(line, address.stream), Holes(line)
        self._log = store.identity
        self._checkpoint = (f"relay:{address.stream}", f"relay-sequence:{address.stream}")
        self._sequence = self._limit = self._saved = 0
        self._refused = False

    async def find_end(self) -> None:
        """Learn from the server where to go on."""
        info = await self._stream_info()
        await self.notice_restore()
        config, state = info.config, info.state
        remembered, self._sequence = (self.position, self._sequence), state.last_seq
        self._limit = min(size for size in (self.client.max_payload, config.max_msg_size) if size and size > 0)
        held = range(state.first_seq, state.last_seq + 1) if state.messages else range(0)
        if last := await self._first_mark(held[::-1]):
            self.position = await self._position_after(last)
            if await self._lacks_its_start(info):
                # It was purged while events flowed. Only up to the end that we saw, to spare a rival's refill.
                await self._jetstream.purge_stream(self._address.stream, seq=state.last_seq + 1)
                self.position = 0
        elif len(held) > _MOST_STRAYS:
            raise self._refusal(f"ends in over {_MOST_STRAYS:,} messages that are no events")
        elif config.max_age:
            position, sequence = max(remembered, await self._load_checkpoint())
            gone = state.last_seq - state.messages
            # If fewer have left this stream than we published, we remember an earlier stream of this name.
            self.position = position if gone >= sequence else min(position, gone)
        else:
            self.position = 0

    async def notice_restore(self) -> None:
        """Call it before reading events. A process may outlive a restore, and must not publish new events as old."""
        old, self._log = self._log, await current_identity(self._store)
        if old.generation < self._log.generation:
            self.position = resume_position(self._log, Cursor(old.generation, self.position))

    async def publish(self, rows: Sequence[Row]) -> None:
        """Add the events that follow `position`, or as many as the stream takes. Go on from the new `position`."""
        # A batch is refused for the gap in it. Only its first unpublished event, sent alone, tells the cause.
        alone, self._refused = self._refused, True
        try:
            await self._send(rows[:1] if alone else rows)
            self._refused = False
        except (APIError, NoRespondersError) as error:
            if alone and getattr(error, "err_code", None) not in LOST_THE_RACE:
                raise
            await self.find_end()

    async def save_checkpoint(self) -> None:
        """A stream may expire to its last message. Without this, the log would then be published again."""
        if self._saved != self.position:
            rows = list(zip(self._checkpoint, (self.position, self._sequence), strict=True))
            await self._store.transact([Statement(CREATE_TRACKING), Statement(SAVE_CURSOR, rows)])
            self._saved = self.position

    async def _send(self, rows: Sequence[Row]) -> None:
        log, limit, sequence, previous = self._log, self._limit - _HEADER_BYTES, self._sequence, ""
        for row in rows:
            headers = {"Content-Type": CONTENT_TYPE, "Nats-Expected-Last-Sequence": str(sequence)}
            if previous:  # Not on the first of a batch: some servers forget the last id when they restart.
                headers["Nats-Expected-Last-Msg-Id"] = previous
            sequence += 1
            # With the sequence in it, so that a refill is not dropped as a duplicate.
            previous = headers["Nats-Msg-Id"] = f"{hash_of(row.state)[:8].hex()}@{sequence}"
            source = source_of(log.id, log.generation_at(row.position))
            subject, body = self._address.subject(row.stream, row.type), encode(row, source, limit)
            if row is not rows[-1]:
                await self.client.publish(subject, body, headers=headers)
        answer = json.loads((await self.client.request(subject, body, TIMEOUT_SECONDS, headers=headers)).data)
        if error := answer.get("error"):
            raise APIError(error.get("code"), error.get("description"), error.get("err_code"))
        self.position, self._sequence = rows[-1].position, sequence

    async def _load_checkpoint(self) -> tuple[int, int]:
        saved: dict[str, int] = {}
        with suppress(MissingTable):
            select = "SELECT application_name, notification_id FROM tracking WHERE application_name IN (?,?)"
            saved = dict(await self._store.query(select, self._checkpoint))
        position = saved.get(self._checkpoint[0], 0)
        return position, saved.get(self._checkpoint[1], position)

    async def _stream_info(self) -> StreamInfo:
        name, subjects, replicas = self._address.stream, f"{self._address.prefix}.>", self._address.replicas
        try:
            info = await self._jetstream.stream_info(name)
        except NotFoundError:
            info = await self._jetstream.add_stream(name=name, subjects=[subjects], num_replicas=replicas)
        if subjects not in (info.config.subjects or ()):
            raise self._refusal(f"does not take the subjects {subjects}")
        if info.config.retention != RetentionPolicy.LIMITS:
            raise self._refusal("drops messages once they are consumed: its retention must be 'limits'")
        if (info.config.num_replicas or 1) < replicas:  # Never fewer, or relays that disagree would take turns.
            info = await self._jetstream.update_stream(info.config, num_replicas=replicas)
        return info

    async def _first_mark(self, sequences: range) -> Mark | None:
        for sequence in sequences[:_MOST_STRAYS]:
            with suppress(NotFoundError):
                if mark := mark_of((await self._jetstream.get_msg(self._address.stream, sequence)).data or b""):
                    return mark
        return None

    async def _lacks_its_start(self, info: StreamInfo) -> bool:
        """Whether events are missing before the stream's first, and neither a limit nor an erasure explains it."""
        config, state = info.config, info.state
        limits = (config.max_age, config.max_msgs, config.max_bytes, config.max_msgs_per_subject)
        if state.first_seq == 1 or config.deny_purge or any(limit and limit > 0 for limit in limits):
            return False
        first = await self._first_mark(range(state.first_seq, state.last_seq + 1))
        if first is None or not await self._store.read_log(0, first.cursor.position - 1):
            return False
        return not await self._holes.explain_start(await self._survey.extent())

    async def _position_after(self, last: Mark) -> int:
        """Where the log goes on behind the stream's last event, which a restore may have taken from the store."""
        log, store, (generation, position) = self._log, self._store, last.cursor
        if last.log != log.id:
            raise self._refusal(f"holds another log ({last.log!r:.80}) than {store.name} ({log.id})")
        if generation > log.generation:
            raise self._refusal(f"holds generation {generation} of the log, which {store.name} does not", _RESTORED)
        if generation < log.generation_at(position):
            return resume_position(log, last.cursor)
        rows = await store.read_log(position - 1, position)
        if not rows or last.hash not in (hash_of(rows[0].state), b""):
            raise self._refusal(f"holds an event at position {position} that {store.name} does not", _RESTORED)
        return position

    def _refusal(self, reason: str, remedy: str = _ELSEWHERE) -> AgentError:
        stream = f"The JetStream stream {self._address.stream} at {self._address}"
        return AgentError(ErrorCode.BUS_DIVERGED, f"{stream} {reason}. {remedy}")
