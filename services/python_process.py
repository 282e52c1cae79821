"""Another process of this Python, which ends with the block that started it."""

import asyncio
import os
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def python_process(
    *arguments: str, variables: Mapping[str, str] = {}, quiet: bool = False
) -> AsyncIterator[Process]:
    """In a group of its own, so that Ctrl-C reaches only us. Its output is piped or, with its errors, dropped."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", *arguments),
        stdin=DEVNULL,
        stdout=DEVNULL if quiet else PIPE,
        stderr=DEVNULL if quiet else None,
        env={**os.environ, **variables},
        process_group=0,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
