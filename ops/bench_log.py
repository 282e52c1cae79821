"""Times reading, verifying, exporting and rebuilding a log, beside a bare loop that reads, hashes and parses each row.

Usage: python ops/bench_log.py [EVENTS] [STORE_FILE]. A store file that exists is used as it is.
"""

import asyncio
import hashlib
import json
import random
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path
from statistics import mean, median

from annalis import Agent, CompleteOptions, ModelCompletion, Runtime, TokenUsage, ToolCallRequest, tool, verify_export

EVENTS_PER_TURN, TURNS_PER_SESSION = 15, 10
dice = random.Random(1)


def text(length: int) -> str:
    return dice.randbytes(length // 2).hex()


class Model:
    id = "scripted:bench"

    async def complete(self, options: CompleteOptions) -> ModelCompletion:
        usage = TokenUsage(input_tokens=dice.randrange(5000), output_tokens=dice.randrange(500))
        if options.messages[-1].role == "tool":
            return ModelCompletion(text=text(400), usage=usage)
        return ModelCompletion(tool_calls=[ToolCallRequest(name="search", args={"query": text(20)})], usage=usage)


@tool
async def search(query: str) -> str:
    return text(500)


async def fill(url: str, events: int) -> None:
    sessions = iter(range(max(events // EVENTS_PER_TURN // TURNS_PER_SESSION, 1)))

    async def converse(agent: Agent) -> None:
        for session in sessions:
            for _ in range(TURNS_PER_SESSION):
                await agent.run(text(200), session_id=f"s{session}")

    async with Runtime(url) as runtime:
        await asyncio.gather(*(converse(Agent(model=Model(), tools=[search], runtime=runtime)) for _ in range(50)))


async def bare_loop(path: Path) -> None:
    with closing(sqlite3.connect(path)) as connection:
        for *_, state in connection.execute("SELECT rowid, * FROM stored_events ORDER BY rowid"):
            hashlib.sha256(state).digest()
            json.loads(state)


async def read_all(runtime: Runtime) -> None:
    async for _ in runtime.events():
        pass


async def export(runtime: Runtime, path: Path) -> None:
    with path.open("wb") as file:
        await runtime.export(file)


async def command(path: Path, *arguments: str) -> None:
    line = [sys.executable, "-m", "annalis.services.cli", *arguments, "--store", f"sqlite:///{path}"]
    await asyncio.to_thread(subprocess.run, line, stdout=subprocess.DEVNULL, check=True)


async def import_and_prune(file: Path, events: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(f"sqlite:///{folder}/events.db") as runtime:
            importing = await seconds_of(lambda: runtime.import_file(file))
            sessions = len(await runtime.sessions.list())  # This builds the list, which pruning then need not.
            pruning = await seconds_of(lambda: runtime.sessions.prune(1e-6))
    print(f"import     {events / importing:9,.0f} events/s")
    print(f"prune      {events / pruning:9,.0f} events/s, {sessions:,} sessions")


async def seconds_of(job: Callable[[], Awaitable[object]]) -> float:
    start = time.perf_counter()
    await job()
    return time.perf_counter() - start


async def measure(path: Path, file: Path) -> int:
    """Each job is compared with the bare loops just before and after it, since a shared machine's speed drifts."""
    async with Runtime(f"sqlite:///{path}") as runtime:
        events = (await runtime.verify()).events
        jobs: dict[str, Callable[[], Awaitable[object]]] = {
            "verify": runtime.verify,
            "export": lambda: export(runtime, file),
            "offline": lambda: verify_export(file),
            "events": lambda: read_all(runtime),
            "rebuild": runtime.rebuild,
            "by command": lambda: command(path, "rebuild"),
        }
        bare = [await seconds_of(lambda: bare_loop(path))]
        samples: dict[str, list[tuple[float, float]]] = {name: [] for name in jobs}
        for name, job in [*jobs.items()] * 3:
            seconds = await seconds_of(job)
            bare.append(await seconds_of(lambda: bare_loop(path)))
            samples[name].append((seconds, mean(bare[-2:]) / seconds))
    peak, child = (resource.getrusage(who).ru_maxrss / 1024 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"The larger of the command's two processes took {child:.0f} MB.")
    print(f"{events:,} events, {path.stat().st_size / 1e6:.0f} MB on disk, {peak:.0f} MB peak memory; medians of 3")
    print(f"bare loop  {events / median(bare):9,.0f} events/s")
    for name, its in samples.items():
        times, shares = zip(*its, strict=True)
        spread = f"{min(shares):.2f} to {max(shares):.2f}"
        print(f"{name:10} {events / median(times):9,.0f} events/s  {median(shares):.2f} of the bare loop ({spread})")
    return events


def main(events: str = "200000", file: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if not (path := Path(file or f"{folder}/events.db")).exists():
            asyncio.run(fill(f"sqlite:///{path}", int(events)))
        count = asyncio.run(measure(path, exported := Path(folder, "log.jsonl")))
        asyncio.run(import_and_prune(exported, count))


if __name__ == "__main__":
    main(*sys.argv[1:])
