"""`evolve`: how each event changes a session's state."""

from collections.abc import Callable, Set
from dataclasses import replace
from typing import Any, TypeVar, get_args, get_type_hints

from annalis.kernel import events as ev
from annalis.kernel.compaction.view import View
from annalis.kernel.core.state import HELD, Approval, Call, PublicMessage, Run, Session, State, Transcript
from annalis.kernel.messages import Block, ChatMessage, TextBlock, ToolCallBlock, text_of
from annalis.kernel.models import PAUSED
from annalis.kernel.values import as_text

_BAD_REQUEST = (400, 413, 415, 422)
_T = TypeVar("_T")
_Rule = TypeVar("_Rule", bound=Callable[..., None])
_SESSION_RULES: dict[type, Callable[[State, Any, str], None]] = {}
_RUN_RULES: dict[type, Callable[[State, Any, Run], None]] = {}


def evolve(state: State, event: ev.EventData | ev.Untyped, run_id: str | None) -> None:
    """Fold one event into `state`. An event of a run that has ended, such as its late usage, changes nothing."""
    if session_rule := _SESSION_RULES.get(type(event)):
        session_rule(state, event, run_id or "")
    elif run_rule := _RUN_RULES.get(type(event)):
        run = state.active
        if run is None or run.id != run_id:
            state.queue = tuple(queued.copy() if queued.id == run_id else queued for queued in state.queue)
            run = state.open_run(run_id)
        if run:
            run_rule(state, event, run)


def _rule(function: _Rule) -> _Rule:
    """Register `function` for the event types in its signature."""
    hints = get_type_hints(function)
    for kind in get_args(hints["event"]) or (hints["event"],):
        (_RUN_RULES if "run" in hints else _SESSION_RULES)[kind] = function
    return function


# The session


@_rule
def _untyped(state: State, event: ev.Untyped, run_id: str) -> None:
    """It may be a newer version of an event that has a rule here."""
    known = ev.CATALOGUE.get(event.type)
    if known in _RUN_RULES or known in _SESSION_RULES or event.type.partition(".")[0] in ev.CONTROL_FAMILIES:
        state.unreadable = event.type


@_rule
def _appended(state: State, event: ev.SessionAppended, run_id: str) -> None:
    _receive(state, *event.messages)


@_rule
def _state_changed(state: State, event: ev.StateChanged, run_id: str) -> None:
    state.values = state.values | {event.key: event.value}
    if event.deleted:
        del state.values[event.key]


@_rule
def _configured(state: State, event: ev.AgentConfigured, run: Run) -> None:
    changes = {name: value for name, value in event if value is not None}
    state.definition = state.definition.model_copy(update=changes) if state.definition else event
    if event.remembers is False:
        state.notes = {}
    for call in run.calls:
        if call.idempotency_key is None and not (
            call.approval and call.approval.edited
        ):  # The new agent's middleware has not seen it.
            call.screened, call.edited_args = False, None


@_rule
def _compacted(state: State, event: ev.SessionCompacted, run_id: str) -> None:
    state.view = (state.view or View()).after(event)


@_rule
def _edited(state: State, event: ev.SessionEdited, run_id: str) -> None:
    messages, content = state.transcript.messages(), event.content
    for old in messages[event.index : event.index + 1]:
        if calls := old.tool_calls:
            content = [*([TextBlock(text=content)] * bool(content) if isinstance(content, str) else content), *calls]
        messages[event.index] = ChatMessage(**{**vars(old), "content": content, "continuation": None})
    state.transcript, state.view = Transcript(messages), None  # A summary would go on telling the old version.
    # The new version has yet to be tried.
    at, state.replied = event.index, min(state.replied, event.index)
    parts = [
        part for start, end in state.refused.items() for part in ((start, min(end, at)), (max(start, at + 1), end))
    ]
    state.refused = {start: end for start, end in parts if start < end}


@_rule
def _erased(state: State, event: ev.SessionErased, run_id: str) -> None:
    """What a fork inherited is not taken out here: it is folded again, without that."""
    erasures = state.erasures + 1
    if event.source is None:
        vars(state).update(vars(State.of(Session(state.tenant_id, state.user_id, lineage=state.lineage))))
    state.erasures, state.view = erasures, None


def _receive(state: State, *messages: ChatMessage) -> None:
    state.inbox += messages
    if state.active is None:
        _empty_inbox(state)


def _empty_inbox(state: State) -> None:
    for message in state.inbox:
        _say(state, message)
    state.inbox = ()


@_rule
def _owned(state: State, event: ev.DialIntended | ev.LineOpened, run_id: str) -> None:
    state.user_id = state.user_id or event.user_id


def _say(state: State, message: ChatMessage) -> None:
    state.transcript, state.said = state.transcript.plus(message), state.said + 1
    if message.role == "assistant":
        state.replied = state.said


# Runs


@_rule
def _queued(state: State, event: ev.RunQueued, run_id: str) -> None:
    state.user_id = state.user_id or event.user_id
    run = Run(
        run_id, event.agent, event.mode, event.deadline, event.inherits, event.input, event.owner, event.submitted
    )
    run.traceparent, run.questions, run.spoken = event.traceparent, event.questions, event.spoken
    state.queue += (run,)


@_rule
def _started(state: State, event: ev.RunStarted, run_id: str) -> None:
    queued = state.open_run(run_id)
    state.queue = tuple(run for run in state.queue if run is not queued)
    state.user_id = state.user_id or event.user_id
    state.active = run = Run(run_id, event.agent, event.mode, event.deadline, event.inherits, first_message=state.said)
    run.submitted, run.traceparent = bool(queued and queued.submitted), (queued or event).traceparent
    run.signals, run.questions = queued.signals if queued else (), (queued or event).questions
    run.spoken = (queued or event).spoken
    state.lineage, run.is_child = state.lineage or event.lineage, event.lineage is not None
    if (content := queued.input if queued else event.input) is not None:
        if event.guarded:
            run.unchecked = (ChatMessage(role="user", content=content),)
        else:
            _say(state, ChatMessage(role="user", content=content))


@_rule
def _steered(state: State, event: ev.RunSteered, run: Run) -> None:
    message = ChatMessage(role="user", content=event.input, id=event.steer_id)
    run.last_steer = event.steer_id
    if run.suspended == "question" and not any(call.awaits_answer for call in run.calls):
        for call in run.calls:
            if call.relays_a_question:
                call.answer, call.stirred, run.woken = message, True, True
                return
    if run.unchecked or (state.definition and state.definition.input_guardrails):
        run.unchecked += (message,)
    else:
        _admit(state, run, message)
    for call in run.calls:
        if call.awaits_answer and run.suspended == "question":  # Until then, nobody has been shown it.
            call.status, call.content, run.woken = "done", "The user's answer follows.", True
    _deliver_results(state, run)


@_rule
def _admitted(state: State, event: ev.InputAdmitted, run: Run) -> None:
    for index, message in enumerate(run.unchecked[: event.count]):
        _admit(state, run, message.model_copy(update={"content": event.redacted[index]}) if event.redacted else message)
    run.unchecked = run.unchecked[event.count :]


def _admit(state: State, run: Run, *messages: ChatMessage) -> None:
    state.inbox += messages
    run.steering += tuple(message.id for message in messages if message.id)


@_rule
def _claimed(state: State, event: ev.RunClaimed, run: Run) -> None:
    run.crashes, run.announced = run.crashes + 1 if run.owner else 0, False
    was_held = run.suspended in HELD
    run.owner, run.epoch, run.suspended, run.woken = event.owner, event.epoch, None, False
    for call in run.calls:
        call.ruling, call.stirred = None, call.stirred or was_held  # Its children may be held too.
        if call.status == "uncertain" and call.repeatable:
            call.status = "started"  # As after a crash: the new driver repeats it.


@_rule
def _paused(state: State, event: ev.RunPaused, run: Run) -> None:
    run.owner, run.suspended, run.woken, run.announced = None, event.reason, False, False
    run.until = event.until


@_rule
def _ready(state: State, event: ev.RunReady, run: Run) -> None:
    run.announced = True


@_rule
def _released(state: State, event: ev.RunReleased, run: Run) -> None:
    run.woken = True
    for call in run.calls:
        call.stirred = True


@_rule
def _woken(state: State, event: ev.RunWoken, run: Run) -> None:
    if call := run.call(event.call_id):
        call.stirred, run.woken = True, run.woken or run.suspended not in HELD


@_rule
def _signalled(state: State, event: ev.RunSignalled, run: Run) -> None:
    run.signals += (event,)
    if run.suspended not in HELD and any(call.waiting and event.name in call.waiting.signals for call in run.calls):
        run.woken = True


@_rule
def _signal_taken(state: State, event: ev.SignalTaken, run: Run) -> None:
    run.taken = run.taken | {event.call_id: event.index}


@_rule
def _handed_off(state: State, event: ev.RunHandedOff, run: Run) -> None:
    run.chain, run.transfer, run.steered_at = (*(run.chain or [event.by]), event.agent), None, run.steps
    run.has_recalled = False


@_rule
def _produced(state: State, event: ev.RunProduced, run: Run) -> None:
    run.produced = event.value


@_rule
def _cancel_requested(state: State, event: ev.RunCancelRequested, run: Run) -> None:
    run.cancel_reason, run.finishes_calls = event.reason, event.finish_calls


@_rule
def _ended(state: State, event: ev.RunEnded, run: Run) -> None:
    match event:
        case ev.RunCompleted():
            run.completed = event
            if event.message_id in run.drafts:  # An answer that no model gave.
                run.text = run.drafts[event.message_id]
                _say(state, ChatMessage(role="assistant", content=run.text, id=event.message_id))
        case ev.RunFailed():
            run.failed = event
            if run.refused_until > state.replied:
                state.refused = state.refused | {state.replied: run.refused_until}
        case ev.RunCancelled():
            run.cancelled = event
    if run is state.active:
        for call in run.calls:
            if call.status == "uncertain":
                state.unresolved += (call.copy(),)
            call.status = "done"
        _deliver_results(state, run)
        state.active = None
        run.transcript_length = state.said
        _empty_inbox(state)
    state.queue = tuple(queued for queued in state.queue if queued is not run)
    state.last = run


# The model


@_rule
def _step_started(state: State, event: ev.StepStarted, run: Run) -> None:
    run.steps, run.awaits_reply, run.pauses = event.step + 1, True, 0
    if event.steering:
        run.steering, run.steered_at, run.answered, run.accepted, run.problems = (), event.step, False, None, ()
    _empty_inbox(state)


@_rule
def _recalled(state: State, event: ev.MemoriesRecalled, run: Run) -> None:
    state.notes, run.has_recalled = notes_after(state.notes, event), True


@_rule
def _requested(state: State, event: ev.ModelRequested, run: Run) -> None:
    run.attempts = run.attempts | {
        event.attempt_id: event.model_copy(update={"changes": None}) if event.changes else event
    }


@_rule
def _attempt_failed(state: State, event: ev.ModelFailed, run: Run) -> None:
    if event.status in _BAD_REQUEST:
        run.refused_until = state.said


@_rule
def _usage_recorded(state: State, event: ev.UsageRecorded, run: Run) -> None:
    run.attempts = _without(run.attempts, event.attempt_id)
    run.usage += (event,)


@_rule
def _assessed(state: State, event: ev.CostAssessed, run: Run) -> None:
    run.charges += (event,)


@_rule
def _unaccounted(state: State, event: ev.AccountingError, run: Run) -> None:
    run.unaccounted = True


@_rule
def _budget_checked(state: State, event: ev.BudgetChecked, run: Run) -> None:
    if event.decision == "suspend":
        run.stopped_by = event


@_rule
def _message_grew(state: State, event: ev.MessageStarted | ev.MessageDelta, run: Run) -> None:
    more = event.text if isinstance(event, ev.MessageDelta) and event.phase != "reasoning_summary" else ""
    run.drafts = run.drafts | {event.message_id: run.drafts.get(event.message_id, "") + more}


@_rule
def _message_completed(state: State, event: ev.MessageCompleted, run: Run) -> None:
    run.drafts = run.drafts | {event.message_id: event.text}
    run.published += (PublicMessage(event.message_id, event.phase, event.text),)


@_rule
def _message_failed(state: State, event: ev.MessageFailed, run: Run) -> None:
    run.drafts = _without(run.drafts, event.message_id)
    if event.text:
        _say(state, ChatMessage(role="assistant", content=event.text, id=event.message_id))


@_rule
def _replied(state: State, event: ev.ModelCompleted, run: Run) -> None:
    parts: list[Block] = []
    run.message_id, run.crashes, run.call_failed = None, 0, False
    for part in event.parts:
        if isinstance(part, TextBlock) and part.message_id:
            run.message_id = part.message_id
            part = part.model_copy(update={"text": run.drafts.get(part.message_id, "")})
        parts.append(part)
    only_text = all(isinstance(part, TextBlock) for part in parts)
    content = text_of(parts) if only_text else parts
    message = ChatMessage(role="assistant", content=content, id=run.message_id, continuation=event.continuation)
    _say(state, message)
    run.calls = tuple([Call(asked, run.id) for asked in message.tool_calls])
    finals = [
        each.text for each in run.published[-len(run.drafts) :] if each.phase == "final" and each.id in run.drafts
    ]
    model = next((used.model for used in reversed(run.usage) if used.attempt_id == event.attempt_id), None)
    run.awaits_reply = event.finish_reason == PAUSED and not run.calls
    earlier = run.text if run.pauses and model == run.replied_by else ""
    run.text = earlier + ("".join(finals) or ("" if run.awaits_reply else message.text))
    run.drafts, run.finish_reason, run.replied_by = {}, event.finish_reason, model
    run.pauses += run.awaits_reply
    run.answered = not (run.calls or run.awaits_reply)


@_rule
def _accepted(state: State, event: ev.AnswerAccepted, run: Run) -> None:
    if call := run.call(event.call_id):
        call.status, call.content, call.counts = "done", "Answer received.", False
        run.accepted = as_text(call.args) if run.accepted is None else run.accepted
        _deliver_results(state, run)


@_rule
def _rejected(state: State, event: ev.AnswerRejected, run: Run) -> None:
    run.problems, run.answered = (*run.problems, event.problem), False
    if event.correction:
        _say(state, ChatMessage(role="user", name="correction", content=event.correction))


@_rule
def _revision_requested(state: State, event: ev.RevisionRequested, run: Run) -> None:
    run.revisions, run.answered = run.revisions + 1, False
    _say(state, ChatMessage(role="user", name="correction", content=event.feedback))


def notes_after(notes: dict[str, list[str]], event: ev.MemoriesRecalled) -> dict[str, list[str]]:
    kept = (place for place in notes if place not in event.cleared)
    left = {place: [id_ for id_ in notes[place] if id_ not in event.withdrawn] for place in kept}
    place = event.call_id or str(event.before)
    left[place] = list(dict.fromkeys([*left.get(place, ()), *event.memory_ids]))
    return {place: ids for place, ids in left.items() if ids}


def _without(mapping: dict[str, _T], key: str) -> dict[str, _T]:
    return {other: value for other, value in mapping.items() if other != key}


# Tools


@_rule
def _planned(state: State, event: ev.StepPlanned, run: Run) -> None:
    asked = ToolCallBlock(id=event.call_id, name=event.tool or "", args=event.args or {})
    if event.tool:
        run.calls += (Call(asked, run.id, key=event.key),)
    else:
        run.executed += (Call(asked, run.id, "done", key=event.key, output=event.args, counts=False),)


@_rule
def _screened(state: State, event: ev.ToolScreened, run: Run) -> None:
    if call := run.call(event.call_id):
        call.screened, call.ask = True, event.ask
        if not (call.approval and call.approval.edited):  # An approver's edit has the last word.
            call.edited_args = event.args
        if call.status == "started":  # `around_tool` asked, before the tool was entered.
            call.status, call.approval = "pending", None


@_rule
def _ruled(state: State, event: ev.PolicyDecided, run: Run) -> None:
    if call := run.call(event.call_id):
        call.ruling = event


@_rule
def _asked(state: State, event: ev.QuestionAsked, run: Run) -> None:
    if call := run.call(event.call_id):
        call.question = event.args


@_rule
def _tool_started(state: State, event: ev.ToolStarted, run: Run) -> None:
    if call := run.call(event.call_id):
        call.status, call.effect, call.repeatable = "started", event.effect, event.repeatable
        call.idempotency_key = event.idempotency_key or call.id
        if event.child and not call.child:
            run.children += (event.child,)
        call.child, call.transfer, call.stirred = event.child, event.transfer, False


@_rule
def _tool_waiting(state: State, event: ev.ToolWaiting, run: Run) -> None:
    if call := run.call(event.call_id):
        call.status, call.waiting, run.crashes = "waiting", event, 0
        if event.reason == "handover":
            call.stirred = True
        else:
            call.answer = None


@_rule
def _tool_completed(state: State, event: ev.ToolCompleted, run: Run) -> None:
    if call := run.call(event.call_id):
        call.status, call.output, call.artifact, run.crashes = "done", event.output, event.artifact, 0
        call.content, call.is_error = as_text(event.output) if event.content is None else event.content, False
        if event.output is None and event.content is not None:
            call.output = text_of(event.content)
        run.transfer = call.transfer or run.transfer
        if state.unresolved or state.doubts:
            _settle(state, {call.idempotency_key})
        _deliver_results(state, run)


@_rule
def _doubted(state: State, event: ev.DoubtsReported, run_id: str) -> None:
    calls = tuple(
        Call(
            ToolCallBlock(id=each.id, name=each.tool, args=each.args or {}),
            event.child,
            "uncertain" if each.uncertain else "done",
            repeatable=each.repeatable,
            idempotency_key=each.idempotency_key,
        )
        for each in event.calls
    )
    state.doubts = state.doubts | {event.child: calls}
    _settle(state, set(event.settled))


def _settle(state: State, keys: Set[str | None]) -> None:
    """The calls with these idempotency keys have been made to their end."""

    def left(calls: tuple[Call, ...]) -> tuple[Call, ...]:
        return tuple(call for call in calls if call.idempotency_key not in keys)

    state.unresolved = left(state.unresolved)
    state.doubts = {child: rest for child, calls in state.doubts.items() if (rest := left(calls))}


@_rule
def _tool_failed(state: State, event: ev.ToolFailed, run: Run) -> None:
    if call := run.call(event.call_id):
        call.status, call.content, call.output, call.is_error = "done", event.message, event.message, True
        call.counts = event.reason not in ("unknown_tool", "invalid_args", "not_started")
        known = any(old.idempotency_key == call.idempotency_key for old in state.unresolved)
        run.call_failed = True
        if event.reason == "interrupted" and call.effect != "read" and not (known or call.child):
            state.unresolved += (call,)  # The same call again must carry the same idempotency key.
        _deliver_results(state, run)


@_rule
def _tool_uncertain(state: State, event: ev.ToolLeftUncertain, run: Run) -> None:
    if call := run.call(event.call_id):
        call.status, call.content, call.is_error = "uncertain", event.message, True


@_rule
def _reconciled(state: State, event: ev.ToolReconciled, run_id: str) -> None:
    done = event.outcome == "done"
    result = ("The call took effect." if done else "The call did not take effect.") + (
        "" if event.output is None else f" {as_text(event.output)}"
    )
    if (run := state.active) and (call := run.call(event.call_id)):
        run.woken = True
        if event.outcome == "retry":
            call.status = "pending"
            return
        call.status, call.output, call.is_error = "done", event.output, not done
        call.content = as_text(event.output) if done and event.output is not None else result
        _deliver_results(state, run)
    for call in state.unresolved:
        if call.id == event.call_id:  # The transcript says "unknown" and is never rewritten, so the news is added.
            state.unresolved = tuple(other for other in state.unresolved if other is not call)
            news = f"The outcome of the earlier call {call.name}({as_text(call.args)}) is now known. {result}"
            _receive(state, ChatMessage(role="user", name="reconciliation", content=news))


def _deliver_results(state: State, run: Run) -> None:
    """Results join the transcript in the order of their calls, whichever finished first. A program's join none."""
    if run.calls and run.calls[0].key is not None:
        run.executed += tuple([call for call in run.calls if call.status == "done"])
        run.calls = tuple([call for call in run.calls if call.status != "done"])
    while run.calls and (call := run.calls[0]).status == "done":
        _say(state, call.message())
        run.calls = run.calls[1:]
        if call.counts:
            run.executed += (call,)


# Approvals


@_rule
def _approval_requested(state: State, event: ev.ApprovalRequested, run: Run) -> None:
    if call := run.call(event.call_id):
        call.approval = Approval(
            event.approval_id, event.digest, event.args, event.defaults, event.expires_at, event.allowed, event.reason
        )


@_rule
def _approval_closed(state: State, event: ev.ApprovalDecided | ev.ApprovalRevoked, run: Run) -> None:
    for call in run.calls:
        if isinstance(event, ev.ApprovalDecided) and call.status == "pending":
            call.ruling = None  # It may be days old, or for other arguments.
        if call.approval and call.approval.id == event.approval_id:
            if isinstance(event, ev.ApprovalRevoked):
                call.approval = None
                continue
            call.approval = replace(
                call.approval, approved=event.approved, reason=event.reason, digest=event.digest, edited=event.edited
            )
            run.woken = True
            if event.edited:
                call.edited_args = event.args or {}
