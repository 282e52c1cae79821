"""Deciding for a run that a program leads."""

from functools import partial

from annalis.kernel import events as ev
from annalis.kernel.core.answers import answer_for_the_model
from annalis.kernel.core.closing import close
from annalis.kernel.core.flow import Brief, Finish, Flow, Program
from annalis.kernel.core.state import Run, State
from annalis.kernel.core.terms import Decision, Pause, Turn
from annalis.kernel.errors import AgentError, ErrorCode, describe
from annalis.kernel.log.record import Prepared, prepare


def follow_program(state: State, run: Run, turn: Turn, program: Program) -> Decision | None:
    """Record what it asks for, or how it ends. `None` while it waits for calls."""
    flow = turn.flows.get(run.id)
    if flow is None or not flow.continues_into(run.executed):
        [given] = state.transcript.messages(run.first_message, run.first_message + 1)
        flow = turn.flows[run.id] = Flow(
            program(Brief(given, partial(state.transcript.messages, 0, run.first_message)))
        )
    flow.hear(run.executed)
    outcome = flow.outcome
    try:
        if isinstance(outcome, Finish):
            produced = [] if outcome.value is None else [prepare(ev.RunProduced(value=outcome.value), "The result")]
            return Decision(run.id, [*produced, *answer_for_the_model(run, turn, outcome.text, "stop").events])
        if outcome is None and len(flow.asked) > len(run.calls):
            return Decision(run.id, _planned(flow, run, turn))
    except AgentError as error:
        outcome = error
    if outcome is None and run.calls:
        return None
    if turn.busy:  # Stopping them would leave them uncertain.
        return Decision(then=Pause.WORKING)
    code = outcome.code if isinstance(outcome, AgentError) else ErrorCode.STEP_FAILED
    failed = ev.RunFailed(code=code, message=describe(outcome) if outcome else "It waits for nothing.")
    return Decision(run.id, close(state, run, failed))


def _planned(flow: Flow, run: Run, turn: Turn) -> list[Prepared]:
    known = {call.key for call in run.calls}
    return [
        prepare(
            ev.StepPlanned(call_id=turn.mint("call"), key=key, tool=ask.tool, args=ask.args or None), f"The step {key}"
        )
        for key, (ask, _) in flow.asked.items()
        if key not in known
    ]
