"""A response of server-sent events, which drops a reader that has stalled."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from fastapi import HTTPException, Response
from starlette.types import Receive, Scope, Send

from annalis import AgentError
from annalis.services.api.access import Access
from annalis.services.api.gate import caller_of
from annalis.services.api.problems import Problem

_KEEP_ALIVE = b":\n\n"
_PIECE_BYTES = 64 * 1024


class EventStream(Response):
    """Each of `chunks` is whole events. An empty one only keeps the connection alive."""

    media_type = "text/event-stream"

    def __init__(self, access: Access, chunks: AsyncGenerator[bytes, None], headers: Mapping[str, str] = {}) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({"X-Accel-Buffering": "no", **headers})
        self._chunks, self._service, self._caller = chunks, access.service, caller_of(access.principal)
        self._principal = access.principal
        self._blocked_since: float | None = None
        most = self._service.limits.user_streams if access.principal.user_id else self._service.limits.streams
        if self._service.streams[self._caller] >= most:
            raise HTTPException(429, f"The limit is {most:,} open streams.", {"Retry-After": "1"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        streams = self._service.streams
        streams[self._caller] += 1
        tasks = list(map(asyncio.create_task, (self._write(send), hang_up(), self._stall())))
        try:
            await next(asyncio.as_completed(tasks))
        except OSError:  # The reader has left. It goes on from the last id that it got whole.
            pass
        finally:
            streams[self._caller] -= 1
            if not streams[self._caller]:
                del streams[self._caller]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _stall(self) -> None:
        """Return once a write has waited too long. A timeout around each would cost as much as the write."""
        loop, limit, waited = asyncio.get_running_loop(), self._service.limits.stall_seconds, 0.0
        while waited < limit:
            await asyncio.sleep(limit - waited)
            waited = 0 if self._blocked_since is None else loop.time() - self._blocked_since

    async def _write(self, send: Send) -> None:
        loop = asyncio.get_running_loop()

        async def write(chunk: bytes, more: bool = True) -> None:
            for start in range(0, len(chunk) or 1, _PIECE_BYTES):  # So that a large event is not taken for a stall.
                self._blocked_since = loop.time()
                await send(
                    {"type": "http.response.body", "body": chunk[start : start + _PIECE_BYTES], "more_body": more}
                )
            self._blocked_since = None

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        written = loop.time()
        try:
            async with aclosing(self._chunks):
                async for chunk in self._chunks:
                    if self._principal.has_expired:
                        raise HTTPException(401, "The token has expired. Go on from the last id with a new one.")
                    if chunk or loop.time() - written > 5:
                        await write(chunk or _KEEP_ALIVE)
                        written = loop.time()
        except (AgentError, HTTPException) as error:
            await write(b"event: problem\ndata: %b\n\n" % Problem.of(error).model_dump_json(ensure_ascii=True).encode())
        await write(b"", more=False)
