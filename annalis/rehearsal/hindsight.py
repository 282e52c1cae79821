"""Hooks that are shown their own work: the log holds replies, results and input only as they left them.

What they return is dropped, so that nothing is changed twice. If one raises, that may come of what it was shown. It is
then called once more, with a value that cannot be read. The same error again is a fault of its own, and is let out.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import wraps
from types import ModuleType
from typing import Any, NoReturn

from annalis.kernel.callables import resolved
from annalis.kernel.errors import AgentError
from annalis.kernel.hooks import HookContext, ModelRequest, ToolCallRef
from annalis.kernel.models import ModelCompletion

Hook = Callable[..., Any]

_SAME_IN_ANY_RUN = (ModelCompletion, ModelRequest, ToolCallRef, HookContext, ModuleType)


class _Read(BaseException):
    pass


def _read(*_: Any, **__: Any) -> NoReturn:
    raise _Read


_UNREADABLE: Any = type(
    "Unreadable", (), dict.fromkeys(["__getattribute__", "__repr__", "__bool__", "__eq__", "__hash__"], _read)
)()


@dataclass(frozen=True)
class Hindsight:
    middleware: str
    note: Callable[[str], None]

    def of(self, member: str, hook: Hook | None) -> Hook | None:
        if hook is None:
            return None
        if member.startswith("redact"):
            return self._redactor(member, hook)
        return self._after(member, hook) if member.startswith("after") else self._around(member, hook)

    def _around(self, member: str, hook: Hook) -> Hook:
        async def call(subject: object, inner: Callable[..., Awaitable[Any]], ctx: HookContext) -> Any:
            given = []

            @wraps(inner)
            async def keeping(*args: object) -> Any:
                given.append(await inner(*args))
                return given[-1]

            @wraps(inner)
            async def sealed(*_: object) -> Any:
                return _UNREADABLE

            try:
                made = await resolved(hook(subject, keeping, ctx))
            except Exception as error:
                if not given:
                    raise
                with self._judging(member, error):
                    await resolved(hook(subject, sealed, _idle(ctx)))
                return given[-1]
            return given[-1] if given and (member == "around_tool" or isinstance(made, ModelCompletion)) else made

        return call

    def _after(self, member: str, hook: Hook) -> Hook:
        """It may still ask a model, and send a reply back or refuse it."""
        of_a_reply = member == "after_model"

        async def call(first: object, second: object, ctx: HookContext) -> Any:
            try:
                made = await resolved(hook(first, second, ctx))
            except Exception as error:
                if of_a_reply and isinstance(error, AgentError):
                    raise
                with self._judging(member, error):
                    await resolved(hook(*((_UNREADABLE, second) if of_a_reply else (first, _UNREADABLE)), _idle(ctx)))
                return None
            return made if of_a_reply and not isinstance(made, ModelCompletion) else None  # The chain refuses that.

        return call

    def _redactor(self, member: str, redact: Hook) -> Hook:
        def call(text: str) -> Any:
            try:
                made = redact(text)
            except Exception as error:
                with self._judging(member, error):
                    redact(_UNREADABLE)
                return text
            return text if isinstance(made, str) else made

        return call

    @contextmanager
    def _judging(self, member: str, error: Exception) -> Iterator[None]:
        """Raise `error` if it is the hook's own fault. The block is the second call."""
        lacking = isinstance(error, AttributeError) and isinstance(error.obj, _SAME_IN_ANY_RUN)
        is_own = lacking or type(error) is NameError or isinstance(error, ImportError)
        with suppress(_Read):
            try:
                yield
            except Exception as again:
                is_own |= type(again) is type(error) and str(again) == str(error)
        if is_own:
            raise error
        self.note(
            f"The {member} hook of {self.middleware!r} raises {type(error).__name__}, "
            "which may come of being given a value that was already changed"
        )


def _idle(ctx: HookContext) -> HookContext:
    return replace(ctx, ask_model=_read, revise=_read, invocation_state=copy(ctx.invocation_state))
