"""What only the server can do about a connection: bound its headers, and cut it off when its peer stalls."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from annalis.services.api.gate import Limits
from annalis.services.api.problems import MEDIA_TYPE, Problem

HEADER_BYTES = 64 * 1024

_REFUSAL = b"HTTP/1.1 431 \r\ncontent-type: %b\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"


def guarded(limits: Limits) -> type[HttpToolsProtocol]:
    """For uvicorn's `http=`."""
    return type("Connection", (_Connection,), {"_seconds": limits.stall_seconds})


class _Connection(HttpToolsProtocol):
    """uvicorn's own buffers any amount of headers, and closes a socket only once its peer has read everything."""

    _seconds: float
    _head_bytes: int | None = 0
    """Of the request that is arriving. `None` within its body."""
    _head_timer: asyncio.TimerHandle | None = None
    _stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._head_timer, self._stall_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest and not self.transport.is_closing():
            if self._head_bytes is None:
                return super().data_received(rest)
            if not (room := HEADER_BYTES - self._head_bytes):
                return self._refuse()
            part, rest = rest[:room], rest[room:]
            self._head_bytes += len(part)
            super().data_received(part)
            if self._head_bytes and (self.cycle is None or self.cycle.response_complete):
                self._expect_head()
        return None

    def on_headers_complete(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_bytes = self._head_timer = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_progress(None)

    def resume_writing(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        super().resume_writing()

    def _expect_head(self) -> None:
        self._head_timer = self._head_timer or self.loop.call_later(self._seconds, self.transport.abort)

    def _check_progress(self, before: int | None) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == before:
            self.transport.abort()
        else:
            self._stall_timer = self.loop.call_later(self._seconds, self._check_progress, unsent)

    def _refuse(self) -> None:
        detail = f"A request's address and headers may have up to {HEADER_BYTES:,} bytes."
        title, code = "Request Header Fields Too Large", "REQUEST_HEADER_FIELDS_TOO_LARGE"
        body = Problem(title=title, status=431, detail=detail, code=code).model_dump_json().encode()
        self.transport.write(_REFUSAL % (MEDIA_TYPE.encode(), len(body), body))
        self.transport.close()
