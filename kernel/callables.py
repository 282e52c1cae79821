"""Calling users' functions, which may be sync or async."""

import asyncio
import contextvars
import inspect
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Not the loop's own pool: that has a handful of threads, and `asyncio.run` waits for abandoned calls in it."""
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="annalis-tool")


def arity(function: Callable[..., Any]) -> int:
    """How many of a subject and a context it is given. It gets the context only if it requires a second argument."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A builtin, such as `dict`.
        return 1
    return 2 if sum(each.default is each.empty for each in parameters) > 1 else min(len(parameters), 1)


async def resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def call_function(
    function: Callable[..., Any], *args: Any, on_abandon: Callable[[Future[Any]], None] | None = None
) -> Any:
    """Await an async function, or run a sync one in a thread.

    A thread cannot be stopped. If the caller is cancelled, it runs on, and `on_abandon` gets its future.
    """
    if inspect.iscoroutinefunction(function):
        return await function(*args)
    future = _threads(os.getpid()).submit(contextvars.copy_context().run, _guarded, function, args)
    try:
        result = await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if on_abandon and not future.cancel():
            on_abandon(future)
        raise
    return await resolved(result)


def _guarded(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        return function(*args)
    except StopIteration as error:  # A future refuses to carry it, and its waiter would hang.
        raise RuntimeError("the function raised StopIteration") from error
