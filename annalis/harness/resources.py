"""Opening and closing what abilities hold."""

import asyncio
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from typing import Any

from annalis.harness.definition import HarnessDefinition
from annalis.kernel.errors import AgentError, ErrorCode, InvalidInput


class Resources:
    """All are open or none is. They close in the reverse of their order."""

    def __init__(self, definition: HarnessDefinition) -> None:
        self.values: dict[str, Any] = {}
        self._name = definition.name
        self._factories = {name: make for each in definition.abilities for name, make in each.resources.items()}
        self._stack, self._lock, self._closed = AsyncExitStack(), asyncio.Lock(), False

    async def open(self) -> None:
        async with self._lock:
            if self._closed:
                raise AgentError(ErrorCode.CONFLICT, f"The harness {self._name!r} is closed.")
            if not self.values:
                async with AsyncExitStack() as stack:
                    self.values |= {name: await _enter(stack, name, make()) for name, make in self._factories.items()}
                    self._stack = stack.pop_all()

    async def close(self) -> None:
        async with self._lock:
            self._closed = True
            self.values.clear()
            await self._stack.aclose()


async def _enter(stack: AsyncExitStack, name: str, manager: object) -> Any:
    if isinstance(manager, AbstractAsyncContextManager):
        return await stack.enter_async_context(manager)
    if isinstance(manager, AbstractContextManager):
        return stack.enter_context(manager)
    raise InvalidInput(f"The resource {name!r} is a {type(manager).__name__}, and not a context manager.")
