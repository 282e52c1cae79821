"""The one loop: commit what has happened together with what `decide` wants next, then perform the effects.

An outcome and the next intent therefore share a commit, and no effect starts before its intent is durable. If the
commit loses a race, the same outcomes are put on top of the winner's events and the decision is made again.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from annalis.kernel import events as ev
from annalis.kernel.accounting.report import CostReport
from annalis.kernel.accounting.treasury import limits_key
from annalis.kernel.approver import Approver
from annalis.kernel.callables import resolved
from annalis.kernel.core.decide import decide
from annalis.kernel.core.state import Run, State
from annalis.kernel.core.terms import MODEL, CallModel, CallTool, Effect, Pause, ScreenCall, Turn
from annalis.kernel.effects.model_call import ModelCall
from annalis.kernel.effects.scope import Blueprint, Caller, Mind, Outcome, Scope, current_scope
from annalis.kernel.effects.screening import check_input, screen
from annalis.kernel.effects.tool_call import ToolCall
from annalis.kernel.errors import AgentError, BudgetSuspended, ErrorCode
from annalis.kernel.family import root_of
from annalis.kernel.ids import Stream
from annalis.kernel.journal import Draft, Journal
from annalis.kernel.log.chain import Write
from annalis.kernel.log.reading import is_stored
from annalis.kernel.log.record import Prepared
from annalis.kernel.narration import narrate
from annalis.kernel.outbox import Parcel
from annalis.kernel.recollection import Remembered, read_memories
from annalis.kernel.signals import Signal, settle
from annalis.kernel.stores.port import Conflict
from annalis.kernel.verdict import pending_call

if TYPE_CHECKING:
    from annalis.kernel.engine import Engine

_LIVENESS_SECONDS = 0.2
_LONGEST_SLEEP = 3600.0
_GRACE_SECONDS = 5
"""How long effects may run on after the run is lost, to report what they cost and did."""


class _LookFirst(Exception):
    """What to do with new input depends on other runs, and on whether their owners are alive."""


class Driver:
    def __init__(
        self, engine: "Engine", journal: Journal, agent: Blueprint, caller: Caller, turn: Turn, also: Sequence[Write]
    ) -> None:
        self.stopping = False
        self.errors: dict[str, Exception] = {}
        """By run: the exception behind its failure or suspension, of which the log has only the text."""
        self.final = journal.state
        """The session as of this driver's latest decision."""
        self.answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once the caller can leave. The driver may stay, to finish another caller's run."""
        self.engine, self._journal, self.agent, self._caller, self._turn = engine, journal, agent, caller, turn
        self._also, self.treasury, self.audience = also, engine.treasury, caller.audience
        self._outbox: list[Parcel] = []
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._wake = Signal()
        self._listener = self._hear
        self._seen, self._stale = 0, turn.opening is None
        """New input is tried on the cached state without a read. If that is out of date, the commit says so."""
        self._unverified = not self._stale
        self._in_flight: tuple[Write, list[Parcel]] | None = None
        self._holding: str | None = None
        self._erasures: int | None = None
        """The session's, as of this driver's first commit."""
        self._fatal: BaseException | None = None
        self._gone = False
        self._waits_until: float | None = None
        self._queued = False
        self._signals_passed = 0
        self._driven: set[str] = set()
        self._approvers: dict[int, Approver] = {}
        self._successors: dict[tuple[str, ...], Blueprint] = {(): agent}
        self._deps: dict[str, Any] = {}
        self.minds: set[Mind] = set()
        """Of the agents that have acted in its children. They learn once the root has ended."""
        self.children: WeakSet[Driver] = WeakSet()
        engine.owners.watch_over(turn.owner, self._release)

    async def run(self) -> None:
        """Drive until the caller's run has ended, or the session waits for a person."""
        try:
            with self.engine.watch.listening(self._journal.key, self._listener):
                while True:
                    try:
                        pause = await self._commit()
                        if pause is Pause.ENDED or (patience := self._patience(pause)) == 0:
                            return
                        await self._wake.wait(patience)
                    except asyncio.CancelledError:  # The loop is shutting down, perhaps in the middle of a commit.
                        self._stale = True
                        self.dismiss("Its event loop shut down.")
        except BaseException as error:
            self._fatal = error
            await self._give_up(error)
            raise
        finally:
            self._gone = True
            if trace := self.audience.trace:
                trace.end(self._fatal)
            for approver in self._approvers.values():
                approver.attend(())
            self.engine.owners.leave(self._turn.owner)

    def cancel(self, reason: str) -> None:
        """Ask the driver to stop, from any thread."""
        self._turn.cancel_reason = self._turn.cancel_reason or reason
        self._wake.set()

    def dismiss(self, reason: str) -> None:
        """The same, except that a run which waits for a person is left waiting."""
        self._turn.dismissed = True
        if not self._turn.lingering:
            self.cancel(reason)
        self._wake.set()

    def hand_over(self, at_once: bool) -> None:
        """If it is a worker's: let its run go once no effect is under way, or interrupt them."""
        if self._turn.role in ("worker", "child"):
            self._turn.handing_over = True
            if at_once:
                self.dismiss("Its worker stopped.")
            for child in self.children:
                child.hand_over(at_once=False)
            self._wake.set()

    def acting(self, run: Run | None) -> Blueprint:
        """The agent that has the run now. Another agent's run is none of ours to look into."""
        handoffs = run.handoffs if run and run.chain and run.agent == self._turn.agent else ()
        for count in range(len(handoffs)) if handoffs not in self._successors else ():
            self._successors[handoffs[: count + 1]] = self._successors[handoffs[:count]].handing_to(handoffs[count])
        return self._successors[handoffs]

    @property
    def agents(self) -> list[Blueprint]:
        """Its own, and those that a run has been handed to."""
        return list(self._successors.copy().values())

    @property
    def dismissed(self) -> bool:
        return self._turn.dismissed

    def is_driving(self, other: Journal) -> bool:
        mine = self._journal
        return bool(self._holding) and not self._gone and (mine.key, mine.log) == (other.key, other.log)

    async def _commit(self) -> Pause:
        journal, turn = self._journal, self._turn
        self._wake.clear()
        if self._fatal:
            raise self._fatal
        if self._stale or not self._holding:
            await self._look(self._stale)

        draft, parcels, effects, pause, self._driven = await self._append()

        del self._outbox[: len(parcels)]
        self._unverified, self._in_flight = False, None
        for parcel in parcels:
            parcel.settle()
        self.final, self._seen, turn.opening = draft.state, draft.write.head.seq, None
        if self._erasures is None:
            self._erasures = draft.state.erasures
        if self._signals_passed != len(turn.signals) or turn.winding_down is not None:
            self._signals_passed = len(turn.signals)
            for child in self.children:
                child._wake.set()
        run = draft.state.active
        held, self._holding = self._holding, run.id if run and run.owner == turn.owner else None
        if self._holding != held:
            self.stopping = False
            if self._holding:
                self._caller.state.rebase(draft.state.values, draft.state.erasures)
        if trace := self.audience.trace:
            trace.committed(draft.events, draft.state)
        if self.audience.present:
            narrate(draft, self.audience)
        for effect in effects if run else ():
            scope = Scope(self.acting(run), self._caller, journal.stream, draft.state, run, self)  # type: ignore[arg-type]
            self._tasks[_key(effect)] = asyncio.create_task(self._perform(effect, scope))
        if pause is Pause.INTERRUPT:
            self._interrupt()
        elif self._holding not in (None, turn.run_id) and (turn.cancel_reason or not self.final.open_run(turn.run_id)):
            settle(self.answered)
        return pause

    async def _look(self, read: bool = True) -> None:
        if read:
            self._stale = False
            await self._journal.refresh()
        if not self._holding:
            self._turn.dead = await self.engine.owners.dead(run.owner for run in self._journal.state.open_runs)

    async def _append(self) -> tuple[Draft, list[Parcel], list[Effect], Pause, set[str]]:
        tenant = self._journal.stream.tenant
        while True:
            try:
                return await self._journal.append(self._build, source=self._listener)
            except _LookFirst:
                self._unverified = False
                await self._look()
            except Conflict as conflict:
                if conflict.key == limits_key(tenant):
                    await self.treasury.limits(tenant)
                elif losers := [p for p in self._outbox if any(write.stream == conflict.key for write in p.writes)]:
                    self._outbox.remove(losers[-1])
                    losers[-1].settle(conflict)
                else:
                    raise

    def _build(self, draft: Draft) -> tuple[Draft, list[Parcel], list[Effect], Pause, set[str]]:
        """Pure but for the clock and fresh ids, because it is run again after a conflict."""
        state, owner, parcels = draft.state, self._turn.owner, self._outbox[:]
        self._check_claim(state)
        if self._unverified and (state.open_runs or (state.last and state.last.id == self._turn.run_id)):
            raise _LookFirst
        for parcel in parcels:
            parcel.add_to(draft, owner)
        turn, busy, driven = self._turn, set(self._tasks), set(self._driven)
        turn.now, turn.digest, turn.busy, turn.driven = datetime.now(UTC), draft.digest, busy, driven
        turn.halted = self.audience.halt
        limits = self.treasury.last_seen(state.tenant_id)
        effects: list[Effect] = []
        while True:
            agent = self.acting(state.active)
            turn.plan, turn.policed = agent.plan, bool(agent.policies or self._caller.policies)
            turn.budgeted = bool(limits.caps or agent.accounting.caps or agent.accounting.inherited)
            self._consult_root(state)
            run_id, events, then = decide(state, turn)
            draft.add(run_id, *events)
            if state.active and state.active.owner == owner:
                driven.add(state.active.id)
            if isinstance(then, Pause):
                if turn.opening and turn.cancel_reason is None:
                    draft.writes += self._also
                self._in_flight = draft.write, parcels
                return draft, parcels, effects, then, driven
            if then is not None:
                if isinstance(then, CallModel) and then.requested:
                    draft.writes.append(self.treasury.guard(state.tenant_id, limits))
                effects.append(then)
                busy.add(key := _key(then))
                if isinstance(then, CallTool) and (then.started.child or then.again):
                    driven.add(key)

    def _consult_root(self, state: State) -> None:
        root = state
        if state.lineage:
            root = root_of(self.engine.journals, self._journal.stream, state).state
            self._turn.doubts = [*root.in_doubt, *root.doubts_below(but_for=self._turn.run_id)]
        run = root.active
        self._turn.signals = run.signals if run else ()
        self._turn.winding_down = run.cancel_reason if run and run.finishes_calls else None

    async def _perform(self, effect: Effect, scope: Scope) -> None:
        try:
            if scope.agent.deps and (scope.run.chain or scope.agent.alias):
                scope = await self._with_its_deps(scope, scope.agent.deps)
            current_scope.set(scope)
            with scope.traced(effect.call.id if isinstance(effect, CallTool) else None):
                outcome = await _performed(effect, scope)
            self.record(scope.run.id, [*self._caller.state.take_changes(), *outcome.events])
            if (error := outcome.error) and scope.run.id not in self._turn.failures:
                self.errors[scope.run.id] = error
                if isinstance(error, AgentError):
                    failed = ev.RunFailed(code=error.code, retryable=error.retryable, message=error.message[:8000])
                    self._turn.failures = {**self._turn.failures, scope.run.id: failed}
                elif isinstance(error, BudgetSuspended) and isinstance(effect, CallModel):
                    paused = ev.RunPaused(reason="budget", until=scope.run.deadline)
                    self._turn.failures = {**self._turn.failures, scope.run.id: paused}
        except BaseException as error:  # Such as SystemExit. The run is left as a crash would leave it.
            self._fatal = error
        finally:
            del self._tasks[_key(effect)]
            self._wake.set()

    async def _with_its_deps(self, scope: Scope, factory: Callable[[str, str | None], Any]) -> Scope:
        if (name := scope.agent.plan.name) not in self._deps:
            self._deps[name] = await resolved(factory(scope.stream.tenant, scope.state.user_id))
        return scope._replace(caller=replace(scope.caller, deps=self._deps[name]))

    def record(self, run_id: str, events: Sequence[ev.EventData | Prepared], writes: Sequence[Write] = ()) -> Parcel:
        parcel = Parcel(run_id, events, self._erasures or 0, writes)
        if self._gone:  # From a thread or task that has outlived its call.
            self.engine.deliver(self._journal, parcel)
        else:
            self._outbox.append(parcel)
            self._wake.set()
        return parcel

    def digest(self, value: object) -> str:
        return self._journal.digest(value)

    async def memories(self, ids: Sequence[str]) -> Remembered:
        """Read for each request, so that none is sent after its erasure."""
        return await read_memories(self.engine.store, self._journal.stream.tenant, ids)

    async def erasures_in(self, session: Stream) -> int:
        return (await self.engine.journals.open(session)).state.erasures

    async def confirm_claim(self) -> None:
        await self._journal.refresh()
        self._check_claim(self._journal.state)

    def _check_claim(self, state: State) -> None:
        if self._holding and not (state.active and state.active.owner == self._turn.owner):
            if state.erasures != self._erasures:
                error = AgentError(ErrorCode.ABORTED, f"Run {self._holding} was cancelled, because of an erasure.")
                error.costs = CostReport("unavailable")  # It is the run's outcome, and no fault.
                raise error
            message = f"Run {self._holding} was taken over while this process stalled."
            raise AgentError(ErrorCode.RUN_SUPERSEDED, message)

    def record_late(self, run_id: str, call: Future[Any], describe: Callable[[Future[Any]], Prepared]) -> None:
        erasures = self._erasures or 0
        self.engine.deliver_after(call, self._journal, lambda: Parcel(run_id, [describe(call)], erasures))

    def _hear(self, seq: int | None) -> None:
        if seq is None or seq > self._seen:
            self._stale = self._stale or seq is None or seq > self._journal.folded.head.seq
            if self._stale or not self._queued or self._is_concerned(self._journal.state):
                self._wake.set()

    def _is_concerned(self, state: State) -> bool:
        """Whether a queued driver has anything to decide. Waking them all at each commit would be quadratic."""
        front, last = state.active or next(iter(state.queue), None), state.last
        if front is None or front.owner in (None, self._turn.owner):
            return True
        return bool(last and last.cancelled and not state.open_run(self._turn.run_id))

    def _patience(self, pause: Pause) -> float | None:
        """How long to sleep if nothing happens; 0 to leave. Leases and deadlines run out without any event."""
        turn, run = self._turn, self.final.active
        mine = self.final.open_run(turn.run_id)
        turn.lingering = pause is Pause.SUSPENDED
        self._queued = pause is Pause.WAITING and mine is not None and mine.owner == turn.owner
        limits = []
        if pause is Pause.WAITING:  # Those near the front notice a dead owner for all.
            ahead = next((index for index, queued in enumerate(self.final.queue) if queued is mine), 0)
            limits.append(_LIVENESS_SECONDS * (1 + ahead // 10))
        elif turn.lingering:
            if turn.dismissed and mine:  # Perhaps during the commit that suspended it, too late to cancel it.
                turn.cancel_reason = None
            if turn.dismissed or turn.handing_over or not run or not (patience := self._linger(run)):
                return 0
            limits.append(patience)
        elif self._waits_until:
            self._waits_until = None
        if run and (pause is Pause.WORKING or turn.lingering):
            moments = [call.waiting.until for call in run.calls if call.waiting and call.status == "waiting"]
            now = datetime.now(UTC)
            limits += [
                (moment - now).total_seconds()
                for moment in moments
                if moment and (turn.lingering or moment > self._turn.now)
            ]
        for each in (run, mine):
            if pause is not Pause.INTERRUPT and each and each.deadline and each.owner in (None, turn.owner):
                limits.append((each.deadline - datetime.now(UTC)).total_seconds())
        return max(min(limits), 0.001) if limits else None

    def _linger(self, run: Run) -> float:
        """How long to stay with a suspended run; 0 to leave."""
        if run.suspended == "timer":  # A worker comes back for it, and a child's root does.
            return _LONGEST_SLEEP * (self._turn.role in ("run", "resume"))
        if run.suspended != "approval":
            return 0
        agent, now = self.acting(run), datetime.now(UTC)
        waiting = [pending_call(self._journal.stream, self.final, call) for call in run.calls if call.awaits_approval]
        limits = [_LONGEST_SLEEP, *((each.expires_at - now).total_seconds() for each in waiting if each.expires_at)]
        if agent.on_approval and id(agent) not in self._approvers:
            decide_approval = partial(self.engine.decide_approval, self._journal.stream, actor="on_approval")
            self._approvers[id(agent)] = Approver(agent.on_approval, decide_approval, lambda _: self._hear(None))
        if not (agent.on_approval and self._approvers[id(agent)].attend(waiting)) or agent.approval_wait:
            self._waits_until = self._waits_until or time.monotonic() + agent.approval_wait
            if self._waits_until <= time.monotonic():
                return 0
            limits.append(self._waits_until - time.monotonic())
        return max(min(limits), 0.001)

    def _interrupt(self) -> None:
        if not self.stopping:
            self.stopping = True
            for task in self._tasks.values():
                task.get_loop().call_soon(task.cancel)  # After its first step, so that it can say how far it got.

    async def _give_up(self, error: BaseException) -> None:
        """Leave a run that cannot go on here, with as much of the truth recorded as the store will take."""
        superseded = isinstance(error, AgentError) and error.code == ErrorCode.RUN_SUPERSEDED
        if not superseded:
            self._interrupt()
        loop = asyncio.get_running_loop()
        timer = loop.call_later(_GRACE_SECONDS, self._interrupt)
        while True:
            for parcel in self._outbox:
                parcel.settle(error)
            if not self._tasks:
                break
            await self._wake.wait()
        timer.cancel()
        self.engine.owners.leave(self._turn.owner, unrecorded=True)
        await self.engine.owners.finish_leaving()

    async def _release(self) -> None:
        if self._in_flight and await is_stored(self.engine.store, self._in_flight[0]):
            self._outbox = [parcel for parcel in self._outbox if parcel not in self._in_flight[1]]
            await self._journal.refresh()
        self._in_flight = None

        def build(draft: Draft) -> None:
            for parcel in self._outbox:
                if not parcel.writes:  # A hold that was not committed in time is of a call that was never made.
                    parcel.add_to(draft, self._turn.owner)
            for run in draft.state.open_runs:
                if run.owner == self._turn.owner:
                    draft.add(run.id, ev.RunPaused(reason="interrupted"))

        try:
            await self._journal.append(build)
        except AgentError as error:
            if error.code != ErrorCode.ENCRYPTION_KEY:
                raise
            if any(run.owner == self._turn.owner for run in self._journal.state.open_runs):
                await self.engine.owners.abdicate()  # No later try would have the key either.


def _performed(effect: Effect, scope: Scope) -> Awaitable[Outcome]:
    if isinstance(effect, CallModel):
        return ModelCall(scope, effect.requested).perform()
    if isinstance(effect, CallTool):
        return ToolCall(scope, effect).perform()
    return screen(scope, effect) if isinstance(effect, ScreenCall) else check_input(scope)


def _key(effect: Effect) -> str:
    return effect.call.id if isinstance(effect, CallTool | ScreenCall) else MODEL
