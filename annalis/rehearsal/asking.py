"""Putting one question to today's agent, through `decide` and the effects. Nothing that comes of it is kept."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from annalis.kernel import events as ev
from annalis.kernel.core.decide import decide
from annalis.kernel.core.evolve import evolve
from annalis.kernel.core.programs import follow_program
from annalis.kernel.core.state import Call, Run, State
from annalis.kernel.core.terms import CallModel, CallTool, CheckInput, Decision, ScreenCall, Turn
from annalis.kernel.effects.model_call import ModelCall
from annalis.kernel.effects.scope import Outcome, Scope
from annalis.kernel.effects.screening import check_input, screen
from annalis.kernel.effects.tool_call import ToolCall
from annalis.kernel.errors import AgentError
from annalis.kernel.ids import mint
from annalis.kernel.log.record import Prepared
from annalis.kernel.messages import ChatMessage
from annalis.kernel.models import PublicPart
from annalis.kernel.tools import ToolResult
from annalis.kernel.values import as_text, copied
from annalis.rehearsal.report import event_lines, message_lines
from annalis.rehearsal.tape import Tape, reply_of
from annalis.rehearsal.understudy import altered

Question = Callable[[Scope], Awaitable[list[str]]]
"""Its answer is in the lines that a diff shows."""

_NEVER_LATE = datetime.min.replace(tzinfo=UTC)


async def decision(call_id: str | None, scope: Scope) -> list[str]:
    """What becomes of a call or, without one, of the run. Screening that lets a call pass is only on the way."""
    scope = scope._replace(state=(state := scope.state.copy()), run=active(state))
    while True:
        _, decided, effect = _decide(scope, call_id)
        if isinstance(effect, CheckInput):
            return await admission(scope.run.unchecked, scope)
        if not isinstance(effect, ScreenCall):
            events = _plain(decided)
            return event_lines(*(events[-1:] if events and isinstance(events[-1], ev.RunEnded) else events[:1]))
        for event in _events(await screen(scope, effect)):
            if not (isinstance(event, ev.PolicyDecided) or (isinstance(event, ev.ToolScreened) and event.args is None)):
                return event_lines(event)
            evolve(state, event, scope.run.id)


async def step(scope: Scope) -> list[str]:
    if not isinstance(_decide(scope, None).then, CallModel):
        return await decision(None, scope)
    return step_lines(_events(await ModelCall(scope, None).perform())) or []


async def course(scope: Scope) -> list[str]:
    """What a program asks for next, or comes to."""
    if not scope.agent.plan.program:
        return await decision(None, scope)
    return course_lines(_plain(_decide(scope, None).events))


def course_lines(events: Sequence[Any]) -> list[str]:
    if events and isinstance(events[-1], ev.RunFailed):
        return event_lines(events[-1])
    if events and isinstance(events[0], ev.StepPlanned):
        events = one_batch(events)
    return event_lines(*(event for event in events if not isinstance(event, ev.MessageStarted)))


def one_batch(events: Iterable[Any]) -> list[ev.StepPlanned]:
    """The leading steps, up to one that is its own result: a program hears that before it asks for more."""
    batch = []
    for event in takewhile(lambda event: isinstance(event, ev.StepPlanned), events):
        batch.append(event)
        if event.tool is None:
            break
    return batch


async def failure(recorded: list[str], scope: Scope) -> list[str]:
    """Any of the calls that have yet to start may be what fails a run."""
    pending: list[str | None] = [call.id for call in scope.run.calls if call.status == "pending"]
    answers = [await decision(call_id, scope) for call_id in pending or [None]]
    return recorded if recorded in answers else answers[0]


async def admission(inputs: Sequence[ChatMessage], scope: Scope) -> list[str]:
    scope.run.unchecked = tuple(inputs)
    return event_lines(_events(await check_input(scope))[-1])


async def screening(effect: ScreenCall, scope: Scope) -> list[str]:
    if effect.call.name not in scope.agent.plan.tools:
        return await decision(effect.call.id, scope)
    return event_lines(*_events(await screen(scope, effect)))


async def result(call: Call, done: ev.ToolCompleted, scope: Scope) -> list[str]:
    """The call, with a body that gives its recorded result."""

    async def body(*_: object) -> object:
        return output_of(done)

    events = await performed(call, body, done.output is not None, scope)
    return result_lines(events[-1])


def output_of(done: ev.ToolCompleted) -> object:
    return ToolResult(done.content) if done.output is None and done.content else copied(done.output)


async def performed(call: Call, body: Callable[..., Awaitable[object]], to_result: bool, scope: Scope) -> list[Any]:
    plan = scope.agent.plan
    tool = plan.tools[call.name]
    tool = altered(tool, execute=body, timeout=None, to_result=tool.to_result if to_result else None)
    scope = scope._replace(agent=replace(scope.agent, plan=replace(plan, tools={tool.name: tool})))
    started = ev.ToolStarted(call_id=call.id, tool=tool.name, repeatable=call.repeatable)
    return _events(await ToolCall(scope, CallTool(call, tool.parse(call.args), started, False)).perform())


def step_lines(events: Sequence[object]) -> list[str] | None:
    """A step's reply or failure, if it has one."""
    public = [PublicPart(event.text, event.phase) for event in events if isinstance(event, ev.MessageCompleted)]
    for event in events:
        if isinstance(event, ev.RunFailed):
            return event_lines(event)
        if isinstance(event, ev.ModelCompleted):
            revisions = [each for each in events if isinstance(each, ev.RevisionRequested)]
            return [*message_lines([reply_of(event, public).message()]), *event_lines(*revisions)]
    return None


def result_lines(event: ev.EventData) -> list[str]:
    if not isinstance(event, ev.ToolCompleted):
        return event_lines(event)
    content = as_text(event.output) if event.content is None else event.content
    return list(message_lines([ChatMessage(role="tool", content=content)]))


def active(state: State) -> Run:
    assert state.active
    return state.active


def _decide(scope: Scope, call_id: str | None) -> Decision:
    """With the other calls out of the way, since their timing is not the agent's doing."""
    run, plan = active(state := scope.state.copy()), scope.agent.plan
    transfers = {call.id for call in run.calls if call.name in plan.tools and plan.tools[call.name].kind == "transfer"}
    rivals = transfers if call_id in transfers else ()  # A second transfer in a reply is why both are refused.
    for call in run.calls:
        if call.id != call_id and call.id not in rivals:
            call.status, call.approval = "done", None
    tape = scope.recorder
    assert isinstance(tape, Tape)
    turn = Turn(plan, run.id, "check", mint, _NEVER_LATE, tape.digest, flows=tape.flows, doubts=tape.doubts)
    run.owner, turn.policed = turn.owner, bool(scope.agent.policies)
    if plan.program and call_id is None:
        return follow_program(state, run, turn, plan.program) or Decision()
    return decide(state, turn)


def _plain(events: Sequence[ev.EventData | Prepared]) -> list[Any]:
    return [event.data if isinstance(event, Prepared) else event for event in events]


def _events(outcome: Outcome) -> list[Any]:
    """With the failure that a driver would make of its error."""
    events = _plain(outcome.events)
    if isinstance(error := outcome.error, AgentError):
        events.append(ev.RunFailed(code=error.code, retryable=error.retryable, message=error.message[:8000]))
    return events
