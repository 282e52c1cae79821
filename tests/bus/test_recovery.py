"""Consumers miss nothing when the stream is trimmed, rewound or wiped, or the store is restored."""

import asyncio
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from annalis import ErrorCode, Runtime
from annalis.bus import Bus, BusAddress, exactly_once
from annalis.bus.cloudevent import receive
from annalis.bus.cursor import Cursor, resume_position
from annalis.bus.holes import Holes
from annalis.bus.instance import Instance
from annalis.bus.interest import Interest
from annalis.bus.line import Mailbox
from annalis.bus.reader import Reader
from annalis.bus.survey import Survey
from annalis.kernel.stores.port import LogIdentity
from ops.nats_server import clustered
from tests.bus.consuming import consuming, eventually, first, on_both_databases, positions, settled, standing
from tests.bus.writing import up_to, write
from tests.stage import events, fails, sql


def restore(store_url, position, generation=2):
    """As if a backup that ends at that position had been put back. With a generation, that is then declared."""
    column = "notification_id" if store_url.startswith("postgresql") else "rowid"
    sql(store_url, f"DELETE FROM stored_events WHERE {column} > {position}")
    if column == "rowid":
        sql(store_url, f"UPDATE sqlite_sequence SET seq={position}")
    else:
        sql(store_url, f"SELECT setval(pg_get_serial_sequence('stored_events', '{column}'), {position})")
    if generation:
        declare(store_url, position, generation)


def declare(store_url, position, generation=2):
    sql(store_url, f"INSERT INTO log_identity SELECT id, {generation}, format, {position} FROM log_identity LIMIT 1")


async def add(runtime, count, name):
    for number in range(count):
        await runtime.emit("note.taken", {"text": f"{name}{number}"}, session_id=name)
    await runtime.drain()


def texts(seen):
    return [event.data["text"] for event in seen]


@pytest.mark.parametrize("types", [None, "note.taken"])
@pytest.mark.parametrize("limit", [{"max_msgs": 5}, {"max_msgs_per_subject": 1}])
async def test_what_the_stream_has_dropped_comes_from_the_relay(store_url, outsider, bus, limit, types):
    await outsider.create_stream(**limit)
    async with Runtime(store_url, bus.address) as runtime:
        await runtime.emit("note.taken", session_id="first")
        await write(runtime, 39, "x" * 30_000)
        await runtime.drain()
        assert await first(40, bus.events(types=types)) == await events(runtime)
        assert positions(await first(3, bus.events(types=types, after=10))) == [11, 12, 13]


async def test_a_gap_is_waited_at_until_a_relay_fills_it(store_url, outsider, bus, caplog):
    await outsider.create_stream(max_msgs=5)
    async with Runtime(store_url, bus.address) as runtime:
        await write(runtime, 20)
    async with consuming(bus.consumer("c")) as seen:
        await eventually(lambda: "annalis relay" in caplog.text)
        assert seen == []
        async with Runtime(store_url, bus.address):
            await settled(bus, "c")
    assert positions(seen) == up_to(20)


async def test_a_message_deleted_from_the_middle_is_made_up_for(runtime, outsider, bus):
    await write(runtime, 10)
    await runtime.drain()
    async with outsider.jetstream() as jetstream:
        await jetstream.delete_msg(outsider.stream, 4)
        await jetstream.publish(f"{outsider.prefix}.default.s.stray", b"", headers={"Status": "stray"})
    await write(runtime, 2)
    assert positions(await first(12, bus.events())) == up_to(12)


@on_both_databases
async def test_holes_in_the_positions_are_no_gaps_and_nothing_expired_is_published_again(store_url, outsider, bus):
    async with Runtime(store_url, bus.address) as runtime:
        await write(runtime, 3)
    if store_url.startswith("postgresql"):
        sql(store_url, "SELECT setval(pg_get_serial_sequence('stored_events', 'notification_id'), 50000)")
    else:
        sql(store_url, "UPDATE sqlite_sequence SET seq=50000")
    async with Runtime(store_url, bus.address) as runtime:
        await write(runtime, 3)
        stored = await events(runtime)
    assert await first(6, bus.events()) == stored  # With no relay to ask.

    async with outsider.jetstream() as jetstream:
        config = (await jetstream.stream_info(outsider.stream)).config
        await jetstream.update_stream(config, max_age=0.1, duplicate_window=0.1)
        await outsider.wait_until_holding(0)
        async with Runtime(store_url, bus.address) as runtime:
            await runtime.drain()
            assert await first(6, bus.events()) == stored
        assert (await jetstream.stream_info(outsider.stream)).state.last_seq == 6


async def test_withheld_content_is_fetched(store_url, outsider, bus):
    await outsider.create_stream(max_msg_size=8192)
    async with Runtime(store_url, bus.address) as runtime:
        await write(runtime, 2, "x" * 20_000)
        assert await first(2, bus.events()) == await events(runtime)


@pytest.mark.parametrize("loss", ["purge_stream", "delete_stream"])
async def test_a_refilled_stream_repeats_nothing(lose, runtime, outsider, bus, loss):
    async with consuming(bus.consumer("c")) as seen:
        await write(runtime, 20)
        await eventually(lambda: len(seen) == 20)
        await lose(how=loss)
        await write(runtime, 20)
        await eventually(lambda: len(seen) >= 40)
    assert positions(seen) == up_to(40)


@pytest.mark.parametrize("left", ["all", "a backup", "nothing"])
async def test_a_server_restarts_under_a_waiting_consumer(store_url, nats_server, tmp_path, left):
    async with (
        Runtime(store_url, nats_server.url) as runtime,
        Bus(nats_server.url) as bus,
        consuming(bus.consumer("c")) as seen,
    ):
        await add(runtime, 8, "a")
        await settled(bus, "c")
        await asyncio.to_thread(nats_server.stop)
        shutil.copytree(nats_server.store, tmp_path / "backup")
        nats_server.start()
        await add(runtime, 4, "b")
        await settled(bus, "c")
        await asyncio.to_thread(nats_server.stop)
        if left != "all":
            shutil.rmtree(nats_server.store)
        if left == "a backup":
            shutil.copytree(tmp_path / "backup", nats_server.store)
        nats_server.start()
        await add(runtime, 3, "c")
        await settled(bus, "c")
    assert positions(seen) == up_to(15)


async def test_a_consumer_refuses_another_log(lose, runtime, outsider, bus):
    await write(runtime, 3)
    await runtime.close()
    async with consuming(bus.consumer("c")):
        await settled(bus, "c")
    await lose()
    async with Runtime("memory://", bus.address) as other:
        await write(other, 2)
        with fails(ErrorCode.BUS_DIVERGED, "another name"):
            await bus.consumer("c").run(print)


@on_both_databases
async def test_after_a_restore_no_consumer_drops_a_new_event(store_url, outsider, bus, tmp_path):
    booked = []
    with closing(sqlite3.connect(tmp_path / "books.db")) as database:
        book = exactly_once(database, lambda event, _: booked.append(event))
        async with consuming(bus.consumer("live")) as seen:
            async with Runtime(store_url, bus.address) as runtime, consuming(bus.consumer("books"), book):
                await add(runtime, 2, "kept")
                await add(runtime, 3, "lost")
                await settled(bus, "books")
            restore(store_url, 2)
            for name in ("new", "newer"):
                async with Runtime(store_url, bus.address) as runtime:
                    await runtime.drain()
                    await add(runtime, 2, name)
            await settled(bus, "live")
        async with consuming(bus.consumer("books"), book):
            await settled(bus, "books")

    expected = ["kept0", "kept1", "lost0", "lost1", "lost2", "new0", "new1", "newer0", "newer1"]
    assert texts(seen) == texts(booked) == expected
    marks = [(int(event["source"].rpartition(":")[2]), int(event["position"])) for event in await outsider.events()]
    assert marks == [(1, n) for n in (1, 2, 3, 4, 5)] + [(2, n) for n in (3, 4, 5, 6)]


async def test_a_real_backup_is_restored_twice(store_path, store_url, bus):
    async with consuming(bus.consumer("c", types="note.*")) as seen:
        async with Runtime(store_url, bus.address) as runtime:
            await add(runtime, 1, "kept")
        backup = store_path.read_bytes()
        for name in "abc":
            store_path.write_bytes(backup)
            async with Runtime(store_url, bus.address) as runtime:
                if name != "a":
                    await asyncio.sleep(1 - time.time() % 1 if name == "c" else 0)  # Generations come from the clock.
                    await runtime.restored()
                await add(runtime, 2, name)
                await settled(bus, "c")
    assert texts(seen) == ["kept0", "a0", "a1", "b0", "b1", "c0", "c1"]


@pytest.mark.parametrize("stream", ["wiped", "trimmed"])
async def test_nor_if_the_stream_is_lost_too(lose, store_url, outsider, bus, stream):
    await outsider.create_stream(max_msgs=2)
    async with Runtime(store_url, bus.address) as runtime, consuming(bus.consumer("c")):
        await add(runtime, 2, "kept")
        await add(runtime, 6, "lost")
        await settled(bus, "c")
    restore(store_url, 2)
    if stream == "wiped":
        await lose()
    async with Runtime(store_url, bus.address) as runtime:
        await add(runtime, 4, "new")
        async with consuming(bus.consumer("c")) as seen:
            await settled(bus, "c")
        assert texts(seen) == ["new0", "new1", "new2", "new3"]
        assert texts(await first(1, bus.events(after=4))) == ["new2"]


async def test_a_relay_refuses_a_restore_until_it_is_declared_and_then_needs_no_restart(store_url, runtime, outsider):
    await add(runtime, 2, "kept")
    await add(runtime, 3, "lost")
    restore(store_url, 2, generation=None)
    with fails(ErrorCode.BUS_DIVERGED, "`annalis restored`"):
        await runtime.drain()
    declare(store_url, 2)
    await add(runtime, 1, "new")

    assert [(event["source"][-2:], event["position"]) for event in await outsider.events()][-2:] == [
        (":1", "5"),
        (":2", "3"),
    ]


@pytest.mark.parametrize(
    ("cursor", "position"),
    [((0, 0), 0), ((1, 5), 5), ((1, 15), 10), ((2, 40), 10), ((3, 15), 15), ((3, 25), 20), ((4, 25), 25)],
)
def test_where_a_cursor_goes_on_after_several_restores(cursor, position):
    assert resume_position(LogIdentity("log", 4, ((1, 10), (3, 20))), Cursor(*cursor)) == position


async def test_a_cluster_loses_its_leader(store_url):
    with clustered() as cluster:
        address = BusAddress(cluster.url, replicas=3)
        async with Runtime(store_url, address) as runtime, Bus(address) as bus, consuming(bus.consumer("c")) as seen:
            await write(runtime, 100)
            await eventually(lambda: len(seen) == 100)
            leader = cluster.leader()
            writing = asyncio.ensure_future(write(runtime, 400))
            await eventually(lambda: len(seen) > 100)
            leader.kill()
            await writing
            await write(runtime, 100)
            await eventually(lambda: len(seen) >= 600, seconds=90)
        assert positions(seen) == up_to(600)
        for stream, messages in (("ANNALIS", 600), ("ANNALIS_CONSUMERS", 1)):
            info = cluster.leader(stream).ask(f"$JS.API.STREAM.INFO.{stream}")
            assert (info["config"]["num_replicas"], info["state"]["messages"]) == (3, messages)


async def test_a_newcomer_that_finds_the_roster_lost_skips_no_backlog(lose, runtime, outsider, bus, monkeypatch):
    def handle(event):
        assert working
        seen.append(event)

    def instance():
        return consuming(bus.consumer("c", after="now", max_attempts=None, backoff=[0.05]), handle)

    async def has(instances):
        return getattr(await standing(bus, "c"), "instances", 0) == instances

    async def newcomer_first(self, *args, **options):
        if self._beat and not began.is_set():
            held.set(), await began.wait()
        return await check_in(self, *args, **options)

    seen, working, held, began, check_in = [], False, asyncio.Event(), asyncio.Event(), Instance._check_in
    await write(runtime, 1)
    async with instance():
        await settled(bus, "c")
        await write(runtime, 50)
        await runtime.drain()
        monkeypatch.setattr(Instance, "_check_in", newcomer_first)
        await held.wait()
        await lose(f"{outsider.stream}_CONSUMERS")
        async with instance():
            await eventually(lambda: has(1))
            began.set()
            await eventually(lambda: has(2))
            working = True
            await eventually(lambda: set(positions(seen)) == set(up_to(51)[1:]))


@pytest.mark.parametrize("lost", [2, 3])
async def test_a_delivery_that_is_lost_on_its_way_is_noticed(runtime, bus, monkeypatch, lost):
    """The next one shows the gap or, after the last, the heartbeat does."""

    async def lossy(box, *args, **options):
        while messages := await take(box, *args, **options):
            for message in list(messages):
                if not dropped and message.reply.startswith("$JS.ACK") and receive(message.data).row.position == lost:
                    dropped.append(messages.pop(messages.index(message)))
            if messages:
                break
        return messages

    take, dropped = Mailbox.take, []
    await write(runtime, 3)
    await runtime.drain()
    monkeypatch.setattr(Mailbox, "take", lossy)
    assert positions(await first(3, bus.events())) == [1, 2, 3] and dropped


async def test_an_event_that_expired_before_it_was_delivered_is_not_skipped(runtime, outsider, bus):
    await add(runtime, 1, "gone")
    await runtime.emit("other.kind", session_id="s")
    await runtime.drain()
    async with outsider.jetstream() as jetstream:
        await jetstream.purge_stream(outsider.stream, keep=1)
    reader, line = Reader(bus._dial, Interest.of("default", None, "note.*"), "", Cursor(0, 0), "It"), await bus._dial()
    batches = [batch async for batch in reader._skip_ahead(line, Survey(line, outsider.stream), Holes(line))]
    assert [event.row.position for batch in batches for event in batch.events] == [1]
