"""The commands that run until they are stopped."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter

from annalis import Runtime, Worker
from annalis.services.cli.apps import UserApp, imported
from annalis.services.cli.output import note
from annalis.services.cli.running import AppSpec
from annalis.services.cli.target import DEFAULT, Target

OwnProjections = Annotated[str | None, Parameter(help="module:attribute or file.py:attribute: your projections.")]


def worker(
    app: AppSpec,
    /,
    *,
    concurrency: Annotated[int, Parameter(help="The most runs at once. Default: 100.")] = 100,
    grace: Annotated[float, Parameter(help="Seconds that calls get to end after SIGTERM. Default: 30.")] = 30,
    target: Target = DEFAULT,
) -> None:
    """Execute the runs that are submitted to APP's agents, for every tenant."""
    target.refuse_tenant("worker")
    agents = UserApp.load(app, target).served()
    serving = Worker(agents, concurrency=concurrency, grace_seconds=grace)

    async def serve() -> None:
        on_stop(serving.stop)
        async with agents.runtime:
            note(f"Working for {', '.join(agents) or 'no agent yet'}.")
            await serving.run()

    asyncio.run(serve())


def projector(app: OwnProjections = None, /, *, target: Target = DEFAULT) -> None:
    """Keep the built-in projections, and yours, up with the log."""
    target.refuse_tenant("projector")
    runtime = projecting(app, target)

    async def serve() -> None:
        async with runtime:
            following = asyncio.create_task(runtime.projections.follow())
            on_stop(following.cancel)
            note("Projecting.")
            with suppress(asyncio.CancelledError):
                await following

    asyncio.run(serve())


def projecting(app: str | None, target: Target) -> Runtime:
    target.export()
    return Runtime(target.store, "", projections=imported(app) if app else ())


def on_stop(stop: Callable[[], object]) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
