"""How fast pruned sessions leave the JetStream stream: `python -m ops.bench_bus_erasure [SESSIONS]`."""

import asyncio
import sys
import time
from tempfile import TemporaryDirectory

from annalis import Runtime
from ops.nats_server import running

_EVENTS = 5


async def measure(store: str, nats: str, sessions: int) -> None:
    async with Runtime(store, nats) as runtime:
        for _ in range(_EVENTS):
            notes = (runtime.emit("note.taken", {"text": "x" * 200}, session_id=f"s{n}") for n in range(sessions))
            await asyncio.gather(*notes)
    async with Runtime(store, "") as runtime:
        pruned = await runtime.sessions.prune(0.001)
    async with Runtime(store, nats) as runtime:
        began = time.perf_counter()
        await runtime.drain()
        seconds = time.perf_counter() - began
    print(f"{pruned.events:,} messages of {sessions:,} sessions: {seconds:.2f} s, {pruned.events / seconds:,.0f}/s")


if __name__ == "__main__":
    with running() as server, TemporaryDirectory() as folder:
        asyncio.run(measure(f"sqlite:///{folder}/events.db", server.url, int(sys.argv[1]) if sys.argv[1:] else 2000))
