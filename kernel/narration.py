"""Telling the caller's stream and hooks what a commit holds."""

from annalis.kernel import events as ev
from annalis.kernel.core.state import Call, State
from annalis.kernel.journal import Draft
from annalis.kernel.progress import Audience, MessageEvent, StepEvent, ToolCallEvent, ToolResultEvent
from annalis.kernel.values import copied


def narrate(draft: Draft, audience: Audience) -> None:
    for run_id, event in draft.events:
        if run_id != audience.run_id:
            continue
        if isinstance(event, ev.StepStarted):
            audience.show(StepEvent(event.step))
        elif isinstance(event, ev.MessageCompleted) and audience.lifecycles:
            audience.show_message(MessageEvent("message.completed", event.message_id, event.phase, event.text))
        elif isinstance(event, ev.MessageFailed) and audience.lifecycles:
            audience.show_message(MessageEvent("message.failed", event.message_id, None, event.text))
        elif isinstance(event, ev.ToolStarted | ev.ToolCompleted | ev.ToolFailed):
            if (call := _counted_call(draft.state, event.call_id)) is None or (
                call.waiting and isinstance(event, ev.ToolStarted)
            ):
                continue
            if isinstance(event, ev.ToolStarted) or call.idempotency_key is None:  # A refused call never starts.
                audience.show(ToolCallEvent(call.name, copied(call.args), call.id))
            if not isinstance(event, ev.ToolStarted):
                audience.show(ToolResultEvent(call.name, call.result(), call.id))


def _counted_call(state: State, call_id: str) -> Call | None:
    for run in filter(None, (state.active, state.last)):
        for call in (*run.calls, *reversed(run.executed)):
            if call.id == call_id:
                return call if call.counts else None
    return None
