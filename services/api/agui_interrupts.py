"""What a session waits for, as AG-UI interrupts, and the `resume` entries that answer them.

An interrupt's id is its kind, a colon, and what it concerns. For an unknown outcome that includes the run's epoch: a
call can be in doubt a second time, and a repeated `retry` must not make it a third.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from ag_ui import core as ui
from fastapi import HTTPException
from pydantic import Field, StrictBool, ValidationError

from annalis import AgentError, ErrorCode, InvalidInput
from annalis.kernel.core.state import Call, Run, State
from annalis.kernel.family import waiting_below
from annalis.kernel.ids import Stream, checked_id
from annalis.kernel.messages import Frozen
from annalis.kernel.values import plain
from annalis.kernel.verdict import Below, open_question
from annalis.projections.inbox import ApprovalInbox, UncertainCalls
from annalis.projections.projection import where
from annalis.services.api.access import Access
from annalis.services.api.inbox import Reconciliation
from annalis.services.api.starting import scoped_key, start_run

_MOST_ENTRIES = 1000

_Payload = TypeVar("_Payload", bound=Frozen)
_Action = Callable[[], Awaitable[object]]


class Verdict(Frozen):
    approved: StrictBool
    reason: str = ""
    edited_args: dict[str, Any] | None = Field(None, alias="editedArgs")


class Answer(Frozen):
    answer: str


async def interrupts(access: Access, stream: Stream, state: State) -> list[ui.Interrupt]:
    """Of a session that needs a person, and of the child runs below it."""
    run, sessions = state.open_runs[0], await _tree(access, stream, state)
    calls = [(own, call) for _, own in sessions if own.active for call in own.active.calls]
    if run.suspended == "question" and (asked := _questions(sessions)):
        return [_question(asked)]
    found = [_doubt(access, run, own, call) for own, call in calls if call.status == "uncertain"]
    found = found or [_approval(access, own, call) for own, call in calls if call.awaits_approval]
    if found and run.suspended in ("approval", "outcome_unknown"):
        return found
    message = "The run waits for a signal." if run.suspended == "signal" else "The run is on hold."
    metadata = {"runId": run.id, "cause": run.suspended}
    return [ui.Interrupt(id=f"hold:{run.epoch}", reason="annalis:held", message=message, metadata=metadata)]


async def _tree(access: Access, stream: Stream, state: State) -> Below:
    return [(stream, state), *await waiting_below(access.parts.engine.journals, stream, state)]


def _questions(sessions: Below) -> list[Call]:
    """Those that the next input answers, which are all of one run."""
    run = asking[0].active if (asking := open_question(sessions)) else None
    return [call for call in run.calls if call.awaits_answer] if run else []


def _question(calls: list[Call]) -> ui.Interrupt:
    """Input answers all of a run's open questions, so they are one interrupt."""
    schema = Answer.model_json_schema()
    if options := [option for call in calls for option in call.question.get("options") or ()]:
        schema["properties"]["answer"]["examples"] = options
    message = "\n".join(call.question.get("question", "") for call in calls)
    return ui.Interrupt(id=f"question:{calls[0].id}", reason="input_required", message=message, response_schema=schema)


def _approval(access: Access, state: State, call: Call) -> ui.Interrupt:
    assert call.approval
    approval, schema = call.approval, Verdict.model_json_schema()
    del schema["properties"]["editedArgs"]
    if approval.allowed is None or "edit" in approval.allowed:
        tools = {tool.name: tool.parameters_schema for tool in (state.definition and state.definition.tools) or ()}
        schema["properties"]["editedArgs"] = arguments = plain(tools.get(call.name, {"type": "object"}))
        schema |= {"$defs": arguments.pop("$defs")} if "$defs" in arguments else {}  # References begin at the root.
    message = f"Allow {call.name}? {approval.reason}".strip()
    about = _about(state, call, approval.args)
    interrupt = _for_approver(access, f"approval:{approval.id}", "tool_call", message, schema, call, about)
    interrupt.expires_at = approval.expires_at.isoformat() if approval.expires_at else None
    return interrupt


def _doubt(access: Access, root: Run, state: State, call: Call) -> ui.Interrupt:
    id, message = f"outcome:{call.id}:{root.epoch}", f"{call.name} may or may not have taken effect. Which is it?"
    schema = Reconciliation.model_json_schema()
    return _for_approver(access, id, "annalis:outcome_unknown", message, schema, call, _about(state, call, call.args))


def _about(state: State, call: Call, args: object) -> dict[str, Any]:
    place = {"path": state.lineage.agents, "childRunId": call.run_id} if state.lineage else {}
    return {"tool": call.name, "args": plain(args), **place}


def _for_approver(
    access: Access, id: str, reason: str, message: str, schema: dict[str, Any], call: Call, about: dict[str, Any]
) -> ui.Interrupt:
    metadata = about if access.principal.has("approver", "auditor") else None
    if not access.principal.has("approver"):
        message = "The run waits for an approver."
        return ui.Interrupt(id=id, reason="annalis:awaiting_approver", message=message, metadata=metadata)
    return ui.Interrupt(
        id=id, reason=reason, message=message, tool_call_id=call.id, response_schema=schema, metadata=metadata
    )


async def resume(access: Access, stream: Stream, state: State, entries: Sequence[ui.ResumeEntry]) -> None:
    """Nothing is decided unless every entry is well-formed, allowed, and of this session."""
    if len(entries) > _MOST_ENTRIES:
        raise InvalidInput(f"resume has {len(entries):,} entries; the limit is {_MOST_ENTRIES:,}.")
    actions = [await _action(access, stream, state, entry) for entry in entries]
    try:
        for action in filter(None, actions):
            await action()
    finally:
        access.service.nudge(stream)


async def _action(access: Access, stream: Stream, state: State, entry: ui.ResumeEntry) -> _Action | None:
    kind, _, subject = checked_id("interruptId", entry.interrupt_id).partition(":")
    id, _, epoch = subject.partition(":")
    if kind == "hold" and entry.payload is None:
        return None
    if kind == "question":
        return await _answering(access, stream, state, entry, id)
    if kind not in ("approval", "outcome"):
        raise _unknown(entry)
    clause, params = where(stream.tenant, id=id, session_id=stream.id)
    table = ApprovalInbox if kind == "approval" else UncertainCalls
    rows = await access.parts.projector.query(table, f"SELECT status FROM {{table}} {clause}", params)
    if not rows:
        raise _unknown(entry)
    pending, cancelled = rows[0][0] == "pending", entry.status == "cancelled"
    if not access.principal.has("approver"):
        if cancelled or entry.payload is None:
            return None
        raise HTTPException(403, "This needs the role approver or admin.")
    if kind == "outcome":
        if cancelled or (pending and epoch != str(state.active and state.active.epoch)):
            return None
        found = _payload(Reconciliation, entry)
        return partial(access.runtime.runs.reconcile, id, found.outcome, result=found.result, **access.by)
    approvals = access.runtime.approvals
    if cancelled:
        return partial(approvals.deny, id, **access.by) if pending else None
    verdict = _payload(Verdict, entry)
    if verdict.approved:
        return partial(approvals.approve, id, args=verdict.edited_args, reason=verdict.reason, **access.by)
    return partial(approvals.deny, id, verdict.reason, **access.by)


async def _answering(access: Access, stream: Stream, state: State, entry: ui.ResumeEntry, id: str) -> _Action | None:
    answer = None if entry.status == "cancelled" else _payload(Answer, entry).answer
    run, key = state.active, f"question:{id}"
    asked = _questions(await _tree(access, stream, state))
    if run and run.suspended == "question" and not run.woken and any(call.id == id for call in asked):
        if answer is None:
            return partial(access.runtime.runs.cancel, run.id, reason="Its question was dismissed.", **access.by)
        return partial(start_run, access, run.agent, answer, stream.id, key)
    if (answered := await registered(access, key)) and answered[0] == stream.id:
        return None
    earlier = (call.id for message in reversed(state.transcript.messages()) for call in message.tool_calls)
    if id not in earlier and all(call.id != id for call in asked):
        raise _unknown(entry)
    if answer is None:
        return None
    raise AgentError(ErrorCode.CONFLICT, "That question is no longer open. Cancel the interrupt, and send a message.")


async def registered(access: Access, key: str) -> tuple[str, str] | None:
    """The session and the run that a caller's key stands for."""
    return await access.parts.engine.registered(access.tenant_id, str(scoped_key(access, key)))


def _payload(shape: type[_Payload], entry: ui.ResumeEntry) -> _Payload:
    try:
        return shape.model_validate(entry.payload)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, ("payload", *problem["loc"])))
        raise InvalidInput(f"For {entry.interrupt_id!r:.80}, {place:.80} is not valid: {problem['msg']}.") from None


def _unknown(entry: ui.ResumeEntry) -> AgentError:
    return AgentError(ErrorCode.NOT_FOUND, f"This thread has no interrupt {entry.interrupt_id!r:.80} to answer.")
