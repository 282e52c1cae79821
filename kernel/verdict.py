"""What the caller of a run gets: the run if it completed, and otherwise the exception that says why not."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from annalis.kernel.core.state import HELD, Call, Run, State
from annalis.kernel.errors import (
    AgentError,
    BudgetSuspended,
    ContextCompactionError,
    ErrorCode,
    HitlInterrupt,
    ModelDeadlineError,
    OutcomeUnknown,
    PendingCall,
    RunSuspended,
    SignalRequired,
    UserInputRequired,
)
from annalis.kernel.events import Lineage
from annalis.kernel.ids import Stream
from annalis.kernel.values import copied

Below = Sequence[tuple[Stream, State]]


def verdict(stream: Stream, state: State, run: Run, errors: Mapping[str, Exception], below: Below) -> Run:
    """`errors` are the original exceptions, by run, where this process still has them."""
    failure: AgentError | RunSuspended
    if state.open_run(run_id := run.id):
        error = errors.get((front := state.open_runs[0]).id)
        failure = error if isinstance(error, RunSuspended) else _suspension(stream, state, front, below)
    elif run.cancelled:
        failure = AgentError(ErrorCode.ABORTED, f"Run {run_id} was cancelled. {run.cancelled.reason}".strip())
    elif (failed := run.failed) is None:
        return run
    elif isinstance(error := errors.get(run_id), AgentError) and error.code == failed.code:
        failure = error
    elif failed.code == ErrorCode.TIMEOUT:
        failure = ModelDeadlineError(failed.message)
    elif failed.code == ErrorCode.CONTEXT_COMPACTION:
        failure = ContextCompactionError(failed.message)
    else:
        failure = AgentError(failed.code, failed.message, failed.retryable)
    failure.costs = run.costs()
    raise failure


def pending_call(stream: Stream, state: State, call: Call) -> PendingCall:
    """The call as the person who must approve or reconcile it sees it."""
    place = (call.id, call.run_id, stream.id, stream.tenant)
    if call.approval and call.awaits_approval:
        asked = call.approval
        return at_its_root(
            PendingCall(asked.id, call.name, copied(asked.args), *place, asked.reason, asked.expires_at), state.lineage
        )
    return at_its_root(PendingCall(call.id, call.name, copied(call.args), *place), state.lineage)


def at_its_root(call: PendingCall, line: Lineage | None) -> PendingCall:
    if line is None:
        return call
    return replace(
        call, run_id=line.runs[0], session_id=line.root_session_id, path=tuple(line.agents), child_run_id=line.runs[-1]
    )


def pending_in(sessions: Below) -> tuple[list[PendingCall], list[PendingCall]]:
    """The unknown outcomes and the approvals that their runs wait for."""
    calls = [(stream, state, call) for stream, state in sessions if state.active for call in state.active.calls]
    return (
        [pending_call(*each) for each in calls if each[2].status == "uncertain"],
        [pending_call(*each) for each in calls if each[2].awaits_approval],
    )


def open_question(sessions: Below) -> tuple[State, Call] | None:
    """The question that the next input of the first session answers: a run's own, or else its first child's."""
    states, state = {stream.id: each for stream, each in sessions}, sessions[0][1]
    while state.active:
        for call in state.active.calls:
            if call.awaits_answer:
                return state, call
        if (child := next((call.child for call in state.active.calls if call.relays_a_question), None)) not in states:
            break
        state = states[str(child)]
    return None


def awaited_signals(run: Run) -> list[str]:
    waits = (call.waiting for call in run.calls if call.waiting and call.status == "waiting")
    return list(dict.fromkeys(name for wait in waits for name in wait.signals))


def _suspension(stream: Stream, state: State, run: Run, below: Below) -> RunSuspended:
    runs = [run, *(child.active for _, child in below if child.active)]
    uncertain, requests = pending_in([(stream, state), *below])
    if uncertain:
        return OutcomeUnknown(uncertain, stream.id, run.id)
    if requests:
        return HitlInterrupt(requests, stream.id, run.id)
    if asking := open_question([(stream, state), *below]):
        asked, line = asking[1].question, asking[0].lineage
        path = line.agents if line else ()
        return UserInputRequired(asked.get("question", ""), asked.get("options") or (), stream.id, run.id, path)
    if run.suspended == "signal":
        return SignalRequired(awaited_signals(run), stream.id, run.id)
    for wait in (call.waiting for each in runs for call in each.calls if call.status == "waiting"):
        if wait and wait.problem:
            return RunSuspended(f"Run {run.id} waits for a child run. {wait.problem}", stream.id, run.id)
    if run.suspended == "timer":
        return RunSuspended(f"Run {run.id} sleeps. Resume it, and it waits out the rest.", stream.id, run.id)
    if run.suspended in HELD:
        cause = (
            "its process died several times in a row"
            if run.suspended == "crash_loop"
            else "the store was restored from a backup, and it may have gone further since"
        )
        return RunSuspended(f"Run {run.id} is held, because {cause}. Resume, release or cancel it.", stream.id, run.id)
    if run.suspended == "deps_failed":
        message = f"Run {run.id} waits, because its agent's deps function raised. The worker's log has the error."
        return RunSuspended(f"{message} It is tried again later, or once it is released.", stream.id, run.id)
    for check in (each.stopped_by for each in reversed(runs) if each.suspended == "budget" and each.stopped_by):
        return BudgetSuspended(check, stream.id, run.id)
    message = f"Session {stream.id!r} waits for run {run.id}, of the agent {run.agent!r}. Resume it with that agent."
    return RunSuspended(message, stream.id, run.id)
