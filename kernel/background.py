"""A thread with its own event loop, for work that must go on whatever the callers' loops are doing."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakSet

_T = TypeVar("_T")

BRIEF_LOOPS: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
"""Those that end with one blocking call."""


class Background:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        # A daemon, so that a script can end. Exit handlers run while daemons still do, and close it properly.
        self._thread = threading.Thread(target=self._serve, name="annalis", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        """Raises `RuntimeError` once the thread has stopped."""
        try:
            return asyncio.run_coroutine_threadsafe(work, self.loop)
        except RuntimeError:
            work.close()
            raise

    def stop_soon(self) -> None:
        """From its own thread: stop once the current task has ended, and its result has been handed over."""
        if task := asyncio.current_task():
            task.add_done_callback(lambda _: self.loop.call_soon(self.loop.stop))

    def stop(self) -> None:
        """From another thread: cancel what is left, and wait for that."""
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:  # It cancels what is left, and closes the loop.
            runner.get_loop().run_forever()


def run_blocking(work: Coroutine[Any, Any, _T]) -> _T:
    """Run `work` to its end: on this thread, unless a loop already runs on it, as in a notebook."""
    if asyncio._get_running_loop() is None:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            BRIEF_LOOPS.add(runner.get_loop())
            return runner.run(work)
    background = Background()
    BRIEF_LOOPS.add(background.loop)
    try:
        return background.submit(work).result()
    finally:
        background.stop()
