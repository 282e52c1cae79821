"""A model server on loopback that plays scripted replies, and refuses requests that break its API's rules."""

import json
import os
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal

import pytest


@dataclass
class Reply:
    pieces: Sequence[bytes]
    """Each is sent as one HTTP chunk, so the client reads them apart."""
    status: int = 200
    content_type: str = "text/event-stream"
    headers: Mapping[str, str] = field(default_factory=dict)
    then: Literal["end", "drop", "hang"] = "end"

    @classmethod
    def json(cls, body: Any, status: int = 200, **options: Any) -> "Reply":
        return cls([json.dumps(body).encode()], status, "application/json", **options)

    @classmethod
    def events(cls, *events: Any, **options: Any) -> "Reply":
        """A string is sent as it is, anything else as JSON."""
        texts = [event if isinstance(event, str) else json.dumps(event) for event in events]
        return cls([f"data: {text}\n\n".encode() for text in texts], **options)


@dataclass
class Request:
    path: str
    headers: dict[str, str]
    content: bytes
    client_port: int

    @property
    def body(self) -> Any:
        return json.loads(self.content)


class ModelServer(ThreadingHTTPServer):
    def __init__(self, check: Callable[[Request], None]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.check = check
        self.replies: deque[Reply] = deque()
        self.requests: list[Request] = []
        self.violations: list[Exception] = []
        self.disconnected = threading.Semaphore(0)
        """Released as each connection ends."""

    def will(self, *replies: Reply) -> None:
        self.replies += replies

    def answer(self, request: Request) -> Reply:
        self.requests.append(request)
        try:
            self.check(request)
            return self.replies.popleft()
        except Exception as violation:
            self.violations.append(violation)
            return Reply.json({"error": {"message": repr(violation)}}, 400)


@contextmanager
def serving(check: Callable[[Request], None]) -> Iterator[ModelServer]:
    """A request that fails `check`, or has no reply waiting, fails the test."""
    with ModelServer(check) as server, pytest.MonkeyPatch.context() as patch:
        patch.delenv("SSL_CERT_FILE", raising=False)  # It speaks no TLS, and each client would parse every authority.
        patch.setenv("SSL_CERT_DIR", os.devnull)
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
    if server.violations:
        raise server.violations[0]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: ModelServer
    connection: socket.socket

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()
        self.server.disconnected.release()

    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        content = self.rfile.read(int(headers["content-length"]))
        reply = self.server.answer(Request(self.path, headers, content, self.client_address[1]))
        self.send_response_only(reply.status)
        for header in {"content-type": reply.content_type, "transfer-encoding": "chunked", **reply.headers}.items():
            self.send_header(*header)
        self.end_headers()
        for piece in [*reply.pieces, b""] if reply.then == "end" else reply.pieces:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        if reply.then == "hang":
            self.connection.recv(1)
        self.close_connection = reply.then != "end"
