"""Times a chain and a fan-out of function steps, beside LangGraph with its SQLite saver.

Usage: python ops/bench_workflows.py [PYTHON_WITH_LANGGRAPH] [STEPS]. The two take turns, each in a process of its own.
"""

import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import pairwise
from operator import or_
from typing import Annotated, Any, TypedDict

ROUNDS, RUNS = 3, 15

Run = Callable[[str], Awaitable[dict[str, int]]]


@asynccontextmanager
async def annalis(path: str, shape: str, names: list[str]) -> AsyncIterator[Run]:
    from annalis import FunctionStep, ParallelStep, Runtime, Workflow

    def step(name: str) -> FunctionStep:
        async def run(state: dict[str, Any]) -> dict[str, int]:
            return {name: 1}

        return FunctionStep(name, run)

    async with Runtime(f"sqlite:///{path}") as runtime:
        steps = list(map(step, names))
        flow = Workflow(
            "bench",
            steps if shape == "chain" else [ParallelStep("all", steps, concurrency=len(steps))],
            runtime=runtime,
        )

        async def run(session_id: str) -> dict[str, int]:
            return (await flow.run(session_id=session_id)).state

        yield run


@asynccontextmanager
async def langgraph(path: str, shape: str, names: list[str], durability: str) -> AsyncIterator[Run]:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import START, StateGraph

    class State(TypedDict):
        values: Annotated[dict[str, int], or_]

    def node(name: str) -> Callable[[State], Awaitable[State]]:
        async def run(state: State) -> State:
            return {"values": {name: 1}}

        return run

    builder = StateGraph(State)
    for name in names:
        builder.add_node(name, node(name))
    for edge in pairwise([START, *names]) if shape == "chain" else ((START, name) for name in names):
        builder.add_edge(*edge)
    async with AsyncSqliteSaver.from_conn_string(path) as saver:
        graph = builder.compile(checkpointer=saver)

        async def run(thread_id: str) -> dict[str, int]:
            config = {"configurable": {"thread_id": thread_id}, "recursion_limit": 2 * len(names)}
            return (await graph.ainvoke({"values": {}}, config, durability=durability))["values"]

        yield run


async def sample(runtime: str, shape: str, steps: int) -> list[float]:
    names, times = [f"s{number}" for number in range(steps)], []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        given = (f"{folder}/bench.db", shape, names)
        async with annalis(*given) if runtime == "annalis" else langgraph(*given, runtime.split()[1]) as run:
            for number in range(RUNS + 1):
                start = time.perf_counter()
                state = await run(f"run{number}")
                times.append(time.perf_counter() - start)
                assert all(state[name] == 1 for name in names)
    return times[1:]


def main(peer: str | None = None, steps: str = "100") -> None:
    pythons = {"annalis": sys.executable} | ({"langgraph sync": peer, "langgraph async": peer} if peer else {})
    for shape in ("chain", "fan-out"):
        times: dict[str, list[float]] = {runtime: [] for runtime in pythons}
        for runtime, python in [*pythons.items()] * ROUNDS:
            times[runtime] += json.loads(subprocess.check_output([python, __file__, "--sample", runtime, shape, steps]))
        for runtime, taken in times.items():
            median = statistics.median(taken)
            print(
                f"{shape:8} {runtime:16} {median * 1000:7.1f} ms  {median / statistics.median(times['annalis']):.1f}x"
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--sample"]:
        print(json.dumps(asyncio.run(sample(sys.argv[2], sys.argv[3], int(sys.argv[4])))))
    else:
        main(*sys.argv[1:])
