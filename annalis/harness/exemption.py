"""Policies and tool middleware are about a host's tools, and not about the calls that a harness makes for itself."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from annalis.harness.definition import RESERVED
from annalis.kernel.effects.scope import Scope, current_scope
from annalis.kernel.hooks import HookContext, ToolCallRef
from annalis.kernel.middleware import AgentMiddleware, Chain
from annalis.kernel.policy import ExecutionPolicy, _call


class SparingChain(Chain):
    """Only its first middleware, the harness's own, sees them. A cache, for one, would take them for reads."""

    def __init__(self, middleware: Sequence[AgentMiddleware]) -> None:
        super().__init__(middleware)
        self._first = Chain(middleware[:1])

    async def before_tool(self, call: ToolCallRef, ctx: HookContext) -> None:
        if not _is_own(call):
            await super().before_tool(call, ctx)

    async def around_tool(self, call: ToolCallRef, run: Callable[[], Awaitable[Any]], ctx: HookContext) -> Any:
        return await Chain.around_tool(self._first if _is_own(call) else self, call, run, ctx)

    async def after_tool(self, call: ToolCallRef, output: Any, ctx: HookContext) -> Any:
        return output if _is_own(call) else await super().after_tool(call, output, ctx)


def sparing(policy: ExecutionPolicy) -> ExecutionPolicy:
    def decide(call: ToolCallRef, ctx: HookContext) -> Any:
        return policy.decide(call, ctx) if policy.decide and not _is_own(call) else "allow"

    def resolve_effect(call: ToolCallRef, ctx: HookContext) -> Any:
        return _call(policy.resolve_effect, call, ctx) if policy.resolve_effect and not _is_own(call) else None

    return replace(policy, decide=decide, resolve_effect=resolve_effect)


def is_planned(call: ToolCallRef) -> bool:
    """Whether a program asked for it, and not a model."""
    return (asked := running().run.call(call.id)) is not None and asked.key is not None


def running() -> Scope:
    return cast(Scope, current_scope.get())


def _is_own(call: ToolCallRef) -> bool:
    return call.name.startswith(RESERVED) and is_planned(call)
