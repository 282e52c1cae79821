"""Another process of this Python, which ends with the block that started it."""

import asyncio
import os
import sys
from asyncio.subprocess import DEVNULL, Process
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any


@asynccontextmanager
async def python_process(
    arguments: Sequence[str], variables: Mapping[str, str], **options: Any
) -> AsyncIterator[Process]:
    """`options` are those of `subprocess.Popen`."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", *arguments, stdin=DEVNULL, env={**os.environ, **variables}, **options
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()
