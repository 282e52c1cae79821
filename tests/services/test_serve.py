"""`annalis serve` and `annalis token`, as real processes."""

import asyncio
import signal
import socket
import sys
from contextlib import asynccontextmanager, suppress

import httpx
import pytest

from tests.http.serving import SECRET, answer, streamed
from tests.services.shell import ANNALIS, SUPPORT

WITH_SECRET = ("env", f"ANNALIS_TOKEN={SECRET}", "ANNALIS_LEASE_SECONDS=1", *ANNALIS)
APP = """
import asyncio, os, pathlib
from annalis import Agent, ModelCompletion, TokenUsage

class Model:
    id = "test:model"

    async def complete(self, options):
        options.on_token("Hel")
        if not (tried := pathlib.Path("tried")).exists():
            tried.touch()
            await asyncio.sleep(600)
        options.on_token("lo")
        return ModelCompletion(text="Hello", usage=TokenUsage(input_tokens=1, output_tokens=1))

agent = Agent(name="a", model=Model())
"""


@asynccontextmanager
async def server(annalis, *arguments, program=WITH_SECRET):
    with annalis.start("serve", "--port", "0", *arguments, program=program) as process:
        link = (await asyncio.to_thread(process.stdout.readline)).strip()
        assert link.startswith("http://127.0.0.1:"), process.communicate()
        url, _, token = link.partition("#token=")
        assert bool(token) == (program == ANNALIS)
        headers = {"Authorization": f"Bearer {token or SECRET}"}
        async with httpx.AsyncClient(base_url=f"{url}v1", headers=headers, trust_env=False, timeout=30) as http:
            yield process, http


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_a_run_and_its_cursor_outlive_their_server(annalis, number):
    (annalis.folder / "app.py").write_text(APP)
    async with server(annalis, "app.py:agent", "--grace", "0") as (process, http):
        run = await answer(http.post("/runs", json={"agent": "a", "input": "x"}), 202)
        (delta,) = await streamed(http, count=1, types="message.delta")
        seen = await streamed(http, count=delta["position"])
        async with http.stream("GET", "/events"):
            process.send_signal(number)
            assert await asyncio.to_thread(process.wait) == (0 if number == signal.SIGTERM else -number)
        assert process.stderr.read() == "Serving a. Ctrl-C stops it.\n"
    async with server(annalis, "app.py:agent") as (_, http):
        assert (await answer(http.get(f"/runs/{run['id']}?wait=30")))["text"] == "Hello"
        rest = await streamed(http, {"Last-Event-ID": str(delta["position"])})
        assert seen + rest == await streamed(http) and rest[-1]["type"] == "run.completed"
        ends = [
            (each["type"], each["data"]) for each in rest if each["type"] in ("message.failed", "message.completed")
        ]
        assert [(kind, data["message_id"] == delta["data"]["message_id"], data["text"]) for kind, data in ends] == [
            ("message.failed", True, ""),
            ("message.completed", False, "Hello"),
        ]
        assert len((await answer(http.get("/charges")))["items"]) == 2


async def test_a_second_process_follows_live_and_resumes_at_every_cut(annalis):
    async with server(annalis, SUPPORT) as (_, one), server(annalis, "--read-only", program=ANNALIS) as (_, other):
        live = asyncio.create_task(streamed(other, count=1, types="run.suspended"))
        run = await answer(one.post("/runs?wait=30", json={"agent": "support", "input": "Refund"}), 202)
        assert (await live)[0]["run_id"] == run["id"]
        path = f"/approvals/{run['pending'][0]['id']}/approve"
        await answer(other.post(path), 403)
        await answer(other.get("/me", headers=one.headers), 401)
        made = annalis("token", "--role", "approver", "--actor", "carol", program=WITH_SECRET).out.strip()
        await answer(one.post(path, headers={"Authorization": f"Bearer {made}"}))
        await answer(one.get(f"/runs/{run['id']}?wait=30"))
        whole = await streamed(one, run_id=run["id"])
        assert whole[-1]["type"] == "run.completed" and "carol" in [event["actor"] for event in whole]
        for cut, event in enumerate(whole, 1):
            assert await streamed(other, {"Last-Event-ID": str(event["position"])}, run_id=run["id"]) == whole[cut:]


def tampered(line):
    return ("env", f"ANNALIS_TOKEN={SECRET}", sys.executable, "-c", f"{line}\nimport annalis.services.cli.__main__")


async def test_a_reader_that_stalls_is_cut_off_and_holds_up_no_run(annalis):
    brief = tampered("from annalis.services.api import Limits; Limits.__init__.__kwdefaults__['stall_seconds'] = 0.5")
    async with server(annalis, SUPPORT, program=brief) as (_, http):
        address, loop = ("127.0.0.1", http.base_url.port), asyncio.get_running_loop()
        with socket.create_connection(address) as stalled, socket.create_connection(address) as silent:
            stalled.sendall(
                f"GET /v1/events HTTP/1.0\r\nConnection: keep-alive\r\nAuthorization: Bearer {SECRET}\r\n\r\n".encode()
            )
            for n in range(12):
                body = {"agent": "support", "input": f"{n}" + "x" * 1_000_000}
                assert (await answer(http.post("/runs?wait=30", json=body), 202))["status"] == "completed"
            received = bytearray()
            while not received:  # Only a socket that the server has let go of answers a write with a reset.
                try:
                    stalled.send(b"\r\n")
                    await asyncio.sleep(0.05)
                except ConnectionError:
                    with suppress(ConnectionError):
                        while piece := stalled.recv(2**20):
                            received += piece
                    break
            silent.setblocking(False)
            assert await loop.sock_recv(silent, 1) == b""
        events = received.partition(b"\r\n\r\n")[2].split(b"\n\n")[:-1]
        got, whole = [int(event.split()[1]) for event in events], await streamed(http)
        rest = await streamed(http, {"Last-Event-ID": str(max(got, default=0))})
        assert rest and got + [each["position"] for each in rest] == [each["position"] for each in whole]
        await answer(http.get("/me", headers={"Cookie": "x" * 60_000}))
        await answer(http.get("/me", headers={"Cookie": "x" * 66_000}), 431)


def test_it_exits_when_its_worker_dies(annalis):
    outcome = annalis(
        "serve", SUPPORT, "--port", "0", status=1, program=tampered("import annalis; annalis.Worker._sweep = None")
    )
    assert "annalis: A part of the service died" in outcome.err


async def test_a_file_that_the_app_leaves_open_is_written_at_exit(annalis):
    (annalis.folder / "app.py").write_text(f"{APP}\nnotes = open('notes', 'w')\nnotes.write('kept')")
    async with server(annalis, "app:agent") as (process, http):
        await answer(http.get("/sessions"))
        process.terminate()
        assert await asyncio.to_thread(process.wait) == 0
    assert (annalis.folder / "notes").read_text() == "kept"


def test_bad_options_are_refused(annalis):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in annalis.refusal("serve", "--port", str(taken.getsockname()[1]))
    assert "--read-only" in annalis.refusal("serve", SUPPORT, "--read-only", status=2)
    assert "ANNALIS_TOKEN" in annalis.refusal("token", "--role", "admin", status=2)
    assert not (annalis.folder / ".annalis").exists()
