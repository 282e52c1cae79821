"""Counting a tree's calls from its log.

A step or a call is recorded before it is made, so its number is its place among the tree's. That is the same in every
process and after any restart, and no two parallel calls can both take the last of a budget.
"""

from typing import NamedTuple

from annalis.harness.definition import RESERVED
from annalis.harness.services import MODEL, PURPOSE
from annalis.kernel import events as ev
from annalis.kernel.log.reading import Event
from annalis.runtime import Runtime

_TYPES = [
    kind.type for kind in (ev.StepStarted, ev.StepPlanned, ev.ToolStarted, ev.ModelRequested, ev.RevisionRequested)
]


class Counts(NamedTuple):
    model_calls: int = 0
    tool_calls: int = 0
    revisions: int = 0


class Tally:
    def __init__(self, runtime: Runtime, tenant_id: str, run_id: str, dispatches: bool) -> None:
        """With `dispatches`, what the root's program asks for are tool calls, and not the steps of a workflow."""
        self._runtime, self._tenant_id, self._run_id, self._dispatches = runtime, tenant_id, run_id, dispatches
        self._after = 0
        self._total = Counts()
        self._marks: dict[object, Counts] = {}

    async def at(self, mark: object) -> Counts:
        """The counts as of a call's id, or of a run's id and step, in the budgets that it draws on."""
        if mark not in self._marks:
            after = self._after or (await self._runtime.runs.get(self._run_id, tenant_id=self._tenant_id)).position
            async for event in self._runtime.events(
                run_id=self._run_id, types=_TYPES, after=after, tenant_id=self._tenant_id
            ):
                if event.position > self._after:  # Parallel calls read side by side.
                    self._after = event.position
                    self._count(event)
        return self._marks[mark]

    def _count(self, event: Event) -> None:
        models, tools, revisions = self._total
        match event.data:
            case ev.StepStarted(step=step):
                self._marks[event.run_id, step] = Counts(models := models + 1, 0, revisions)
            case ev.StepPlanned(call_id=call_id) if not (self._dispatches and event.run_id == self._run_id):
                self._marks[call_id] = Counts()
            case ev.ToolStarted(call_id=call_id, tool=tool) if call_id not in self._marks:
                if tool == MODEL:
                    self._marks[call_id] = Counts(models := models + 1)
                else:
                    self._marks[call_id] = Counts() if tool.startswith(RESERVED) else Counts(0, tools := tools + 1)
            case ev.ModelRequested(purpose=purpose) if purpose not in (None, PURPOSE):
                models += 1
            case ev.RevisionRequested():
                revisions += 1
        self._total = Counts(models, tools, revisions)
