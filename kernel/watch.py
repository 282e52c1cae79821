"""Hearing of new events: at once from this process, and through the store from others. It only ever cuts latency."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from annalis.kernel.errors import AgentError
from annalis.kernel.signals import Signal
from annalis.kernel.stores.port import POLL_SECONDS, Store

Listener = Callable[[int | None], None]
"""Takes the stream's last `seq`, or `None` for "look for yourself". It is called from any thread."""

ANY_STREAM = "*"
_IDLE_POLLS = 50

logger = logging.getLogger("annalis")


class Watch:
    def __init__(self, store: Store, on_local_commit: Callable[[], None]) -> None:
        self.closed = False
        self._store = store
        self._on_local_commit = on_local_commit
        self._listeners: dict[str, tuple[Listener, ...]] = {}
        self._lock = threading.Lock()
        self._wanted = Signal()

    @contextmanager
    def listening(self, stream: str, listener: Listener) -> Iterator[None]:
        """Listen first and read second, and nothing is missed."""
        with self._lock:
            self._listeners[stream] = (*self._listeners.get(stream, ()), listener)
        self._wanted.set()
        try:
            yield
        finally:
            with self._lock:
                self._listeners[stream] = tuple(other for other in self._listeners[stream] if other is not listener)
                if not self._listeners[stream]:
                    del self._listeners[stream]

    def announce(self, stream: str, seq: int, source: object = None) -> None:
        self._on_local_commit()
        for listener in self._listeners.get(stream, ()) + self._listeners.get(ANY_STREAM, ()):
            if listener is not source:
                listener(seq)

    def announce_all(self) -> None:
        self._on_local_commit()
        self._tell(dict.fromkeys(self._listeners.copy()))

    def close(self) -> None:
        """Wake every listener, to find that it is closed."""
        self.closed = True
        self._tell(dict.fromkeys(self._listeners.copy()))

    async def poll(self) -> None:
        """Run for ever. While nobody listens, it sleeps."""
        while True:
            await self._wanted.wait()
            try:
                await self._poll_until_idle()
            except AgentError as error:
                logger.warning("Cannot watch the store: %s", error)
                await asyncio.sleep(1)
                self._wanted.set()

    async def _poll_until_idle(self) -> None:
        await asyncio.sleep(POLL_SECONDS)
        position, idle = await self._store.last_position(), 0
        self._tell(dict.fromkeys(self._listeners.copy()))
        while idle < _IDLE_POLLS:
            await self._store.wait_for_news()
            idle = 0 if self._listeners else idle + 1
            if moved := await self._store.moved_streams(position):
                position = max(last for _, _, last in moved)
                self._tell({stream: seq for stream, seq, _ in moved} | {ANY_STREAM: None})

    def _tell(self, heads: dict[str, int | None]) -> None:
        for stream, seq in heads.items():
            for listener in self._listeners.get(stream, ()):
                listener(seq)
