"""Waking a task from any thread."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: Any) -> None:
    """Call `function` on `loop`: at once if we are on it, and never if it is closed."""
    if asyncio._get_running_loop() is loop:
        function(*args)
    else:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(function, *args)


def settle(future: asyncio.Future[None], error: BaseException | None = None) -> None:
    """Complete `future`, unless its waiter has given up."""
    if future.done():
        return
    if error is None:
        future.set_result(None)
    else:
        future.set_exception(error)


async def wait_while(busy: Callable[[], bool], seconds: float) -> None:
    """For work on other loops and threads. It gives up, quietly, after that long."""
    deadline = time.monotonic() + seconds
    while busy() and time.monotonic() < deadline:
        await asyncio.sleep(0.005)


class Signal:
    """A flag that any thread may set, and that one task waits for. Waiting clears it."""

    __slots__ = ("_is_set", "_waiter")

    def __init__(self) -> None:
        self._is_set = False
        self._waiter: asyncio.Future[None] | None = None

    def set(self, *_: object) -> None:
        self._is_set = True
        if (waiter := self._waiter) is not None:
            self._waiter = None
            call_on(waiter.get_loop(), settle, waiter)

    def clear(self) -> None:
        self._is_set = False

    async def wait(self, timeout: float | None = None) -> None:
        """Return once the flag is set, or after `timeout` seconds."""
        loop = asyncio.get_running_loop()
        self._waiter = waiter = loop.create_future()  # Before the check, so that a racing `set` finds it.
        if not self._is_set:
            timer = None if timeout is None else loop.call_later(timeout, settle, waiter)
            try:
                await waiter
            finally:
                if timer:
                    timer.cancel()
        self._waiter = None
        self._is_set = False


class LoopLock:
    """Lets the tasks of one event loop take turns. It saves work and guards nothing: other loops pass it."""

    __slots__ = ("__weakref__", "_locks")

    def __init__(self) -> None:
        self._locks: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}

    async def __aenter__(self) -> None:
        if (lock := self._locks.get(loop := asyncio.get_running_loop())) is None:
            for other in list(self._locks):
                if other.is_closed():
                    self._locks.pop(other, None)
            lock = self._locks[loop] = asyncio.Lock()
        await lock.acquire()

    async def __aexit__(self, kind: object, *_: object) -> None:
        if kind is not GeneratorExit:  # Then its task is being collected, perhaps on another loop.
            self._locks[asyncio.get_running_loop()].release()
