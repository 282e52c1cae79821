"""Answering requests. The tenant comes from the subject alone, since that is what NATS permissions can limit."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from nats.aio.msg import Msg

from annalis.bus.address import INBOX, tenant_of
from annalis.bus.line import FAILED, PART, Line
from annalis.bus.requests import Failure, Problem
from annalis.kernel.errors import AgentError, ErrorCode, InvalidInput
from annalis.kernel.ids import ALL_TENANTS, Tenants
from annalis.kernel.tracing import following

_AT_ONCE = 32
_PARTING_SECONDS = 1

logger = logging.getLogger("annalis")


class Asked(NamedTuple):
    tenants: Tenants
    scope: str
    """The tokens of the subject behind the operation's name."""
    body: bytes

    @property
    def tenant_id(self) -> str:
        if self.tenants is ALL_TENANTS:
            raise InvalidInput("This request is for one tenant. Name it in the subject.")
        return self.tenants


Operation = Callable[[Asked], Awaitable[bytes]]


class Responder:
    """All responders of an operation are one queue group, so each request reaches one of them."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = False

    async def serve(self, operations: Mapping[str, Operation]) -> None:
        """Each key is the subject behind the tenant. One that ends in `.>` takes a scope."""
        for name, operation in operations.items():
            subject = self._line.address.request_subject("*", name)
            take = partial(
                self._take, operation, subject.partition(".*.")[0].count(".") + 1, subject.removesuffix(".>")
            )
            await self._line.subscribe(subject, take, "annalis")

    async def close(self) -> None:
        """Requests that are under way get a moment. The others go unanswered, and are safe to repeat."""
        self._closing = True
        try:
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_PARTING_SECONDS)
                await asyncio.sleep(0)  # The client writes in a task of its own.
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _take(self, operation: Operation, tenant_at: int, stem: str, message: Msg) -> None:
        # The server lets a requester name any reply subject, and we would publish there with our permissions.
        if not message.reply.startswith(INBOX):
            return
        await self._slots.acquire()
        if not self._closing:
            tokens = message.subject.split(".")
            scope = ".".join(tokens[stem.count(".") + 1 :])
            self._tasks.add(task := asyncio.create_task(self._answer(operation, tokens[tenant_at], scope, message)))
            task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._slots.release()

    async def _answer(self, operation: Operation, tenant: str, scope: str, message: Msg) -> None:
        headers: dict[str, str] = {}
        try:
            with following((message.headers or {}).get("traceparent")):
                body = await operation(Asked(tenant_of(tenant), scope, message.data))
        except Exception as error:
            problem = _problem(error, message.subject)
            body, headers = Failure(error=problem).model_dump_json().encode(), {FAILED: problem.code}
        room = self._line.room
        starts = range(0, len(body) or 1, room)
        with suppress(AgentError):  # The connection has ended, and the requester will ask again.
            for number, start in enumerate(starts, 1):
                part = {PART: f"{number}/{len(starts)}"} if len(starts) > 1 else {}
                await self._line.publish(message.reply, body[start : start + room], headers=headers | part or None)


def _problem(error: Exception, subject: str) -> Problem:
    """What is wrong with the store or with us is for the operator's log. It may name paths, hosts and other tenants."""
    known = error if isinstance(error, AgentError) else AgentError(ErrorCode.BUS_UNAVAILABLE, "")
    if known is error and not known.code.startswith("STORE_"):
        message = known.message.encode(errors="replace").decode()
    else:
        logger.error("Could not answer %s: %s", subject, error, exc_info=known is not error)
        message = "The request could not be answered. The log of the process that took it says why."
    return Problem(code=known.code, message=message, retryable=known.retryable)
