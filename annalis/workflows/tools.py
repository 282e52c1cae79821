"""The tool through which each step does its work, so that it meets the same rules as a model's call."""

import inspect
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel, ConfigDict

from annalis.children import Errand, child_tool, running_call, signals_for
from annalis.kernel.core.state import Call
from annalis.kernel.errors import CallWaiting, ToolRejection
from annalis.kernel.events import PauseReason, ToolWaiting
from annalis.kernel.tools import Tool, ToolContext
from annalis.kernel.values import copied
from annalis.workflows.steps import (
    AgentStep,
    ConditionStep,
    FunctionStep,
    RepeatStep,
    SignalStep,
    SleepStep,
    State,
    Step,
)


class _Anything(BaseModel):
    model_config = ConfigDict(extra="allow")


def tool_of(step: Step) -> Tool | None:
    match step:
        case AgentStep():
            step.agent._is_part = True
            return child_tool(step.name, "", lambda args: Errand(step.agent, args.input))
        case FunctionStep():
            rules = (step.effect, step.idempotent, step.requires_approval or None, step.timeout)
            return Tool(step.name, "", _Anything, _on_state(step.run), None, *rules)
        case ConditionStep() | RepeatStep():
            return Tool(
                step.name, "", _Anything, _on_state(step.condition, bool), effect="read", requires_approval=False
            )
        case SleepStep() | SignalStep():
            wait = _sleep if isinstance(step, SleepStep) else _await_signal
            return Tool(step.name, "", _Anything, wait, effect="read", requires_approval=False, kind="wait")
    return None


def _on_state(
    function: Callable[..., Any], convert: Callable[[Any], Any] = lambda result: result
) -> Callable[..., Any]:
    """It gets a copy, so only what it returns counts."""
    wanted = [each for each in inspect.signature(function).parameters.values() if each.default is each.empty]
    count = 2 if len(wanted) > 1 else 1

    async def converted(result: Any) -> Any:
        return convert(await result)

    def call(state: State, ctx: ToolContext) -> Any:
        result = function(*(copied(state), ctx)[:count])
        return converted(result) if inspect.isawaitable(result) else convert(result)

    async def on_the_loop(state: State, ctx: ToolContext) -> Any:
        return await call(state, ctx)

    return on_the_loop if inspect.iscoroutinefunction(function) else call


async def _sleep(args: Any, ctx: ToolContext) -> None:
    _wait_out(running_call(ctx)[1], "timer", args.seconds)


async def _await_signal(args: Any, ctx: ToolContext) -> Any:
    """A run's nth wait for a name gets the nth signal of that name."""
    scope, call = running_call(ctx)
    sent = [signal for signal in signals_for(scope) if signal.name == args.signal]
    waits = (
        each for each in scope.run.executed if each.key and not each.is_error and each.name in scope.agent.plan.tools
    )
    taken = sum(
        scope.agent.plan.tools[each.name].kind == "wait" and each.args.get("signal") == args.signal for each in waits
    )
    if taken < len(sent):
        return copied(sent[taken].data)
    _wait_out(call, "signal", args.seconds)
    raise ToolRejection(f"No signal {args.signal!r} came within {args.seconds:g} seconds.")


def _wait_out(call: Call, reason: PauseReason, seconds: float | None) -> None:
    now = datetime.now(UTC)
    until = (call.waiting and call.waiting.until) or (None if seconds is None else now + timedelta(seconds=seconds))
    if until is None or now < until:
        raise CallWaiting(ToolWaiting(call_id=call.id, reason=reason, until=until))
