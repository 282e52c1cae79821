"""A started call's way through the hooks that the recorded agent had too: does it reach its tool?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from annalis.kernel import events as ev
from annalis.kernel.core.state import Call
from annalis.kernel.effects.scope import Scope
from annalis.rehearsal import asking
from annalis.rehearsal.recording import Moment
from annalis.rehearsal.report import event_lines
from annalis.rehearsal.tape import Tape

_RUNS, _ANSWERED = "the tool runs", "middleware answers in the tool's place"
_REJECTED, _HELD, _FAILS = "the call is rejected", "middleware asks for approval", "middleware fails"
_OUTCOMES = (ev.ToolCompleted, ev.ToolFailed, ev.ToolLeftUncertain, ev.ToolScreened, ev.ToolWaiting)


class _NoResult(BaseException):
    """The call has reached a tool whose result is not in the log."""


def outcome_of(call: Call, moments: Sequence[Moment], start: int) -> int | None:
    """Its index, unless the driver stopped first."""
    for index in range(start, len(moments)):
        event = moments[index].event
        if isinstance(event, _OUTCOMES) and event.call_id == call.id:
            return index
        if isinstance(event, ev.RunClaimed) and moments[index].run_id == moments[start].run_id:
            break
    return None


@dataclass(frozen=True)
class Passage:
    call: Call
    moments: Sequence[Moment]
    end: int
    note: Callable[[str], None]

    @property
    def recorded(self) -> list[str] | None:
        """`None` if the log does not tell."""
        event, earlier = self.moments[self.end].event, self.moments[self.end - 1].event
        if isinstance(event, ev.ToolCompleted):
            return [_RUNS if event.ran else _ANSWERED]
        if isinstance(event, ev.ToolScreened):
            return [_HELD]
        if isinstance(event, ev.ToolWaiting):  # A handover may have come before the tool was entered.
            return None if event.reason == "handover" else [_RUNS]
        if isinstance(earlier, ev.GuardrailChecked) and not earlier.passed:
            return None
        reason = getattr(event, "reason", None)
        if reason == "not_started":
            ending = next((m.event for m in self.moments[self.end :] if isinstance(m.event, ev.RunEnded)), None)
            own = isinstance(ending, ev.RunFailed) and ending.message.startswith(f"The tool {self.call.name} ")
            return [_FAILS] if own else None
        if reason == "rejected":
            return [_REJECTED]
        return [_RUNS] if reason in ("error", "raised", "timeout", "suspended") else None

    async def today(self, scope: Scope) -> list[str]:
        """As `recorded`, where an unchanged agent could answer so too."""
        (fate, *details), recorded = await self._fate(scope), self.recorded or []
        end = self.moments[self.end].event
        if [fate] == recorded:
            return recorded
        if [fate, *recorded] == [_RUNS, _REJECTED] and not getattr(end, "by_hook", False):
            return recorded
        repeats = isinstance(end, ev.ToolCompleted) and details == asking.result_lines(end)
        hit = fate == _ANSWERED and recorded in ([_RUNS], [_REJECTED])
        missed = [fate, *recorded] == [_RUNS, _ANSWERED]
        if (hit and repeats) or ((hit or missed) and self.call.repeatable):
            self.note(f"Not compared: whether a cache answers for {self.call.name}")
            return recorded
        return [fate, *details]

    async def _fate(self, scope: Scope) -> list[str]:
        end, reached = self.moments[self.end].event, list[bool]()

        async def body(*_: object) -> object:
            if not isinstance(end, ev.ToolCompleted):
                raise _NoResult
            assert isinstance(scope.recorder, Tape)
            scope.recorder.gave_a_result = True
            reached.append(True)
            return asking.output_of(end)

        events = []
        try:
            events = await asking.performed(self.call, body, False, scope)
        except* _NoResult:
            pass
        if not events or (reached and isinstance(events[0], ev.ToolCompleted)):
            return [_RUNS]
        if isinstance(first := events[0], ev.ToolCompleted):
            return [_ANSWERED, *asking.result_lines(first)]
        if isinstance(first, ev.ToolScreened):
            return [_HELD]
        return [_REJECTED if first.reason == "rejected" else _FAILS, *event_lines(events[-1])]
