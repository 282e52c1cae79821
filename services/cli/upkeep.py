"""The commands that look after the log and its copies."""

import asyncio
import logging
import signal
import sys
from asyncio.subprocess import DEVNULL
from contextlib import suppress

from annalis import AgentError, CostOptions, ErrorCode, InvalidInput, Runtime
from annalis.kernel.arguments import OnProgress
from annalis.projections.snapshots import Snapshots
from annalis.services.cli.output import Json, complain, note, progress_bar, report
from annalis.services.cli.serving import OwnProjections, projecting
from annalis.services.cli.target import DEFAULT, Target
from annalis.services.python_process import python_process

_CHECK_SECONDS = 1
_WORTH_A_PROCESS = 100_000
"""Events."""


async def rebuild(
    projection: str | None = None, /, *, app: OwnProjections = None, json: Json = False, target: Target = DEFAULT
) -> None:
    """Build one projection, or all, again from the log alone. It always covers every tenant."""
    await target.require_store()
    async with projecting(app, target) as runtime:
        with progress_bar("Rebuilding") as on_progress:
            if projection is None and await (await runtime._parts()).store.last_position() > _WORTH_A_PROCESS:
                names = await _rebuild_side_by_side(runtime, target, on_progress)
            else:
                names = await runtime.rebuild(projection, on_progress=on_progress)
    report({"rebuilt": names}, f"Rebuilt for every tenant: {', '.join(names)}.", json)


async def _rebuild_side_by_side(runtime: Runtime, target: Target, on_progress: OnProgress | None) -> list[str]:
    """Snapshots are about half of the work, and go to a second process."""
    target.export()  # Again, since importing an app may have changed the environment.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sys.exit, 128 + signal.SIGTERM)  # To end both.
    names = list((await runtime._parts()).projector.projections)
    command = ("-m", "annalis.services.cli", "rebuild", Snapshots.name)
    async with python_process(command, {}, stdout=DEVNULL, stderr=DEVNULL) as second:
        await runtime.rebuild([name for name in names if name != Snapshots.name], on_progress=on_progress)
        if await second.wait():  # Go on from where it stopped, or meet its error.
            await runtime.rebuild(Snapshots.name, on_progress=on_progress)
    return names


async def relay(
    *, once: bool = False, commands: bool = False, catalog: str | None = None, target: Target = DEFAULT
) -> None:
    """Copy the log to NATS JetStream and answer its consumers, until SIGINT or SIGTERM.

    Parameters
    ----------
    once
        Publish what the stream lacks, and exit.
    commands
        Also take commands over NATS: submit, approve, deny, cancel, append and usage. Limit them by NATS permissions.
    catalog
        A file of your own prices, for usage that is reported by command.
    """
    if target.tenant is not None:
        raise InvalidInput("The stream is a copy of the whole log, so relay cannot keep to one --tenant.")
    if (commands and once) or (catalog and not commands):
        raise InvalidInput("--catalog needs --commands, and --commands cannot go with --once.")
    cost = CostOptions(catalog=catalog)
    logging.getLogger("annalis").setLevel(logging.ERROR)  # Its warnings would repeat what `drain` raises.
    if once:
        async with target.writing() as runtime:
            await runtime.drain()
        return
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with target.runtime() as runtime:
        tasks = [asyncio.create_task(_watch(runtime, stop))]
        if commands:
            from annalis.remote import serve_commands

            tasks.append(asyncio.create_task(serve_commands(runtime, cost=cost)))
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def _watch(runtime: Runtime, stop: asyncio.Event) -> None:
    """The runtime relays by itself. Say when that starts and stops working, and raise if waiting cannot help."""
    working = None
    while not stop.is_set():
        try:
            await runtime.drain(erasing_seconds=_CHECK_SECONDS)
            if not working:
                note("The stream is up to date. Relaying.")
            working = True
        except AgentError as error:
            if error.code != ErrorCode.BUS_UNAVAILABLE:
                raise
            if working is not False:
                complain(f"{error.message} Trying again until it works.")
            working = False
        with suppress(TimeoutError):
            async with asyncio.timeout(_CHECK_SECONDS):
                await stop.wait()
