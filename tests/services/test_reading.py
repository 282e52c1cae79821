"""Listings, events, the replay, and looking after the log."""

import json
import math
import os
import pty
import shutil
import signal
import sqlite3
import sys
from contextlib import closing

import pytest

from annalis import ALL_TENANTS, Agent, MockModelProvider, Runtime
from annalis.services.cli import serving, upkeep
from annalis.services.cli.target import Target
from tests.services.shell import SUPPORT, Shell

LONG_ID = "s" * 250
HOSTILE = "[bold]x[/nothing] \x1b[2J \x00 \ud800 \x9b"


@pytest.fixture
async def filled(annalis: Shell) -> Shell:
    async with Runtime(annalis.store) as runtime:
        agent = Agent(model=MockModelProvider(), runtime=runtime)
        await agent.run(HOSTILE, session_id="s")
        await runtime.emit("shop.odd", {"text": HOSTILE, "raw": b"\xff", "ratio": math.nan}, session_id="s")
        await agent.run("x" * 200_000, session_id=LONG_ID, tenant_id="acme", user_id="\x1b[2J\nu")
    return annalis


def test_listings_cover_every_tenant_and_a_named_session_only_one(filled: Shell) -> None:
    table = filled("sessions").out
    assert [line.split()[0] for line in table.splitlines()] == ["ID", LONG_ID, "s"] and "\x1b" not in table
    assert [run["session_id"] for run in filled("runs", "--tenant", "acme", "--json").records] == [LONG_ID]
    assert "no session" in filled.refusal("events", LONG_ID)


async def test_events_are_strict_json_of_the_whole_envelope(filled: Shell) -> None:
    async with Runtime(filled.store, read_only=True) as runtime:
        stored = [event.model_dump(mode="json") async for event in runtime.events(tenant_id=ALL_TENANTS)]
    assert filled("events", "--json").records == stored
    (odd,) = filled("events", "s", "--type", "shop.*", "--type", "run.started", "--after", "1", "--json").records
    assert odd["data"] == {"text": HOSTILE, "raw": {"$bytes": "/w=="}, "ratio": {"$float": "nan"}}


@pytest.mark.parametrize("command", ["events", "replay"])
def test_text_stays_text(filled: Shell, command: str) -> None:
    out = filled(command, "s").out
    assert "[bold]x[/nothing]" in out and out.replace("\n", "").isprintable()


async def test_a_follower_sees_other_processes_and_ends_quietly(filled: Shell) -> None:
    with filled.start("events", "--follow", "--type", "shop.*", "--json") as follower:
        follower.stdout.readline()
        async with Runtime(filled.store) as runtime:
            await runtime.emit("shop.later", session_id="new")
        assert json.loads(follower.stdout.readline())["type"] == "shop.later"
        follower.send_signal(signal.SIGINT)
        assert (follower.wait(10), follower.stderr.read()) == (130, "")


def test_a_closed_pipe_is_quiet(filled: Shell) -> None:
    with filled.start("events", "--json") as process:
        process.stdout.close()
        assert (process.wait(10), process.stderr.read()) == (141, "")


def test_verify_names_a_changed_event(filled: Shell) -> None:
    with closing(sqlite3.connect(filled.store.removeprefix("sqlite:///"))) as db, db:
        db.execute("UPDATE stored_events SET state=CAST(replace(state, 'xxx', 'xyx') AS BLOB)")
    (found,) = filled("verify", "--json", status=1).records
    assert (found["ok"], found["broken"]["tenant_id"], found["broken"]["seq"]) == (False, "acme", 1)
    assert filled("verify", "s").err == ""


async def test_rebuild_repairs_a_projection_and_shows_progress_on_a_terminal(filled: Shell) -> None:
    with closing(sqlite3.connect(filled.store.removeprefix("sqlite:///"))) as db, db:
        db.execute("DELETE FROM projection_runs")
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, filled.start("rebuild", "runs", stderr=terminal) as process:
        assert process.wait(10) == 0 and b"Rebuilding" in shown.read(65536)
    os.close(terminal)
    async with Runtime(filled.store, read_only=True) as runtime:
        assert len(await runtime.runs.list(tenant_id=ALL_TENANTS)) == 2


@pytest.mark.parametrize("second_process", ["works", "fails"])
async def test_a_large_log_is_rebuilt_by_two_processes(annalis: Shell, monkeypatch, capsys, second_process) -> None:
    async with Runtime(annalis.store) as runtime:
        for _ in range(10):
            await Agent(model=MockModelProvider(), runtime=runtime).run("x", session_id="s")
    with closing(sqlite3.connect(annalis.store.removeprefix("sqlite:///"))) as db, db:
        db.executescript("DELETE FROM projection_runs; DELETE FROM projection_snapshots")
        here, rebuild = [], Runtime.rebuild
        monkeypatch.setattr(Runtime, "rebuild", lambda it, names, **more: here.append(names) or rebuild(it, names))
        monkeypatch.setattr(upkeep, "_WORTH_A_PROCESS", 64)
        monkeypatch.setenv("ANNALIS_STORE", "memory://")
        monkeypatch.setattr(serving, "imported", lambda _: os.environ.update(ANNALIS_STORE="memory://") or ())
        if second_process == "fails":
            monkeypatch.setattr(sys, "executable", shutil.which("false"))
        await upkeep.rebuild(app="app:changes_the_environment", json=True, target=Target(store=annalis.store))
        counts = [db.execute(f"SELECT count(*) FROM projection_{it}").fetchone()[0] for it in ("runs", "snapshots")]
    assert counts == [10, 1] and {"runs", "snapshots"} < set(json.loads(capsys.readouterr().out)["rebuilt"])
    assert any("snapshots" in names for names in here) == (second_process == "fails")


@pytest.mark.parametrize("arguments", [["sessions"], ["approvals", "deny", "x"], ["resume", SUPPORT, "s"]])
def test_only_running_an_agent_creates_a_store(annalis: Shell, arguments: list[str]) -> None:
    assert "no store" in annalis.refusal(*arguments)
    assert not list(annalis.folder.iterdir())


def test_wrong_usage_is_one_line(annalis: Shell) -> None:
    assert "--colour" in annalis.refusal("sessions", "--colour", status=2)
    assert "not a store URL" in annalis.refusal("run", SUPPORT, "hi", "--store", "events.db", status=2)
