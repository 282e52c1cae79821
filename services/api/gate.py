"""What every request passes before anything reads it: who sent it, how often, and how much."""

import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import unquote

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from annalis.kernel.arguments import counted
from annalis.kernel.callables import resolved
from annalis.kernel.errors import InvalidInput
from annalis.services.api.principals import Principal
from annalis.services.api.problems import answer

Authenticate = Callable[[Request], Principal | Awaitable[Principal | None] | None]

OPEN_PATHS = ("/v1/health", "/v1/ready")

_BURST_SECONDS = 10
_REMEMBERED = 100_000
_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Rates and streams count for each caller and each replica. A caller may use ten seconds' requests at once."""

    body_bytes: int = 8 * 1024 * 1024
    requests_per_second: float = 500
    streams: int = 5000
    user_requests_per_second: float = 10
    """This and the next are for callers that are confined to a user."""
    user_streams: int = 20
    stall_seconds: float = 15
    """A stream whose reader takes nothing for this long is dropped."""

    def __post_init__(self) -> None:
        for name in ("body_bytes", "streams", "user_streams"):
            counted(name, getattr(self, name), 1)
        for name in ("requests_per_second", "user_requests_per_second", "stall_seconds"):
            if not (type(value := getattr(self, name)) in (int, float) and value > 0):
                raise InvalidInput(f"{name} must be a positive number, not {value!r:.80}.")


def caller_of(principal: Principal) -> tuple[str | None, ...]:
    return principal.tenant_id, principal.user_id, None if principal.user_id else principal.actor


class Gate:
    def __init__(self, app: ASGIApp, authenticate: Authenticate, limits: Limits) -> None:
        self._app, self._authenticate, self._limits = app, authenticate, limits
        self._paid_until: OrderedDict[object, float] = OrderedDict()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = "/" + scope.get("path", "").removeprefix(scope.get("root_path", "") + "/").removeprefix("/")
        if scope["type"] != "http" or not path.startswith("/v1/") or path in OPEN_PATHS:
            return await self._app(scope, receive, send)
        request, size = Request(scope), 0
        try:
            await self._admit(request)
        except HTTPException as refusal:
            return await (await answer(request, refusal))(scope, receive, send)

        async def measured() -> Message:
            nonlocal size
            self._check_size(size := size + len((message := await receive()).get("body", b"")))
            return message

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        if b"%" in (raw := scope.get("raw_path") or b""):  # So that an id may hold a slash. `PathId` decodes the rest.
            parts = (unquote(part).replace("%", "%25").replace("/", "%2F") for part in raw.decode("latin-1").split("/"))
            scope["path"] = "/".join(parts)
        return await self._app(scope, measured, marked)

    async def _admit(self, request: Request) -> None:
        principal = await resolved(self._authenticate(request))
        if not isinstance(principal, Principal) or principal.has_expired:
            detail = "Send a valid token, as `Authorization: Bearer <token>`."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        request.scope["annalis.principal"] = principal
        rate = self._limits.user_requests_per_second if principal.user_id else self._limits.requests_per_second
        caller, now = caller_of(principal), time.monotonic()
        until = max(self._paid_until.get(caller, now), now) + 1 / rate
        if (excess := until - now - max(_BURST_SECONDS, 1 / rate)) > 1e-6:
            raise HTTPException(
                429, f"The limit is {rate:g} requests a second.", {"Retry-After": str(math.ceil(excess))}
            )
        self._paid_until[caller] = until
        self._paid_until.move_to_end(caller)
        if len(self._paid_until) > _REMEMBERED:
            self._paid_until.popitem(last=False)
        if (length := request.headers.get("content-length", "")).isdecimal():
            self._check_size(int(length[:20]))

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise HTTPException(413, f"A request's body may have up to {self._limits.body_bytes:,} bytes.")
